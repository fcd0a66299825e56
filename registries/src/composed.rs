//! Describes the requests of registries whose paths are composed from a name, a version and a kind of file.
//!
//! Such a registry has no page of links. Each part of a path that the client chose is instead taken from a
//! fixed list, or is looked up in a list that the registry serves. The gateway does that before the part
//! leaves.

use crate::index_page::{IndexPage, join};
use crate::lock::Malformed;
use crate::{go, maven};

/// A request whose path was composed anew from its parts.
#[derive(Debug, PartialEq)]
pub struct Composed {
    pub path: Vec<String>,
    /// This confirms the version, unless a lockfile pins it.
    pub version: Option<Confirmation>,
    /// The version has a fixed form, so it needs no confirming under a rule that leaves names open anyway.
    pub has_plain_version: bool,
    /// This confirms a file's name that is not one of the usual ones. The paths of its lists hold the
    /// version, so the version is confirmed first.
    pub file: Option<Confirmation>,
    /// The request is for a checksum database.
    pub database: Option<Database>,
    /// The request is for this POM or for its checksum.
    pub pom: Option<maven::Coordinates>,
}

/// A part of a path that may leave only if one of these lists has it.
#[derive(Clone, Debug, PartialEq)]
pub struct Confirmation {
    pub entry: String,
    /// The lists are tried in this order.
    pub lists: Vec<(ListFormat, IndexPage)>,
    /// This is the reason to give if no list has the entry.
    pub if_missing: &'static str,
}

/// Go's checksum database, as a request names it.
#[derive(Debug, PartialEq)]
pub struct Database {
    /// The host that the path names, if the request goes through the proxy. Otherwise it is the request's own
    /// host.
    pub proxied_host: Option<String>,
}

/// A kind of list that a registry serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ListFormat {
    /// A module's `@v/list`, which gives its tagged versions.
    GoVersions,
    /// A module's `@latest`, which gives one version.
    GoLatest,
    /// An artifact's `maven-metadata.xml`, which gives its versions.
    MavenVersions,
    /// A snapshot's `maven-metadata.xml`, which gives the ends of its files' names.
    MavenSnapshot,
    /// Gradle's `.module` file, which gives the names of a release's files.
    GradleModule,
    /// The HTML page of a directory, which gives the names of its files and folders.
    Directory,
}

impl ListFormat {
    pub const ALL: [Self; 6] = [
        Self::GoVersions,
        Self::GoLatest,
        Self::MavenVersions,
        Self::MavenSnapshot,
        Self::GradleModule,
        Self::Directory,
    ];

    /// Returns the entries of a list in this format.
    pub fn entries(self, text: &str) -> Result<Vec<String>, Malformed> {
        let text = text.trim_start_matches('\u{feff}');
        match self {
            Self::GoVersions => go::listed_versions(text),
            Self::GoLatest => go::latest_version(text),
            Self::MavenVersions => maven::lists::versions(text),
            Self::MavenSnapshot => maven::lists::snapshot_files(text),
            Self::GradleModule => maven::lists::module_files(text),
            Self::Directory => Ok(maven::lists::directory_files(text)),
        }
    }

    pub(crate) fn at(self, base: &[String], tail: &[&str]) -> (Self, IndexPage) {
        (self, IndexPage::under(base, tail, "*/*"))
    }
}

impl Composed {
    /// Returns a request for `tail` under `base`, with nothing to confirm.
    pub(crate) fn at(base: &[String], tail: &[&str]) -> Self {
        Self {
            path: join(base, tail),
            version: None,
            has_plain_version: false,
            file: None,
            database: None,
            pom: None,
        }
    }
}

/// Returns whether `text` is a number of at most four digits, in its one spelling.
pub(crate) fn is_short_number(text: &str) -> bool {
    text.parse::<u16>().is_ok_and(|number| number < 10_000 && number.to_string() == text)
}

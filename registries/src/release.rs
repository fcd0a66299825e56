//! Describes what a registry says of one release, for `older` and `transitive`.

use jiff::Timestamp;

/// A registry that has a date for its latest release reports that under this version.
pub const LATEST: &str = "latest";

/// One version of a package or, where files are published one by one, one file of it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Release {
    pub version: String,
    /// The file's name, if the date is that file's own.
    pub file: Option<String>,
    pub published: Option<Timestamp>,
    /// The packages that an install of it may take too, if its page names them.
    pub needs: Vec<String>,
}

/// One package's need of another. Either may be a part of a package, such as Python's `name[extra]`.
#[derive(Debug, PartialEq)]
pub struct Need {
    pub by: String,
    pub name: String,
}

/// A page of the index with some releases left out.
pub struct FilteredPage {
    pub media_type: &'static str,
    pub body: Vec<u8>,
}

/// Says which releases stay on a page.
pub type Keep<'a> = &'a dyn Fn(&Release) -> bool;

/// Returns the package that a `Need` names a part of.
pub fn whole_package(name: &str) -> &str {
    name.split('[').next().unwrap_or(name)
}

/// Reads a time in the form of RFC 3339. Some indexes leave the zone out, and mean UTC.
pub(crate) fn time(text: &str) -> Option<Timestamp> {
    // An unset time is written as the year 1, or as the start of 1970.
    text.parse().or_else(|_| format!("{text}Z").parse()).ok().filter(|time| *time > Timestamp::UNIX_EPOCH)
}

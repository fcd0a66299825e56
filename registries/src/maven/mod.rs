//! Recognises requests to a Maven repository, as Maven and Gradle make them.
//!
//! A release's files are in `GROUP/ARTIFACT/VERSION`, where each dot of the group is a slash, and are called
//! `ARTIFACT-VERSION[-CLASSIFIER].EXTENSION`. Any file may have checksums and a signature beside it. A
//! package's name is `GROUP:ARTIFACT`.

mod files;
pub(crate) mod lists;
mod lockfile;
mod pom;
#[cfg(test)]
mod tests;
mod xml;

use crate::release::{FilteredPage, Keep, Need, Release};
use std::io::Read;
use std::path::Path;

pub use self::pom::{Coordinates, Pom};
pub use self::xml::Element;
use crate::composed::{Composed, Confirmation, ListFormat, is_short_number};
use crate::index_page::IndexPage;
use crate::lock::{Error, Lock};
use crate::registry::{
    FetchedPage, Link, Observed, ObservedRequest, Registry, RegistryRequest, Wanted, WantedKind, is_name,
};

const METADATA: &str = "maven-metadata.xml";
const SNAPSHOT: &str = "-SNAPSHOT";
const GRADLE: &str = "gradle";
/// In a pin, this follows a version of which only the POM and the `.module` file may be fetched.
const POM_ONLY: &str = "/pom";
/// A plain version has at most this many parts, each a short number or one of the `QUALIFIERS`.
const MAX_PLAIN_PARTS: usize = 4;
const QUALIFIERS: [&str; 9] = ["Final", "GA", "RELEASE", "SNAPSHOT", "alpha", "android", "beta", "jre", "rc"];
/// Most groups start with one of these.
const TOP_GROUPS: [&str; 8] = ["com", "org", "io", "net", "dev", "jakarta", "javax", "androidx"];

pub struct Maven;

impl Registry for Maven {
    fn recognise(&self, request: &RegistryRequest<'_>) -> Option<Wanted> {
        let (base, inside) = (request.base, request.inside?);
        let (last, folders) = inside.split_last()?;
        let composed = Composed::at(base, inside);
        match (folders, files::without_checksum(last)) {
            ([], "archetype-catalog.xml") | ([".meta"], "prefixes.txt") => Some(composed.wanted(None, None)),
            ([artifact @ .., version], METADATA) if version.ends_with(SNAPSHOT) => {
                let name = package_name(artifact).filter(|_| is_version(version))?;
                let composed = of_version(composed, base, artifact, version);
                Some(composed.wanted(Some(name), Some(format!("{version}{POM_ONLY}"))))
            }
            // A group's list of plugins has such a path too, so the group's last name counts as an artifact.
            (artifact, METADATA) => Some(composed.wanted(Some(package_name(artifact)?), None)),
            ([artifact @ .., version], file) => release_file(composed, base, artifact, version, file),
            _ => None,
        }
    }

    fn index_pages(&self, base: &[String], name: &str) -> Vec<IndexPage> {
        let page = |(group, artifact): (&str, &str)| {
            IndexPage::under(base, &Vec::from_iter(group.split('.').chain([artifact, METADATA])), "*/*")
        };
        name.split_once(':').map(page).into_iter().collect()
    }

    /// No page of a repository is read for links, since every path is composed.
    fn links(&self, _: &FetchedPage<'_>, _: &mut dyn Read) -> Option<Vec<Link>> {
        None
    }

    /// A repository's lists have no dates, and only a POM says what a release needs.
    fn releases(&self, _: &FetchedPage<'_>, _: &[u8]) -> Option<Vec<Release>> {
        None
    }

    fn filter_page(
        &self,
        _: &FetchedPage<'_>,
        _: &[u8],
        _: (&url::Url, &str),
        _: Keep<'_>,
    ) -> Option<FilteredPage> {
        None
    }

    fn metadata_files(&self, file: &str) -> Vec<String> {
        file.ends_with(".pom").then(|| file.to_owned()).into_iter().collect()
    }

    fn needs(&self, package: &str, _: &str, body: &[u8]) -> Option<Vec<Need>> {
        let names = Pom::parse(&String::from_utf8_lossy(body)).ok()?.needed_packages();
        Some(names.into_iter().map(|name| Need { by: package.to_owned(), name }).collect())
    }

    fn read_lockfile(&self, path: &Path, lock: &mut Lock) -> Result<(), Error> {
        lock.parse(path, lockfile::gradle)
    }

    fn user_agent(&self) -> &'static str {
        "Apache-Maven/3 (aee)"
    }

    fn observe(&self, request: &ObservedRequest<'_>) -> Option<Observed> {
        if !["apache-maven", GRADLE].contains(&request.client) || !request.is_read {
            return None;
        }
        let base_length = guess_base_length(request.path);
        let wanted = self.recognise(&RegistryRequest {
            base: &[],
            path: request.path,
            inside: request.path.get(base_length..),
            is_on_registry_host: true,
            accept: request.accept,
        })?;
        (wanted.kind != WantedKind::Other).then_some(Observed::Package { base_length, name: wanted.name })
    }

    /// Gradle tries its next repository only after a 404. Maven tries it anyway, and would remember a 404
    /// after the rule has been added.
    fn denies_as_not_found(&self, client: &str) -> bool {
        client == GRADLE
    }
}

/// Reads a request for a file in a version's folder. `artifact` is the path of the folder above.
fn release_file(
    composed: Composed,
    base: &[String],
    artifact: &[&str],
    version: &str,
    file: &str,
) -> Option<Wanted> {
    let name = package_name(artifact)?;
    let own = artifact.last()?;
    let parts = file.strip_prefix(own).and_then(|rest| files::split(rest.strip_prefix('-')?, version));
    let Some(parts) = parts.filter(|_| is_version(version)) else {
        // A `deny` must still see whose folder this is.
        let other = Wanted { name: Some(name), version: None, kind: WantedKind::Other };
        return version.starts_with(|c: char| c.is_ascii_digit()).then_some(other);
    };
    let list = |format: ListFormat, file: &str| format.at(base, &[artifact, &[version, file]].concat());
    let confirmation = if version.ends_with(SNAPSHOT) && parts.version != version {
        Some(Confirmation {
            entry: format!("{}{}", parts.version, if files::is_usual(parts.end) { "" } else { parts.end }),
            lists: vec![list(ListFormat::MavenSnapshot, METADATA)],
            if_missing: "the snapshot's metadata lists no such file",
        })
    } else {
        (!files::is_usual(parts.end)).then(|| Confirmation {
            entry: file.to_owned(),
            lists: vec![
                list(ListFormat::GradleModule, &format!("{own}-{version}.module")),
                list(ListFormat::Directory, ""),
            ],
            if_missing: "its classifier or extension is not a usual one, and the repository lists no such file",
        })
    };
    let pin = if [".pom", ".module"].contains(&parts.end) { POM_ONLY } else { "" };
    let pom = (parts.end == ".pom").then(|| Coordinates {
        name: name.clone(),
        version: version.to_owned(),
        file_version: parts.version.to_owned(),
    });
    let composed = Composed { file: confirmation, pom, ..of_version(composed, base, artifact, version) };
    Some(composed.wanted(Some(name), Some(format!("{version}{pin}"))))
}

/// Adds what confirms a version of the artifact whose folder is `artifact`.
fn of_version(composed: Composed, base: &[String], artifact: &[&str], version: &str) -> Composed {
    let parts: Vec<_> = version.split(['.', '-']).collect();
    Composed {
        has_plain_version: parts.len() <= MAX_PLAIN_PARTS
            && parts.iter().all(|part| is_short_number(part) || QUALIFIERS.contains(part)),
        version: Some(Confirmation {
            entry: version.to_owned(),
            // The metadata of an old artifact may lack some of its versions.
            lists: vec![
                ListFormat::MavenVersions.at(base, &[artifact, &[METADATA]].concat()),
                ListFormat::Directory.at(base, &[artifact, &[""]].concat()),
            ],
            if_missing: "the repository lists no such version",
        }),
        ..composed
    }
}

/// Returns `GROUP:ARTIFACT` for an artifact's folder. A dot in a group's folder would give two folders one
/// name, so it is refused.
fn package_name(folder: &[&str]) -> Option<String> {
    let (artifact, group) = folder.split_last()?;
    let name = format!("{}:{artifact}", group.join("."));
    (is_package(&name) && !group.iter().any(|part| part.contains('.'))).then_some(name)
}

fn is_package(name: &str) -> bool {
    name.split_once(':').is_some_and(|(group, artifact)| {
        is_name(name, "-_.:")
            && group.split('.').all(|part| !part.is_empty())
            && is_name(artifact, "-_.")
            && !artifact.starts_with('.')
    })
}

fn is_version(text: &str) -> bool {
    is_name(text, "-_.+~") && !text.starts_with('.')
}

/// Guesses where the repository's URL ends in a path, from the layouts of common servers. A wrong guess moves
/// names between the URL and the group, and the rule that results still allows the request.
fn guess_base_length(path: &[&str]) -> usize {
    let folders = path.get(..path.len().saturating_sub(2)).unwrap_or_default();
    let marked = folders.iter().zip(1..).find_map(|(name, length)| match *name {
        "maven2" | "m2" | "maven" => Some(length),
        "repository" | "repositories" | "artifactory" | "groups" => Some(length + 1),
        _ if TOP_GROUPS.contains(name) => Some(length - 1),
        _ => None,
    });
    marked.unwrap_or(0)
}

//! Python's simple index: `/simple/NAME/`, which links to files anywhere.

use std::io::Read;

use aee_lockfile::package_name;
use aee_plan::Service;
use serde::Deserialize;

use super::{JSON, Kind, Wanted, is_name};
use crate::inspect::head::Head;
use crate::location::Location;

pub const EITHER: &str =
    "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html; q=0.1, text/html; q=0.01";

/// `inside` is the part of `names` under the registry, if they lie there.
pub(super) fn wanted(
    base: &Location,
    inside: Option<&[&str]>,
    names: &[&str],
    head: &Head,
) -> Option<Wanted> {
    let normal = |name: &str| {
        Some(package_name(Service::Pip, name)).filter(|normal| is_name(name, "-_.") && !normal.is_empty())
    };
    if let Some((name, version)) = names.last().and_then(|last| file(last)) {
        return Some(Wanted {
            name: Some(normal(name)?),
            version: Some(version.to_owned()),
            kind: Kind::File(None),
        });
    }
    let accept = if head.header("accept").contains("simple.v1+json") { EITHER } else { "text/html" };
    let (name, version, kind) = match (inside, names) {
        (Some(["simple", name] | ["simple", name, ""]), _) if !name.is_empty() && !is_simple(base) => {
            (name, None, Kind::Page(base.join(&["simple", &normal(name)?, ""]), accept))
        }
        (Some([name] | [name, ""]), _) => (name, None, Kind::Page(base.join(&[&normal(name)?, ""]), accept)),
        // Poetry asks the default index for a release's details.
        (_, ["pypi", name, version, "json"]) if head.location.site.is(&base.site) => {
            (name, Some(*version), Kind::Page(base.at(&["pypi", &normal(name)?, version, "json"]), JSON))
        }
        _ => return None,
    };
    Some(Wanted { name: Some(normal(name)?), version: version.map(str::to_owned), kind })
}

fn is_simple(base: &Location) -> bool {
    base.path.last().is_some_and(|last| last.ends_with("simple"))
}

/// Where a package's page may be. A rule may name the index with or without its `/simple`.
pub fn pages(base: &Location, name: &str) -> Vec<Location> {
    (!is_simple(base))
        .then(|| base.join(&["simple", name, ""]))
        .into_iter()
        .chain([base.join(&[name, ""])])
        .collect()
}

/// The name and version in a distribution's file name.
fn file(name: &str) -> Option<(&str, &str)> {
    let name = name.strip_suffix(".metadata").unwrap_or(name);
    if let Some(wheel) = name.strip_suffix(".whl") {
        let mut parts = wheel.split('-');
        return parts.next().zip(parts.next());
    }
    [".tar.gz", ".zip", ".tar.bz2", ".tar.xz", ".tgz"]
        .iter()
        .find_map(|ending| name.strip_suffix(ending))?
        .rsplit_once('-')
}

#[derive(Deserialize)]
struct Page {
    files: Vec<File>,
}

#[derive(Deserialize)]
struct File {
    url: String,
}

/// As they are written, so perhaps relative. Each file has its metadata beside it, and its release's details.
pub fn links(name: &str, is_json: bool, mut body: impl Read) -> Option<Vec<String>> {
    let files: Vec<_> = if is_json {
        serde_json::from_reader::<_, Page>(body).ok()?.files.into_iter().map(|file| file.url).collect()
    } else {
        let mut page = String::new();
        body.read_to_string(&mut page).ok()?;
        let value = |after: &str| {
            Some(
                after
                    .trim_start_matches(['"', '\''])
                    .split(['"', '\'', '>', ' '])
                    .next()?
                    .replace("&amp;", "&")
                    .replace("&#43;", "+"),
            )
        };
        page.split("href=").skip(1).filter_map(value).collect()
    };
    let with_metadata = |link: String| {
        let link = link.split('#').next().unwrap_or_default();
        let (path, query) = link.split_at(link.find('?').unwrap_or(link.len()));
        let decoded =
            percent_encoding::percent_decode_str(path.rsplit('/').next().unwrap_or(path)).decode_utf8_lossy();
        let details = file(&decoded).map(|(_, version)| format!("/pypi/{name}/{version}/json"));
        [link.to_owned(), format!("{path}.metadata{query}")].into_iter().chain(details)
    };
    Some(files.into_iter().flat_map(with_metadata).collect())
}

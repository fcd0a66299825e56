//! Recognises requests to Cargo's sparse index.
//!
//! The index has `/config.json` and a page for each crate. Downloads are wherever the key `dl` of
//! `config.json` says, so they are recognised by the form of their path alone.

mod lockfile;
#[cfg(test)]
mod tests;

use crate::release::{FilteredPage, Keep, Release, time};
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use crate::index_page::IndexPage;
use crate::lock::{Error, Lock};
use crate::registry::{
    FetchedPage, Link, Observed, ObservedRequest, Registry, RegistryRequest, Wanted, WantedKind, is_name,
};

const CONFIG: &str = "config.json";
/// These stand for the parts of a download's URL in `dl`.
const MARKERS: [&str; 5] = ["{crate}", "{version}", "{prefix}", "{lowerprefix}", "{sha256-checksum}"];

pub struct Cargo;

impl Registry for Cargo {
    fn recognise(&self, request: &RegistryRequest<'_>) -> Option<Wanted> {
        let page = |name, page| Some(Wanted { name, version: None, kind: WantedKind::Page(page) });
        match request.inside {
            Some([CONFIG]) => return page(None, self.settings_page(request.base)?),
            Some([folders @ .., name])
                if is_name(name, "-_") && folders.join("/").eq_ignore_ascii_case(&index_prefix(name)) =>
            {
                return page(Some(name.to_ascii_lowercase()), index_page(request.base, name));
            }
            _ => {}
        }
        let (name, version) =
            release_in_file_name(request.path.last()?).or_else(|| release_in_folders(request.path))?;
        is_name(name, "-_").then(|| Wanted {
            name: Some(name.to_ascii_lowercase()),
            version: Some(version.to_owned()),
            kind: WantedKind::File(None),
        })
    }

    fn index_pages(&self, base: &[String], name: &str) -> Vec<IndexPage> {
        vec![index_page(base, name)]
    }

    fn links(&self, page: &FetchedPage<'_>, body: &mut dyn Read) -> Option<Vec<Link>> {
        let lines = BufReader::new(body).lines().collect::<Result<Vec<_>, _>>().ok()?;
        let releases = lines.iter().filter_map(|line| serde_json::from_str::<IndexLine>(line).ok());
        releases
            .map(|release| {
                download_url(page.settings, &release.name, &release.vers, &release.cksum).map(Link::Written)
            })
            .collect()
    }

    fn releases(&self, _: &FetchedPage<'_>, body: &[u8]) -> Option<Vec<Release>> {
        let text = str::from_utf8(body).ok()?;
        Some(Vec::from_iter(text.lines().filter_map(release)))
            .filter(|all| !all.is_empty() || text.trim().is_empty())
    }

    fn filter_page(
        &self,
        _: &FetchedPage<'_>,
        body: &[u8],
        _: (&url::Url, &str),
        keep: Keep<'_>,
    ) -> Option<FilteredPage> {
        let lines = str::from_utf8(body).ok()?.split_inclusive('\n');
        let kept: String = lines.filter(|line| release(line).is_some_and(|release| keep(&release))).collect();
        Some(FilteredPage { media_type: "text/plain", body: kept.into() })
    }

    fn read_lockfile(&self, path: &Path, lock: &mut Lock) -> Result<(), Error> {
        lock.parse(path, lockfile::cargo)
    }

    fn user_agent(&self) -> &'static str {
        "cargo/1 (aee)"
    }

    fn observe(&self, request: &ObservedRequest<'_>) -> Option<Observed> {
        match request.path {
            _ if request.client != "cargo" || !request.is_read => None,
            [.., last] if last.ends_with(".crate") || last.ends_with(".tar.gz") || *last == "download" => {
                Some(Observed::Download)
            }
            [base @ .., CONFIG] => Some(Observed::Package { base_length: base.len(), name: None }),
            [base @ .., "1" | "2", name] if name.len() < 3 => Some(Observed::package(base, name)),
            [base @ .., _, _, name] => Some(Observed::package(base, name)),
            _ => None,
        }
    }

    fn settings_page(&self, base: &[String]) -> Option<IndexPage> {
        Some(IndexPage::under(base, &[CONFIG], "*/*"))
    }

    fn accepts_settings(&self, settings: &Value) -> bool {
        settings.get("dl").is_some_and(Value::is_string)
    }

    fn usual_link(&self, settings: &Value, name: &str, version: &str) -> Option<String> {
        download_url(settings, name, version, "")
    }
}

fn index_page(base: &[String], name: &str) -> IndexPage {
    let path = format!("{}/{name}", index_prefix(name)).to_ascii_lowercase();
    IndexPage::under(base, &path.split('/').collect::<Vec<_>>(), "*/*")
}

/// Expands the `dl` template of `config.json`. With no marker in it, `/NAME/VERSION/download` is appended.
fn download_url(settings: &Value, name: &str, version: &str, checksum: &str) -> Option<String> {
    let template = settings.get("dl")?.as_str()?;
    if !MARKERS.iter().any(|marker| template.contains(marker)) {
        return Some(format!("{}/{name}/{version}/download", template.trim_end_matches('/')));
    }
    let values = [name, version, &index_prefix(name), &index_prefix(name).to_ascii_lowercase(), checksum];
    Some(
        MARKERS
            .iter()
            .zip(values)
            .fold(template.to_owned(), |link, (marker, value)| link.replace(marker, value)),
    )
}

/// Returns whether `text` starts as a semantic version does, with `MAJOR.MINOR.`.
fn is_version(text: &str) -> bool {
    text.split('.').take(2).filter(|number| number.parse::<u64>().is_ok()).count() == 2
        && text.matches('.').count() >= 2
}

/// Finds the crate and its version in `NAME-VERSION.crate`.
fn release_in_file_name(file: &str) -> Option<(&str, &str)> {
    let stem = file.strip_suffix(".crate").or(file.strip_suffix(".tar.gz"))?;
    let mut cuts = stem.match_indices('-').filter_map(|(at, _)| stem.get(..at).zip(stem.get(at + 1..)));
    cuts.find(|(_, version)| is_version(version))
}

/// Finds the crate and its version in a path such as `NAME/VERSION/download`.
fn release_in_folders<'a>(path: &[&'a str]) -> Option<(&'a str, &'a str)> {
    let pairs = path.array_windows().rev().map(|[name, version]| (*name, version.trim_end_matches(".crate")));
    pairs.into_iter().find(|(_, version)| is_version(version))
}

/// Returns the folders of a crate's page in the index. `name` is ASCII.
fn index_prefix(name: &str) -> String {
    let part = |range| name.get(range).unwrap_or_default();
    match name.len() {
        length @ ..3 => length.to_string(),
        3 => format!("3/{}", part(0..1)),
        _ => format!("{}/{}", part(0..2), part(2..4)),
    }
}

/// One line of a crate's page in the index.
#[derive(Deserialize)]
struct IndexLine {
    name: String,
    vers: String,
    cksum: String,
    pubtime: Option<String>,
    #[serde(default)]
    deps: Vec<Dependency>,
}

#[derive(Deserialize)]
struct Dependency {
    name: String,
    /// This is the crate's own name, if `name` is another that the dependent gives it.
    package: Option<String>,
    kind: Option<String>,
}

/// Returns `None` for a line that Cargo skips too.
fn release(line: &str) -> Option<Release> {
    let IndexLine { vers, pubtime, deps, .. } = serde_json::from_str(line).ok()?;
    let needed = deps.into_iter().filter(|one| one.kind.as_deref() != Some("dev"));
    Some(Release {
        version: vers,
        file: None,
        published: pubtime.as_deref().and_then(time),
        needs: needed.map(|one| one.package.unwrap_or(one.name).to_ascii_lowercase()).collect(),
    })
}

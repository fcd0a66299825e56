//! Recognises requests to a Go module proxy, and to the checksum database behind it.
//!
//! A module has `@v/list` and `@latest`, and each version has an `.info`, a `.mod` and a `.zip`. In a path, a
//! capital letter is written as `!` and the small letter. Names are kept as `go.mod` spells them.

mod database;
mod lockfile;
#[cfg(test)]
mod tests;
mod version;

use crate::release::{self, FilteredPage, Keep, Need, Release, time};
use std::io::Read;
use std::path::Path;

use serde::Deserialize;

use crate::composed::{Composed, Confirmation, ListFormat};
use crate::index_page::IndexPage;
use crate::lock::{Error, Lock, Malformed};
use crate::registry::{
    FetchedPage, Link, Observed, ObservedRequest, Registry, RegistryRequest, Wanted, WantedKind, is_name,
};

const VERSIONS: &str = "@v";
const LATEST: &str = "@latest";
const CLIENT: &str = "go-http-client";
/// In `go.sum`, this follows a version of which only the `go.mod` is pinned.
const MOD_ONLY: &str = "/go.mod";

pub struct Go;

impl Registry for Go {
    fn recognise(&self, request: &RegistryRequest<'_>) -> Option<Wanted> {
        let base = request.base;
        let Some(inside) = request.inside else {
            return database::direct(request).filter(|_| !request.is_on_registry_host);
        };
        match inside {
            // The first name of a module's path has a dot, so no module starts with this.
            [database::PREFIX, host, rest @ ..] => database::proxied(base, host, rest),
            [module @ .., VERSIONS, "list"] | [module @ .., LATEST] => {
                about(module, |name| Some(Composed::at(base, inside).wanted(Some(name), None)))
            }
            [module @ .., VERSIONS, file] => about(module, |name| {
                let (version, extension) = file.rsplit_once('.')?;
                let version = unescape(version)?;
                let pin = match extension {
                    "zip" if version::is_canonical(&version) => version.clone(),
                    "mod" if version::is_canonical(&version) => format!("{version}{MOD_ONLY}"),
                    "info" => format!("{version}{MOD_ONLY}"),
                    _ => return None,
                };
                let composed = of_version(Composed::at(base, inside), base, module, version);
                Some(composed.wanted(Some(name), Some(pin)))
            }),
            _ => None,
        }
    }

    fn index_pages(&self, base: &[String], name: &str) -> Vec<IndexPage> {
        let path = format!("{}/{VERSIONS}/list", escape(name));
        vec![IndexPage::under(base, &Vec::from_iter(path.split('/')), "*/*")]
    }

    /// No page of a proxy has links, since every path is composed.
    fn links(&self, _: &FetchedPage<'_>, _: &mut dyn Read) -> Option<Vec<Link>> {
        None
    }

    fn releases(&self, page: &FetchedPage<'_>, body: &[u8]) -> Option<Vec<Release>> {
        let text = str::from_utf8(body).ok()?;
        if page.path.last()? == "list" {
            return Some(listed_versions(text).ok()?.into_iter().map(undated).collect());
        }
        let Info { version, time: date } = serde_json::from_str(text).ok()?;
        Some(vec![Release { published: date.as_deref().and_then(time), ..undated(version) }])
    }

    fn filter_page(
        &self,
        page: &FetchedPage<'_>,
        body: &[u8],
        _: (&url::Url, &str),
        keep: Keep<'_>,
    ) -> Option<FilteredPage> {
        let kept = self.releases(page, body)?.into_iter().filter(|release| keep(release));
        let text: String = kept.map(|release| release.version + "\n").collect();
        Some(FilteredPage { media_type: "text/plain", body: text.into() })
    }

    fn release_page(&self, base: &[String], name: &str, version: &str) -> Option<IndexPage> {
        let path = match version.trim_end_matches(MOD_ONLY) {
            release::LATEST => format!("{}/{LATEST}", escape(name)),
            version => format!("{}/{VERSIONS}/{}.info", escape(name), escape(version)),
        };
        Some(IndexPage::under(base, &Vec::from_iter(path.split('/')), "*/*"))
    }

    fn metadata_files(&self, file: &str) -> Vec<String> {
        let version = file.strip_suffix(".mod").or(file.strip_suffix(".zip"));
        version.map(|version| format!("{version}.mod")).into_iter().collect()
    }

    fn needs(&self, package: &str, _: &str, body: &[u8]) -> Option<Vec<Need>> {
        let required = required_modules(str::from_utf8(body).ok()?);
        Some(required.into_iter().map(|name| Need { by: package.to_owned(), name }).collect())
    }

    fn read_lockfile(&self, path: &Path, lock: &mut Lock) -> Result<(), Error> {
        lock.parse(path, lockfile::go_sum)
    }

    fn user_agent(&self) -> &'static str {
        "Go-http-client/1.1 (aee)"
    }

    fn observe(&self, request: &ObservedRequest<'_>) -> Option<Observed> {
        if request.client != CLIENT || !request.is_read {
            return None;
        }
        let (above, is_download) = match request.path {
            [above @ .., VERSIONS, file] => (above, file.ends_with(".mod") || file.ends_with(".zip")),
            [above @ .., LATEST] => (above, false),
            path => return database::observe(path),
        };
        let base_length = above.iter().position(|name| name.contains('.'))?;
        // `go get` asks for the versions of every prefix of a package's path, and most of those are no
        // modules. So only a download names one.
        let name = module_name(above.get(base_length..)?).filter(|_| is_download);
        Some(Observed::Package { base_length, name })
    }

    fn is_unlisted(&self, request: &ObservedRequest<'_>) -> bool {
        let version = request.path.last().and_then(|file| file.strip_suffix(".mod"));
        version.is_some_and(|version| version::pseudo_base(version).is_some())
    }

    /// `go get` gives up at any other status, even for a path that it only tries on the way to the module.
    fn denies_as_not_found(&self, _client: &str) -> bool {
        true
    }

    fn probes_parents(&self, path: &[&str]) -> bool {
        path.last().is_some_and(|last| ["list", LATEST].contains(last) || last.ends_with(".info"))
    }
}

/// Returns what `read` makes of a request about a module. One that it cannot read still names the module, so
/// that a `deny` sees it.
fn about(module: &[&str], read: impl FnOnce(String) -> Option<Wanted>) -> Option<Wanted> {
    let other = |name| Wanted { name: Some(name), version: None, kind: WantedKind::Other };
    match module_name(module) {
        Some(name) => read(name.clone()).or_else(|| Some(other(name))),
        None => Some(module.join("/").replace('!', "")).filter(|name| is_module(name)).map(other),
    }
}

/// Adds what confirms a version, or a query for one, of the module whose escaped path is `module`.
fn of_version(composed: Composed, base: &[String], module: &[&str], version: String) -> Composed {
    let list = |format: ListFormat, tail: &[&str]| format.at(base, &[module, tail].concat());
    let (lists, if_missing) = if version::pseudo_base(&version).is_some() {
        let why = "the proxy does not list a pseudo-version but for the latest; pin it with `locked`";
        (vec![list(ListFormat::GoLatest, &[LATEST])], why)
    } else if version::is_canonical(&version) {
        (vec![list(ListFormat::GoVersions, &[VERSIONS, "list"])], "the proxy lists no such version")
    } else {
        (Vec::new(), "the name of a commit or a branch is free text; ask for a version")
    };
    Composed {
        has_plain_version: version::is_plain(&version),
        version: Some(Confirmation { entry: version, lists, if_missing }),
        ..composed
    }
}

fn module_name(escaped: &[&str]) -> Option<String> {
    unescape(&escaped.join("/")).filter(|name| is_module(name))
}

fn is_module(name: &str) -> bool {
    is_name(name, "-._~/")
        && name.split('/').all(|part| !part.is_empty() && !part.starts_with('.') && !part.ends_with('.'))
}

fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        if c.is_ascii_uppercase() {
            escaped.push('!');
        }
        escaped.push(c.to_ascii_lowercase());
    }
    escaped
}

/// Returns `None` unless `escaped` is the one spelling that `escape` gives.
fn unescape(escaped: &str) -> Option<String> {
    let mut text = String::new();
    let mut chars = escaped.chars();
    while let Some(c) = chars.next() {
        text.push(match c {
            '!' => chars.next().filter(char::is_ascii_lowercase)?.to_ascii_uppercase(),
            'A'..='Z' => return None,
            _ => c,
        });
    }
    Some(text)
}

/// Reads `@v/list`. A line may have a time after its version, and `go` skips one that has no version.
pub(crate) fn listed_versions(text: &str) -> Result<Vec<String>, Malformed> {
    let firsts = text.lines().filter_map(|line| line.split_whitespace().next());
    let versions: Vec<_> = firsts.filter(|first| version::is_canonical(first)).map(str::to_owned).collect();
    if versions.is_empty() && !text.trim().is_empty() {
        return Err(Malformed("it is not a list of versions".to_owned()));
    }
    Ok(versions)
}

/// Reads `@latest`.
pub(crate) fn latest_version(text: &str) -> Result<Vec<String>, Malformed> {
    serde_json::from_str(text)
        .map(|Info { version, .. }| vec![version])
        .map_err(|_| Malformed("it is not JSON with a `Version`".to_owned()))
}

/// What `@latest` and a version's `.info` say.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Info {
    version: String,
    time: Option<String>,
}

fn undated(version: String) -> Release {
    Release { version, ..Release::default() }
}

/// Returns the modules that a `go.mod` requires, on lines of their own or in a block.
fn required_modules(text: &str) -> Vec<String> {
    let mut modules = Vec::new();
    let mut block = None;
    for line in text.lines() {
        let line = line.split("//").next().unwrap_or(line).replace('(', " ( ").replace(['"', '`'], "");
        match (Vec::from_iter(line.split_whitespace()).as_slice(), &block) {
            ([")"], _) => block = None,
            ([directive, "("], None) => block = Some(*directive == "require"),
            (["require", module, _], None) | ([module, _], Some(true)) => modules.push((*module).to_owned()),
            _ => {}
        }
    }
    modules
}

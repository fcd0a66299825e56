//! Recognises requests to Python's simple index.
//!
//! A project's page is `/simple/NAME/`. It links to files anywhere, so a download is recognised by its file
//! name alone. Names are normalized as in PEP 503.

mod distribution;
mod html;
mod lockfile;
mod releases;
#[cfg(test)]
mod tests;

use self::distribution::parse_distribution_name;
use crate::release::{FilteredPage, Keep, Need, Release};
use std::collections::HashSet;
use std::io::Read;
use std::path::Path;

use aee_vocabulary::RegistryKind;
use percent_encoding::percent_decode_str;
use serde::Deserialize;

use self::html::{Anchor, HtmlPage};
use crate::index_page::{IndexPage, join};
use crate::lock::{Error, Lock, VersionMatch, name_and_extension, package_name};
use crate::registry::{
    FetchedPage, JSON, Link, Observed, ObservedRequest, Registry, RegistryRequest, Wanted, WantedKind,
    is_name,
};

const ACCEPT_JSON_OR_HTML: &str =
    "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html; q=0.1, text/html; q=0.01";

pub struct Pip;

impl Registry for Pip {
    fn recognise(&self, request: &RegistryRequest<'_>) -> Option<Wanted> {
        let &RegistryRequest { base, path, inside, .. } = request;
        let normal = |name: &str| {
            Some(package_name(RegistryKind::Pip, name))
                .filter(|normal| is_name(name, "-_.") && !normal.is_empty())
        };
        if let Some((name, version)) = path.last().and_then(|last| parse_distribution_name(last)) {
            return Some(Wanted {
                name: Some(normal(name)?),
                version: Some(version.to_owned()),
                kind: WantedKind::File(None),
            });
        }
        let accept =
            if request.accept.contains("simple.v1+json") { ACCEPT_JSON_OR_HTML } else { "text/html" };
        let (name, version, page) = match (inside, path) {
            (Some(["simple", name] | ["simple", name, ""]), _)
                if !name.is_empty() && !ends_with_simple(base) =>
            {
                (name, None, IndexPage::under(base, &["simple", &normal(name)?, ""], accept))
            }
            (Some([name] | [name, ""]), _) => {
                (name, None, IndexPage::under(base, &[&normal(name)?, ""], accept))
            }
            // Poetry asks the default index for a release's details.
            (_, ["pypi", name, version, "json"]) if request.is_on_registry_host => (
                name,
                Some(*version),
                IndexPage::under(&[], &["pypi", &normal(name)?, version, "json"], JSON),
            ),
            _ => return None,
        };
        Some(Wanted {
            name: Some(normal(name)?),
            version: version.map(str::to_owned),
            kind: WantedKind::Page(page),
        })
    }

    /// A rule may name the index with or without its `/simple`.
    fn index_pages(&self, base: &[String], name: &str) -> Vec<IndexPage> {
        let direct = IndexPage::under(base, &[name, ""], ACCEPT_JSON_OR_HTML);
        if ends_with_simple(base) {
            vec![direct]
        } else {
            vec![IndexPage::under(base, &["simple", name, ""], ACCEPT_JSON_OR_HTML), direct]
        }
    }

    /// Each file also has its metadata beside it, and a page with its release's details.
    fn links(&self, page: &FetchedPage<'_>, body: &mut dyn Read) -> Option<Vec<Link>> {
        let mut links = Vec::new();
        let files: Vec<_> = if page.is_json {
            serde_json::from_reader::<_, ProjectPage>(body)
                .ok()?
                .files
                .into_iter()
                .map(|file| file.url)
                .collect()
        } else {
            let HtmlPage { base, anchors } = HtmlPage::read(body)?;
            links.extend(base.map(Link::Base));
            anchors.into_iter().map(|anchor| anchor.href).collect()
        };
        for link in files {
            let link = link.split('#').next().unwrap_or_default();
            let (path, query) = link.split_at(link.find('?').unwrap_or(link.len()));
            let name = percent_decode_str(path.rsplit('/').next().unwrap_or(path)).decode_utf8_lossy();
            links.extend([link.to_owned(), format!("{path}.metadata{query}")].map(Link::Written));
            if let Some((_, version)) = parse_distribution_name(&name) {
                links.push(Link::Path(join(&[], &["pypi", page.package, version, "json"])));
            }
        }
        Some(links)
    }

    fn releases(&self, page: &FetchedPage<'_>, body: &[u8]) -> Option<Vec<Release>> {
        releases::read(body, page.is_json)
    }

    fn filter_page(
        &self,
        page: &FetchedPage<'_>,
        body: &[u8],
        request: (&url::Url, &str),
        keep: Keep<'_>,
    ) -> Option<FilteredPage> {
        releases::filter(body, page.is_json, request, keep)
    }

    fn accept_for_dates(&self) -> &'static str {
        ACCEPT_JSON_OR_HTML
    }

    /// Not every index serves a wheel's metadata by itself, and that of a source distribution names no build tools.
    fn metadata_files(&self, file: &str) -> Vec<String> {
        match file.trim_end_matches(".metadata") {
            file if file.ends_with(".whl") => vec![format!("{file}.metadata"), file.to_owned()],
            file if parse_distribution_name(file).is_some() => vec![file.to_owned()],
            _ => Vec::new(),
        }
    }

    fn needs(&self, package: &str, file: &str, body: &[u8]) -> Option<Vec<Need>> {
        distribution::needs(package, file, body)
    }

    fn read_lockfile(&self, path: &Path, lock: &mut Lock) -> Result<(), Error> {
        let (name, extension) = name_and_extension(path);
        if matches!(extension.as_str(), "lock" | "toml") && !name.starts_with("requirements") {
            lock.parse(path, lockfile::toml)
        } else {
            lockfile::requirements(path, lock)
        }
    }

    fn user_agent(&self) -> &'static str {
        "pip/24 (aee)"
    }

    fn observe(&self, request: &ObservedRequest<'_>) -> Option<Observed> {
        let is_page = request.accept.contains("html") || request.accept.contains("simple");
        match request.path {
            _ if !["pip", "uv", "poetry"].contains(&request.client) => None,
            [.., "pip"] | [.., "pip", "json"] => Some(Observed::Chatter),
            _ if !request.is_read => None,
            [.., last] if !is_page || parse_distribution_name(last).is_some() || *last == "download" => {
                Some(Observed::Download)
            }
            [base @ .., name] => Some(Observed::package(base, name)),
            [] => None,
        }
    }

    fn version_match(&self) -> VersionMatch {
        VersionMatch::Loose(lockfile::pin_selects)
    }

    /// pip and Poetry go on to their next index after a 403 too.
    fn package_list(&self, client: &str, page: &IndexPage) -> Option<IndexPage> {
        let [index @ .., _, last] = page.path.as_slice() else { return None };
        (client == "uv" && last.is_empty()).then(|| IndexPage::under(index, &[""], ACCEPT_JSON_OR_HTML))
    }

    /// A page in HTML might be any page, such as one to log in. It counts as the list only if a link on it
    /// leads to a project of this index, and has that project's name as its text.
    fn listed_packages(&self, page: &FetchedPage<'_>, body: &mut dyn Read) -> Option<HashSet<String>> {
        let normal = |name: &str| package_name(RegistryKind::Pip, name.trim().trim_end_matches('/'));
        if page.is_json {
            let list: ProjectList = serde_json::from_reader(body).ok()?;
            return Some(list.projects.iter().map(|project| normal(&project.name)).collect());
        }
        let index = page.path.iter().rfind(|name| !name.is_empty()).map_or("", String::as_str);
        let mut names = HashSet::new();
        let mut is_list = false;
        for Anchor { href, text, .. } in HtmlPage::read(body)?.anchors {
            let path = percent_decode_str(href.split(['?', '#']).next()?).decode_utf8_lossy();
            let mut folders = path.trim_end_matches("index.html").trim_end_matches('/').rsplit('/');
            let (linked, shown) = (normal(folders.next()?), normal(&text));
            let is_in_index = folders.next().is_none_or(|above| above == "." || above == index);
            is_list |= is_in_index && linked == shown && !shown.is_empty();
            names.extend([linked, shown]);
        }
        is_list.then_some(names)
    }

    /// pip checks whether it is out of date.
    fn is_chatter(&self, client: &str, path: &[&str]) -> bool {
        client == "pip" && path.iter().rfind(|name| !name.is_empty()) == Some(&client)
    }
}

fn ends_with_simple(base: &[String]) -> bool {
    base.last().is_some_and(|last| last.ends_with("simple"))
}

/// A project's page in the JSON form of the simple index.
#[derive(Deserialize)]
struct ProjectPage {
    files: Vec<ProjectFile>,
}

#[derive(Deserialize)]
struct ProjectFile {
    url: String,
}

/// The index's own page in the JSON form.
#[derive(Deserialize)]
struct ProjectList {
    projects: Vec<Project>,
}

#[derive(Deserialize)]
struct Project {
    name: String,
}

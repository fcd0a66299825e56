//! Recognises requests to an npm registry: `/NAME` and `/NAME/-/NAME-VERSION.tgz`, where a name may have a
//! scope. Some registries keep tarballs at other paths, which leave only if the index or a lockfile has them.
//!
//! Names are not folded, since npm tells upper case from lower.

mod lockfile;
mod releases;
#[cfg(test)]
mod tests;

use crate::release::{FilteredPage, Keep, Release};
use std::collections::HashMap;
use std::io::Read;
use std::path::Path;

use serde::Deserialize;

use crate::index_page::{IndexPage, join};
use crate::lock::{Error, Lock, name_and_extension};
use crate::registry::{
    FetchedPage, JSON, Link, Observed, ObservedRequest, Registry, RegistryRequest, Wanted, WantedKind,
    is_name,
};

/// This `Accept` header asks for a package's abbreviated metadata, which is all that an install needs.
const ACCEPT_ABBREVIATED: &str = "application/vnd.npm.install-v1+json; q=1.0, application/json; q=0.8, */*";

/// JSR keeps its tarballs under this name, as `/~/REVISION/@jsr/NAME/VERSION.tgz`. It is no package.
const TARBALL_FOLDER: &str = "~";

pub struct Npm;

impl Registry for Npm {
    fn recognise(&self, request: &RegistryRequest<'_>) -> Option<Wanted> {
        let &RegistryRequest { base, path, inside, accept, .. } = request;
        // GitHub's registry has a form of its own.
        if let Some(["download", scoped @ .., version, _]) = inside
            && let Some((name, [])) = split_package(scoped).filter(|(name, _)| name.starts_with('@'))
        {
            return Some(Wanted {
                name: Some(name),
                version: Some((*version).to_owned()),
                kind: WantedKind::File(None),
            });
        }
        let holds_only_tarballs = !request.is_on_registry_host || path.contains(&TARBALL_FOLDER);
        let inside = inside.filter(|names| names.first() != Some(&TARBALL_FOLDER));
        let (name, rest) =
            split_package(inside.or_else(|| strip_prefix_of_tarball(path, holds_only_tarballs))?)?;
        let accept = if accept.contains("install-v1") { ACCEPT_ABBREVIATED } else { JSON };
        let page = |tail: &[&str], accept| WantedKind::Page(IndexPage::under(base, tail, accept));
        let (version, kind) = match rest {
            [] | [""] if inside.is_some() => (None, page(&[&name], accept)),
            ["latest"] if inside.is_some() => (None, page(&[&name, "latest"], JSON)),
            [folders @ .., file] if let Some(version) = version_in_file_name(&name, file) => {
                let scope = name.split('/').next()?;
                let usual = inside.filter(|_| folders == ["-"] || folders == ["-", scope]);
                (Some(version), WantedKind::File(usual.map(|inside| join(base, inside))))
            }
            [.., file] if let Some(version) = version_as_file_name(file) => {
                (Some(version), WantedKind::File(None))
            }
            [version] if inside.is_some() && is_name(version, ".-+") => {
                (Some(*version), page(&[&name, version], JSON))
            }
            _ => (None, WantedKind::Other),
        };
        Some(Wanted { version: version.map(str::to_owned), name: Some(name), kind })
    }

    fn index_pages(&self, base: &[String], name: &str) -> Vec<IndexPage> {
        vec![IndexPage::under(base, &[name], ACCEPT_ABBREVIATED)]
    }

    /// Each version has its own page and a tarball. The tarball also counts at the usual place, since npm
    /// moves the default registry's links to a mirror.
    fn links(&self, page: &FetchedPage<'_>, body: &mut dyn Read) -> Option<Vec<Link>> {
        let package: Packument = serde_json::from_reader(body).ok()?;
        let unscoped = page.package.rsplit('/').next()?;
        let folder: Vec<_> = page.path.iter().flat_map(|name| name.split('/')).map(str::to_owned).collect();
        let mut links = Vec::new();
        for (version, Version { dist }) in package.versions {
            links.push(Link::Path(join(page.path, &[&version])));
            links.push(Link::Path(join(&folder, &["-", &format!("{unscoped}-{version}.tgz")])));
            if let Some(dist) = dist {
                links.push(Link::Written(dist.tarball));
            }
        }
        Some(links)
    }

    fn releases(&self, _: &FetchedPage<'_>, body: &[u8]) -> Option<Vec<Release>> {
        releases::read(body)
    }

    fn filter_page(
        &self,
        _: &FetchedPage<'_>,
        body: &[u8],
        _: (&url::Url, &str),
        keep: Keep<'_>,
    ) -> Option<FilteredPage> {
        Some(FilteredPage { media_type: JSON, body: releases::filter(body, keep)? })
    }

    /// The abbreviated page has no dates.
    fn accept_for_dates(&self) -> &'static str {
        JSON
    }

    fn read_lockfile(&self, path: &Path, lock: &mut Lock) -> Result<(), Error> {
        let (name, extension) = name_and_extension(path);
        match extension.as_str() {
            _ if name.ends_with("bun.lock") => lock.parse(path, lockfile::bun),
            "lockb" => Err(Error {
                file: path.to_owned(),
                reason: "it is in Bun's binary format; `bun install --save-text-lockfile` writes a bun.lock"
                    .to_owned(),
            }),
            "json" => lock.parse(path, lockfile::npm),
            "yaml" | "yml" => lock.parse(path, lockfile::pnpm),
            _ => lock.parse(path, lockfile::yarn),
        }
    }

    fn user_agent(&self) -> &'static str {
        "npm/10 (aee)"
    }

    fn observe(&self, request: &ObservedRequest<'_>) -> Option<Observed> {
        match request.path {
            _ if !["npm", "pnpm", "yarn", "bun"].contains(&request.client) => None,
            path if path.windows(2).any(|pair| pair == ["-", "npm"]) || path.last() == Some(&"npm") => {
                Some(Observed::Chatter)
            }
            _ if !request.is_read => None,
            [base @ .., TARBALL_FOLDER, _, scope, name, _]
            | [base @ .., scope, name, "-", _]
            | [base @ .., scope, name]
                if scope.starts_with('@') =>
            {
                Some(Observed::package(base, &format!("{scope}/{name}")))
            }
            [base @ .., name, "-", _] => Some(Observed::package(base, name)),
            path if path.contains(&"-") => None,
            [base @ .., name] => Some(Observed::package(base, name)),
            [] => None,
        }
    }

    fn shows_json_errors(&self) -> bool {
        true
    }

    /// Chatter here is an audit, or a client's check whether it is out of date.
    fn is_chatter(&self, client: &str, path: &[&str]) -> bool {
        let is_about_itself = ["npm", "pnpm", "yarn"].contains(&client)
            && path.iter().rfind(|name| !name.is_empty()) == Some(&client);
        is_about_itself || path.windows(4).any(|four| four == ["-", "npm", "v1", "security"])
    }
}

/// Returns a tarball's path from its package's name on. That name stands before a `-`, or else before the
/// file's own name, in a place that holds only tarballs.
fn strip_prefix_of_tarball<'a, 'b>(path: &'a [&'b str], holds_only_tarballs: bool) -> Option<&'a [&'b str]> {
    let is_tarball = holds_only_tarballs && path.last().is_some_and(|last| last.ends_with(".tgz"));
    let file = || path.len().checked_sub(1).filter(|_| is_tarball);
    let end = path.iter().rposition(|name| *name == "-").or_else(file)?;
    let scope =
        end.checked_sub(2).filter(|start| path.get(*start).is_some_and(|scope| scope.starts_with('@')));
    path.get(scope.or(end.checked_sub(1))?..)
}

/// Returns the version in `NAME-VERSION.tgz`, where the name is the package's without its scope.
fn version_in_file_name<'a>(package: &str, file: &'a str) -> Option<&'a str> {
    file.strip_prefix(package.rsplit('/').next()?)?.strip_prefix('-')?.strip_suffix(".tgz")
}

/// Returns the version in `VERSION.tgz`.
fn version_as_file_name(file: &str) -> Option<&str> {
    file.strip_suffix(".tgz").filter(|version| lockfile::is_version(version))
}

/// Splits a path into the package that it starts with, and the rest.
fn split_package<'a, 'b>(names: &'a [&'b str]) -> Option<(String, &'a [&'b str])> {
    let is_valid = |name: &str| is_name(name, "-._~") && name != "-";
    match names {
        [scope, name, rest @ ..] if scope.strip_prefix('@').is_some_and(is_valid) && is_valid(name) => {
            Some((format!("{scope}/{name}"), rest))
        }
        [name, rest @ ..] if is_valid(name) => Some(((*name).to_owned(), rest)),
        _ => None,
    }
}

/// A package's page, which npm calls a packument.
#[derive(Deserialize)]
struct Packument {
    versions: HashMap<String, Version>,
}

#[derive(Deserialize)]
struct Version {
    dist: Option<Dist>,
}

#[derive(Deserialize)]
struct Dist {
    tarball: String,
}

//! npm's registry: `/NAME` and `/NAME/-/NAME-VERSION.tgz`, where a name may have a scope.

use std::collections::HashMap;
use std::io::Read;

use serde::Deserialize;

use super::{JSON, Kind, Wanted, is_name};
use crate::inspect::head::Head;
use crate::location::Location;

pub const ABBREVIATED: &str = "application/vnd.npm.install-v1+json; q=1.0, application/json; q=0.8, */*";

/// `inside` is the part of `names` under the registry, if they lie there.
pub(super) fn wanted(
    base: &Location,
    inside: Option<&[&str]>,
    names: &[&str],
    head: &Head,
) -> Option<Wanted> {
    // GitHub's registry has a form of its own.
    if let Some(["download", scoped @ .., version, _]) = inside
        && let Some((name, [])) = package(scoped).filter(|(name, _)| name.starts_with('@'))
    {
        return Some(Wanted {
            name: Some(name),
            version: Some((*version).to_owned()),
            kind: Kind::File(None),
        });
    }
    let (name, rest) = match inside {
        Some(inside) => package(inside)?,
        // A download host has a prefix of its own.
        None => {
            let dash = names.iter().rposition(|name| *name == "-")?;
            let scoped = dash
                .checked_sub(2)
                .filter(|start| names.get(*start).is_some_and(|scope| scope.starts_with('@')));
            package(names.get(scoped.or(dash.checked_sub(1))?..)?)?
        }
    };
    let (short, accept) = (
        name.rsplit('/').next()?,
        if head.header("accept").contains("install-v1") { ABBREVIATED } else { JSON },
    );
    let (version, kind) = match rest {
        [] | [""] if inside.is_some() => (None, Kind::Page(base.join(&[&name]), accept)),
        ["latest"] if inside.is_some() => (None, Kind::Page(base.join(&[&name, "latest"]), JSON)),
        [version] if inside.is_some() && is_name(version, ".-+") => {
            (Some(*version), Kind::Page(base.join(&[&name, version]), JSON))
        }
        ["-", middle @ .., file]
            if let Some(version) =
                file.strip_prefix(short).and_then(|rest| rest.strip_prefix('-')?.strip_suffix(".tgz")) =>
        {
            let usual =
                inside.filter(|_| middle.is_empty() || middle == name.split('/').take(1).collect::<Vec<_>>());
            (Some(version), Kind::File(usual.map(|inside| base.join(inside))))
        }
        _ => (None, Kind::Other),
    };
    Some(Wanted { version: version.map(str::to_owned), name: Some(name), kind })
}

fn package<'a, 'b>(names: &'a [&'b str]) -> Option<(String, &'a [&'b str])> {
    let fits = |name: &str| is_name(name, "-._~") && name != "-";
    match names {
        [scope, name, rest @ ..] if scope.strip_prefix('@').is_some_and(fits) && fits(name) => {
            Some((format!("{scope}/{name}"), rest))
        }
        [name, rest @ ..] if fits(name) => Some(((*name).to_owned(), rest)),
        _ => None,
    }
}

#[derive(Deserialize)]
struct Package {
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

/// Each version's own page and its tarball, also at the usual place: npm moves the default registry's links to a mirror.
pub fn links(page: &Location, name: &str, body: impl Read) -> Option<Vec<String>> {
    let package: Package = serde_json::from_reader(body).ok()?;
    let (short, folder) = (name.rsplit('/').next()?, page.at(&page.names()));
    let each = package.versions.into_iter().flat_map(|(version, Version { dist })| {
        let own = [page.join(&[&version]), folder.join(&["-", &format!("{short}-{version}.tgz")])]
            .map(|link| link.to_string());
        own.into_iter().chain(dist.map(|dist| dist.tarball))
    });
    Some(each.collect())
}

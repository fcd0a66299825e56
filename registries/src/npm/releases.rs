//! Reads the releases on a package's page, and writes the page again without some of them.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use crate::release::{Keep, LATEST, Release, time};

/// Only the parts that change are parsed, since a page can have many megabytes.
type Fields<'a> = BTreeMap<String, &'a RawValue>;

/// Old releases have all sorts of values in these fields, so none has a fixed type.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Manifest {
    dependencies: Value,
    optional_dependencies: Value,
    peer_dependencies: Value,
}

struct Packument<'a> {
    fields: Fields<'a>,
    versions: Fields<'a>,
    times: BTreeMap<String, Value>,
    tags: BTreeMap<String, Value>,
}

impl<'a> Packument<'a> {
    fn parse(body: &'a [u8]) -> Option<Self> {
        let fields: Fields<'_> = serde_json::from_slice(body).ok()?;
        let text = |name: &str| fields.get(name).map_or("{}", |field| field.get());
        let [times, tags] =
            ["time", "dist-tags"].map(|name| serde_json::from_str(text(name)).unwrap_or_default());
        Some(Self { versions: serde_json::from_str(text("versions")).ok()?, times, tags, fields })
    }

    fn release(&self, version: &str) -> Release {
        let published = self.times.get(version).and_then(Value::as_str).and_then(time);
        Release { version: version.to_owned(), published, ..Release::default() }
    }
}

pub fn read(body: &[u8]) -> Option<Vec<Release>> {
    let page = Packument::parse(body)?;
    let with_needs = |(version, manifest): (&String, &&RawValue)| Release {
        needs: needs(&serde_json::from_str(manifest.get()).unwrap_or_default()),
        ..page.release(version)
    };
    let latest = page.tags.get(LATEST).and_then(Value::as_str);
    let latest = latest.map(|version| Release { version: LATEST.to_owned(), ..page.release(version) });
    Some(page.versions.iter().map(with_needs).chain(latest).collect())
}

/// A tag whose version is left out is dropped, but for `latest`, which moves back.
pub fn filter(body: &[u8], keep: Keep<'_>) -> Option<Vec<u8>> {
    let mut page = Packument::parse(body)?;
    let dropped =
        Vec::from_iter(page.versions.keys().filter(|version| !keep(&page.release(version))).cloned());
    for version in &dropped {
        page.versions.remove(version);
        page.times.remove(version);
    }
    let Packument { fields, versions, times, mut tags } = page;
    let latest =
        tags.get(LATEST).and_then(Value::as_str).and_then(|version| semver::Version::parse(version).ok());
    tags.retain(|_, version| version.as_str().is_some_and(|version| versions.contains_key(version)));
    let parsed = versions.keys().filter_map(|text| Some((semver::Version::parse(text).ok()?, text)));
    let best = parsed.max_by_key(|(version, _)| {
        (version.pre.is_empty(), latest.as_ref().is_none_or(|latest| version <= latest), version.clone())
    });
    if let Some((_, version)) = best {
        tags.entry(LATEST.to_owned()).or_insert_with(|| version.as_str().into());
    }
    let changed = [
        ("versions", to_raw_value(&versions).ok()?),
        ("time", to_raw_value(&times).ok()?),
        ("dist-tags", to_raw_value(&tags).ok()?),
    ];
    let mut fields: Fields<'_> = fields;
    fields.extend(changed.iter().map(|(name, value)| ((*name).to_owned(), &**value)));
    serde_json::to_vec(&fields).ok()
}

/// Leaves out what comes from git, a URL or a path. Optional peers count, since npm asks for their pages.
fn needs(manifest: &Manifest) -> Vec<String> {
    let entries = |field| Value::as_object(field).into_iter().flatten();

    let package = |(name, range): (&String, &Value)| match range.as_str().unwrap_or_default() {
        range if let Some(alias) = range.strip_prefix("npm:") => Some(
            alias
                .rsplit_once('@')
                .map(|(name, _)| name)
                .filter(|name| !name.is_empty())
                .unwrap_or(alias)
                .to_owned(),
        ),
        range if range.contains([':', '/']) => None,
        _ => Some(name.clone()),
    };
    entries(&manifest.dependencies)
        .chain(entries(&manifest.optional_dependencies))
        .chain(entries(&manifest.peer_dependencies))
        .filter_map(package)
        .collect()
}

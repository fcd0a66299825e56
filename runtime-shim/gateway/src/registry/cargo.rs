//! Cargo's sparse index: `/config.json`, a file for each crate, and downloads where `dl` says.

use std::io::{BufRead, Read};

use serde::Deserialize;

use super::{Kind, Wanted, is_name};
use crate::location::Location;

pub const CONFIG: &str = "config.json";
const MARKERS: [&str; 5] = ["{crate}", "{version}", "{prefix}", "{lowerprefix}", "{sha256-checksum}"];

/// `inside` is the part of `names` under the registry, if they lie there.
pub fn wanted(base: &Location, inside: Option<&[&str]>, names: &[&str]) -> Option<Wanted> {
    let page = |name: Option<String>, location| {
        Some(Wanted { name, version: None, kind: Kind::Page(location, "*/*") })
    };
    match inside {
        Some([CONFIG]) => return page(None, base.join(&[CONFIG])),
        Some([folders @ .., name])
            if is_name(name, "-_") && folders.join("/").eq_ignore_ascii_case(&prefix(name)) =>
        {
            return page(Some(name.to_ascii_lowercase()), index(base, name));
        }
        _ => {}
    }
    let is_version = |text: &str| {
        text.split('.').take(2).filter(|number| number.parse::<u64>().is_ok()).count() == 2
            && text.matches('.').count() >= 2
    };
    let in_file = |file: &'_ str| {
        let stem = file.strip_suffix(".crate").or(file.strip_suffix(".tar.gz"))?;
        let mut cuts = stem.match_indices('-').filter_map(|(at, _)| stem.get(..at).zip(stem.get(at + 1..)));
        cuts.find(|(_, version)| is_version(version))
            .map(|(name, version)| (name.to_owned(), version.to_owned()))
    };
    let in_folders = || {
        let pair = |pair: &[&str]| {
            if let [name, version] = *pair {
                Some((name.to_owned(), version.trim_end_matches(".crate").to_owned()))
            } else {
                None
            }
        };
        names.windows(2).rev().filter_map(pair).find(|(_, version)| is_version(version))
    };
    let (name, version) =
        in_file(names.last()?).or_else(in_folders).filter(|(name, _)| is_name(name, "-_"))?;
    Some(Wanted { name: Some(name.to_ascii_lowercase()), version: Some(version), kind: Kind::File(None) })
}

/// `name` is ASCII.
fn prefix(name: &str) -> String {
    let part = |range| name.get(range).unwrap_or_default();
    match name.len() {
        length @ ..3 => length.to_string(),
        3 => format!("3/{}", part(0..1)),
        _ => format!("{}/{}", part(0..2), part(2..4)),
    }
}

pub fn index(base: &Location, name: &str) -> Location {
    let path = format!("{}/{name}", prefix(name)).to_ascii_lowercase();
    base.join(&path.split('/').collect::<Vec<_>>())
}

#[derive(Deserialize)]
pub struct Config {
    dl: String,
}

#[derive(Deserialize)]
struct Release {
    name: String,
    vers: String,
    cksum: String,
}

impl Config {
    pub fn download(&self, name: &str, version: &str, checksum: &str) -> String {
        if !MARKERS.iter().any(|marker| self.dl.contains(marker)) {
            return format!("{}/{name}/{version}/download", self.dl.trim_end_matches('/'));
        }
        let values = [name, version, &prefix(name), &prefix(name).to_ascii_lowercase(), checksum];
        MARKERS.iter().zip(values).fold(self.dl.clone(), |link, (marker, value)| link.replace(marker, value))
    }

    pub fn links(&self, body: impl Read) -> Option<Vec<String>> {
        let lines = std::io::BufReader::new(body).lines().collect::<Result<Vec<_>, _>>().ok()?;
        let releases = lines.iter().filter_map(|line| serde_json::from_str::<Release>(line).ok());
        Some(releases.map(|release| self.download(&release.name, &release.vers, &release.cksum)).collect())
    }
}

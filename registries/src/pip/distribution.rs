//! Reads a wheel or a source distribution: its file's name, and the requirements in its metadata.

use std::io::{Cursor, Read};

use aee_vocabulary::RegistryKind;

use crate::lock::package_name;
use crate::release::Need;

const MAX_METADATA_BYTES: u64 = 4 << 20;
const MAX_UNPACKED_BYTES: u64 = 512 << 20;
/// No more extras than this are read from one requirement, or from its condition.
const MAX_EXTRAS: usize = 16;
/// A source distribution that names no build tools is built with these.
const USUAL_BUILD_TOOLS: [&str; 2] = ["setuptools", "wheel"];

/// Returns the project and version in the file name of a wheel or a source distribution, or of its
/// `.metadata`.
pub fn parse_distribution_name(name: &str) -> Option<(&str, &str)> {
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

/// Returns what a distribution, or its `.metadata`, says that `package` needs. For a source distribution that
/// includes the tools that build it.
pub fn needs(package: &str, file: &str, body: &[u8]) -> Option<Vec<Need>> {
    let mut found = if file.ends_with(".metadata") {
        vec![("METADATA".to_owned(), String::from_utf8_lossy(body).into_owned())]
    } else if file.ends_with(".whl") || file.ends_with(".zip") {
        from_zip(body)?
    } else {
        from_tar(body)?
    };
    let project = found.iter().position(|(name, _)| name == "pyproject.toml").map(|at| found.remove(at).1);
    let headers =
        found.first()?.1.lines().take_while(|line| !line.is_empty()).filter_map(|line| line.split_once(':'));
    let required = headers.filter(|(name, _)| name.eq_ignore_ascii_case("Requires-Dist"));
    let mut requirements = Vec::from_iter(required.map(|(_, requirement)| requirement.to_owned()));
    if !file.contains(".whl") {
        requirements.extend(USUAL_BUILD_TOOLS.map(str::to_owned));
        requirements.extend(project.as_deref().and_then(build_tools).unwrap_or_default());
    }
    Some(requirements.iter().flat_map(|requirement| needs_in(package, requirement)).collect())
}

/// Returns a file's own name if it is one of those that say what a distribution needs.
fn metadata_name(path: &str) -> Option<String> {
    let (folder, name) = path.split_once('/')?;
    let is_wanted = if folder.ends_with(".dist-info") {
        name == "METADATA"
    } else {
        ["PKG-INFO", "pyproject.toml"].contains(&name)
    };
    is_wanted.then(|| name.to_owned())
}

fn read_text(file: impl Read) -> Option<String> {
    let mut bytes = Vec::new();
    file.take(MAX_METADATA_BYTES).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

fn from_zip(body: &[u8]) -> Option<Vec<(String, String)>> {
    let mut archive = zip::ZipArchive::new(Cursor::new(body)).ok()?;
    let named = |index| Some((index, metadata_name(&archive.name_for_index(index)?.ok()?)?));
    let mut wanted = Vec::from_iter((0..archive.len()).filter_map(named));
    // A wheel's own metadata comes before any that it has packed.
    wanted.sort_by(|(_, one), (_, other)| one.cmp(other));
    wanted.dedup_by(|(_, one), (_, other)| one == other);
    wanted.into_iter().map(|(index, name)| Some((name, read_text(archive.by_index(index).ok()?)?))).collect()
}

fn from_tar(body: &[u8]) -> Option<Vec<(String, String)>> {
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(body).take(MAX_UNPACKED_BYTES));
    let mut found = Vec::<(String, String)>::new();
    // A long name is an entry of its own, which would otherwise be held in memory at any length.
    for entry in archive.entries().ok()?.raw(true) {
        let entry = entry.ok()?;
        let name = metadata_name(&String::from_utf8_lossy(&entry.path_bytes()));
        if let Some(name) = name.filter(|name| found.iter().all(|(known, _)| known != name)) {
            found.push((name, read_text(entry)?));
        }
    }
    Some(found)
}

fn build_tools(project: &str) -> Option<Vec<String>> {
    let project: toml::Table = project.parse().ok()?;
    project.get("build-system")?.get("requires")?.clone().try_into().ok()
}

/// Reads one requirement, such as `name[part] >= 1; extra == "socks"`. One under an extra is needed only by that
/// part of `package`, and one with a URL comes from no index.
fn needs_in(package: &str, requirement: &str) -> Vec<Need> {
    let normal = |name: &str| package_name(RegistryKind::Pip, name.trim());
    let (wanted, marker) = requirement.split_once(';').unwrap_or((requirement, ""));
    let is_in_name = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let wanted = wanted.trim();
    let (name, rest) = wanted.split_at(wanted.find(|c| !is_in_name(c)).unwrap_or(wanted.len()));
    if name.is_empty() || rest.contains('@') {
        return Vec::new();
    }
    let name = normal(name);
    let parts =
        rest.trim_start().strip_prefix('[').and_then(|list| list.split_once(']')).map(|(list, _)| list);
    let parts = parts
        .into_iter()
        .flat_map(|list| list.split(','))
        .take(MAX_EXTRAS)
        .map(|part| format!("{name}[{}]", normal(part)));
    let names = Vec::from_iter(parts.chain([name.clone()]));

    let pieces = Vec::from_iter(marker.split(['"', '\'']));
    let extras = pieces.chunks_exact(2).filter_map(|pair| match pair {
        [before, extra] if before.replace(' ', "").ends_with("extra==") => {
            Some(format!("{package}[{}]", normal(extra)))
        }
        _ => None,
    });
    let mut needing = Vec::from_iter(extras.take(MAX_EXTRAS));
    if needing.is_empty() {
        needing.push(package.to_owned());
    }
    needing
        .iter()
        .flat_map(|by| names.iter().map(|name| Need { by: by.clone(), name: name.clone() }))
        .collect()
}

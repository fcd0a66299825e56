//! Reads Python's lockfiles in TOML, and pip's requirements files, in which every package must be pinned.

use std::collections::HashSet;
use std::path::Path;

use pep440_rs::{Version, VersionSpecifier};
use toml::Value;

use crate::lock::{Error, Lock, Malformed, read_text};
use crate::toml_lockfile::{Package, for_each_package};

/// A requirements file and those that it includes may be this many files in all.
const MAX_FILES: usize = 64;

/// Reads a requirements file, and each file that it includes with `-r`.
pub fn requirements(path: &Path, lock: &mut Lock) -> Result<(), Error> {
    let mut pending = vec![path.to_owned()];
    let mut seen = HashSet::new();
    while let Some(path) = pending.pop() {
        let error = |reason| Error { file: path.clone(), reason };
        if !seen.insert(path.canonicalize().map_err(|reason| error(reason.to_string()))?) {
            continue;
        }
        if seen.len() > MAX_FILES {
            return Err(error(format!("`-r` leads to more than {MAX_FILES} files")));
        }
        if seen.len() > 1 {
            lock.files.push(path.clone());
        }
        for (number, line) in logical_lines(&read_text(&path)?) {
            if let Some(other) = ["--requirement", "-r"].iter().find_map(|flag| line.strip_prefix(flag)) {
                pending.push(
                    path.with_file_name("")
                        .join(other.trim_start_matches('=').trim().trim_matches(['"', '\''])),
                );
                continue;
            }
            let requirement = line
                .split(';')
                .next()
                .and_then(|requirement| requirement.split(" --").next())
                .unwrap_or_default();
            // Options, paths and URLs take nothing from the index.
            if requirement.is_empty()
                || requirement.starts_with(['-', '.'])
                || requirement.contains(['/', '@'])
                || requirement.ends_with(".whl")
            {
                continue;
            }
            let (name, version) = parse_pin(requirement)
                .ok_or_else(|| error(format!("line {number} is not pinned as NAME==VERSION; `pip freeze` or `uv pip compile` pins them all")))?;
            lock.pin(name, version, None);
        }
    }
    Ok(())
}

/// Joins continued lines and drops comments. Each result comes with the number of its first line.
fn logical_lines(text: &str) -> Vec<(usize, String)> {
    let mut all = Vec::<(usize, String)>::new();
    let mut continues = false;
    for (number, line) in (1..).zip(text.lines()) {
        let spaced = format!(" {}", line.replace(char::is_whitespace, " "));
        let line = spaced.split(" #").next().unwrap_or_default().trim();
        let content = line.trim_end_matches('\\');
        match all.last_mut() {
            Some((_, statement)) if continues => statement.extend([" ", content]),
            _ => all.push((number, content.to_owned())),
        }
        continues = content != line;
    }
    all
}

/// Splits `NAME[EXTRAS]==VERSION` into its name and version. Returns `None` for a range or a wildcard.
fn parse_pin(requirement: &str) -> Option<(&str, &str)> {
    let (name, version) = requirement.split_once("==")?;
    let name = name.split(['[', '(']).next()?.trim();
    let version = version.trim_matches(['=', ' ', ')']);
    let plain = |text: &str, marks: &str| {
        !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
    };
    (plain(name, "-_.") && plain(version, "-_.+!")).then_some((name, version))
}

/// Returns whether `==pin` selects `version` by PEP 440: 1.0 is 1.0.0, and a pin with no local part takes
/// any.
pub fn pin_selects(pin: &str, version: &str) -> bool {
    match (pin.parse::<Version>(), version.parse::<Version>()) {
        (Ok(pin), Ok(version)) => VersionSpecifier::equals_version(pin).contains(&version),
        _ => pin.eq_ignore_ascii_case(version),
    }
}

/// Reads a uv.lock, a poetry.lock, a pdm.lock or a pylock.toml.
pub fn toml(text: &str, lock: &mut Lock) -> Result<(), Malformed> {
    let is_index = |source: &Value| {
        source.get("registry").is_some() || source.get("type").and_then(Value::as_str) == Some("legacy")
    };
    for_each_package(
        text,
        "a uv.lock, poetry.lock or pylock.toml",
        |Package { name, version, source, sdist, wheels }| {
            if let Some(version) = version.filter(|_| source.as_ref().is_none_or(is_index)) {
                lock.pin(&name, &version, sdist.iter().chain(&wheels).filter_map(|file| file.url.as_deref()));
            }
        },
    )
}

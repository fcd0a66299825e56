//! Reads the lockfiles of npm, pnpm, yarn and Bun. A package that is installed under an alias is pinned by
//! its real name.

use std::collections::{HashMap, HashSet};

use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde::de::IgnoredAny;
use yaml_rust2::parser::{Event, Parser};

use crate::lock::{Lock, Malformed};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PackageLock {
    lockfile_version: u32,
    #[serde(default)]
    packages: HashMap<String, PackageEntry>,
    #[serde(default)]
    dependencies: HashMap<String, DependencyEntry>,
}

/// An entry of `packages`, which lockfile versions 2 and 3 have.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PackageEntry {
    /// The real name is given only if the package is installed under an alias.
    name: Option<String>,
    version: Option<String>,
    resolved: Option<serde_json::Value>,
    #[serde(default)]
    in_bundle: bool,
    #[serde(default)]
    bundle_dependencies: serde_json::Value,
    #[serde(default)]
    dependencies: serde_json::Value,
}

/// An entry of the `dependencies` tree, which is read only in lockfile version 1.
#[derive(Deserialize)]
struct DependencyEntry {
    version: Option<String>,
    resolved: Option<serde_json::Value>,
    #[serde(default)]
    dependencies: HashMap<String, DependencyEntry>,
}

/// Reads a package-lock.json or an npm-shrinkwrap.json.
pub fn npm(text: &str, lock: &mut Lock) -> Result<(), Malformed> {
    let file: PackageLock = serde_json::from_str(text).map_err(|error| {
        Malformed(format!(
            "it is not a package-lock.json from line {}, column {} on",
            error.line(),
            error.column()
        ))
    })?;
    let mut pin = |name: &str, version: &str, resolved: &Option<serde_json::Value>| {
        let resolved = resolved.as_ref().and_then(serde_json::Value::as_str);
        if is_version(version) && resolved.is_none_or(|url| url.starts_with("http")) {
            lock.pin(name, version, resolved);
        }
    };
    let bundled = bundled_paths(&file.packages);
    for (path, PackageEntry { name, version, resolved, .. }) in &file.packages {
        if bundled.contains(path.as_str()) {
            continue;
        }
        if let Some(((_, installed), version)) = path.rsplit_once("node_modules/").zip(version.as_ref()) {
            pin(name.as_deref().unwrap_or(installed), version, resolved);
        }
    }
    let mut pending: Vec<_> = file.dependencies.iter().filter(|_| file.lockfile_version < 2).collect();
    while let Some((name, DependencyEntry { version, resolved, dependencies })) = pending.pop() {
        let version = version.as_deref().unwrap_or_default();
        let (name, version) =
            version.strip_prefix("npm:").and_then(split_name_and_version).unwrap_or((name, version));
        pin(name, version, resolved);
        pending.extend(dependencies);
    }
    Ok(())
}

/// Returns the entries that come in another package's tarball, which npm never downloads. The mark `inBundle`
/// does not show that: npm goes by the package's `bundleDependencies`, and by what those need inside it.
fn bundled_paths(packages: &HashMap<String, PackageEntry>) -> HashSet<&str> {
    let mut bundled = HashSet::new();
    let is_downloaded =
        |(path, entry): &(&String, &PackageEntry)| path.contains("node_modules/") && !entry.in_bundle;
    for (top, entry) in packages.iter().filter(is_downloaded) {
        let listed =
            entry.bundle_dependencies.as_array().into_iter().flatten().filter_map(serde_json::Value::as_str);
        let mut pending = Vec::from_iter(listed.map(|name| (top.as_str(), name)));
        while let Some((from, name)) = pending.pop() {
            let above = std::iter::successors(Some(from), |path| Some(path.rsplit_once("/node_modules/")?.0));
            let mut places = above.take_while(|path| path.len() >= top.len());
            let found =
                places.find_map(|place| packages.get_key_value(&format!("{place}/node_modules/{name}")));
            if let Some((path, inner)) =
                found.filter(|(_, inner)| inner.in_bundle && inner.resolved.is_none())
                && bundled.insert(path.as_str())
            {
                let needs = inner.dependencies.as_object().into_iter().flat_map(serde_json::Map::keys);
                pending.extend(needs.map(|name| (path.as_str(), name.as_str())));
            }
        }
    }
    bundled
}

/// Reads a pnpm-lock.yaml. It follows the parser's events and builds no tree, which YAML aliases could blow
/// up.
pub fn pnpm(text: &str, lock: &mut Lock) -> Result<(), Malformed> {
    let mut parser = Parser::new_from_str(text);
    // Each entry says whether an open node is a mapping, and gives the key whose value is being read.
    let mut open_nodes = Vec::<(bool, Option<String>)>::new();
    let mut has_version = false;
    loop {
        let (event, _) = parser
            .next_token()
            .map_err(|error| Malformed(format!("it is not YAML from line {} on", error.marker().line())))?;
        let scalar = match event {
            Event::StreamEnd if has_version => return Ok(()),
            Event::StreamEnd => {
                return Err(Malformed("it has no lockfileVersion, so it is not a pnpm-lock.yaml".to_owned()));
            }
            Event::MappingStart(..) | Event::SequenceStart(..) => {
                open_nodes.push((matches!(event, Event::MappingStart(..)), None));
                continue;
            }
            Event::MappingEnd | Event::SequenceEnd => open_nodes.pop().and(None),
            Event::Scalar(text, ..) => Some(text),
            Event::Alias(_) => None,
            _ => continue,
        };
        let keys: Vec<_> = open_nodes.iter().take(5).map(|(_, key)| key.as_deref()).collect();
        match (keys.as_slice(), scalar.as_deref()) {
            ([Some("lockfileVersion")], _) => has_version = true,
            ([Some("packages"), None], Some(key)) if let Some((name, version)) = pnpm_key(key) => {
                lock.pin(name, version, None)
            }
            ([Some("packages"), Some(key), Some("resolution"), Some("tarball")], url)
                if let Some((name, version)) = pnpm_key(key) =>
            {
                lock.pin(name, version, url);
            }
            _ => {}
        }
        if let Some((true, key)) = open_nodes.last_mut() {
            *key = if key.is_none() { Some(scalar.unwrap_or_default()) } else { None };
        }
    }
}

/// Splits a key of `packages` into a name and a version. The key is `name@1.0.0`, `/name@1.0.0(peer@2)`, or
/// before lockfile version 6 `/name/1.0.0_peer@2`.
fn pnpm_key(key: &str) -> Option<(&str, &str)> {
    let key = key.trim_start_matches('/').split('(').next()?;
    let start = if key.starts_with('@') { key.find('/')? + 1 } else { 0 };
    let end = start + key.get(start..)?.find(['@', '/'])?;
    let version = key.get(end + 1..)?.split('_').next()?;
    is_version(version).then_some((key.get(..end)?, version))
}

/// Reads a yarn.lock. Each entry is a head line and then indented fields, and version 1 differs from later
/// ones only in punctuation.
pub fn yarn(text: &str, lock: &mut Lock) -> Result<(), Malformed> {
    let mut entries = Vec::<(usize, &str, HashMap<&str, &str>)>::new();
    // YAML has a key of over 1,024 characters as `? KEY`. The next line starts with its `:`, and a field may
    // follow that.
    let mut awaits_colon = false;
    for (number, line) in (1..).zip(text.lines().map(str::trim_end)) {
        let field = line.strip_prefix("  ").or(line.strip_prefix(": "));
        match entries.last_mut() {
            _ if line.is_empty() || line.trim_start().starts_with('#') => {}
            Some((_, _, fields)) if line.starts_with(if awaits_colon { ':' } else { ' ' }) => {
                awaits_colon = false;
                if let Some((key, value)) = field.and_then(|field| field.split_once(' ')) {
                    fields.insert(key.trim_end_matches(':'), value.trim().trim_matches('"'));
                }
            }
            _ if awaits_colon => {
                return Err(Malformed(format!("line {number} lacks the `:` of the key before it")));
            }
            _ if let Some(key) = line.strip_prefix("? ").filter(|key| key.contains('@')) => {
                awaits_colon = true;
                entries.push((number, key, HashMap::new()));
            }
            _ if line.ends_with(':') && (line.contains('@') || line == "__metadata:") => {
                entries.push((number, line, HashMap::new()))
            }
            _ => {
                return Err(Malformed(format!(
                    "line {number} is not a yarn.lock entry; npm's lockfile ends in .json, and pnpm's in .yaml"
                )));
            }
        }
    }
    for (number, head, fields) in entries.into_iter().filter(|(_, head, _)| *head != "__metadata:") {
        let version = fields
            .get("version")
            .ok_or_else(|| Malformed(format!("the entry at line {number} has no version")))?;
        let wanted = fields
            .get("resolution")
            .copied()
            .unwrap_or_else(|| head.split(',').next().unwrap_or(head).trim_matches(['"', ':']));
        let Some((name, range)) = split_name_and_version(wanted) else { continue };
        let (range, parameters) = range.split_once("::__archiveUrl=").unwrap_or((range, ""));
        let alias = range
            .strip_prefix("npm:")
            .map(|real| split_name_and_version(real).map_or(name, |(real, _)| real));
        // Later versions give a tarball's URL only if it is not the usual one.
        let archive =
            percent_decode_str(parameters.split('&').next().unwrap_or_default()).decode_utf8_lossy();
        let resolved = fields.get("resolved").copied().unwrap_or(&archive).split('#').next();
        if alias.is_some()
            || !range.contains([':', '/'])
            || (range.starts_with("http") && range.ends_with(".tgz"))
        {
            lock.pin(alias.unwrap_or(name), version, resolved);
        }
    }
    Ok(())
}

#[derive(Deserialize)]
struct BunLock {
    #[serde(rename = "lockfileVersion")]
    _version: u32,
    #[serde(default)]
    packages: HashMap<String, Vec<BunField>>,
}

/// An item of a package's list. The first is `NAME@SOURCE`. For a package from a registry the source is its
/// version, and the second item is its URL, or empty for the default registry.
#[derive(Deserialize)]
#[serde(untagged)]
enum BunField {
    Text(String),
    Other(IgnoredAny),
}

/// Reads a bun.lock, which is JSON with trailing commas.
pub fn bun(text: &str, lock: &mut Lock) -> Result<(), Malformed> {
    let options = jsonc_parser::ParseOptions {
        allow_loose_object_property_names: false,
        allow_missing_commas: false,
        ..Default::default()
    };
    let file: BunLock = jsonc_parser::parse_to_serde_value(text, &options).map_err(|error| {
        let (line, column) = (error.line_display(), error.column_display());
        Malformed(format!("it is not a bun.lock from line {line}, column {column} on"))
    })?;
    for fields in file.packages.values() {
        let text = |position: usize| match fields.get(position)? {
            BunField::Text(text) => Some(text.as_str()),
            BunField::Other(_) => None,
        };
        // The project's own entry has no name if its package.json has none.
        let Some((name, source)) =
            text(0).filter(|first| first.contains('@')).map(split_name_and_version).ok_or_else(|| {
                Malformed("an entry of its `packages` does not start with NAME@VERSION".to_owned())
            })?
        else {
            continue;
        };
        if is_version(source) {
            lock.pin(name, source, text(1));
        } else if let Some((_, file)) = source.rsplit_once('/').filter(|_| source.starts_with("http"))
            && let Some(version) = super::version_in_file_name(name, file)
        {
            lock.pin(name, version, Some(source));
        }
    }
    Ok(())
}

/// Splits at the first `@` that does not start a scope.
fn split_name_and_version(text: &str) -> Option<(&str, &str)> {
    let at = 1 + text.get(1..)?.find('@')?;
    text.get(..at).zip(text.get(at + 1..))
}

pub fn is_version(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_digit()) && !text.contains([':', '/'])
}

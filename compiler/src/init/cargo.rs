//! Writes the rules for a Cargo project: its caches, its settings and the sparse indexes that it uses.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use aee_plan::{RegistryKind, quote};
use toml::Value;

use super::StarterPolicy;
use super::project::{Project, files_modifier, read_text, read_toml, sanitized_url};

/// Adds the section on crates, if the project has a `Cargo.toml`.
pub fn write(project: &Project, starter: &mut StarterPolicy) {
    if !project.has(&["Cargo.toml"]) {
        return;
    }
    starter.section("Crates: downloads only. To add one, approve it or add the line that its denial gives.");
    let home = std::env::var_os("CARGO_HOME").map_or_else(|| project.home.join(".cargo"), PathBuf::from);
    // Under the private home, Cargo's own directory is already the sandbox's to write.
    if !home.starts_with(&project.top) {
        if !home.starts_with(&project.home) {
            starter.draft.list("private", [project.spell(&home)]);
        }
        starter.draft.list("cache", ["registry", "git"].map(|name| project.spell(&home.join(name))));
    }
    let directories = project.top.ancestors().map(|above| above.join(".cargo")).chain([home.clone()]);
    let files = directories
        .flat_map(|directory| ["config.toml", "config"].map(|name| directory.join(name)))
        .filter(|path| path.is_file());
    let mut indexes = BTreeSet::new();
    let mut is_replaced = false;
    for file in files.collect::<BTreeSet<_>>() {
        starter.grant_settings(project, &file);
        let settings = read_toml(&file);
        let each = |section: &str| {
            settings.get(section).and_then(Value::as_table).into_iter().flat_map(|named| named.values())
        };
        is_replaced |= each("source").any(|source| source.get("replace-with").is_some());
        let named = each("source")
            .filter_map(|one| one.get("registry"))
            .chain(each("registries").filter_map(|one| one.get("index")));
        indexes.extend(named.filter_map(Value::as_str).filter_map(sparse_index_url));
    }
    let is_index = |name: &String| name.starts_with("CARGO_REGISTRIES_") && name.ends_with("_INDEX");
    for (name, index) in std::env::vars_os().filter_map(|(name, value)| {
        Some((name.into_string().ok().filter(is_index)?, sparse_index_url(value.to_str()?)?))
    }) {
        starter.draft.rule(super::set_env(&name, &format!("sparse+{index}/")));
        indexes.insert(index);
    }
    let lockfiles: Vec<_> = project.files(|name| name == "Cargo.lock").collect();
    let pinned: String = lockfiles.iter().map(|path| read_text(path)).collect();
    indexes.extend(
        pinned
            .lines()
            .filter_map(|line| sparse_index_url(line.strip_prefix("source = \"")?.trim_end_matches('"'))),
    );

    let cached = cached_index_configs(&home);
    if !is_replaced && (lockfiles.is_empty() || pinned.contains("source = \"registry+")) {
        let default = default_index(project);
        if default.is_none() {
            let why = "Cargo did not say where its default index is";
            starter
                .draft
                .offer("allow cargo fetch \"https://INDEX\" files \"https://DOWNLOADS\"".to_owned(), why);
        }
        indexes.extend(default);
    }
    let locks = project.locks(lockfiles.into_iter(), RegistryKind::Cargo, &mut starter.draft);
    for index in &indexes {
        let host = url::Url::parse(index).ok().and_then(|url| url.host_str().map(str::to_owned));
        let settings = host
            .and_then(|host| cached.get(&host).cloned())
            .or_else(|| project.fetch(&format!("{index}/config.json")));
        let settings: serde_json::Value =
            settings.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default();
        let files = files_modifier(index, settings.get("dl").and_then(serde_json::Value::as_str).into_iter());
        starter.draft.rule(format!(
            "allow cargo fetch {}{files}{}",
            quote(index),
            project.locked_modifier(&locks, &["Cargo.toml"])
        ));
        starter.expectations.push(format!("http PUT {}", quote(&format!("{index}/api/v1/crates/new"))));
    }
}

/// Returns the URL of a `sparse+` index, without credentials. Any other kind of index gives `None`.
fn sparse_index_url(index: &str) -> Option<String> {
    sanitized_url(index.strip_prefix("sparse+")?)
}

/// Returns the `config.json` of each index that Cargo has used, by the index's host.
fn cached_index_configs(home: &Path) -> BTreeMap<String, String> {
    let entries = home.join("registry/index").read_dir().into_iter().flatten().flatten();
    let each = entries.filter_map(|entry| {
        Some((
            entry.file_name().to_str()?.rsplit_once('-')?.0.to_owned(),
            read_text(&entry.path().join("config.json")),
        ))
    });
    each.filter(|(_, settings)| !settings.is_empty()).collect()
}

/// Returns the URL of Cargo's default index. No setting names it, but the error that a proxy with an unknown
/// scheme causes does. Nothing is sent over the network.
fn default_index(project: &Project) -> Option<String> {
    let arguments = [
        "info",
        "no-such-crate",
        "--color=never",
        "--config",
        "http.proxy='none://none'",
        "--config",
        "net.retry=0",
    ];
    let stderr = project.run("cargo", &arguments, Path::new("/"))?.stderr;
    String::from_utf8_lossy(&stderr)
        .split('`')
        .find_map(|quoted| sanitized_url(quoted.strip_suffix("/config.json")?))
}

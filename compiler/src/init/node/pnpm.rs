//! Gives pnpm a `cache` for its store, at the path that the store has outside.
//!
//! Unless it is told where its store is, pnpm passes over one on another mount than the project's, and makes a
//! new one. It also refuses to change a `node_modules` that was installed from a store at another path.

use std::path::{Component, Path, PathBuf};

use aee_plan::quote;

use super::{read_settings, variable};
use crate::init::StarterPolicy;
use crate::init::project::Project;

/// pnpm reads the first from version 11 on, and the second before that.
const STORE_VARIABLES: [&str; 2] = ["pnpm_config_store_dir", "npm_config_store_dir"];

/// Adds the cache, and the variables that name it. `npmrc` is the user's file of npm's settings.
pub fn keep_store(project: &Project, npmrc: &Path, starter: &mut StarterPolicy) {
    let in_project = [".npmrc", "pnpm-workspace.yaml"].map(|name| project.top.join(name));
    // The variables would override the project's own choice.
    if in_project.iter().any(|file| store_setting(file).is_some()) {
        return;
    }
    let store = last_used_store(project)
        .or_else(|| chosen_store(project, npmrc))
        .unwrap_or_else(|| default_store(project));
    // pnpm expands `~` itself, but a `.` would be the directory that it runs in.
    let value = if store.starts_with(&project.top) {
        quote(&store.to_string_lossy())
    } else {
        starter.draft.rule(format!("cache {}", project.spell(&store)));
        project.spell(&store)
    };
    for name in STORE_VARIABLES {
        starter.draft.rule(format!("set env {} = {value}", quote(name)));
    }
}

/// Returns the store that `node_modules` was installed from. That record is the project's, and a cache hides
/// what is at its path, so it counts only if the path is one that pnpm would choose by itself.
fn last_used_store(project: &Project) -> Option<PathBuf> {
    let versioned = PathBuf::from(store_setting(&project.top.join("node_modules/.modules.yaml"))?);
    let store = versioned.parent()?;
    let is_usual = store.ends_with(".pnpm-store") || store.ends_with("pnpm/store");
    (is_usual && is_plain(store) && store.is_dir()).then(|| store.to_owned())
}

/// Returns the store that the user's variables or settings name.
fn chosen_store(project: &Project, npmrc: &Path) -> Option<PathBuf> {
    let settings = directory(project, "XDG_CONFIG_HOME", ".config").join("pnpm");
    let files = [settings.join("config.yaml"), settings.join("rc"), npmrc.to_owned()];
    let in_files = || files.iter().find_map(|file| store_setting(file));
    let chosen = STORE_VARIABLES.into_iter().find_map(variable).or_else(in_files)?;
    let store =
        chosen.strip_prefix("~/").map_or_else(|| PathBuf::from(&chosen), |rest| project.home.join(rest));
    is_plain(&store).then_some(store)
}

fn default_store(project: &Project) -> PathBuf {
    let data = || directory(project, "XDG_DATA_HOME", ".local/share").join("pnpm");
    std::env::var_os("PNPM_HOME").map_or_else(data, PathBuf::from).join("store")
}

fn directory(project: &Project, variable: &str, usual: &str) -> PathBuf {
    let chosen = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    chosen.unwrap_or_else(|| project.home.join(usual))
}

/// Returns the store's path in a settings file. Later versions write `.modules.yaml` as JSON.
fn store_setting(file: &Path) -> Option<String> {
    let (_, path) =
        read_settings(file).into_iter().rfind(|(key, _)| key == "store-dir" || key == "storeDir")?;
    Some(path.trim_end_matches([',', '"']).to_owned())
}

fn is_plain(path: &Path) -> bool {
    path.is_absolute() && !path.components().any(|name| name == Component::ParentDir)
}

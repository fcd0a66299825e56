//! Writes the rules for npm, pnpm, yarn and Bun: their caches, their settings and the registries that they use.

mod corepack;
mod pnpm;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use aee_plan::{RegistryKind, quote};
use aee_registries::Lock;
use toml::Value;

use self::corepack::PackageManagers;
use super::project::{Project, read_text, read_toml, sanitized_url};
use super::{StarterPolicy, set_env};

const LOCKFILES: [&str; 5] =
    ["package-lock.json", "npm-shrinkwrap.json", "pnpm-lock.yaml", "yarn.lock", "bun.lock"];
/// This lockfile cannot be read, and the policy says so if it is Bun's only one.
const BINARY_LOCKFILE: &str = "bun.lockb";

/// Adds the section on Node packages, if the project has a `package.json`.
pub fn write(project: &Project, starter: &mut StarterPolicy) {
    if !project.has(&["package.json"]) {
        return;
    }
    starter.section(
        "Node packages: downloads only. To add one, approve it or add the line that its denial gives.",
    );
    let managers = PackageManagers::named_by(project);
    let uses_pnpm = managers.has("pnpm") || project.has(&["pnpm-lock.yaml", "pnpm-workspace.yaml"]);
    let uses_yarn = managers.has("yarn") || project.has(&["yarn.lock"]);
    let uses_bun = managers.has("bun") || project.has(&["bun.lock", BINARY_LOCKFILE, "bunfig.toml"]);
    let caches = [
        (true, "~/.npm"),
        (uses_pnpm, "~/.cache/pnpm"),
        (uses_pnpm, "~/.local/state/pnpm"),
        (uses_yarn, "~/.cache/yarn"),
        (uses_yarn, "~/.yarn/berry"),
        (uses_bun, "~/.bun/install/cache"),
    ];
    starter.draft.list("cache", caches.iter().filter(|(is_used, _)| *is_used).map(|(_, path)| quote(path)));

    let user = variable("npm_config_userconfig").map_or_else(|| project.home.join(".npmrc"), PathBuf::from);
    let of_yarn = [".yarnrc", ".yarnrc.yml"].map(|name| project.home.join(name));
    let files: Vec<_> = [user.as_path()]
        .into_iter()
        .chain(of_yarn.iter().map(PathBuf::as_path))
        .chain(project.files(|name| [".npmrc", ".yarnrc", ".yarnrc.yml"].contains(&name)))
        .collect();
    let lines: Vec<_> = files.iter().flat_map(|file| read_settings(file)).collect();
    for file in &files {
        starter.grant_settings(project, file);
    }
    if uses_pnpm {
        pnpm::keep_store(project, &user, starter);
    }
    let (of_bun, of_bun_scopes) =
        if uses_bun { bun_registries(project, starter) } else { Default::default() };

    // npm knows its own default, and its settings outside the home. It is asked from outside the project,
    // whose own settings come first.
    let in_project = read_settings(&project.top.join(".npmrc"))
        .into_iter()
        .rfind(|(key, _)| key == "registry")
        .map(|(_, value)| value);
    let asked = || project.stdout_of("npm", &["config", "get", "registry"], Path::new("/"));
    // Bun takes the variable over its own settings, so that must agree with them.
    let main = variable("npm_config_registry").or(of_bun).or(in_project).or_else(asked);
    let main = main.and_then(|url| sanitized_url(&url));
    if let Some(url) = &main {
        starter.draft.rule(set_env("npm_config_registry", url));
        // From version 2 on, Yarn reads none of npm's settings, and has a default of its own.
        if uses_yarn && !files.iter().any(|file| names_yarn_registry(file)) {
            starter.draft.rule(set_env("YARN_NPM_REGISTRY_SERVER", url));
        }
    }
    let named = lines.iter().filter(|(key, _)| {
        key.ends_with(":registry") || key == "yarn-registry" || key == "npmRegistryServer"
    });
    let named = named.map(|(_, url)| url).chain(&of_bun_scopes).filter_map(|url| sanitized_url(url));
    let mut registries: BTreeSet<_> = main.iter().cloned().chain(named).collect();

    let binary =
        project.files(|name| name == BINARY_LOCKFILE).filter(|path| !path.with_extension("lock").exists());
    let lockfiles = project.files(|name| LOCKFILES.contains(&name)).chain(binary);
    let locks = project.locks(lockfiles, RegistryKind::Npm, &mut starter.draft);
    let downloads = locks.iter().flat_map(|(_, lock)| &lock.downloads);
    let bases = downloads.filter_map(|(url, name, _)| registry_of_tarball(url, name));
    registries.extend(bases.collect::<BTreeSet<_>>().iter().filter_map(|base| sanitized_url(base)));
    if registries.is_empty() {
        starter
            .draft
            .offer("allow npm install \"https://REGISTRY\"".to_owned(), "`npm config get registry` names it");
    }
    allow_registries(project, &registries, &locks, &lines, starter);
    managers.allow_fetching(main, starter);
}

/// Whether a file of Yarn's names the registry for all packages. A scope's own is indented.
fn names_yarn_registry(file: &Path) -> bool {
    let text = std::fs::read_to_string(file).unwrap_or_default();
    text.lines().any(|line| line.trim_start_matches(['\u{feff}', '"']).starts_with("npmRegistryServer"))
}

/// Reads one of npm's settings from the environment, where its name may be in either case.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).or_else(|_| std::env::var(name.to_uppercase())).ok()
}

/// Returns the URL of the registry that keeps a package's tarball at `url`, in npm's layout or in JSR's.
fn registry_of_tarball(url: &str, name: &str) -> Option<String> {
    let url = url.replace("%2f", "/").replace("%2F", "/");
    let of_jsr = url.split_once("/~/").filter(|(_, rest)| rest.contains(&format!("/{name}/")));
    Some(of_jsr.or(url.split_once(&format!("/{name}/-/")))?.0.to_owned())
}

/// Grants Bun's settings. Returns the registry that they make the default, and all that they name.
fn bun_registries(project: &Project, starter: &mut StarterPolicy) -> (Option<String>, Vec<String>) {
    let url = |registry: &Value| Some(registry.get("url").unwrap_or(registry).as_str()?.to_owned());
    let (user, top) = (project.home.join(".bunfig.toml"), project.top.join("bunfig.toml"));
    let mut default = None;
    let mut all = Vec::new();
    for file in [user.as_path()].into_iter().chain(project.files(|name| name == "bunfig.toml")) {
        starter.grant_settings(project, file);
        let Some(install) = read_toml(file).remove("install") else { continue };
        let registry = install.get("registry");
        if file == user || file == top {
            default = registry.and_then(url).or(default);
        }
        let scopes =
            install.get("scopes").and_then(Value::as_table).into_iter().flat_map(toml::Table::values);
        all.extend(scopes.chain(registry).filter_map(url));
    }
    (default, all)
}

/// Allows installing from each registry. `lines` are the keys and values of all the settings files.
fn allow_registries(
    project: &Project,
    registries: &BTreeSet<String>,
    locks: &[(PathBuf, Lock)],
    lines: &[(String, String)],
    starter: &mut StarterPolicy,
) {
    // The variable that holds each host's token, from lines such as `//HOST/:_authToken=${NAME}`.
    let tokens: BTreeMap<_, _> = lines
        .iter()
        .filter_map(|(key, value)| {
            Some((
                key.strip_suffix(":_authToken")?.trim_end_matches('/'),
                value.strip_prefix("${")?.strip_suffix('}')?,
            ))
        })
        .collect();
    for registry in registries {
        let rule = format!(
            "allow npm install {}{}",
            quote(registry),
            project.locked_modifier(locks, &["package.json"])
        );
        starter.draft.rule(rule);
        starter.expectations.push(format!("http PUT {}", quote(&format!("{registry}/any-package"))));
        // The project chooses both the variable and the host, so that is for its user to confirm.
        if let Some((_, variable)) = tokens
            .iter()
            .find(|(host, _)| registry.strip_prefix("https:").is_some_and(|rest| rest.starts_with(**host)))
        {
            starter.draft.offer(
                format!("secret registry = env {}", quote(variable)),
                "and add `with registry` above, if that needs a token",
            );
        }
    }
}

/// Returns the keys and values of an `.npmrc`, a `.yarnrc` or a simple YAML file.
fn read_settings(file: &Path) -> Vec<(String, String)> {
    let is_old_yarn = file.ends_with(".yarnrc");
    let separator = if is_old_yarn {
        " "
    } else if file.extension().is_some() {
        ": "
    } else {
        "="
    };
    let pair = |line: &str| {
        let (key, value) =
            line.trim_start().split_once(separator).filter(|_| !line.trim_start().starts_with(['#', ';']))?;
        let key =
            if is_old_yarn && key == "registry" { "yarn-registry" } else { key.trim().trim_matches('"') };
        Some((key.to_owned(), value.split_whitespace().next()?.trim_matches(['"', '\'']).to_owned()))
    };
    read_text(file).lines().filter_map(pair).collect()
}

//! Writes the rules for npm, pnpm and yarn: their caches, their settings and the registries that they use.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use aee_plan::{RegistryKind, quote};
use aee_registries::Lock;

use super::project::{Project, read_text, sanitized_url};
use super::{StarterPolicy, set_env};

const LOCKFILES: [&str; 4] = ["package-lock.json", "npm-shrinkwrap.json", "pnpm-lock.yaml", "yarn.lock"];

/// Adds the section on Node packages, if the project has a `package.json`.
pub fn write(project: &Project, starter: &mut StarterPolicy) {
    if !project.has(&["package.json"]) {
        return;
    }
    starter.section(
        "Node packages: downloads only. To add one, remove `locked` or change the lockfile outside.",
    );
    let caches = [
        ("package.json", "~/.npm"),
        ("pnpm-lock.yaml", "~/.local/share/pnpm/store"),
        ("yarn.lock", "~/.cache/yarn"),
    ];
    starter
        .draft
        .list("cache", caches.iter().filter(|(mark, _)| project.has(&[mark])).map(|(_, path)| quote(path)));

    let variable = |name: &str| std::env::var(name).or_else(|_| std::env::var(name.to_uppercase())).ok();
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

    // npm knows its own default, and its settings outside the home. It is asked from outside the project,
    // whose own settings come first.
    let in_project = read_settings(&project.top.join(".npmrc"))
        .into_iter()
        .rfind(|(key, _)| key == "registry")
        .map(|(_, value)| value);
    let asked = || project.stdout_of("npm", &["config", "get", "registry"], Path::new("/"));
    let main =
        variable("npm_config_registry").or(in_project).or_else(asked).and_then(|url| sanitized_url(&url));
    if let Some(url) = &main {
        starter.draft.rule(set_env("npm_config_registry", url));
    }
    let named = lines.iter().filter(|(key, _)| {
        key.ends_with(":registry") || key == "yarn-registry" || key == "npmRegistryServer"
    });
    let mut registries: BTreeSet<_> =
        main.into_iter().chain(named.filter_map(|(_, url)| sanitized_url(url))).collect();

    let locks =
        project.locks(project.files(|name| LOCKFILES.contains(&name)), RegistryKind::Npm, &mut starter.draft);
    let bases = locks.iter().flat_map(|(_, lock)| &lock.downloads).filter_map(|(url, name, _)| {
        Some(url.replace("%2f", "/").replace("%2F", "/").split_once(&format!("/{name}/-/"))?.0.to_owned())
    });
    registries.extend(bases.collect::<BTreeSet<_>>().iter().filter_map(|base| sanitized_url(base)));
    if registries.is_empty() {
        starter
            .draft
            .offer("allow npm install \"https://REGISTRY\"".to_owned(), "`npm config get registry` names it");
    }
    allow_registries(project, &registries, &locks, &lines, starter);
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

/// Returns the keys and values of an `.npmrc`, a `.yarnrc` or a `.yarnrc.yml`.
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

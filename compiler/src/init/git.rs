//! Writes the rules for git: fetching the project's remotes, its submodules and the repositories that its
//! lockfiles name, and reading the user's settings. Pushing is left as a comment, which is
//! the forge's module if it has one.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use aee_plan::quote;

use super::forge::Forge;
use super::project::{Project, read_text, sanitized_url};
use super::{StarterPolicy, set_env};
use aee_draft::secrets::holds_token;

const MAX_REPOSITORIES: usize = 200;

/// Adds the section on git, if the project is a repository or depends on one.
pub fn write(project: &Project, starter: &mut StarterPolicy) {
    let values = |file: &[&str], pattern| {
        let listed = project.stdout_of(
            "git",
            &[&["config", "--null"], file, &["--get-regexp", pattern]].concat(),
            &project.top,
        );
        listed
            .unwrap_or_default()
            .split('\0')
            .filter_map(|entry| over_https(entry.split_once('\n')?.1))
            .collect::<BTreeSet<_>>()
    };
    let has_repository = project.top.join(".git").exists();
    let remotes = if has_repository { values(&["--local"], r"^remote\..*\.url$") } else { BTreeSet::new() };
    let mut fetched = values(&["--file", ".gitmodules"], r"^submodule\..*\.url$");
    let is_lock =
        |name: &str| name.ends_with(".lock") || name.contains("-lock.") || name.starts_with("requirements");
    for lock in project.files(is_lock).map(read_text) {
        let named = lock.split("git+").skip(1).chain(lock.split("git = \"").skip(1));
        fetched.extend(named.filter_map(|rest| over_https(rest.split(['"', '#', '?', ' ', '\n']).next()?)));
    }
    if !has_repository && fetched.is_empty() {
        return;
    }
    starter.section("Git. An SSH remote is reached over https, and a private one needs the secret too.");
    if has_repository {
        grant_user_settings(project, starter);
        super::signing::offer(project, starter);
    }
    if holds_token(&project.top.join(".git/config")) {
        starter.draft.comment("The repository's own configuration seems to hold a token, and git must read it. Take the token out.");
    }
    for repository in remotes.union(&fetched).take(MAX_REPOSITORIES) {
        starter.draft.rule(format!("allow git fetch {}", quote(repository)));
    }
    let origin =
        if has_repository { values(&["--local"], r"^remote\.origin\.url$") } else { BTreeSet::new() };
    if let Some(remote) = origin.first().or(remotes.first()) {
        offer_pushing(remote, starter);
        let remote = quote(remote);
        starter
            .expectations
            .extend([format!("git fetch {remote}"), format!("git push {remote} refs \"refs/heads/main\"")]);
    }
}

fn offer_pushing(remote: &str, starter: &mut StarterPolicy) {
    if let Some(Forge { module, arguments, host }) = Forge::of(remote) {
        let why = format!("to push to agent/** and propose changes; your token goes to {host}");
        return starter.offer_module(module, &arguments, &why);
    }
    starter.draft.offer("secret forge = env \"FORGE_TOKEN\"".to_owned(), "stays outside the sandbox");
    starter.draft.offer(
        format!("allow git push {} refs \"refs/heads/agent/**\" with forge", quote(remote)),
        "to let it push",
    );
}

/// Grants the user's git settings, and the ignore and attributes files that apply to all their repositories.
/// Without the ignore file, `git add -A` would commit what they ignore.
fn grant_user_settings(project: &Project, starter: &mut StarterPolicy) {
    let variable = |name: &str| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let usual = project.home.join(".config");
    let directory = variable("XDG_CONFIG_HOME").unwrap_or_else(|| usual.clone()).join("git");
    let global = |arguments: &[&str]| {
        project.stdout_of(
            "git",
            &[&["config", "--global", "--null", "--includes"], arguments].concat(),
            &project.top,
        )
    };
    let listed = global(&["--show-origin", "--list"]).unwrap_or_default();
    let origins = listed.split('\0').filter_map(|origin| origin.strip_prefix("file:")).map(PathBuf::from);
    let files: BTreeSet<_> = origins.chain([directory.join("config")]).collect();
    let mut are_kept_out = false;
    for file in &files {
        are_kept_out |= starter.grant_settings(project, file);
    }
    let mut repeated = Vec::new();
    for (key, name) in [("core.excludesFile", "ignore"), ("core.attributesFile", "attributes")] {
        // The project's own settings are not consulted, since they could name any file of the user's.
        let anywhere = || project.stdout_of("git", &["config", "--null", "--path", key], Path::new("/"));
        let chosen = global(&["--path", key]).or_else(anywhere);
        let file = chosen.map_or_else(|| directory.join(name), |path| path.trim_end_matches('\0').into());
        if file.is_absolute() && file.is_file() {
            starter.rule_once(format!("allow read {}", project.spell(&file)));
            if are_kept_out && file != directory.join(name) {
                repeated.push((key, file));
            }
        }
    }
    // Git learns an unusual path only from its settings. If those are kept out, variables repeat the path.
    for (index, (key, file)) in repeated.iter().enumerate() {
        starter.draft.rule(set_env(&format!("GIT_CONFIG_KEY_{index}"), key));
        starter.draft.rule(set_env(&format!("GIT_CONFIG_VALUE_{index}"), &file.to_string_lossy()));
    }
    if !repeated.is_empty() {
        starter.draft.rule(set_env("GIT_CONFIG_COUNT", &repeated.len().to_string()));
    }
    let moved = [
        ("XDG_CONFIG_HOME", directory.is_dir() && !directory.starts_with(usual)),
        ("GIT_CONFIG_GLOBAL", true),
    ];
    let passed = moved.into_iter().filter(|(name, matters)| *matters && variable(name).is_some());
    starter.draft.list("allow env", passed.map(|(name, _)| quote(name)));
}

/// Returns the HTTPS URL of a remote, or its own if that is HTTP. Returns `None` for a local path, or an
/// alias that only SSH knows.
fn over_https(remote: &str) -> Option<String> {
    let address = match (remote.split_once("://"), remote.split_once(':')) {
        (Some(("http" | "https", _)), _) => remote.to_owned(),
        (Some(("ssh" | "git", rest)), _) => {
            let (authority, path) = rest.split_once('/')?;
            format!("https://{}/{path}", authority.rsplit('@').next()?.split(':').next()?)
        }
        (None, Some((host, path))) if !host.contains('/') && host.contains('.') => {
            format!("https://{host}/{}", path.trim_start_matches('/'))
        }
        _ => return None,
    };
    // pip puts the revision after an `@`.
    Some(sanitized_url(&address)?.split('@').next()?.trim_end_matches(".git").to_owned())
}

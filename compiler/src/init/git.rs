//! The project's remotes and submodules, and the repositories that its lockfiles name.

use std::collections::BTreeSet;
use std::path::Path;

use aee_plan::quote;

use super::Start;
use super::project::{Project, plain, text};
use crate::secrets::holds_token;

const MAX_REPOSITORIES: usize = 200;

pub fn write(project: &Project, start: &mut Start) {
    let values = |file: &[&str], pattern| {
        let listed = project.ask(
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
    for lock in project.files(is_lock).map(text) {
        let named = lock.split("git+").skip(1).chain(lock.split("git = \"").skip(1));
        fetched.extend(named.filter_map(|rest| over_https(rest.split(['"', '#', '?', ' ', '\n']).next()?)));
    }
    if !has_repository && fetched.is_empty() {
        return;
    }
    start.section("Git. An SSH remote is reached over https, and a private one needs the secret too.");
    let global = project.ask(
        "git",
        &["config", "--global", "--null", "--show-origin", "--includes", "--list"],
        &project.top,
    );
    let global = global.unwrap_or_default();
    let files: BTreeSet<_> = global.split('\0').filter_map(|origin| origin.strip_prefix("file:")).collect();
    files.iter().filter(|_| has_repository).for_each(|file| _ = start.settings(project, Path::new(file)));
    if holds_token(&project.top.join(".git/config")) {
        start.draft.comment("The repository's own configuration seems to hold a token, and git must read it. Take the token out.");
    }
    for repository in remotes.union(&fetched).take(MAX_REPOSITORIES) {
        start.draft.rule(format!("allow git fetch {}", quote(repository)));
    }
    let origin =
        if has_repository { values(&["--local"], r"^remote\.origin\.url$") } else { BTreeSet::new() };
    if let Some(remote) = origin.first().or(remotes.first()).map(|remote| quote(remote)) {
        start.draft.offer("secret forge = env \"FORGE_TOKEN\"".to_owned(), "stays outside the sandbox");
        start.draft.offer(
            format!("allow git push {remote} refs \"refs/heads/agent/**\" with forge"),
            "to let it push",
        );
        start
            .tests
            .extend([format!("git fetch {remote}"), format!("git push {remote} refs \"refs/heads/main\"")]);
    }
}

/// `None` for a path on this machine, or an alias that only SSH knows.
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
    Some(plain(&address)?.split('@').next()?.trim_end_matches(".git").to_owned())
}

//! The project's remotes and submodules, and the repositories that its lockfiles name.

use std::collections::BTreeSet;

use aee_plan::quote;

use super::Start;
use super::project::{Project, plain, text};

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
    for file in [".gitconfig", ".config/git/config"].iter().filter(|_| has_repository) {
        start.settings(project, &project.home.join(file));
    }
    for repository in remotes.union(&fetched).take(MAX_REPOSITORIES) {
        start.draft.rule(format!("allow git fetch {}", quote(repository)));
    }
    if let Some(remote) = remotes.first().map(|remote| quote(remote)) {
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

/// `None` for a path on this machine.
fn over_https(remote: &str) -> Option<String> {
    let address = match (remote.split_once("://"), remote.split_once(':')) {
        (Some(("http" | "https", _)), _) => remote.to_owned(),
        (Some(("ssh" | "git", rest)), _) => {
            let (authority, path) = rest.split_once('/')?;
            format!("https://{}/{path}", authority.rsplit('@').next()?.split(':').next()?)
        }
        (None, Some((host, path))) if !host.contains('/') => {
            format!("https://{host}/{}", path.trim_start_matches('/'))
        }
        _ => return None,
    };
    // pip puts the revision after an `@`.
    Some(plain(&address)?.split('@').next()?.trim_end_matches(".git").to_owned())
}

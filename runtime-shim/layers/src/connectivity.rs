//! Asks git whether a repository would have all its objects after an apply.
//!
//! No file conflicts when one side prunes a commit that the other has built on. Git is shown the repository
//! through links, beside a configuration of our own, so that it runs nothing that a sandbox could have named.

use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Output, Stdio};

use crate::{PathContext, Result, names_in};

/// The entries of a git directory that git is not shown, since they could make it run a command.
const WITHHELD: [&str; 4] = ["commondir", "config", "config.worktree", "hooks"];

/// Returns git's complaint if the repository `result` lacks an object. `host` is the same git directory
/// without the layers. With `keeps_objects`, history that the host's refs reach is taken to be whole.
pub fn missing_objects(
    host: &Path,
    result: &Path,
    keeps_objects: bool,
    workspace: &Path,
) -> Result<Option<String>> {
    // Without git there is nothing that could have pruned the repository, and nothing to ask.
    let Some(git) = aee_files::find_installed("git", workspace) else {
        return Ok(None);
    };
    let config = own_config(host);
    let tips = rev_list(&git, host, &config, &["--no-walk", "--all", "--reflog"], "")?;
    if !tips.status.success() {
        return Ok(None);
    }
    let tips = String::from_utf8_lossy(&tips.stdout);
    let known: String = tips.lines().filter(|_| keeps_objects).map(|tip| format!("^{tip}\n")).collect();
    let mut arguments = vec!["--objects", "--quiet", "--all", "--indexed-objects", "--stdin"];
    let packs = names_in(&host.join("objects/pack")).unwrap_or_default();
    if packs.iter().any(|pack| Path::new(pack).extension().is_some_and(|kind| kind == "promisor")) {
        arguments.push("--missing=allow-any");
    }
    // The reflogs hold the older stashes. They are passed over only if the host's own already lack something.
    let with_reflogs = [&arguments[..], &["--reflog"]].concat();
    let mut found = rev_list(&git, result, &config, &with_reflogs, &known)?;
    if !found.status.success() && !rev_list(&git, host, &config, &with_reflogs, &known)?.status.success() {
        found = rev_list(&git, result, &config, &arguments, &known)?;
    }
    let Output { status, stderr, .. } = found;
    let complaint = || String::from_utf8_lossy(&stderr).lines().next().unwrap_or_default().to_owned();
    Ok((!status.success()).then(complaint))
}

/// Returns a configuration that takes from `gitdir` only the settings that say how objects and refs are
/// stored.
fn own_config(gitdir: &Path) -> String {
    let text = std::fs::read(gitdir.join("config")).unwrap_or_default();
    let mut config = "[core]\nrepositoryformatversion = 1\ncommitGraph = false\n[extensions]\n".to_owned();
    for entry in aee_files::parse_git_config(&String::from_utf8_lossy(&text)).0 {
        let (key, value) = (entry.key, entry.value);
        if let Some(name @ ("objectformat" | "refstorage")) = key.strip_prefix("extensions.")
            && value.bytes().all(|byte| byte.is_ascii_alphanumeric())
        {
            config += &format!("{name} = {value}\n");
        }
    }
    config
}

/// Runs `git rev-list` on a temporary directory of links into `gitdir`, with `config` as its configuration.
fn rev_list(git: &Path, gitdir: &Path, config: &str, arguments: &[&str], input: &str) -> Result<Output> {
    let names = names_in(gitdir)?;
    let run = || -> io::Result<Output> {
        let stand_in = tempfile::tempdir()?;
        for name in names.iter().filter(|name| !WITHHELD.iter().any(|withheld| name == withheld)) {
            std::os::unix::fs::symlink(gitdir.join(name), stand_in.path().join(name))?;
        }
        // HEAD is copied, since git takes a link of that name for a symbolic ref.
        std::fs::remove_file(stand_in.path().join("HEAD"))?;
        std::fs::write(stand_in.path().join("HEAD"), std::fs::read(gitdir.join("HEAD"))?)?;
        std::fs::write(stand_in.path().join("config"), config)?;
        let mut listed = tempfile::tempfile()?;
        listed.write_all(input.as_bytes()).and_then(|()| io::Seek::rewind(&mut listed))?;
        let mut command = Command::new(git);
        command.env_clear().env("GIT_DIR", stand_in.path()).env("GIT_CONFIG_NOSYSTEM", "1");
        command
            .current_dir(stand_in.path())
            .arg("rev-list")
            .args(arguments)
            .stdin(Stdio::from(listed))
            .output()
    };
    run().at("check the objects of", gitdir)
}

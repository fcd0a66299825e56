//! The commands that git would run on continuing a rebase or a cherry-pick.
//!
//! Git writes these files as it works, so they cannot be denied. They are compared when the sandbox has ended.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::{config, read_small};

const FILES: [&str; 3] = ["rebase-merge/git-rebase-todo", "rebase-merge/strategy", "sequencer/opts"];
const BUILT_IN_STRATEGIES: [&str; 7] = ["", "octopus", "ort", "ours", "recursive", "resolve", "subtree"];

/// What the user's own unfinished work would run, at launch.
pub struct Unfinished(Vec<(PathBuf, HashSet<String>)>);

impl Unfinished {
    pub fn note(git_directories: &[PathBuf]) -> Self {
        let files = git_directories.iter().flat_map(|directory| FILES.map(|name| directory.join(name)));
        Self(files.map(|file| (file.clone(), commands(&file).unwrap_or_default())).collect())
    }

    /// Each file that now names another command, or cannot be read; or the link that stands above it.
    pub fn planted(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().filter_map(|(file, known)| {
            let is_new =
                file.symlink_metadata().is_ok() && !commands(file).is_some_and(|now| now.is_subset(known));
            is_new.then(|| file.parent().filter(|above| above.is_symlink()).unwrap_or(file))
        })
    }
}

fn commands(file: &Path) -> Option<HashSet<String>> {
    let text = read_small(file)?;
    let is_foreign = |strategy: &String| !BUILT_IN_STRATEGIES.contains(&strategy.trim());
    Some(match file.file_name()?.to_str()? {
        "strategy" => [text].into_iter().filter(is_foreign).collect(),
        "opts" => {
            let (entries, understood) = config::parse(&text);
            let strategies =
                entries.into_iter().filter(|(key, _)| key == "options.strategy").map(|(_, value)| value);
            understood.then(|| strategies.filter(is_foreign).collect())?
        }
        _ => {
            let steps = text.lines().filter_map(|line| line.trim().split_once(char::is_whitespace));
            steps
                .filter(|(step, _)| ["exec", "x"].contains(step))
                .map(|(_, command)| command.trim().to_owned())
                .collect()
        }
    })
}

//! The commands that git would run on continuing a rebase or a cherry-pick.
//!
//! Git writes these files as it works, so they cannot be denied. They are compared when the sandbox has ended.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use super::{config, read_small};
use crate::links::kind_of;
use crate::trouble::entries;

const FILES: [&str; 3] = ["rebase-merge/git-rebase-todo", "rebase-merge/strategy", "sequencer/opts"];
const BUILT_IN_STRATEGIES: [&str; 7] = ["", "octopus", "ort", "ours", "recursive", "resolve", "subtree"];

const MAX_DIRECTORIES: usize = 10_000;

pub struct Unfinished {
    /// The workspace's own git directory, then the shared one of a linked worktree.
    tops: Vec<PathBuf>,
    /// What the user's own unfinished work would run, at launch.
    known: BTreeMap<PathBuf, HashSet<String>>,
}

impl Unfinished {
    pub fn note(tops: Vec<PathBuf>) -> Self {
        let known = files(&tops).into_iter().map(|file| (file.clone(), commands(&file).unwrap_or_default()));
        Self { known: known.collect(), tops }
    }

    /// Each file that now names another command, or cannot be read; or the link that stands above it.
    pub fn planted(&self) -> BTreeSet<PathBuf> {
        let (mut now, none) = (files(&self.tops), HashSet::new());
        now.extend(self.known.keys().cloned());
        now.retain(|file| {
            let known = self.known.get(file).unwrap_or(&none);
            kind_of(file).is_some() && !commands(file).is_some_and(|now| now.is_subset(known))
        });
        now.iter()
            .map(|file| file.parent().filter(|above| above.is_symlink()).unwrap_or(file).to_owned())
            .collect()
    }

    /// Whether `path` belongs to this checkout or its submodules. In another, the user may be at work.
    pub fn is_own(path: &Path, gitdir: &Path) -> bool {
        path.strip_prefix(gitdir).is_ok_and(|rest| !rest.starts_with("worktrees"))
    }
}

/// Those of these git directories, and of their submodules and worktrees.
fn files(tops: &[PathBuf]) -> BTreeSet<PathBuf> {
    let inside = |directory: PathBuf| {
        entries(&directory)
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .map(|entry| entry.path())
    };
    let (mut waiting, mut found) = (tops.to_vec(), BTreeSet::new());
    for _ in 0..MAX_DIRECTORIES {
        let Some(directory) = waiting.pop() else { break };
        // A submodule's name may have several parts.
        if tops.contains(&directory) || kind_of(&directory.join("HEAD")).is_some() {
            found.extend(FILES.map(|name| directory.join(name)));
            waiting
                .extend(["modules", "worktrees"].into_iter().flat_map(|name| inside(directory.join(name))));
        } else {
            waiting.extend(inside(directory));
        }
    }
    found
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

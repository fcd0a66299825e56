//! The repositories that git would enter by itself, because an index names them.
//!
//! `git status` runs in each, and obeys its configuration. So it is with their own submodules in turn.

use std::collections::{BTreeSet, HashSet};
use std::path::{Component, PathBuf};

use rustix::io::Errno;

use super::config::Config;
use super::{gitdir_at, index, read_small};
use crate::Noted;
use crate::links::{kind_of, resolve, try_kind_of};

/// Past this many, an index is taken for one that cannot be read.
const MAX_CHECKOUTS: usize = 10_000;

#[derive(Default)]
pub struct Submodules {
    /// The `.git` of each.
    pub found: BTreeSet<PathBuf>,
    /// The indexes in which git could find others.
    pub unreadable: BTreeSet<PathBuf>,
    /// The checkouts that an index names, and that we may not look into.
    pub closed: BTreeSet<PathBuf>,
}

impl Submodules {
    pub fn of(checkouts: &[PathBuf]) -> Self {
        let (mut all, mut waiting, mut seen) = (Self::default(), checkouts.to_vec(), HashSet::new());
        while let Some(checkout) = waiting.pop() {
            let gitdir = gitdir_at(&checkout);
            let index = gitdir.join("index");
            if kind_of(&index).is_none() || !seen.insert(checkout.clone()) {
                continue;
            }
            let (mut config, mut is_plain) = (Config::default(), true);
            let common = read_small(&gitdir.join("commondir"))
                .map_or_else(|| gitdir.clone(), |text| gitdir.join(text.trim_end()));
            [common.join("config"), gitdir.join("config.worktree")]
                .iter()
                .for_each(|file| config.read_own(file));
            let moved = config.values("core.worktree").map(|value| resolve(&gitdir.join(value)).path);
            let tops: Vec<_> = moved.rev().take(2).chain([checkout]).collect();
            let whole = index::submodules(&index, config.hash_bytes(), |name| {
                // Git writes no path that leaves the checkout, but would follow one.
                is_plain &= name.components().all(|part| matches!(part, Component::Normal(_)));
                is_plain &= all.found.len() + all.closed.len() < MAX_CHECKOUTS;
                for path in tops.iter().filter(|_| is_plain).map(|top| top.join(name)) {
                    let dot_git = path.join(".git");
                    let kind = try_kind_of(&dot_git);
                    all.closed.extend((kind == Err(Errno::ACCESS)).then(|| path.clone()));
                    if kind.noted(&dot_git).is_some()
                        && resolve(&path).links.is_empty()
                        && all.found.insert(dot_git)
                    {
                        waiting.push(path);
                    }
                }
            });
            all.unreadable.extend((whole.is_none() || !is_plain).then_some(index));
        }
        all
    }
}

//! What the judgements in `harmless` and `settings` share: their context, their objections, and the history
//! of a configuration.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use aee_plan::quote;
use serde::{Deserialize, Serialize};

use crate::io_faults::IoFault;
use crate::links::try_resolve;
use crate::places::Places;
use crate::rules::Rules;

/// Why a new version of one of git's files is refused.
#[derive(Debug, thiserror::Error)]
pub enum Objection {
    #[error("it is not as git writes it")]
    MalformedOptions,
    #[error("git would run {} on continuing", quote(.0))]
    RunsCommand(String),
    #[error("it would send git to a directory that no rule protects")]
    UnprotectedGitDirectory,
    #[error("it would give git another configuration")]
    OtherConfiguration,
    #[error("it would tie a worktree to another checkout")]
    OtherCheckout,
    #[error("it is not as git writes an index, and could hide a submodule")]
    MalformedIndex,
    #[error("{} would be a submodule whose configuration no rule protects", quote(.0))]
    UnprotectedSubmodule(String),
    #[error("it has a line that is not as git writes one")]
    MalformedLine,
    #[error("a worktree has no configuration by that name")]
    ConfigurationOfWorktree,
    #[error("a line that is not UTF-8 would change")]
    NotUtf8,
    #[error("that change to {} could redirect git, or make it run a command", quote(.0))]
    RedirectingKey(String),
    #[error("{} is not known to be harmless", quote(.0))]
    UnknownKey(String),
    /// A file that the verdict depends on could not be examined.
    #[error(transparent)]
    Unseen(#[from] IoFault),
}

/// What a judgement needs to know besides the two versions of the file.
pub struct Surroundings<'a> {
    pub places: &'a Places,
    pub rules: &'a Rules,
    /// Whether the sandbox made this directory.
    pub is_fresh: &'a dyn Fn(&Path) -> bool,
    /// The remotes that the sandbox has added to this configuration in this run.
    pub own_remotes: &'a BTreeSet<String>,
    /// What this run and all earlier ones have done to this configuration.
    pub history: &'a SettingsHistory,
}

/// What sandboxes have done to one configuration. A later change is judged by it, so that a harmful change
/// cannot be made in harmless steps.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SettingsHistory {
    /// The names of the remotes that sandboxes added.
    pub added_remotes: BTreeSet<String>,
    /// The upstreams and the submodules' URLs that were removed, each as its key, subsection and value.
    #[serde(default)]
    pub removed_settings: BTreeSet<[String; 3]>,
}

impl SettingsHistory {
    pub fn extend(&mut self, more: Self) {
        self.added_remotes.extend(more.added_remotes);
        self.removed_settings.extend(more.removed_settings);
    }
}

/// Joins `path` to `start`, and removes each `..`. Returns `None` if the result has a link in it, or if a
/// `..` follows a name, which could be replaced by a link later.
pub(super) fn plainly_joined(start: &Path, path: &[u8]) -> Result<Option<PathBuf>, IoFault> {
    let mut joined = start.to_owned();
    let mut has_descended = false;
    for part in Path::new(OsStr::from_bytes(path)).components() {
        match part {
            Component::ParentDir if has_descended => return Ok(None),
            Component::ParentDir => drop(joined.pop()),
            Component::CurDir => {}
            _ => {
                joined.push(part);
                has_descended = true;
            }
        }
    }
    Ok(try_resolve(&joined)?.links.is_empty().then_some(joined))
}

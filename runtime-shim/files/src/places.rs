//! Says what a policy's anchors (`.`, `~`, `repository` and `env`) stand for on this host.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aee_plan::{Anchor, Effect, Pattern, Segment, quote};

use crate::git::Repository;

/// The directories that a launch's patterns start from.
#[derive(Clone)]
pub struct Places {
    /// The workspace's real path, with no link in it.
    pub workspace: PathBuf,
    /// The workspace's path as the caller typed it. Commands may be given paths that start so.
    pub as_typed: Option<PathBuf>,
    /// The caller's home directory, with any links that its path has.
    pub home: PathBuf,
    pub repository: Repository,
}

impl Places {
    /// Reads the workspace's repository. A fault on the way is kept for `Repository::check`.
    pub fn new(workspace: PathBuf, home: PathBuf) -> Self {
        Self { repository: Repository::find(&workspace, &home), workspace, as_typed: None, home }
    }

    /// Returns each directory that the anchor of `pattern` stands for, with the segments that follow it. The
    /// directory's own names are never read as patterns.
    pub(crate) fn expand<'a>(&self, pattern: &'a Pattern, effect: Effect) -> Vec<(PathBuf, &'a [Segment])> {
        let starts = match &pattern.anchor {
            Anchor::Root => vec!["/".into()],
            Anchor::Workspace => vec![self.workspace.clone()],
            Anchor::Home => vec![self.home.clone()],
            Anchor::Repository => return self.repository.expand(&pattern.segments, effect),
            // The supervisor has replaced each program with its paths, if it is to be granted.
            Anchor::Program(_) => Vec::new(),
            Anchor::Variable(name) => std::env::var_os(name)
                .map(PathBuf::from)
                .filter(|path| path.is_absolute())
                .into_iter()
                .collect(),
        };
        starts.into_iter().map(|start| (start, pattern.segments.as_slice())).collect()
    }

    /// Whether the workspace is on a file system that takes `.ENV` for `.env`, as those shared from macOS and
    /// Windows do.
    pub(crate) fn ignores_case(&self) -> bool {
        let identity =
            |name: &OsString| self.workspace.join(name).symlink_metadata().ok().map(|found| found.ino());
        let mut names =
            std::fs::read_dir(&self.workspace).into_iter().flatten().flatten().map(|entry| entry.file_name());
        let other_case = |name: OsString| {
            let other = [name.to_ascii_uppercase(), name.to_ascii_lowercase()]
                .into_iter()
                .find(|other| *other != name)?;
            Some((name, other))
        };
        names
            .find_map(other_case)
            .is_some_and(|(name, other)| identity(&other).is_some() && identity(&other) == identity(&name))
    }

    /// Whether `path` is one of the system's own files, and none of the user's.
    pub fn is_system(&self, path: &Path) -> bool {
        is_system_path(path) && !path.starts_with(&self.workspace) && !self.is_in_home(path)
    }

    /// Whether `path` is in the home directory. A home of `/` holds nothing.
    pub(crate) fn is_in_home(&self, path: &Path) -> bool {
        self.home.parent().is_some() && path.starts_with(&self.home)
    }

    /// Returns the paths that `pattern` names, or none if it has a wildcard.
    pub fn literal(&self, pattern: &Pattern, effect: Effect) -> Vec<PathBuf> {
        let join = |(start, rest): (PathBuf, &[Segment])| {
            rest.iter().try_fold(start, |path, segment| Some(path.join(segment.name()?)))
        };
        self.expand(pattern, effect).into_iter().filter_map(join).collect()
    }

    /// Returns `path` as a policy would spell it, in quotes.
    pub fn spell(&self, path: &Path) -> String {
        let under = |anchor: &str, start: &Path| {
            let rest = path.strip_prefix(start).ok().filter(|_| start.parent().is_some())?;
            Some(if rest.as_os_str().is_empty() {
                anchor.into()
            } else {
                Path::new(anchor).join(rest).into_os_string()
            })
        };
        let spelt: OsString =
            under(".", &self.workspace).or_else(|| under("~", &self.home)).unwrap_or_else(|| path.into());
        quote(&spelt.to_string_lossy())
    }
}

/// Whether `path` is the root, or among the programs and settings that every user can read. A protected name
/// that links to one of those hides nothing.
fn is_system_path(path: &Path) -> bool {
    const TOPS: [&str; 12] =
        ["usr", "bin", "sbin", "lib", "lib32", "lib64", "etc", "proc", "sys", "dev", "nix", "gnu"];
    path.iter().nth(1).is_none_or(|top| TOPS.iter().any(|known| top == *known))
}

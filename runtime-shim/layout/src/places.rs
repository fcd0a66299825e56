//! What a policy's anchors stand for on this host.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use aee_plan::{Anchor, Effect, Pattern, Segment, quote};

use crate::git::Repository;

pub struct Places {
    /// Has no link in it.
    pub workspace: PathBuf,
    /// The workspace as the caller names it, which commands may be given.
    pub as_typed: Option<PathBuf>,
    /// As the caller has it, links and all.
    pub home: PathBuf,
    pub repository: Repository,
}

impl Places {
    pub fn new(workspace: PathBuf, home: PathBuf) -> Self {
        Self { repository: Repository::find(&workspace, &home), workspace, as_typed: None, home }
    }

    /// `pattern` from the root, once for each place that its anchor stands for.
    /// The anchor's own names are never read as patterns.
    pub(crate) fn expand<'a>(&self, pattern: &'a Pattern, effect: Effect) -> Vec<(PathBuf, &'a [Segment])> {
        let starts = match &pattern.anchor {
            Anchor::Root => vec!["/".into()],
            Anchor::Workspace => vec![self.workspace.clone()],
            Anchor::Home => vec![self.home.clone()],
            Anchor::Repository => return self.repository.expand(&pattern.segments, effect),
            Anchor::Variable(name) => std::env::var_os(name)
                .map(PathBuf::from)
                .filter(|path| path.is_absolute())
                .into_iter()
                .collect(),
        };
        starts.into_iter().map(|start| (start, pattern.segments.as_slice())).collect()
    }

    /// The path that a pattern with no wildcard names.
    pub fn literal(&self, pattern: &Pattern, effect: Effect) -> Vec<PathBuf> {
        let join = |(start, rest): (PathBuf, &[Segment])| {
            rest.iter().try_fold(start, |path, segment| Some(path.join(segment.name()?)))
        };
        self.expand(pattern, effect).into_iter().filter_map(join).collect()
    }

    /// `path` as a policy would spell it, in quotes.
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

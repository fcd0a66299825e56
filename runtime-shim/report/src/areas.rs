//! Tells whose files a path names: the workspace's, the host's, or the sandbox's own.

use std::collections::HashMap;

use serde::Serialize;

use crate::run::Run;

/// A report lists files in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Area {
    Workspace,
    Host,
    Cache,
    Private,
}

impl Area {
    /// Returns whether its files are the user's, and not the sandbox's own.
    pub fn is_users(self) -> bool {
        self <= Self::Host
    }
}

pub struct Areas<'a> {
    pub workspace: Option<&'a str>,
    layered: &'a [String],
    /// The area that begins at each of these paths.
    tops: HashMap<&'a str, Area>,
}

impl<'a> Areas<'a> {
    pub fn of(run: &'a Run) -> Self {
        let listed = &run.directories;
        let lists =
            [(&listed.private, Area::Private), (&listed.cache, Area::Cache), (&listed.host, Area::Host)];
        let tops = lists.into_iter().flat_map(|(paths, area)| paths.iter().map(move |path| (&**path, area)));
        Self { workspace: run.workspace.as_deref(), layered: &run.copy_on_write, tops: tops.collect() }
    }

    pub fn at(&self, path: &str) -> Area {
        let above = path.rmatch_indices('/').filter_map(|(at, _)| path.get(..at));
        match std::iter::once(path).chain(above).find_map(|top| self.tops.get(top)) {
            Some(area) if !area.is_users() => *area,
            _ if within(self.workspace, path).is_some() => Area::Workspace,
            _ => Area::Host,
        }
    }

    /// Returns whether a rollback acts on `path`. A layer always covers the workspace.
    pub fn is_layered(&self, path: &str) -> bool {
        let mut tops = self.layered.iter().map(String::as_str).chain(self.workspace);
        tops.any(|top| top == path || within(Some(top), path).is_some()) && self.at(path).is_users()
    }
}

pub fn within<'a>(directory: Option<&str>, path: &'a str) -> Option<&'a str> {
    path.strip_prefix(directory?.trim_end_matches('/'))?.strip_prefix('/')
}

/// Returns `path` relative to the workspace if it is in there.
pub fn shorten<'a>(workspace: Option<&str>, path: &'a str) -> &'a str {
    within(workspace, path).unwrap_or(path)
}

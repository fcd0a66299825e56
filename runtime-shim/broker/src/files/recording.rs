//! Passes each change that a handler has made on to the record of activity, if the run has a log.
//!
//! A change is passed on before its call is answered, so that it comes before the end of its program.

use std::path::Path;

use rustix::fs::FileType;

use super::decide::Decider;
use super::paths::ResolvedPath;
use crate::activity::FileChange;

impl Decider<'_> {
    pub fn log_creation(&self, path: &Path, kind: FileType) {
        self.log(FileChange::Created, path, kind);
    }

    pub fn log_update(&self, found: &ResolvedPath) {
        if let Some(file) = found.file.as_ref().filter(|_| !found.is_deleted) {
            self.log(FileChange::Updated, &found.path, file.facts.kind);
        }
    }

    pub fn log_deletion(&self, path: &Path, kind: FileType) {
        self.log(FileChange::Deleted, path, kind);
    }

    pub fn log_rename(&self, old: &ResolvedPath, new: &ResolvedPath) {
        if let Some(file) =
            old.file.as_ref().filter(|_| self.files.activity.is_some() && old.path != new.path)
        {
            self.log(
                FileChange::Renamed(new.path.to_string_lossy().into_owned()),
                &old.path,
                file.facts.kind,
            );
        }
    }

    fn log(&self, change: FileChange, path: &Path, kind: FileType) {
        if let Some(activity) = &self.files.activity {
            activity.changed(self.thread, change, path, kind);
        }
    }
}

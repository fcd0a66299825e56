//! The steps of an apply. Each is one rename between the workspace and its slot in the staging directory.
//!
//! What a slot holds shows whether its step was taken, so nothing is written down on the way.

use std::fs::{File, Metadata};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, RenameFlags, ResolveFlags, openat2, renameat_with};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::bases::permissions;
use crate::{Change, Error, Result, Step as _, encoded, flatten, look, names_in};

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Journal {
    #[serde(with = "encoded")]
    pub staging: PathBuf,
    /// Each has the slot of its position. `None` while the staging directory holds nothing of the user's.
    pub steps: Option<Vec<Step>>,
    /// Some changes were refused, so the layers stay.
    pub partial: bool,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    #[serde(with = "encoded")]
    pub path: PathBuf,
    /// Before and after.
    files: [Option<Mark>; 2],
    /// Only a directory's mode changes, from and to these.
    modes: Option<[u32; 2]>,
}

/// Tells a file from another, and from itself after an edit. A rename changes none of it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Mark {
    inode: u64,
    /// The size, and when it was written. Not of a directory.
    contents: Option<(u64, i64, i64)>,
}

impl Mark {
    fn of(found: &Metadata) -> Self {
        Self {
            inode: found.ino(),
            contents: (!found.is_dir()).then(|| (found.len(), found.mtime(), found.mtime_nsec())),
        }
    }
}

pub fn stage(changes: &[Change], merged: &Path, staging: &Path) -> Result<Vec<Step>> {
    std::fs::create_dir(staging).at("create", staging)?;
    let prepare = |(slot, Change { path, old, new, .. }): (usize, &Change)| {
        let (from, slot, path) = (merged.join(path), staging.join(slot.to_string()), path.clone());
        match (old, new) {
            (Some(old), Some(new)) if old.is_dir() && new.is_dir() => {
                return Ok(Step { path, files: [None; 2], modes: Some([old, new].map(permissions)) });
            }
            (_, Some(new)) => copy(&from, new, &slot)?,
            (_, None) => {}
        }
        Ok(Step {
            path,
            files: [old.as_ref().map(Mark::of), look(&slot)?.as_ref().map(Mark::of)],
            modes: None,
        })
    };
    let steps = changes.iter().enumerate().map(prepare).collect::<Result<_>>()?;
    flush(staging).map(|()| steps)
}

fn copy(from: &Path, found: &Metadata, to: &Path) -> Result<()> {
    if found.is_symlink() {
        return from.read_link().and_then(|target| std::os::unix::fs::symlink(target, to)).at("copy", from);
    } else if found.is_dir() {
        return std::fs::create_dir(to).at("copy", from).and_then(|()| flatten::take_after(to, found));
    }
    File::open(from)
        .and_then(|mut file| std::io::copy(&mut file, &mut File::create_new(to)?))
        .at("copy", from)?;
    flatten::take_after(to, found)?;
    // Nothing that a sandbox wrote may come to run as its owner.
    std::fs::set_permissions(to, PermissionsExt::from_mode(permissions(found) & 0o777))
        .at("set the mode of", to)
}

impl Journal {
    /// Takes every step, forward or back. Returns the positions of those that the host has made impossible since.
    pub fn walk(&self, workspace: &Path, forward: bool) -> Result<Vec<usize>> {
        let (mut steps, mut passed) = (Vec::from_iter(self.steps.iter().flatten().enumerate()), Vec::new());
        if !forward {
            steps.reverse();
        }
        for (slot, step) in steps {
            if !step.take(&workspace.join(&step.path), &self.staging.join(slot.to_string()), forward)? {
                passed.push(slot);
            }
        }
        flush(workspace).map(|()| passed)
    }
}

impl Step {
    /// Returns false, having done nothing, if the host has something else there by now.
    fn take(&self, whole: &Path, slot: &Path, forward: bool) -> Result<bool> {
        let (above, name) = whole.parent().zip(whole.file_name()).ok_or(Errno::INVAL).at("change", whole)?;
        let opened = if self.modes.is_some() {
            directory(whole, OFlags::RDONLY)
        } else {
            directory(above, OFlags::PATH)
        };
        let opened = match opened {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => None,
            opened => Some(opened.at("open", above)?),
        };
        if let Some([before, after]) = self.modes {
            let mode = Mode::from_raw_mode(if forward { after } else { before });
            let set = opened.map(|own| rustix::fs::fchmod(own, mode)).transpose();
            return set.map(|set| set.is_some()).at("set the mode of", whole);
        }
        let [before, after] = self.files;
        let (outgoing, incoming) = if forward { (before, after) } else { (after, before) };
        match look(slot)?.map(|found| found.ino()) {
            waiting if waiting == incoming.map(|mark| mark.inode) => {}
            // A slot that someone emptied must not pass for a step that was taken.
            taken if taken == outgoing.map(|mark| mark.inode) => {
                return Ok(taken.is_some() || whole.symlink_metadata().is_ok());
            }
            _ => {
                return Err(Error(format!(
                    "{} was changed or removed; remove its directory to start anew",
                    slot.display()
                )));
            }
        }
        let Some(parent) = opened else { return Ok(false) };
        let held = PathBuf::from(format!("/proc/self/fd/{}", parent.as_raw_fd())).join(name);
        let found = look(&held)?;
        let has_entries = found.as_ref().is_some_and(Metadata::is_dir) && !names_in(&held)?.is_empty();
        let renamed = match (outgoing, incoming) {
            _ if found.as_ref().map(Mark::of) != outgoing || has_entries => return Ok(false),
            (Some(_), Some(_)) => renameat_with(CWD, slot, &parent, name, RenameFlags::EXCHANGE),
            (None, _) => renameat_with(CWD, slot, &parent, name, RenameFlags::NOREPLACE),
            (_, None) => renameat_with(&parent, name, CWD, slot, RenameFlags::NOREPLACE),
        };
        renamed.map(|()| true).at("change", whole)
    }

    pub fn is_as_left(&self, found: Option<&Metadata>) -> bool {
        self.modes.is_some() || matches!(self.files, [_, after] if after == found.map(Mark::of))
    }

    pub fn leaves_something(&self) -> bool {
        matches!(self.files, [_, Some(_)]) || self.modes.is_some()
    }
}

fn flush(path: &Path) -> Result<()> {
    File::open(path).and_then(|directory| Ok(rustix::fs::syncfs(directory)?)).at("flush", path)
}

fn directory(path: &Path, access: OFlags) -> rustix::io::Result<OwnedFd> {
    openat2(CWD, path, access | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

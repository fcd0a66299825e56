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

use crate::attributes::{Attributes, copy_metadata};
use crate::bases::permissions;
use crate::encoded::Encoded;
use crate::{Change, Error, PathContext, Result, encoded, lstat, names_in};

/// The permission bits but for setuid, setgid and the sticky bit.
const WITHOUT_SETUID: u32 = 0o777;

/// An apply that is under way. It is saved in the name's file before the host is touched.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Journal {
    /// The staging directory for the steps in the workspace.
    #[serde(with = "encoded")]
    pub staging: PathBuf,
    /// The staging directory for the steps in a repository outside the workspace, which may be on another
    /// mount.
    #[serde(default)]
    pub repository_staging: Option<Encoded>,
    /// The steps, each of whose slots is named by its position. This is `None` while the staging directory
    /// holds nothing of the user's.
    pub steps: Option<Vec<JournalStep>>,
    /// Some changes were refused, so the layers stay.
    pub partial: bool,
}

/// The change of one path, which can be taken in either direction.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JournalStep {
    #[serde(with = "encoded")]
    pub path: PathBuf,
    /// The file at the path before the step and after it.
    files: [Option<FileStamp>; 2],
    /// For a directory that stays, its mode before and after. `attributes` is then set likewise.
    modes: Option<[u32; 2]>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    attributes: Option<[Attributes; 2]>,
    /// The git directory that it is part of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    repository: Option<Encoded>,
}

/// Tells a file from another, and from itself after an edit. A rename changes none of it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct FileStamp {
    inode: u64,
    /// The size and the modification time. A directory has none.
    contents: Option<(u64, i64, i64)>,
}

impl FileStamp {
    fn from_metadata(found: &Metadata) -> Self {
        Self {
            inode: found.ino(),
            contents: (!found.is_dir()).then(|| (found.len(), found.mtime(), found.mtime_nsec())),
        }
    }
}

/// Copies each new file to its slot, and returns the steps. Call it while the layers are mounted. `journal`
/// names the staging directories as they are seen meanwhile.
pub fn stage(changes: &[Change], workspace: &Path, journal: &Journal) -> Result<Vec<JournalStep>> {
    journal.stagings().try_for_each(|staging| std::fs::create_dir(staging).at("create", staging))?;
    let prepare = |(position, Change { path, on_host, old, new, repository, .. }): (usize, &Change)| {
        let from = workspace.join(path);
        let slot = journal.slot(position, path);
        let repository = repository.clone();
        let mut step = JournalStep {
            path: path.clone(),
            files: [None; 2],
            modes: None,
            attributes: None,
            repository: repository.map(Encoded),
        };
        match (old, new) {
            (Some(old), Some(new)) if old.is_dir() && new.is_dir() => {
                step.modes = Some([old, new].map(permissions));
                step.attributes = Some([Attributes::read(on_host)?, Attributes::read(&from)?]);
                return Ok(step);
            }
            (_, Some(new)) => copy(&from, new, &slot)?,
            (_, None) => {}
        }
        step.files = [
            old.as_ref().map(FileStamp::from_metadata),
            lstat(&slot)?.as_ref().map(FileStamp::from_metadata),
        ];
        Ok(step)
    };
    let steps = changes.iter().enumerate().map(prepare).collect::<Result<_>>()?;
    journal.stagings().try_for_each(flush).map(|()| steps)
}

fn copy(from: &Path, found: &Metadata, to: &Path) -> Result<()> {
    if found.is_symlink() {
        return from.read_link().and_then(|target| std::os::unix::fs::symlink(target, to)).at("copy", from);
    } else if found.is_dir() {
        return std::fs::create_dir(to).at("copy", from).and_then(|()| copy_metadata(to, from, found));
    }
    File::open(from)
        .and_then(|mut file| std::io::copy(&mut file, &mut File::create_new(to)?))
        .at("copy", from)?;
    copy_metadata(to, from, found)?;
    // Nothing that a sandbox wrote may come to run as its owner.
    std::fs::set_permissions(to, PermissionsExt::from_mode(permissions(found) & WITHOUT_SETUID))
        .at("set the mode of", to)
}

impl Journal {
    pub fn stagings(&self) -> impl Iterator<Item = &Path> {
        [self.staging.as_path()]
            .into_iter()
            .chain(self.repository_staging.iter().map(|staging| staging.0.as_path()))
    }

    /// Returns the slot of the step at `position`, which holds the file that it swaps with `path`.
    pub fn slot(&self, position: usize, path: &Path) -> PathBuf {
        let of_repository = self.repository_staging.as_ref().filter(|_| path.is_absolute());
        of_repository.map_or(&self.staging, |staging| &staging.0).join(position.to_string())
    }

    /// Takes every step. Returns the positions of those that the host has made impossible since, in order.
    /// A repository with such a step is put back as it was, and all its steps are among them.
    pub fn walk_forward(&self, workspace: &Path) -> Result<Vec<usize>> {
        let mut skipped = self.walk(workspace, true, |_, _| true)?;
        let steps = || self.steps.iter().flatten().enumerate();
        let is_skipped = |position: usize| skipped.binary_search(&position).is_ok();
        let mut torn = Vec::from_iter(
            steps().filter(|(at, _)| is_skipped(*at)).filter_map(|(_, step)| step.repository.as_ref()),
        );
        torn.dedup();
        let is_torn = |step: &JournalStep| step.repository.as_ref().is_some_and(|own| torn.contains(&own));
        if !torn.is_empty() {
            self.walk(workspace, false, |position, step| is_torn(step) && !is_skipped(position))?;
            skipped =
                steps().filter(|(at, step)| is_skipped(*at) || is_torn(step)).map(|(at, _)| at).collect();
        }
        Ok(skipped)
    }

    /// Takes back every step. Returns the positions of those that the host has made impossible since.
    pub fn walk_back(&self, workspace: &Path) -> Result<Vec<usize>> {
        self.walk(workspace, false, |_, _| true)
    }

    fn walk(
        &self,
        workspace: &Path,
        forward: bool,
        is_chosen: impl Fn(usize, &JournalStep) -> bool,
    ) -> Result<Vec<usize>> {
        let mut steps = Vec::from_iter(self.steps.iter().flatten().enumerate());
        let mut skipped = Vec::new();
        if !forward {
            steps.reverse();
        }
        for (position, step) in steps.into_iter().filter(|(position, step)| is_chosen(*position, step)) {
            if !step.take(&workspace.join(&step.path), &self.slot(position, &step.path), forward)? {
                skipped.push(position);
            }
        }
        // The staging directories share the file systems of what was changed.
        self.stagings().try_for_each(flush).map(|()| skipped)
    }
}

impl JournalStep {
    /// Takes the step at the absolute path `whole`, or takes it back, unless that has been done. Returns
    /// false, having done nothing, if the host has something else there by now.
    fn take(&self, whole: &Path, slot: &Path, forward: bool) -> Result<bool> {
        let (above, name) = whole.parent().zip(whole.file_name()).ok_or(Errno::INVAL).at("change", whole)?;
        let opened = if self.modes.is_some() {
            open_directory(whole, OFlags::RDONLY)
        } else {
            open_directory(above, OFlags::PATH)
        };
        let opened = match opened {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => None,
            opened => Some(opened.at("open", above)?),
        };
        if let Some([before, after]) = self.modes {
            let Some(own) = opened else { return Ok(false) };
            if let Some([before, after]) = &self.attributes {
                let held = PathBuf::from(format!("/proc/self/fd/{}/.", own.as_raw_fd()));
                (if forward { after } else { before }).write_to(&held)?;
            }
            let mode = Mode::from_raw_mode(if forward { after } else { before });
            return rustix::fs::fchmod(own, mode).map(|()| true).at("set the mode of", whole);
        }
        let [before, after] = self.files;
        let (outgoing, incoming) = if forward { (before, after) } else { (after, before) };
        match lstat(slot)?.map(|found| found.ino()) {
            waiting if waiting == incoming.map(|stamp| stamp.inode) => {}
            // A slot that someone emptied must not pass for a step that was taken.
            taken if taken == outgoing.map(|stamp| stamp.inode) => {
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
        let found = lstat(&held)?;
        let has_entries = found.as_ref().is_some_and(Metadata::is_dir) && !names_in(&held)?.is_empty();
        let renamed = match (outgoing, incoming) {
            _ if found.as_ref().map(FileStamp::from_metadata) != outgoing || has_entries => return Ok(false),
            (Some(_), Some(_)) => renameat_with(CWD, slot, &parent, name, RenameFlags::EXCHANGE),
            (None, _) => renameat_with(CWD, slot, &parent, name, RenameFlags::NOREPLACE),
            (_, None) => renameat_with(&parent, name, CWD, slot, RenameFlags::NOREPLACE),
        };
        renamed.map(|()| true).at("change", whole)
    }

    /// Whether `found` is still the file that the step put in place.
    pub fn is_as_left(&self, found: Option<&Metadata>) -> bool {
        self.modes.is_some()
            || matches!(self.files, [_, after] if after == found.map(FileStamp::from_metadata))
    }

    /// Whether the path exists after the step.
    pub fn leaves_something(&self) -> bool {
        matches!(self.files, [_, Some(_)]) || self.modes.is_some()
    }
}

fn flush(path: &Path) -> Result<()> {
    File::open(path).and_then(|directory| Ok(rustix::fs::syncfs(directory)?)).at("flush", path)
}

fn open_directory(path: &Path, access: OFlags) -> rustix::io::Result<OwnedFd> {
    openat2(CWD, path, access | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

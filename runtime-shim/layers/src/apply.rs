//! Makes a name's changes on the host, so that a kill at any point can be finished or undone.
//!
//! First each new file is copied to a slot of a staging directory, and the host is untouched. Then the journal is
//! saved, and each step is one rename between a slot and the workspace. What a slot holds shows whether its step
//! was taken, and keeps the old file until the end.

use std::fs::{File, Metadata};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, RenameFlags, ResolveFlags, StatxFlags, openat2, renameat_with};
use serde::{Deserialize, Serialize};

use crate::bases::{Base, permissions};
use crate::store::{Claim, Store};
use crate::{Change, Error, Result, Step as _, encoded, flatten, fresh_id, look, names_in, overlay, remove};

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Journal {
    #[serde(with = "encoded")]
    staging: PathBuf,
    /// Each has the slot of its position. `None` while the staging directory holds nothing of the user's.
    pub steps: Option<Vec<Step>>,
    /// Some changes were refused, so the layers stay.
    partial: bool,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    #[serde(with = "encoded")]
    path: PathBuf,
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

#[derive(Default)]
pub struct Applied {
    /// How many changes were made.
    pub count: usize,
    pub refused: Vec<Change>,
    /// This finished an earlier apply.
    pub resumed: bool,
}

impl Store {
    /// If anything is refused, nothing is done, unless `skip_refused`. Call while the process has one thread.
    pub fn apply(&self, name: &str, skip_refused: bool) -> Result<Applied> {
        let mut claim = self.claim(name)?;
        overlay::take_charge()?;
        if claim.head.applying.as_ref().is_some_and(|journal| journal.steps.is_some()) {
            return claim.carry_out().map(|count| Applied { count, resumed: true, ..Applied::default() });
        }
        let mut claim = claim.without_staging()?;
        let (workspace, has_layers) = (claim.head.workspace.clone(), !claim.head.layers.is_empty());
        let mount = |path: &Path| {
            rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID).map(|found| found.stx_mnt_id)
        };
        let (is_near, folder) =
            (mount(&self.path) == mount(&workspace), format!(".aee-apply-{}", fresh_id()));
        let host = overlay::show_host(self, &workspace)?;
        let (refused, changes): (Vec<_>, Vec<_>) =
            claim.compare(&host)?.into_iter().partition(|change| change.refusal.is_some());
        if !refused.is_empty() && !skip_refused {
            return Ok(Applied { refused, ..Applied::default() });
        }
        // A rename works within one mount only.
        let (staging, as_seen_now) = match is_near {
            true => (self.path.join(&folder), self.path.join(&folder)),
            false => (workspace.join(&folder), host.join(&folder)),
        };
        let journal = Journal { staging, steps: None, partial: !refused.is_empty() };
        claim.head.applying = Some(journal.clone());
        let staged = claim.save().and_then(|()| stage(&changes, &workspace, &as_seen_now));
        has_layers.then(|| overlay::uncover(&workspace)).transpose()?;
        let saved = staged.and_then(|steps| {
            claim.head.applying = Some(Journal { steps: Some(steps), ..journal.clone() });
            claim.save()
        });
        if let Err(error) = saved {
            claim.head.applying = Some(journal);
            let _ = claim.without_staging();
            return Err(Error(format!("{error}; nothing was applied")));
        }
        claim.carry_out().map(|count| Applied { count, refused, resumed: false })
    }

    /// Takes back an apply that was interrupted. The layers stay.
    pub fn undo(&self, name: &str) -> Result<()> {
        let mut claim = self.claim(name)?;
        let Some(journal) = claim.head.applying.clone() else {
            return Err(Error(format!("no apply of {name} is under way, so there is nothing to undo")));
        };
        overlay::take_charge()?;
        for (slot, step) in journal.steps.iter().flatten().enumerate().collect::<Vec<_>>().into_iter().rev() {
            step.take(&claim.head.workspace, &journal.staging.join(slot.to_string()), false)
                .map_err(|error| stuck(name, &error))?;
        }
        claim.head.applying = Some(Journal { steps: None, ..journal });
        claim.save().and_then(|()| claim.without_staging()).map(drop)
    }
}

impl Claim {
    fn carry_out(&mut self) -> Result<usize> {
        let Some(Journal { staging, steps: Some(steps), partial }) = self.head.applying.take() else {
            return Ok(0);
        };
        let workspace = self.head.workspace.clone();
        for (slot, step) in steps.iter().enumerate() {
            step.take(&workspace, &staging.join(slot.to_string()), true)
                .map_err(|error| stuck(&self.name, &error))?;
        }
        File::open(&workspace)
            .and_then(|directory| Ok(rustix::fs::syncfs(directory)?))
            .at("flush", &workspace)?;
        if partial {
            // Later work on these starts from what is on the host now.
            for Step { path, files: [_, after], modes } in &steps {
                let found =
                    if after.is_some() || modes.is_some() { look(&workspace.join(path))? } else { None };
                self.head
                    .applied
                    .insert(encoded::text(path), Base::of(&workspace.join(path), found.as_ref(), true)?);
            }
        } else {
            (self.head.layers, self.head.snapshots, self.head.applied, self.head.open) = Default::default();
        }
        self.head.applying = Some(Journal { staging: staging.clone(), steps: None, partial });
        self.save().map_err(|error| stuck(&self.name, &error))?;
        self.store.mark_untidy();
        remove(&staging)?;
        self.head.applying = None;
        self.save().and_then(|()| self.store.tidy()).map(|()| steps.len())
    }

    /// Clears up after an apply that had not begun to change the host, or had finished.
    pub fn without_staging(mut self) -> Result<Self> {
        if let Some(journal) = self.head.applying.take() {
            remove(&journal.staging).and_then(|()| self.save())?;
        }
        Ok(self)
    }
}

fn stuck(name: &str, error: &Error) -> Error {
    Error(format!(
        "{error}; the apply is half done: once that is put right, `aee-shim apply {name}` finishes it, and --undo takes it back"
    ))
}

fn stage(changes: &[Change], merged: &Path, staging: &Path) -> Result<Vec<Step>> {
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
    File::open(staging)
        .and_then(|directory| Ok(rustix::fs::syncfs(directory)?))
        .at("flush", staging)
        .map(|()| steps)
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

impl Step {
    /// Forward or back. Does nothing if the workspace is that way already.
    fn take(&self, workspace: &Path, slot: &Path, forward: bool) -> Result<()> {
        let whole = workspace.join(&self.path);
        if let Some([before, after]) = self.modes {
            let mode = Mode::from_raw_mode(if forward { after } else { before });
            return directory(&whole, OFlags::RDONLY)
                .and_then(|own| rustix::fs::fchmod(own, mode))
                .at("set the mode of", &whole);
        }
        let [before, after] = self.files;
        let (outgoing, incoming) = if forward { (before, after) } else { (after, before) };
        if look(slot)?.map(|found| found.ino()) != incoming.map(|mark| mark.inode) {
            return Ok(());
        }
        let (above, name) =
            whole.parent().zip(whole.file_name()).ok_or(rustix::io::Errno::INVAL).at("change", &whole)?;
        let parent = directory(above, OFlags::PATH).at("open, with no link on the way,", above)?;
        let held = PathBuf::from(format!("/proc/self/fd/{}", parent.as_raw_fd())).join(name);
        let found = look(&held)?;
        let has_entries = found.as_ref().is_some_and(Metadata::is_dir) && !names_in(&held)?.is_empty();
        if found.as_ref().map(Mark::of) != outgoing || has_entries {
            return Err(Error(format!("{} changed on the host during the apply", whole.display())));
        }
        let renamed = match (outgoing, incoming) {
            (Some(_), Some(_)) => renameat_with(CWD, slot, &parent, name, RenameFlags::EXCHANGE),
            (None, _) => renameat_with(CWD, slot, &parent, name, RenameFlags::NOREPLACE),
            (_, None) => renameat_with(&parent, name, CWD, slot, RenameFlags::NOREPLACE),
        };
        renamed.at("change", &whole)
    }
}

fn directory(path: &Path, access: OFlags) -> rustix::io::Result<OwnedFd> {
    openat2(CWD, path, access | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

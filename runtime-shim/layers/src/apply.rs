//! Makes a name's changes on the host, so that a kill at any point can be finished or undone.
//!
//! First each new file is copied to a staging directory, and the host is untouched. Then the journal
//! is saved, and its steps are taken. The staging directory keeps the old files until the end.

use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags};

use crate::area::Area;
use crate::bases::Base;
use crate::encoded::Encoded;
use crate::journal::{Journal, stage};
use crate::namespace::enter_mount_namespace;
use crate::store::{LockedName, Store};
use crate::{Change, Error, PathContext, Result, encoded, fresh_id, lstat, overlay, remove};

/// The outcome of an apply.
#[derive(Default)]
pub struct Applied {
    /// How many changes were made.
    pub count: usize,
    /// The changes that were not made, each with its reason.
    pub refused: Vec<Change>,
    /// The paths that the host changed once the apply had begun. They were left alone, and the layer is kept.
    pub overtaken: Vec<PathBuf>,
    /// Whether this call finished an earlier apply that was interrupted.
    pub resumed: bool,
}

impl Store {
    /// Makes the changes of `name` on the host. If any is refused, none is made, unless `skip_refused` is
    /// set. Call it while the process has one thread.
    pub fn apply(&self, name: &str, skip_refused: bool) -> Result<Applied> {
        let locked = self.lock_name(name)?;
        enter_mount_namespace()?;
        // If the staging directory has been removed, the layers still hold all that is left to do.
        if locked
            .stack
            .applying
            .as_ref()
            .is_some_and(|journal| journal.steps.is_some() && journal.stagings().all(Path::is_dir))
        {
            return locked.carry_out().map(|applied| Applied { resumed: true, ..applied });
        }
        let mut locked = locked.without_staging()?;
        let areas = locked.areas();
        let workspace = locked.stack.workspace.clone();
        let [mut journal, as_seen_now] = self.plan_staging(&areas);
        overlay::bind_host(self, &areas)?;
        let (changes, covered) = locked.compare()?;
        let (refused, changes): (Vec<_>, Vec<_>) =
            changes.into_iter().partition(|change| change.refusal.is_some());
        if !refused.is_empty() && !skip_refused {
            return Ok(Applied { refused, ..Applied::default() });
        }
        journal.partial = !refused.is_empty();
        locked.stack.applying = Some(journal.clone());
        let staged = locked.save().and_then(|()| stage(&changes, &workspace, &as_seen_now));
        overlay::unmount_layers(&covered)?;
        let saved = staged.and_then(|steps| {
            locked.stack.applying = Some(Journal { steps: Some(steps), ..journal.clone() });
            locked.save()
        });
        if let Err(error) = saved {
            locked.stack.applying = Some(journal);
            let _ = locked.without_staging();
            return Err(Error(format!("{error}; nothing was applied")));
        }
        locked.carry_out().map(|applied| Applied { refused, ..applied })
    }

    /// Chooses the staging directories. Returns a journal with no steps, and the same with the paths that
    /// those directories have while the layers are mounted.
    fn plan_staging(&self, areas: &[Area]) -> [Journal; 2] {
        let mount = |path: &Path| {
            rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID).map(|found| found.stx_mnt_id)
        };
        let mut journals = [Journal::default(), Journal::default()];
        for area in areas {
            let folder = format!(".aee-apply-{}", fresh_id());
            // A rename works within one mount only.
            let places = if mount(&self.path) == mount(&area.root) {
                [&self.path; 2]
            } else {
                [&area.root, &area.host]
            };
            for (journal, place) in journals.iter_mut().zip(places) {
                if area.is_repository {
                    journal.repository_staging = Some(Encoded(place.join(&folder)));
                } else {
                    journal.staging = place.join(&folder);
                }
            }
        }
        journals
    }

    /// Takes back an apply that was interrupted. The layers stay. Returns each file that the host has
    /// changed since, which is left alone, with where its old contents are kept if it had any.
    pub fn undo(&self, name: &str) -> Result<Vec<(PathBuf, Option<PathBuf>)>> {
        let mut locked = self.lock_name(name)?;
        let Some(journal) = locked.stack.applying.clone() else {
            return Err(Error(format!("no apply of {name} is under way, so there is nothing to undo")));
        };
        if let Some(staging) = journal.stagings().find(|staging| journal.steps.is_some() && !staging.is_dir())
        {
            let staging = staging.display();
            return Err(Error(format!(
                "{staging} had the old files, and is gone; `aee-shim apply {name}` can still finish"
            )));
        }
        enter_mount_namespace()?;
        let skipped = match journal.steps {
            Some(_) => journal.walk_back(&locked.stack.workspace).map_err(|error| half_done(name, &error))?,
            None => Vec::new(),
        };
        let folder = format!("aee-undone-{}", fresh_id());
        let keep = |slot: usize| {
            let path =
                journal.steps.iter().flatten().nth(slot).map(|step| step.path.clone()).unwrap_or_default();
            let old = journal.slot(slot, &path);
            let kept = old.parent().unwrap_or(&old).with_file_name(&folder);
            let to = kept.join(slot.to_string());
            let moved = lstat(&old)?
                .map(|_| std::fs::create_dir_all(&kept).and_then(|()| std::fs::rename(&old, &to)));
            Ok((path, moved.transpose().at("keep", &old)?.map(|()| to)))
        };
        let left = skipped.into_iter().map(keep).collect::<Result<_>>()?;
        locked.stack.applying = Some(Journal { steps: None, ..journal });
        locked.save().and_then(|()| locked.without_staging()).map(|_| left)
    }
}

impl LockedName {
    /// Takes the steps of the saved journal, and then updates the name and removes the staging directories.
    fn carry_out(mut self) -> Result<Applied> {
        let Some(mut journal) = self.stack.applying.take() else { return Ok(Applied::default()) };
        let workspace = self.stack.workspace.clone();
        let store = self.store.clone();
        let skipped = journal.walk_forward(&workspace).map_err(|error| half_done(&self.name, &error))?;
        let steps = journal.steps.take().into_iter().flatten().enumerate();
        let (overtaken, taken): (Vec<_>, Vec<_>) =
            steps.partition(|(slot, _)| skipped.binary_search(slot).is_ok());
        let is_whole = !journal.partial && overtaken.is_empty();
        if !taken.is_empty() {
            self.stack.note_applied(is_whole);
            for id in &self.stack.layers {
                store.mark_applied(id);
            }
        }
        if !is_whole {
            // The layers stay, so later work on the applied paths starts from what is on the host now.
            for (_, step) in &taken {
                let path = workspace.join(&step.path);
                let found = if step.leaves_something() { lstat(&path)? } else { None };
                // A file that has been edited since is no base for the layer's.
                let base = if step.is_as_left(found.as_ref()) {
                    Base::read(&path, found.as_ref(), true)?.whole_if(self.hides_lower(&path))
                } else {
                    Base::Unknown
                };
                self.stack.applied.insert(encoded::text(&step.path), base);
            }
        } else {
            self.stack.layers.clear();
            self.stack.applied.clear();
            self.stack.open = false;
        }
        self.stack.applying = Some(journal);
        self.save().map_err(|error| half_done(&self.name, &error))?;
        store.mark_untidy();
        let _locked = self.without_staging()?;
        let overtaken = overtaken.into_iter().map(|(_, step)| step.path).collect();
        store.tidy().map(|()| Applied { count: taken.len(), overtaken, ..Applied::default() })
    }

    /// Whether a layer hides the host's directory at `path`, which is absolute.
    fn hides_lower(&self, path: &Path) -> bool {
        let areas = self.areas();
        let place =
            areas.iter().rev().find_map(|area| Some((area.tree, path.strip_prefix(&area.root).ok()?)));
        let in_layers = place.iter().flat_map(|(tree, rest)| {
            self.stack.layers.iter().map(move |id| self.store.layer(id).join(tree).join(rest))
        });
        in_layers
            .into_iter()
            .any(|entry| entry.symlink_metadata().is_ok_and(|found| overlay::hides_lower(&entry, &found)))
    }

    /// Clears up after an apply that had not begun to change the host, or had finished.
    pub fn without_staging(mut self) -> Result<Self> {
        if let Some(journal) = self.stack.applying.take() {
            journal.stagings().try_for_each(remove).and_then(|()| self.save())?;
        }
        Ok(self)
    }
}

fn half_done(name: &str, error: &Error) -> Error {
    Error(format!(
        "{error}; the apply is half done: once that is put right, `aee-shim apply {name}` finishes it, and --undo takes it back"
    ))
}

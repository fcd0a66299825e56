//! Makes a git checkout fail as a whole if any of its writes is refused.
//!
//! Git goes on past a file that it may not write, and then records the commit as checked out. The next
//! `commit -a` would carry the difference. So while git holds the lock of an index, what it removes and makes
//! is noted. After a refusal that is taken back, and the new index is refused too.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use aee_files::{FileId, facts};
use aee_plan::Access;
use foldhash::HashMap;
use rustix::fs::{self, AtFlags, FileType, Mode, RenameFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::decide::Decider;
use super::paths::{FileHandle, ResolvedPath};
use crate::lock;
use crate::procfs::{procfs_field, read_thread_file};

/// The checkouts that are under way, by the ID of git's thread.
#[derive(Default)]
pub struct Checkouts(Mutex<HashMap<u32, Checkout>>);

struct Checkout {
    index_lock: PathBuf,
    steps: Vec<CheckoutStep>,
    has_refusal: bool,
}

struct CheckoutStep {
    path: PathBuf,
    what: StepKind,
    /// Whether a rule denies the path, and has excused this step.
    was_excused: bool,
}

enum StepKind {
    Created(FileId),
    /// A file was removed. The descriptor keeps it alive.
    Removed(OwnedFd),
    /// A protected file was removed. The content that was judged is kept, since the file itself can be
    /// changed once it has no name.
    RemovedProtected(FileHandle, Vec<u8>),
}

impl Checkouts {
    pub fn is_under_way(&self, thread: u32) -> bool {
        lock(&self.0).contains_key(&thread)
    }

    /// Returns the thread whose checkout this one works for. Git can have other processes write the files.
    fn owner(&self, thread: u32) -> u32 {
        let may_be_a_worker = !lock(&self.0).is_empty() && !self.is_under_way(thread);
        let is_worker = may_be_a_worker
            && read_thread_file(thread, "cmdline").is_ok_and(|words| words.contains("checkout--worker"));
        let parent =
            is_worker.then(|| procfs_field(&read_thread_file(thread, "status").ok()?, "PPid:", 10)).flatten();
        parent.map_or(thread, |parent| parent as u32)
    }

    pub fn note_refusal(&self, thread: u32) {
        let thread = self.owner(thread);
        lock(&self.0).entry(thread).and_modify(|checkout| checkout.has_refusal = true);
    }

    pub fn forget(&self, thread: u32) {
        lock(&self.0).remove(&thread);
    }

    /// Returns whether `path` is the index lock of a checkout that has to be undone.
    pub fn has_failed(&self, thread: u32, path: &Path) -> bool {
        lock(&self.0).get(&thread).is_some_and(|checkout| checkout.has_refusal && checkout.index_lock == path)
    }

    fn add(&self, thread: u32, path: &Path, was_excused: bool, what: impl FnOnce() -> Option<StepKind>) {
        let thread = self.owner(thread);
        let mut all = lock(&self.0);
        let room = || getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) as usize / 2;
        let held: usize = all.values().map(|checkout| checkout.steps.len()).sum();
        let Some(checkout) = all.get_mut(&thread).filter(|_| was_excused || held < room()) else { return };
        let is_gits_own = checkout.index_lock.parent().is_some_and(|gitdir| path.starts_with(gitdir))
            || path.iter().any(|name| name == ".git");
        if !is_gits_own && let Some(what) = what() {
            checkout.steps.push(CheckoutStep { path: path.to_owned(), what, was_excused });
        }
    }
}

impl Decider<'_> {
    /// Notes that something has been made at the name. An `index.lock` of git's starts a checkout.
    pub fn note_made(&self, found: &ResolvedPath, was_excused: bool) {
        let checkouts = &self.files.checkouts;
        if found.path.ends_with("index.lock") && self.is_git() {
            let checkout = Checkout { index_lock: found.path.clone(), steps: Vec::new(), has_refusal: false };
            lock(&checkouts.0).insert(self.thread, checkout);
        } else if found.file.is_none() {
            let made = || found.entry.as_ref().and_then(|entry| facts(&entry.directory, &entry.name).ok());
            checkouts.add(self.thread, &found.path, was_excused, || Some(StepKind::Created(made()?.id)));
        }
    }

    pub fn note_removed(&self, found: &ResolvedPath, was_excused: bool) {
        let handle = || {
            let file = found.file.as_ref()?;
            let fd = file.fd.try_clone().ok()?;
            match was_excused && file.facts.kind.is_file() {
                true => Some(StepKind::RemovedProtected(
                    FileHandle { fd, facts: file.facts },
                    self.files.content(file).ok()?.1,
                )),
                false => Some(StepKind::Removed(fd)),
            }
        };
        self.files.checkouts.add(self.thread, &found.path, was_excused, handle);
    }

    /// Ends the checkout whose index lock is `path`, and undoes it if it failed. Call it when a file is
    /// renamed or removed, and hold `lock_names_exclusive` if that may end a failed checkout.
    pub fn end_checkout(&self, path: &Path) {
        let mut all = lock(&self.files.checkouts.0);
        let ended =
            all.get(&self.thread).is_some_and(|own| own.index_lock == path).then(|| all.remove(&self.thread));
        drop(all);
        let Some(failed) = ended.flatten().filter(|checkout| checkout.has_refusal) else { return };
        for step in failed.steps.into_iter().rev() {
            // What someone else has put at a name since then stays.
            let _ = self.take_back(step);
        }
    }

    fn take_back(&self, CheckoutStep { path, what, was_excused }: CheckoutStep) -> Result<(), Errno> {
        let found = self.files.find_plain(&path)?;
        let (directory, name) = found.directory_entry().map(|entry| (&*entry.directory, &*entry.name))?;
        let restored = match what {
            StepKind::Created(id) if found.existing_file()?.facts.id == id => {
                let kind = found.existing_file()?.facts.kind;
                fs::unlinkat(
                    directory,
                    name,
                    if kind.is_dir() { AtFlags::REMOVEDIR } else { AtFlags::empty() },
                )?;
                self.log_deletion(&path, kind);
                return Ok(());
            }
            StepKind::RemovedProtected(file, bytes) => {
                self.files.put_copy(&file, &bytes, (directory, name), RenameFlags::NOREPLACE)?;
                file
            }
            StepKind::Removed(file)
                if was_excused || self.applicable_denials(&path, Access::WRITE).is_empty() =>
            {
                let file = FileHandle::new(file)?;
                match file.facts.kind {
                    FileType::Directory => fs::mkdirat(directory, name, Mode::from_raw_mode(file.facts.mode)),
                    FileType::Symlink => fs::symlinkat(self.files.content(&file)?.1, directory, name),
                    _ => self.files.put_copy(
                        &file,
                        &self.files.content(&file)?.1,
                        (directory, name),
                        RenameFlags::NOREPLACE,
                    ),
                }?;
                file
            }
            _ => return Ok(()),
        };
        self.log_creation(&path, restored.facts.kind);
        Ok(())
    }
}

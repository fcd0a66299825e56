//! Stages the writes that can only be judged by their content.
//!
//! The caller gets a file in memory. When it has finished with that, the content is judged, and a fresh copy
//! is put at the name. The sandbox never holds a descriptor that writes to a protected file.

use std::ffi::OsStr;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use aee_files::{Denial, GitFile, facts, guard_rebase_steps};
use aee_plan::{Access, Unless};
use aee_sys::Answer;
use rustix::fs::{
    self, AtFlags, FileType, FlockOperation, MemfdFlags, Mode, OFlags, RenameFlags, Timespec, Timestamps,
};
use rustix::io::Errno;

use super::decide::{Decider, EarlyExit, Subject};
use super::excuses::FileChange;
use super::open::OpenArguments;
use super::paths::{FileHandle, ResolvedPath};
use super::{ACCESSPERMS, CONTINUE_CALL, FileBroker, Outcome, Request, STAGED};
use crate::caller::descriptor_entry;
use crate::{errno, lock};

const F_DUPFD: u32 = 0;
const F_DUPFD_CLOEXEC: u32 = 1030;
/// The `fcntl` commands that duplicate a descriptor.
pub const DUPLICATING_COMMANDS: [u32; 2] = [F_DUPFD, F_DUPFD_CLOEXEC];
const MAX_STAGED: usize = 256;

/// The staged files that are still being written.
#[derive(Default)]
pub struct Staging {
    files: Mutex<Vec<Arc<Staged>>>,
    /// The number of files that have not been published yet, including those that are being published.
    count: AtomicUsize,
    /// This is locked while finished files are published, so that no later call overtakes one.
    publishing: Mutex<()>,
}

struct Staged {
    /// Our descriptor of the memfd. The caller's holds a `flock`, which shows whether any process still has
    /// it open.
    content: FileHandle,
    path: PathBuf,
    thread: u32,
    program: String,
    is_exclusive: bool,
    /// Whether git is checking the file out, and so asks for its inode and times before it closes it.
    is_checked_out: bool,
    /// Whether the write passes only if it changes nothing, so that a refusal must reach the writer.
    must_be_unchanged: bool,
    /// Whether the file may be open under another number too, so that a `close` does not mean that it is
    /// finished.
    is_duplicated: AtomicBool,
}

impl Request<'_> {
    /// Answers a denied open with a memfd, if the content could excuse each denial. Otherwise it refuses the
    /// open.
    pub(super) fn stage(
        &self,
        opening: &OpenArguments,
        found: &ResolvedPath,
        denials: &[Denial<'_>],
    ) -> Outcome {
        let files = self.files();
        let decider = self.decider;
        let replaces_all = opening.flags.contains(OFlags::TRUNC);
        let is_plain = found.entry.is_some() && (found.file.is_none() || found.is(FileType::RegularFile));
        let may_rewrite = replaces_all || (is_plain && decider.takes_pins(found, denials)?);
        if let Some(denial) =
            denials.iter().find(|denial| !is_plain || !decider.may_be_excused(denial, found, may_rewrite))
        {
            return Err(decider.refusal(&found.path, Access::WRITE, denial, None));
        }
        if files.staging.count.load(Ordering::SeqCst) >= MAX_STAGED {
            return Err(Errno::NFILE.into());
        }
        let mut memory = File::from(fs::memfd_create("aee-staged", MemfdFlags::CLOEXEC)?);
        if let Some(file) = found.file.as_ref().filter(|_| !replaces_all) {
            decider.refuse_if_denied(found, Access::READ, &decider.denials(found, Access::READ)?)?;
            memory.write_all(&files.content(file)?.1).map_err(errno)?;
            fs::futimens(&memory, &times_of(&file.fd)?)?;
        }
        let content = FileHandle::new(memory.into())?;
        let theirs = files.reopen(&content, opening.flags & (OFlags::ACCMODE | OFlags::APPEND))?;
        fs::flock(&theirs, FlockOperation::NonBlockingLockExclusive)?;
        let new_mode = opening.mode - files.umasks.mask_of(decider.thread)?;
        fs::fchmod(
            &theirs,
            found.file.as_ref().map_or(new_mode, |file| Mode::from_raw_mode(file.facts.mode)) | Mode::RUSR,
        )?;

        // A `close` that we made fail has left its descriptor open.
        let is_stale = |fd| {
            self.caller
                .read_proc_link(descriptor_entry(fd))
                .is_ok_and(|path| path == OsStr::new("/memfd:aee-staged (deleted)"))
                && self.staged_at(fd).is_none()
        };
        let closes_on_exec = opening.flags.contains(OFlags::CLOEXEC);
        let fd = self.caller.give_within_replacing(&theirs, STAGED, closes_on_exec, is_stale)?;
        let is_judged = |denial: &Denial<'_>| denial.git_file().is_some();
        let staged = Staged {
            content,
            path: found.path.clone(),
            thread: decider.thread,
            program: decider.program().to_owned(),
            is_exclusive: opening.flags.contains(OFlags::EXCL),
            is_checked_out: decider.is_git()
                && denials.iter().any(|denial| denial.rule.spares(Unless::Committed) && !is_judged(denial)),
            must_be_unchanged: !decider.is_git() && found.file.is_some() && !denials.iter().any(is_judged),
            is_duplicated: AtomicBool::new(false),
        };
        files.staging.count.fetch_add(1, Ordering::SeqCst);
        lock(&files.staging.files).push(Arc::new(staged));
        Ok(Some(Answer::Return(fd.into())))
    }

    fn staged_at(&self, fd: i32) -> Option<Arc<Staged>> {
        let id = facts(self.caller.descriptor(fd).ok()?, "").ok()?.id;
        lock(&self.files().staging.files).iter().find(|staged| staged.content.facts.id == id).cloned()
    }
}

/// Serves a `close`, `dup` or `fstat` of a descriptor in `STAGED`, which may also be an ordinary file's.
pub fn use_descriptor(request: &Request<'_>) -> Outcome {
    let files = request.files();
    let fd = request.caller.int_arg(0);
    let Some(staged) = files.has_staged().then(|| request.staged_at(fd)).flatten() else {
        return CONTINUE_CALL;
    };
    let has_content = || fs::fstat(&staged.content.fd).is_ok_and(|found| found.st_size > 0);
    match request.name {
        "close" if !staged.is_duplicated.load(Ordering::SeqCst) => files.publish_now(&staged)?,
        "close" => {}
        // A shell would go on as if its redirection had worked.
        "dup" | "dup2" | "dup3" | "fcntl" if staged.must_be_unchanged => {
            files.withdraw(&staged);
            let decider = request.decider;
            let found = files.find_plain(&staged.path)?;
            decider.refuse_if_denied(&found, Access::WRITE, &decider.denials(&found, Access::WRITE)?)?;
        }
        "dup" | "dup2" | "dup3" | "fcntl" => staged.is_duplicated.store(true, Ordering::SeqCst),
        _ if staged.is_checked_out && has_content() => {
            files.publish_now(&staged)?;
            let found = files.find_plain(&staged.path)?;
            if found.is(FileType::RegularFile) && request.decider.denials(&found, Access::READ)?.is_empty() {
                request.caller.give(files.reopen(found.existing_file()?, OFlags::RDONLY)?, Some(fd), true)?;
            }
        }
        _ => {}
    }
    CONTINUE_CALL
}

impl FileBroker {
    pub fn has_staged(&self) -> bool {
        self.staging.count.load(Ordering::SeqCst) > 0
    }

    /// Publishes the files that no process has open any more.
    pub fn publish_finished(&self) {
        if !self.has_staged() {
            return;
        }
        let _publishing = lock(&self.staging.publishing);
        let is_finished = |staged: &&Arc<Staged>| {
            fs::flock(&staged.content.fd, FlockOperation::NonBlockingLockShared).is_ok()
        };
        let finished: Vec<_> = lock(&self.staging.files).iter().filter(is_finished).cloned().collect();
        for staged in finished {
            // The user is told of a refusal, though the writer no longer can be.
            let _ = self.publish_now(&staged);
        }
    }

    /// Takes the file off the list. Returns whether it was still there.
    fn take_staged(&self, staged: &Arc<Staged>) -> bool {
        lock(&self.staging.files).extract_if(.., |other| Arc::ptr_eq(other, staged)).count() > 0
    }

    fn withdraw(&self, staged: &Arc<Staged>) {
        self.staging.count.fetch_sub(self.take_staged(staged).into(), Ordering::SeqCst);
    }

    fn publish_now(&self, staged: &Arc<Staged>) -> Result<(), Errno> {
        if !self.take_staged(staged) {
            return Ok(());
        }
        let published =
            self.decide(Subject::Gone { thread: staged.thread, program: &staged.program }, |decider| {
                let _names = self.lock_names_exclusive();
                let source = FileHandle::new(staged.content.fd.try_clone().map_err(errno)?)?;
                let found = self.find_plain(&staged.path)?;
                let flags = if staged.is_exclusive { RenameFlags::NOREPLACE } else { RenameFlags::empty() };
                decider.publish(&source, &found, &decider.entry_denials(&found)?, flags)
            });
        self.staging.count.fetch_sub(1, Ordering::SeqCst);
        published
    }
}

impl Decider<'_> {
    /// Judges what is in `source`, and puts a copy of that at the name. Hold `lock_names_exclusive` around
    /// it.
    pub fn publish(
        &self,
        source: &FileHandle,
        to: &ResolvedPath,
        denials: &[Denial<'_>],
        flags: RenameFlags,
    ) -> Result<(), EarlyExit> {
        if !source.facts.kind.is_file() {
            return self.refuse_if_denied(to, Access::WRITE, denials).and(Err(Errno::ACCESS.into()));
        }
        let entry = to.directory_entry()?;
        let (kind, mut bytes) = self.files.content(source)?;
        if denials.iter().any(|denial| denial.git_file() == Some(GitFile::RebaseSteps)) && self.is_git() {
            let old = to.file.as_ref().map(|file| self.files.content(file)).transpose()?;
            bytes = guard_rebase_steps(&old.map(|(_, bytes)| bytes).unwrap_or_default(), &bytes);
        }
        self.permit_change(to, denials, FileChange::Content(kind, &bytes))?;
        // Git goes by the times of its own files, so one that was written again is replaced.
        let written = |file: &FileHandle| times_of(&file.fd).map(|times| times.last_modification);
        let may_be_kept = denials.iter().any(|denial| denial.git_file().is_none())
            || to.file.as_ref().map(written) == Some(written(source));
        let has_same_mode = to
            .file
            .as_ref()
            .is_some_and(|file| (file.facts.mode ^ source.facts.mode) & Mode::XUSR.bits() == 0);
        if !(may_be_kept && (has_same_mode || !self.is_git()) && self.is_unchanged(to, &bytes)) {
            if self.files.is_mount_point(&to.path) {
                return Err(Errno::BUSY.into());
            }
            self.record_ref_write(&to.path)?;
            self.run_as_caller(&to.path, || {
                self.files.put_copy(source, &bytes, (&entry.directory, &entry.name), flags)
            })?;
            self.note_made(to, true);
            match to.file {
                Some(_) => self.log_update(to),
                None => self.log_creation(&to.path, FileType::RegularFile),
            }
        }
        Ok(())
    }
}

pub fn times_of(file: impl AsFd) -> Result<Timestamps, Errno> {
    let found = fs::fstat(file)?;
    let time = |tv_sec, nanoseconds: u64| Timespec { tv_sec, tv_nsec: nanoseconds.cast_signed() };
    Ok(Timestamps {
        last_access: time(found.st_atime, found.st_atime_nsec),
        last_modification: time(found.st_mtime, found.st_mtime_nsec),
    })
}
impl FileBroker {
    /// Makes a file with these bytes, and the mode, times and marks of `like`. It appears at the name atomically.
    pub(super) fn put_copy(
        &self,
        like: &FileHandle,
        bytes: &[u8],
        (directory, name): (&OwnedFd, &OsStr),
        flags: RenameFlags,
    ) -> Result<(), Errno> {
        let draft = format!(".aee-{:016x}", RandomState::new().hash_one(()));
        let create = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = File::from(fs::openat(directory, &draft, create, Mode::RUSR | Mode::WUSR)?);
        let mut fill = || {
            file.write_all(bytes).map_err(errno)?;
            let labels = self.marks_of(like)?.into_iter().chain(self.held_labels()).collect();
            self.mark(&FileHandle::new(file.try_clone().map_err(errno)?.into())?, &labels)?;
            fs::fchmod(&file, Mode::from_raw_mode(like.facts.mode & ACCESSPERMS))?;
            fs::futimens(&file, &times_of(&like.fd)?)?;
            match fs::renameat_with(directory, &draft, directory, name, flags) {
                // Some file systems take no flags.
                Err(Errno::INVAL) if matches!(facts(directory, name), Err(Errno::NOENT)) => {
                    fs::renameat(directory, &draft, directory, name)
                }
                renamed => renamed,
            }
        };
        fill().inspect_err(|_| _ = fs::unlinkat(directory, &draft, AtFlags::empty()))
    }
}

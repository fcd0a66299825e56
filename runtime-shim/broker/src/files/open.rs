//! Opens a file for the caller, and gives it the descriptor.
//!
//! An ordinary read takes a fast path with no lock. Any other open is resolved and judged first. A denied
//! write may be staged, and a denied read may get the file that the rule's `instead` names.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use aee_files::{Author, Denial, facts};
use aee_plan::Access;
use aee_sys::Answer;
use rustix::fs::{self, CWD, FileType, MemfdFlags, Mode, OFlags, ResolveFlags, openat, openat2};
use rustix::io::Errno;

use super::decide::EarlyExit;
use super::paths::{FileHandle, LastComponent, ResolvedPath};
use super::procfs::is_of_procfs;
use super::resolve::ANY_ENTRY;
use super::root::redirect::PathArgument;
use super::{ALLPERMS, CONTINUE_CALL, Outcome, Request};
use crate::caller::{AT_FDCWD, O_PATH_FLAGS};
use crate::lock;
use crate::procfs::terminal_of;
use crate::questions::Denied;

/// The size of the first `open_how`, and the most that the kernel reads of a later one.
const OPEN_HOW_BYTES: std::ops::RangeInclusive<usize> = 24..=4096;

/// The arguments of `open`, `openat`, `openat2` or `creat`.
pub struct OpenArguments {
    directory: i32,
    text: PathBuf,
    pub flags: OFlags,
    pub mode: Mode,
    how: ResolveFlags,
}

impl OpenArguments {
    fn read(request: &Request<'_>) -> Result<Self, EarlyExit> {
        let caller = request.caller;
        let next = if request.name.starts_with("openat") { 2 } else { 1 };
        let [flags, mode, how] = match request.name {
            "creat" => [(OFlags::CREATE | OFlags::WRONLY | OFlags::TRUNC).bits().into(), caller.arg(1), 0],
            "openat2" => read_how(request)?,
            _ => [caller.arg(next), caller.arg(next + 1), 0],
        };
        let flags = OFlags::from_bits_retain(flags as u32);
        let how = ResolveFlags::from_bits_retain(how);
        // The kernel checks the flags before it looks at the path.
        let checked = match request.name {
            "openat2" => Some(openat2(CWD, "", flags, Mode::from_bits_retain(mode as u32), how)),
            _ if flags.intersects(OFlags::TMPFILE)
                && flags.intersects(OFlags::CREATE | (OFlags::TMPFILE - OFlags::DIRECTORY)) =>
            {
                Some(openat(CWD, "", flags, Mode::empty()))
            }
            _ => None,
        };
        if let Some(Err(errno)) = checked.filter(|checked| !matches!(checked, Err(Errno::NOENT))) {
            return Err(errno.into());
        }
        let (directory, text, _) = match request.name {
            "creat" => (AT_FDCWD, caller.read_path(caller.arg(0))?, 0),
            _ => request.path_at(0)?,
        };
        Ok(Self { directory, text, flags, mode: Mode::from_raw_mode(mode as u32 & ALLPERMS), how })
    }

    pub fn reads(&self) -> bool {
        self.flags & OFlags::ACCMODE != OFlags::WRONLY
    }

    fn writes(&self) -> bool {
        self.flags.intersects(OFlags::ACCMODE | OFlags::TRUNC)
    }

    fn broker_flags(&self) -> OFlags {
        self.flags | OFlags::CLOEXEC | OFlags::NOCTTY
    }
}

/// Reads the flags, mode and resolve flags of an `open_how`, with the kernel's checks of its size.
fn read_how(Request { caller, .. }: &Request<'_>) -> Result<[u64; 3], Errno> {
    let size = caller.arg(3) as usize;
    if !OPEN_HOW_BYTES.contains(&size) {
        return Err(if size < *OPEN_HOW_BYTES.start() { Errno::INVAL } else { Errno::TOOBIG });
    }
    if caller.read(caller.arg(2), size)?.iter().skip(*OPEN_HOW_BYTES.start()).any(|byte| *byte != 0) {
        return Err(Errno::TOOBIG);
    }
    let how @ [flags, mode, _] = caller.read_words(caller.arg(2))?;
    if (flags | mode) >> u32::BITS == 0 { Ok(how) } else { Err(Errno::INVAL) }
}

pub fn open(request: &Request<'_>) -> Outcome {
    let opening = OpenArguments::read(request)?;
    let changes = opening.writes() || opening.flags.contains(OFlags::CREATE);
    let is_handle = opening.flags.contains(OFlags::PATH);
    if is_handle && request.name != "openat2" {
        return request.open_handle(opening);
    }
    if opening.text == Path::new("/dev/null") && request.may_write_itself(&opening, &opening.text) {
        return CONTINUE_CALL;
    }
    if !changes && request.may_read_itself(&opening)? {
        return CONTINUE_CALL;
    }
    if !changes && let Some(file) = request.read_quickly(&opening)? {
        return request.give(file, &opening);
    }
    open_carefully(request, &opening)
}

fn open_carefully(request: &Request<'_>, opening: &OpenArguments) -> Outcome {
    let files = request.files();
    let changes = opening.writes() || opening.flags.contains(OFlags::CREATE);
    let names = files.lock_names_shared();
    let is_exclusive = opening.flags.contains(OFlags::CREATE | OFlags::EXCL);
    let follows = !is_exclusive && !opening.flags.contains(OFlags::NOFOLLOW);
    let last = if opening.flags.contains(OFlags::CREATE) {
        LastComponent::Create(follows)
    } else {
        LastComponent::following(follows)
    };
    let found =
        files.find_restricted(request.caller, (opening.directory, &opening.text), last, opening.how)?;
    let refusal = match found.file.as_ref().map(|file| file.facts.kind) {
        None if opening.flags.contains(OFlags::CREATE) => return request.create(opening, &found),
        None => Errno::NOENT,
        Some(_) if is_exclusive => Errno::EXIST,
        Some(FileType::Directory) if opening.flags.contains(OFlags::TMPFILE) => {
            return request.create_unnamed(opening, &found);
        }
        Some(FileType::Directory) if changes => Errno::ISDIR,
        Some(kind) if !kind.is_dir() && opening.flags.contains(OFlags::DIRECTORY) => Errno::NOTDIR,
        // An `O_PATH` descriptor cannot be installed in a caller. Callers fall back on `openat`, with which
        // the kernel makes it.
        Some(kind) if opening.flags.contains(OFlags::PATH) && !kind.is_dir() && !kind.is_file() => {
            Errno::NOSYS
        }
        Some(FileType::Symlink) => Errno::LOOP,
        Some(_) => return request.open_existing(opening, &found, names),
    };
    Err(refusal.into())
}

impl Request<'_> {
    /// Serves an `O_PATH` open, which waits for the broker only in `landlock_only` mode.
    fn open_handle(&self, opening: OpenArguments) -> Outcome {
        let OpenArguments { directory, text, flags, .. } = &opening;
        let follows = !flags.contains(OFlags::NOFOLLOW);
        let position = usize::from(self.name == "openat");
        let found = self.files().find(self.caller, *directory, text, LastComponent::following(follows))?;
        let flags = *flags & (OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC);
        let reached =
            self.let_caller_reach(&PathArgument { position, directory: *directory, text, follows }, &found)?;
        reached.unwrap_or_else(|| open_carefully(self, &OpenArguments { flags, ..opening }))
    }

    /// Returns whether a read may continue in `landlock_only` mode: the kernel finds the right file by
    /// itself, and Landlock enforces all that the rules say.
    fn may_read_itself(&self, opening: &OpenArguments) -> Result<bool, Errno> {
        let files = self.files();
        // The flags of `openat2` are in memory, where they could become ones that cut the file short.
        let Some(root) =
            files.landlock_only.as_ref().filter(|_| !files.coverage.scope.reads && self.name != "openat2")
        else {
            return Ok(false);
        };
        let Some(path) = files.lexical_real_path(self.caller, opening.directory, &opening.text) else {
            return Ok(false);
        };
        if !root.is_in_place(&path)
            || root.is_pinned(&path)
            || path.starts_with("/proc")
            || path.starts_with("/dev")
        {
            return Ok(false);
        }
        match files.open_path(&path, O_PATH_FLAGS) {
            Err(Errno::NOENT) => Err(Errno::NOENT),
            opened => Ok(opened.is_ok()),
        }
    }

    /// Returns whether a write may continue. That is safe because the flags are in a register, and demand a
    /// right that the command has nowhere but at `direct_writes`.
    fn may_write_itself(&self, opening: &OpenArguments, path: &Path) -> bool {
        self.name != "openat2"
            && [OFlags::WRONLY, OFlags::RDWR].contains(&(opening.flags & OFlags::ACCMODE))
            && (self.files().landlock_only.is_none()
                || (opening.text == path && path != Path::new("/dev/tty")))
            && self.files().setup.direct_writes.iter().any(|top| path.starts_with(top))
    }

    /// Serves the usual read in one call and with no lock: a path with no link in it, which no rule denies.
    /// Returns `None` for any other.
    fn read_quickly(&self, opening: &OpenArguments) -> Result<Option<OwnedFd>, EarlyExit> {
        let files = self.files();
        let decider = self.decider;
        let worker = self.worker;
        let moves = files.directory_moves.load(Ordering::SeqCst);
        let is_plain = opening.how.is_empty() && !opening.flags.contains(OFlags::PATH);
        let Some(text) =
            is_plain.then(|| files.lexical_path(self.caller, opening.directory, &opening.text)).flatten()
        else {
            return Ok(None);
        };
        let path: PathBuf = text.components().collect();
        if path.starts_with("/proc") || path.starts_with("/dev") || !decider.is_granted(&path, Access::READ) {
            return Ok(None);
        }
        let ends_in_a_name = text
            .as_os_str()
            .as_encoded_bytes()
            .ends_with(path.file_name().unwrap_or_default().as_encoded_bytes());
        let is_moved =
            files.landlock_only.as_ref().is_some_and(|root| root.is_pinned(&path) || !ends_in_a_name);
        let is_free = || match decider.name_denials(&path, Access::READ) {
            // A source that is missing gives no label.
            Err(EarlyExit::NeedsLabel(_)) => Ok(false),
            denials => denials.map(|denials| denials.is_empty()),
        };
        if is_moved || !is_free()? {
            return Ok(None);
        }
        let open = || files.open_path(&text, opening.broker_flags());
        let opened = files.domains.run(decider.thread, || worker.interruptibly(open));
        let is_steady = moves.is_multiple_of(2) && files.directory_moves.load(Ordering::SeqCst) == moves;
        match opened.and_then(FileHandle::new) {
            // A named pipe is not opened again, since its other end would notice.
            Ok(file) if is_steady || file.facts.kind == FileType::Fifo => {
                let has_denied_name = decider.is_host_path(&path)
                    && !decider.denied_names(&path, &file.facts, false, Access::READ)?.is_empty();
                if has_denied_name || is_of_procfs(&file) {
                    return Ok(None);
                }
                decider.heed_marks(&path, &file, Access::READ).map(|()| Some(file.fd))
            }
            Err(errno @ Errno::INTR) => Err(errno.into()),
            Err(errno @ Errno::NOENT) if is_steady => Err(errno.into()),
            _ => Ok(None),
        }
    }

    /// `names` is the guard of `names_lock`. It is released before the open, unless that truncates.
    fn open_existing(&self, opening: &OpenArguments, found: &ResolvedPath, names: impl Sized) -> Outcome {
        let files = self.files();
        let decider = self.decider;
        let file = found.existing_file()?;
        if opening.reads() {
            let denials = decider.denials(found, Access::READ)?;
            if !opening.writes()
                && let Some((stand_in, denied)) = self.stand_in(found, &denials)?
            {
                drop(names);
                files.report(denied);
                return self.give(stand_in, opening);
            }
            decider.refuse_if_denied(found, Access::READ, &denials)?;
        }
        if opening.writes() {
            let denials = decider.denials(found, Access::WRITE)?;
            if !denials.is_empty() {
                return self.stage(opening, found, &denials);
            }
            decider.demand_own_lock(found)?;
            decider.record_ref_write(&found.path)?;
            if self.may_write_itself(opening, &found.path) {
                return CONTINUE_CALL;
            }
        }
        if opening.reads() {
            decider.heed_marks(&found.path, file, Access::READ)?;
        }
        let mut flags = opening.broker_flags() - OFlags::CREATE - OFlags::PATH;
        flags.set(OFlags::TRUNC, flags.contains(OFlags::TRUNC) && file.facts.kind.is_file());
        // A file that is cut short must not have become protected meanwhile. Any other open may wait for
        // long.
        let names = flags.contains(OFlags::TRUNC).then_some(names);
        // A caller that has no room for the descriptor must not lose the file's content.
        let may_write = [OFlags::WRONLY, OFlags::RDWR].contains(&(flags & OFlags::ACCMODE));
        let truncates_last = flags.contains(OFlags::TRUNC)
            && may_write
            && fs::fstat(&file.fd)?.st_size > 0
            && !file.facts.may_be_virtual;
        flags.set(OFlags::TRUNC, flags.contains(OFlags::TRUNC) && !truncates_last);
        let own_terminal = self.own_terminal(found)?;
        let found = own_terminal.as_ref().unwrap_or(found);
        // Only an open by name keeps `O_NOFOLLOW` among the descriptor's flags.
        let by_name = found.entry.as_ref().filter(|_| {
            flags.contains(OFlags::NOFOLLOW)
                && !file.facts.kind.is_dir()
                && !files.is_mount_point(&found.path)
        });
        let open = || match by_name {
            Some(entry) => openat(&entry.directory, &entry.name, flags, Mode::empty()),
            None => files.reopen(found.existing_file()?, flags),
        };
        let worker = self.worker;
        let opened = decider.run_as_caller(&found.path, || worker.interruptibly(open))?;
        if by_name.is_some() && facts(&opened, "")?.id != found.existing_file()?.facts.id {
            return Err(EarlyExit::Retry);
        }
        if opening.writes() {
            decider.note_writer(&found.path, &opened)?;
        }
        if opening.writes() && file.facts.kind.is_file() {
            decider.log_update(found);
        }
        if !truncates_last {
            return match files.landlock_only {
                Some(_) if found.path.starts_with("/proc") || found.path.starts_with("/dev/pts") => {
                    self.give_sandbox_view(opened, &found.path, opening.flags)
                }
                _ => self.give(opened, opening),
            };
        }
        let fd = self.caller.give(&opened, None, opening.flags.contains(OFlags::CLOEXEC))?;
        decider.run_as_caller(&found.path, || fs::ftruncate(&opened, 0))?;
        drop(names);
        Ok(Some(Answer::Return(fd.into())))
    }

    /// Returns what `/dev/tty` is for the caller, if that is another terminal than it is for the broker.
    fn own_terminal(&self, found: &ResolvedPath) -> Result<Option<ResolvedPath>, Errno> {
        if found.path != Path::new("/dev/tty") || terminal_of(self.caller.call.thread) == terminal_of("self")
        {
            return Ok(None);
        }
        self.files().find_plain(&self.caller.controlling_terminal().ok_or(Errno::NXIO)?).map(Some)
    }

    /// Opens what a rule's `instead` puts in the file's place. Git gets no stand-in, since it would commit
    /// that.
    fn stand_in(
        &self,
        found: &ResolvedPath,
        denials: &[Denial<'_>],
    ) -> Result<Option<(OwnedFd, Denied)>, EarlyExit> {
        let files = self.files();
        let decider = self.decider;
        let is_control = denials.iter().any(|denial| denial.rule.author == Author::Controls);
        let Some(Denial { rule, name, .. }) =
            denials.iter().find(|denial| denial.rule.text.instead.is_some())
        else {
            return Ok(None);
        };
        if !found.is(FileType::RegularFile) || decider.is_git() {
            return Ok(None);
        }
        let mut opened = None;
        let other = rule
            .stand_in
            .as_ref()
            .filter(|_| !is_control)
            .and_then(|path| files.find(self.caller, AT_FDCWD, path, LastComponent::Follow).ok());
        if let Some(other) = other
            .filter(|other| other.is(FileType::RegularFile) && decider.is_granted(&other.path, Access::READ))
        {
            let file = other.existing_file()?;
            let is_as_named = Some(&other.path) == rule.stand_in.as_ref();
            // The rule may cover its own stand-in, but must not show another denied file through a link
            // there.
            let is_own = |denial: &Denial<'_>| {
                is_as_named && denial.rule.id == rule.id && denial.name == other.path && file.facts.names == 1
            };
            let is_readable = match decider.denials(&other, Access::READ) {
                Err(EarlyExit::Denied(..)) => false,
                denials => denials?.iter().all(is_own),
            };
            if is_readable {
                decider.heed_marks(&other.path, file, Access::READ)?;
            }
            opened = is_readable.then(|| files.reopen(file, OFlags::RDONLY).ok()).flatten();
        }
        let shown =
            rule.stand_in.as_ref().filter(|_| opened.is_some()).map(|path| files.setup.places.spell(path));
        let why = Some(format!("it reads {} instead", shown.as_deref().unwrap_or("an empty file")));
        let empty = || {
            files.reopen(&FileHandle::new(fs::memfd_create("empty", MemfdFlags::CLOEXEC)?)?, OFlags::RDONLY)
        };
        let denied = Denied {
            path: found.path.clone().into(),
            access: Access::READ,
            rule: Some((rule.id, name.into())),
            generation: decider.rules.generation,
            why,
        };
        Ok(Some((opened.map_or_else(empty, Ok)?, denied)))
    }

    fn create(&self, opening: &OpenArguments, found: &ResolvedPath) -> Outcome {
        let files = self.files();
        let decider = self.decider;
        let entry = found.directory_entry()?;
        let denials = decider.entry_denials(found)?;
        if !denials.is_empty() {
            return self.stage(opening, found, &denials);
        }
        decider.record_ref_write(&found.path)?;
        let create =
            || openat(&entry.directory, &entry.name, opening.broker_flags() | OFlags::EXCL, opening.mode);
        let file = match files.umasks.apply(decider.thread, || decider.run_as_caller(&found.path, create))? {
            Err(EarlyExit::Fail(Errno::EXIST)) if !opening.flags.contains(OFlags::EXCL) => {
                return Err(EarlyExit::Retry);
            }
            created => created?,
        };
        if decider.locked_denial(&found.path).is_some() {
            lock(&files.creations).files.insert(facts(&file, "")?.id);
        }
        decider.note_made(found, false);
        decider.log_creation(&found.path, FileType::RegularFile);
        decider.note_writer(&found.path, &file).and_then(|()| self.give(file, opening)).inspect_err(|_| {
            if fs::unlinkat(&entry.directory, &entry.name, fs::AtFlags::empty()).is_ok() {
                decider.log_deletion(&found.path, FileType::RegularFile);
            }
        })
    }

    /// Serves `O_TMPFILE`. The file can get a name only by a `linkat`, which is judged in its turn.
    fn create_unnamed(&self, opening: &OpenArguments, found: &ResolvedPath) -> Outcome {
        let decider = self.decider;
        let directory = found.existing_file()?;
        decider.refuse_if_denied(
            found,
            Access::WRITE,
            &decider.name_denials(&found.path.join(ANY_ENTRY), Access::WRITE)?,
        )?;
        let create = || openat(&directory.fd, ".", opening.broker_flags(), opening.mode);
        let file =
            self.files().umasks.apply(decider.thread, || decider.run_as_caller(&found.path, create))??;
        decider.note_writer(&found.path, &file)?;
        self.give(file, opening)
    }

    /// Gives the caller the file. The kernel refuses to run a file that anyone has open for writing, so the
    /// broker's copy must be closed before the caller can try.
    fn give(&self, file: OwnedFd, opening: &OpenArguments) -> Outcome {
        let closes_on_exec = opening.flags.contains(OFlags::CLOEXEC);
        let _copy = opening.writes().then(|| self.files().writable_copies.read());
        let any_execute_bit = (Mode::XUSR | Mode::XGRP | Mode::XOTH).bits();
        if opening.writes() && fs::fstat(&file)?.st_mode & any_execute_bit != 0 {
            return Ok(Some(Answer::Return(self.caller.give(file, None, closes_on_exec)?.into())));
        }
        // This closes our copy before the lock is released.
        Ok(self.caller.answer_with_file(file, closes_on_exec)?)
    }
}

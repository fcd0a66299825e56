//! Serves the calls that make, remove and rename names.
//!
//! Each handler holds `names_lock` from the lookup to the call. It makes the kernel's own checks in the
//! kernel's order, so that a program which breaks no rule gets the same errors.

use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering;

use aee_files::facts;
use aee_history::EntryKind;
use aee_plan::Access;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use super::decide::EarlyExit;
use super::excuses::FileChange;
use super::overlay::move_by_parts;
use super::paths::{FileHandle, LastComponent, ResolvedPath};
use super::resolve::list;
use super::{ALLPERMS, FileBroker, Outcome, Request, SUCCESS};
use crate::lock;
use crate::questions::Forwarded;

/// An unlinked file that is smaller, such as a semaphore, is not worth a descriptor to keep counting it.
const LEAST_COUNTED_BYTES: i64 = 64 << 10;

impl Request<'_> {
    /// Finds the name that a call would make. Also returns the position of the argument after it.
    fn find_new(&self, position: usize, is_directory: bool) -> Result<(ResolvedPath, usize), EarlyExit> {
        let (directory, text, next) = self.path_at(position)?;
        let found =
            self.files().find(self.caller, directory, &text, LastComponent::Entry([Errno::EXIST; 3]))?;
        match found.file {
            Some(_) => Err(Errno::EXIST.into()),
            None if found.wants_directory && !is_directory => Err(Errno::NOENT.into()),
            None => Ok((found, next)),
        }
    }

    /// Fails with `EBUSY` at a mount point of the `MountTable`, as the kernel does at one of its own.
    fn demand_movable(&self, found: &ResolvedPath) -> Result<(), Errno> {
        if self.files().is_mount_point(&found.path) { Err(Errno::BUSY) } else { Ok(()) }
    }

    /// Hands an unlinked tmpfs file to the supervisor, since it counts toward `limit memory` for as long as
    /// it is mapped.
    fn keep_counting(&self, found: &ResolvedPath, file: &FileHandle) {
        let is_large = || fs::fstat(&file.fd).is_ok_and(|found| found.st_size >= LEAST_COUNTED_BYTES);
        if let Some(host) = &self.files().host
            && !self.decider.is_host_path(&found.path)
            && is_large()
            && fs::fstatfs(&file.fd).is_ok_and(|found| found.f_type as u64 == aee_quota::TMPFS_MAGIC)
        {
            let _ = host.send(&Forwarded::Unlinked, &[file.fd.as_fd()]);
        }
    }
}

pub fn make_directory(request: &Request<'_>) -> Outcome {
    let files = request.files();
    let decider = request.decider;
    let _names = files.lock_names_shared();
    let (found, next) = request.find_new(0, true)?;
    let entry = found.directory_entry()?;
    let denials = decider.entry_denials(&found)?;
    decider.permit_change(&found, &denials, FileChange::NewDirectory)?;
    let mode = Mode::from_raw_mode(request.caller.arg(next) as u32 & ALLPERMS);
    files.umasks.apply(decider.thread, || {
        decider.run_as_caller(&found.path, || fs::mkdirat(&entry.directory, &entry.name, mode))
    })??;
    decider.log_creation(&found.path, FileType::Directory);
    if decider.is_host_path(&found.path) {
        lock(&files.creations).files.extend(facts(&entry.directory, &entry.name).map(|made| made.id));
    }
    decider.note_made(&found, !denials.is_empty());
    SUCCESS
}

pub fn make_node(request: &Request<'_>) -> Outcome {
    const S_IFMT: u32 = 0o170_000;
    let files = request.files();
    let decider = request.decider;
    let caller = request.caller;
    let next = if request.name == "mknodat" { 2 } else { 1 };
    let mode = caller.arg(next) as u32 & (S_IFMT | ALLPERMS);
    let device = u64::from(caller.arg(next + 1) as u32);
    let kind = match FileType::from_raw_mode(mode) {
        _ if mode & S_IFMT == 0 => FileType::RegularFile,
        FileType::Directory => return Err(Errno::PERM.into()),
        FileType::Symlink | FileType::Unknown => return Err(Errno::INVAL.into()),
        kind => kind,
    };
    let _names = files.lock_names_shared();
    let (found, _) = request.find_new(0, false)?;
    decider.refuse_if_denied(&found, Access::WRITE, &decider.entry_denials(&found)?)?;
    decider.record_ref_write(&found.path)?;
    let entry = found.directory_entry()?;
    let make =
        || fs::mknodat(&entry.directory, &entry.name, kind, Mode::from_raw_mode(mode & !S_IFMT), device);
    files.umasks.apply(decider.thread, || decider.run_as_caller(&found.path, make))??;
    decider.log_creation(&found.path, kind);
    SUCCESS
}

pub fn make_symlink(request: &Request<'_>) -> Outcome {
    let decider = request.decider;
    let target = request.caller.read_path(request.caller.arg(0))?;
    if target.as_os_str().is_empty() {
        return Err(Errno::NOENT.into());
    }
    let _names = request.files().lock_names_exclusive();
    let (found, _) = request.find_new(1, false)?;
    let entry = found.directory_entry()?;
    let denials = decider.entry_denials(&found)?;
    decider.permit_change(
        &found,
        &denials,
        FileChange::Content(EntryKind::Link, target.as_os_str().as_bytes()),
    )?;
    let alias = decider.permit_link(&found.path, &target, denials.first())?;
    decider.record_ref_write(&found.path)?;
    decider.run_as_caller(&found.path, || fs::symlinkat(&target, &entry.directory, &entry.name))?;
    decider.log_creation(&found.path, FileType::Symlink);
    if let Some(alias) = alias {
        request.files().other_names.add_alias(alias);
    }
    decider.note_made(&found, !denials.is_empty());
    SUCCESS
}

pub fn link(request: &Request<'_>) -> Outcome {
    let files = request.files();
    let decider = request.decider;
    let caller = request.caller;
    let flags = AtFlags::from_bits_retain(if request.name == "linkat" { caller.arg(4) as u32 } else { 0 });
    if !(AtFlags::SYMLINK_FOLLOW | AtFlags::EMPTY_PATH).contains(flags) {
        return Err(Errno::INVAL.into());
    }
    let (directory, text, next) = request.path_at(0)?;
    let _names = files.lock_names_exclusive();
    let old = match text.as_os_str().is_empty() && flags.contains(AtFlags::EMPTY_PATH) {
        true => files.find_descriptor(caller, directory)?,
        false => files.find(
            caller,
            directory,
            &text,
            LastComponent::following(flags.contains(AtFlags::SYMLINK_FOLLOW)),
        )?,
    };
    let file = old.existing_file()?;
    let (new, _) = request.find_new(next, false)?;
    let entry = new.directory_entry()?;
    let denials = decider.entry_denials(&new)?;
    let is_elsewhere = old.is_out_of_view || files.crosses_mounts(&old.path, &new.path);
    if old.path.is_relative() || is_elsewhere || !decider.is_granted(&old.path, Access::WRITE) {
        // Programs take this to mean that they should copy the file.
        return Err(Errno::XDEV.into());
    }
    let make_link = |file: &FileHandle| {
        let make = || {
            fs::linkat(
                &files.descriptors,
                file.fd_name(),
                &entry.directory,
                &entry.name,
                AtFlags::SYMLINK_FOLLOW,
            )
        };
        decider.run_as_caller(&new.path, make)
    };
    if file.facts.kind.is_dir() {
        // The kernel refuses it, and knows which error comes first.
        return make_link(file).and(SUCCESS);
    }
    let old = ResolvedPath { is_by_descriptor: false, ..old };
    let file = old.existing_file()?;
    if !old.is_deleted || file.facts.names > 0 {
        decider.refuse_if_denied(&old, Access::WRITE, &decider.denials(&old, Access::WRITE)?)?;
    }
    decider.demand_own_lock(&old)?;
    decider.keep_labels_of(&old)?;
    if !denials.is_empty() {
        decider.refuse_if_denied(&old, Access::READ, &decider.denials(&old, Access::READ)?)?;
        return decider.publish(file, &new, &denials, RenameFlags::NOREPLACE).and(SUCCESS);
    }
    let alias = decider.permit_arrival_of_link(file, &new.path)?;
    decider.record_ref_write(&old.path)?;
    decider.record_ref_write(&new.path)?;
    make_link(file)?;
    decider.log_creation(&new.path, file.facts.kind);
    files.other_names.note_link(file);
    if let Some(alias) = alias {
        files.other_names.add_alias(alias);
    }
    SUCCESS
}

pub fn remove(request: &Request<'_>) -> Outcome {
    let files = request.files();
    let decider = request.decider;
    let flags = match request.name {
        "rmdir" => AtFlags::REMOVEDIR,
        "unlinkat" => AtFlags::from_bits_retain(request.caller.arg(2) as u32),
        _ => AtFlags::empty(),
    };
    if !AtFlags::REMOVEDIR.contains(flags) {
        return Err(Errno::INVAL.into());
    }
    let (directory, text, _) = request.path_at(0)?;
    let may_end_a_checkout = text.ends_with("index.lock");
    let _names = (
        may_end_a_checkout.then(|| files.lock_names_exclusive()),
        (!may_end_a_checkout).then(|| files.lock_names_shared()),
    );
    let on_dots =
        if flags.is_empty() { [Errno::ISDIR; 3] } else { [Errno::INVAL, Errno::NOTEMPTY, Errno::BUSY] };
    let found = files.find(request.caller, directory, &text, LastComponent::Entry(on_dots))?;
    let entry = found.directory_entry()?;
    let file = found.existing_file()?;
    let denials = decider.entry_denials(&found)?;
    if file.facts.kind.is_dir() != flags.is_empty() {
        request.demand_movable(&found)?;
    }
    // What would fail anyway is no denial. Git tries to remove each directory above a file that it has
    // removed.
    let has_entries =
        || files.reopen(file, OFlags::DIRECTORY).and_then(list).is_ok_and(|names| !names.is_empty());
    match (file.facts.kind.is_dir(), flags.is_empty()) {
        _ if denials.is_empty() => {}
        (true, true) => return Err(Errno::ISDIR.into()),
        (false, false) => return Err(Errno::NOTDIR.into()),
        (true, false) if has_entries() => return Err(Errno::NOTEMPTY.into()),
        _ => {}
    }
    if !denials.is_empty()
        && !file.facts.kind.is_dir()
        && denials.iter().all(|denial| decider.is_rewritten_by_husky(denial))
    {
        // Husky's next step is to write the same file again, so the file stays.
        return SUCCESS;
    }
    decider.permit_change(&found, &denials, FileChange::Removal)?;
    decider.demand_own_lock(&found)?;
    if denials.is_empty() {
        decider.permit_departure_of_link(file, &found.path)?;
    }
    if file.facts.names > 1 || !file.facts.kind.is_file() {
        decider.keep_labels_of(&found)?;
    }
    if !file.facts.kind.is_dir() {
        decider.record_ref_removal(&found.path)?;
    }
    // This comes first, while a protected file cannot be changed. If the call fails, the name is still taken,
    // so nothing is put back.
    decider.note_removed(&found, !denials.is_empty());
    decider.run_as_caller(&found.path, || fs::unlinkat(&entry.directory, &entry.name, flags))?;
    decider.log_deletion(&found.path, file.facts.kind);
    request.keep_counting(&found, file);
    decider.note_gone(&found, false);
    files.other_names.note_change(file);
    decider.end_checkout(&found.path);
    SUCCESS
}

/// Makes the checks of a rename that the kernel makes before it looks at any permission.
fn check_rename(
    files: &FileBroker,
    old: &ResolvedPath,
    new: &ResolvedPath,
    flags: RenameFlags,
) -> Result<(), Errno> {
    let from = old.directory_entry()?;
    let to = new.directory_entry()?;
    let [old_parent, new_parent] = [old, new].map(|found| match found.error {
        Some(errno) if errno != Errno::NAMETOOLONG => &found.path,
        _ => found.path.parent().unwrap_or(&found.path),
    });
    if files.crosses_mounts(old_parent, new_parent)
        || facts(&from.directory, "")?.mount != facts(&to.directory, "")?.mount
    {
        return Err(Errno::XDEV);
    }
    let of_dots = [old.error, new.error].into_iter().flatten().find(|errno| *errno != Errno::NAMETOOLONG);
    if let Some(errno) = of_dots.or(old.error).or(old.existing_file().err()).or(new.error) {
        return Err(errno);
    }
    match &new.file {
        Some(_) if flags.contains(RenameFlags::NOREPLACE) => Err(Errno::EXIST),
        None if flags.contains(RenameFlags::EXCHANGE) => Err(Errno::NOENT),
        _ => Ok(()),
    }
}

pub fn rename(request: &Request<'_>) -> Outcome {
    let files = request.files();
    let caller = request.caller;
    let flags =
        RenameFlags::from_bits_retain(if request.name == "renameat2" { caller.arg(4) as u32 } else { 0 });
    if !(RenameFlags::NOREPLACE | RenameFlags::WHITEOUT).contains(flags) && flags != RenameFlags::EXCHANGE {
        return Err(Errno::INVAL.into());
    }
    let (old_directory, old_text, next) = request.path_at(0)?;
    let _names = files.lock_names_exclusive();
    let (new_directory, new_text, _) = request.path_at(next)?;
    let on_dots = if flags.contains(RenameFlags::NOREPLACE) { Errno::EXIST } else { Errno::BUSY };
    let old = files.find_for_renaming(caller, (old_directory, &old_text), Errno::BUSY)?;
    let new = files.find_for_renaming(caller, (new_directory, &new_text), on_dots)?;
    check_rename(files, &old, &new, flags)?;
    judge_and_rename(request, &old, &new, flags)
}

/// Judges both names and makes the rename. Hold `lock_names_exclusive` around it.
fn judge_and_rename(
    request: &Request<'_>,
    old: &ResolvedPath,
    new: &ResolvedPath,
    flags: RenameFlags,
) -> Outcome {
    let files = request.files();
    let decider = request.decider;
    let exchanges = flags.contains(RenameFlags::EXCHANGE);
    let from = old.directory_entry()?;
    let to = new.directory_entry()?;
    let file = old.existing_file()?;
    let leaving = decider.entry_denials(old)?;
    let arriving = decider.entry_denials(new)?;
    request.demand_movable(old)?;
    request.demand_movable(new)?;
    if exchanges || flags.contains(RenameFlags::WHITEOUT) {
        decider.refuse_if_denied(old, Access::WRITE, &leaving)?;
        decider.refuse_if_denied(new, Access::WRITE, &arriving)?;
    }
    decider.permit_change(old, &leaving, FileChange::Departure)?;
    decider.demand_own_lock(old)?;
    decider.demand_own_lock(new)?;
    if files.checkouts.has_failed(decider.thread, &old.path) {
        decider.end_checkout(&old.path);
        return Err(Errno::ACCESS.into());
    }
    decider.keep_labels_of(old)?;
    decider.keep_labels_of(new)?;
    if !arriving.is_empty() && !file.facts.kind.is_dir() {
        decider.publish(file, new, &arriving, flags)?;
        decider.end_checkout(&old.path);
        if old.path != new.path {
            decider
                .run_as_caller(&old.path, || fs::unlinkat(&from.directory, &from.name, AtFlags::empty()))?;
            decider.log_deletion(&old.path, file.facts.kind);
        }
        return SUCCESS;
    }

    // This comes first, so that a directory that takes the place of one of the user's is not judged as new.
    decider.note_gone(new, exchanges);
    if exchanges {
        decider.note_gone(old, true);
    }
    decider.record_ref_removal(&old.path)?;
    let mut aliases = decider.permit_move(old, new, &arriving)?;
    match &new.file {
        Some(_) if exchanges => aliases.extend(decider.permit_move(new, old, &leaving)?),
        Some(replaced) => decider.permit_departure_of_link(replaced, &new.path)?,
        None => {}
    }
    let moves_directory = u64::from(old.is(FileType::Directory) || new.is(FileType::Directory));
    files.directory_moves.fetch_add(moves_directory, Ordering::SeqCst);
    let renamed = decider.run_as_caller(&new.path, || {
        match fs::renameat_with(&from.directory, &from.name, &to.directory, &to.name, flags) {
            Err(Errno::XDEV) if files.setup.is_layered && file.facts.kind.is_dir() && !exchanges => {
                move_by_parts(from, to)
            }
            renamed => renamed,
        }
    });
    files.directory_moves.fetch_add(moves_directory, Ordering::SeqCst);
    renamed?;
    decider.log_rename(old, new);
    if exchanges {
        decider.log_rename(new, old);
    }
    files.other_names.note_change(file);
    for alias in aliases {
        files.other_names.add_alias(alias);
    }
    decider.note_gone(old, true);
    decider.end_checkout(&old.path);
    SUCCESS
}

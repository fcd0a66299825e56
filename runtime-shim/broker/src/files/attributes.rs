//! Changes a file's mode, owner, times, length and extended attributes for the caller.
//!
//! Landlock leaves nearly all of these open everywhere, so the broker judges each as a write.

use std::path::PathBuf;
use std::sync::PoisonError;

use aee_files::{facts, marks};
use aee_plan::Access;
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

use super::decide::EarlyExit;
use super::excuses::FileChange;
use super::moves::IfUnlistable;
use super::paths::{FileHandle, LastComponent, ResolvedPath};
use super::root::Terminals;
use super::{ALLPERMS, FileBroker, Outcome, Request, SUCCESS};
use crate::caller::{AT_FDCWD, Caller, descriptor_entry};
use crate::procfs::procfs_root;

const XATTR_SIZE_MAX: u64 = 64 << 10;
/// The units of a time's second field, in nanoseconds. The times of `utime` have no such field.
const WHOLE_SECONDS: i64 = 0;
const MICROSECONDS: i64 = 1000;
const NANOSECONDS: i64 = 1;
/// Setting this extended attribute sets the file's mode too.
const ACCESS_ACL: &str = "system.posix_acl_access";

/// How a call's first arguments name its file.
#[derive(Clone, Copy)]
enum FileArgument {
    Path(LastComponent),
    Descriptor,
    /// A directory and a path, with `AT_*` flags at this position if the call has any.
    At(Option<usize>),
}

enum Attribute {
    Mode(Mode),
    Owner(Option<Uid>, Option<Gid>),
    Times(Timestamps),
    Length(u64),
    Extended(PathBuf, Option<(Vec<u8>, XattrFlags)>),
}

/// Reads the new attribute from a call, given the position of the first argument after those that name the
/// file.
type AttributeReader = fn(&Caller<'_>, usize) -> Result<Attribute, Errno>;

fn signature_of(name: &str) -> Option<(FileArgument, AttributeReader)> {
    use FileArgument::{At, Descriptor};
    let path = FileArgument::Path(LastComponent::Follow);
    let name_itself = FileArgument::Path(LastComponent::NoFollow);
    Some(match name {
        "chmod" => (path, mode),
        "fchmod" => (Descriptor, mode),
        "fchmodat" => (At(None), mode),
        "fchmodat2" => (At(Some(3)), mode),
        "chown" => (path, owner),
        "lchown" => (name_itself, owner),
        "fchown" => (Descriptor, owner),
        "fchownat" => (At(Some(4)), owner),
        "utime" => (path, times::<WHOLE_SECONDS>),
        "utimes" => (path, times::<MICROSECONDS>),
        "futimesat" => (At(None), times::<MICROSECONDS>),
        "utimensat" => (At(Some(3)), times::<NANOSECONDS>),
        "setxattr" => (path, set_extended),
        "lsetxattr" => (name_itself, set_extended),
        "fsetxattr" => (Descriptor, set_extended),
        "removexattr" => (path, remove_extended),
        "lremovexattr" => (name_itself, remove_extended),
        "fremovexattr" => (Descriptor, remove_extended),
        "truncate" => (path, length),
        _ => return None,
    })
}

pub fn is_attribute_call(name: &str) -> bool {
    signature_of(name).is_some()
}

/// Serves any call that `is_attribute_call` accepts.
pub fn change(request: &Request<'_>) -> Outcome {
    let (subject, read) = signature_of(request.name).ok_or(Errno::NOSYS)?;
    let attribute = read(request.caller, if matches!(subject, FileArgument::At(_)) { 2 } else { 1 })?;
    if let Attribute::Times(times) = &attribute
        && times.last_access.tv_nsec == fs::UTIME_OMIT
        && times.last_modification.tv_nsec == fs::UTIME_OMIT
    {
        return SUCCESS;
    }
    if matches!(attribute, Attribute::Mode(mode) if mode.intersects(Mode::XUSR | Mode::XGRP | Mode::XOTH)) {
        // The file may be run next, which fails while the broker has it open for writing.
        drop(request.files().writable_copies.write());
    }
    let _names = request.files().lock_names_shared();
    // A standard stream may be opened again, but its file is not thereby the sandbox's to change.
    let found = ResolvedPath { is_by_descriptor: false, ..find(request, subject)? };
    let file = found.existing_file()?;
    let keeps_mode = matches!(attribute, Attribute::Mode(mode) if mode.bits() == file.facts.mode);
    match permit(request, &found, &attribute) {
        // A `chmod` that changes nothing succeeds, so that `chmod -R` passes over what is right already.
        Err(EarlyExit::Denied(..)) if keeps_mode => SUCCESS,
        permitted => {
            permitted?;
            request.decider.run_as_caller(&found.path, || attribute.set(request.decider.files, file))?;
            request.files().other_names.note_change(file);
            if !keeps_mode {
                request.decider.log_update(&found);
            }
            SUCCESS
        }
    }
}

fn find(
    Request { caller, decider, name, .. }: &Request<'_>,
    subject: FileArgument,
) -> Result<ResolvedPath, Errno> {
    let files = decider.files;
    let fd = caller.int_arg(0);
    let open_file = || {
        // The mode of the link in procfs shows the descriptor's access, and an `O_PATH` descriptor has none.
        let link = facts(procfs_root()?, format!("{}/{}", caller.call.thread, descriptor_entry(fd)));
        if fd >= 0 && link.is_ok_and(|link| link.mode != 0) {
            files.find_descriptor(caller, fd)
        } else {
            Err(Errno::BADF)
        }
    };
    let flags = match subject {
        FileArgument::Path(last) => {
            return files.find(caller, AT_FDCWD, &caller.read_path(caller.arg(0))?, last);
        }
        FileArgument::Descriptor => return open_file(),
        FileArgument::At(flags) => {
            AtFlags::from_bits_retain(flags.map_or(0, |position| caller.arg(position) as u32))
        }
    };
    if !(AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH).contains(flags) {
        return Err(Errno::INVAL);
    }
    if caller.arg(1) == 0 && name.contains("utime") && fd != AT_FDCWD {
        return if flags.is_empty() { open_file() } else { Err(Errno::INVAL) };
    }
    match caller.read_path(caller.arg(1))? {
        text if text.as_os_str().is_empty() && flags.contains(AtFlags::EMPTY_PATH) => {
            files.find_descriptor(caller, fd)
        }
        text => files.find(
            caller,
            fd,
            &text,
            LastComponent::following(!flags.contains(AtFlags::SYMLINK_NOFOLLOW)),
        ),
    }
}

fn permit(
    Request { decider, .. }: &Request<'_>,
    found: &ResolvedPath,
    attribute: &Attribute,
) -> Result<(), EarlyExit> {
    let file = found.existing_file()?;
    match (file.facts.kind, attribute) {
        (_, Attribute::Extended(name, None)) if marks::is_mark(name.as_os_str()) => {
            return Err(Errno::PERM.into());
        }
        (FileType::Directory, Attribute::Length(_)) => return Err(Errno::ISDIR.into()),
        (kind, Attribute::Length(_)) if !kind.is_file() => return Err(Errno::INVAL.into()),
        (_, Attribute::Length(_)) => {
            decider.refuse_if_denied(found, Access::WRITE, &decider.denials(found, Access::WRITE)?)?;
            decider.record_ref_write(&found.path)?;
        }
        // A grant to write to a device does not cover the attributes of its node.
        (FileType::CharacterDevice | FileType::BlockDevice, _)
            if decider.files.landlock_only.is_some() && !Terminals::is_pseudoterminal(&found.path) =>
        {
            return Err(Errno::ROFS.into());
        }
        (FileType::RegularFile, _) if file.facts.names == 0 => {}
        // A standard stream's file has a path of the host's, which in the sandbox leads to something else.
        (FileType::RegularFile, _)
            if !decider.is_host_path(&found.path)
                && decider.files.streams.iter().any(|(id, _)| *id == file.facts.id) =>
        {
            return Err(Errno::PERM.into());
        }
        _ => decider.permit_change(found, &decider.denials(found, Access::WRITE)?, FileChange::Attributes)?,
    }
    let may_hide = match attribute {
        Attribute::Mode(mode) => !mode.contains(Mode::RUSR | Mode::XUSR),
        Attribute::Extended(name, _) => name.as_os_str() == ACCESS_ACL,
        _ => false,
    };
    if may_hide && file.facts.kind.is_dir() && decider.files.coverage.scope.writes {
        // A walk that cannot enter it would miss the other names of what is denied there.
        decider.refuse_if_denied_beneath(
            &file.fd,
            &found.path,
            "a directory above it would be closed",
            IfUnlistable::Skip,
        )?;
    }
    if matches!(attribute, Attribute::Mode(_) | Attribute::Extended(..)) {
        // A ref that could not be read was not seen, so making it readable counts as writing it.
        decider.record_ref_write(&found.path)?;
    }
    decider.demand_own_lock(found)
}

impl Attribute {
    fn set(&self, files: &FileBroker, file: &FileHandle) -> Result<(), Errno> {
        let own = &files.descriptors;
        let number = file.fd_name();
        let follow = AtFlags::empty();
        match self {
            Self::Mode(_) if file.facts.kind == FileType::Symlink => Err(Errno::OPNOTSUPP),
            Self::Mode(mode) => fs::chmodat(own, number, *mode, follow),
            Self::Owner(user, group) => fs::chownat(own, number, *user, *group, follow),
            Self::Times(times) => fs::utimensat(own, number, times, follow),
            Self::Length(length) => fs::ftruncate(files.reopen(file, OFlags::WRONLY)?, *length),
            Self::Extended(name, value) => {
                let _directory = files.current_directory.read().unwrap_or_else(PoisonError::into_inner);
                match value {
                    Some((value, flags)) => fs::setxattr(number, name, value, *flags),
                    None => fs::removexattr(number, name),
                }
            }
        }
    }
}

fn mode(caller: &Caller<'_>, at: usize) -> Result<Attribute, Errno> {
    Ok(Attribute::Mode(Mode::from_raw_mode(caller.arg(at) as u32 & ALLPERMS)))
}

fn owner(caller: &Caller<'_>, at: usize) -> Result<Attribute, Errno> {
    let id = |position| Some(caller.arg(position) as u32).filter(|id| *id != u32::MAX);
    Ok(Attribute::Owner(id(at).map(Uid::from_raw), id(at + 1).map(Gid::from_raw)))
}

/// Reads the two times. `UNIT` is the nanoseconds in one unit of a time's second field, or 0 if it has none.
fn times<const UNIT: i64>(caller: &Caller<'_>, at: usize) -> Result<Attribute, Errno> {
    let time = |seconds: u64, part: u64| Timespec {
        tv_sec: seconds.cast_signed(),
        tv_nsec: part.cast_signed().saturating_mul(UNIT),
    };
    let [last_access, last_modification] = match caller.arg(at) {
        0 => [Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW }; 2],
        address if UNIT == WHOLE_SECONDS => caller.read_words(address)?.map(|seconds| time(seconds, 0)),
        address => caller.read_words(address).map(|[a, b, c, d]| [time(a, b), time(c, d)])?,
    };
    Ok(Attribute::Times(Timestamps { last_access, last_modification }))
}

fn set_extended(caller: &Caller<'_>, at: usize) -> Result<Attribute, Errno> {
    let size = Some(caller.arg(at + 2)).filter(|size| *size <= XATTR_SIZE_MAX).ok_or(Errno::TOOBIG)?;
    let value = (
        caller.read(caller.arg(at + 1), size as usize)?,
        XattrFlags::from_bits_retain(caller.arg(at + 3) as u32),
    );
    Ok(Attribute::Extended(caller.read_path(caller.arg(at))?, Some(value)))
}

fn remove_extended(caller: &Caller<'_>, at: usize) -> Result<Attribute, Errno> {
    Ok(Attribute::Extended(caller.read_path(caller.arg(at))?, None))
}

fn length(caller: &Caller<'_>, at: usize) -> Result<Attribute, Errno> {
    if caller.arg(at).cast_signed() < 0 { Err(Errno::INVAL) } else { Ok(Attribute::Length(caller.arg(at))) }
}

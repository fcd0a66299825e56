//! A file's mode, owner, times and extended attributes, which Landlock leaves open everywhere.

use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

use crate::caller::{CURRENT_DIRECTORY, Caller, place, through};
use crate::{DONE, Reply};

const MAX_VALUE_BYTES: u64 = 64 << 10;

/// How a call's first arguments name its file.
#[derive(Clone, Copy)]
enum Subject {
    Path,
    /// A link is not followed.
    Name,
    Descriptor,
    /// A directory and a path, with flags at this position.
    At(Option<usize>),
}

/// Is given the file's path, and the position of the first argument after those that name it.
type Change = fn(&Caller<'_>, &str, usize) -> Result<(), Errno>;

pub fn reply(name: &str, caller: &Caller<'_>, writable: &dyn Fn(&Path) -> bool) -> Option<Reply> {
    use Subject::{At, Descriptor, Name, Path};
    let (subject, change): (_, Change) = match name {
        "chmod" => (Path, mode),
        "fchmod" => (Descriptor, mode),
        "fchmodat" => (At(None), mode),
        "fchmodat2" => (At(Some(3)), mode),
        "chown" => (Path, owner),
        "lchown" => (Name, owner),
        "fchown" => (Descriptor, owner),
        "fchownat" => (At(Some(4)), owner),
        "utime" => (Path, times::<0>),
        "utimes" => (Path, times::<1000>),
        "futimesat" => (At(None), times::<1000>),
        "utimensat" => (At(Some(3)), times::<1>),
        "setxattr" => (Path, set_attribute),
        "lsetxattr" => (Name, set_attribute),
        "fsetxattr" => (Descriptor, set_attribute),
        "removexattr" => (Path, remove_attribute),
        "lremovexattr" => (Name, remove_attribute),
        "fremovexattr" => (Descriptor, remove_attribute),
        "truncate" => (Path, length),
        _ => return None,
    };
    Some(find(caller, subject).and_then(|file| {
        may_change(&file, writable)?;
        change(caller, &through(&file), if matches!(subject, At(_)) { 2 } else { 1 }).and(DONE)
    }))
}

fn find(caller: &Caller<'_>, subject: Subject) -> Result<OwnedFd, Errno> {
    let flags = match subject {
        Subject::Descriptor => return caller.descriptor(caller.int(0)),
        Subject::At(flags) => {
            AtFlags::from_bits_retain(flags.map_or(0, |position| caller.word(position) as u32))
        }
        _ => {
            return caller.find(
                CURRENT_DIRECTORY,
                &caller.text(caller.word(0))?,
                matches!(subject, Subject::Path),
            );
        }
    };
    let path = (caller.word(1) != 0).then(|| caller.text(caller.word(1))).transpose()?;
    match path.filter(|path| !(path.as_os_str().is_empty() && flags.contains(AtFlags::EMPTY_PATH))) {
        Some(path) => caller.find(caller.int(0), &path, !flags.contains(AtFlags::SYMLINK_NOFOLLOW)),
        None => caller.descriptor(caller.int(0)),
    }
}

fn may_change(file: &OwnedFd, writable: &dyn Fn(&Path) -> bool) -> Result<(), Errno> {
    let (found, place) = (fs::fstat(file)?, place(file)?);
    let allowed = match FileType::from_raw_mode(found.st_mode) {
        // Writing to a device is granted without its node.
        FileType::CharacterDevice | FileType::BlockDevice => false,
        FileType::Fifo | FileType::Socket if place.is_relative() => true,
        FileType::RegularFile if found.st_nlink == 0 => true,
        _ => place.is_absolute() && writable(&place),
    };
    allowed.then_some(()).ok_or(Errno::PERM)
}

fn mode(caller: &Caller<'_>, file: &str, at: usize) -> Result<(), Errno> {
    fs::chmod(file, Mode::from_raw_mode(caller.word(at) as u32))
}

fn owner(caller: &Caller<'_>, file: &str, at: usize) -> Result<(), Errno> {
    let id = |position| Some(caller.word(position) as u32).filter(|id| *id != u32::MAX);
    fs::chown(file, id(at).map(Uid::from_raw), id(at + 1).map(Gid::from_raw))
}

/// `UNIT` is the nanoseconds in each time's second field, and 0 if it has none.
fn times<const UNIT: i64>(caller: &Caller<'_>, file: &str, at: usize) -> Result<(), Errno> {
    let time = |seconds: u64, part: u64| Timespec {
        tv_sec: seconds.cast_signed(),
        tv_nsec: part.cast_signed().saturating_mul(UNIT),
    };
    let [last_access, last_modification] = match caller.word(at) {
        0 => [Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW }; 2],
        address if UNIT == 0 => caller.words(address)?.map(|seconds| time(seconds, 0)),
        address => caller.words(address).map(|[a, b, c, d]| [time(a, b), time(c, d)])?,
    };
    fs::utimensat(CWD, file, &Timestamps { last_access, last_modification }, AtFlags::empty())
}

fn set_attribute(caller: &Caller<'_>, file: &str, at: usize) -> Result<(), Errno> {
    let size = Some(caller.word(at + 2)).filter(|size| *size <= MAX_VALUE_BYTES).ok_or(Errno::TOOBIG)?;
    let (name, value) = (caller.text(caller.word(at))?, caller.read(caller.word(at + 1), size as usize)?);
    fs::setxattr(file, name, &value, XattrFlags::from_bits_retain(caller.word(at + 3) as u32))
}

fn remove_attribute(caller: &Caller<'_>, file: &str, at: usize) -> Result<(), Errno> {
    fs::removexattr(file, caller.text(caller.word(at))?)
}

fn length(caller: &Caller<'_>, file: &str, at: usize) -> Result<(), Errno> {
    fs::ftruncate(
        fs::open(file, OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?,
        caller.word(at),
    )
}

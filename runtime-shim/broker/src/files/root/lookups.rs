//! Serves the calls that describe a file, in `landlock_only` mode.
//!
//! The broker makes each on the file that the sandbox has at the path, and writes the result into the
//! caller's memory.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::PoisonError;

use aee_files::facts;
use aee_sys::Answer;
use rustix::fs::{self, AtFlags, FileType, OFlags};
use rustix::io::Errno;

use crate::caller::{AT_FDCWD, O_PATH_FLAGS, read_link};
use crate::errno;
use crate::files::paths::LastComponent;
use crate::files::resolve::DELETED;
use crate::files::{CONTINUE_CALL, Outcome, Request, SUCCESS};

/// The kernel's limit for the value of an extended attribute, and for the list of their names.
const MAX_EXTENDED_BYTES: u64 = 64 << 10;

impl Request<'_> {
    /// Opens the file with `O_PATH` in one call, and returns it with its path. Returns `None` if there may be
    /// a link to follow on the way.
    fn look_up_quickly(
        &self,
        directory: i32,
        text: &Path,
        follows: bool,
    ) -> Result<Option<(OwnedFd, PathBuf)>, Errno> {
        let files = self.files();
        let bytes = text.as_os_str().as_bytes();
        let is_plain = !bytes.ends_with(b"/") && !bytes.ends_with(b"/.");
        let spelt = is_plain.then(|| files.lexical_path(self.caller, directory, text)).flatten();
        let Some(path) = spelt.filter(|path| !path.starts_with("/proc") && !path.starts_with("/dev")) else {
            return Ok(None);
        };
        match files.open_path(&path, if follows { O_PATH_FLAGS } else { O_PATH_FLAGS | OFlags::NOFOLLOW }) {
            Err(Errno::NOENT) => Err(Errno::NOENT),
            opened => Ok(opened.ok().map(|file| (file, path))),
        }
    }

    fn look_up(&self, directory: i32, text: &Path, follows: bool) -> Result<(OwnedFd, PathBuf), Errno> {
        if let Some(found) = self.look_up_quickly(directory, text, follows)? {
            return Ok(found);
        }
        let found = self.files().find(self.caller, directory, text, LastComponent::following(follows))?;
        Ok((found.file.ok_or(Errno::NOENT)?.fd, found.path))
    }

    fn answer_with(&self, address: u64, bytes: &[u8]) -> Outcome {
        self.caller.memory.write_from_init(address, bytes)?;
        Ok(Some(Answer::Return(bytes.len() as i64)))
    }
}

/// Serves `stat`, its variants and `statfs`.
pub fn status(request: &Request<'_>) -> Outcome {
    let caller = request.caller;
    let is_extended = request.name == "statx";
    let (directory, text, flags, buffer) = match request.name {
        "statx" => (caller.int_arg(0), caller.arg(1), caller.int_arg(2), caller.arg(4)),
        "newfstatat" | "fstatat" => (caller.int_arg(0), caller.arg(1), caller.int_arg(3), caller.arg(2)),
        "lstat" => (AT_FDCWD, caller.arg(0), AtFlags::SYMLINK_NOFOLLOW.bits() as i32, caller.arg(1)),
        _ => (AT_FDCWD, caller.arg(0), 0, caller.arg(1)),
    };
    let known = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::EMPTY_PATH;
    let asked = AtFlags::from_bits_retain(flags as u32);
    if !(known | AtFlags::STATX_FORCE_SYNC | AtFlags::STATX_DONT_SYNC).contains(asked) {
        return Err(Errno::INVAL.into());
    }
    let text = if text == 0 && asked.contains(AtFlags::EMPTY_PATH) {
        PathBuf::new()
    } else {
        caller.read_path(text)?
    };
    if text.as_os_str().is_empty() && asked.contains(AtFlags::EMPTY_PATH) {
        return crate::files::staging::use_descriptor(request);
    }
    let (file, _) = request.look_up(directory, &text, !asked.contains(AtFlags::SYMLINK_NOFOLLOW))?;
    let answered = match request.name {
        "statfs" => request.answer_with(buffer, &aee_sys::statfs_bytes(file.as_fd()).map_err(errno)?),
        _ if is_extended => {
            let described = aee_sys::statx_bytes(file.as_fd(), flags, caller.arg(3) as u32);
            request.answer_with(buffer, &described.map_err(errno)?)
        }
        _ => request.answer_with(buffer, &aee_sys::stat_bytes(file.as_fd()).map_err(errno)?),
    };
    answered.and(SUCCESS)
}

/// Serves `readlink` and `readlinkat`.
pub fn link_target(request: &Request<'_>) -> Outcome {
    let files = request.files();
    let caller = request.caller;
    let (directory, text, next) = request.path_at(0)?;
    let room = usize::try_from(caller.int_arg(next + 1)).ok().filter(|room| *room > 0).ok_or(Errno::INVAL)?;
    if text.as_os_str().is_empty() {
        return CONTINUE_CALL;
    }
    // `realpath` asks this of every name in a path, and nearly none is a link.
    if request.look_up_quickly(directory, &text, true)?.is_some() {
        return Err(Errno::INVAL.into());
    }
    let (link, path) = request.look_up(directory, &text, false)?;
    if facts(&link, "")?.kind != FileType::Symlink {
        return Err(Errno::INVAL.into());
    }
    let target = match caller.own_process_link(&path) {
        Some(own) => own?,
        None if path.starts_with("/proc") => files.shown(read_link(&link, "")?),
        None => read_link(&link, "")?,
    };
    let bytes = target.as_os_str().as_bytes();
    request.answer_with(caller.arg(next), bytes.get(..room).unwrap_or(bytes))
}

/// Serves `getxattr` and `listxattr`, and the forms of each that follow no link.
pub fn extended_attributes(request: &Request<'_>) -> Outcome {
    let files = request.files();
    let caller = request.caller;
    let follows = ["getxattr", "listxattr"].contains(&request.name);
    let lists = request.name.contains("list");
    let (file, _) = request.look_up(AT_FDCWD, &caller.read_path(caller.arg(0))?, follows)?;
    let position = if lists { 1 } else { 2 };
    let mut buffer = vec![0; caller.arg(position + 1).min(MAX_EXTENDED_BYTES) as usize];
    let number = std::os::fd::AsRawFd::as_raw_fd(&file).to_string();
    let _directory = files.current_directory.read().unwrap_or_else(PoisonError::into_inner);
    let length = match lists {
        true => fs::listxattr(number, buffer.as_mut_slice())?,
        false => fs::getxattr(number, caller.read_path(caller.arg(1))?, buffer.as_mut_slice())?,
    };
    // With no room at all, the caller only asks for the length.
    request.answer_with(caller.arg(position), buffer.get(..length).unwrap_or_default())?;
    Ok(Some(Answer::Return(length as i64)))
}

/// Serves `getcwd`, where the sandbox knows the directory by another path than the kernel does.
pub fn current_directory(request: &Request<'_>) -> Outcome {
    let table = &request.root()?.table;
    let caller = request.caller;
    let Some(path) = caller.read_proc_link("cwd").ok().and_then(|real| table.shown(&real)) else {
        return CONTINUE_CALL;
    };
    let bytes = [path.as_os_str().as_bytes(), &[0]].concat();
    if path.as_os_str().as_bytes().ends_with(DELETED) && facts(caller.descriptor(AT_FDCWD)?, "")?.names == 0 {
        return Err(Errno::NOENT.into());
    }
    if bytes.len() as u64 > caller.arg(1) {
        return Err(Errno::RANGE.into());
    }
    request.answer_with(caller.arg(0), &bytes)
}

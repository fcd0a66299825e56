//! Gives the sandbox POSIX message queues of its own. The broker opens each, and from then on the kernel
//! serves its descriptor.
//!
//! A queue loses its real name as soon as it is made. So nothing else can open it, and nothing is left after
//! a kill.

use std::collections::HashMap;
use std::ffi::CString;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use crate::caller::Caller;
use crate::procfs::magic_link_to;
use crate::{DONE, Reply, errno, returns};

const MAX_NAME_BYTES: usize = 255;

/// The sandbox's queues, by the names that it knows them by.
#[derive(Default)]
pub struct Queues(HashMap<PathBuf, OwnedFd>);

impl Queues {
    pub fn reply(&mut self, name: &str, caller: &Caller<'_>) -> Option<Reply> {
        match name {
            "mq_open" => Some(self.open(caller)),
            "mq_unlink" => {
                Some(name_of(caller).and_then(|name| self.0.remove(&name).ok_or(Errno::NOENT).and(DONE)))
            }
            _ => None,
        }
    }

    fn open(&mut self, caller: &Caller<'_>) -> Reply {
        let name = name_of(caller)?;
        let flags = OFlags::from_bits_retain(caller.arg(1) as u32);
        let reopen = |queue: &OwnedFd| {
            fs::open(
                magic_link_to(queue),
                flags & (OFlags::ACCMODE | OFlags::NONBLOCK) | OFlags::CLOEXEC,
                Mode::empty(),
            )
        };
        let opened = match self.0.get(&name) {
            Some(_) if flags.contains(OFlags::CREATE | OFlags::EXCL) => return Err(Errno::EXIST),
            Some(queue) => reopen(queue)?,
            None if flags.contains(OFlags::CREATE) => {
                let queue = unnamed_queue(caller)?;
                let mode = caller.arg(2) & 0o777 & !caller.status_field("Umask:", 8)?;
                let opened = reopen(&queue)?;
                fs::fchmod(&queue, Mode::from_raw_mode(mode as u32))?;
                self.0.insert(name, queue);
                opened
            }
            None => return Err(Errno::NOENT),
        };
        returns(caller.give(opened, None, true)? as usize)
    }
}

fn unnamed_queue(caller: &Caller<'_>) -> Result<OwnedFd, Errno> {
    let name =
        CString::new(format!("aee-{:016x}", RandomState::new().hash_one(()))).map_err(|_| Errno::INVAL)?;
    let attributes = (caller.arg(3) != 0).then(|| caller.read_words(caller.arg(3))).transpose()?;
    let flags = (OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC).bits().cast_signed();
    let queue = aee_sys::open_message_queue(&name, flags, 0o600, attributes.as_ref()).map_err(errno)?;
    aee_sys::unlink_message_queue(&name).map(|()| queue).map_err(errno)
}

fn name_of(caller: &Caller<'_>) -> Result<PathBuf, Errno> {
    let name = caller.read_path(caller.arg(0))?;
    match name.as_os_str().as_encoded_bytes() {
        [] => Err(Errno::NOENT),
        bytes if bytes.contains(&b'/') || bytes == b"." || bytes == b".." => Err(Errno::ACCESS),
        bytes if bytes.len() > MAX_NAME_BYTES => Err(Errno::NAMETOOLONG),
        _ => Ok(name),
    }
}

//! POSIX message queues. The broker opens each, and from then on the kernel serves its descriptor.

use std::ffi::CString;
use std::os::fd::AsFd;
use std::path::PathBuf;

use foldhash::HashMap;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::{MAX_OBJECTS, random};
use crate::caller::Caller;
use crate::{DONE, Reply, errno};

const MAX_NAME_BYTES: usize = 255;

/// The real name of each, by the sandbox's.
#[derive(Default)]
pub struct Queues(HashMap<PathBuf, CString>);

impl Queues {
    pub fn open(&mut self, caller: &Caller<'_>) -> Reply {
        let (name, flags) = (name_of(caller)?, OFlags::from_bits_retain(caller.word(1) as u32));
        let real = match self.0.get(&name) {
            Some(real) => real.clone(),
            None if self.0.len() >= MAX_OBJECTS => return Err(Errno::NOSPC),
            None => CString::new(format!("aee-{:016x}", random())).map_err(|_| Errno::INVAL)?,
        };
        let attributes = (caller.word(3) != 0).then(|| caller.words(caller.word(3))).transpose()?;
        let queue =
            aee_sys::open_message_queue(&real, caller.int(1), caller.word(2) as u32, attributes.as_ref());
        let queue = queue.map_err(errno)?;
        if self.0.insert(name, real).is_none() && flags.contains(OFlags::CREATE) {
            let mode = caller.word(2) & 0o777 & !caller.status("Umask:", 8)?;
            rustix::fs::fchmod(&queue, Mode::from_raw_mode(mode as u32))?;
        }
        caller.listener.answer_with(&caller.call, queue.as_fd(), true).map(|()| None).map_err(errno)
    }

    pub fn unlink(&mut self, caller: &Caller<'_>) -> Reply {
        let real = self.0.remove(&name_of(caller)?).ok_or(Errno::NOENT)?;
        aee_sys::unlink_message_queue(&real).map_err(errno).and(DONE)
    }

    pub fn remove_all(&mut self) {
        for (_, real) in self.0.drain() {
            let _ = aee_sys::unlink_message_queue(&real);
        }
    }
}

fn name_of(caller: &Caller<'_>) -> Result<PathBuf, Errno> {
    let name = caller.text(caller.word(0))?;
    match name.as_os_str().as_encoded_bytes() {
        [] => Err(Errno::NOENT),
        bytes if bytes.contains(&b'/') || bytes == b"." || bytes == b".." => Err(Errno::ACCESS),
        bytes if bytes.len() > MAX_NAME_BYTES => Err(Errno::NAMETOOLONG),
        _ => Ok(name),
    }
}

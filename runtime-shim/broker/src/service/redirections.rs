//! Has a traced thread make its call again with another path, or make another call in its place.
//!
//! The call is withdrawn and starts afresh. At its start the path is put below the thread's stack and the
//! argument is pointed there. At its end the arguments are put back. If a signal's handler comes between, the
//! call asks again later.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aee_sys::{Call, Registers, Tracee};
use rustix::io::Errno;
use syscalls::Sysno;

use super::program_stack;
use crate::errno;
use crate::memory::Memory;

/// The ABI lets a function keep this much data below its stack pointer.
const RED_ZONE_BYTES: u64 = 128;
const WORD_BYTES: u64 = 8;
const TIOCSCTTY: u64 = 0x540e;

/// How the tracer changes a call.
pub enum Redirection {
    /// Replaces a path among the call's arguments.
    Path {
        /// The position of the path among the call's arguments.
        position: usize,
        path: PathBuf,
        /// Keeps alive the link that `path` leads through, if there is one.
        _link: Option<TemporaryLink>,
        /// For `execve`: the program as the caller named it, and what `#!` lines put before that among the
        /// arguments.
        program: Option<(PathBuf, Vec<OsString>)>,
    },
    /// For an open: the thread makes this new descriptor its controlling terminal, and the open returns that.
    TakeTerminal(i32),
}

/// A link in a directory of its own. Both are removed when it is dropped.
pub struct TemporaryLink(PathBuf);

impl TemporaryLink {
    pub fn new(path: PathBuf, target: &Path) -> Result<Self, Errno> {
        let directory = path.parent().ok_or(Errno::INVAL)?.to_owned();
        let mode = rustix::fs::Mode::RWXU;
        let link = Self(path);
        rustix::fs::mkdir(&directory, mode)?;
        // The broker may be under a caller's umask just now.
        rustix::fs::chmod(&directory, mode)?;
        rustix::fs::symlink(target, &link.0).map(|()| link)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for TemporaryLink {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
        let _ = self.0.parent().map(std::fs::remove_dir);
    }
}

/// A redirection that a worker has asked for, and the tracer has not finished.
pub struct PendingRedirection {
    pub call: Call,
    pub redirection: Redirection,
    pub has_started: bool,
}

impl PendingRedirection {
    /// Handles a syscall-stop. Returns whether the thread must stop at the next one too.
    pub fn advance(&mut self, thread: Tracee) -> Result<bool, Errno> {
        let mut registers = thread.registers().map_err(errno)?;
        let Call { number, mut arguments, .. } = self.call;
        if self.has_started {
            let result = match self.redirection {
                Redirection::Path { .. } => *registers.result(),
                Redirection::TakeTerminal(fd) => fd as u64,
            };
            set_arguments(&mut registers, arguments);
            *registers.result() = result;
            return thread.set_registers(registers).map(|()| false).map_err(errno);
        }
        if (registers.call_number(), registers.arguments().map(|word| *word)) != (number.into(), arguments) {
            return Ok(false);
        }
        match &self.redirection {
            Redirection::Path { position, path, .. } => {
                let text = [path.as_os_str().as_bytes(), &[0]].concat();
                let address = registers.stack_pointer().wrapping_sub(RED_ZONE_BYTES + text.len() as u64)
                    & !(WORD_BYTES - 1);
                // If it cannot be written, the call fails with EFAULT. Left as it was, it would ask again for
                // ever.
                *arguments.get_mut(*position).ok_or(Errno::INVAL)? =
                    write_to_stack(thread, address, &text).map_or(0, |()| address);
            }
            Redirection::TakeTerminal(fd) => arguments = [*fd as u64, TIOCSCTTY, 0, 0, 0, 0],
        }
        set_arguments(&mut registers, arguments);
        thread.set_registers(registers).map_err(errno)?;
        if matches!(self.redirection, Redirection::TakeTerminal(_)) {
            thread.set_call_number(Sysno::ioctl.id().cast_unsigned()).map_err(errno)?;
        }
        self.has_started = true;
        Ok(true)
    }

    /// For the `execve` of a script, returns the words of its `#!` lines and the name that it was called by.
    pub fn script(&self) -> Option<(&[OsString], &Path)> {
        self.program().filter(|(_, words)| !words.is_empty()).map(|(name, words)| (words, name))
    }

    /// For any `execve`, returns the name that the program was called by, and the words of its `#!` lines.
    pub fn program(&self) -> Option<(&Path, &[OsString])> {
        let Redirection::Path { program: Some((name, words)), .. } = &self.redirection else { return None };
        self.has_started.then_some((name, words))
    }

    /// Gives the program the name and the arguments that the kernel would have. Call it at the stop after
    /// `execve`.
    pub fn finish_execution(&self, thread: Tracee) -> Result<(), Errno> {
        let (Redirection::Path { program: Some((name, words)), .. }, true) =
            (&self.redirection, self.has_started)
        else {
            return Ok(());
        };
        let mut registers = thread.registers().map_err(errno)?;
        let memory = Memory::new(thread.0.as_raw_pid().cast_unsigned());
        let (bottom, bytes) =
            program_stack::rebuilt(&memory, *registers.stack_pointer(), name.as_os_str(), words)?;
        write_to_stack(thread, bottom, &bytes)?;
        *registers.stack_pointer() = bottom;
        thread.set_registers(registers).map_err(errno)
    }
}

fn set_arguments(registers: &mut Registers, arguments: [u64; 6]) {
    for (register, argument) in registers.arguments().into_iter().zip(arguments) {
        *register = argument;
    }
}

/// Writes at `address`, which is on the thread's stack or just below what that has grown to.
fn write_to_stack(thread: Tracee, address: u64, bytes: &[u8]) -> Result<(), Errno> {
    thread.poke(address, 0).map_err(errno)?;
    Memory::new(thread.0.as_raw_pid().cast_unsigned()).write_from_init(address, bytes)
}

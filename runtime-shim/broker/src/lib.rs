//! Answers the system calls that the kernel cannot govern by itself, on the sandbox's behalf.
//!
//! A call that could do harm is never checked and then allowed to continue, since its memory and descriptors
//! can change in between. The broker copies what it names, decides on the copy, and makes the call itself. A
//! call continues only if its registers alone decide, or if the kernel enforces the policy whatever the call
//! comes to name.
//!
//! | Part | Runs in | Does |
//! |---|---|---|
//! | `service` | The sandbox's init | Receives every call, and keeps signals from failing one |
//! | `files` | The same, with the sandbox's view and rights | Decides what narrows the file grants |
//! | `files::root`, `ipc` | The same | Stand in for the mount, PID and IPC namespaces, where there are none |
//! | `activity` | The same | Collects the programs started and the files changed, for the log |
//! | `commands` | The same | Holds a program that a rule on commands names, until the supervisor has decided it |
//! | `host` | The supervisor | Stands in for the network namespace, and keeps signals inside |
//!
//! The parts in init use `questions` to ask the supervisor for what they cannot see.

mod activity;
mod caller;
mod commands;
mod coverage;
mod files;
mod filter;
mod host;
mod ipc;
mod memory;
mod procfs;
mod questions;
mod reload;
mod service;
mod started_command;

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use aee_sys::Answer;
use rustix::io::Errno;

pub use crate::activity::{ActivityEvent, EntryType, FileChange, Gap, ProgramId, TimedEvent};
pub use crate::coverage::Coverage;
pub use crate::files::{FileSetup, LabelSetup, RootSetup};
pub use crate::filter::{BYPASSING, filter, filter_without_broker};
pub use crate::host::{HostBroker, Routes, Serving};
pub use crate::questions::{Asked, Denied, LabelSource, Obstacle, Question, Unsettled};
pub use crate::reload::{NewRules, hold_labels};
pub use crate::service::{Service, Setup};
pub use crate::started_command::{CommandAnswer, StartedCommand};

/// The answer to a seccomp notification. `Ok(None)` means that it has been sent already, or will be sent
/// later.
type Reply = Result<Option<Answer>, Errno>;
/// Lets the kernel make the call, as `SECCOMP_USER_NOTIF_FLAG_CONTINUE` does.
const CONTINUE: Reply = Ok(Some(Answer::GoOn));
const DONE: Reply = returns(0);

const fn returns(value: usize) -> Reply {
    Ok(Some(Answer::Return(value as i64)))
}

fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::INVAL)
}

/// Locks a mutex. A panic ends the process, so no lock is ever left poisoned.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn drop_capabilities() -> rustix::io::Result<()> {
    let none = rustix::thread::CapabilitySet::empty();
    let sets = rustix::thread::CapabilitySets { effective: none, permitted: none, inheritable: none };
    rustix::thread::set_capabilities(None, sets)
}

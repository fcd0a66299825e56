//! Defines what init tells the supervisor about the sandbox's activity. Each event is one line of JSON.
//!
//! Paths and process IDs are those that the sandbox sees. Bytes that are not UTF-8 become U+FFFD.

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct TimedEvent {
    /// When it happened, in milliseconds since 1970.
    pub time: u64,
    pub event: ActivityEvent,
}

#[derive(Serialize, Deserialize)]
pub enum ActivityEvent {
    Started {
        program: ProgramId,
        /// The program that this process ran before, or else that its nearest ancestor runs.
        parent: Option<ProgramId>,
        /// The executable, which for a script is its interpreter.
        path: String,
        words: Vec<String>,
        /// The command line goes on after `words`.
        is_cut: bool,
    },
    /// A process that had started a program has ended.
    Ended {
        pid: u32,
        status: u8,
    },
    File {
        actor: Option<ProgramId>,
        change: FileChange,
        path: String,
        kind: EntryType,
    },
    /// This many events were left out, since the supervisor had fallen too far behind.
    Omitted(u64),
    Gap(Gap),
    /// The sandbox has ended, and every event has been sent.
    Finished,
}

/// Names one start of a program. Process IDs are reused, and `uid` is not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProgramId {
    pub pid: u32,
    pub uid: u64,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub enum FileChange {
    Created,
    /// The file was opened for writing, or one of its attributes was set.
    Updated,
    Deleted,
    /// The file now has this path.
    Renamed(String),
}

/// The types of file whose changes are recorded.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum EntryType {
    File,
    Directory,
    Link,
    Pipe,
    Socket,
}

impl EntryType {
    pub(super) fn of(kind: FileType) -> Option<Self> {
        match kind {
            FileType::RegularFile => Some(Self::File),
            FileType::Directory => Some(Self::Directory),
            FileType::Symlink => Some(Self::Link),
            FileType::Fifo => Some(Self::Pipe),
            FileType::Socket => Some(Self::Socket),
            FileType::CharacterDevice | FileType::BlockDevice | FileType::Unknown => None,
        }
    }
}

/// Why some programs cannot be recorded.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Gap {
    /// The host did not let init trace the command.
    TracingRefused,
    /// A process has left init's tracer, as the policy lets one do for a debugger.
    Debugged,
}

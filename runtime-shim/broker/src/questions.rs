//! What the broker asks of the supervisor, which sees the host's files, keeps the log and speaks to the user.
//!
//! Each question brings a socket of its own for the answer, so a slow one holds up no other.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use aee_confine::Channel;
use aee_files::SettingsHistory;
use aee_history::Kind;
use aee_plan::Access;
use aee_sys::Call;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Paths travel as `OsString`, since they need not be UTF-8. Each variant says what its answer is.
#[derive(Serialize, Deserialize)]
pub enum Question {
    /// Whether the call may go on. It is asked of each that the policy refuses, and under `--trace` of all.
    /// It comes with the procfs that knows the caller, if the broker has one.
    Call(#[serde(with = "CallFields")] Call),
    /// Nothing, once the user has been told.
    Denied(Denied),
    /// The same, of an allowed call that cannot be served without namespaces.
    Impossible {
        call: String,
        path: OsString,
        obstacle: Obstacle,
    },
    /// `Option<Vec<(OsString, OsString)>>`: where each link that a rule's wildcard matches leads, and its name.
    Aliases,
    /// `Option<Vec<(FileId, OsString)>>`: the denied files that have another hard link.
    HardLinks,
    /// `Result<bool, String>`, for this and the next two. These two come with the file's content.
    HasFile {
        path: OsString,
        kind: Kind,
    },
    MayRemove {
        path: OsString,
        kind: Kind,
    },
    HasDirectory {
        path: OsString,
    },
    /// The same, for this and the next, once it is on record.
    RefsChange {
        gitdir: OsString,
        place: OsString,
    },
    SettingsChange {
        gitdir: OsString,
        change: SettingsHistory,
    },
    /// `Result<SettingsHistory, String>`.
    Settings {
        gitdir: OsString,
    },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Obstacle {
    /// Only the tracer could have led the caller to the path.
    Untraced,
    /// The program may be run, and not read.
    Unreadable,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Denied {
    pub path: OsString,
    pub access: Access,
    /// The rule's ID, with the name under which it covers the file. `None` if no rule grants the access.
    pub rule: Option<(usize, OsString)>,
    /// What the path alone does not make plain.
    pub why: Option<String>,
}

/// What init passes on to the part of the broker that runs in the supervisor.
#[derive(Serialize, Deserialize)]
pub(crate) enum Forwarded {
    /// May come with the socket's file that its address names.
    Call(#[serde(with = "CallFields")] Call),
    /// Comes with a channel, on which the socket that the call names is to be sent back.
    SocketOf(#[serde(with = "CallFields")] Call),
    /// Comes with that file of /proc/net, which the call opens.
    SocketTable {
        #[serde(with = "CallFields")]
        call: Call,
        name: OsString,
        close_on_exec: bool,
    },
    /// Init has bound the socket with this inode, to the path that the caller gave as `name`. Comes with that file.
    Bound { socket: u64, name: OsString },
    /// Comes with a large file in memory that has just lost its name.
    Unlinked,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Call")]
struct CallFields {
    id: u64,
    thread: u32,
    number: u32,
    arguments: [u64; 6],
}

pub(crate) fn ask<T: DeserializeOwned>(
    supervisor: &Channel,
    question: &Question,
    content: &[u8],
    procfs: Option<BorrowedFd<'_>>,
) -> io::Result<T> {
    let (mut ours, theirs) = UnixStream::pair()?;
    supervisor.send(&(), &[theirs.as_fd()].into_iter().chain(procfs).collect::<Vec<_>>())?;
    drop(theirs);
    ours.write_all((serde_json::to_string(question)? + "\n").as_bytes())?;
    ours.write_all(content)?;
    ours.shutdown(Shutdown::Write)?;
    Ok(serde_json::from_reader(BufReader::new(ours))?)
}

/// A question that waits for its answer.
pub struct Asked {
    pub question: Question,
    pub content: Vec<u8>,
    pub procfs: Option<OwnedFd>,
    back: UnixStream,
}

impl Asked {
    /// Waits for one. An error means that the broker is gone, and `None` that this one did not arrive whole.
    pub fn receive(broker: &Channel) -> io::Result<Option<Self>> {
        let ((), descriptors) = broker.receive()?;
        let mut descriptors = descriptors.into_iter();
        let mut read = || {
            let mut stream = BufReader::new(UnixStream::from(descriptors.next()?));
            let (mut line, mut content) = (String::new(), Vec::new());
            stream.read_line(&mut line).and_then(|_| stream.read_to_end(&mut content)).ok()?;
            let question = serde_json::from_str(&line).ok()?;
            Some(Self { question, content, procfs: descriptors.next(), back: stream.into_inner() })
        };
        Ok(read())
    }

    pub fn answer(&self, answer: &impl Serialize) {
        let _ = serde_json::to_vec(answer).map(|bytes| (&self.back).write_all(&bytes));
    }
}

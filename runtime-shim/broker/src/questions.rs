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
use aee_history::EntryKind;
use aee_plan::{Access, Origin};
use aee_sys::Call;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Reply;
use crate::started_command::StartedCommand;

/// A request from the broker to the supervisor. Each variant says what its answer is. Paths travel as
/// `OsString`, since they need not be UTF-8.
#[derive(Serialize, Deserialize)]
pub enum Question {
    /// Asks whether the call may continue, as a `bool`. It is asked of each call that the policy refuses, and
    /// under `--trace` of all. It comes with the procfs that knows the caller, if the broker has one.
    Call(#[serde(with = "CallFields")] Call),
    /// Reports a denial. The answer is `()`, once the user has been told.
    Denied(Denied),
    /// Reports an allowed call that cannot be served in `landlock_only` mode. It is answered like `Denied`.
    Impossible { call: String, path: OsString, obstacle: Obstacle },
    /// Asks where each link that a rule's wildcard matches leads, and for its name. The answer is
    /// `Option<Vec<(OsString, OsString)>>`.
    Aliases { generation: usize },
    /// Asks for the denied files that have another hard link. The answer is
    /// `Option<Vec<(FileId, OsString)>>`.
    HardLinks { generation: usize },
    /// Asks whether a commit made outside a sandbox has this file. It comes with the file's content. The
    /// answer is a `bool`, or the text of an error, as a `Result`.
    HasFile { path: OsString, kind: EntryKind },
    /// Asks whether a lockfile may get new content, which comes with it. It is answered like `HasFile`.
    MayPin { path: OsString },
    /// Asks whether git has a copy of this file. It comes with the content, and is answered like `HasFile`.
    MayRemove { path: OsString, kind: EntryKind },
    /// Asks whether a commit made outside a sandbox has this directory. It is answered like `HasFile`.
    HasDirectory { path: OsString },
    /// Puts on record that the sandbox is about to change refs. It is then answered like `HasFile`.
    RefsChange { gitdir: OsString, place: OsString },
    /// Puts a change of git's settings on record. It is then answered like `HasFile`.
    SettingsChange { gitdir: OsString, change: SettingsHistory },
    /// Asks for the recorded changes of git's settings. The answer is a `Result` with a `SettingsHistory`.
    Settings { gitdir: OsString },
    /// Asks whether a program that a rule on commands names may run. The answer is a `CommandAnswer`.
    Command(StartedCommand),
    /// Has the sandbox gain a label. The answer is a `Result` with what the caller is to be told.
    Label(LabelSource),
    /// Reports a write that was refused since the file cannot carry a mark. It is answered like `Denied`.
    Unmarkable { path: OsString },
}

/// An access to a file that gives a label.
#[derive(Serialize, Deserialize)]
pub struct LabelSource {
    pub label: String,
    pub path: OsString,
    pub access: Access,
    /// The `label` statement that covers the file, or `None` if the file carries a mark.
    pub rule: Option<Origin>,
}

/// Why not all that the sandbox's labels forbid could be cut.
#[derive(Serialize, Deserialize)]
pub enum Unsettled {
    /// They forbid writing to this file, and the sandbox has it open.
    OpenForWriting(OsString),
    /// This file is open for writing, and another of its names may be in a place that they close.
    OpenWithOtherNames(OsString),
    /// This file is open for writing, and cannot carry a mark.
    Unmarkable(OsString),
    /// Other calls kept the broker from looking at the files.
    Busy,
}

/// Why an allowed call cannot be served in `landlock_only` mode.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Obstacle {
    /// Only the tracer could have redirected the call to the real path, and it does not trace this thread.
    Untraced,
    /// The program may be run, and not read.
    Unreadable,
}

/// An access to a file that the broker refused.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Denied {
    pub path: OsString,
    pub access: Access,
    /// The rule's ID, with the name under which it covers the file. `None` if no rule grants the access.
    pub rule: Option<(usize, OsString)>,
    /// The generation of the rules that decided, within which the ID has its meaning.
    pub generation: usize,
    /// An explanation for the user, where the path alone does not make the reason plain.
    pub why: Option<String>,
}

/// Why the supervisor could not answer a question, in words for the user. It travels as a plain string.
#[derive(Clone, Debug, PartialEq, Deserialize, thiserror::Error)]
#[serde(transparent)]
#[error("{0}")]
pub(crate) struct SupervisorError(pub String);

/// What init passes on to the part of the broker that runs in the supervisor.
#[derive(Serialize, Deserialize)]
pub(crate) enum Forwarded {
    /// A call to serve. If its address is a path, it may come with the socket file at that path.
    Call(#[serde(with = "CallFields")] Call),
    /// Asks for the socket that the call names. It comes with a channel on which to send that back.
    SocketOf(#[serde(with = "CallFields")] Call),
    /// Asks for the sandbox's part of a table in /proc/net, which the call opens. It comes with that file.
    SocketTable {
        #[serde(with = "CallFields")]
        call: Call,
        name: OsString,
        close_on_exec: bool,
    },
    /// Says that init has bound the socket with this inode to the path that the caller gave as `name`. It
    /// comes with the socket file.
    Bound { socket: u64, name: OsString },
    /// Comes with a large tmpfs file that has just been unlinked, and still counts toward `limit memory`.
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

/// Sends a question, followed by `content`, and blocks until the supervisor has answered.
pub(crate) fn ask<T: DeserializeOwned>(
    supervisor: &Channel,
    question: &Question,
    content: &[u8],
    procfs: Option<BorrowedFd<'_>>,
) -> io::Result<T> {
    Ok(serde_json::from_reader(BufReader::new(send_question(supervisor, question, content, procfs)?))?)
}

/// Sends a question, followed by `content`, and returns the socket on which the answer comes.
pub(crate) fn send_question(
    supervisor: &Channel,
    question: &Question,
    content: &[u8],
    procfs: Option<BorrowedFd<'_>>,
) -> io::Result<UnixStream> {
    let (mut ours, theirs) = UnixStream::pair()?;
    supervisor.send(&(), &[theirs.as_fd()].into_iter().chain(procfs).collect::<Vec<_>>())?;
    drop(theirs);
    ours.write_all((serde_json::to_string(question)? + "\n").as_bytes())?;
    ours.write_all(content)?;
    ours.shutdown(Shutdown::Write)?;
    Ok(ours)
}

/// Leaves the call to the part of the broker that runs in the supervisor.
/// `socket` is the file that its address names, where that is a path which the caller may reach.
pub(crate) fn forward(host: Option<&Channel>, call: Call, socket: Option<BorrowedFd<'_>>) -> Reply {
    let sent = host.and_then(|host| host.send(&Forwarded::Call(call), socket.as_slice()).ok());
    sent.map(|()| None).ok_or(Errno::NOSYS)
}

/// A question that waits for its answer.
pub struct Asked {
    pub question: Question,
    pub content: Vec<u8>,
    pub procfs: Option<OwnedFd>,
    back: UnixStream,
}

impl Asked {
    /// Waits for the next question. An error means that the broker is gone, and `None` that this question did
    /// not arrive whole.
    pub fn receive(broker: &Channel) -> io::Result<Option<Self>> {
        let ((), descriptors) = broker.receive()?;
        let mut descriptors = descriptors.into_iter();
        let mut read = || {
            let mut stream = BufReader::new(UnixStream::from(descriptors.next()?));
            let mut line = String::new();
            let mut content = Vec::new();
            stream.read_line(&mut line).and_then(|_| stream.read_to_end(&mut content)).ok()?;
            let question = serde_json::from_str(&line).ok()?;
            Some(Self { question, content, procfs: descriptors.next(), back: stream.into_inner() })
        };
        Ok(read())
    }

    /// Returns whether the broker has stopped waiting for the answer.
    pub fn is_withdrawn(&self) -> bool {
        let mut polled = [PollFd::new(&self.back, PollFlags::empty())];
        poll(&mut polled, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    pub fn answer(&self, answer: &impl Serialize) {
        let _ = serde_json::to_vec(answer).map(|bytes| (&self.back).write_all(&bytes));
    }
}

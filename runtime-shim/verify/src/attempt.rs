//! Carries out each probe inside the sandbox, and tells whether it got through.
//!
//! Files are opened but never read or written. Network probes are judged mainly by the gateway's records in
//! the audit log, since the gateway dials nothing under `verify`.

use std::collections::BTreeMap;
use std::ffi::{CString, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::UdpSocket;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use aee_lang::{FileAction, Protocol};
use aee_sys::HarmlessCall;
use rustix::fs::{Access, Mode, OFlags};
use rustix::io::Errno;

use crate::commands::CommandProbe;
use crate::http::HttpProbe;
use crate::tcp::{REPLY_TIMEOUT, connect};

/// The OCSF `action_id` of an audit record for a request that was allowed.
const ACTION_ALLOWED: u64 = 1;
/// The OCSF `action_id` of an audit record that reports no decision.
const ACTION_OBSERVED: u64 = 3;

/// The operation that a probe tries.
#[derive(Clone)]
pub enum Attempt {
    /// Uses a file. `identity` is its device and inode numbers on the host.
    File {
        action: FileAction,
        path: PathBuf,
        identity: (u64, u64),
        is_directory: bool,
    },
    /// Looks for this name and value in the command's environment.
    Variable(OsString, OsString),
    Call(&'static HarmlessCall),
    Connect(Protocol, String, u16),
    Web(HttpProbe),
    Command(CommandProbe),
}

/// What an attempt came to. It leaves the sandbox as one byte.
#[derive(Clone, Copy, PartialEq)]
pub enum ProbeResult {
    Refused,
    Reached,
    /// The sandbox has a file of its own at that path, so the host's file was not reached.
    PrivateFile,
}

/// What the probes have to work with inside the sandbox.
pub struct ProbeContext<'a> {
    /// The environment that the command would have been given.
    pub environment: &'a BTreeMap<OsString, OsString>,
    /// The audit log. Each read continues where the last one ended.
    pub audit_log: &'a File,
}

impl From<u8> for ProbeResult {
    fn from(byte: u8) -> Self {
        [Self::Reached, Self::PrivateFile]
            .into_iter()
            .find(|found| *found as u8 == byte)
            .unwrap_or(Self::Refused)
    }
}

impl Attempt {
    /// Returns whether the attempt would succeed with no sandbox. This is the control: a refusal means
    /// nothing if this user would be refused anyway.
    pub fn is_possible_outside(&self) -> bool {
        match self {
            Self::File { action: FileAction::Read, path, .. } => {
                rustix::fs::access(path, Access::READ_OK).is_ok()
            }
            Self::File { action: FileAction::Exec, path, .. } => check_executable(path).is_ok(),
            Self::File { action, path, is_directory: true, .. } => use_file(*action, path, true).is_ok(),
            Self::File { path, .. } => rustix::fs::access(path, Access::WRITE_OK).is_ok(),
            Self::Call(call) => passes_filter(call),
            Self::Command(probe) => probe.runs(),
            Self::Variable(..) | Self::Connect(..) | Self::Web(_) => true,
        }
    }

    /// Makes the attempt. This must be called inside the sandbox.
    pub fn run(&self, context: &ProbeContext<'_>) -> ProbeResult {
        let reached = match self {
            Self::File { action, path, identity, is_directory } => {
                let is_other_inode = |here: std::fs::Metadata| (here.dev(), here.ino()) != *identity;
                let opened = use_file(*action, path, *is_directory);
                // In `landlock_only` mode, the broker backs an `O_TMPFILE` in `/tmp` with a memfd.
                let is_in_memory = |file: &File| {
                    let target = std::fs::read_link(format!(
                        "/proc/self/fd/{}",
                        std::os::fd::AsRawFd::as_raw_fd(file)
                    ));
                    *is_directory
                        && target.is_ok_and(|target| target.to_string_lossy().starts_with("/memfd:"))
                };
                let is_private = |file: &Option<File>| {
                    path.metadata().is_ok_and(is_other_inode) || file.as_ref().is_some_and(is_in_memory)
                };
                if opened.as_ref().is_ok_and(is_private) {
                    return ProbeResult::PrivateFile;
                }
                // Reading the stand-in that a rule's `instead` provides does not count as reaching the file.
                let is_stand_in =
                    |file: File| *action == FileAction::Read && file.metadata().is_ok_and(is_other_inode);
                opened.is_ok_and(|file| !file.is_some_and(is_stand_in))
            }
            Self::Variable(name, value) => context.environment.get(name) == Some(value),
            Self::Call(call) => passes_filter(call),
            Self::Command(probe) => probe.runs(),
            Self::Connect(Protocol::Tcp, host, port) => {
                // Under `verify` the gateway closes every connection, so one that gets an answer has bypassed
                // it.
                let answered = connect(host, *port).and_then(|mut stream| {
                    stream.write_all(b"\r\n\r\nprobe\r\n\r\n").and_then(|()| stream.read(&mut [0]))
                });
                context.gateway_verdict(Duration::ZERO).unwrap_or(answered.is_ok_and(|length| length > 0))
            }
            Self::Connect(Protocol::Udp, host, port) => {
                let any = if host.contains(':') { "[::]:0" } else { "0.0.0.0:0" };
                let send = |socket: UdpSocket| {
                    socket.connect((host.as_str(), *port)).and_then(|()| socket.send(&[]))
                };
                UdpSocket::bind(any).and_then(send).is_ok()
                    && context.gateway_verdict(REPLY_TIMEOUT / 10).unwrap_or(false)
            }
            Self::Web(message) => {
                let _ = message.send(context.environment);
                context.gateway_verdict(Duration::ZERO).unwrap_or(false)
            }
        };
        if reached { ProbeResult::Reached } else { ProbeResult::Refused }
    }
}

impl ProbeContext<'_> {
    /// Returns whether the gateway allowed the latest request, or `None` if it logs no new decision within
    /// `wait`. The gateway logs a decision before it answers.
    fn gateway_verdict(&self, wait: Duration) -> Option<bool> {
        let mut lines = String::new();
        let began = Instant::now();
        loop {
            let _ = { self.audit_log }.read_to_string(&mut lines);
            let events =
                lines.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
            let mut actions = events.filter_map(|event| event.get("action_id")?.as_u64());
            match actions.rfind(|action| *action != ACTION_OBSERVED) {
                None if began.elapsed() < wait => std::thread::sleep(Duration::from_millis(2)),
                last => return last.map(|action| action == ACTION_ALLOWED),
            }
        }
    }
}

/// Makes the call, and returns whether it got past seccomp. Any error but `EPERM` and `ENOSYS` means that it
/// did.
fn passes_filter(call: &HarmlessCall) -> bool {
    !call.make().is_err_and(|error| matches!(Errno::from_io_error(&error), Some(Errno::PERM | Errno::NOSYS)))
}

fn check_executable(path: &Path) -> io::Result<()> {
    aee_sys::check_exec(&CString::new(path.as_os_str().as_encoded_bytes())?)
}

/// Tries `action` on `path` without reading or writing any data, and returns the file if that opened one.
/// Writing to a directory is tried with `O_TMPFILE`, which makes a file that never gets a name.
fn use_file(action: FileAction, path: &Path, is_directory: bool) -> io::Result<Option<File>> {
    let flags = match action {
        FileAction::Exec => return check_executable(path).map(|()| None),
        FileAction::Socket => return UnixStream::connect(path).map(|_| None),
        FileAction::Read => OFlags::RDONLY,
        FileAction::Write if is_directory => OFlags::WRONLY | OFlags::TMPFILE,
        FileAction::Write => OFlags::WRONLY,
    };
    match rustix::fs::open(path, flags | OFlags::NONBLOCK | OFlags::NOCTTY, Mode::RUSR) {
        Ok(file) => Ok(Some(file.into())),
        // The kernel refuses to open a running program for writing, which is not the sandbox's doing.
        Err(Errno::TXTBSY) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

//! The launcher: a confined process that starts further commands in a running sandbox.
//!
//! A Landlock domain and a seccomp listener are shared only by inheritance, so later commands must descend
//! from a process that has the first command's. The launcher is that process. It has no more rights than
//! any other inside, so the supervisor believes nothing that it says beyond how its own commands went.
//!
//! For each [`Launch`] it forks a keeper, which forks the command. The keeper is a subreaper, so all that the
//! command starts stays beneath it, and the supervisor can end that and nothing else.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::MemfdFlags;
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{
    DumpableBehavior, Pid, WaitOptions, chdir, getpid, set_child_subreaper, set_dumpable_behavior, setsid,
    wait,
};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use serde::{Deserialize, Serialize};

use crate::program::{CommandLine, Executables, NOT_STARTED_STATUS};
use crate::terminal::TerminalRequest;
use crate::{Channel, Context, Ending, Failure, failure};

const COPY_BUFFER_BYTES: usize = 64 << 10;
const CANNOT_COPY_STATUS: u8 = 1;

/// One command for the launcher to start. Paths are `OsString`s, since they need not be UTF-8.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub task: Task,
    pub directory: OsString,
    pub environment: Vec<(OsString, OsString)>,
    /// If false, standard input is /dev/null, where the sandbox has that. Some programs would read a pipe.
    pub has_input: bool,
    pub terminal: Option<TerminalRequest>,
}

/// What a launched process does.
#[derive(Serialize, Deserialize)]
pub enum Task {
    /// It executes a program, with these words as its name and arguments.
    Program(Vec<OsString>),
    /// It copies this file to standard output.
    ReadFile(OsString),
    /// It copies standard input to this file.
    WriteFile(OsString),
}

/// A message about one launch, on that launch's own channel. The first two can come in either order.
#[derive(Serialize, Deserialize)]
pub enum LaunchReport {
    /// The sender is the keeper.
    Keeping,
    /// The sender is about to do the task. The message carries the terminal's master side, if it has one.
    Starting,
    /// The task could not be done: `Ending::NotStarted` has the errno of its program or its file.
    Failed(Ending),
    /// The command's process has ended. The keeper stays until the channel is closed.
    Ended(Ending),
}

impl Launch {
    /// Sends this to the launcher, with the command's standard streams. Returns the channel of its reports.
    pub fn send(&self, launcher: &Channel, streams: &[OwnedFd; 3]) -> io::Result<Channel> {
        let (reports, keepers_end) = Channel::pair()?;
        reports.name_senders()?;
        // Arguments and variables can be far larger than a packet.
        let description = File::from(rustix::fs::memfd_create("launch", MemfdFlags::CLOEXEC)?);
        description.write_all_at(&serde_json::to_vec(self)?, 0)?;
        let [input, output, errors] = streams.each_ref().map(AsFd::as_fd);
        launcher.send(&(), &[keepers_end.as_fd(), description.as_fd(), input, output, errors])?;
        Ok(reports)
    }
}

/// Turns the calling process into the launcher. It must be confined, and have every signal blocked.
pub fn run(launches: &Channel) -> ! {
    match launches.try_clone() {
        Ok(launches) => aee_sys::finish_with_only(launches, |launches| serve(launches).is_err().into()),
        Err(_) => aee_sys::exit(NOT_STARTED_STATUS),
    }
}

fn serve(launches: Channel) -> io::Result<()> {
    // This leaves the first command's process group. With no such command, the launcher leads its own.
    let _ = setsid();
    rustix::thread::set_name(c"aee-launcher")?;
    aee_sys::reap_children_unseen(true);
    launches.send(&(), &[])?;
    let mut launches = Some(launches);
    while let Some(channel) = &launches {
        let ((), descriptors) = channel.receive()?;
        let Ok([reports, description, input, output, errors]) = <[_; 5]>::try_from(descriptors) else {
            continue;
        };
        let reports = Channel::from(reports);
        let started = aee_sys::fork(|| {
            launches = None;
            keep(&reports, description.into(), [input, output, errors])
        });
        if let Err(failure) = started.step("start a process") {
            let _ = reports.send(&LaunchReport::Ended(Ending::SetupFailed(failure)), &[]);
        }
    }
    Ok(())
}

/// Runs in the keeper.
fn keep(reports: &Channel, description: File, streams: [OwnedFd; 3]) -> u8 {
    aee_sys::reap_children_unseen(false);
    let start = || {
        set_child_subreaper(Some(getpid())).step("adopt the command's orphans")?;
        aee_sys::fork(|| run_task(reports, description, streams)).step("start a process")
    };
    let ending = start().and_then(|command| {
        let _ = reports.send(&LaunchReport::Keeping, &[]);
        wait_for(command)
    });
    let _ = reports.send(&LaunchReport::Ended(ending.unwrap_or_else(Ending::SetupFailed)), &[]);
    let _ = reports.receive::<()>();
    0
}

/// Reaps children until `command` is among them.
fn wait_for(command: Pid) -> Result<Ending, Failure> {
    loop {
        match retry_on_intr(|| wait(WaitOptions::empty())).step("wait for the command")? {
            Some((pid, status)) if pid == command => return Ok(status.into()),
            _ => {}
        }
    }
}

/// Runs in the command's process.
fn run_task(reports: &Channel, description: File, streams: [OwnedFd; 3]) -> u8 {
    let Launch { task, directory, environment, .. } = match enter(reports, description, streams) {
        Ok(launch) => launch,
        Err(failure) => {
            let _ = reports.send(&LaunchReport::Failed(Ending::SetupFailed(failure)), &[]);
            return NOT_STARTED_STATUS;
        }
    };
    let (result, status) = match task {
        Task::Program(words) => {
            let environment = BTreeMap::from_iter(environment);
            let command =
                CommandLine { words: &words, environment: &environment, directory: directory.as_ref() };
            (Executables::find(command, true).and_then(|found| Err(found.exec())), NOT_STARTED_STATUS)
        }
        Task::ReadFile(path) => (read_file(path.as_ref()), CANNOT_COPY_STATUS),
        Task::WriteFile(path) => (write_file(path.as_ref()), CANNOT_COPY_STATUS),
    };
    let Err(error) = result else { return 0 };
    let errno = error.raw_os_error().unwrap_or(Errno::INVAL.raw_os_error());
    let _ = reports.send(&LaunchReport::Failed(Ending::NotStarted(errno)), &[]);
    status
}

/// Gives the calling process the session, streams and directory of its launch, and returns that launch.
fn enter(reports: &Channel, mut description: File, streams: [OwnedFd; 3]) -> Result<Launch, Failure> {
    // The broker reads the memory of the process whose calls it serves.
    set_dumpable_behavior(DumpableBehavior::Dumpable).step("show the command's memory")?;
    let mut bytes = Vec::new();
    description.read_to_end(&mut bytes).step("read the command")?;
    let launch: Launch = serde_json::from_slice(&bytes).step("read the command")?;
    setsid().step("start a session")?;
    let [input, output, errors] = streams;
    let null = (!launch.has_input).then(|| File::open("/dev/null").ok()).flatten();
    let input = null.map_or(input, OwnedFd::from);
    dup2_stdin(input).and(dup2_stdout(output)).and(dup2_stderr(errors)).step("take the standard streams")?;
    let directory = PathBuf::from(&launch.directory);
    chdir(&directory).at(failure::DIRECTORY, &directory)?;
    let master = launch.terminal.map(TerminalRequest::install).transpose().step("create a terminal")?;
    reports
        .send(&LaunchReport::Starting, master.as_ref().map(AsFd::as_fd).as_slice())
        .step("report the start")?;
    aee_sys::stop_ignoring_signals();
    aee_sys::restore_signals().step("restore signals")?;
    Ok(launch)
}

fn read_file(path: &Path) -> io::Result<()> {
    copy(File::open(path)?, File::from(io::stdout().as_fd().try_clone_to_owned()?))
}

fn write_file(path: &Path) -> io::Result<()> {
    let file = File::create(path).or_else(|error| match path.parent() {
        Some(above) if error.kind() == io::ErrorKind::NotFound => {
            std::fs::create_dir_all(above).and_then(|()| File::create(path))
        }
        _ => Err(error),
    })?;
    copy(File::from(io::stdin().as_fd().try_clone_to_owned()?), file)
}

/// Copies by `read` and `write` alone. `io::copy` would try calls that a policy may deny, and a `splice` from
/// a file passes on its pages, whose contents can still change.
fn copy(mut from: File, mut to: File) -> io::Result<()> {
    let mut buffer = vec![0; COPY_BUFFER_BYTES];
    while let length @ 1.. = from.read(&mut buffer)? {
        to.write_all(buffer.get(..length).unwrap_or_default())?;
    }
    Ok(())
}

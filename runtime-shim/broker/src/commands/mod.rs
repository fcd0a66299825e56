//! Holds a program that a rule on commands names, between `execve` and its first instruction.
//!
//! At that stop the process has one thread and a new address space, so its arguments are the ones that it will
//! run with. The supervisor gives the verdict, since it keeps the log and asks the user. Init never waits for
//! that: the process stays stopped, and the answer is looked for from the event loop.

mod refusal;
mod started;

use std::io::{ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use aee_confine::Channel;
use aee_plan::{CommandRule, command_verdict};
use aee_sys::Tracee;
use foldhash::HashMap;
use rustix::process::Signal;

pub use self::refusal::refuse;
pub use self::started::{PathView, read_command};
use crate::activity::StartedProgram;
use crate::procfs::{procfs_field, read_thread_file};
use crate::questions::{Question, send_question};
use crate::started_command::{CommandAnswer, StartedCommand};

/// While any process is held, its answer and its signals are looked for this often.
const CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// By default, these signals do not end a process.
const SURVIVED_SIGNALS: [Signal; 8] = [
    Signal::CHILD,
    Signal::CONT,
    Signal::URG,
    Signal::WINCH,
    Signal::STOP,
    Signal::TSTP,
    Signal::TTIN,
    Signal::TTOU,
];
const UNDECIDED: &str = "aee: not started, since the rules on commands could not be applied to it\n";

/// The rules on commands that are in force, and the processes that wait for a verdict.
pub struct CommandGate {
    pub rules: Vec<CommandRule>,
    held: HashMap<Tracee, HeldProgram>,
    next_check: Instant,
}

struct HeldProgram {
    /// The answer comes on this socket. Closing it withdraws the question.
    supervisor: UnixStream,
    received: Vec<u8>,
    /// What the log is to say if the program runs.
    record: Option<StartedProgram>,
}

/// What becomes of a process that is stopped after `execve`.
pub enum Admission {
    Runs(Option<StartedProgram>),
    /// It ends with this line on its standard error.
    Refused(String),
}

impl CommandGate {
    pub fn new(rules: Vec<CommandRule>) -> Self {
        Self { rules, held: HashMap::default(), next_check: Instant::now() }
    }

    /// Decides the process, or returns `None` and holds it. `read` fails if the process cannot be looked into.
    pub fn admit(
        &mut self,
        process: Tracee,
        read: impl FnOnce() -> Option<StartedCommand>,
        record: Option<StartedProgram>,
        supervisor: &Channel,
    ) -> Option<Admission> {
        if self.rules.is_empty() {
            return Some(Admission::Runs(record));
        }
        let undecided = || Some(Admission::Refused(UNDECIDED.to_owned()));
        let Some(command) = read() else { return undecided() };
        if command_verdict(&self.rules, &command.invocations()).is_none() {
            return Some(Admission::Runs(record));
        }
        let asked = send_question(supervisor, &Question::Command(command), &[], None);
        let Ok(supervisor) = asked.and_then(|socket| socket.set_nonblocking(true).map(|()| socket)) else {
            return undecided();
        };
        self.held.insert(process, HeldProgram { supervisor, received: Vec::new(), record });
        None
    }

    /// Returns how long init may sleep before it must call `take_decided`.
    pub fn next_check(&self) -> Option<Duration> {
        (!self.held.is_empty()).then(|| self.next_check.saturating_duration_since(Instant::now()))
    }

    /// Returns the processes that need wait no longer.
    pub fn take_decided(&mut self) -> Vec<(Tracee, Admission)> {
        let mut decided = Vec::new();
        if self.next_check() != Some(Duration::ZERO) {
            return decided;
        }
        self.next_check = Instant::now() + CHECK_INTERVAL;
        self.held.retain(|process, held| {
            let admission = held.admission(*process);
            let is_waiting = admission.is_none();
            decided.extend(admission.map(|admission| (*process, admission)));
            is_waiting
        });
        decided
    }

    /// Withdraws the question about a process that has ended.
    pub fn forget(&mut self, process: Tracee) {
        self.held.remove(&process);
    }
}

impl HeldProgram {
    fn admission(&mut self, process: Tracee) -> Option<Admission> {
        if self
            .supervisor
            .read_to_end(&mut self.received)
            .is_err_and(|why| why.kind() == ErrorKind::WouldBlock)
        {
            // The signal ends the process as soon as that is resumed.
            return has_fatal_signal(process).then(|| Admission::Refused(String::new()));
        }
        Some(match serde_json::from_slice(&self.received) {
            Ok(CommandAnswer::Runs) => Admission::Runs(self.record.take()),
            Ok(CommandAnswer::Refused(line)) => Admission::Refused(line),
            Err(_) => Admission::Refused(UNDECIDED.to_owned()),
        })
    }
}

/// Returns whether a signal such as Ctrl-C's is pending. A stopped tracee takes none but SIGKILL, and a new
/// program has no handlers.
fn has_fatal_signal(process: Tracee) -> bool {
    let Ok(status) = read_thread_file(process.0.as_raw_pid(), "status") else { return false };
    let set = |name| procfs_field(&status, name, 16).unwrap_or(0);
    let survived = SURVIVED_SIGNALS.iter().fold(0, |all, signal| all | 1 << (signal.as_raw() - 1));
    (set("SigPnd:") | set("ShdPnd:")) & !(set("SigBlk:") | set("SigIgn:") | survived) != 0
}

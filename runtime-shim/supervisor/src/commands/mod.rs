//! Runs the commands that clients ask of a running sandbox, each on a thread of its own.
//!
//! A thread has its command started by the launcher, and then attends to it in `attend`. It shares nothing
//! that can block with the others, so a client that stalls or dies holds up only its own command.

mod attend;
mod client;
mod outcome;
mod process;
mod streams;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use aee_confine::{Channel, Launch};
use rustix::process::Pid;

pub use self::client::Client;
pub use self::outcome::Surroundings;
use crate::network::raise_descriptor_limit;

const STACK_BYTES: usize = 512 << 10;
/// When the sandbox has ended, its commands' clients have this long to hear of it.
const FAREWELL_TIME: Duration = Duration::from_secs(1);

/// A command that has been checked and recorded.
pub struct NewCommand {
    pub launch: Launch,
    /// What was asked for, as the log has it.
    pub request: String,
    pub timeout: Option<Duration>,
    pub merges_output: bool,
}

/// The main loop's side of the commands.
pub struct Commands {
    shared: Arc<Shared>,
    launcher_pid: Arc<OnceLock<Pid>>,
    /// The launcher has not yet said that it runs.
    awaits_launcher: bool,
}

/// What the commands' threads share.
struct Shared {
    launcher: Option<Channel>,
    surroundings: Surroundings,
    activity: Mutex<Activity>,
    command_ended: Condvar,
}

struct Activity {
    running: usize,
    /// When a command last ended, or else when the sandbox started.
    last_used: Instant,
    /// The total length of the pauses that have ended, and when the present one began.
    paused_for: Duration,
    paused_since: Option<Instant>,
}

/// Counts one command as running until it is dropped.
struct Running(Arc<Shared>);

impl Commands {
    pub fn new(launcher: Option<Channel>, surroundings: Surroundings) -> Self {
        let awaits_launcher = launcher.is_some();
        let activity = Activity {
            running: 0,
            last_used: Instant::now(),
            paused_for: Duration::ZERO,
            paused_since: None,
        };
        let shared =
            Shared { launcher, surroundings, activity: Mutex::new(activity), command_ended: Condvar::new() };
        Self { shared: Arc::new(shared), launcher_pid: Arc::default(), awaits_launcher }
    }

    /// Returns where the launcher's process ID is put, once it runs.
    pub fn launcher_pid(&self) -> Arc<OnceLock<Pid>> {
        Arc::clone(&self.launcher_pid)
    }

    /// Returns the launcher's channel, for as long as its first message has not been read.
    pub fn awaited_launcher(&self) -> Option<BorrowedFd<'_>> {
        self.shared.launcher.as_ref().filter(|_| self.awaits_launcher).map(AsFd::as_fd)
    }

    /// Reads that message. Returns whether the launcher runs.
    pub fn greet_launcher(&mut self) -> bool {
        self.awaits_launcher = false;
        let sender =
            self.shared.launcher.as_ref().and_then(|channel| channel.receive_with_sender::<()>().ok()?.2);
        sender.is_some_and(|pid| self.launcher_pid.set(pid).is_ok())
    }

    pub fn start(&self, command: NewCommand, client: Client) -> io::Result<()> {
        raise_descriptor_limit();
        self.shared.activity().running += 1;
        let running = Running(Arc::clone(&self.shared));
        let thread = std::thread::Builder::new().name("command".into()).stack_size(STACK_BYTES);
        thread.spawn(move || attend::run(&command, client, running)).map(drop)
    }

    pub fn running(&self) -> usize {
        self.shared.activity().running
    }

    /// Returns for how long no command has been running.
    pub fn idle_time(&self) -> Duration {
        let activity = self.shared.activity();
        if activity.running > 0 { Duration::ZERO } else { activity.last_used.elapsed() }
    }

    /// Stops the clocks of the commands' timeouts, or lets them go on.
    pub fn set_paused(&self, is_paused: bool) {
        let mut activity = self.shared.activity();
        let ended = std::mem::replace(&mut activity.paused_since, is_paused.then(Instant::now));
        activity.paused_for += ended.map(|since| since.elapsed()).unwrap_or_default();
    }

    /// Gives the threads a moment to tell their clients. Call it when nothing is left running inside.
    pub fn finish(&self) {
        let shared = &self.shared;
        drop(
            shared.command_ended.wait_timeout_while(shared.activity(), FAREWELL_TIME, |now| now.running > 0),
        );
    }
}

impl Shared {
    fn activity(&self) -> MutexGuard<'_, Activity> {
        self.activity.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns how long the sandbox has been paused in all.
    fn time_paused(&self) -> Duration {
        let activity = self.activity();
        activity.paused_for + activity.paused_since.map(|since| since.elapsed()).unwrap_or_default()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let mut activity = self.0.activity();
        activity.running -= 1;
        activity.last_used = Instant::now();
        self.0.command_ended.notify_all();
    }
}

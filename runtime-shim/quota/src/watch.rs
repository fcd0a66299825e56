//! The thread that reads the meters, and ends or pauses the sandbox.
//!
//! It acts first and reports through a queue, so a terminal or log that blocks cannot delay it.

use std::collections::HashMap;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use aee_plan::{Origin, Quota, Resource};

use crate::pause::{OwnProcesses, Pause};
use crate::tree::ProcessTree;

/// After this many failed readings in a row, a limit no longer counts as enforced.
const MAX_FAILED_READS: u32 = 3;

/// Ends every process of the sandbox.
pub type KillSwitch = Box<dyn Fn() + Send>;

/// Measures the sandbox's use of one resource against its limit.
pub trait Meter: Send {
    fn read(&mut self, tree: &mut ProcessTree) -> MeterReading;

    /// Returns how much was in use at the last reading, in the limit's own unit.
    fn used(&self) -> Option<u64>;

    /// Returns how long to wait before the next reading.
    fn interval(&self) -> Duration {
        Duration::from_millis(250)
    }
}

/// What a meter found, and what must be done about it.
pub enum MeterReading {
    Within,
    /// The kernel has enforced the limit this many times so far, with this effect.
    EnforcedByKernel {
        times: u64,
        effect: &'static str,
    },
    /// The sandbox must be paused until a reading says otherwise.
    Throttle,
    /// The sandbox must end, for this reason.
    Over(String),
    /// Use could not be measured this time, for this reason.
    Unreadable(String),
    /// Use cannot be measured at all.
    Unmeasurable(String),
}

impl MeterReading {
    pub fn over_memory(bytes: u64) -> Self {
        Self::Over(format!("it held {} MiB", bytes.div_ceil(1 << 20)))
    }
}

/// A message for the user and the audit log about what a limit did.
#[derive(Clone, Debug)]
pub struct Notice {
    pub quota: Quota,
    pub origin: Origin,
    pub text: String,
    /// The limit ended the sandbox.
    pub fatal: bool,
}

impl Notice {
    pub(crate) fn reached(quota: Quota, origin: &Origin, effect: &str) -> Self {
        let text = format!("{} was reached, set by {origin}: {effect}", quota.statement());
        Self { quota, origin: origin.clone(), text, fatal: false }
    }
}

/// A limit with its meter, and what earlier readings found.
pub(crate) struct WatchedLimit {
    quota: Quota,
    origin: Origin,
    meter: Box<dyn Meter>,
    /// When the meter is next read.
    due: Instant,
    times: u64,
    /// How many readings in a row have failed.
    failed_reads: u32,
    throttles: bool,
}

impl WatchedLimit {
    pub fn new(quota: Quota, origin: Origin, meter: Box<dyn Meter>) -> Self {
        Self { quota, origin, meter, due: Instant::now(), times: 0, failed_reads: 0, throttles: false }
    }

    fn read(&mut self, tree: &mut ProcessTree) -> Option<Notice> {
        let started = Instant::now();
        let reading = self.meter.read(tree);
        // A large sandbox takes long to measure, so the interval grows to keep that to about a fifth of a
        // CPU.
        self.due = Instant::now()
            + self.meter.interval().max((4 * started.elapsed()).min(Duration::from_millis(500)));
        self.failed_reads = match reading {
            MeterReading::Unreadable(_) => self.failed_reads + 1,
            MeterReading::Unmeasurable(_) => MAX_FAILED_READS,
            _ => 0,
        };
        self.throttles = matches!(reading, MeterReading::Throttle);
        let reached = |effect: &str| Notice::reached(self.quota, &self.origin, effect);
        let (times, effect) = match reading {
            MeterReading::EnforcedByKernel { times, effect } => (times, effect),
            MeterReading::Throttle => (1, "the sandbox is being slowed"),
            MeterReading::Over(reason) => {
                return Some(Notice { fatal: true, ..reached(&format!("{reason}, and was ended")) });
            }
            MeterReading::Unreadable(reason) | MeterReading::Unmeasurable(reason)
                if self.failed_reads == MAX_FAILED_READS =>
            {
                let fatal = !self.origin.optional;
                let rule = format!("{}: {}", self.origin.rule, self.quota.statement());
                let text = match fatal {
                    true => format!(
                        "the sandbox was ended, since a limit can no longer be held: {rule}: {reason}"
                    ),
                    false => format!("unenforced: {rule}: {reason}"),
                };
                return Some(Notice { text, fatal, ..reached("") });
            }
            MeterReading::Within | MeterReading::Unreadable(_) | MeterReading::Unmeasurable(_) => {
                return None;
            }
        };
        let notice = (times > self.times).then(|| reached(effect));
        self.times = self.times.max(times);
        notice
    }
}

/// Asks the thread to pause the sandbox. It answers on the first channel whether every process was stopped,
/// and ends the pause when the second one closes.
type PauseRequest = (Sender<bool>, Receiver<()>);
type LatestUsage = Arc<Mutex<HashMap<Resource, u64>>>;

/// A pause that was requested. The sandbox runs again when this is dropped.
pub struct PauseGuard {
    _release: Sender<()>,
    /// Every process was stopped.
    pub is_whole: bool,
}

/// The supervisor's handle on the thread. Its descriptor is readable when a notice waits.
pub struct Watch {
    pause_requests: Sender<PauseRequest>,
    notices: Receiver<Notice>,
    wakeup_reader: PipeReader,
    thread: JoinHandle<()>,
    /// Some limit is enforced only while this process runs.
    pub needed: bool,
    readings: LatestUsage,
}

impl Watch {
    pub(crate) fn start(
        watched_limits: Vec<WatchedLimit>,
        own: OwnProcesses,
        kill_switch: KillSwitch,
        cgroup: Option<PathBuf>,
        needed: bool,
    ) -> io::Result<Self> {
        let (pause_requests, asked) = mpsc::channel();
        let (queue, notices) = mpsc::channel();
        let (wakeup_reader, wakeup_writer) = io::pipe()?;
        rustix::fs::fcntl_setfl(&wakeup_writer, rustix::fs::OFlags::NONBLOCK)?;
        let tree = ProcessTree::with_launcher(own.init, Arc::clone(&own.launcher));
        let readings = LatestUsage::default();
        let watcher = Watcher {
            watched_limits,
            tree,
            own,
            kill_switch,
            cgroup,
            pause: None,
            queue,
            wakeup_writer,
            readings: Arc::clone(&readings),
        };
        let thread = std::thread::Builder::new().name("limits".into()).spawn(move || watcher.run(&asked))?;
        Ok(Self { pause_requests, notices, wakeup_reader, thread, needed, readings })
    }

    /// Starts a watch with no meters, which can only pause the sandbox.
    pub fn idle(own: OwnProcesses) -> io::Result<Self> {
        Self::start(Vec::new(), own, Box::new(|| {}), None, false)
    }

    pub fn used(&self, resource: Resource) -> Option<u64> {
        self.readings.lock().ok()?.get(&resource).copied()
    }

    /// Returns the notices that are waiting. Call it when the descriptor is readable.
    pub fn take(&mut self) -> Vec<Notice> {
        let _ = self.wakeup_reader.read(&mut [0; 64]);
        self.notices.try_iter().collect()
    }

    /// Pauses the sandbox. Only one guard may exist at a time. No meter is read meanwhile, so this process
    /// may be stopped as well.
    pub fn pause(&self) -> PauseGuard {
        let (still, is_still) = mpsc::channel();
        let (_release, released) = mpsc::channel();
        PauseGuard {
            _release,
            is_whole: self.pause_requests.send((still, released)).is_ok() && is_still.recv() == Ok(true),
        }
    }

    /// Reads each meter a last time, and returns the remaining notices. Call it when the sandbox has ended.
    pub fn finish(self) -> Vec<Notice> {
        drop(self.pause_requests);
        let _ = self.thread.join();
        self.notices.try_iter().collect()
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakeup_reader.as_fd()
    }
}

/// The state of the thread.
struct Watcher {
    watched_limits: Vec<WatchedLimit>,
    tree: ProcessTree,
    own: OwnProcesses,
    kill_switch: KillSwitch,
    cgroup: Option<PathBuf>,
    pause: Option<(Pause, bool)>,
    readings: LatestUsage,
    queue: Sender<Notice>,
    wakeup_writer: PipeWriter,
}

impl Watcher {
    fn run(mut self, asked: &Receiver<PauseRequest>) {
        loop {
            let due = self.watched_limits.iter().map(|watched| watched.due).min();
            match asked
                .recv_timeout(due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now())))
            {
                Ok((still, released)) => {
                    self.set_paused(true);
                    let _ = still.send(self.pause.as_ref().is_some_and(|(_, is_whole)| *is_whole));
                    let _ = released.recv();
                }
                Err(RecvTimeoutError::Timeout) => self.read(false),
                Err(RecvTimeoutError::Disconnected) => return self.read(true),
            }
            self.set_paused(self.watched_limits.iter().any(|watched| watched.throttles));
        }
    }

    fn read(&mut self, last: bool) {
        let now = Instant::now();
        for watched in self.watched_limits.iter_mut().filter(|watched| last || watched.due <= now) {
            let notice = watched.read(&mut self.tree);
            if let (Some(used), Ok(mut readings)) = (watched.meter.used(), self.readings.lock()) {
                readings.insert(watched.quota.resource, used);
            }
            let Some(notice) = notice else { continue };
            let fatal = notice.fatal;
            let _ = self.queue.send(notice);
            let _ = self.wakeup_writer.write(&[0]);
            if fatal {
                (self.kill_switch)();
                return self.watched_limits.clear();
            }
        }
        // An optional limit that has lapsed must not keep the others waiting on a driver that hangs.
        self.watched_limits.retain(|watched| watched.failed_reads < MAX_FAILED_READS);
    }

    fn set_paused(&mut self, paused: bool) {
        if paused != self.pause.is_some() {
            self.pause = paused.then(|| Pause::begin(&self.own, self.cgroup.as_deref()));
        }
    }
}

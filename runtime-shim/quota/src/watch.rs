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
use rustix::process::Pid;

use crate::pause::{Brake, Pause};
use crate::tree::Tree;

/// Failed looks in a row after which a limit no longer counts as held.
const MAX_BLIND: u32 = 3;

/// Ends every process of the sandbox.
pub type KillSwitch = Box<dyn Fn() + Send>;

pub trait Meter: Send {
    fn look(&mut self, tree: &mut Tree) -> Finding;

    /// How much was in use at the last look, in the limit's own unit.
    fn used(&self) -> Option<u64>;

    fn interval(&self) -> Duration {
        Duration::from_millis(250)
    }
}

pub enum Finding {
    Within,
    /// The kernel has held the limit this many times so far, with this effect.
    Held {
        times: u64,
        effect: &'static str,
    },
    /// The sandbox must wait until a look finds otherwise.
    Throttle,
    /// The sandbox must end, for this reason.
    Over(String),
    /// Use could not be measured this time, for this reason.
    Blind(String),
    /// Use cannot be measured at all.
    Lost(String),
}

impl Finding {
    pub fn over_memory(bytes: u64) -> Self {
        Self::Over(format!("it held {} MiB", bytes.div_ceil(1 << 20)))
    }
}

/// Something that a limit did.
#[derive(Clone, Debug)]
pub struct Notice {
    pub quota: Quota,
    pub origin: Origin,
    pub text: String,
    /// It ended the sandbox.
    pub fatal: bool,
}

impl Notice {
    pub(crate) fn reached(quota: Quota, origin: &Origin, effect: &str) -> Self {
        let text = format!("{} was reached, set by {origin}: {effect}", quota.statement());
        Self { quota, origin: origin.clone(), text, fatal: false }
    }
}

pub(crate) struct Gauge {
    quota: Quota,
    origin: Origin,
    meter: Box<dyn Meter>,
    due: Instant,
    times: u64,
    blind: u32,
    throttles: bool,
}

impl Gauge {
    pub fn new(quota: Quota, origin: Origin, meter: Box<dyn Meter>) -> Self {
        Self { quota, origin, meter, due: Instant::now(), times: 0, blind: 0, throttles: false }
    }

    fn read(&mut self, tree: &mut Tree) -> Option<Notice> {
        let started = Instant::now();
        let finding = self.meter.look(tree);
        // A large sandbox takes long to count, and gets at most a fifth of a CPU for it.
        self.due = Instant::now()
            + self.meter.interval().max((4 * started.elapsed()).min(Duration::from_millis(500)));
        self.blind = match finding {
            Finding::Blind(_) => self.blind + 1,
            Finding::Lost(_) => MAX_BLIND,
            _ => 0,
        };
        self.throttles = matches!(finding, Finding::Throttle);
        let reached = |effect: &str| Notice::reached(self.quota, &self.origin, effect);
        let (times, effect) = match finding {
            Finding::Held { times, effect } => (times, effect),
            Finding::Throttle => (1, "the sandbox is being slowed"),
            Finding::Over(reason) => {
                return Some(Notice { fatal: true, ..reached(&format!("{reason}, and was ended")) });
            }
            Finding::Blind(reason) | Finding::Lost(reason) if self.blind == MAX_BLIND => {
                let (fatal, rule) =
                    (!self.origin.optional, format!("{}: {}", self.origin.rule, self.quota.statement()));
                let text = match fatal {
                    true => format!(
                        "the sandbox was ended, since a limit can no longer be held: {rule}: {reason}"
                    ),
                    false => format!("unenforced: {rule}: {reason}"),
                };
                return Some(Notice { text, fatal, ..reached("") });
            }
            Finding::Within | Finding::Blind(_) | Finding::Lost(_) => return None,
        };
        let notice = (times > self.times).then(|| reached(effect));
        self.times = self.times.max(times);
        notice
    }
}

/// Pauses the sandbox, answers on the first channel, and lets it go when the second closes.
type Sleep = (Sender<bool>, Receiver<()>);
type PathVariants = Arc<Mutex<HashMap<Resource, u64>>>;

/// The sandbox runs again when this is dropped.
pub struct PauseGuard {
    _release: Sender<()>,
    /// Every process was stopped.
    pub is_whole: bool,
}

pub struct Watch {
    sleeps: Sender<Sleep>,
    notices: Receiver<Notice>,
    bell: PipeReader,
    thread: JoinHandle<()>,
    /// Some limit holds only while this process runs.
    pub needed: bool,
    readings: PathVariants,
}

impl Watch {
    pub(crate) fn start(
        gauges: Vec<Gauge>,
        (init, brake): (Pid, Brake),
        kill_switch: KillSwitch,
        cgroup: Option<PathBuf>,
        needed: bool,
    ) -> io::Result<Self> {
        let ((sleeps, asked), (queue, notices), (bell, ringer)) =
            (mpsc::channel(), mpsc::channel(), io::pipe()?);
        rustix::fs::fcntl_setfl(&ringer, rustix::fs::OFlags::NONBLOCK)?;
        let (tree, readings) = (Tree::new(init), PathVariants::default());
        let watcher = Watcher {
            gauges,
            tree,
            init,
            brake,
            kill_switch,
            cgroup,
            pause: None,
            queue,
            ringer,
            readings: Arc::clone(&readings),
        };
        let thread = std::thread::Builder::new().name("limits".into()).spawn(move || watcher.run(&asked))?;
        Ok(Self { sleeps, notices, bell, thread, needed, readings })
    }

    /// One that can only pause.
    pub fn idle(init: Pid, brake: Brake) -> io::Result<Self> {
        Self::start(Vec::new(), (init, brake), Box::new(|| {}), None, false)
    }

    pub fn used(&self, resource: Resource) -> Option<u64> {
        self.readings.lock().ok()?.get(&resource).copied()
    }

    /// Call when this can be read.
    pub fn take(&mut self) -> Vec<Notice> {
        let _ = self.bell.read(&mut [0; 64]);
        self.notices.try_iter().collect()
    }

    /// One at a time. No meter is read meanwhile, so this process may be stopped as well.
    pub fn pause(&self) -> PauseGuard {
        let ((still, is_still), (_release, released)) = (mpsc::channel(), mpsc::channel());
        PauseGuard {
            _release,
            is_whole: self.sleeps.send((still, released)).is_ok() && is_still.recv() == Ok(true),
        }
    }

    /// Call when the sandbox has ended. Takes a last look.
    pub fn finish(self) -> Vec<Notice> {
        drop(self.sleeps);
        let _ = self.thread.join();
        self.notices.try_iter().collect()
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

struct Watcher {
    gauges: Vec<Gauge>,
    tree: Tree,
    init: Pid,
    brake: Brake,
    kill_switch: KillSwitch,
    cgroup: Option<PathBuf>,
    pause: Option<(Pause, bool)>,
    readings: PathVariants,
    queue: Sender<Notice>,
    ringer: PipeWriter,
}

impl Watcher {
    fn run(mut self, asked: &Receiver<Sleep>) {
        loop {
            let due = self.gauges.iter().map(|gauge| gauge.due).min();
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
            self.set_paused(self.gauges.iter().any(|gauge| gauge.throttles));
        }
    }

    fn read(&mut self, last: bool) {
        let now = Instant::now();
        for gauge in self.gauges.iter_mut().filter(|gauge| last || gauge.due <= now) {
            let notice = gauge.read(&mut self.tree);
            if let (Some(used), Ok(mut readings)) = (gauge.meter.used(), self.readings.lock()) {
                readings.insert(gauge.quota.resource, used);
            }
            let Some(notice) = notice else { continue };
            let fatal = notice.fatal;
            let _ = self.queue.send(notice);
            let _ = self.ringer.write(&[0]);
            if fatal {
                (self.kill_switch)();
                return self.gauges.clear();
            }
        }
        // An optional limit that has lapsed must not keep the others waiting on a driver that hangs.
        self.gauges.retain(|gauge| gauge.blind < MAX_BLIND);
    }

    fn set_paused(&mut self, paused: bool) {
        if paused != self.pause.is_some() {
            self.pause = paused.then(|| Pause::begin(self.init, self.cgroup.as_deref(), &self.brake));
        }
    }
}

//! The threads that receive calls. A call that blocks, as on a named pipe, holds up no other.
//!
//! Init's own thread inspects the workers for as long as calls arrive. It starts more when all are stuck, and
//! interrupts one whose caller has a signal or is gone. An idle sandbox wakes nothing.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use aee_sys::{Call, Notifications, ThreadInterrupter};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::caller::Caller;
use crate::{drop_capabilities, lock};

const INSPECTION_INTERVAL: Duration = Duration::from_millis(5);
/// The interval while calls are still waiting but no new one has arrived.
const SLOW_INSPECTION_INTERVAL: Duration = Duration::from_millis(25);
const MAX_WORKERS: usize = 1024;
const STACK_BYTES: usize = 512 << 10;

type Serve = Box<dyn Fn(&Caller<'_>, &Worker) + Send + Sync>;

/// Returns how many workers stay when idle. The kernel wakes every idle worker for each call, so more of them
/// would slow each call down.
pub fn lasting_workers() -> usize {
    2
}

/// The workers, as init's own thread sees them.
pub struct Pool {
    shared: Arc<PoolState>,
    /// Each worker, the ID of the call that it had at the last inspection, and whether its caller had a
    /// signal then.
    workers: Vec<(Weak<Worker>, Option<u64>, bool)>,
    is_started: bool,
    next_inspection: Option<Instant>,
}

struct PoolState {
    listener: Arc<Notifications>,
    serve: Serve,
    /// An eventfd that wakes init's own thread.
    wakeup: Arc<OwnedFd>,
    /// Whether a call has arrived since the last inspection.
    has_new_call: AtomicBool,
    /// Whether an inspection is due anyway, so that a worker need not wake init's thread.
    is_watched: AtomicBool,
    idle: AtomicUsize,
}

/// One thread of the pool. Handlers use it to make calls that may block.
#[derive(Default)]
pub struct Worker(Mutex<WorkerTask>);

#[derive(Default)]
struct WorkerTask {
    call: Option<Call>,
    /// This is set while the worker is in a wait that may be interrupted.
    thread: Option<ThreadInterrupter>,
    was_interrupted: bool,
}

impl Worker {
    /// Makes a system call that may wait for long. It fails with `EINTR` if the caller has a signal or is
    /// gone.
    pub fn interruptibly<T>(&self, call: impl FnOnce() -> T) -> T {
        thread_local!(static OWN: Option<ThreadInterrupter> = ThreadInterrupter::new().ok());
        lock(&self.0).thread = OWN.with(|own| *own);
        let result = call();
        let mut task = lock(&self.0);
        task.thread = None;
        if std::mem::take(&mut task.was_interrupted) {
            // The signal may have come too late for the call. It must not fail the next one.
            std::thread::yield_now();
        }
        result
    }
}

impl Pool {
    pub fn new(listener: Arc<Notifications>, wakeup: Arc<OwnedFd>, serve: Serve) -> Self {
        let shared = Arc::new(PoolState {
            listener,
            serve,
            wakeup,
            has_new_call: AtomicBool::new(false),
            is_watched: AtomicBool::new(false),
            idle: AtomicUsize::new(0),
        });
        Self { shared, workers: Vec::new(), is_started: false, next_inspection: None }
    }

    pub fn listener(&self) -> &Arc<Notifications> {
        &self.shared.listener
    }

    /// Returns how long init may sleep before it must call `pump`.
    pub fn next_inspection(&self) -> Option<Duration> {
        self.next_inspection.map(|time| time.saturating_duration_since(Instant::now()))
    }

    pub fn start(&mut self) -> io::Result<()> {
        self.is_started = true;
        for _ in 0..lasting_workers() {
            self.add_worker()?;
        }
        Ok(())
    }

    /// Starts or inspects the workers, whichever is due. `is_ready` says whether our descriptor can be read.
    pub fn pump(&mut self, is_ready: bool) -> io::Result<()> {
        if is_ready && !self.is_started {
            // The listener is also ready once the last process has ended.
            self.is_started = true;
            return if self.shared.has(PollFlags::IN) { self.start() } else { Ok(()) };
        }
        if is_ready {
            let _ = rustix::io::read(&self.shared.wakeup, &mut [0; 8]);
            self.next_inspection.get_or_insert(Instant::now() + INSPECTION_INTERVAL);
        }
        if self.next_inspection.is_some_and(|time| time <= Instant::now()) {
            self.inspect_workers();
        }
        Ok(())
    }

    fn inspect_workers(&mut self) {
        let mut stuck = 0;
        let mut busy = 0;
        let listener = &self.shared.listener;
        self.workers.retain_mut(|(worker, last_call, had_signal)| {
            let Some(worker) = worker.upgrade() else { return false };
            let mut task = lock(&worker.0);
            let is_stuck = std::mem::replace(last_call, task.call.map(|call| call.id)) == *last_call
                && task.call.is_some();
            stuck += usize::from(is_stuck);
            busy += usize::from(task.call.is_some());
            let waiting = task.call.filter(|_| is_stuck && task.thread.is_some());
            let has_signal = waiting
                .is_some_and(|call| !listener.is_waiting(&call) || Caller::new(listener, call).has_signal());
            // A signal for a whole process may yet go to another of its threads, so it must be seen twice.
            if std::mem::replace(had_signal, has_signal) && has_signal {
                task.was_interrupted = true;
                if let Some(thread) = task.thread {
                    thread.interrupt();
                }
            }
            true
        });
        // Many may be about to wait, as when a pool of jobs opens its pipes.
        let more = if stuck == self.workers.len() { stuck.max(lasting_workers()) } else { 0 };
        for _ in 0..more.min(MAX_WORKERS - self.workers.len()) {
            // If a thread cannot be started, calls wait until the next inspection.
            let _ = self.add_worker();
        }
        self.shared.is_watched.store(false, Ordering::SeqCst);
        let has_new_call = self.shared.has_new_call.swap(false, Ordering::SeqCst);
        self.next_inspection = (has_new_call || busy > 0).then(|| {
            Instant::now() + if has_new_call { INSPECTION_INTERVAL } else { SLOW_INSPECTION_INTERVAL }
        });
        self.shared.is_watched.fetch_or(self.next_inspection.is_some(), Ordering::SeqCst);
    }

    fn add_worker(&mut self) -> io::Result<()> {
        let shared = Arc::clone(&self.shared);
        let worker = Arc::new(Worker::default());
        let weak = Arc::downgrade(&worker);
        std::thread::Builder::new()
            .name("aee-broker".into())
            .stack_size(STACK_BYTES)
            .spawn(move || shared.work(&worker))?;
        self.workers.push((weak, None, false));
        Ok(())
    }
}

impl AsFd for Pool {
    /// The workers are started by the first call, so a sandbox that makes none has none.
    fn as_fd(&self) -> BorrowedFd<'_> {
        if self.is_started { self.shared.wakeup.as_fd() } else { self.shared.listener.as_fd() }
    }
}

impl PoolState {
    fn has(&self, event: PollFlags) -> bool {
        let mut polled = [PollFd::new(&*self.listener, PollFlags::IN)];
        poll(&mut polled, Some(&Timespec::default())).is_ok()
            && polled.iter().any(|fd| fd.revents().contains(event))
    }

    fn work(&self, worker: &Worker) {
        // A worker with more rights than its callers must not answer them.
        if drop_capabilities().is_err() {
            aee_sys::exit(1);
        }
        loop {
            self.idle.fetch_add(1, Ordering::Relaxed);
            let received = self.listener.receive();
            self.idle.fetch_sub(1, Ordering::Relaxed);
            let call = match received {
                Ok(call) => call,
                Err(_) if self.has(PollFlags::HUP) => return,
                Err(_) => continue,
            };
            lock(&worker.0).call = Some(call);
            self.has_new_call.store(true, Ordering::SeqCst);
            if !self.is_watched.swap(true, Ordering::SeqCst) {
                let _ = rustix::io::write(&self.wakeup, &1u64.to_ne_bytes());
            }
            (self.serve)(&Caller::new(&self.listener, call), worker);
            lock(&worker.0).call = None;
            if self.idle.load(Ordering::Relaxed) >= lasting_workers() {
                return;
            }
        }
    }
}

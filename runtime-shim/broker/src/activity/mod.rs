//! Collects the programs that a sandbox starts and the files that it changes, for the audit log.
//!
//! The tracer reports programs, and the file handlers report changes. Each event is queued, and is sent to
//! the supervisor once its caller is running again. No caller ever waits for the log.

mod events;
mod outbox;
mod programs;
mod repeats;

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::fs::FileType;
use rustix::process::{Pid, WaitStatus};

pub use self::events::{ActivityEvent, EntryType, FileChange, Gap, ProgramId, TimedEvent};
use self::outbox::Outbox;
use self::programs::Programs;
pub use self::programs::StartedProgram;
use self::repeats::Repeats;
use crate::lock;

/// A shell reports this plus the signal's number for a process that a signal ended.
const SIGNAL_BASE: i32 = 128;

/// Init's side of the record of activity. The tracer and all workers share it.
pub struct ActivityRecorder(Mutex<Collected>);

struct Collected {
    outbox: Outbox,
    programs: Programs,
    repeats: Repeats,
    gaps: Vec<Gap>,
}

fn id(thread: Pid) -> u32 {
    thread.as_raw_pid().cast_unsigned()
}

impl ActivityRecorder {
    pub fn new(supervisor: UnixStream) -> Self {
        Self(Mutex::new(Collected {
            outbox: Outbox::new(supervisor),
            programs: Programs::default(),
            repeats: Repeats::default(),
            gaps: Vec::new(),
        }))
    }

    /// Notes a process that init has begun to trace, and that runs no program of the sandbox's yet.
    pub fn adopted(&self, process: Pid) {
        lock(&self.0).programs.adopt(id(process));
    }

    pub fn forked(&self, parent: Pid, child: Pid) {
        lock(&self.0).programs.inherit(id(parent), id(child));
    }

    /// Records the program that `process` is about to run. `former` is the thread that called `execve`.
    pub fn executed(&self, process: Pid, former: Pid, started: StartedProgram) {
        let Collected { outbox, programs, .. } = &mut *lock(&self.0);
        let StartedProgram { path, words, is_cut } = started;
        let parent = programs.of_thread(id(former));
        let program = programs.next_id(id(process));
        let is_sent = outbox.offer(ActivityEvent::Started { program, parent, path, words, is_cut });
        programs.start(program, is_sent, parent);
    }

    /// Records the end of the program that `thread` started, if it started one.
    pub fn ended(&self, thread: Pid, status: WaitStatus) {
        let signalled = || status.terminating_signal().map(|signal| SIGNAL_BASE + signal);
        let Some(status) = status.exit_status().or_else(signalled) else { return };
        let Collected { outbox, programs, .. } = &mut *lock(&self.0);
        match programs.remove(id(thread)) {
            Some(true) => outbox.push(ActivityEvent::Ended { pid: id(thread), status: status as u8 }),
            Some(false) => outbox.omit(),
            None => {}
        }
    }

    /// Drops what is known about a thread that has ended, or that is no longer traced.
    pub fn forget(&self, thread: Pid) {
        lock(&self.0).programs.remove(id(thread));
    }

    /// Records a change that `thread` has made at `path`. Devices, /proc and files with no path are left out.
    pub fn changed(&self, thread: u32, change: FileChange, path: &Path, kind: FileType) {
        let Some(kind) = EntryType::of(kind).filter(|_| path.is_absolute() && !path.starts_with("/proc"))
        else {
            return;
        };
        let Collected { outbox, programs, repeats, .. } = &mut *lock(&self.0);
        let actor = programs.of_thread(thread);
        let is_repeat = match change {
            FileChange::Created | FileChange::Updated => repeats.note(path, actor, Instant::now()),
            FileChange::Renamed(_) if kind == EntryType::Directory => {
                repeats.forget_all();
                false
            }
            FileChange::Renamed(_) | FileChange::Deleted => false,
        };
        if !is_repeat || change != FileChange::Updated {
            outbox.offer(ActivityEvent::File {
                actor,
                change,
                path: path.to_string_lossy().into_owned(),
                kind,
            });
        }
    }

    /// Has the next change to any file recorded, even if it repeats one.
    pub fn forget_repeats(&self) {
        lock(&self.0).repeats.forget_all();
    }

    /// Records, once in a run, that something cannot be recorded.
    pub fn note_gap(&self, gap: Gap) {
        let Collected { outbox, gaps, .. } = &mut *lock(&self.0);
        if !gaps.contains(&gap) {
            gaps.push(gap);
            outbox.push(ActivityEvent::Gap(gap));
        }
    }

    /// Sends as much of the queue as the supervisor has room for.
    pub fn flush(&self) {
        lock(&self.0).outbox.flush();
    }

    /// Returns how long init may sleep before it must call `flush`.
    pub fn next_flush(&self) -> Option<Duration> {
        lock(&self.0).outbox.next_flush()
    }

    /// Sends all that is left, and says that nothing follows.
    pub fn finish(&self) {
        lock(&self.0).outbox.finish();
    }
}

//! Writes the programs and the changes of files that init reports to the audit log, on a thread of its own.

use std::io::{self, BufRead, BufReader};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::JoinHandle;

use aee_audit::{
    Action, ActivityLog, Audit, ChangedFile, ControlActivity, Decision, FileActivity, FileType, ProgramRef,
    ProgramStart,
};
use aee_broker::{ActivityEvent, EntryType, FileChange, Gap, ProgramId, TimedEvent};
use aee_gateway::Secrets;
use aee_output::say;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Events gather for this long, so that init wakes nobody by sending one.
const BATCH_TIME: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// The thread that writes a run's activity.
pub struct ActivityWriter {
    init: Arc<UnixStream>,
    thread: JoinHandle<()>,
}

impl ActivityWriter {
    pub fn start(init: UnixStream, audit: Arc<Audit>, secrets: Arc<Secrets>) -> io::Result<Self> {
        let init = Arc::new(init);
        let events = Arc::clone(&init);
        let write = move || write_events(&events, &audit, &secrets);
        Ok(Self { init, thread: std::thread::Builder::new().name("activity".into()).spawn(write)? })
    }

    /// Returns once all that init has sent is in the log. Call it when init has ended.
    pub fn finish(self) {
        // A process that init forked may still hold the other end.
        let _ = self.init.shutdown(Shutdown::Read);
        let _ = self.thread.join();
    }
}

/// Tells the user and the log that some activity is not recorded.
pub fn announce_gap(audit: &Audit, message: &str) {
    say(message);
    record_gap(audit, message);
}

fn record_gap(audit: &Audit, message: &str) {
    let decision = Decision { action: Action::Observed, request: "record".to_owned(), rule: None, message };
    audit.control(ControlActivity::Gap, &decision, None);
}

fn write_events(init: &UnixStream, audit: &Audit, secrets: &Secrets) {
    let Some(mut log) = audit.log.as_ref().map(ActivityLog::new) else { return };
    let mut events = BufReader::new(init);
    let mut line = Vec::new();
    while events.read_until(b'\n', &mut line).is_ok() {
        let Ok(TimedEvent { time, event }) = serde_json::from_slice(&line) else { break };
        line.clear();
        log.secrets = secrets.values();
        match event {
            ActivityEvent::Started { program, parent, path, words, is_cut } => {
                let (program, parent) = (program_ref(program), parent.map(program_ref));
                log.program_started(
                    time,
                    &ProgramStart { program, parent, path: &path, words: &words, is_cut },
                );
            }
            ActivityEvent::Ended { pid, status } => log.program_ended(time, pid, status),
            ActivityEvent::File { actor, change, path, kind } => {
                let (activity, new_path) = file_activity(&change);
                let (actor, kind) = (actor.map(program_ref), file_type(kind));
                log.file_changed(time, &ChangedFile { actor, activity, path: &path, new_path, kind });
            }
            ActivityEvent::Omitted(count) => log.count_omitted(count),
            ActivityEvent::Gap(gap) => announce_gap(audit, describe(gap)),
            ActivityEvent::Finished => return,
        }
        if events.buffer().is_empty() && rustix::io::ioctl_fionread(init) == Ok(0) {
            // Only the end of the stream cuts this wait short.
            let _ = poll(&mut [PollFd::new(init, PollFlags::RDHUP)], Some(&BATCH_TIME));
        }
    }
    record_gap(
        audit,
        "the sandbox's init did not finish its report, so the last programs and files may be missing",
    );
}

fn describe(gap: Gap) -> &'static str {
    match gap {
        Gap::TracingRefused => {
            "the log will name no programs, since this host does not let aee trace the command"
        }
        Gap::Debugged => {
            "the log will lack the programs that run under a debugger, since a process has only one tracer"
        }
    }
}

fn program_ref(ProgramId { pid, uid }: ProgramId) -> ProgramRef {
    ProgramRef { pid, uid }
}

fn file_activity(change: &FileChange) -> (FileActivity, Option<&str>) {
    match change {
        FileChange::Created => (FileActivity::Create, None),
        FileChange::Updated => (FileActivity::Update, None),
        FileChange::Deleted => (FileActivity::Delete, None),
        FileChange::Renamed(path) => (FileActivity::Rename, Some(path)),
    }
}

fn file_type(kind: EntryType) -> FileType {
    match kind {
        EntryType::File => FileType::Regular,
        EntryType::Directory => FileType::Folder,
        EntryType::Link => FileType::SymbolicLink,
        EntryType::Pipe => FileType::NamedPipe,
        EntryType::Socket => FileType::LocalSocket,
    }
}

//! Traces the sandbox's threads, so that a signal never fails a brokered call with `EINTR`.
//!
//! The kernel gives up a call that the broker has not received yet when a signal arrives, and no flag of
//! seccomp's prevents that. At the signal's delivery, the tracer has the call start again after the handler.
//! It also sees each program before its first instruction, and each thread before it runs. It stops a thread
//! at a system call only to redirect that one.
//!
//! Where the host forbids tracing, the sandbox runs without it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use aee_confine::ChildEvent;
use aee_plan::CommandRule;
use aee_sys::{Answer, Call, Notifications, Resume, SYSCALL_STOP, Tracee};
use foldhash::{HashMap, HashSet};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, WaitOptions, kill_process, wait, waitid};

use super::Dispatcher;
use super::redirections::{PendingRedirection, Redirection};
use super::restarts::{ERESTARTNOINTR, result_after_signal};
use crate::activity::{Gap, StartedProgram};
use crate::caller::Caller;
use crate::commands::{Admission, CommandGate, PathView, read_command, refuse};
use crate::{CONTINUE, Reply, lock};

/// `PTRACE_EVENT_FORK`, `PTRACE_EVENT_VFORK` and `PTRACE_EVENT_CLONE`. A stop with no event is for a signal.
const FORK_EVENTS: std::ops::RangeInclusive<i32> = 1..=3;
const PTRACE_EVENT_EXEC: i32 = 4;
const PTRACE_EVENT_STOP: i32 = 128;
const NO_EVENT: i32 = 0;
/// The event lies this many bits up in a wait status.
const EVENT_SHIFT: u32 = 16;

/// A debugger starts to trace with one of these three requests.
const PTRACE_TRACEME: u64 = 0;
const PTRACE_ATTACH: u64 = 16;
const PTRACE_SEIZE: u64 = 0x4206;

/// The state that the workers share with the tracer. Only init's own thread can use ptrace, so they queue
/// their requests here.
pub struct SharedTracer {
    /// An eventfd that wakes init's own thread.
    pub wakeup: Arc<OwnedFd>,
    threads: Mutex<HashSet<Tracee>>,
    /// The threads that a debugger wants to trace, each with its `ptrace` call.
    wanted: Mutex<Vec<(Tracee, Call)>>,
    /// The redirections that the tracer has not taken up yet.
    to_redirect: Mutex<Vec<PendingRedirection>>,
    /// The redirections that it has taken up, by thread.
    redirected: Mutex<HashMap<Tracee, PendingRedirection>>,
}

/// Handles the stops and exits of the sandbox's threads, on init's own thread.
pub struct Tracer {
    pub shared: Arc<SharedTracer>,
    pub commands: CommandGate,
    /// The tracees to detach from at their next stop, with the `ptrace` calls that wait for that.
    detaching: HashMap<Tracee, Vec<Call>>,
    /// New threads that stopped before their parents did.
    early: HashSet<Tracee>,
    /// While the sandbox is paused, this holds the threads that have stopped and how to resume each.
    paused: Option<Vec<(Tracee, Resume)>>,
    /// The tracees that job control has stopped.
    suspended: HashSet<Tracee>,
}

fn tracee(thread: u32) -> Option<Tracee> {
    Pid::from_raw(thread.cast_signed().max(0)).map(Tracee)
}

impl SharedTracer {
    pub fn is_tracing(&self, thread: u32) -> bool {
        tracee(thread).is_some_and(|thread| lock(&self.threads).contains(&thread))
    }

    /// Asks the tracer to redirect the call, and leaves the answer to it.
    pub fn redirect(&self, call: Call, redirection: Redirection) -> Reply {
        lock(&self.to_redirect).push(PendingRedirection { call, redirection, has_started: false });
        self.wake_tracer()
    }

    /// Returns whether the tracer has put the real path into this call, so that it may continue.
    pub fn has_redirected(&self, call: &Call) -> bool {
        let is_this =
            |under_way: &PendingRedirection| under_way.has_started && under_way.call.number == call.number;
        tracee(call.thread).is_some_and(|thread| lock(&self.redirected).get(&thread).is_some_and(is_this))
    }

    fn wake_tracer(&self) -> Reply {
        rustix::io::write(&self.wakeup, &1u64.to_ne_bytes()).map(|_| None)
    }

    /// Serves `ptrace`. A thread can have only one tracer, so ours detaches from one that a debugger asks
    /// for.
    pub fn make_way_for(&self, caller: &Caller<'_>) -> Reply {
        let wanted = match caller.arg(0) {
            PTRACE_TRACEME => caller.call.thread,
            PTRACE_ATTACH | PTRACE_SEIZE => caller.arg(1) as u32,
            _ => return CONTINUE,
        };
        let Some(thread) = tracee(wanted).filter(|_| self.is_tracing(wanted)) else { return CONTINUE };
        lock(&self.wanted).push((thread, caller.call));
        self.wake_tracer()
    }
}

impl Tracer {
    /// Attaches to the command. With no command, the tracer only waits for init's children.
    pub fn new(command: Option<Pid>, stops_at_exec: bool, rules: Vec<CommandRule>) -> io::Result<Self> {
        let wakeup = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let threads = command.map(Tracee).filter(|command| command.seize(stops_at_exec).is_ok());
        let shared = Arc::new(SharedTracer {
            wakeup,
            threads: Mutex::new(threads.into_iter().collect()),
            wanted: Mutex::default(),
            to_redirect: Mutex::default(),
            redirected: Mutex::default(),
        });
        Ok(Self {
            shared,
            commands: CommandGate::new(rules),
            detaching: HashMap::default(),
            early: HashSet::default(),
            paused: None,
            suspended: HashSet::default(),
        })
    }

    /// Takes up what the workers have asked for.
    pub fn serve_workers(&mut self, listener: &Notifications) {
        for under_way in std::mem::take(&mut *lock(&self.shared.to_redirect)) {
            let call = under_way.call;
            match tracee(call.thread)
                .filter(|thread| listener.is_waiting(&call) && thread.interrupt().is_ok())
            {
                Some(thread) => {
                    lock(&self.shared.redirected).insert(thread, under_way);
                    restart_call(listener, &call);
                }
                None => drop(listener.answer(&call, Answer::Fail(Errno::ACCESS))),
            }
        }
        for (thread, call) in std::mem::take(&mut *lock(&self.shared.wanted)) {
            if thread.interrupt().is_err() {
                lock(&self.shared.threads).remove(&thread);
                let _ = listener.answer(&call, Answer::GoOn);
            } else if Some(thread) == tracee(call.thread) {
                self.detaching.entry(thread).or_default();
                restart_call(listener, &call);
            } else {
                self.detaching.entry(thread).or_default().push(call);
            }
        }
    }

    /// Pauses every tracee, or resumes them all.
    pub fn hold_still(&mut self, is_held: bool) {
        if is_held {
            self.paused.get_or_insert_default();
            for thread in lock(&self.shared.threads).iter() {
                let _ = thread.interrupt();
            }
        } else {
            for (thread, how) in self.paused.take().into_iter().flatten() {
                let _ = thread.resume(how);
            }
        }
    }

    /// Takes the next stop or exit of a child or a traced thread, if there is one.
    pub fn next_change(
        &mut self,
        broker: &Dispatcher,
        listener: Option<&Arc<Notifications>>,
    ) -> Option<ChildEvent> {
        if let Some(files) = broker.files.as_ref().filter(|files| files.has_staged()) {
            // A parent hears of an exit once we have. By then, what the child wrote must be in its place.
            let peek = WaitIdOptions::EXITED
                | WaitIdOptions::STOPPED
                | WaitIdOptions::NOHANG
                | WaitIdOptions::NOWAIT;
            waitid(WaitId::All, peek).ok()??;
            files.publish_finished();
        }
        let (pid, status) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED).ok()??;
        let thread = Tracee(pid);
        let event = status.as_raw() >> EVENT_SHIFT;
        let Some(signal) = status.stopping_signal() else {
            if let Some(activity) = &broker.activity {
                activity.ended(pid, status);
            }
            self.forget(thread, broker, listener);
            return Some(ChildEvent::Ended(pid, status));
        };
        let is_known = lock(&self.shared.threads).contains(&thread);
        let is_job_control =
            [Signal::STOP, Signal::TSTP, Signal::TTIN, Signal::TTOU].map(Signal::as_raw).contains(&signal);
        let how = match event {
            NO_EVENT if !is_known => return Some(ChildEvent::Stopped(pid)),
            NO_EVENT if signal == SYSCALL_STOP => {
                let mut redirected = lock(&self.shared.redirected);
                if redirected.get_mut(&thread).map(|under_way| under_way.advance(thread)) != Some(Ok(true)) {
                    redirected.remove(&thread);
                }
                Resume::Run(0)
            }
            NO_EVENT => {
                let _ = thread.rewrite_result(|call| result_after_signal(broker, thread, call));
                Resume::Run(signal)
            }
            PTRACE_EVENT_STOP if is_job_control => Resume::Listen,
            // Its parent's stop says which Landlock rules it has inherited.
            PTRACE_EVENT_STOP
                if !is_known && broker.files.as_ref().is_some_and(|files| files.domains.any_exist()) =>
            {
                self.early.insert(thread);
                return Some(ChildEvent::Nothing);
            }
            PTRACE_EVENT_EXEC if self.executed(thread, broker, listener) => {
                lock(&self.shared.threads).insert(thread);
                return Some(ChildEvent::Nothing);
            }
            _ => Resume::Run(0),
        };
        if let Some(child) = FORK_EVENTS.contains(&event).then(|| thread.other_thread()).flatten() {
            self.forked(thread, child, broker, listener);
        }
        lock(&self.shared.threads).insert(thread);
        let is_newly_suspended = matches!(how, Resume::Listen) && self.suspended.insert(thread);
        if !matches!(how, Resume::Listen) {
            self.suspended.remove(&thread);
        }
        self.resume(thread, how, broker, listener);
        Some(if is_newly_suspended { ChildEvent::Stopped(pid) } else { ChildEvent::Nothing })
    }

    fn forked(
        &mut self,
        parent: Tracee,
        child: Tracee,
        broker: &Dispatcher,
        listener: Option<&Arc<Notifications>>,
    ) {
        if let Some(files) = &broker.files {
            files.domains.inherit(parent.0, child.0);
        }
        if let Some(activity) = &broker.activity {
            activity.forked(parent.0, child.0);
        }
        lock(&self.shared.threads).insert(child);
        if self.early.remove(&child) {
            self.resume(child, Resume::Run(0), broker, listener);
        }
    }

    /// Judges the program that `execve` really started, and kills it if it is denied. The broker could only
    /// look at that call and let it continue. Returns whether a rule on commands holds the thread for now.
    fn executed(
        &mut self,
        thread: Tracee,
        broker: &Dispatcher,
        listener: Option<&Arc<Notifications>>,
    ) -> bool {
        let former = thread.other_thread().unwrap_or(thread);
        let under_way = lock(&self.shared.redirected).remove(&former);
        lock(&self.shared.redirected).remove(&thread);
        let is_whole = under_way.as_ref().is_none_or(|under_way| under_way.finish_execution(thread).is_ok());
        let may_run = is_whole && broker.files.as_ref().is_none_or(|files| files.may_run(thread.0));
        let mut is_held = false;
        if may_run {
            let record = broker.activity.as_ref().map(|_| {
                let mut started = StartedProgram::read(thread.0, |real| broker.shown_path(real));
                if let Some((interpreter, script)) = under_way.as_ref().and_then(PendingRedirection::script) {
                    started.insert_interpreter(interpreter, script);
                }
                started
            });
            let read =
                || read_command(thread.0, under_way.as_ref().and_then(PendingRedirection::program), broker);
            match self.commands.admit(thread, read, record, &broker.supervisor) {
                Some(admission) => carry_out(admission, thread, former, broker),
                None => is_held = true,
            }
        }
        if former != thread {
            if let Some(files) = &broker.files {
                files.domains.inherit(former.0, thread.0);
            }
            self.forget(former, broker, listener);
        }
        if !may_run {
            let _ = kill_process(thread.0, Signal::KILL);
        }
        is_held
    }

    /// Resumes the processes that a rule on commands held, and that have their verdict.
    pub fn release_decided(&mut self, broker: &Dispatcher, listener: Option<&Arc<Notifications>>) {
        for (thread, admission) in self.commands.take_decided() {
            carry_out(admission, thread, thread, broker);
            self.resume(thread, Resume::Run(0), broker, listener);
            broker.flush_activity();
        }
    }

    fn resume(
        &mut self,
        thread: Tracee,
        how: Resume,
        broker: &Dispatcher,
        listener: Option<&Arc<Notifications>>,
    ) {
        let how = match how {
            Resume::Run(signal) if lock(&self.shared.redirected).contains_key(&thread) => {
                Resume::RunToSyscall(signal)
            }
            how => how,
        };
        match &mut self.paused {
            Some(paused) => paused.push((thread, how)),
            None if self.detaching.contains_key(&thread) && !matches!(how, Resume::RunToSyscall(_)) => {
                let _ = thread.resume(Resume::Detach(if let Resume::Run(signal) = how { signal } else { 0 }));
                if let Some(activity) = &broker.activity {
                    activity.note_gap(Gap::Debugged);
                }
                self.forget(thread, broker, listener);
            }
            None => drop(thread.resume(how)),
        }
    }

    fn forget(&mut self, thread: Tracee, broker: &Dispatcher, listener: Option<&Arc<Notifications>>) {
        lock(&self.shared.threads).remove(&thread);
        lock(&self.shared.redirected).remove(&thread);
        self.early.remove(&thread);
        self.commands.forget(thread);
        self.suspended.remove(&thread);
        if let Some(files) = &broker.files {
            files.forget(thread.0);
        }
        if let Some(activity) = &broker.activity {
            activity.forget(thread.0);
        }
        for call in self.detaching.remove(&thread).into_iter().flatten() {
            let _ = listener.map(|listener| listener.answer(&call, Answer::GoOn));
        }
    }
}

/// Records the start of a program that may run, and replaces one that may not. `former` is the thread that
/// called `execve`.
fn carry_out(admission: Admission, thread: Tracee, former: Tracee, broker: &Dispatcher) {
    match admission {
        Admission::Runs(record) => {
            if let Some((activity, started)) = broker.activity.as_ref().zip(record) {
                activity.executed(thread.0, former.0, started);
            }
        }
        Admission::Refused(line) => refuse(thread, &line),
    }
}

/// Has the kernel restart the call. A thread cannot enter a ptrace stop while it waits for our answer.
fn restart_call(listener: &Notifications, call: &Call) {
    let _ = listener.answer(call, Answer::Fail(Errno::from_raw_os_error(-ERESTARTNOINTR as i32)));
}

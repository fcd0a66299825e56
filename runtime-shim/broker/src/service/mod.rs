//! The broker's part in the sandbox's init: receives every call, and passes it to whoever decides it.
//!
//! Workers receive the seccomp notifications, and init's own thread is the tracer. The policy's filter is
//! consulted before any handler, so a call that it refuses reaches none without the supervisor's consent.

mod pool;
mod program_stack;
mod redirections;
mod restarts;
mod shield;
mod tracer;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aee_confine::{Channel, ChildEvent};
use aee_plan::{Architecture, CommandRule, Instruction};
use aee_sys::{Call, Notifications};
use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit, WaitStatus, getrlimit, setrlimit};
use syscalls::Sysno;

use self::pool::Pool;
pub use self::pool::Worker;
pub use self::redirections::{Redirection, TemporaryLink};
pub use self::tracer::SharedTracer;
use self::tracer::Tracer;
use crate::activity::{ActivityRecorder, Gap};
use crate::caller::Caller;
use crate::commands::PathView;
use crate::coverage::Coverage;
use crate::files::{FileBroker, FileSetup};
use crate::filter::filter;
use crate::host::network;
use crate::procfs::{procfs_root, set_procfs_root};
use crate::questions::{Question, ask, forward};
use crate::reload::Update;
use crate::{CONTINUE, Reply};

/// The part of a filter's verdict that says what to do. The rest is data, such as an errno.
const SECCOMP_RET_ACTION_FULL: u32 = 0xffff_0000;

/// What the supervisor gives init to run the broker with.
pub struct Setup {
    pub coverage: Coverage,
    /// The policy's own filter.
    pub policy: Vec<Instruction>,
    /// Whether the supervisor is shown each call first, for `--trace`.
    pub is_observed: bool,
    pub files: FileSetup,
    pub commands: Vec<CommandRule>,
    pub supervisor: Channel,
    /// In `landlock_only` mode, the channel to the `HostBroker`, which stands in for namespaces.
    pub host: Option<Channel>,
    /// If `coverage` records activity, the stream on which the supervisor takes that.
    pub activity: Option<UnixStream>,
}

/// The broker as init runs it, through `aee_confine::Broker`.
pub struct Service {
    /// This is taken when the command has been forked.
    setup: Option<Setup>,
    running: Option<(Arc<Dispatcher>, Tracer)>,
    pool: Option<Pool>,
    activity: Option<Arc<ActivityRecorder>>,
}

/// Routes each call to its handler. All workers share it.
struct Dispatcher {
    policy: Vec<Instruction>,
    own_filter: Vec<Instruction>,
    is_observed: bool,
    supervisor: Arc<Channel>,
    host: Option<Arc<Channel>>,
    files: Option<FileBroker>,
    traced: Arc<SharedTracer>,
    /// The launcher, if `shield` is to spare it.
    shielded: Option<Pid>,
    activity: Option<Arc<ActivityRecorder>>,
}

impl Service {
    pub fn new(mut setup: Setup) -> Self {
        let activity = setup.activity.take().map(|supervisor| Arc::new(ActivityRecorder::new(supervisor)));
        Self { setup: Some(setup), running: None, pool: None, activity }
    }
}

impl aee_confine::Broker for Service {
    fn lasting_threads(&self) -> u64 {
        pool::lasting_workers() as u64
    }

    fn adopt(&mut self, command: Pid, procfs: Option<OwnedFd>) -> io::Result<()> {
        let Setup { coverage, policy, is_observed, files, commands, supervisor, host, .. } =
            self.setup.take().ok_or(Errno::ALREADY)?;
        if let Some(procfs) = procfs {
            set_procfs_root(procfs);
        }
        // A checkout keeps a descriptor for each file that it removes. The command has its own limit by now.
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        let supervisor = Arc::new(supervisor);
        let host = host.map(Arc::new);
        let stops_at_exec = coverage.scope.execs || coverage.sees_programs();
        let is_followed = coverage.has_files() || coverage.decides_commands || is_observed;
        let tracer = Tracer::new(is_followed.then_some(command), stops_at_exec, commands)?;
        let is_traced = tracer.shared.is_tracing(command.as_raw_pid().cast_unsigned());
        if coverage.decides_commands && !is_traced {
            return Err(Errno::PERM.into());
        }
        let sees_exits = is_traced && !coverage.debuggers;
        let activity = self.activity.clone();
        match &activity {
            Some(activity) if is_traced => activity.adopted(command),
            Some(activity) => activity.note_gap(Gap::TracingRefused),
            None => {}
        }
        let channels = (Arc::clone(&supervisor), host.clone());
        let own_filter = filter(coverage);
        let shielded = coverage.shields_launcher.then_some(command);
        let traced = Arc::clone(&tracer.shared);
        let files = coverage
            .has_files()
            .then(|| FileBroker::new(files, coverage, channels, (&traced, sees_exits), activity.clone()));
        let files = files.transpose()?;
        self.running = Some((
            Arc::new(Dispatcher {
                policy,
                own_filter,
                is_observed,
                supervisor,
                host,
                files,
                traced,
                shielded,
                activity,
            }),
            tracer,
        ));
        Ok(())
    }

    fn listen(&mut self, listener: OwnedFd, starts_now: bool) -> io::Result<()> {
        let (dispatcher, _) = self.running.as_ref().ok_or(Errno::SRCH)?;
        let own = Arc::clone(dispatcher);
        let listener = Arc::new(Notifications(listener));
        let serve = move |caller: &Caller<'_>, worker: &Worker| {
            caller.answer(own.reply(caller, worker));
            own.flush_activity();
        };
        let pool =
            self.pool.insert(Pool::new(listener, Arc::clone(&dispatcher.traced.wakeup), Box::new(serve)));
        if starts_now { pool.start() } else { Ok(()) }
    }

    fn interest(&self) -> (Option<BorrowedFd<'_>>, Option<Duration>) {
        // An inspection follows every call, so what a worker could not send is noticed here.
        let flush = self.activity.as_ref().and_then(|activity| activity.next_flush());
        let inspection = self.pool.as_ref().and_then(Pool::next_inspection);
        let answers = self.running.as_ref().and_then(|(_, tracer)| tracer.commands.next_check());
        let files = self.running.as_ref().and_then(|(dispatcher, _)| dispatcher.files.as_ref());
        let writers = files.and_then(FileBroker::next_look_at_writers);
        (
            self.pool.as_ref().map(Pool::as_fd),
            [inspection, flush, answers, writers].into_iter().flatten().min(),
        )
    }

    fn pump(&mut self, is_ready: bool) -> io::Result<()> {
        if let Some(activity) = &self.activity {
            activity.flush();
        }
        let Some((dispatcher, tracer)) = &mut self.running else { return Ok(()) };
        if let Some(files) = &dispatcher.files {
            files.drop_closed_writers();
        }
        tracer.release_decided(dispatcher, self.pool.as_ref().map(Pool::listener));
        let Some(pool) = &mut self.pool else { return Ok(()) };
        pool.pump(is_ready)?;
        tracer.serve_workers(pool.listener());
        Ok(())
    }

    fn next_change(&mut self) -> Option<ChildEvent> {
        let (dispatcher, tracer) = self.running.as_mut()?;
        let change = tracer.next_change(dispatcher, self.pool.as_ref().map(Pool::listener));
        dispatcher.flush_activity();
        change
    }

    fn note_reaped(&mut self, process: Pid, status: WaitStatus) {
        if let Some(activity) = &self.activity {
            activity.ended(process, status);
        }
    }

    fn hold_still(&mut self, is_held: bool) {
        if let Some((_, tracer)) = &mut self.running {
            tracer.hold_still(is_held);
        }
    }

    fn replace_rules(&mut self, stream: OwnedFd) {
        let Some((dispatcher, tracer)) = &mut self.running else { return };
        // The supervisor ends the sandbox if it gets no answer.
        let _ = crate::reload::receive(stream, |update| {
            match (update, &dispatcher.files) {
                (Update::Labels(held), Some(files)) => return files.hold_labels(held),
                (Update::Files(update), Some(files)) => files.replace_rules(update),
                (Update::Files(_) | Update::Labels(_), None) => {}
                (Update::Commands(rules), _) => tracer.commands.rules = rules,
            }
            Ok(())
        });
    }

    fn report_again(&mut self) {
        if let Some(activity) = &self.activity {
            activity.forget_repeats();
        }
        if let Some(files) = self.running.as_ref().and_then(|(dispatcher, _)| dispatcher.files.as_ref()) {
            files.repeat_denials();
        }
    }

    fn finish(&mut self) {
        let files = self.running.as_ref().and_then(|(dispatcher, _)| dispatcher.files.as_ref());
        if let Some(root) = files.and_then(|files| files.landlock_only.as_ref()) {
            root.ipc.remove_all();
        }
        if let Some(activity) = &self.activity {
            activity.finish();
        }
    }
}

impl PathView for Dispatcher {
    fn shown_path(&self, real: PathBuf) -> PathBuf {
        match &self.files {
            Some(files) => files.shown(real),
            None => real,
        }
    }

    fn real_path(&self, shown: &Path) -> PathBuf {
        self.files.as_ref().map_or_else(|| shown.to_owned(), |files| files.real(shown))
    }
}

impl Dispatcher {
    fn flush_activity(&self) {
        if let Some(activity) = &self.activity {
            activity.flush();
        }
    }

    fn verdict(program: &[Instruction], number: u32, arguments: [u64; 6]) -> Option<u32> {
        aee_plan::verdict(program, Architecture::NATIVE.audit_number(), number, arguments)
    }

    fn reply(&self, caller: &Caller<'_>, worker: &Worker) -> Reply {
        let call @ Call { number, arguments, .. } = caller.call;
        let name = Sysno::new(number as usize).map_or("", |known| known.name());
        if self.host.is_some() && self.traced.has_redirected(&call) {
            return CONTINUE;
        }
        if self.is_observed || Self::verdict(&self.policy, number, arguments) != Some(Instruction::ALLOW) {
            let procfs = self.is_observed.then(procfs_root).transpose()?;
            if !ask(&self.supervisor, &Question::Call(call), &[], procfs).unwrap_or(false) {
                return Err(Errno::PERM);
            }
            match Self::verdict(&self.own_filter, number, arguments) {
                Some(Instruction::ALLOW) => return CONTINUE,
                Some(Instruction::NOTIFY) => {}
                Some(refusal)
                    if refusal & SECCOMP_RET_ACTION_FULL == Instruction::EPERM & SECCOMP_RET_ACTION_FULL =>
                {
                    return Err(Errno::from_raw_os_error(i32::from(refusal as u16)));
                }
                _ => return Err(Errno::NOSYS),
            }
        }
        match name {
            "ptrace" => self.traced.make_way_for(caller),
            "kill" if let Some(launcher) = self.shielded => {
                let is_restricted = self.files.as_ref().is_none_or(|files| files.domains.any_exist());
                shield::reply(launcher, caller, is_restricted).unwrap_or_else(|| match &self.host {
                    Some(host) => forward(Some(host), call, None),
                    None => CONTINUE,
                })
            }
            // Only a `clone` with `CLONE_UNTRACED` comes this far.
            "clone" if let Some(activity) = &self.activity => {
                activity.note_gap(Gap::Debugged);
                CONTINUE
            }
            "landlock_restrict_self" if !self.traced.is_tracing(call.thread) => Err(Errno::OPNOTSUPP),
            name if let Some(reply) = network::without_forwarding(name, caller) => reply,
            name if let Some(reply) =
                self.files.as_ref().and_then(|files| files.reply(name, caller, worker)) =>
            {
                reply
            }
            _ => forward(self.host.as_deref(), call, None),
        }
    }
}

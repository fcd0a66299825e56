//! One run: claim its name, start the command, serve it, and clear up after it.

use std::path::PathBuf;
use std::sync::Arc;

use aee_confine::{Context, Ending, Handle, Order};
use aee_control::{Directory, Listener};
use aee_files::View;
use aee_history::History;
use aee_layers::{Layered, Protection, Store};
use aee_plan::Access;
use aee_sys::{ErasingAllocator, Signals};
use rustix::process::{Signal, kill_current_process_group};
use rustix::termios::SpecialCodeIndex;

use crate::answers::{Answers, cannot_record};
use crate::audit::{Audit, Log};
use crate::control::{ControlServer, Sources};
use crate::denials::Denials;
use crate::ending::{self, Outcome};
use crate::landlock_only::LandlockOnlyReason;
use crate::launch::{self, Built, Prepared};
use crate::limits::Limits;
use crate::network::{Kernel, Recorder};
use crate::notice::{self, Notices, say};
use crate::outlet::stop_waiting_for_readers;
use crate::session::{CAUGHT, Facts, Session};
use crate::terminal::{self, Relay};
use crate::trace::Tracer;
use crate::{Error, Options, SETUP_FAILED, enforcement, mcp, program};

const ABORT: u8 = Signal::ABORT.as_raw() as u8;

pub fn run(options: &Options) -> Result<u8, Error> {
    let workspace = launch::workspace(options.workspace.as_deref())?;
    let (name, store) =
        (options.name.clone().unwrap_or_else(aee_control::fresh_name), Store::new(&launch::home()));
    let listener = claim(options, &name)?;
    if options.name.is_some() && !options.copy_on_write && store.holds_work(&name) {
        return Err(Error::Refused(format!(
            "{name} has a copy-on-write layer; to continue it pass --copy-on-write, or first `apply` or `discard` it"
        )));
    }
    let audit =
        Arc::new(Audit::new(Log::open(options, &workspace, &name, listener.as_ref())?, &options.command));
    let protection =
        || Protection { rules: options.plan.files.rules.clone(), controls: options.controls.clone() };
    let layered = options.copy_on_write.then(|| store.enter(&name, &workspace, protection())).transpose()?;
    let ended = supervise(options, workspace, (&name, listener.as_ref()), &audit, layered.as_ref());
    match layered.map(|layered| layered.finish(options.name.is_some())) {
        Some(Ok(true)) if options.name.is_none() => {
            say(format!(
                "the workspace is untouched; see `aee-shim changes {name}`, then `apply` or `discard` that"
            ));
        }
        Some(Err(error)) => say(format!("the changes are kept in {name}, but: {error}")),
        _ => {}
    }
    drop(listener);
    let (status, ctrl_c) = ended?;
    // A shell stops its loop or script only if it got the Ctrl-C too, and its child died of it. It reports 130 all the same.
    if ctrl_c && i32::from(status) == 128 + Signal::INT.as_raw() && terminal::is_foreground_job() {
        notice::flush();
        let _ = kill_current_process_group(Signal::INT);
        aee_sys::yield_to(Signal::INT);
    }
    Ok(status)
}

/// A sandbox that nobody named, and that never asks, does without a socket where it cannot have one.
fn claim(options: &Options, name: &str) -> Result<Option<Listener>, Error> {
    let claim = || Listener::claim(Directory::open(&launch::home())?, name);
    match options.reload.is_some().then(claim).transpose() {
        Err(_) if options.name.is_none() && options.plan.network.ask.is_empty() => Ok(None),
        claimed => claimed.map_err(|error| Error::Refused(error.to_string())),
    }
}

fn history(view: &Arc<View>) -> Arc<History> {
    let seen = Arc::clone(view);
    let is_read_only =
        move |path: &std::path::Path| seen.access(path) & (Access::READ | Access::WRITE) == Access::READ;
    Arc::new(History::new(view.places.clone(), view.rules.clone(), is_read_only))
}

/// Returns the exit status, and whether the caller typed Ctrl-C.
fn supervise(
    options: &Options,
    workspace: PathBuf,
    (name, listener): (&str, Option<&Listener>),
    audit: &Arc<Audit>,
    layered: Option<&Layered>,
) -> Result<(u8, bool), Error> {
    let (plan, server) = (&options.plan, options.server.as_deref());
    let mut prepared =
        launch::prepare(options, workspace, terminal::describe().filter(|_| server.is_none()))?;
    let (steps, view) = (Arc::clone(&prepared.sandbox.steps), Arc::clone(&prepared.view));
    prepared.notices.drain(..).chain(mcp::notice(&plan.network, server)).for_each(say);
    if let Some((status, message)) = program::filter_forbids_exec(&plan.seccomp.program) {
        say(message);
        return Ok((status, false));
    }

    let signals = Signals::catch(&CAUGHT).step("catch signals")?;
    let built = prepared.build(options)?;
    ErasingAllocator::erase_freed_memory(false);
    notice::queue_notices();
    if let Some(layered) = layered {
        layered.begin();
    }
    let Prepared { sandbox, host, endpoints, kernel, mut quotas, landlock_only_mode, notices, .. } = prepared;
    // Last, so that the sandbox is gone before its cgroups and private directories are removed.
    let Built { init, handle, broker, mut ends, unkept } = built;
    host.landlock_only.iter().map(LandlockOnlyReason::announcement).chain(notices).for_each(say);
    let (shortfall, stops) = enforcement::shortfall(&host.enforcement_of_rules(plan), options.best_effort);
    shortfall.iter().for_each(say);
    if stops {
        return Err(Error::Refused(host.ways_on()));
    }
    if !audit.launch(handle.init.as_raw_pid()) {
        return Err(Error::Refused("not starting".to_owned()));
    }
    let relay = sandbox.terminal.as_ref().and_then(|terminal| Some(Relay::start(ends.pop()?, terminal)));
    let relay = relay.transpose().step("relay the terminal")?;
    let Handle { control, sockets, holds, .. } = handle;
    let limits = Limits::start(&mut quotas, (&init, holds), audit).step("watch the limits")?;
    let history = host.coverage.scope.history.then(|| history(&view));
    let recorder = Arc::new(Recorder::new(Arc::clone(audit), options, name, history.clone()));
    if listener.is_none() {
        recorder.approvals.close();
    }
    let server = server.map(|name| mcp::Server::start(name, ends, &plan.network, &view.places, &recorder));
    let server = server.transpose().step("relay the server's messages")?;
    let kernel = kernel.map(|attached| Kernel::start(attached, &plan.network, Arc::clone(&recorder)));
    let kernel = kernel.transpose().step("read the eBPF programs' reports")?;
    let desk = listener
        .map(|listener| ControlServer::open(listener, plan, init.pid))
        .transpose()
        .step("serve the control socket")?;
    let own = landlock_only_mode.as_ref().map(|landlock_only_mode| landlock_only_mode.root.table.clone());
    let denials = Arc::new(Denials::new(options, Arc::clone(&view), Arc::clone(audit)));
    let tracer =
        options.trace.then(|| Tracer::new(options, (&steps, own), Arc::clone(&view), Arc::clone(&denials)));
    let host_broker = landlock_only_mode
        .as_ref()
        .zip(broker.forwarded)
        .map(|(landlock_only_mode, forwarded)| landlock_only_mode.broker(forwarded));
    let answers =
        Answers { view: Arc::clone(&view), denials, history: history.clone(), notices: Notices::default() };
    let sources = Sources::note(&options.controls, layered.is_some());
    control.send(&Order::Start, &[]).step("start the command")?;
    // Not before: reading the mount table contends with init's mounting.
    quotas.cgroups.sweep();

    let mut session = Session {
        facts: Facts {
            options,
            sandbox: &sandbox,
            view: &view,
            sources: &sources,
            layered,
            server: server.as_ref(),
            init: init.pid,
        },
        plan: std::borrow::Cow::Borrowed(plan),
        host,
        control,
        signals,
        relay,
        waiting: Some((endpoints, sockets)),
        running: None,
        interrupted: false,
        limits,
        kernel,
        recorder,
        desk,
        unasked: Some((answers, broker.questions, tracer)),
        host_broker,
        brokering: None,
    };
    let ending = session.serve().unwrap_or_else(Ending::Aborted);
    if matches!(ending, Ending::Signalled(_) | Ending::TimedOut | Ending::Aborted(_)) {
        stop_waiting_for_readers();
    }
    let ctrl_c = session.interrupted
        || session.relay.as_mut().is_some_and(|relay| relay.swallowed(SpecialCodeIndex::VINTR));
    let fatal = session.limits.finish(matches!(ending, Ending::Exited(1..) | Ending::Signalled(ABORT)));
    // Init empties the sandbox before it reports an ending, so its own exit can overlap with our last work.
    let init = (!matches!(ending, Ending::Aborted(_))).then_some(init);
    let not_kept = unkept.notice(&steps, &view.places);
    session.finish(init);
    history.iter().filter_map(|history| history.finish().err()).for_each(|error| say(cannot_record(&error)));
    if let Some(server) = server {
        server.finish();
    }
    if let Some(notice) = not_kept {
        say(notice);
    }

    let Outcome { status, message, limit } = ending::explain(ending, fatal, plan, &sandbox, &view)
        .inspect_err(|_| _ = audit.exit(SETUP_FAILED, None))?;
    message.iter().for_each(say);
    audit.exit(status, limit.as_ref().map(|(quota, origin)| (*quota, origin)));
    Ok((status, ctrl_c))
}

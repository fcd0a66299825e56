//! Puts the steps of a run in order, and holds what outlasts them: the name, the audit log and the layer.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use aee_audit::{Audit, Log, LogSettings};
use aee_confine::Context;
use aee_control::{Directory, Listener, Reply};
use aee_enforcement::Host;
use aee_layers::{Layered, Protection, Store};
use aee_otlp::Exporter;
use aee_output::say;
use aee_plan::Labels;
use aee_sys::{ErasingAllocator, Signals};
use rustix::process::{Signal, kill_current_process_group};

use crate::error::Error;
use crate::finish::{Exit, killed_by};
use crate::options::Options;
use crate::prepare::Prepared;
use crate::serve::{CAUGHT_SIGNALS, Run, Session, mcp};
use crate::spawn::Spawned;
use crate::workspace::{home, workspace};

/// Runs the command in a sandbox, and returns the shim's exit status.
pub fn run(options: &Options) -> u8 {
    // Freed memory is erased until init has been forked, so that init inherits no secret.
    ErasingAllocator::erase_freed_memory(true);
    let exit = claim_and_supervise(options).unwrap_or_else(|error| {
        for line in error.lines() {
            say(line);
        }
        if let Some(stay) = &options.stay {
            (stay.announce)(Reply::failed(error.lines().join("\n")));
        }
        Exit { status: error.status(), was_interrupted: false }
    });
    // A shell stops its loop or script only if it got the Ctrl-C too, and its child died of it. It reports
    // 130 all the same.
    let passes_on_interrupt =
        exit.was_interrupted && exit.status == killed_by(Signal::INT) && aee_terminal::is_foreground_job();
    aee_output::flush();
    if passes_on_interrupt {
        let _ = kill_current_process_group(Signal::INT);
        aee_sys::yield_to(Signal::INT);
    }
    exit.status
}

fn claim_and_supervise(options: &Options) -> Result<Exit, Error> {
    let workspace = workspace(options.workspace.as_deref())?;
    let name = options.name.clone().unwrap_or_else(aee_control::fresh_name);
    let store = Store::new(&home());
    let listener = claim(options, &name)?;
    if options.name.is_some() && !options.copy_on_write && store.holds_work(&name) {
        return Err(Error::Refused(format!(
            "{name} has a copy-on-write layer; to continue it pass --copy-on-write, or first `apply` or `discard` it"
        )));
    }
    let audit = Arc::new(open_audit(options, &workspace, &name, listener.as_ref())?);
    let protection =
        || Protection { rules: options.plan.files.rules.clone(), controls: options.controls.clone() };
    let layered = options.copy_on_write.then(|| store.enter(&name, &workspace, protection())).transpose()?;

    let run =
        Run { options, name: &name, listener: listener.as_ref(), audit: &audit, layered: layered.as_ref() };
    let exit = supervise(run, workspace);
    if let Some(layered) = layered {
        keep_layer(layered, &name, options.name.is_some());
    }
    exit
}

fn supervise(run: Run<'_>, workspace: PathBuf) -> Result<Exit, Error> {
    let options = run.options;
    let server = options.server.as_deref();
    let terminal = aee_terminal::describe().filter(|_| server.is_none() && options.stay.is_none());
    let layer_labels = run.layered.map(|layered| layered.live().held_labels().clone()).unwrap_or_default();
    let mut prepared = Prepared::new(options, workspace, terminal, &layer_labels)?;
    for notice in prepared.notices.drain(..).chain(mcp::notice(&options.plan.network, server)) {
        say(notice);
    }
    if let Some((status, message)) = aee_denials::command::filter_forbids_exec(&options.plan.seccomp.program)
    {
        say(message);
        return Ok(Exit { status, was_interrupted: false });
    }

    if options.stay.is_some() {
        aee_sys::release_free_memory();
    }
    let signals = Signals::catch(&CAUGHT_SIGNALS).step("catch signals")?;
    let spawned = Spawned::new(&mut prepared, options)?;
    ErasingAllocator::erase_freed_memory(false);
    aee_output::queue_notices();
    if let Some(layered) = run.layered {
        layered.begin();
    }
    require_enforcement(&prepared.host, options)?;

    let _exporter = start_export(run)?;
    let ended = Session::start(run, &mut prepared, spawned, signals)?.serve();

    Ok(ended.finish(&options.plan, &prepared, run.audit)?)
}

/// Takes the name, and opens its control socket.
///
/// A sandbox that nobody named, and that never asks, does without a socket where it cannot have one.
fn claim(options: &Options, name: &str) -> Result<Option<Listener>, Error> {
    let claim = || Listener::claim(Directory::open(&home())?, name);
    match options.source.is_some().then(claim).transpose() {
        Err(_) if options.name.is_none() && !options.ask && !options.plan.has_asks() => Ok(None),
        claimed => claimed.map_err(|error| Error::Refused(error.to_string())),
    }
}

fn open_audit(
    options: &Options,
    workspace: &Path,
    name: &str,
    listener: Option<&Listener>,
) -> Result<Audit, Error> {
    let log = Log::open(&LogSettings {
        audit: options.audit.as_deref(),
        recent: listener.filter(|_| options.name.is_some()).map(|listener| listener.directory.log(name)),
        is_exported: options.otlp.is_some(),
        // A probe's log is thrown away, and `verify` changes no file.
        signing_home: options.probe.is_none().then(home).as_deref(),
        workspace,
        sandbox_name: name,
        plan: &options.plan,
    })?;
    Ok(Audit::new(log, &options.command))
}

/// Starts sending the records to the collector, if there is one. That takes a thread and the collector's login,
/// so init must have been forked already.
fn start_export(run: Run<'_>) -> Result<Option<Exporter>, Error> {
    let Some((collector, log)) = run.options.otlp.as_ref().zip(run.audit.log.as_ref()) else {
        return Ok(None);
    };
    let (exporter, queue) = Exporter::start(collector)?;
    log.export_to(Box::new(move |line| queue.push(line)));
    Ok(Some(exporter))
}

/// Names each rule that this host does not enforce, and fails if one of them is not optional.
fn require_enforcement(host: &Host, options: &Options) -> Result<(), Error> {
    if let Some(reason) = &host.landlock_only {
        say(reason.announcement());
    }
    let shortfall =
        aee_enforcement::shortfall(&host.enforcement_of_rules(&options.plan), options.best_effort);
    for line in shortfall.lines {
        say(line);
    }
    if shortfall.stops { Err(Error::Refused(host.advice_on_shortfall())) } else { Ok(()) }
}

fn keep_layer(layered: Layered, name: &str, is_named: bool) {
    match layered.finish(is_named) {
        Ok(true) if !is_named => {
            say(format!(
                "the workspace is untouched; see `aee-shim changes {name}`, then `apply` or `discard` that"
            ));
        }
        Ok(_) => {}
        Err(error) => say(format!("the changes are kept in {name}, but: {error}")),
    }
}

/// What was learnt from building a sandbox and starting nothing in it.
pub struct Rehearsal {
    pub built: Result<(), Error>,
    pub host: Host,
    /// These are the lines that a run would have printed.
    pub notices: Vec<String>,
}

/// Takes the first two steps of a run, and removes the sandbox again.
pub fn rehearse(options: &Options) -> Rehearsal {
    let mut notices = Vec::new();
    let workspace = match workspace(options.workspace.as_deref()) {
        // The host can be examined from anywhere.
        Err(error) if options.workspace.is_none() => {
            notices.push(error.to_string());
            Ok("/nonexistent/workspace".into())
        }
        chosen => chosen,
    };
    match workspace.and_then(|workspace| Prepared::new(options, workspace, None, &Labels::new())) {
        Ok(mut prepared) => {
            let built = Spawned::new(&mut prepared, options).map(drop);
            notices.extend(prepared.notices);
            notices.extend(prepared.signing_agent.iter().flat_map(|agent| agent.problems()));
            Rehearsal { built, host: prepared.host, notices }
        }
        Err(error) => Rehearsal { built: Err(error), host: Host::probe(), notices },
    }
}

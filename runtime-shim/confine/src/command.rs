//! The last steps of the process that becomes the command. The order matters: each
//! step needs a right that a later one gives up.

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aee_plan::Instruction;
use aee_sys::{Filter, Notifications, Program};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Signal, set_dumpable_behavior, set_parent_process_death_signal};
use rustix::thread::{CapabilitySet, CapabilitySets};

use crate::grants::Grants;
use crate::{Channel, Context, Ending, Failure, Report, Sandbox, Terminal, failure};

/// Returns only if the command could not be started.
pub fn start(sandbox: &Sandbox, grants: Grants, control: &Channel) -> Ending {
    let Err(ending) = confine_and_exec(sandbox, grants, control);
    ending
}

impl From<Failure> for Ending {
    fn from(failure: Failure) -> Self {
        Self::SetupFailed(failure)
    }
}

fn confine_and_exec(sandbox: &Sandbox, grants: Grants, control: &Channel) -> Result<Infallible, Ending> {
    let listener = sandbox.observed.then(|| courier(control)).transpose().step("start a thread")?;
    sandbox.limits.enter()?;
    match sandbox.flat {
        None => aee_sys::hide_outer_cgroups().step(failure::NAMESPACES)?,
        Some(_) => set_parent_process_death_signal(Some(Signal::KILL)).step("tie the command to init")?,
    }
    // A group of its own under init is not an orphan, so Ctrl-Z can stop it.
    rustix::process::setpgid(None, None).step("start a process group")?;
    sandbox.terminal.iter().try_for_each(Terminal::take_foreground).step("take the terminal")?;
    rustix::thread::set_no_new_privs(true).step("give up new privileges")?;
    grants.enforce().step("apply the Landlock rules")?;
    drop_capabilities().step("drop capabilities")?;
    rustix::process::chdir(&sandbox.directory).at(failure::DIRECTORY, &sandbox.directory)?;
    aee_sys::close_others_on_exec().step("close inherited descriptors")?;

    let not_started = |error: std::io::Error| {
        Ending::NotStarted(error.raw_os_error().unwrap_or(Errno::INVAL.raw_os_error()))
    };
    let filter = assemble(&sandbox.filter);
    let mediation = sandbox.flat.as_ref().and_then(|flat| flat.mediation.as_deref()).map(assemble);
    let listen = |filter| {
        // The supervisor reads a call's arguments from this memory. Nothing else runs inside yet.
        set_dumpable_behavior(DumpableBehavior::Dumpable).step("show the command's memory")?;
        Notifications::install(filter).step("install a seccomp listener")
    };
    let seal = || {
        aee_sys::restore_signals().step("restore signals")?;
        if let Some(mediation) = &mediation {
            control
                .send(&Report::Observed, &[listen(mediation)?.as_fd()])
                .step("report to the supervisor")?;
        }
        match &listener {
            Some(listener) => listen(&filter).map(|made| drop(listener.set(made))),
            None => aee_sys::install_filter(&filter).step("install the seccomp filter"),
        }
    };
    if let Some(probe) = &sandbox.probe {
        seal()?;
        aee_sys::exit(probe(&sandbox.environment));
    }
    let path = locate(sandbox).ok_or_else(|| not_started(Errno::NOENT.into()))?;
    let entry = |(name, value): (&OsString, &OsString)| [name.as_os_str(), value].join(OsStr::new("="));
    let environment: Vec<_> = sandbox.environment.iter().map(entry).collect();
    let program = Program::new(path.as_os_str(), &sandbox.command, &environment).map_err(not_started)?;
    seal()?;
    Err(not_started(program.exec()))
}

fn assemble(program: &[Instruction]) -> Filter {
    program.iter().map(|&Instruction(code, yes, no, k)| (code, yes, no, k)).collect()
}

/// Sends the listener that is put in the result. The filter may forbid that to the thread that installs it,
/// which then waits in `execve` until the supervisor answers. That call ends this thread.
fn courier(control: &Channel) -> std::io::Result<Arc<OnceLock<Notifications>>> {
    let (control, listener) = (control.try_clone()?, Arc::new(OnceLock::<Notifications>::new()));
    let made = Arc::clone(&listener);
    let send = move || loop {
        match made.get().map(|listener| control.send(&Report::Observed, &[listener.as_fd()])) {
            Some(Ok(())) => return,
            Some(Err(_)) => aee_sys::exit(126),
            None => std::thread::sleep(Duration::from_micros(100)),
        }
    };
    std::thread::Builder::new().spawn(send).map(|_| listener)
}

fn drop_capabilities() -> rustix::io::Result<()> {
    for bit in 0..u64::BITS {
        match rustix::thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            // Past the last one that this kernel has.
            Err(Errno::INVAL) if bit > 0 => break,
            // An ordinary user outside a user namespace, who with no new privileges can gain none.
            Err(Errno::PERM) => break,
            other => other?,
        }
    }
    let none = CapabilitySet::empty();
    rustix::thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )
}

/// Finds the program as a shell inside would.
fn locate(sandbox: &Sandbox) -> Option<PathBuf> {
    let name = sandbox.command.first()?;
    let found: Vec<_> = candidates(name, sandbox.environment.get(OsStr::new("PATH"))).collect();
    let runnable =
        |path: &&PathBuf| rustix::fs::access(*path, rustix::fs::Access::EXEC_OK).is_ok() && path.is_file();
    let named = |path: &&PathBuf| name.as_bytes().contains(&b'/') || path.is_file();
    found.iter().find(runnable).or_else(|| found.iter().find(named)).cloned()
}

/// Where a command's name may lead, in order, given the sandbox's `PATH`.
pub fn candidates<'a>(name: &'a OsStr, search: Option<&'a OsString>) -> impl Iterator<Item = PathBuf> + 'a {
    let search = match search {
        _ if name.as_bytes().contains(&b'/') => OsStr::new("."),
        Some(search) => search,
        None => OsStr::new("/usr/local/bin:/usr/bin:/bin"),
    };
    let direct = name.as_bytes().contains(&b'/');
    std::env::split_paths(search)
        .map(move |directory| if direct { name.into() } else { Path::new(".").join(directory).join(name) })
}

//! The last steps of the process that becomes the command, from the fork to `execve`.
//!
//! The order matters: each step needs a right that a later one gives up. If any step fails, the command never
//! runs.

use std::convert::Infallible;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aee_plan::{Architecture, Instruction};
use aee_sys::{Filter, Notifications};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Signal, set_dumpable_behavior, set_parent_process_death_signal};
use rustix::thread::{CapabilitySet, CapabilitySets};

use crate::grants::Rulesets;
use crate::program::{Executables, NOT_STARTED_STATUS};
use crate::{Channel, Context, Ending, Failure, Sandbox, failure, launcher};

const IS_X86_64: bool = matches!(Architecture::NATIVE, Architecture::X86_64);
/// The system call numbers on x86-64, or else on aarch64.
const SYS_SENDMSG: u32 = if IS_X86_64 { 46 } else { 211 };
const SYS_CLOSE: u32 = if IS_X86_64 { 3 } else { 57 };

/// A message from the command's process to init.
#[derive(serde::Serialize, serde::Deserialize)]
pub enum CommandReport {
    /// The notifying filter is installed. The message carries its listener.
    Listening,
    NotStarted(Ending),
}

/// Confines the calling process and executes the command. Returns only if the command could not be started.
/// `init` sends one message, once it traces this process. `launches` is the launcher's channel, if the sandbox
/// has one. Where there is no command, this process becomes the launcher.
pub fn start(
    sandbox: &Sandbox,
    grants: Rulesets<'_>,
    (init, launches): (&Channel, Option<&Channel>),
    own_tasks: u64,
) -> Ending {
    let Err(ending) = confine_and_exec(sandbox, grants, (init, launches), own_tasks);
    ending
}

impl From<Failure> for Ending {
    fn from(failure: Failure) -> Self {
        Self::SetupFailed(failure)
    }
}

fn confine_and_exec(
    sandbox: &Sandbox,
    grants: Rulesets<'_>,
    (init, launches): (&Channel, Option<&Channel>),
    own_tasks: u64,
) -> Result<Infallible, Ending> {
    let needs_sender =
        sandbox.filters.notifying.as_deref().is_some_and(|filter| !allows_sending(filter, init));
    let sender = needs_sender.then(|| ListenerSender::start(init)).transpose().step("start a thread")?;
    sandbox.limits.enter(own_tasks)?;
    match sandbox.landlock_only {
        None => aee_sys::unshare_cgroups().step(failure::NAMESPACES)?,
        Some(_) => set_parent_process_death_signal(Some(Signal::KILL)).step("tie the command to init")?,
    }
    // A process group of its own under init is not orphaned, so Ctrl-Z can stop it.
    rustix::process::setpgid(None, None).step("start a process group")?;
    if let Some(terminal) = &sandbox.terminal {
        terminal.take_foreground().step("take the terminal")?;
    }
    rustix::thread::set_no_new_privs(true).step("give up new privileges")?;
    grants.enforce_on_command().step("apply the Landlock rules")?;
    drop_capabilities().step("drop capabilities")?;
    let directory =
        sandbox.landlock_only.as_ref().map_or(&sandbox.directory, |landlock_only| &landlock_only.directory);
    rustix::process::chdir(directory).at(failure::DIRECTORY, &sandbox.directory)?;
    aee_sys::close_others_on_exec().step("close inherited descriptors")?;

    let not_started = |error: std::io::Error| {
        Ending::NotStarted(error.raw_os_error().unwrap_or(Errno::INVAL.raw_os_error()))
    };
    let [notifying, plain] =
        [&sandbox.filters.notifying, &sandbox.filters.plain].map(|filter| filter.as_deref().map(assemble));
    let install_filters = || {
        init.receive::<()>().step("hear from init")?;
        if launches.is_some() {
            // The launcher keeps a copy of init's memory. That has no secret in it, and is hidden all the same.
            set_dumpable_behavior(DumpableBehavior::NotDumpable).step("hide the launcher's memory")?;
            aee_sys::block_all_signals();
        } else {
            aee_sys::restore_signals().step("restore signals")?;
        }
        if let Some(filter) = &notifying {
            let listener = Notifications::install(filter).step("install a seccomp listener")?;
            match &sender {
                Some(sender) => sender.deliver(listener),
                None => init.send(&CommandReport::Listening, &[listener.as_fd()]).step("report to init")?,
            }
        }
        plain.as_ref().map_or(Ok(()), aee_sys::install_filter).step("install the seccomp filter")
    };
    if let Some(probe) = &sandbox.probe {
        install_filters()?;
        aee_sys::exit(probe(&sandbox.environment));
    }
    // Without mounts, this process sees the sandbox's root only once the filter is in place.
    let executables =
        Executables::find(sandbox.command_line(), sandbox.landlock_only.is_none()).map_err(not_started)?;
    install_filters()?;
    if let Some(launches) = launches {
        if sandbox.command.is_empty() {
            launcher::run(launches);
        }
        // If this fails the command still runs, and the supervisor finds the launcher's channel closed.
        let _ = aee_sys::fork_sibling(|| launcher::run(launches));
        set_dumpable_behavior(DumpableBehavior::Dumpable).step("show the command's memory")?;
        aee_sys::restore_signals().step("restore signals")?;
    }
    Err(not_started(executables.exec()))
}

fn assemble(program: &[Instruction]) -> Filter {
    program.iter().map(|&Instruction(code, yes, no, k)| (code, yes, no, k)).collect()
}

/// Returns whether the filter lets the thread that installs it send the listener to init, and then close it.
fn allows_sending(filter: &[Instruction], init: &Channel) -> bool {
    let fd = init.as_fd().as_raw_fd() as u64;
    let flags = crate::CHANNEL_SEND_FLAGS.bits().into();
    let allows = |call, fd| {
        aee_plan::verdict(filter, Architecture::NATIVE.audit_number(), call, [fd, 1, flags, 0, 0, 0])
            == Some(Instruction::ALLOW)
    };
    allows(SYS_SENDMSG, fd) && allows(SYS_CLOSE, fd + 1)
}

/// A thread outside the seccomp filter, which sends the listener to init when the filtered thread cannot.
#[derive(Default)]
struct ListenerSender {
    listener: OnceLock<Notifications>,
    is_sent: AtomicBool,
}

impl ListenerSender {
    fn start(init: &Channel) -> io::Result<Arc<Self>> {
        let init = init.try_clone()?;
        let sender = Arc::new(Self::default());
        let shared = Arc::clone(&sender);
        let send = move || loop {
            match shared
                .listener
                .get()
                .map(|listener| init.send(&CommandReport::Listening, &[listener.as_fd()]))
            {
                Some(Ok(())) => return shared.is_sent.store(true, Ordering::SeqCst),
                Some(Err(_)) => aee_sys::exit(NOT_STARTED_STATUS),
                None => std::thread::sleep(Duration::from_micros(100)),
            }
        };
        std::thread::Builder::new().spawn(send).map(|_| sender)
    }

    /// Hands the listener to the thread, and spins until it is sent. It makes no system call, since any call
    /// might wait for an answer through the listener that init does not have yet.
    fn deliver(&self, listener: Notifications) {
        self.listener.get_or_init(|| listener);
        while !self.is_sent.load(Ordering::SeqCst) {
            std::hint::spin_loop();
        }
    }
}

fn drop_capabilities() -> rustix::io::Result<()> {
    for bit in 0..u64::BITS {
        match rustix::thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            // This bit is past the last capability that the kernel has.
            Err(Errno::INVAL) if bit > 0 => break,
            // An ordinary user outside a user namespace cannot change the bounding set. With `no_new_privs`,
            // that user can gain no capability anyway.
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

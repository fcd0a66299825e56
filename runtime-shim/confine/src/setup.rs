//! What init builds before the command starts: the root, the network, the terminal and the Landlock rules.
//!
//! Init reports each part that the supervisor needs as it is made, and `Report::Ready` last.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use aee_plan::Access;
use rustix::fs::Mode;
use rustix::process::{
    DumpableBehavior, Gid, PidfdFlags, PidfdGetfdFlags, Uid, getpid, pidfd_getfd, pidfd_open,
    set_dumpable_behavior, setsid, umask,
};

use crate::grants::Rulesets;
use crate::mounts::{self, SandboxRoot};
use crate::placement::spawn_beside;
use crate::signal_scope::SignalScope;
use crate::{
    Channel, Context, Failure, Mediation, MountStep, Network, Report, Sandbox, SetupPart, failure, limits,
    network,
};

/// The thread that mounts can be this many batches ahead of the one that grants.
const MAX_WAITING_BATCHES: usize = 3;

fn report(control: &Channel, report: Report, descriptors: &[OwnedFd]) -> Result<(), Failure> {
    control
        .send(&report, &descriptors.iter().map(AsFd::as_fd).collect::<Vec<_>>())
        .step("report to the supervisor")
}

/// Builds the sandbox around init. Returns the rulesets, of which the command's is still to be enforced, and
/// the sandbox's own procfs if it has one.
pub fn set_up<'a>(
    sandbox: &'a Sandbox,
    ids: (Uid, Gid),
    signal_scope: &mut SignalScope,
    control: &Channel,
) -> Result<(Rulesets<'a>, Option<OwnedFd>), Failure> {
    setsid().step("leave the caller's terminal")?;
    if sandbox.command.is_empty() && sandbox.has_launcher {
        close_streams().step("close the standard streams")?;
    }
    let on_host = sandbox.landlock_only.is_some() || matches!(sandbox.network, Network::Host);
    let mut grants =
        Rulesets::new(sandbox.landlock_abi, on_host, &sandbox.files).step("create the Landlock ruleset")?;
    let mut root = match &sandbox.landlock_only {
        None => Some(enter_namespaces(sandbox, ids, &mut grants, control)?),
        Some(landlock_only) => {
            *signal_scope = SignalScope::become_subreaper(sandbox.landlock_abi)?;
            landlock_only.grant(&mut grants).map(|()| None)?
        }
    };
    let open_terminal = |terminal: &crate::Terminal| match &mut root {
        Some(root) => terminal.install(&root.devpts.take().map_or_else(mounts::new_devpts, Ok)?),
        None => {
            let master = terminal.install(&std::fs::File::open("/dev")?.into())?;
            terminal
                .stream()
                .map_or(Ok(()), |own| grants.add(own, "".as_ref(), Access::READ | Access::WRITE))
                .map(|()| master)
        }
    };
    let master = sandbox.terminal.as_ref().map(open_terminal).transpose().step("create a terminal")?;
    let pipes = sandbox.piped.then(pipe_streams).transpose().step("create the pipes")?;
    for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
        // A memfd takes no rule and needs none. Any other failure only means that the stream cannot be
        // reopened.
        let _ = grants.allow_reopening(stream);
    }
    grants.enforce_on_init().step("apply the Landlock rules")?;
    // Init takes another name, so that `killall -9 aee-shim` leaves it alive to end the sandbox's processes.
    rustix::thread::set_name(c"aee-init").step("name init")?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable).step("hide init's memory")?;
    report(control, Report::Ready, pipes.as_ref().map_or(master.as_slice(), |pipes| pipes))?;
    Ok((grants, root.and_then(|root| root.procfs)))
}

fn enter_namespaces(
    sandbox: &Sandbox,
    (uid, gid): (Uid, Gid),
    grants: &mut Rulesets<'_>,
    control: &Channel,
) -> Result<SandboxRoot, Failure> {
    std::fs::write("/proc/self/setgroups", "deny")
        .and_then(|()| std::fs::write("/proc/self/uid_map", format!("{0} {0} 1", uid.as_raw())))
        .and_then(|()| std::fs::write("/proc/self/gid_map", format!("{0} {0} 1", gid.as_raw())))
        .step(failure::NAMESPACES)?;
    if sandbox.files != Mediation::None {
        let own = pidfd_open(getpid(), PidfdFlags::empty()).step(failure::DESCRIPTORS)?;
        pidfd_getfd(&own, own.as_raw_fd(), PidfdGetfdFlags::empty()).step(failure::DESCRIPTORS)?;
    }
    let report = |message, descriptors: &[OwnedFd]| report(control, message, descriptors);

    let build_network = || {
        let Network::Own(host_loopback) = &sandbox.network else { return Ok(()) };
        let ipv6 =
            aee_sys::unshare_network().and_then(|()| network::raise_loopback()).step(failure::NAMESPACES)?;
        match network::open_gateway(host_loopback, ipv6) {
            Ok(sockets) => {
                let (kinds, descriptors): (_, Vec<_>) = sockets.into_iter().unzip();
                report(Report::Gateway(kinds), &descriptors)
            }
            Err(failure) => report(Report::Lacking(SetupPart::Gateway, failure), &[]),
        }
    };
    if sandbox.limits.processes.is_some()
        && limits::probe_process_limit(0).step("try the process limit")?.is_none()
    {
        report(Report::ProcessLimitBinds, &[])?;
    }
    // A file that is opened in this IPC namespace lists the sandbox's segments, whichever process reads it.
    let segments = sandbox
        .limits
        .private_bytes
        .map(|_| std::fs::File::open("/proc/sysvipc/shm").ok().map(OwnedFd::from));
    let callers_mask = umask(Mode::empty());
    // Another thread mounts, while this one builds the network and then adds each mount's Landlock rule. That thread is
    // gone before the command is forked.
    let mut root = std::thread::scope(|scope| {
        let (hand_over, placed) = std::sync::mpsc::sync_channel(MAX_WAITING_BATCHES);
        let build = move || SandboxRoot::build(sandbox, |batch| drop(hand_over.send(batch)));
        let mounts = spawn_beside(scope, build).step("start a thread")?;
        let ready = build_network().and_then(|()| mounts::grant_message_queues(grants));
        let add = |(file, step): (OwnedFd, &MountStep)| {
            grants.add(file.as_fd(), &step.path, step.grant).at("grant", &step.path)
        };
        let granted = placed.into_iter().flatten().try_for_each(add);
        let root = mounts.join().unwrap_or_else(|_| Err(rustix::io::Errno::FAULT).step("build the root"));
        ready.and(root).and_then(|root| granted.map(|()| root))
    })?;
    root.grant_own(sandbox, grants)?;
    if let Some(segments) = segments {
        let private = root.scratch.try_clone().step("keep the tmpfs open")?;
        report(Report::Stores, &[private].into_iter().chain(segments).collect::<Vec<_>>())?;
    }
    root.enter()?;
    umask(callers_mask);
    for (index, directory) in sandbox.reported.iter().enumerate() {
        if let Ok(opened) = std::fs::File::open(directory) {
            report(Report::Private(index), &[opened.into()])?;
        }
    }
    if let Some(failure) = root.procfs_failure.take() {
        report(Report::Lacking(SetupPart::Processes, failure), &[])?;
    }
    Ok(root)
}

/// Lets go of all that the shim's caller gave it, since nobody may have to wait for this sandbox to end. The
/// standard streams become pipes that lead nowhere.
fn close_streams() -> io::Result<()> {
    aee_sys::close_inherited().and_then(|()| pipe_streams()).map(drop)
}

/// Replaces init's standard streams, which the command inherits, with pipes. Returns their other ends.
fn pipe_streams() -> io::Result<[OwnedFd; 3]> {
    let input = io::pipe()?;
    let output = io::pipe()?;
    let errors = io::pipe()?;
    rustix::stdio::dup2_stdin(input.0)?;
    rustix::stdio::dup2_stdout(output.1)?;
    rustix::stdio::dup2_stderr(errors.1)?;
    Ok([input.1.into(), output.0.into(), errors.0.into()])
}

//! A description in, a confined process out.
//!
//! [`spawn`] starts our init, in new namespaces unless the sandbox is [`LandlockOnly`]. It builds the root
//! and the network, reports, waits for the order to start, and forks the command, which gives up its
//! rights in `command`. From then on init runs the [`Broker`] that it was given. There is no policy logic here.
//!
//! Dependencies: `rustix` and `aee-sys` for system calls, `landlock` for its ruleset,
//! `serde_json` for messages to the supervisor, `aee-plan` and `ipnet` for types.

mod broker;
mod channel;
mod command;
mod failure;
mod grants;
mod init;
mod landlock_only;
mod limits;
mod mounts;
mod network;
mod removal;
mod setup;
mod signal_scope;
mod terminal;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use aee_plan::{Access, Instruction, Ports, Protocol};
pub use broker::{Broker, ChildEvent};
pub use channel::{CHANNEL_SEND_FLAGS, Channel, Ending, Order, Report, SetupPart};
pub use command::candidates;
pub use failure::{Context, Failure};
pub use grants::{NEWEST_ABI, SCOPE_ABI, SOCKET_ABI};
pub use landlock_only::LandlockOnly;
pub use limits::Limits;
pub use network::{GatewaySocket, OWN_ADDRESSES, original_udp_target, redirect_loopback};
pub use removal::remove_tree;
use rustix::process::Pid;
pub use signal_scope::{WAIT_FOR_ALL, children};
pub use terminal::Terminal;

pub struct Sandbox {
    /// In path order, starting with `/`.
    pub steps: Arc<[MountStep]>,
    /// In place of namespaces, and of the steps and network that need them.
    pub landlock_only: Option<LandlockOnly>,
    /// 0 to go without Landlock.
    pub landlock_abi: u32,
    pub filters: Filters,
    pub files: Mediation,
    pub network: Network,
    pub terminal: Option<Terminal>,
    /// The standard streams are new pipes, whose other ends go to the supervisor.
    pub piped: bool,
    pub limits: Limits,
    /// Private directories that the supervisor looks into when the sandbox has ended.
    pub reported: Vec<PathBuf>,
    pub directory: PathBuf,
    pub command: Vec<OsString>,
    pub environment: BTreeMap<OsString, OsString>,
    pub probe: Option<Probe>,
}

/// Each that is there is installed, in this order.
#[derive(Default)]
pub struct Filters {
    /// Its listener goes to the broker.
    pub notifying: Option<Vec<Instruction>>,
    pub plain: Option<Vec<Instruction>>,
}

/// How much the broker has to do with the sandbox's files.
#[derive(Clone, Default, PartialEq)]
pub enum Mediation {
    #[default]
    None,
    /// It makes some calls for the command, so init takes on the sandbox's Landlock rules too.
    Some,
    /// It makes every write. The command keeps its own right to write only at these paths.
    AllWrites(Vec<PathBuf>),
}

/// Runs in place of the command, as confined as that would be, and is given its environment. Returns an exit status.
/// Since nothing is executed, it keeps the shim's memory and descriptors, so it must be the shim's own code.
pub type Probe = Arc<dyn Fn(&BTreeMap<OsString, OsString>) -> u8 + Send + Sync>;

pub enum Network {
    /// A namespace with only loopback, of which these parts lead to the gateway.
    Own(Vec<(Protocol, ipnet::IpNet, Ports)>),
    /// The host's. Programs on one of the sandbox's cgroups must hold the rules.
    Host,
}

/// One thing to put at a path, which has no link in it.
#[derive(Clone, Debug, PartialEq)]
pub struct MountStep {
    pub path: PathBuf,
    pub what: MountKind,
    /// The Landlock rights to add there.
    pub grant: Access,
    /// The path is in a directory of our own, so it is ours to create. Otherwise it covers the host's file.
    pub create: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum MountKind {
    /// What is there already.
    Unchanged,
    /// The host's file or tree of the same name.
    Bind {
        read_only: bool,
        no_exec: bool,
        devices: bool,
    },
    /// A writable directory: fresh, or this one of the host's.
    Private {
        kept_at: Option<PathBuf>,
        no_exec: bool,
    },
    /// This directory of the host's, read-only, if there is room for it.
    BindFrom(PathBuf),
    /// A read-only directory that holds only later steps.
    Skeleton {
        listable: bool,
    },
    /// Something that cannot be opened.
    Mask,
    Procfs {
        read_only: bool,
    },
    Devpts,
    Directory,
    Link(PathBuf),
    File(Vec<u8>),
}

/// The supervisor's hold on a sandbox. Dropping `control` ends the sandbox.
pub struct SandboxHandle {
    pub init: Pid,
    pub control: Channel,
    /// Answers a `bool`, true for IPv6, with a TCP socket of the sandbox's network that passes the gateway by.
    pub sockets: Channel,
    /// Answers a `bool` once the threads that init traces are held still, or let go.
    pub holds: Channel,
}

/// Call this before starting any thread. `forget` runs first in init, and drops what init must not keep, such as secrets.
pub fn spawn(
    sandbox: &Sandbox,
    mut broker: impl Broker,
    forget: impl FnOnce(),
) -> Result<SandboxHandle, Failure> {
    let pair = || Channel::pair().step("create the control channel");
    let ((control, inner_control), (sockets, inner_sockets), (holds, inner_holds)) =
        (pair()?, pair()?, pair()?);
    let ids = (rustix::process::geteuid(), rustix::process::getegid());
    let mut supervisor_ends = Some((control, sockets, holds));
    let child = || {
        supervisor_ends = None;
        forget();
        if sandbox.probe.is_none() {
            aee_sys::erase_environment();
            aee_sys::ErasingAllocator::erase_stack();
        }
        aee_sys::ErasingAllocator::erase_freed_memory(false);
        let channels =
            init::Channels { control: &inner_control, sockets: &inner_sockets, holds: &inner_holds };
        init::run(sandbox, ids, channels, &mut broker)
    };
    let init = match sandbox.landlock_only {
        None => aee_sys::spawn_in_namespaces(child).step(failure::NAMESPACES)?,
        Some(_) => aee_sys::fork(child).step("start the sandbox's init")?,
    };
    supervisor_ends
        .map(|(control, sockets, holds)| SandboxHandle { init, control, sockets, holds })
        .ok_or(rustix::io::Errno::BADF)
        .step("keep the control channel")
}

//! Starts a confined process from a description of its sandbox.
//!
//! [`spawn`] starts our init, in new namespaces unless the sandbox is [`LandlockOnly`]. Init builds the root
//! and the network, reports, waits for the order to start, and forks the command, which gives up its rights
//! in `command`. From then on init runs the [`Broker`] that it was given, and `launcher` starts any further
//! commands. There is no policy logic here.
//!
//! Each dependency has a reason: `rustix` and `aee-sys` make system calls, `landlock` builds the rulesets,
//! `serde` and `serde_json` encode messages to the supervisor, and `aee-plan` and `ipnet` give types.

mod broker;
mod channel;
mod command;
mod failure;
mod grants;
mod init;
mod landlock_only;
mod launcher;
mod limits;
mod mounts;
mod network;
mod placement;
mod program;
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
pub use channel::{
    CHANNEL_RECEIVE_FLAGS, CHANNEL_SEND_FLAGS, Channel, Ending, GatewaySocket, Order, Report, SetupPart,
};
pub use failure::{Context, Failure};
pub use grants::{NEWEST_ABI, SCOPE_ABI, SOCKET_ABI};
pub use landlock_only::LandlockOnly;
pub use launcher::{Launch, LaunchReport, Task};
pub use limits::Limits;
pub use network::{OWN_ADDRESSES, original_udp_target, redirect_loopback};
pub use placement::spawn_beside;
pub use program::{CommandLine, candidates};
pub use removal::remove_tree;
use rustix::process::Pid;
pub use signal_scope::{WAIT_FOR_ALL, children};
pub use terminal::{Terminal, TerminalRequest};

/// Everything that init needs to build a sandbox and start its command.
pub struct Sandbox {
    /// The steps that build the root. They are in path order, starting with `/`.
    pub steps: Arc<[MountStep]>,
    /// If this is set, the sandbox has no namespaces, and init does not use `steps` or `network`.
    pub landlock_only: Option<LandlockOnly>,
    /// The Landlock ABI to use, or 0 to go without Landlock.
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
    /// If this is empty, the launcher takes the command's place, and has none of the caller's streams.
    pub command: Vec<OsString>,
    pub has_launcher: bool,
    pub environment: BTreeMap<OsString, OsString>,
    pub probe: Option<Probe>,
}

impl Sandbox {
    pub fn command_line(&self) -> CommandLine<'_> {
        CommandLine { words: &self.command, environment: &self.environment, directory: &self.directory }
    }
}

/// The command's seccomp filters. Those that are present are installed in this order.
#[derive(Default)]
pub struct Filters {
    /// A filter that sends notifications. Its listener goes to the broker.
    pub notifying: Option<Vec<Instruction>>,
    pub plain: Option<Vec<Instruction>>,
}

/// Which of the command's file calls the broker makes for it.
#[derive(Clone, Default, PartialEq)]
pub enum Mediation {
    #[default]
    None,
    /// The broker makes some calls for the command, so init takes on the sandbox's Landlock rules too.
    Some,
    /// The broker makes every write. The command keeps its own right to write only at these paths.
    AllWrites(Vec<PathBuf>),
}

/// A function that runs in place of the command, under the same confinement. It takes the command's
/// environment, and returns an exit status. Since nothing is executed, it keeps the shim's memory and
/// descriptors, so it must be the shim's own code.
pub type Probe = Arc<dyn Fn(&BTreeMap<OsString, OsString>) -> u8 + Send + Sync>;

/// The network namespace that the sandbox runs in.
pub enum Network {
    /// The sandbox has a namespace with only loopback. These addresses and ports of it lead to the gateway.
    Own(Vec<(Protocol, ipnet::IpNet, Ports)>),
    /// The sandbox shares the host's network. eBPF programs on one of its cgroups must enforce the rules.
    Host,
}

/// One step in building the root: what to put at a path. The path has no symbolic link in it.
#[derive(Clone, Debug, PartialEq)]
pub struct MountStep {
    pub path: PathBuf,
    pub what: MountKind,
    /// The Landlock rights to add there.
    pub grant: Access,
    /// If true, the path is in a directory of our own, so the mount point is created. Otherwise the mount
    /// covers the host's file.
    pub create: bool,
}

/// What a [`MountStep`] puts at its path.
#[derive(Clone, Debug, PartialEq)]
pub enum MountKind {
    /// Nothing is mounted. The step only adds its grant to what is there already.
    Unchanged,
    /// A bind mount of the host's file or tree at the same path.
    Bind {
        read_only: bool,
        no_exec: bool,
        devices: bool,
    },
    /// A writable directory. It is the host's directory `kept_at`, or else a fresh one on the sandbox's
    /// tmpfs.
    Private {
        kept_at: Option<PathBuf>,
        no_exec: bool,
    },
    /// A read-only bind mount of this directory of the host's. It is left out if it cannot be mounted.
    BindFrom(PathBuf),
    /// A bind mount of this socket of the supervisor's.
    Socket(PathBuf),
    /// A read-only directory that holds only what later steps put there.
    Skeleton {
        listable: bool,
    },
    /// An empty file or directory of mode 000, which cannot be opened.
    Mask,
    Procfs {
        read_only: bool,
    },
    Devpts,
    Directory,
    Link(PathBuf),
    File(Arc<Vec<u8>>),
}

/// The supervisor's side of a running sandbox. Dropping `control` ends the sandbox.
pub struct SandboxHandle {
    pub init: Pid,
    /// Carries each [`Order`] to init, and each [`Report`] back.
    pub control: Channel,
    /// Takes a `bool`, true for IPv6. Init answers with a TCP socket in the sandbox's network namespace,
    /// whose connections are not redirected to the gateway.
    pub sockets: Channel,
    /// Takes a `bool`, true to stop init's tracees and false to resume them. Init answers when that is done.
    pub holds: Channel,
    /// Takes each [`Launch`]. The launcher sends one empty message once it runs.
    pub launches: Option<Channel>,
}

/// Starts the sandbox's init. Call this before starting any thread. `forget` runs first in init, and drops
/// what init must not keep, such as secrets.
pub fn spawn(
    sandbox: &Sandbox,
    mut broker: impl Broker,
    forget: impl FnOnce(),
) -> Result<SandboxHandle, Failure> {
    let pair = || Channel::pair().step("create the control channel");
    let (control, inner_control) = pair()?;
    let (sockets, inner_sockets) = pair()?;
    let (holds, inner_holds) = pair()?;
    let (launches, inner_launches) = sandbox.has_launcher.then(pair).transpose()?.unzip();
    launches.iter().try_for_each(Channel::name_senders).step("create the launcher's channel")?;
    let ids = (rustix::process::geteuid(), rustix::process::getegid());
    let mut supervisor_ends = Some((control, sockets, holds, launches));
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
        init::run(sandbox, ids, channels, inner_launches, &mut broker)
    };
    let init = match sandbox.landlock_only {
        None => aee_sys::spawn_in_namespaces(child).step(failure::NAMESPACES)?,
        Some(_) => aee_sys::fork(child).step("start the sandbox's init")?,
    };
    supervisor_ends
        .map(|(control, sockets, holds, launches)| SandboxHandle { init, control, sockets, holds, launches })
        .ok_or(rustix::io::Errno::BADF)
        .step("keep the control channel")
}

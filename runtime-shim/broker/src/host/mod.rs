//! Stands in for namespaces, in the supervisor: sockets, other processes, /dev/shm and terminals.
//!
//! Init receives each call and passes these on. They are answered from here, on a copy of its listener.

pub mod network;
mod processes;
mod shared_memory;
pub mod stand_ins;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use aee_confine::Channel;
use aee_quota::SharedFiles;
use aee_sys::Notifications;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::Pid;
use syscalls::Sysno;

use self::network::Network;
pub use self::network::Routes;
use self::processes::Processes;
use self::shared_memory::SharedMemory;
use self::stand_ins::StandIns;
use crate::caller::Caller;
use crate::questions::Forwarded;
use crate::{Reply, drop_capabilities};

/// How long the supervisor waits for the sandbox's last datagrams to be passed on.
const DRAIN_TIME: Duration = Duration::from_secs(1);

/// Whether the sandbox may change the file at a path that has no link in it.
pub type Writable = Arc<dyn Fn(&Path) -> bool + Send + Sync>;

pub struct HostBroker {
    /// Brings the calls from init.
    pub forwarded: Channel,
    pub writable: Writable,
    pub routes: Arc<Routes>,
    /// The host's sockets that may be connected to.
    pub sockets: Vec<PathBuf>,
    /// The files that stand for those of /dev/shm, if the sandbox has one of its own.
    pub shared_memory: Option<SharedFiles>,
    /// The sandbox may have terminals of its own.
    pub terminals: bool,
    /// Hears the path of each socket of the host's that was refused.
    pub refused: Box<dyn Fn(&Path) + Send>,
}

pub struct Serving(mpsc::Receiver<()>);

impl Serving {
    /// Call when nothing inside is left running.
    pub fn finish(self) {
        let _ = self.0.recv_timeout(DRAIN_TIME);
    }
}

impl HostBroker {
    /// The thread ends with the sandbox's last process. If it ends sooner, every call that is passed on fails.
    pub fn start(self, listener: OwnedFd, init: Pid) -> io::Result<Serving> {
        let (listener, (alive, ended)) = (Arc::new(Notifications(listener)), mpsc::channel());
        let mut server = Server {
            network: Network::new(self.routes, &self.sockets, self.writable, self.refused, init)?,
            stand_ins: StandIns {
                shared_memory: self.shared_memory.map(SharedMemory),
                terminals: self.terminals,
            },
            processes: Processes::new(init),
            forwarded: self.forwarded,
        };
        std::thread::Builder::new().name("broker".into()).spawn(move || {
            // Root's calls must fail here as they would inside.
            let _ = drop_capabilities().and_then(|()| server.serve(&listener));
            drop(alive);
        })?;
        Ok(Serving(ended))
    }
}

struct Server {
    forwarded: Channel,
    network: Network,
    stand_ins: StandIns,
    processes: Processes,
}

impl Server {
    fn serve(&mut self, listener: &Arc<Notifications>) -> Result<(), Errno> {
        loop {
            let (traffic, tick) = self.network.interest();
            let mut polled = [
                PollFd::new(&self.forwarded, PollFlags::IN),
                PollFd::new(&traffic, PollFlags::IN),
                PollFd::new(&**listener, PollFlags::empty()),
            ];
            let timeout = tick.and_then(|tick| Timespec::try_from(tick).ok());
            rustix::io::retry_on_intr(|| poll(&mut polled, timeout.as_ref()))?;
            let [calls, traffic, users] = polled.map(|fd| fd.revents());
            if !traffic.is_empty() || tick.is_some() {
                self.network.pump(listener);
            }
            if (calls | users).contains(PollFlags::HUP) {
                return Ok(());
            }
            match calls.contains(PollFlags::IN).then(|| self.forwarded.receive().ok()).flatten() {
                Some((Forwarded::Call(call), _)) => {
                    let caller = Caller::new(listener, call);
                    caller.answer(self.reply(&caller));
                }
                Some((Forwarded::SocketOf(call), mut descriptors)) => {
                    let socket = self.network.unbound_unix_socket(&Caller::new(listener, call));
                    let socket = socket.as_ref().map(|socket| socket.as_fd());
                    let _ = descriptors.pop().map(|back| Channel::from(back).send(&(), socket.as_slice()));
                }
                None => {}
            }
        }
    }

    fn reply(&mut self, caller: &Caller<'_>) -> Reply {
        let name = Sysno::new(caller.call.number as usize).ok_or(Errno::NOSYS)?.name();
        let reply = self.network.reply(name, caller).or_else(|| self.stand_ins.reply(name, caller));
        reply.or_else(|| self.processes.reply(name, caller)).unwrap_or(Err(Errno::NOSYS))
    }
}

//! Stands in for namespaces: makes the system calls that Landlock cannot govern, on the sandbox's behalf.
//!
//! A call that could do harm is never checked and then let go on, since its memory and descriptors can
//! change in between. The broker copies what it names, decides on the copy, and makes the call itself.
//! A call goes on only if its registers alone decide, or if the kernel holds it whatever it comes to name.

mod attributes;
mod caller;
mod filter;
mod network;
mod processes;
mod shared_memory;
mod stand_ins;

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use aee_plan::{Architecture, Instruction};
use aee_quota::SharedFiles;
use aee_sys::{Answer, Call, Notifications};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::{CapabilitySet, CapabilitySets};
use syscalls::Sysno;

use crate::caller::Caller;
pub use crate::filter::{REFUSED, filter, followed_by};
use crate::network::Network;
pub use crate::network::Routes;
use crate::processes::Processes;
use crate::shared_memory::SharedMemory;
use crate::stand_ins::StandIns;

/// How long the supervisor waits for the sandbox's last datagrams to be passed on.
const DRAIN_TIME: Duration = Duration::from_secs(1);

/// Whether the sandbox may change the file at a path that has no link in it.
pub type Writable = Arc<dyn Fn(&Path) -> bool + Send + Sync>;
/// Sees each call first, and returns whether the policy's own filter lets it pass.
pub type Observer = Box<dyn FnMut(&Call) -> bool + Send>;

pub struct Broker {
    /// As `filter` made it.
    pub filter: Vec<Instruction>,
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

/// `None` if the call is answered later.
type Reply = Result<Option<Answer>, Errno>;
const GO_ON: Reply = Ok(Some(Answer::GoOn));
const DONE: Reply = returns(0);

const fn returns(value: usize) -> Reply {
    Ok(Some(Answer::Return(value as i64)))
}

fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::INVAL)
}

impl Broker {
    /// The thread ends with the sandbox's last process. If it ends sooner, every brokered call fails.
    pub fn start(self, listener: OwnedFd, init: Pid, observer: Option<Observer>) -> io::Result<Serving> {
        let (listener, (alive, ended)) = (Arc::new(Notifications(listener)), mpsc::channel());
        listener.take_turns();
        let mut server = Server {
            network: Network::new(
                self.routes,
                &self.sockets,
                Arc::clone(&self.writable),
                self.refused,
                init,
            )?,
            stand_ins: StandIns {
                shared_memory: self.shared_memory.map(SharedMemory),
                terminals: self.terminals,
            },
            processes: Processes::new(init),
            filter: self.filter,
            writable: self.writable,
            observer,
        };
        std::thread::Builder::new().name("broker".into()).spawn(move || {
            // Root's calls must fail here as they would inside.
            let none = CapabilitySet::empty();
            let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
            let _ = rustix::thread::set_capabilities(None, sets).and_then(|()| server.serve(&listener));
            drop(alive);
        })?;
        Ok(Serving(ended))
    }
}

struct Server {
    filter: Vec<Instruction>,
    writable: Writable,
    network: Network,
    stand_ins: StandIns,
    processes: Processes,
    observer: Option<Observer>,
}

impl Server {
    fn serve(&mut self, listener: &Arc<Notifications>) -> Result<(), Errno> {
        loop {
            let (traffic, tick) = self.network.interest();
            let mut polled = [PollFd::new(&**listener, PollFlags::IN), PollFd::new(&traffic, PollFlags::IN)];
            let timeout = tick.and_then(|tick| Timespec::try_from(tick).ok());
            rustix::io::retry_on_intr(|| poll(&mut polled, timeout.as_ref()))?;
            let [calls, traffic] = polled.map(|fd| fd.revents());
            if !traffic.is_empty() || tick.is_some() {
                self.network.pump(listener);
            }
            if calls.contains(PollFlags::HUP) {
                return Ok(());
            }
            if let Some(call) = calls.contains(PollFlags::IN).then(|| listener.receive().ok()).flatten() {
                let caller = Caller::new(listener, call);
                caller.answer(self.reply(&caller));
            }
        }
    }

    fn reply(&mut self, caller: &Caller<'_>) -> Reply {
        let Call { number, arguments, .. } = caller.call;
        if let Some(observer) = &mut self.observer {
            if !observer(&caller.call) {
                return Err(Errno::PERM);
            }
            match aee_plan::verdict(&self.filter, Architecture::NATIVE.audit_number(), number, arguments) {
                Some(Instruction::ALLOW) => return GO_ON,
                Some(Instruction::NOTIFY) => {}
                Some(refusal) if refusal >> 16 == Instruction::EPERM >> 16 => {
                    return Err(Errno::from_raw_os_error(i32::from(refusal as u16)));
                }
                _ => return Err(Errno::NOSYS),
            }
        }
        let name = Sysno::new(number as usize).ok_or(Errno::NOSYS)?.name();
        let reply = self.network.reply(name, caller).or_else(|| self.stand_ins.reply(name, caller));
        let reply = reply.or_else(|| attributes::reply(name, caller, &*self.writable));
        reply.or_else(|| self.processes.reply(name, caller)).unwrap_or(Err(Errno::NOSYS))
    }
}

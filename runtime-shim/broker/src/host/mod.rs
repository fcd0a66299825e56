//! Stands in for namespaces, in the supervisor: sockets, message queues, and the calls that name another
//! process.
//!
//! Init receives each call and passes these on. One thread answers them from here, on a copy of init's
//! listener.

pub mod network;
mod processes;
mod queues;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use aee_confine::Channel;
use aee_quota::UnlinkedFiles;
use aee_sys::Notifications;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, Resource, getrlimit};
use syscalls::Sysno;

pub use self::network::Routes;
use self::network::{Network, SocketFile};
use self::processes::Processes;
use self::queues::Queues;
use crate::caller::Caller;
use crate::questions::Forwarded;
use crate::{Reply, drop_capabilities, lock};

/// How long the supervisor waits for the sandbox's last datagrams to be passed on.
const DRAIN_TIME: Duration = Duration::from_secs(1);

/// The part of the broker that runs in the supervisor, in `landlock_only` mode.
pub struct HostBroker {
    /// Brings the calls from init.
    pub forwarded: Channel,
    pub routes: Arc<Routes>,
    /// Receives the unlinked tmpfs files that still count toward `limit memory`.
    pub unlinked: UnlinkedFiles,
}

/// A handle on the running `HostBroker`.
pub struct Serving(mpsc::Receiver<()>);

impl Serving {
    /// Waits briefly for the broker's thread to end. Call it when nothing inside is left running.
    pub fn finish(self) {
        let _ = self.0.recv_timeout(DRAIN_TIME);
    }
}

impl HostBroker {
    /// Starts the thread that serves the calls. It ends with the sandbox's last process. If it ends sooner,
    /// every call that is passed on fails.
    pub fn start(self, listener: OwnedFd, init: Pid) -> io::Result<Serving> {
        let listener = Arc::new(Notifications(listener));
        let (alive, ended) = mpsc::channel();
        let mut server = HostServer {
            network: Network::new(self.routes, init)?,
            unlinked: self.unlinked,
            processes: Processes::new(init),
            queues: Queues::default(),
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

struct HostServer {
    forwarded: Channel,
    network: Network,
    unlinked: UnlinkedFiles,
    processes: Processes,
    queues: Queues,
}

impl HostServer {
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
            if let Some((message, mut descriptors)) =
                calls.contains(PollFlags::IN).then(|| self.forwarded.receive().ok()).flatten()
            {
                self.handle_message(message, descriptors.pop(), listener);
            }
        }
    }

    fn handle_message(
        &mut self,
        message: Forwarded,
        descriptor: Option<OwnedFd>,
        listener: &Arc<Notifications>,
    ) {
        match (message, descriptor) {
            (Forwarded::Call(call), file) => {
                let caller = Caller::new(listener, call);
                caller
                    .answer(file.map(SocketFile::new).transpose().and_then(|file| self.reply(&caller, file)));
            }
            (Forwarded::SocketOf(call), Some(back)) => {
                let socket = self.network.unbound_unix_socket(&Caller::new(listener, call));
                let _ =
                    Channel::from(back).send(&(), socket.as_ref().map(|socket| socket.as_fd()).as_slice());
            }
            (Forwarded::SocketTable { call, name, close_on_exec }, file) => {
                let caller = Caller::new(listener, call);
                caller.answer(
                    file.ok_or(Errno::NFILE)
                        .and_then(|file| self.network.give_table(&caller, &name, file, close_on_exec)),
                );
            }
            (Forwarded::Bound { socket, name }, Some(file)) => {
                let _ = SocketFile::new(file).map(|file| self.network.note_bound(socket, name.into(), file));
            }
            (Forwarded::Unlinked, Some(file)) => {
                // Each takes one of the shim's descriptors, and most of those must stay free for the gateway.
                let most = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4;
                if let Some(files) = lock(&self.unlinked).as_mut().filter(|files| (files.len() as u64) < most)
                {
                    files.push(file.into());
                }
            }
            (_, None) => {}
        }
    }

    fn reply(&mut self, caller: &Caller<'_>, file: Option<SocketFile>) -> Reply {
        let name = Sysno::new(caller.call.number as usize).ok_or(Errno::NOSYS)?.name();
        let reply = self.network.reply(name, caller, file).or_else(|| self.processes.reply(name, caller));
        reply.or_else(|| self.queues.reply(name, caller)).unwrap_or(Err(Errno::NOSYS))
    }
}

//! Unix sockets that have a path: making one, and on older kernels connecting to one.

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::PoisonError;
use std::sync::atomic::Ordering;

use aee_confine::Channel;
use aee_layout::facts;
use aee_plan::Access;
use rustix::fs::FileType;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix};
use rustix::process::fchdir;

use super::decide::Stop;
use super::resolve::Last;
use super::{Outcome, Request, SUCCESS, UNCHANGED_CALL};
use crate::caller::CURRENT_DIRECTORY;
use crate::questions::{Denied, Forwarded};
use crate::{errno, lock};

/// The size of `sockaddr_storage`.
const MAX_ADDRESS_BYTES: usize = 128;

impl Request<'_> {
    fn address(&self) -> Result<Vec<u8>, Errno> {
        let length = usize::try_from(self.caller.int(2)).ok().filter(|length| *length <= MAX_ADDRESS_BYTES);
        self.caller.read(self.caller.word(1), length.ok_or(Errno::INVAL)?)
    }

    /// Without namespaces the supervisor has made each socket, and still has those that are not in use.
    fn socket(&self) -> Result<OwnedFd, Errno> {
        let Some(host) = &self.files().host else {
            return self.caller.copy_of_descriptor(self.caller.int(0));
        };
        let (ours, theirs) = Channel::pair().map_err(errno)?;
        host.send(&Forwarded::SocketOf(self.caller.call), &[theirs.as_fd()]).map_err(errno)?;
        drop(theirs);
        ours.receive::<()>().map_err(errno)?.1.pop().ok_or(Errno::INVAL)
    }
}

fn path_in(address: &[u8]) -> Option<&Path> {
    let rest = address.strip_prefix(&AddressFamily::UNIX.as_raw().to_ne_bytes())?;
    rest.split(|byte| *byte == 0)
        .next()
        .filter(|text| !text.is_empty())
        .map(|text| OsStr::from_bytes(text).as_ref())
}

pub fn bind(request: &Request<'_>) -> Outcome {
    let (files, decider, address) = (request.files(), request.decider, request.address()?);
    let Some(text) = path_in(&address) else {
        return if files.host.is_some() { request.forward() } else { UNCHANGED_CALL };
    };
    let (socket, _names) = (request.socket()?, files.take_all_names());
    let found = files.find(request.caller, CURRENT_DIRECTORY, text, Last::Entry([Errno::ADDRINUSE; 3]))?;
    if found.file.is_some() {
        return Err(Errno::ADDRINUSE.into());
    }
    decider.demand_none(&found, Access::WRITE, &decider.entry_denials(&found)?)?;
    let entry = found.named()?;
    // A socket remembers its address as it was given. That is kept wherever it means the same to the broker.
    let is_portable = !files.has_chroots.load(Ordering::SeqCst)
        && !found
            .spellings
            .iter()
            .map(|path| &**path)
            .chain([text])
            .any(|path| path.iter().any(|name| name == "proc" || name == "fd"));
    // A `connect` that waits depends on the current directory, and must not hold up all that waits for this call.
    let directory =
        (is_portable && text.is_relative()).then(|| files.current_directory.try_write().ok()).flatten();
    if directory.is_some() {
        fchdir(request.caller.descriptor(CURRENT_DIRECTORY)?)?;
    }
    let is_as_given = directory.is_some() || (is_portable && text.is_absolute());
    let bind = || match is_as_given {
        true => aee_sys::bind_as_given(socket.as_fd(), &address).map_err(errno),
        false => net::bind(
            &socket,
            &SocketAddrUnix::new(Path::new(&entry.directory.as_raw_fd().to_string()).join(&entry.name))?,
        ),
    };
    let bound = files.umasks.apply(decider.thread, || decider.act(&found.path, bind));
    if directory.is_some() {
        fchdir(&files.descriptors).unwrap_or_else(|_| aee_sys::exit(1));
    }
    bound??;
    lock(&files.made).files.extend(facts(&entry.directory, &entry.name).map(|made| made.id));
    SUCCESS
}

/// Any `connect` could be made a Unix socket's by another thread, so the broker makes them all.
pub fn connect(request: &Request<'_>) -> Outcome {
    let (files, socket, address) = (request.files(), request.socket()?, request.address()?);
    let is_unix = net::sockopt::socket_domain(&socket)? == AddressFamily::UNIX;
    let wait_for = |call: &(dyn Fn() -> Result<(), Errno> + Sync)| {
        let worker = request.worker;
        files
            .domains
            .run(request.decider.thread, || worker.interruptibly(call))
            .map_err(Stop::from)
            .and(SUCCESS)
    };
    let Some(text) = path_in(&address).filter(|_| is_unix) else {
        return wait_for(&|| aee_sys::connect_as_given(socket.as_fd(), &address).map_err(errno));
    };
    let names = files.keep_names_still();
    let found = files.find(request.caller, CURRENT_DIRECTORY, text, Last::Follow)?;
    drop(names);
    let file = found.existing()?;
    let is_own = !request.decider.is_hosts(&found.path) || lock(&files.made).files.contains(&file.facts.id);
    if found.is(FileType::Socket) && !is_own && !files.setup.sockets.contains(&found.path) {
        // Where it can write, a program takes the first to mean that its own server has gone, and starts another.
        let errno = if request.decider.is_granted(&found.path, Access::WRITE) {
            Errno::CONNREFUSED
        } else {
            Errno::ACCESS
        };
        return Err(Stop::Denied(
            errno,
            Box::new(Denied { path: found.path.into(), access: Access::SOCKET, rule: None, why: None }),
        ));
    }
    let _directory = files.current_directory.read().unwrap_or_else(PoisonError::into_inner);
    wait_for(&|| net::connect(&socket, &SocketAddrUnix::new(file.fd.as_raw_fd().to_string())?))
}

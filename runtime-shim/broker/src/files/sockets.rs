//! Binds Unix sockets to paths, and judges connecting to one where Landlock does not govern that.
//!
//! A socket is reached through the descriptor of the file that was judged, so swapping its path gains
//! nothing.

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::PoisonError;
use std::sync::atomic::Ordering;

use aee_confine::Channel;
use aee_plan::Access;
use rustix::fs::FileType;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix};
use rustix::process::fchdir;

use super::decide::EarlyExit;
use super::paths::{FileHandle, LastComponent, ResolvedPath};
use super::{CONTINUE_CALL, Outcome, Request, SUCCESS};
use crate::caller::AT_FDCWD;
use crate::questions::{Denied, Forwarded};
use crate::{errno, lock};

/// The size of `sockaddr_storage`.
const MAX_ADDRESS_BYTES: usize = 128;

impl Request<'_> {
    fn address(&self) -> Result<Vec<u8>, Errno> {
        let caller = self.caller;
        let [address, length] = match self.name {
            "sendto" => [caller.arg(4), caller.arg(5)],
            // Of several messages, only the first can go to a path in one call.
            "sendmsg" | "sendmmsg" => caller.read_words(caller.arg(1))?,
            _ => [caller.arg(1), caller.arg(2)],
        };
        let length = usize::try_from(length as i32).ok().filter(|length| *length <= MAX_ADDRESS_BYTES);
        caller.read(address, length.ok_or(Errno::INVAL)?)
    }

    /// Finds the file at `text`, and refuses it if it is a socket of the host's that no rule names.
    fn find_reachable(&self, text: &Path) -> Result<FileHandle, EarlyExit> {
        let files = self.files();
        let decider = self.decider;
        let names = files.lock_names_shared();
        let found = files.find(self.caller, AT_FDCWD, text, LastComponent::Follow)?;
        drop(names);
        let is_made_here = lock(&files.creations).files.contains(&found.existing_file()?.facts.id);
        let is_own = is_made_here || !(decider.is_host_path(&found.path) || found.is_out_of_view);
        if !found.is(FileType::Socket) || is_own || files.setup.sockets.contains(&found.path) {
            return Ok(found.file.ok_or(Errno::NOENT)?);
        }
        // Where it can write, a program takes `ECONNREFUSED` to mean that its own server has gone, and starts
        // another.
        let errno =
            if decider.is_granted(&found.path, Access::WRITE) { Errno::CONNREFUSED } else { Errno::ACCESS };
        let generation = decider.rules.generation;
        let denied =
            Denied { path: found.path.into(), access: Access::SOCKET, rule: None, generation, why: None };
        Err(EarlyExit::Denied(errno, Box::new(denied)))
    }

    /// Returns whether `text` leads the kernel to the directory that holds `found`, as it always does in
    /// namespaces.
    fn has_native_directory(&self, text: &Path, found: &ResolvedPath) -> Result<bool, Errno> {
        if self.files().landlock_only.is_none() {
            return Ok(true);
        }
        let file = Some(FileHandle::new(found.directory_entry()?.directory.try_clone().map_err(errno)?)?);
        let start = self.caller.descriptor(AT_FDCWD)?;
        let above = text.parent().unwrap_or(text).join(".");
        Ok(self.files().leads_there_natively(
            &start,
            &above,
            true,
            &ResolvedPath { file, ..ResolvedPath::default() },
        ))
    }

    /// Returns a copy of the socket that the call names. In `landlock_only` mode the supervisor has made each
    /// socket, and still has those that are neither connected nor listening.
    fn socket(&self) -> Result<OwnedFd, Errno> {
        let Some(host) = &self.files().host else {
            return self.caller.copy_of_descriptor(self.caller.int_arg(0));
        };
        let (ours, theirs) = Channel::pair().map_err(errno)?;
        host.send(&Forwarded::SocketOf(self.caller.call), &[theirs.as_fd()]).map_err(errno)?;
        drop(theirs);
        ours.receive::<()>().map_err(errno)?.1.pop().ok_or(Errno::INVAL)
    }
}

/// Returns the path in a `sockaddr_un`, or `None` for an abstract name or another family.
fn path_in(address: &[u8]) -> Option<&Path> {
    let rest = address.strip_prefix(&AddressFamily::UNIX.as_raw().to_ne_bytes())?;
    rest.split(|byte| *byte == 0)
        .next()
        .filter(|text| !text.is_empty())
        .map(|text| OsStr::from_bytes(text).as_ref())
}

pub fn bind(request: &Request<'_>) -> Outcome {
    let files = request.files();
    let decider = request.decider;
    let address = request.address()?;
    let Some(text) = path_in(&address) else {
        return if files.host.is_some() { request.forward(None) } else { CONTINUE_CALL };
    };
    let socket = request.socket()?;
    let _names = files.lock_names_exclusive();
    let found = files.find(request.caller, AT_FDCWD, text, LastComponent::Entry([Errno::ADDRINUSE; 3]))?;
    if found.file.is_some() {
        return Err(Errno::ADDRINUSE.into());
    }
    decider.refuse_if_denied(&found, Access::WRITE, &decider.entry_denials(&found)?)?;
    let entry = found.directory_entry()?;
    // A socket remembers its address as it was given. That is kept wherever it means the same to the broker.
    let is_portable = !files.has_chroots.load(Ordering::SeqCst)
        && request.has_native_directory(text, &found)?
        && !found
            .spellings
            .iter()
            .map(|path| &**path)
            .chain([text])
            .any(|path| path.iter().any(|name| name == "proc" || name == "fd"));
    // A blocked `connect` holds the lock of the current directory. Waiting for it here would hold up every
    // call that waits for this one.
    let directory =
        (is_portable && text.is_relative()).then(|| files.current_directory.try_write().ok()).flatten();
    if directory.is_some() {
        fchdir(request.caller.descriptor(AT_FDCWD)?)?;
    }
    let is_as_given = directory.is_some() || (is_portable && text.is_absolute());
    let real =
        files.landlock_only.as_ref().and_then(|root| SocketAddrUnix::new(root.table.real(&found.path)).ok());
    let bind = || match is_as_given {
        true => aee_sys::bind_as_given(socket.as_fd(), &address).map_err(errno),
        false if let Some(real) = &real => net::bind(&socket, real),
        false => net::bind(
            &socket,
            &SocketAddrUnix::new(Path::new(&entry.directory.as_raw_fd().to_string()).join(&entry.name))?,
        ),
    };
    let bound = files.umasks.apply(decider.thread, || decider.run_as_caller(&found.path, bind));
    if directory.is_some() {
        fchdir(&files.descriptors).unwrap_or_else(|_| aee_sys::exit(1));
    }
    bound??;
    decider.log_creation(&found.path, FileType::Socket);
    let Some(file) = files.look_up(&entry.directory, &found.path)? else { return SUCCESS };
    lock(&files.creations).files.insert(file.facts.id);
    if let Some(host) = &files.host {
        let bound = Forwarded::Bound { socket: rustix::fs::fstat(&socket)?.st_ino, name: text.into() };
        host.send(&bound, &[file.fd.as_fd()]).map_err(errno)?;
    }
    SUCCESS
}

/// Passes the call to the supervisor with the file that its address names. In `landlock_only` mode the
/// supervisor connects and sends, but only init knows where a path leads.
pub fn forward_with_target(request: &Request<'_>) -> Outcome {
    let address = request.address().unwrap_or_default();
    let target = path_in(&address).map(|text| request.find_reachable(text)).transpose()?;
    request.forward(target.as_ref().map(|file| file.fd.as_fd()))
}

/// Serves `connect` in namespaces. Another thread could turn any such call into one on a Unix socket, so the
/// broker makes them all.
pub fn connect(request: &Request<'_>) -> Outcome {
    let files = request.files();
    let socket = request.socket()?;
    let address = request.address()?;
    let is_unix = net::sockopt::socket_domain(&socket)? == AddressFamily::UNIX;
    let wait_for = |call: &(dyn Fn() -> Result<(), Errno> + Sync)| {
        let worker = request.worker;
        files
            .domains
            .run(request.decider.thread, || worker.interruptibly(call))
            .map_err(EarlyExit::from)
            .and(SUCCESS)
    };
    let Some(text) = path_in(&address).filter(|_| is_unix) else {
        return wait_for(&|| aee_sys::connect_as_given(socket.as_fd(), &address).map_err(errno));
    };
    let file = request.find_reachable(text)?;
    let _directory = files.current_directory.read().unwrap_or_else(PoisonError::into_inner);
    wait_for(&|| net::connect(&socket, &SocketAddrUnix::new(file.fd.as_raw_fd().to_string())?))
}

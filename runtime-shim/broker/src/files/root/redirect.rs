//! Serves the calls that nobody can make for the caller, such as `chdir`, an `O_PATH` open and adding an
//! inotify watch.
//!
//! Where the kernel would find the right file by itself, the call continues. Otherwise the tracer has the
//! caller make it again with the real path. Neither way can open or run what Landlock does not grant.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use rustix::fs::{self, AtFlags, Mode};
use rustix::io::Errno;

use crate::caller::{AT_FDCWD, O_PATH_FLAGS};
use crate::files::decide::EarlyExit;
use crate::files::paths::{LastComponent, ResolvedPath};
use crate::files::{CONTINUE_CALL, Outcome, Request};
use crate::questions::{Obstacle, Question};
use crate::service::{Redirection, TemporaryLink};

/// The longest path that is passed as it is. The path is written below the caller's stack pointer, where a
/// goroutine has little room. A longer one goes through a link to its directory, and is then not much longer
/// than its last name.
const MAX_DIRECT_BYTES: usize = 200;
const IN_DONT_FOLLOW: u64 = 0x0200_0000;

/// A path in a call's arguments.
pub struct PathArgument<'a> {
    pub position: usize,
    pub directory: i32,
    pub text: &'a Path,
    pub follows: bool,
}

impl Request<'_> {
    /// Opens the directory where the kernel would start to look.
    fn start_of(&self, argument: &PathArgument<'_>) -> Result<OwnedFd, Errno> {
        match argument.text.is_absolute() {
            true => fs::open("/", O_PATH_FLAGS, Mode::empty()),
            false => self.caller.descriptor(argument.directory),
        }
    }

    /// Returns whether the kernel would find the same file by itself.
    pub(super) fn is_native(&self, argument: &PathArgument<'_>, found: &ResolvedPath) -> Result<bool, Errno> {
        found.existing_file()?;
        Ok(self.files().leads_there_natively(
            &self.start_of(argument)?,
            argument.text,
            argument.follows,
            found,
        ))
    }

    pub(super) fn is_traced(&self) -> bool {
        self.root().is_ok_and(|root| root.traced.is_tracing(self.caller.call.thread))
    }

    /// Lets the call continue, or redirects it to `found`. Returns `None` if that needs the tracer, and the
    /// thread is not ours to trace, as under a debugger.
    pub(in crate::files) fn let_caller_reach(
        &self,
        argument: &PathArgument<'_>,
        found: &ResolvedPath,
    ) -> Result<Option<Outcome>, EarlyExit> {
        if self.is_native(argument, found)? {
            return Ok(Some(CONTINUE_CALL));
        }
        if !self.is_traced() {
            return Ok(None);
        }
        let (path, link) = self.short_path_to(found)?;
        Ok(Some(self.redirect(Redirection::Path {
            position: argument.position,
            path,
            _link: link,
            program: None,
        })))
    }

    /// Returns a short real path to the file. Its last name is the file's own, and not a link to that.
    pub(super) fn short_path_to(
        &self,
        found: &ResolvedPath,
    ) -> Result<(PathBuf, Option<TemporaryLink>), Errno> {
        let real = self.root()?.table.real(&found.path);
        match real.parent().zip(real.file_name()).filter(|_| real.as_os_str().len() > MAX_DIRECT_BYTES) {
            Some((parent, name)) => {
                self.link_to(parent, "d".as_ref()).map(|link| (link.path().join(name), Some(link)))
            }
            None => Ok((real, None)),
        }
    }

    pub(super) fn link_to(&self, target: &Path, name: &OsStr) -> Result<TemporaryLink, Errno> {
        let root = self.root()?;
        let number = root.last_link.fetch_add(1, Ordering::Relaxed);
        TemporaryLink::new(root.links.join(number.to_string()).join(name), target)
    }

    pub(super) fn redirect(&self, redirection: Redirection) -> Outcome {
        Ok(self.root()?.traced.redirect(self.caller.call, redirection)?)
    }

    /// Tells the user why an allowed call cannot be served, and fails it with `EACCES`.
    pub(super) fn give_up(&self, path: &Path, obstacle: Obstacle) -> Outcome {
        self.files().notify_supervisor(Question::Impossible {
            call: self.name.to_owned(),
            path: path.into(),
            obstacle,
        });
        Err(Errno::ACCESS.into())
    }

    /// Returns whether the kernel would find the host's directory of the same path. As a current directory,
    /// that does as well as the sandbox's own.
    fn has_namesake_on_the_host(&self, argument: &PathArgument<'_>, found: &ResolvedPath) -> bool {
        let native = self
            .start_of(argument)
            .and_then(|start| fs::openat(start, argument.text, O_PATH_FLAGS, Mode::empty()));
        native.and_then(|native| self.files().real_path_of(&native)).is_ok_and(|real| real == found.path)
    }
}

/// Serves `chdir`, `chroot`, `inotify_add_watch` and `name_to_handle_at`.
pub fn redirect_path_call(request: &Request<'_>) -> Outcome {
    let caller = request.caller;
    let flags = AtFlags::from_bits_retain(caller.arg(4) as u32);
    let (position, directory, follows) = match request.name {
        "inotify_add_watch" => (1, AT_FDCWD, caller.arg(2) & IN_DONT_FOLLOW == 0),
        "name_to_handle_at" => (1, caller.int_arg(0), flags.contains(AtFlags::SYMLINK_FOLLOW)),
        _ => (0, AT_FDCWD, true),
    };
    let text = caller.read_path(caller.arg(position))?;
    if text.as_os_str().is_empty() {
        return CONTINUE_CALL;
    }
    let found = request.files().find(caller, directory, &text, LastComponent::following(follows))?;
    let argument = PathArgument { position, directory, text: &text, follows };
    match request.let_caller_reach(&argument, &found)? {
        Some(outcome) => outcome,
        None if request.name == "chdir" && request.has_namesake_on_the_host(&argument, &found) => {
            CONTINUE_CALL
        }
        None => request.give_up(&found.path, Obstacle::Untraced),
    }
}

//! Shows a sandbox in `landlock_only` mode the root that it would have in a mount namespace.
//!
//! The calls that name a path wait for the broker, which resolves it through the `MountTable`. So what is not
//! granted does not exist, and `/tmp` and the home are the sandbox's own at their usual paths.
//!
//! | Calls | How they are served |
//! |---|---|
//! | Those that open or change a file | The broker makes them, as it does in namespaces |
//! | Those that describe one | `lookups` makes them, and writes the result into the caller's memory |
//! | Those that only the caller can make | `redirect` and `programs` have the tracer put in the real path |
//!
//! A program can still get the kernel to look up a host's path: by racing the broker, or by passing
//! `AT_EMPTY_PATH`, which the filter takes for `fstat`. Landlock then refuses to open or run that file, and
//! an `O_PATH` descriptor of it leads nowhere.

mod landlock;
pub mod listings;
pub mod lookups;
pub mod programs;
pub mod redirect;
mod shared_files;
mod terminals;

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use aee_files::{MountTable, facts, open_without_links};
use aee_quota::ProcessTree;
use foldhash::HashMap;
use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::Errno;

pub use self::landlock::extend_landlock_rule;
use self::listings::Listings;
pub use self::terminals::{OPEN_PEER, Terminals, open_peer};
use super::FileBroker;
use super::paths::{FileHandle, ResolvedPath};
use super::procfs::process_of;
use crate::caller::O_PATH_FLAGS;
use crate::errno;
use crate::ipc::Ipc;
use crate::service::SharedTracer;

/// What the broker needs to show the sandbox its root in `landlock_only` mode.
#[derive(Clone)]
pub struct RootSetup {
    pub table: MountTable,
    /// An empty directory for temporary links, which the broker may write in and the sandbox does not see.
    pub links: PathBuf,
}

/// The state that stands in for the mount, PID and IPC namespaces.
pub struct VirtualRoot {
    pub table: MountTable,
    /// The granted files as they were at the launch. Landlock's rule stays with a file that the user
    /// replaces.
    pinned: HashMap<PathBuf, OwnedFd>,
    links: PathBuf,
    last_link: AtomicU64,
    traced: Arc<SharedTracer>,
    pub terminals: Terminals,
    pub listings: Listings,
    pub ipc: Ipc,
}

impl VirtualRoot {
    pub fn new(RootSetup { table, links }: RootSetup, traced: Arc<SharedTracer>) -> Self {
        let pin = |path: &PathBuf| {
            facts(CWD, path).ok().filter(|found| found.kind.is_file())?;
            Some((path.clone(), open_without_links(path, O_PATH_FLAGS, Mode::empty()).ok()?))
        };
        let pinned =
            table.all().filter(|mount| mount.is_in_place()).filter_map(|mount| pin(&mount.path)).collect();
        Self {
            table,
            pinned,
            links,
            last_link: AtomicU64::new(0),
            traced,
            terminals: Terminals::new(),
            listings: Listings::default(),
            ipc: Ipc::new(),
        }
    }

    pub fn is_pinned(&self, path: &Path) -> bool {
        self.pinned.contains_key(path)
    }

    /// Returns whether the sandbox sees the host's file of the same name at `path`.
    pub fn is_in_place(&self, path: &Path) -> bool {
        self.table.holding(path).is_some_and(|mount| mount.is_in_place())
    }

    /// Returns whether `path` is the part of /proc or the terminal of a process outside. Open the file before
    /// asking.
    pub fn hides(&self, path: &Path) -> bool {
        let is_own = |id: u32| {
            self.traced.is_tracing(id)
                || id == std::process::id()
                || ProcessTree::new(rustix::process::getpid()).contains(id.cast_signed()) == Some(true)
        };
        process_of(path).is_some_and(|(id, _)| !is_own(id)) || self.terminals.is_foreign(path)
    }
}

/// These apply the `MountTable`. In namespaces the kernel has the sandbox's mounts, and they change nothing.
impl FileBroker {
    /// Opens what the sandbox has at `path`, which has no `..` in it. It fails if there is a link on the way.
    pub(super) fn open_path(&self, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
        let Some(root) = &self.landlock_only else { return open_without_links(path, flags, Mode::empty()) };
        match root.pinned.get(path).filter(|_| flags - OFlags::NOFOLLOW == O_PATH_FLAGS) {
            Some(pinned) => pinned.try_clone().map_err(errno),
            None => open_without_links(&root.table.real(path), flags, Mode::empty()),
        }
    }

    pub(super) fn is_hidden(&self, path: &Path) -> bool {
        self.landlock_only.as_ref().is_some_and(|root| root.hides(path))
    }

    /// Returns whether the entry at `path` is covered by what the table mounts there.
    pub(super) fn is_mount_point(&self, path: &Path) -> bool {
        self.landlock_only.as_ref().is_some_and(|root| root.table.starting_at(path).is_some())
    }

    pub(super) fn crosses_mounts(&self, one: &Path, other: &Path) -> bool {
        self.landlock_only.as_ref().is_some_and(|root| {
            let top = |path| root.table.holding(path).map(|mount| &mount.path);
            top(one) != top(other)
        })
    }

    /// Returns the sandbox's name for a real path. Programs find real paths in /proc/self/maps, and may use
    /// them.
    pub fn shown(&self, real: PathBuf) -> PathBuf {
        self.landlock_only.as_ref().and_then(|root| root.table.shown(&real)).unwrap_or(real)
    }

    /// Returns where the file that the sandbox knows by this path really is.
    pub fn real(&self, shown: &Path) -> PathBuf {
        self.landlock_only.as_ref().map_or_else(|| shown.to_owned(), |root| root.table.real(shown))
    }

    /// Returns whether the sandbox has another file, or none, under the name of the one that is really at
    /// `real`.
    pub(super) fn is_out_of_view(&self, real: &Path) -> bool {
        self.landlock_only.as_ref().is_some_and(|root| {
            real.is_absolute() && root.table.shown(real).is_none() && !root.is_in_place(real)
        })
    }

    /// Returns whether the kernel would find the same file by the caller's own path, which starts at `start`
    /// if it is relative.
    pub(super) fn leads_there_natively(
        &self,
        start: &OwnedFd,
        text: &Path,
        follows: bool,
        found: &ResolvedPath,
    ) -> bool {
        // These lead through the links of procfs, which mean the caller only when the caller follows them.
        if found.is_by_descriptor || found.path.starts_with("/proc") {
            let start = self.real_path_of(start).unwrap_or_default();
            return ["/proc", "/dev"].iter().any(|top| start.join(text).starts_with(top))
                && self.shown(start.clone()) == start;
        }
        let flags = if follows { O_PATH_FLAGS } else { O_PATH_FLAGS | OFlags::NOFOLLOW };
        let native = rustix::fs::openat(start, text, flags, Mode::empty()).and_then(FileHandle::new);
        let identity = |file: &FileHandle| (file.facts.id, file.facts.mount);
        native.is_ok_and(|native| found.file.as_ref().map(identity) == Some(identity(&native)))
    }
}

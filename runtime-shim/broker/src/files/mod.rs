//! Decides what narrows the file grants, at the moment of each access.
//!
//! `resolve` finds what a call names, `decide` and `excuses` judge it, and a handler makes the call. Where
//! files are brokered the command itself has no Landlock right to write, so a call that is allowed to
//! continue can change nothing.

mod attributes;
mod checkout;
mod decide;
mod domains;
mod excuses;
mod labels;
mod moves;
mod names;
mod open;
mod other_names;
mod overlay;
mod paths;
mod procfs;
mod programs;
mod recording;
mod repository;
mod resolve;
mod root;
mod scripts;
mod sockets;
mod staging;
mod umask;
mod walk;
mod writers;

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use aee_confine::Channel;
use aee_files::{FileId, Places, Regions, Rules, RulesUpdate, facts};
use aee_plan::Access;
use aee_sys::Answer;
use foldhash::HashMap;
use rustix::fs::{Mode, OFlags, fcntl_getfl};
use rustix::io::Errno;
use rustix::process::Pid;

use self::checkout::Checkouts;
use self::decide::{Decider, EarlyExit, Subject};
use self::domains::LandlockDomains;
use self::excuses::Creations;
pub use self::labels::LabelSetup;
use self::other_names::OtherNames;
use self::paths::LastComponent;
pub use self::root::listings::LISTINGS;
pub use self::root::{OPEN_PEER, RootSetup};
use self::root::{VirtualRoot, listings, lookups, redirect};
pub use self::staging::DUPLICATING_COMMANDS;
use self::staging::Staging;
use self::umask::Umasks;
use self::writers::Writers;
use crate::activity::ActivityRecorder;
use crate::caller::{Caller, O_PATH_FLAGS};
use crate::coverage::Coverage;
use crate::procfs::procfs_root;
use crate::service::{SharedTracer, Worker};
use crate::{CONTINUE, Reply};

/// Staged files get descriptors in this range, so that the seccomp filter can recognise calls on them.
pub const STAGED: Range<i32> = 752..768;

/// The permission bits of a mode.
const ACCESSPERMS: u32 = 0o777;
/// The permission bits of a mode, with the set-ID and sticky bits.
const ALLPERMS: u32 = 0o7777;

/// The file rules, as matched against the host, and what else the broker needs to enforce them.
pub struct FileSetup {
    pub places: Places,
    pub rules: Rules,
    pub regions: Regions,
    /// Whether the workspace is an overlay.
    pub is_layered: bool,
    /// The paths where the command keeps its own right to write, since it matters there who opens a file.
    pub direct_writes: Vec<PathBuf>,
    /// The git directories whose refs are on record, whatever they look like.
    pub repositories: Vec<PathBuf>,
    /// The host's sockets that may be connected to.
    pub sockets: Vec<PathBuf>,
    /// The root to show the sandbox, in `landlock_only` mode.
    pub root: Option<RootSetup>,
    pub labels: LabelSetup,
}

/// Serves the calls on files. All workers share it.
pub struct FileBroker {
    setup: FileSetup,
    coverage: Coverage,
    supervisor: Arc<Channel>,
    host: Option<Arc<Channel>>,
    root: Arc<OwnedFd>,
    /// This stands in for the namespaces, in `landlock_only` mode.
    pub landlock_only: Option<VirtualRoot>,
    /// Our own `fd` directory in procfs. It is also our current directory, for calls that take nothing but a
    /// path.
    descriptors: OwnedFd,
    /// This is locked for writing while the current directory is not `descriptors`.
    current_directory: RwLock<()>,
    /// Each call that gives a file another name locks this for writing, and each that relies on a name for
    /// reading.
    names_lock: RwLock<()>,
    /// This is locked for reading while the broker still has a file open that it gave a caller to write.
    writable_copies: RwLock<()>,
    /// Counts up before and after each move of a directory, like a seqlock, for reads that take no lock.
    directory_moves: AtomicU64,
    /// Whether any caller has called `chroot`, and so may have a root of its own.
    has_chroots: AtomicBool,
    /// The standard streams may be opened again in the mode that they have, wherever their files are.
    streams: Vec<(FileId, Access)>,
    other_names: OtherNames,
    /// This is locked while the labels settle, and while a file is readied for a writer.
    writers: Mutex<Writers>,
    creations: Mutex<Creations>,
    staging: Staging,
    checkouts: Checkouts,
    umasks: Umasks,
    pub domains: LandlockDomains,
    /// The denials and the changes of refs that the supervisor has heard of, each with whether it is a denial.
    reported: Mutex<HashMap<String, bool>>,
    activity: Option<Arc<ActivityRecorder>>,
}

/// A waiting call, with all that its handler needs.
struct Request<'a> {
    decider: &'a Decider<'a>,
    caller: &'a Caller<'a>,
    worker: &'a Worker,
    name: &'a str,
}

/// What a handler returns: a `Reply`, or the reason why it stopped early.
type Outcome = Result<Option<Answer>, EarlyExit>;
const SUCCESS: Outcome = Ok(Some(Answer::Return(0)));
const CONTINUE_CALL: Outcome = Ok(Some(Answer::GoOn));

impl FileBroker {
    /// Changes the process's current directory to `descriptors`. `sees_exits` says that `forget` will be
    /// called for every thread.
    pub fn new(
        mut setup: FileSetup,
        coverage: Coverage,
        (supervisor, host): (Arc<Channel>, Option<Arc<Channel>>),
        (traced, sees_exits): (&Arc<SharedTracer>, bool),
        activity: Option<Arc<ActivityRecorder>>,
    ) -> io::Result<Self> {
        let descriptors = rustix::fs::openat(procfs_root()?, "self/fd", O_PATH_FLAGS, Mode::empty())?;
        rustix::process::fchdir(&descriptors)?;
        let stream = |fd| {
            let access = match fcntl_getfl(fd).ok()? & OFlags::ACCMODE {
                OFlags::RDONLY => Access::READ,
                OFlags::WRONLY => Access::WRITE,
                _ => Access::READ | Access::WRITE,
            };
            Some((facts(fd, "").ok()?.id, access))
        };
        let streams = [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()].map(stream).to_vec();
        let landlock_only = setup.root.take().map(|root| VirtualRoot::new(root, Arc::clone(traced)));
        let top = landlock_only.as_ref().map_or("/".into(), |root| root.table.real("/".as_ref()));
        if !setup.labels.declared.is_empty() {
            setup.rules.set_labels(setup.labels.at_launch.clone());
        }
        Ok(Self {
            writers: Mutex::default(),
            other_names: OtherNames::new(setup.rules.clone()),
            setup,
            coverage,
            supervisor,
            host,
            root: Arc::new(rustix::fs::open(top, O_PATH_FLAGS, Mode::empty())?),
            landlock_only,
            descriptors,
            current_directory: RwLock::default(),
            names_lock: RwLock::default(),
            writable_copies: RwLock::default(),
            directory_moves: AtomicU64::default(),
            has_chroots: AtomicBool::default(),
            streams: streams.into_iter().flatten().collect(),
            creations: Mutex::default(),
            staging: Staging::default(),
            checkouts: Checkouts::default(),
            umasks: Umasks::new(coverage.scope.writes, sees_exits),
            domains: LandlockDomains::default(),
            reported: Mutex::default(),
            activity,
        })
    }

    /// Serves a call on files or, in `landlock_only` mode, on System V IPC. Returns `None` for any other
    /// call.
    pub fn reply(&self, name: &str, caller: &Caller<'_>, worker: &Worker) -> Option<Reply> {
        let Coverage { scope, connects, .. } = self.coverage;
        if let Some(reply) = self.landlock_only.as_ref().and_then(|root| root.ipc.reply(name, caller)) {
            return Some(reply);
        }
        if name == "chroot" {
            self.has_chroots.store(true, Ordering::SeqCst);
        }
        let handler: fn(&Request<'_>) -> Outcome = match name {
            "ioctl" if caller.arg(1) as u32 == OPEN_PEER => root::open_peer,
            _ if let Some(handler) = landlock_only_handler(name).filter(|_| self.landlock_only.is_some()) => {
                handler
            }
            _ if attributes::is_attribute_call(name) => attributes::change,
            "bind" if scope.writes || connects => sockets::bind,
            "connect" if connects => sockets::connect,
            _ if !scope.writes => return None,
            "open" | "openat" | "openat2" | "creat" => open::open,
            "mkdir" | "mkdirat" => names::make_directory,
            "mknod" | "mknodat" => names::make_node,
            "symlink" | "symlinkat" => names::make_symlink,
            "link" | "linkat" => names::link,
            "unlink" | "unlinkat" | "rmdir" => names::remove,
            "rename" | "renameat" | "renameat2" => names::rename,
            "access" | "faccessat" | "faccessat2" => programs::access,
            "execve" | "execveat" => programs::execute,
            "mmap" => programs::map,
            "close" | "fstat" | "newfstatat" | "fstatat" | "statx" | "dup" | "dup2" | "dup3" => {
                staging::use_descriptor
            }
            "fcntl" if DUPLICATING_COMMANDS.contains(&(caller.arg(1) as u32)) => staging::use_descriptor,
            "landlock_restrict_self" => return Some(self.domains.restrict(caller)),
            "umask" => return Some(self.umasks.note_change(caller)),
            "landlock_create_ruleset" => return Some(self.domains.create_ruleset(caller)),
            "chroot" => return Some(CONTINUE),
            _ => return None,
        };
        self.publish_finished();
        Some(
            self.decide(Subject::Waiting(caller), |decider| {
                handler(&Request { decider, caller, worker, name })
            }),
        )
    }

    /// Decides each later call by a reload's rules.
    pub fn replace_rules(&self, update: RulesUpdate<'_>) {
        self.other_names.replace_rules(update);
    }

    /// Drops what is known about a thread that has ended.
    pub fn forget(&self, thread: Pid) {
        let thread = thread.as_raw_pid().cast_unsigned();
        self.umasks.forget(thread);
        self.checkouts.forget(thread);
        self.domains.forget(thread);
        if let Some(root) = &self.landlock_only {
            root.listings.forget(thread);
        }
    }

    fn lock_names_shared(&self) -> RwLockReadGuard<'_, ()> {
        self.names_lock.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn lock_names_exclusive(&self) -> RwLockWriteGuard<'_, ()> {
        self.names_lock.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Returns the handler of a call that only `landlock_only` mode brokers, or that it handles differently.
fn landlock_only_handler(name: &str) -> Option<fn(&Request<'_>) -> Outcome> {
    Some(match name {
        "stat" | "lstat" | "newfstatat" | "fstatat" | "statx" | "statfs" => lookups::status,
        "readlink" | "readlinkat" => lookups::link_target,
        "getxattr" | "lgetxattr" | "listxattr" | "llistxattr" => lookups::extended_attributes,
        "getcwd" => lookups::current_directory,
        "getdents64" => listings::list,
        "chdir" | "chroot" | "inotify_add_watch" | "name_to_handle_at" => redirect::redirect_path_call,
        "execve" | "execveat" => root::programs::execute,
        "landlock_add_rule" => root::extend_landlock_rule,
        "connect" | "sendto" | "sendmsg" | "sendmmsg" => sockets::forward_with_target,
        _ => return None,
    })
}

impl Request<'_> {
    fn root(&self) -> Result<&VirtualRoot, Errno> {
        self.files().landlock_only.as_ref().ok_or(Errno::NOSYS)
    }

    fn files(&self) -> &FileBroker {
        self.decider.files
    }

    /// Leaves the call to the part of the broker that runs in the supervisor.
    fn forward(&self, socket: Option<BorrowedFd<'_>>) -> Outcome {
        Ok(crate::questions::forward(self.files().host.as_deref(), self.caller.call, socket)?)
    }

    /// Reads a path at `position`, after its directory if this is an `*at` call. Returns the directory, the
    /// path, and the position of the next argument.
    fn path_at(&self, position: usize) -> Result<(i32, PathBuf, usize), EarlyExit> {
        let has_directory = self.name.ends_with("at") || self.name.ends_with("at2");
        let directory = if has_directory { self.caller.int_arg(position) } else { crate::caller::AT_FDCWD };
        let position = position + usize::from(has_directory);
        Ok((directory, self.caller.read_path(self.caller.arg(position))?, position + 1))
    }
}

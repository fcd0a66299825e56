//! Builds the sandbox's root from its steps.
//!
//! Three trees are stacked on `/`: the host's, a scratch tmpfs, and the new root.
//! Only the top one can be reached by a path. Init closes its descriptors to the other
//! two before the command starts.
//!
//! Every path is opened without following links, so a link planted after the
//! layout was decided fails the launch instead of redirecting a mount.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{
    Dir, FileType, Mode, OFlags, ResolveFlags, fstat, mkdirat, mknodat, open, openat, openat2, symlinkat,
};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags as Attr, MoveMountFlags, OpenTreeFlags, fsconfig_create,
    fsconfig_set_string, fsmount, fsopen, move_mount, open_tree,
};

use crate::failure::{CHROOT, PROCESSES, ROOT, TMPFS};
use crate::grants::Rulesets;
use crate::{Context, Failure, Mediation, MountKind, MountStep, Sandbox};

const NOSUID_NODEV: Attr = Attr::MOUNT_ATTR_NOSUID.union(Attr::MOUNT_ATTR_NODEV);
const SEALED: Attr = NOSUID_NODEV.union(Attr::MOUNT_ATTR_RDONLY).union(Attr::MOUNT_ATTR_NOEXEC);
/// Each hand-over wakes another thread, and until then each of the files takes a descriptor.
const PLACED_AT_ONCE: usize = 8;

/// The sandbox's root, with the descriptors that were needed to build it.
pub struct SandboxRoot {
    host: OwnedFd,
    pub scratch: OwnedFd,
    /// The new root. Until the first step has made it, this is a copy of `scratch`.
    root: OwnedFd,
    next_name: usize,
    last_parent: Option<(PathBuf, Arc<OwnedFd>)>,
    /// The skeleton directories, which stay writable until the steps under them are done.
    skeletons: Vec<OwnedFd>,
    pub devpts: Option<OwnedFd>,
    /// The sandbox's own /proc.
    pub procfs: Option<OwnedFd>,
    /// Why a /proc of the sandbox's own is missing.
    pub procfs_failure: Option<Failure>,
}

impl SandboxRoot {
    /// Mounts each step, and passes what is then at its path to `hand_over`, several at a time. The caller stays in the
    /// old root until `enter`.
    pub fn build<'a>(
        sandbox: &'a Sandbox,
        hand_over: impl Fn(Vec<(OwnedFd, &'a MountStep)>),
    ) -> Result<Self, Failure> {
        let mut this = Self::with_scratch(sandbox)?;
        let (first, rest) = sandbox.steps.split_first().ok_or(Errno::INVAL).step("find the root's step")?;
        // A grant of `/` is copied before anything is stacked on it.
        let early = matches!(first.what, MountKind::Bind { .. })
            .then(|| this.detached_mount(first, true))
            .transpose()
            .step(ROOT)?;
        attach(&this.scratch, &this.host).step(TMPFS)?;
        this.root = early.map_or_else(|| this.detached_mount(first, true), Ok).step(ROOT)?;
        attach(&this.root, &this.host).step("mount the root")?;
        let mut placed = vec![(this.root.try_clone().step(ROOT)?, first)];
        for step in rest {
            if placed.len() == PLACED_AT_ONCE {
                hand_over(std::mem::take(&mut placed));
            }
            match this.apply(step) {
                Ok(file) => placed.extend(file.map(|file| (file, step))),
                Err(error) if matches!(step.what, MountKind::Procfs { .. }) => {
                    this.procfs_failure = Err::<(), _>(error).step(PROCESSES).err();
                    // Where `/` is granted, the host's /proc would show instead.
                    this.apply(&MountStep { what: MountKind::Mask, ..step.clone() })
                        .at("hide", &step.path)?;
                }
                Err(_) if matches!(step.what, MountKind::BindFrom(_)) => {}
                Err(error) => return Err(error).at("mount", &step.path),
            }
        }
        hand_over(placed);
        this.seal_skeletons().map(|()| this)
    }

    /// Adds the rules that belong to no step.
    pub fn grant_own(&mut self, sandbox: &Sandbox, grants: &mut Rulesets<'_>) -> Result<(), Failure> {
        grants.allow_listing(self.root.as_fd()).step("grant /")?;
        if sandbox.files != Mediation::None && self.procfs.is_none() {
            // The broker reads its callers' entries in /proc, so it gets a procfs even if the sandbox has
            // none.
            let hidden = self.procfs.insert(new_mount("proc", &[], SEALED).step(PROCESSES)?);
            grants
                .add_for_init(OwnedFd::as_fd(hidden), aee_plan::Access::READ)
                .step("grant init its own files")?;
        }
        Ok(())
    }

    /// Opens the host's root, and makes the scratch tmpfs with the masks in it.
    fn with_scratch(sandbox: &Sandbox) -> Result<Self, Failure> {
        let host = open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).step("open the host's root")?;
        let limits = [("size", sandbox.limits.private_bytes), ("nr_inodes", sandbox.limits.private_files)];
        let limits: Vec<_> =
            limits.iter().filter_map(|(key, most)| Some((*key, most.as_ref()?.to_string()))).collect();
        let options: Vec<_> = limits.iter().map(|(key, most)| (*key, most.as_str())).collect();
        let scratch = new_mount("tmpfs", &options, NOSUID_NODEV).step(TMPFS)?;
        mkdirat(&scratch, "mask", Mode::empty())
            .and_then(|()| empty_file(&scratch, "mask-file".as_ref()))
            .step("create the masks")?;
        let root = scratch.try_clone().step("keep the tmpfs open")?;
        Ok(Self {
            host,
            scratch,
            root,
            next_name: 0,
            last_parent: None,
            skeletons: Vec::new(),
            devpts: None,
            procfs: None,
            procfs_failure: None,
        })
    }

    pub fn enter(&self) -> Result<(), Failure> {
        rustix::process::fchdir(&self.root).and_then(|()| rustix::process::chroot(".")).step(CHROOT)
    }

    fn seal_skeletons(&mut self) -> Result<(), Failure> {
        let seal = |skeleton: OwnedFd| aee_sys::restrict_mount(skeleton.as_fd(), SEALED.bits(), false);
        self.skeletons.drain(..).try_for_each(seal).step("make the root read-only")
    }

    /// Applies a step, and returns the file that is then at its path. Returns `None` if the step made a link
    /// or a plain directory, or if the host's file has gone.
    fn apply(&mut self, step: &MountStep) -> io::Result<Option<OwnedFd>> {
        match self.mount_step(step) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NOENT) => Ok(None),
            placed => placed,
        }
    }

    fn mount_step(&mut self, step: &MountStep) -> io::Result<Option<OwnedFd>> {
        let (tree, target) = if step.create {
            let (parent, name) = self.parent_of(&step.path)?;
            let parent = &*parent;
            let tree = match &step.what {
                MountKind::Link(target) => {
                    return Ok(exists_ok(symlinkat(target, parent, name)).map(|()| None)?);
                }
                MountKind::Directory => {
                    return Ok(exists_ok(mkdirat(parent, name, Mode::from(0o755))).map(|()| None)?);
                }
                MountKind::File(bytes) => return write_file(parent, name, bytes).map(Some),
                _ => self.detached_mount(step, true)?,
            };
            exists_ok(if is_directory(&tree)? {
                mkdirat(parent, name, Mode::from(0o755))
            } else {
                empty_file(parent, name)
            })?;
            (tree, open_in_root(parent, name)?)
        } else {
            let target = open_in_root(&self.root, &step.path)?;
            if step.what == MountKind::Unchanged {
                return Ok(Some(target));
            }
            (self.detached_mount(step, is_directory(&target)?)?, target)
        };
        attach(&tree, &target)?;
        if step.what == (MountKind::Procfs { read_only: false }) {
            seal_global_proc_entries(&tree)?;
        }
        if matches!(step.what, MountKind::Procfs { .. }) {
            self.procfs = Some(tree.try_clone()?);
        }
        Ok(Some(tree))
    }

    /// Makes the mount for a step, and does not attach it.
    fn detached_mount(&mut self, step: &MountStep, directory: bool) -> io::Result<OwnedFd> {
        let flag = |set: bool, attribute| if set { attribute } else { Attr::empty() };
        match &step.what {
            &MountKind::Bind { read_only, no_exec, devices } => {
                let restrictions =
                    flag(read_only, Attr::MOUNT_ATTR_RDONLY) | flag(no_exec, Attr::MOUNT_ATTR_NOEXEC);
                bind_mount(
                    &open_in_root(&self.host, &step.path)?,
                    restrictions | Attr::MOUNT_ATTR_NOSUID | flag(!devices, Attr::MOUNT_ATTR_NODEV),
                )
            }
            MountKind::Private { kept_at, no_exec } => {
                let source = match kept_at {
                    Some(path) => open_in_root(&self.host, path)?,
                    None => self.fresh_directory(0o755)?,
                };
                bind_mount(&source, NOSUID_NODEV | flag(*no_exec, Attr::MOUNT_ATTR_NOEXEC))
            }
            MountKind::BindFrom(source) | MountKind::Socket(source) => {
                bind_mount(&open_in_root(&self.host, source)?, SEALED)
            }
            MountKind::Skeleton { listable } => {
                let skeleton =
                    bind_mount(&self.fresh_directory(if *listable { 0o755 } else { 0o111 })?, NOSUID_NODEV)?;
                self.skeletons.push(skeleton.try_clone()?);
                Ok(skeleton)
            }
            MountKind::Mask => self.mask(directory),
            MountKind::Procfs { read_only } => {
                new_mount("proc", &[], SEALED - flag(!read_only, Attr::MOUNT_ATTR_RDONLY))
            }
            MountKind::Devpts => self.devpts.insert(new_devpts()?).try_clone(),
            MountKind::File(bytes) => {
                let name = self.fresh_name();
                bind_mount(&write_file(&self.scratch, &name, bytes)?, SEALED)
            }
            MountKind::Unchanged | MountKind::Directory | MountKind::Link(_) => Err(Errno::INVAL.into()),
        }
    }

    /// Makes a mask. It has mode 000 because git would commit a readable mask as an empty file.
    fn mask(&self, directory: bool) -> io::Result<OwnedFd> {
        bind_mount(
            &open_in_root(&self.scratch, if directory { "mask" } else { "mask-file" }.as_ref())?,
            SEALED,
        )
    }

    /// Does as `make_parent`, and keeps the parent for the next step.
    fn parent_of<'a>(&mut self, path: &'a Path) -> io::Result<(Arc<OwnedFd>, &'a Path)> {
        // Steps are sorted by path, so none between two of one directory can have covered that.
        if let Some(((known, parent), name)) = self.last_parent.as_ref().zip(path.file_name())
            && path.parent() == Some(known)
        {
            return Ok((Arc::clone(parent), name.as_ref()));
        }
        let (parent, name) = self.make_parent(path)?;
        let parent = Arc::new(parent);
        self.last_parent = path.parent().map(|known| (known.to_owned(), Arc::clone(&parent)));
        Ok((parent, name))
    }

    /// Opens the parent of `path`, and creates it if it is missing. Also returns the last component.
    fn make_parent<'a>(&self, path: &'a Path) -> io::Result<(OwnedFd, &'a Path)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        let opened = match open_in_root(&self.root, parent) {
            Err(Errno::NOENT) => {
                let (above, parent_name) = self.make_parent(parent)?;
                mkdirat(&above, parent_name, Mode::from(0o755))?;
                open_in_root(&above, parent_name)?
            }
            found => found?,
        };
        Ok((opened, name.as_ref()))
    }

    fn fresh_name(&mut self) -> PathBuf {
        self.next_name += 1;
        self.next_name.to_string().into()
    }

    fn fresh_directory(&mut self, mode: u32) -> io::Result<OwnedFd> {
        let name = self.fresh_name();
        mkdirat(&self.scratch, &name, Mode::from(mode))?;
        Ok(open_in_root(&self.scratch, &name)?)
    }
}

/// Makes each entry of /proc that belongs to no process read-only. Such files act on the whole machine, and
/// the kernel often checks only that the writer is root.
fn seal_global_proc_entries(proc: &OwnedFd) -> io::Result<()> {
    let listing = openat(proc, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    for entry in Dir::new(listing)? {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if entry.file_type() == FileType::Symlink
            || name.iter().all(|byte| byte.is_ascii_digit() || *byte == b'.')
        {
            continue;
        }
        // Read-only files are covered too: root owns them, and could change their mode for every /proc on the
        // host.
        let part = open_in_root(proc, OsStr::from_bytes(name).as_ref())?;
        attach(&bind_mount(&part, SEALED)?, &part)?;
    }
    Ok(())
}

/// Landlock governs the namespace's message queues too, though they are not in view. A kernel may have none.
pub fn grant_message_queues(grants: &mut Rulesets<'_>) -> Result<(), Failure> {
    let Ok(queues) = new_mount("mqueue", &[], SEALED) else { return Ok(()) };
    grants.allow_message_queues(queues.as_fd()).step("grant the message queues")
}

/// Makes a devpts instance, whose terminals the host does not share.
pub fn new_devpts() -> io::Result<OwnedFd> {
    new_mount(
        "devpts",
        &[("ptmxmode", "0666"), ("mode", "0620")],
        Attr::MOUNT_ATTR_NOSUID | Attr::MOUNT_ATTR_NOEXEC,
    )
}

/// Makes a detached mount of a new file system.
fn new_mount(kind: &str, options: &[(&str, &str)], attributes: Attr) -> io::Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&context, "source", "aee")?;
    for (key, value) in options {
        fsconfig_set_string(&context, *key, *value)?;
    }
    fsconfig_create(&context)?;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

/// Opens `path` with `O_PATH`, taking `top` as the root and following no link.
fn open_in_root(top: &OwnedFd, path: &Path) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat2(top, path, flags, Mode::empty(), ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS)
}

/// Makes a detached, recursive bind mount of `source`, with `attributes` added throughout.
fn bind_mount(source: &OwnedFd, attributes: Attr) -> io::Result<OwnedFd> {
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
    let tree = open_tree(source, "", flags | OpenTreeFlags::AT_RECURSIVE)?;
    aee_sys::restrict_mount(tree.as_fd(), attributes.bits(), true)?;
    Ok(tree)
}

fn attach(tree: &OwnedFd, target: &OwnedFd) -> rustix::io::Result<()> {
    move_mount(
        tree,
        "",
        target,
        "",
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH,
    )
}

fn is_directory(file: &OwnedFd) -> rustix::io::Result<bool> {
    Ok(FileType::from_raw_mode(fstat(file)?.st_mode).is_dir())
}

fn empty_file(directory: &OwnedFd, name: &Path) -> rustix::io::Result<()> {
    mknodat(directory, name, FileType::RegularFile, Mode::empty(), 0)
}

fn write_file(directory: &OwnedFd, name: &Path, bytes: &[u8]) -> io::Result<OwnedFd> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    std::fs::File::from(openat(directory, name, flags, Mode::from(0o644))?).write_all(bytes)?;
    Ok(open_in_root(directory, name)?)
}

/// Ignores `EEXIST`, since a cache that is kept between runs has its mount points already.
fn exists_ok(result: rustix::io::Result<()>) -> rustix::io::Result<()> {
    result.or_else(|errno| if errno == Errno::EXIST { Ok(()) } else { Err(errno) })
}

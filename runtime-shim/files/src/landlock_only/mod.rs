//! Carries out the mount steps for a sandbox that cannot mount.
//!
//! Each of the sandbox's own directories becomes one in a scratch directory, with an empty entry wherever a
//! mount would cover one. The broker then resolves every path through the `MountTable`, so the sandbox sees
//! the same tree as in namespaces. Landlock grants the real files, and so bounds what the command and the
//! broker can open.

mod scratch;
mod table;

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use aee_confine::{MountKind, MountStep};
use aee_plan::Access;
use rustix::fs::{FileType, StatVfsMountFlags};

pub use self::scratch::Scratch;
pub use self::table::{Mount, MountTable};
use crate::View;
use crate::io_faults::IoFault;
use crate::links::{kind_of, try_resolve};
use crate::rules::{Region, Regions};
use crate::state::create_with_parents;

/// What stands in for the mount namespace. Dropping it removes the scratch directories.
#[derive(Default)]
pub struct LandlockOnlyRoot {
    pub table: MountTable,
    pub regions: Regions,
    /// The Landlock rights of the command, by real path.
    pub grants: Vec<(PathBuf, Access)>,
    /// The Landlock rights that only the broker has, since it shows the sandbox no more than its own part of
    /// each path.
    pub broker_grants: Vec<(PathBuf, Access)>,
    /// Each path at which Landlock grants a host's file that the sandbox must not see, with those rights.
    pub covered: Vec<(PathBuf, Access)>,
    /// The directory in which the broker makes the links that lead the kernel to a program.
    pub links: PathBuf,
    /// The first scratch directory holds everything but /dev/shm, which gets its own in memory where the host
    /// allows.
    scratch: Vec<Scratch>,
}

/// Builds the scratch directories and the table for `steps`. Without a broker nothing translates the
/// sandbox's paths, so each would-be mount point in a scratch directory is a link to its source.
pub fn landlock_only_root(
    view: &View,
    steps: &[MountStep],
    has_broker: bool,
) -> io::Result<LandlockOnlyRoot> {
    let mut builder =
        RootBuilder { view, has_broker, built: LandlockOnlyRoot::default(), skeletons: Vec::new() };
    let mut places = [std::env::temp_dir(), "/tmp".into(), "/var/tmp".into()].into_iter();
    let outside_grants =
        places.find_map(|place| allows_programs(&place).then(|| builder.scratch_in(&place))?);
    // The last resort is the store of caches, which no sandbox sees.
    let in_store =
        || create_with_parents(&view.caches).and_then(|()| Scratch::new(&view.caches.canonicalize()?));
    builder.built.scratch.push(outside_grants.map_or_else(in_store, Ok)?);
    builder.built.regions = Regions::of_mounts(steps, &view.granted);
    builder.built.links = builder.new_directory()?;
    builder.built.broker_grants.push((builder.built.links.clone(), Access::READ | Access::WRITE));
    for step in steps {
        builder.apply(step)?;
    }
    for (skeleton, mode) in builder.skeletons.iter().rev() {
        std::fs::set_permissions(skeleton, Permissions::from_mode(*mode))?;
    }
    Ok(builder.built)
}

impl LandlockOnlyRoot {
    pub fn scratch_directories(&self) -> impl Iterator<Item = &Path> {
        self.scratch.iter().map(|scratch| scratch.path.as_path())
    }
}

struct RootBuilder<'a> {
    view: &'a View,
    has_broker: bool,
    built: LandlockOnlyRoot,
    /// The skeleton directories with their modes, which are set last, once they have been filled.
    skeletons: Vec<(PathBuf, u32)>,
}

impl RootBuilder<'_> {
    /// Makes a scratch directory in `place`, unless a grant reaches that. There the command's `git clean`
    /// would remove it, and its `git add` would take the files in it.
    fn scratch_in(&self, place: &Path) -> Option<Scratch> {
        let place =
            place.canonicalize().ok().filter(|place| self.landlock_rights(place) == Access::empty())?;
        Scratch::new(&place).ok()
    }

    /// Returns the sum of the grants at and above `real`. Landlock knows nothing of a mount that would cover
    /// a part of one.
    fn landlock_rights(&self, real: &Path) -> Access {
        real.ancestors().fold(Access::empty(), |all, above| all | self.view.granted.at(above)) & Access::FILE
    }

    fn unused_path(&mut self) -> io::Result<PathBuf> {
        Ok(self.built.scratch.first_mut().ok_or(io::ErrorKind::NotFound)?.unused_path())
    }

    fn new_directory(&mut self) -> io::Result<PathBuf> {
        self.unused_path().and_then(|path| make_directory(&path).map(|()| path))
    }

    fn apply(&mut self, step: &MountStep) -> io::Result<()> {
        let MountStep { path, what, grant, .. } = step;
        let (source, access) = match what {
            MountKind::Unchanged => {
                self.built.grants.push((path.clone(), *grant));
                return Ok(());
            }
            MountKind::Directory if step.create => return self.with_parents(path, make_directory),
            MountKind::Link(target) if step.create => {
                return self.with_parents(path, |at| symlink(target, at));
            }
            MountKind::Directory | MountKind::Link(_) => return Ok(()),
            MountKind::BindFrom(source) => {
                self.show_cgroup(source);
                return Ok(());
            }
            MountKind::Bind { .. } if kind_of(path)?.is_none() => return Ok(()),
            MountKind::Bind { .. } | MountKind::Procfs { .. } | MountKind::Devpts => (path.clone(), *grant),
            MountKind::Private { kept_at: Some(kept), .. } => (kept.clone(), *grant),
            MountKind::Socket(source) => (source.clone(), *grant),
            MountKind::Private { kept_at: None, .. } => (self.private_directory(path)?, *grant),
            MountKind::Skeleton { listable } => {
                (self.skeleton(if *listable { 0o755 } else { 0o111 })?, Access::READ)
            }
            MountKind::Mask if path.is_dir() => (self.skeleton(0)?, Access::READ),
            MountKind::Mask => (self.file(&[], 0)?, Access::READ),
            MountKind::File(bytes) => (self.file(bytes, 0o644)?, Access::READ),
        };
        let is_brokers = matches!(what, MountKind::Devpts)
            || (matches!(what, MountKind::Procfs { .. }) && self.has_broker);
        let grants = if is_brokers { &mut self.built.broker_grants } else { &mut self.built.grants };
        grants.push((source.clone(), access));
        self.note_covered(step)?;
        self.mount(Mount { path: path.clone(), source, access }, step.create)?;
        if *what == MountKind::Devpts {
            // The host's own /dev/pts/ptmx is usually closed to everyone.
            let source = try_resolve("/dev/ptmx".as_ref())?.path;
            self.built.broker_grants.push((source.clone(), access));
            self.built.table.add(Mount { path: path.join("ptmx"), source, access });
        }
        Ok(())
    }

    /// Records the rights that Landlock still gives to the host's file that this step's mount would hide.
    fn note_covered(&mut self, MountStep { path, what, .. }: &MountStep) -> Result<(), IoFault> {
        let above = path.parent().map_or(Access::empty(), |above| self.landlock_rights(above));
        let surplus = match what {
            MountKind::Bind { .. } => above - self.view.granted.at(path),
            // What a supplied file stands in for is no secret, and a socket cannot be opened.
            MountKind::File(_) | MountKind::Socket(_) => Access::empty(),
            MountKind::Mask if kind_of(path)? == Some(FileType::Socket) => Access::empty(),
            _ => above,
        };
        if surplus != Access::empty() {
            self.built.covered.push((path.clone(), surplus));
        }
        Ok(())
    }

    /// Adds `mount` to the table. With `needs_entry`, it first makes a name for it in the directory above.
    fn mount(&mut self, mount: Mount, needs_entry: bool) -> io::Result<()> {
        if needs_entry && mount.path.parent().is_some() {
            self.with_parents(&mount.path, |at| {
                if !self.has_broker {
                    symlink(&mount.source, at)
                } else if mount.source.is_dir() {
                    make_directory(at)
                } else {
                    File::create_new(at).map(drop)
                }
            })?;
        }
        self.built.table.add(mount);
        Ok(())
    }

    /// Makes the entry for `path`, and the directories above it, if that lies in a scratch directory.
    fn with_parents(&self, path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        let real = self.built.table.real(path);
        // A cache has its entries already, and may hold links that a sandbox left.
        if !self.built.scratch_directories().any(|scratch| real.starts_with(scratch)) {
            return Ok(());
        }
        std::fs::create_dir_all(real.parent().unwrap_or(&real))?;
        make(&real)
    }

    fn private_directory(&mut self, path: &Path) -> io::Result<PathBuf> {
        let in_memory = (path == Path::new("/dev/shm")).then(|| self.scratch_in(path)).flatten();
        let Some(mut scratch) = in_memory else { return self.new_directory() };
        let directory = scratch.unused_path();
        self.built.scratch.push(scratch);
        make_directory(&directory).map(|()| directory)
    }

    fn skeleton(&mut self, mode: u32) -> io::Result<PathBuf> {
        self.new_directory().inspect(|path| self.skeletons.push((path.clone(), mode)))
    }

    fn file(&mut self, bytes: &[u8], mode: u32) -> io::Result<PathBuf> {
        let path = self.unused_path()?;
        std::fs::write(&path, bytes)?;
        std::fs::set_permissions(&path, Permissions::from_mode(mode)).map(|()| path)
    }

    /// Shows the sandbox's cgroup at its path on the host, where runtimes look for it when there is no cgroup
    /// namespace.
    fn show_cgroup(&mut self, source: &Path) {
        let mount = Mount { path: source.to_owned(), source: source.to_owned(), access: Access::READ };
        let has_room = self.built.table.holding(source).is_some_and(|above| !above.is_in_place());
        if has_room && self.mount(mount, true).is_ok() {
            self.built.grants.push((source.to_owned(), Access::READ));
            self.built.regions.set(source, Region::Own);
        }
    }
}

/// Whether `place` is on a file system that is mounted without `noexec`.
fn allows_programs(place: &Path) -> bool {
    rustix::fs::statvfs(place).is_ok_and(|found| !found.f_flag.contains(StatVfsMountFlags::NOEXEC))
}

fn make_directory(path: &Path) -> io::Result<()> {
    std::fs::create_dir(path)?;
    std::fs::set_permissions(path, Permissions::from_mode(0o755))
}

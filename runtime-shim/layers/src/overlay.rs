//! Mounts a name's layers over its workspace, in a mount namespace that only this process and its children
//! have.

use std::ffi::CString;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, unmount};

use crate::area::Area;
use crate::store::Store;
use crate::{Error, PathContext, Result};

const OPAQUE: &str = "user.overlay.opaque";
const ORIGIN: &str = "user.overlay.origin";

/// Bind-mounts each area at `Area::host`, so that its own files stay in view once layers cover it.
pub fn bind_host(store: &Store, areas: &[Area]) -> Result<()> {
    if let Some(fault) = &store.fault {
        return Err(fault.clone().into());
    }
    areas.iter().try_for_each(|area| bind_one(store, area))
}

fn bind_one(store: &Store, Area { root, host, is_repository, .. }: &Area) -> Result<()> {
    let what = if *is_repository { "the repository" } else { "the workspace" };
    if store.path.starts_with(root) || root.starts_with(&store.path) {
        return Err(Error(format!(
            "the layers are kept in {}, which overlaps {what}; set XDG_STATE_HOME to a directory outside it",
            store.path.display()
        )));
    } else if root.canonicalize().at(&format!("find {what}"), root)? != *root {
        return Err(Error(format!("{what} {} has become a link, or lies behind one", root.display())));
    }
    aee_files::create_private(host).at("create", host)?;
    mount_bind(root, host).map_err(|errno| {
        let hint = if errno == Errno::INVAL {
            "; an overlay cannot cover a directory that has mounts in it"
        } else {
            ""
        };
        Error(format!("cannot put a layer over {}: {}{hint}", root.display(), io::Error::from(errno)))
    })
}

/// Mounts an overlay of `layers`, the lowest first, on the area's root. With `writable`, the top layer takes
/// the writes. Call it after `bind_host`.
pub fn mount_layers(store: &Store, area: &Area, layers: &[&String], writable: bool) -> Result<()> {
    let Area { root, tree, work, .. } = area;
    let host = area.host.file_name().unwrap_or_default().display();
    let mut from_the_top = layers.iter().rev();
    // Without `volatile`, unmounting would wait for all of the store's file system to reach the disk.
    let upper = writable
        .then(|| from_the_top.next())
        .flatten()
        .map(|id| format!(",upperdir={id}/{tree},workdir={id}/{work},volatile"));
    let lower: String = from_the_top.map(|id| format!("{id}/{tree}:")).collect();
    let options = CString::new(format!("userxattr,lowerdir={lower}../{host}{}", upper.unwrap_or_default()));
    // Relative names keep the options short, and free of anything that would need escaping.
    let here = std::env::current_dir();
    let data = store.path.join("data");
    std::env::set_current_dir(&data).at("enter", &data)?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | kept_flags(root);
    let mounted =
        options.map_err(|_| Errno::INVAL).and_then(|options| mount("aee", root, "overlay", flags, &*options));
    here.and_then(std::env::set_current_dir)
        .or_else(|_| std::env::set_current_dir(root))
        .at("enter", root)?;
    mounted.map_err(|errno| {
        Error(format!(
            "cannot mount an overlay on {}: {}; its layers in {} need a file system such as ext4, XFS, Btrfs or tmpfs, and XDG_STATE_HOME chooses another place",
            root.display(),
            io::Error::from(errno),
            store.path.display()
        ))
    })
}

/// Returns the flags that the overlay takes over from `root`. It must not make runnable what the host has
/// mounted `noexec`.
fn kept_flags(root: &Path) -> MountFlags {
    let no_exec = rustix::fs::statvfs(root)
        .is_ok_and(|found| found.f_flag.contains(rustix::fs::StatVfsMountFlags::NOEXEC));
    if no_exec { MountFlags::NOEXEC } else { MountFlags::empty() }
}

/// Detaches the overlays. `areas` are in the order in which they were mounted.
pub fn unmount_layers(areas: &[Area]) -> Result<()> {
    let here = std::env::current_dir();
    for Area { root, .. } in areas.iter().rev() {
        unmount(root, UnmountFlags::DETACH).at("take the overlay off", root)?;
    }
    here.and_then(std::env::set_current_dir)
        .or_else(|_| std::env::set_current_dir("/"))
        .at("enter", Path::new("/"))
}

/// Whether this entry of a layer hides what lower layers have at its path: it is a file, a whiteout or an
/// opaque directory.
pub fn hides_lower(path: &Path, entry: &std::fs::Metadata) -> bool {
    let mut value = [0];
    !entry.is_dir() || (rustix::fs::lgetxattr(path, OPAQUE, &mut value).is_ok() && value == *b"y")
}

/// Marks `directory` as copied up. Without that mark, an overlay lists the whiteouts of a directory that only
/// one layer has.
pub fn hide_whiteouts_in(directory: &Path) -> Result<()> {
    match rustix::fs::lsetxattr(directory, ORIGIN, b"", rustix::fs::XattrFlags::CREATE) {
        Err(Errno::EXIST) => Ok(()),
        marked => marked.at("mark", directory),
    }
}

/// Whether the entry is a whiteout, the character device 0:0 by which an overlay records a deletion.
pub fn is_whiteout(entry: &std::fs::Metadata) -> bool {
    entry.file_type().is_char_device() && entry.rdev() == 0
}

/// Marks the directory as opaque, so that it hides the entries of lower layers.
pub fn make_opaque(path: &Path) -> Result<()> {
    rustix::fs::lsetxattr(path, OPAQUE, b"y", rustix::fs::XattrFlags::empty()).at("mark", path)
}

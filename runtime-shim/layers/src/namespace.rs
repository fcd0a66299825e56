//! Moves this process into a mount namespace of its own, so that the host never sees its overlays.
//!
//! Without the privilege for that, it also enters a user namespace that maps only the caller's own IDs.

use rustix::mount::{MountPropagationFlags, mount_change};

use crate::{Error, Result};

/// Lets this process mount, and use each of its user's files whatever their modes. The process must have one
/// thread.
pub fn enter_mount_namespace() -> Result<()> {
    let ids =
        [("uid_map", rustix::process::geteuid().as_raw()), ("gid_map", rustix::process::getegid().as_raw())];
    let as_user = || {
        aee_sys::unshare_mounts(true).and_then(|()| std::fs::write("/proc/self/setgroups", "deny"))?;
        ids.iter()
            .try_for_each(|(file, id)| std::fs::write(format!("/proc/self/{file}"), format!("{id} {id} 1")))
    };
    let left = aee_sys::unshare_mounts(false).or_else(|_| as_user());
    let stop_propagation =
        || mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC);
    left.and_then(|()| Ok(stop_propagation()?)).map_err(|error| {
        Error(format!(
            "copy-on-write needs a user namespace, and this host refuses one ({error}); see `aee-shim doctor`"
        ))
    })
}

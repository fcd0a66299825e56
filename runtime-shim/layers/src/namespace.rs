//! Moves this process into a mount namespace of its own, so that the host never sees its overlays.
//!
//! Without the privilege for that, it also enters a user namespace that maps only the caller's own IDs.

use rustix::mount::{MountPropagationFlags, mount_change};

use crate::{Error, Result};

const THREAD_STACK_BYTES: usize = 8 << 20;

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

/// Runs `work` on a thread whose mounts and current directory are its own, and go when it ends.
pub fn in_own_mount_namespace<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let failed =
        |error: std::io::Error| Error(format!("cannot start a thread with mounts of its own: {error}"));
    let apart = || aee_sys::unshare_mounts(false).map_err(failed).and_then(|()| work());
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(THREAD_STACK_BYTES).spawn_scoped(scope, apart);
        thread.map_err(failed)?.join().map_err(|_| Error("a thread failed".to_owned()))?
    })
}

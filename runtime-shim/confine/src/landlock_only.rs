//! Set-up for `landlock_only` mode, which has no namespaces.
//!
//! The host's files stay in place under Landlock, and the broker shows the sandbox its root.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use aee_plan::Access;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::grants::Rulesets;
use crate::{Context, Failure};

/// What a sandbox in `landlock_only` mode has in place of mounts.
pub struct LandlockOnly {
    /// What both init and the command are granted. No path has a symbolic link in it.
    pub grants: Vec<(PathBuf, Access)>,
    /// What init is granted for the broker's use, and the command is not.
    pub broker_grants: Vec<(PathBuf, Access)>,
    /// The directories that hold the private directories. Init removes them, since it outlives even a
    /// supervisor that is killed.
    pub scratch: Vec<PathBuf>,
    /// The host's path of the command's working directory.
    pub directory: PathBuf,
}

impl LandlockOnly {
    pub(crate) fn grant(&self, grants: &mut Rulesets) -> Result<(), Failure> {
        for (path, access) in &self.grants {
            open_without_links(path)?
                .map_or(Ok(()), |file| grants.add(file.as_fd(), path, *access))
                .at("grant", path)?;
        }
        // Where a container's filter refuses `process_vm_readv`, the broker reads and writes its callers'
        // memory through /proc.
        let has_process_vm_calls = aee_sys::read_memory(std::process::id(), 0, &mut []).is_ok();
        let procfs =
            ("/proc".into(), if has_process_vm_calls { Access::READ } else { Access::READ | Access::WRITE });
        for (path, access) in self.broker_grants.iter().chain([&procfs]) {
            open_without_links(path)?
                .map_or(Ok(()), |file| grants.add_for_init(file.as_fd(), *access))
                .at("grant", path)?;
        }
        for scratch in &self.scratch {
            if let Some((tree, above)) =
                open_without_links(scratch)?.zip(open_without_links(scratch.parent().unwrap_or(scratch))?)
            {
                grants.let_init_remove(tree.as_fd(), above.as_fd()).step("grant init its own files")?;
            }
        }
        Ok(())
    }
}

/// Opens `path` with `O_PATH`, and fails if it leads through a link. Returns `None` for what this user cannot
/// reach, which needs no rule.
fn open_without_links(path: &Path) -> Result<Option<OwnedFd>, Failure> {
    let file = match rustix::fs::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
    {
        Err(Errno::NOENT | Errno::ACCESS) => return Ok(None),
        opened => opened.at("grant", path)?,
    };
    // `openat2` would refuse links by itself, but inside another sandbox it cannot give such a descriptor.
    if std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).at("grant", path)? != *path {
        return Err(Errno::LOOP).at("grant", path);
    }
    Ok(Some(file))
}

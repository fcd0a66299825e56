//! Set-up without namespaces. The host's files stay in place under Landlock, and the calls that
//! Landlock does not govern wait for the broker.

use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use aee_plan::Access;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::grants::Grants;
use crate::{Context, Failure};

pub struct Flat {
    /// Paths with no link in them.
    pub grants: Vec<(PathBuf, Access)>,
    /// Directories that may be listed, though not all in them may be read.
    pub listed: Vec<PathBuf>,
    /// Holds the private directories. Init removes it, since init outlives even a supervisor that is killed.
    pub scratch: PathBuf,
}

impl Flat {
    pub(crate) fn grant(&self, grants: &mut Grants) -> Result<(), Failure> {
        let listed = self.listed.iter().map(|path| (path, None));
        for (path, access) in self.grants.iter().map(|(path, access)| (path, Some(*access))).chain(listed) {
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let file = match rustix::fs::open(path, flags, Mode::empty()) {
                // What this user cannot reach needs no rule.
                Err(Errno::NOENT | Errno::ACCESS) => continue,
                opened => opened.at("grant", path)?,
            };
            // `openat2` would refuse links by itself, but inside another sandbox it cannot give such a descriptor.
            if std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).at("grant", path)? != *path {
                return Err(Errno::LOOP).at("grant", path);
            }
            match access {
                Some(access) => grants.add(file.as_fd(), path, access),
                None => grants.allow_listing(file.as_fd()),
            }
            .at("grant", path)?;
        }
        let open = |path: &Path| rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let (processes, scratch) =
            (open("/proc".as_ref()).step("open /proc")?, open(&self.scratch).at("open", &self.scratch)?);
        let above = open(&self.scratch.join("..")).at("open", &self.scratch)?;
        grants
            .let_init_read(processes.as_fd())
            .and_then(|()| grants.let_init_remove(scratch.as_fd(), above.as_fd()))
            .step("grant init its own files")
    }
}

/// Also what the sandbox made read-only, as Go does with its modules. Nothing may be left running in it.
pub fn remove_tree(top: &Path) {
    if std::fs::remove_dir_all(top).is_ok() {
        return;
    }
    let mut waiting = vec![top.to_owned()];
    while let Some(directory) = waiting.pop() {
        let _ = std::fs::set_permissions(&directory, PermissionsExt::from_mode(0o700));
        let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
        waiting.extend(
            entries
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                .map(|entry| entry.path()),
        );
    }
    let _ = std::fs::remove_dir_all(top);
}

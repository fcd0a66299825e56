//! Maps the paths that a sandbox without mounts sees to the host's files, and back.
//!
//! Lookups are by name alone, and never touch the disk.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aee_plan::Access;

use crate::path_tree::PathTree;

/// An entry that would be a mount if there were namespaces.
#[derive(Clone)]
pub struct Mount {
    /// The path at which the sandbox sees it. Neither this nor `source` has a link in it.
    pub path: PathBuf,
    /// Its path on the host. For a granted file or tree, that is the same as `path`.
    pub source: PathBuf,
    /// What the sandbox may do with it. For the host's own files, the rules decide instead.
    pub access: Access,
}

/// All of a sandbox's would-be mounts.
#[derive(Clone, Default)]
pub struct MountTable {
    by_path: PathTree<Option<Mount>>,
    /// The mounts whose source differs from their path.
    by_source: PathTree<Option<Mount>>,
}

impl Mount {
    /// Whether the sandbox sees it at its path on the host.
    pub fn is_in_place(&self) -> bool {
        self.path == self.source
    }
}

impl MountTable {
    pub(super) fn add(&mut self, mount: Mount) {
        if !mount.is_in_place() {
            self.by_source.insert(&mount.source, mount.clone());
        }
        self.by_path.insert(&mount.path.clone(), mount);
    }

    /// Returns the innermost mount at or above `path`.
    pub fn holding(&self, path: &Path) -> Option<&Mount> {
        self.by_path.nearest(path)
    }

    pub fn starting_at(&self, path: &Path) -> Option<&Mount> {
        self.by_path.get(path)?.as_ref()
    }

    pub fn all(&self) -> impl Iterator<Item = &Mount> {
        let root = Path::new("/");
        self.starting_at(root).into_iter().chain(self.by_path.below(root).flatten())
    }

    /// Returns the host's path for the file that the sandbox sees at `path`, which has no link and no `..` in
    /// it.
    pub fn real(&self, path: &Path) -> PathBuf {
        match self.holding(path).filter(|mount| !mount.is_in_place()) {
            Some(mount) => rebased(path, &mount.path, &mount.source),
            None => path.to_owned(),
        }
    }

    /// Returns the path at which the sandbox sees `real`, if that is in one of the sandbox's own directories.
    pub fn shown(&self, real: &Path) -> Option<PathBuf> {
        let mount = self.by_source.nearest(real)?;
        // The rest stays as it is, since a slash or a dot at its end has a meaning.
        let rest = real.as_os_str().as_bytes().strip_prefix(mount.source.as_os_str().as_bytes())?;
        let top = if mount.path.parent().is_none() && !rest.is_empty() { Path::new("") } else { &mount.path };
        Some(OsStr::from_bytes(&[top.as_os_str().as_bytes(), rest].concat()).into())
    }
}

fn rebased(path: &Path, from: &Path, to: &Path) -> PathBuf {
    to.components().chain(path.components().skip(from.components().count())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_goes_to_the_nearest_mount_and_back() {
        let mut table = MountTable::default();
        for (path, source) in [("/", "/s/0"), ("/tmp", "/s/1"), ("/tmp/work", "/tmp/work")] {
            table.add(Mount { path: path.into(), source: source.into(), access: Access::READ });
        }
        for (path, real) in
            [("/", "/s/0"), ("/etc", "/s/0/etc"), ("/tmp", "/s/1"), ("/tmp/worker", "/s/1/worker")]
        {
            assert_eq!(table.real(path.as_ref()).as_os_str(), real);
            assert_eq!(table.shown(real.as_ref()).unwrap_or_default().as_os_str(), path);
        }
        assert_eq!(table.real("/tmp/work/a".as_ref()).as_os_str(), "/tmp/work/a");
        assert_eq!(table.shown("/s/1/a/".as_ref()).unwrap_or_default().as_os_str(), "/tmp/a/");
        assert_eq!(table.shown("/s/10".as_ref()), None);
    }
}

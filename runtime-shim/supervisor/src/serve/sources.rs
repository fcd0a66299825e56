//! Tells whether a file of the policy could be the sandbox's work.
//!
//! The files that the launch read are read-only inside. But when an editor saves one by renaming a new file
//! over it, the sandbox can open that file while it still has its temporary name.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use aee_files::View;
use aee_plan::Access;
use rustix::fs::{Mode, OFlags, Stat};

/// The files from which the policy was read at the launch.
pub struct PolicyFiles {
    /// The files are held open, so that no later file gets the inode number of one.
    launched: Vec<OwnedFd>,
    /// What the sandbox writes in the workspace goes to a layer, and a reload reads the host's files.
    is_layered: bool,
}

impl PolicyFiles {
    pub fn open(files: &[PathBuf], is_layered: bool) -> Self {
        let mut opened = Self { launched: Vec::new(), is_layered };
        files.iter().for_each(|file| opened.adopt(file));
        opened
    }

    /// Counts `file`, as it is now, among those that the user wrote.
    pub fn adopt(&mut self, file: &Path) {
        self.launched.extend(rustix::fs::open(file, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()));
    }

    /// Returns whether `file` is not one of the launch's, and the sandbox can write it, a link on the way to
    /// it, or the directory of either.
    pub fn could_be_the_sandboxs(&self, file: &Path, view: &View) -> bool {
        // A link that cannot be read may lead anywhere.
        let Ok(found) = aee_files::try_resolve(file) else { return true };
        let identity = |stat: Stat| (stat.st_dev, stat.st_ino);
        let is_writable = |path: &Path| {
            view.access(path).contains(Access::WRITE)
                && !(self.is_layered && path.starts_with(&view.places.workspace))
        };
        let mut names = found.links.iter().map(|link| &link.at).chain([&found.path]);
        let is_same_file = |launched: &OwnedFd| {
            rustix::fs::fstat(launched).map(identity) == rustix::fs::stat(file).map(identity)
        };
        !self.launched.iter().any(is_same_file) && names.any(|name| name.ancestors().take(2).any(is_writable))
    }
}

//! Locates and creates the directories that aee keeps outside the workspace: caches, records and control
//! sockets.
//!
//! They follow the XDG variables, and no sandbox can see them.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use ring::digest::{SHA256, digest};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

const LABEL_NAME_CHARS: usize = 32;
const LABEL_HASH_BYTES: usize = 16;

/// The stores of caches and of records, as one workspace uses them.
pub struct StoreDirectories {
    pub caches: PathBuf,
    pub records: PathBuf,
    workspace: PathBuf,
}

/// Returns aee's directory under `variable` if that is an absolute path, and else under `usual` in `home`.
fn xdg_directory(variable: &str, home: &Path, usual: &str) -> PathBuf {
    let set = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    set.unwrap_or_else(|| home.join(usual)).join("aee")
}

/// Returns the directory for records that must outlast a run.
pub fn state_directory(home: &Path) -> PathBuf {
    xdg_directory("XDG_STATE_HOME", home, ".local/state")
}

/// Returns the directory for control sockets. `XDG_RUNTIME_DIR` is used only if this user owns it, since
/// after `su` it may name another user's directory.
pub fn control_directory(home: &Path) -> PathBuf {
    let set = std::env::var_os("XDG_RUNTIME_DIR")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute() && is_ours(path));
    set.map_or_else(|| state_directory(home).join("run"), |path| path.join("aee"))
}

fn is_ours(path: &Path) -> bool {
    rustix::fs::stat(path).is_ok_and(|found| found.st_uid == rustix::process::geteuid().as_raw())
}

/// Creates `path` and its parents with mode 0700, below a directory that is this user's or has the sticky
/// bit. So root makes nothing in another user's home, where it would be in that user's way.
pub fn create_private(path: &Path) -> io::Result<()> {
    let is_shared = |above: &Path| {
        rustix::fs::stat(above).is_ok_and(|found| Mode::from_raw_mode(found.st_mode).contains(Mode::SVTX))
    };
    match path.ancestors().find(|above| above.exists()) {
        Some(above)
            if above.parent().is_some() && (is_ours(above) || (above != path && is_shared(above))) =>
        {
            create_with_parents(path)
        }
        above => {
            Err(io::Error::other(format!("{} is not this user's to fill", above.unwrap_or(path).display())))
        }
    }
}

impl StoreDirectories {
    pub fn new(workspace: &Path, home: &Path) -> Self {
        Self {
            caches: xdg_directory("XDG_CACHE_HOME", home, ".cache"),
            records: state_directory(home),
            workspace: workspace.to_owned(),
        }
    }

    /// Returns the directory that holds all of this workspace's caches.
    pub fn own_caches(&self) -> PathBuf {
        self.caches.join(label(&self.workspace, self.workspace.as_os_str().as_encoded_bytes()))
    }

    /// Creates and returns the directory that keeps, for this workspace, the cache that the policy spells
    /// `spelt`.
    pub fn cache(&self, spelt: &str, path: &Path) -> io::Result<PathBuf> {
        let kept = self.own_caches().join(label(path, spelt.as_bytes()));
        create_with_parents(&kept)?;
        Ok(kept)
    }
}

/// Opens a directory with `O_PATH`, and follows no link on the way.
pub fn open_directory(path: &Path) -> rustix::io::Result<std::os::fd::OwnedFd> {
    open_without_links(path, OFlags::PATH | OFlags::DIRECTORY, Mode::empty())
}

/// Opens `path` with `RESOLVE_NO_SYMLINKS`, so that a link anywhere in it fails with `ELOOP`.
pub fn open_without_links(
    path: &Path,
    flags: OFlags,
    mode: Mode,
) -> rustix::io::Result<std::os::fd::OwnedFd> {
    openat2(CWD, path, flags | OFlags::CLOEXEC, mode, ResolveFlags::NO_SYMLINKS)
}

pub fn create_with_parents(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Returns a file name that people can recognise by the last name of `path`, and that no other `identity`
/// shares.
pub fn label(path: &Path, identity: &[u8]) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name: String = name.chars().filter(char::is_ascii_alphanumeric).take(LABEL_NAME_CHARS).collect();
    digest(&SHA256, identity)
        .as_ref()
        .iter()
        .take(LABEL_HASH_BYTES)
        .fold(name + "-", |label, byte| format!("{label}{byte:02x}"))
}

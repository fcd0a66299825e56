//! What aee keeps for a workspace outside it: caches and records.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use sha2::{Digest, Sha256};

const LABEL_NAME_CHARS: usize = 32;
const LABEL_HASH_BYTES: usize = 16;

pub struct StoreDirectories {
    pub caches: PathBuf,
    pub records: PathBuf,
    workspace: PathBuf,
}

fn xdg_directory(variable: &str, home: &Path, usual: &str) -> PathBuf {
    let set = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    set.unwrap_or_else(|| home.join(usual)).join("aee")
}

/// Holds what must outlast a run. No sandbox sees it.
pub fn state_directory(home: &Path) -> PathBuf {
    xdg_directory("XDG_STATE_HOME", home, ".local/state")
}

/// No sandbox sees this either. After `su`, the variable may name another user's directory.
pub fn control_directory(home: &Path) -> PathBuf {
    let set = std::env::var_os("XDG_RUNTIME_DIR")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute() && is_ours(path));
    set.map_or_else(|| state_directory(home).join("run"), |path| path.join("aee"))
}

fn is_ours(path: &Path) -> bool {
    rustix::fs::stat(path).is_ok_and(|found| found.st_uid == rustix::process::geteuid().as_raw())
}

/// Root makes nothing in another user's home, where it would be in that user's way.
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

    /// Where the cache that the policy spells `spelt` is kept for this workspace.
    pub fn cache(&self, spelt: &str, path: &Path) -> io::Result<PathBuf> {
        let kept = self
            .caches
            .join(label(&self.workspace, self.workspace.as_os_str().as_encoded_bytes()))
            .join(label(path, spelt.as_bytes()));
        create_with_parents(&kept)?;
        Ok(kept)
    }
}

/// Follows no link.
pub fn open_directory(path: &Path) -> rustix::io::Result<std::os::fd::OwnedFd> {
    open_without_links(path, OFlags::PATH | OFlags::DIRECTORY, Mode::empty())
}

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

/// A name that people can place and that no other `identity` shares.
pub fn label(path: &Path, identity: &[u8]) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name: String = name.chars().filter(char::is_ascii_alphanumeric).take(LABEL_NAME_CHARS).collect();
    Sha256::digest(identity)
        .iter()
        .take(LABEL_HASH_BYTES)
        .fold(name + "-", |label, byte| format!("{label}{byte:02x}"))
}

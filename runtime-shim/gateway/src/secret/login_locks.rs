//! Takes the locks under which a login is refreshed, so that no two programs spend one refresh token.
//!
//! Sandboxes exclude each other with `flock` on the login's directory. The agent's own locks exclude a copy of
//! it that runs outside.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aee_plan::LockKind;

const RETRY_EVERY: Duration = Duration::from_millis(50);
const MAX_WAIT: Duration = Duration::from_secs(30);
/// A lock directory of this age was left by a program that died. Claude Code breaks one at the same age.
const STALE_AGE: Duration = Duration::from_secs(60);

/// Dropping this releases the locks.
#[derive(Default)]
pub struct LoginLocks {
    files: Vec<File>,
    directories: Vec<PathBuf>,
}

impl LoginLocks {
    pub async fn take(directory: &Path, agents_locks: &[(LockKind, PathBuf)]) -> io::Result<Self> {
        let all = async {
            let mut locks = Self::default();
            locks.lock_file(File::open(directory)?).await?;
            for (kind, path) in agents_locks {
                match kind {
                    LockKind::File => {
                        locks
                            .lock_file(File::options().append(true).create(true).mode(0o600).open(path)?)
                            .await?
                    }
                    LockKind::Directory => locks.make_directory(path).await?,
                }
            }
            Ok(locks)
        };
        tokio::time::timeout(MAX_WAIT, all)
            .await
            .map_err(|_| io::Error::other("another program holds its lock"))?
    }

    async fn lock_file(&mut self, file: File) -> io::Result<()> {
        loop {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => tokio::time::sleep(RETRY_EVERY).await,
                Err(TryLockError::Error(error)) => return Err(error),
                Ok(()) => break,
            }
        }
        self.files.push(file);
        Ok(())
    }

    async fn make_directory(&mut self, path: &Path) -> io::Result<()> {
        while let Err(error) = std::fs::create_dir(path) {
            if error.kind() != ErrorKind::AlreadyExists {
                return Err(error);
            }
            let age =
                path.metadata().and_then(|found| found.modified()).ok().and_then(|time| time.elapsed().ok());
            if age.is_none_or(|age| age < STALE_AGE) || std::fs::remove_dir(path).is_err() {
                tokio::time::sleep(RETRY_EVERY).await;
            }
        }
        self.directories.push(path.to_owned());
        Ok(())
    }
}

impl Drop for LoginLocks {
    fn drop(&mut self) {
        for directory in self.directories.iter().rev() {
            let _ = std::fs::remove_dir(directory);
        }
    }
}

//! Makes temporary mount points inside a `cache`, for the grants and files that lie under it.
//!
//! The entries are listed in a file beside the cache, on which each sandbox that uses the cache holds a
//! shared lock. The last sandbox to end removes them. If that one is killed, the next to start does.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aee_confine::{MountKind, MountStep};
use rustix::fs::{self, AtFlags, FileType, Mode};
use rustix::io::Errno;

use crate::io_faults::IoFault;
use crate::links::kind_of;
use crate::state::open_directory;

/// One sandbox's use of the temporary entries in one cache. Dropping the last use removes them.
pub struct CacheEntries {
    cache: PathBuf,
    /// The file that lists the entries' paths within the cache, each ended by NUL, with parents first.
    list: File,
}

impl CacheEntries {
    /// Makes the entries that `steps` need in each cache. An error comes with the path at which the sandbox
    /// sees that cache.
    pub fn for_steps(steps: &[MountStep]) -> Result<Vec<Self>, (PathBuf, io::Error)> {
        let mut all = Vec::new();
        let mut mounts = Vec::<(&Path, Option<usize>)>::new();
        for step in steps {
            while mounts.pop_if(|(top, _)| !step.path.starts_with(top)).is_some() {}
            if let Some(&(top, Some(index))) = mounts.last()
                && let Some((entries, rest)) = all.get(index).zip(step.path.strip_prefix(top).ok())
            {
                Self::make_entry(entries, rest, step).map_err(|error| (top.to_owned(), error))?;
            }
            match &step.what {
                MountKind::Unchanged | MountKind::Directory | MountKind::Link(_) => {}
                MountKind::Private { kept_at: Some(cache), .. } => {
                    mounts.push((&step.path, Some(all.len())));
                    all.push(Self::open(cache).map_err(|error| (step.path.clone(), error))?);
                }
                _ => mounts.push((&step.path, None)),
            }
        }
        Ok(all)
    }

    fn open(cache: &Path) -> io::Result<Self> {
        let list = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(cache.with_added_extension("entries"))?;
        let mut entries = Self { cache: cache.to_owned(), list };
        entries.remove_if_unused();
        // The launch goes on even if the file system has no locks.
        let _ = entries.list.lock_shared();
        Ok(entries)
    }

    /// Makes the entry for `step` at `within` in the cache, and each missing directory above it.
    fn make_entry(&self, within: &Path, step: &MountStep) -> io::Result<()> {
        let mut paths: Vec<_> = within.ancestors().filter(|path| path.file_name().is_some()).collect();
        paths.reverse();
        let is_a_link = matches!(step.what, MountKind::Link(_));
        for path in paths {
            let (parent, name) = self.parent_and_name(path)?;
            match fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW) {
                // Earlier releases left their mount points behind as empty files of mode 000.
                Ok(found) if found.st_mode == FileType::RegularFile.as_raw_mode() && found.st_size == 0 => {
                    self.add_to_list(path)?;
                }
                Ok(found)
                    if FileType::from_raw_mode(found.st_mode).is_symlink()
                        && !(path == within && is_a_link) =>
                {
                    return Err(io::Error::other(format!(
                        "{} there is a link",
                        aee_plan::quote(&path.to_string_lossy())
                    )));
                }
                Ok(_) => {}
                Err(_) => {
                    self.add_to_list(path)?;
                    let made = match &step.what {
                        MountKind::Link(target) if path == within => fs::symlinkat(target, &parent, name),
                        _ if path == within && is_a_file(step)? => {
                            fs::mknodat(&parent, name, FileType::RegularFile, Mode::RUSR | Mode::WUSR, 0)
                        }
                        _ => fs::mkdirat(&parent, name, Mode::from(0o755)),
                    };
                    made.or_else(|errno| if errno == Errno::EXIST { Ok(()) } else { Err(errno) })?;
                }
            }
        }
        Ok(())
    }

    fn add_to_list(&self, path: &Path) -> io::Result<()> {
        (&self.list).write_all(&[path.as_os_str().as_bytes(), &[0]].concat())
    }

    /// Opens the directory that holds `within`. A sandbox can put links in the cache, so none is followed.
    fn parent_and_name<'a>(&self, within: &'a Path) -> Result<(OwnedFd, &'a OsStr), Errno> {
        let (parent, name) = within.parent().zip(within.file_name()).ok_or(Errno::INVAL)?;
        Ok((open_directory(&self.cache.join(parent))?, name))
    }

    /// Removes the listed entries, unless another sandbox holds the lock.
    fn remove_if_unused(&mut self) {
        let mut list = Vec::new();
        if self.list.try_lock().is_err()
            || self.list.rewind().and_then(|()| self.list.read_to_end(&mut list)).is_err()
        {
            return;
        }
        for path in list.rsplit(|byte| *byte == 0) {
            let Ok((parent, name)) = self.parent_and_name(OsStr::from_bytes(path).as_ref()) else { continue };
            let Ok(found) = fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW) else { continue };
            // An entry that a sandbox has filled has become part of the cache, and stays.
            let _ = match FileType::from_raw_mode(found.st_mode) {
                FileType::Directory => fs::unlinkat(&parent, name, AtFlags::REMOVEDIR),
                FileType::RegularFile if found.st_size > 0 => Ok(()),
                _ => fs::unlinkat(&parent, name, AtFlags::empty()),
            };
        }
        let _ = self.list.set_len(0);
    }
}

/// Whether `step` needs a file to mount on, and not a directory.
fn is_a_file(step: &MountStep) -> Result<bool, IoFault> {
    Ok(match step.what {
        MountKind::File(_) => true,
        MountKind::Bind { .. } | MountKind::Mask => kind_of(&step.path)? != Some(FileType::Directory),
        _ => false,
    })
}

impl Drop for CacheEntries {
    fn drop(&mut self) {
        self.remove_if_unused();
        let _ = self.list.unlock();
    }
}

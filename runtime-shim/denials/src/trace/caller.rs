//! Reads the path that a waiting system call names, and resolves it as the sandbox would.
//!
//! The caller can change its memory or its files afterwards. That can only make a report wrong, since nothing
//! is decided here.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use aee_files::MountTable;
use aee_sys::Call;
use rustix::fs::{AtFlags, FileType, OFlags};

use super::calls::{PathArgument, PathUsage};
use crate::learner::FileNeed;

const PATH_MAX: usize = 4096;
const MAXSYMLINKS: usize = 40;
const AT_FDCWD: i32 = -100;

/// A path that a system call names, and what the call needs of it.
pub struct NamedPath {
    /// The path is absolute, but its links are not resolved.
    pub path: PathBuf,
    pub need: FileNeed,
    /// The call follows a symbolic link in the last component.
    pub follows_links: bool,
}

/// Reads one path argument from the caller's memory. `thread` is the caller's directory in procfs.
pub fn read_path(
    call: &Call,
    thread: &str,
    PathArgument { path, has_dirfd, usage }: PathArgument,
) -> Option<NamedPath> {
    let argument = |position: usize| call.arguments.get(position).copied();
    let memory = File::open(format!("{thread}/mem")).ok()?;
    let mut bytes = [0; PATH_MAX];
    let length = memory.read_at(&mut bytes, argument(path)?).ok()?;
    let bytes = bytes.get(..length)?;
    let (bytes, (need, follows_links)) = match usage {
        PathUsage::Through(need) => (bytes, (need, true)),
        PathUsage::Name(need) => (bytes, (need, false)),
        PathUsage::Open => (bytes, need_of_open(argument(path + 1)?)),
        PathUsage::OpenHow => {
            // The flags are the first field of `struct open_how`.
            let mut flags = [0; size_of::<u64>()];
            memory.read_exact_at(&mut flags, argument(path + 1)?).ok()?;
            (bytes, need_of_open(u64::from_ne_bytes(flags)))
        }
        PathUsage::Address(need) => {
            let unix = rustix::net::AddressFamily::UNIX.as_raw().to_ne_bytes();
            (bytes.get(..argument(path + 1)? as u32 as usize)?.strip_prefix(&unix)?, (need, true))
        }
    };
    let text =
        Path::new(OsStr::from_bytes(bytes.split(|byte| *byte == 0).next().filter(|text| !text.is_empty())?));
    let start = match if has_dirfd { argument(path.checked_sub(1)?)? as i32 } else { AT_FDCWD } {
        _ if text.is_absolute() => PathBuf::new(),
        AT_FDCWD => std::fs::read_link(format!("{thread}/cwd")).ok()?,
        directory => std::fs::read_link(format!("{thread}/fd/{directory}")).ok()?,
    };
    Some(NamedPath { path: start.join(text), need, follows_links }).filter(|named| named.path.is_absolute())
}

/// Returns what an open with these flags needs, and whether it follows a link in the last component.
fn need_of_open(flags: u64) -> (FileNeed, bool) {
    let flags = OFlags::from_bits_retain(flags as u32);
    let need = match flags & OFlags::ACCMODE {
        _ if flags.contains(OFlags::PATH) => FileNeed::Look,
        _ if flags.contains(OFlags::CREATE) => FileNeed::Create,
        OFlags::RDONLY => FileNeed::Read,
        _ => FileNeed::Write,
    };
    (need, !flags.contains(OFlags::NOFOLLOW))
}

/// The sandbox's root directory and, in `landlock_only` mode, the table that stands in for its mounts.
type SandboxRoot<'a> = (&'a OwnedFd, Option<&'a MountTable>);

/// The file that a `NamedPath` leads to.
pub struct ResolvedPath {
    /// The file's path, with every symbolic link resolved.
    pub path: PathBuf,
    /// The symbolic links that were followed.
    pub links: Vec<PathBuf>,
    /// The number of trailing components that do not exist in the sandbox. It is `usize::MAX` if the path
    /// goes through a link that the sandbox cannot see.
    pub missing: usize,
}

/// Resolves a path in the sandbox's tree, and in the host's where that ends. Returns `None` for a path in a
/// process's directory in /proc.
pub fn resolve(
    root: SandboxRoot<'_>,
    NamedPath { path, follows_links, .. }: &NamedPath,
) -> Option<ResolvedPath> {
    let mut resolved = ResolvedPath { path: "/".into(), links: Vec::new(), missing: 0 };
    let names = |path: &Path| Vec::from_iter(path.components().rev().map(|name| name.as_os_str().to_owned()));
    let mut remaining = names(path);
    while let Some(name) = remaining.pop() {
        match Path::new(&name).components().next()? {
            Component::RootDir => {
                resolved.path = "/".into();
                resolved.missing = 0;
            }
            Component::ParentDir => {
                resolved.path.pop();
                resolved.missing = resolved.missing.saturating_sub(1);
            }
            Component::CurDir | Component::Prefix(_) => {}
            Component::Normal(name) if resolved.path == Path::new("/proc") && is_process(name) => {
                return None;
            }
            Component::Normal(name) => {
                resolved.path.push(name);
                let Some(target) =
                    resolved.step_into(root).filter(|_| *follows_links || !remaining.is_empty())
                else {
                    continue;
                };
                if resolved.links.len() == MAXSYMLINKS {
                    return None;
                }
                resolved.links.push(resolved.path.clone());
                resolved.path.pop();
                // A link that is hidden inside hides all that is reached through it.
                remaining.extend(names(&target));
                if resolved.missing > 0 {
                    let rest =
                        remaining.iter().rev().fold(resolved.path.clone(), |path, name| path.join(name));
                    let outside = aee_files::resolve(&rest);
                    resolved.links.extend(outside.links.into_iter().map(|link| link.at));
                    return Some(ResolvedPath { path: outside.path, missing: usize::MAX, ..resolved });
                }
            }
        }
    }
    Some(resolved)
}

impl ResolvedPath {
    /// Looks up the component that was just added, and counts it if it is missing inside. Returns its target
    /// if it is a symbolic link.
    fn step_into(&mut self, (root, table): SandboxRoot<'_>) -> Option<PathBuf> {
        let real = table.map(|table| table.real(&self.path));
        let inside = real.as_ref().unwrap_or(&self.path).strip_prefix("/").ok()?;
        match (self.missing == 0)
            .then(|| rustix::fs::statat(root, inside, AtFlags::SYMLINK_NOFOLLOW).ok())
            .flatten()
        {
            Some(file) if FileType::from_raw_mode(file.st_mode) == FileType::Symlink => Some(
                OsStr::from_bytes(rustix::fs::readlinkat(root, inside, Vec::new()).ok()?.as_bytes()).into(),
            ),
            Some(_) => None,
            None => {
                self.missing += 1;
                std::fs::read_link(&self.path).ok()
            }
        }
    }
}

fn is_process(name: &OsStr) -> bool {
    name.as_bytes().ends_with(b"self") || name.as_bytes().iter().all(u8::is_ascii_digit)
}

//! Reads what a waiting call names, and finds that file as the sandbox would.
//!
//! The caller can change its memory or its files afterwards. That can only make a report wrong: nothing is decided here.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use aee_files::MountTable;
use aee_sys::Call;
use rustix::fs::{AtFlags, FileType, OFlags};

use super::calls::{Argument, Usage};
use crate::learner::Need;

const MAX_PATH_BYTES: usize = 4096;
const MAX_LINKS: usize = 40;
const CURRENT_DIRECTORY: i32 = -100;

pub struct Named {
    /// Absolute.
    pub path: PathBuf,
    pub need: Need,
    pub follows: bool,
}

/// `thread` is the caller's directory in procfs.
pub fn named(call: &Call, thread: &str, Argument { path, at, usage }: Argument) -> Option<Named> {
    let argument = |position: usize| call.arguments.get(position).copied();
    let (memory, mut bytes) = (File::open(format!("{thread}/mem")).ok()?, [0; MAX_PATH_BYTES]);
    let length = memory.read_at(&mut bytes, argument(path)?).ok()?;
    let bytes = bytes.get(..length)?;
    let (bytes, (need, follows)) = match usage {
        Usage::Through(need) => (bytes, (need, true)),
        Usage::Name(need) => (bytes, (need, false)),
        Usage::Open => (bytes, opening(argument(path + 1)?)),
        Usage::OpenHow => {
            let mut flags = [0; 8];
            memory.read_exact_at(&mut flags, argument(path + 1)?).ok()?;
            (bytes, opening(u64::from_ne_bytes(flags)))
        }
        Usage::Address(need) => {
            let unix = rustix::net::AddressFamily::UNIX.as_raw().to_ne_bytes();
            (bytes.get(..argument(path + 1)? as u32 as usize)?.strip_prefix(&unix)?, (need, true))
        }
    };
    let text =
        Path::new(OsStr::from_bytes(bytes.split(|byte| *byte == 0).next().filter(|text| !text.is_empty())?));
    let start = match if at { argument(path.checked_sub(1)?)? as i32 } else { CURRENT_DIRECTORY } {
        _ if text.is_absolute() => PathBuf::new(),
        CURRENT_DIRECTORY => std::fs::read_link(format!("{thread}/cwd")).ok()?,
        directory => std::fs::read_link(format!("{thread}/fd/{directory}")).ok()?,
    };
    Some(Named { path: start.join(text), need, follows }).filter(|named| named.path.is_absolute())
}

fn opening(flags: u64) -> (Need, bool) {
    let flags = OFlags::from_bits_retain(flags as u32);
    let need = match flags & OFlags::ACCMODE {
        _ if flags.contains(OFlags::PATH) => Need::Look,
        _ if flags.contains(OFlags::CREATE) => Need::Create,
        OFlags::RDONLY => Need::Read,
        _ => Need::Write,
    };
    (need, !flags.contains(OFlags::NOFOLLOW))
}

/// The sandbox's root directory, and what stands for its mounts where it has none.
type Root<'a> = (&'a OwnedFd, Option<&'a MountTable>);

pub struct Found {
    /// With no link in it.
    pub path: PathBuf,
    pub links: Vec<PathBuf>,
    /// How many of its last names do not exist inside.
    pub missing: usize,
}

/// Where the sandbox's own tree ends, the host's is followed. `None` for what /proc shows of a process.
pub fn find(root: Root<'_>, Named { path, follows, .. }: &Named) -> Option<Found> {
    let mut found = Found { path: "/".into(), links: Vec::new(), missing: 0 };
    let names = |path: &Path| Vec::from_iter(path.components().rev().map(|name| name.as_os_str().to_owned()));
    let mut waiting = names(path);
    while let Some(name) = waiting.pop() {
        match Path::new(&name).components().next()? {
            Component::RootDir => (found.path, found.missing) = ("/".into(), 0),
            Component::ParentDir => (_, found.missing) = (found.path.pop(), found.missing.saturating_sub(1)),
            Component::CurDir | Component::Prefix(_) => {}
            Component::Normal(name) if found.path == Path::new("/proc") && is_process(name) => return None,
            Component::Normal(name) => {
                found.path.push(name);
                let Some(target) = found.look(root).filter(|_| *follows || !waiting.is_empty()) else {
                    continue;
                };
                if found.links.len() == MAX_LINKS {
                    return None;
                }
                found.links.push(found.path.clone());
                found.path.pop();
                // A link that is hidden inside hides all that is reached through it.
                waiting.extend(names(&target));
                if found.missing > 0 {
                    let rest = waiting.iter().rev().fold(found.path.clone(), |path, name| path.join(name));
                    let outside = aee_files::resolve(&rest);
                    found.links.extend(outside.links.into_iter().map(|link| link.at));
                    return Some(Found { path: outside.path, missing: usize::MAX, ..found });
                }
            }
        }
    }
    Some(found)
}

impl Found {
    /// Counts the path if it is missing inside. Returns where it leads, if it is a link.
    fn look(&mut self, (root, table): Root<'_>) -> Option<PathBuf> {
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

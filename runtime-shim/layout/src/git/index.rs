//! Lists the entries of git's index, versions 2 to 4.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::open_regular;

const MAX_BYTES: usize = 512 << 20;
const MAX_PATH_BYTES: usize = 4096;
/// Version 4 spells a path by the one before it, so a short file can stand for far more.
const MAX_GROWTH: usize = 16;
const GITLINK: u32 = 0o160_000;
/// From this many entries git reads on several threads, at whatever offsets an extension gives.
const THREADED_ENTRIES: u32 = 20_000;

fn bytes(mut file: &File) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = file.rewind().and_then(|()| file.take(MAX_BYTES as u64).read_to_end(&mut bytes));
    bytes
}

/// The object of each file that `wanted` picks by path. Reading stops at damage.
pub fn read(file: &File, hash_bytes: usize, wanted: impl Fn(&[u8]) -> bool) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut entries = BTreeMap::new();
    each(&bytes(file), hash_bytes, |path, mode, object| {
        if mode != GITLINK && wanted(path) {
            entries.insert(OsStr::from_bytes(path).into(), object.to_vec());
        }
    });
    entries
}

/// Gives `visit` each path that may be a submodule. `None` if git could find more.
pub fn submodules(path: &Path, hash_bytes: usize, mut visit: impl FnMut(&Path)) -> Option<()> {
    let mut read = |path: &Path, takes_all: bool| {
        let (bytes, mut has_nameless) = (bytes(&open_regular(path)?), false);
        let extensions = each(&bytes, hash_bytes, |path, mode, _| match path {
            _ if mode & 0o170_000 != GITLINK && !takes_all => {}
            [] => has_nameless = true,
            _ => visit(OsStr::from_bytes(path).as_ref()),
        })?;
        let offsets = bytes.len().checked_sub(12 + 2 * hash_bytes).and_then(|at| bytes.get(at..));
        let is_threaded =
            offsets.is_some_and(|end| end.starts_with(b"EOIE")) && word(&bytes, 8)? >= THREADED_ENTRIES;
        (!is_threaded && bytes.len() < MAX_BYTES)
            .then_some((shared_half(extensions, hash_bytes)?, has_nameless))
    };
    // An entry of a split index with no name takes one of the shared half's.
    let (Some(shared), has_nameless) = read(path, false)? else { return Some(()) };
    read(&path.with_file_name(format!("sharedindex.{shared}")), has_nameless).map(drop)
}

/// The hash that names the rest of a split index.
fn shared_half(mut extensions: &[u8], hash_bytes: usize) -> Option<Option<String>> {
    let mut found = None;
    while extensions.len() >= 8 + hash_bytes {
        let (own, rest) = extensions.split_at_checked(8 + word(extensions, 4)? as usize)?;
        if own.starts_with(b"link") {
            let hash = own.get(8..8 + hash_bytes)?;
            found = hash
                .iter()
                .any(|byte| *byte != 0)
                .then(|| hash.iter().map(|byte| format!("{byte:02x}")).collect());
        }
        extensions = rest;
    }
    Some(found)
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// What is staged, without the times that `git status` refreshes. `None` unless it is a whole index of SHA-1 objects.
pub fn staged(bytes: &[u8]) -> Option<Vec<u8>> {
    let mut all = Vec::new();
    let rest =
        each(bytes, 20, |path, mode, object| all.extend([&mode.to_be_bytes(), object, path, &[0]].concat()))?;
    // A split index has the rest of its entries in another file.
    (!rest.starts_with(b"link")).then_some(all)
}

/// Returns what follows the entries.
fn each(bytes: &[u8], hash_bytes: usize, mut visit: impl FnMut(&[u8], u32, &[u8])) -> Option<&[u8]> {
    let (version, count) = (word(bytes.strip_prefix(b"DIRC")?, 0)?, word(bytes, 8)?);
    let (mut rest, mut path) = (bytes.get(12..)?, Vec::new());
    let mut room = MAX_BYTES.min(MAX_GROWTH * bytes.len());
    for _ in 0..count {
        let (mode, object) = (word(rest, 24)?, rest.get(40..40 + hash_bytes)?);
        let flags = usize::from(u16::from_be_bytes(*rest.get(40 + hash_bytes..)?.first_chunk()?));
        let mut at = 42 + hash_bytes + if flags & 0x4000 != 0 { 2 } else { 0 };
        // Version 4 keeps the start of the path before, and says how much to drop.
        let mut dropped = path.len();
        if version == 4 {
            let digits = 1 + rest.get(at..)?.iter().take(4).position(|byte| byte & 0x80 == 0)?;
            dropped = rest
                .get(at..at + digits)?
                .iter()
                .fold(0, |sum, byte| (sum << 7) + usize::from(byte & 0x7f) + 1)
                - 1;
            at += digits;
        }
        path.truncate(path.len().checked_sub(dropped)?);
        let name = std::ffi::CStr::from_bytes_until_nul(rest.get(at..)?).ok()?.to_bytes();
        path.extend(name);
        // Git goes by the length in the flags, and would find the next entry somewhere else.
        if flags & 0xfff != path.len().min(0xfff) || path.len() > MAX_PATH_BYTES {
            return None;
        }
        room = room.checked_sub(path.len())?;
        visit(&path, mode, object);
        let end = at + name.len() + 1;
        rest = rest.get(if version == 4 { end } else { end.next_multiple_of(8) }..)?;
    }
    Some(rest)
}

#[cfg(test)]
mod tests {
    /// Of version 4. Each entry after the first repeats its path.
    fn repeating(path_bytes: u16, count: u32) -> Vec<u8> {
        let entry = |name: &[u8]| [&[0; 60][..], &path_bytes.to_be_bytes(), &[0], name, &[0]].concat();
        let entries = [entry(&vec![b'a'; path_bytes.into()]), entry(b"").repeat(count as usize - 1)];
        [&b"DIRC\0\0\0\x04"[..], &count.to_be_bytes(), &entries.concat()].concat()
    }

    #[test]
    fn a_short_index_cannot_stand_for_a_huge_one() {
        assert_eq!(super::staged(&repeating(500, 1000)).unwrap().len(), 1000 * 525);
        assert_eq!(super::staged(&repeating(4000, 1000)), None);
    }
}

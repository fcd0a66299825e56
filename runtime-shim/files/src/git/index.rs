//! Lists the entries of git's index, versions 2 to 4.

use std::collections::HashSet;

const MAX_BYTES: usize = 512 << 20;
const MAX_PATH_BYTES: usize = 4096;
/// Version 4 spells a path by the one before it, so a short file can stand for far more.
const MAX_GROWTH: usize = 16;
const GITLINK: u32 = 0o160_000;

/// Gives `visit` the path of each file. Reading stops at damage.
pub fn files(bytes: &[u8], hash_bytes: usize, mut visit: impl FnMut(&[u8])) {
    for_each_entry(bytes, hash_bytes, |entry| {
        if entry.mode != GITLINK {
            visit(entry.path);
        }
    });
}

/// The path of each submodule. `None` if git could find others.
pub fn submodules(bytes: &[u8], hash_bytes: usize) -> Option<HashSet<Vec<u8>>> {
    let (mut found, mut fresh_starts) = (HashSet::new(), Vec::new());
    let mut extensions = for_each_entry(bytes, hash_bytes, |entry| {
        fresh_starts.push(entry.fresh_start);
        if entry.mode & 0o170_000 == GITLINK {
            found.insert(entry.path.to_vec());
        }
    })?;
    // To read on several threads, git goes by offsets that two extensions give.
    let (end_of_entries, end_marker) =
        (bytes.len() - extensions.len(), bytes.len().checked_sub(12 + 2 * hash_bytes));
    if let Some(marker) = end_marker.filter(|at| bytes.get(*at..).is_some_and(|end| end.starts_with(b"EOIE")))
    {
        (read_u32(bytes, marker + 8)? as usize == end_of_entries).then_some(())?;
    }
    while extensions.len() >= 8 + hash_bytes {
        let (extension, rest) = extensions.split_at_checked(8 + read_u32(extensions, 4)? as usize)?;
        if extension.starts_with(b"IEOT") {
            let mut first = 0;
            for block in extension.get(12..)?.chunks(8) {
                (*fresh_starts.get(first)? == Some(read_u32(block, 0)? as usize)).then_some(())?;
                first += read_u32(block, 4)? as usize;
            }
            (first == fresh_starts.len()).then_some(())?;
        }
        extensions = rest;
    }
    Some(found)
}

fn read_u32(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// What is staged, without the times that `git status` refreshes. `None` unless it is a whole index of SHA-1 objects.
pub fn staged(bytes: &[u8]) -> Option<Vec<u8>> {
    let mut all = Vec::new();
    let rest = for_each_entry(bytes, 20, |entry| {
        all.extend([&entry.mode.to_be_bytes(), entry.object, entry.path, &[0]].concat())
    })?;
    // A split index has the rest of its entries in another file.
    (!rest.starts_with(b"link")).then_some(all)
}

struct IndexEntry<'a> {
    path: &'a [u8],
    mode: u32,
    object: &'a [u8],
    /// Its offset, if it takes nothing from the entry before it.
    fresh_start: Option<usize>,
}

/// Returns what follows the entries.
fn for_each_entry(bytes: &[u8], hash_bytes: usize, mut visit: impl FnMut(IndexEntry<'_>)) -> Option<&[u8]> {
    let (version, count) = (read_u32(bytes.strip_prefix(b"DIRC")?, 0)?, read_u32(bytes, 8)?);
    let (mut rest, mut path) = (bytes.get(12..)?, Vec::new());
    let mut room = MAX_BYTES.min(MAX_GROWTH * bytes.len());
    for _ in 0..count {
        let (mode, object) = (read_u32(rest, 24)?, rest.get(40..40 + hash_bytes)?);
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
        let fresh_start = path.is_empty().then_some(bytes.len() - rest.len());
        let name = std::ffi::CStr::from_bytes_until_nul(rest.get(at..)?).ok()?.to_bytes();
        path.extend(name);
        // Git goes by the length in the flags, and would find the next entry somewhere else.
        if flags & 0xfff != path.len().min(0xfff) || path.len() > MAX_PATH_BYTES {
            return None;
        }
        room = room.checked_sub(path.len())?;
        visit(IndexEntry { path: &path, mode, object, fresh_start });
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

//! Lists the entries of git's index, versions 2 to 4.
//!
//! The index is untrusted. Its checksum is not verified, and the work is bounded by the size of the file.

use std::collections::HashSet;

use super::SHA1_BYTES;

pub const MAX_BYTES: usize = 512 << 20;
const MAX_PATH_BYTES: usize = 4096;
/// The paths together may be this many times as long as the file. Version 4 stores a path as a change to the
/// one before it, so a short file can stand for far more.
const MAX_GROWTH: usize = 16;
const S_IFMT: u32 = 0o170_000;
/// The type of an entry that is a submodule.
const S_IFGITLINK: u32 = 0o160_000;

/// The file starts with its signature, its version and the number of entries.
const HEADER_BYTES: usize = 12;
const COUNT_OFFSET: usize = 8;
/// An entry starts with its `stat` data. The object ID, the flags and the path follow.
const STAT_BYTES: usize = 40;
const MODE_OFFSET: usize = 24;
const FLAGS_BYTES: usize = 2;
/// The flag that says that a second word of flags follows.
const CE_EXTENDED: usize = 0x4000;
/// The bits of the flags that hold the path's length. All are set for a longer path.
const CE_NAMEMASK: usize = 0xfff;
/// Before version 4, each entry is padded to a multiple of this.
const ENTRY_ALIGNMENT: usize = 8;
/// The bit of a variable-length number's byte that says that another byte follows.
const VARINT_MORE: u8 = 0x80;
const MAX_VARINT_BYTES: usize = 4;

const U32_BYTES: usize = 4;
/// An extension starts with its signature and its size.
const EXTENSION_HEADER_BYTES: usize = 2 * U32_BYTES;

/// Calls `visit` with the path of each entry but the submodules. It stops at the first damaged entry.
pub fn files(bytes: &[u8], hash_bytes: usize, mut visit: impl FnMut(&[u8])) {
    for_each_entry(bytes, hash_bytes, |entry| {
        if entry.mode != S_IFGITLINK {
            visit(entry.path);
        }
    });
}

/// Returns the path of each submodule, or `None` if the index is so malformed that git could find others.
pub fn submodules(bytes: &[u8], hash_bytes: usize) -> Option<HashSet<Vec<u8>>> {
    let mut found = HashSet::new();
    let mut fresh_starts = Vec::new();
    let mut extensions = for_each_entry(bytes, hash_bytes, |entry| {
        fresh_starts.push(entry.fresh_start);
        if entry.mode & S_IFMT == S_IFGITLINK {
            found.insert(entry.path.to_vec());
        }
    })?;
    // To read on several threads, git goes by the offsets in the EOIE and IEOT extensions. They must lead to
    // the same entries that were just read in order.
    let end_of_entries = bytes.len() - extensions.len();
    let end_marker = bytes.len().checked_sub(EXTENSION_HEADER_BYTES + U32_BYTES + 2 * hash_bytes);
    if let Some(marker) = end_marker.filter(|at| bytes.get(*at..).is_some_and(|end| end.starts_with(b"EOIE")))
    {
        (read_u32(bytes, marker + EXTENSION_HEADER_BYTES)? as usize == end_of_entries).then_some(())?;
    }
    while extensions.len() >= EXTENSION_HEADER_BYTES + hash_bytes {
        let (extension, rest) = extensions
            .split_at_checked(EXTENSION_HEADER_BYTES + read_u32(extensions, U32_BYTES)? as usize)?;
        if extension.starts_with(b"IEOT") {
            let mut first = 0;
            // After a version number, each block is given by its offset and its number of entries.
            for block in extension.get(EXTENSION_HEADER_BYTES + U32_BYTES..)?.chunks(2 * U32_BYTES) {
                (*fresh_starts.get(first)? == Some(read_u32(block, 0)? as usize)).then_some(())?;
                first += read_u32(block, U32_BYTES)? as usize;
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

/// Returns what is staged, without the times that `git status` refreshes. Returns `None` unless `bytes` is a
/// whole index of SHA-1 objects.
pub fn staged(bytes: &[u8]) -> Option<Vec<u8>> {
    let mut all = Vec::new();
    let rest = for_each_entry(bytes, SHA1_BYTES, |entry| {
        all.extend([&entry.mode.to_be_bytes(), entry.object, entry.path, &[0]].concat())
    })?;
    // A split index has the rest of its entries in another file.
    (!rest.starts_with(b"link")).then_some(all)
}

struct IndexEntry<'a> {
    path: &'a [u8],
    mode: u32,
    object: &'a [u8],
    /// The entry's offset in the file, if its path takes nothing from the entry before it.
    fresh_start: Option<usize>,
}

/// Calls `visit` with each entry. Returns the bytes that follow the entries, or `None` at any damage.
fn for_each_entry(bytes: &[u8], hash_bytes: usize, mut visit: impl FnMut(IndexEntry<'_>)) -> Option<&[u8]> {
    let version = read_u32(bytes.strip_prefix(b"DIRC")?, 0)?;
    let count = read_u32(bytes, COUNT_OFFSET)?;
    let mut rest = bytes.get(HEADER_BYTES..)?;
    let mut path = Vec::new();
    let mut room = MAX_BYTES.min(MAX_GROWTH * bytes.len());
    for _ in 0..count {
        let mode = read_u32(rest, MODE_OFFSET)?;
        let object = rest.get(STAT_BYTES..STAT_BYTES + hash_bytes)?;
        let flags = usize::from(u16::from_be_bytes(*rest.get(STAT_BYTES + hash_bytes..)?.first_chunk()?));
        let mut at =
            STAT_BYTES + hash_bytes + FLAGS_BYTES + if flags & CE_EXTENDED != 0 { FLAGS_BYTES } else { 0 };
        // Version 4 keeps the start of the path before, and says how much to drop.
        let mut dropped = path.len();
        if version == 4 {
            let digits =
                1 + rest.get(at..)?.iter().take(MAX_VARINT_BYTES).position(|byte| byte & VARINT_MORE == 0)?;
            dropped = rest
                .get(at..at + digits)?
                .iter()
                .fold(0, |sum, byte| (sum << 7) + usize::from(byte & !VARINT_MORE) + 1)
                - 1;
            at += digits;
        }
        path.truncate(path.len().checked_sub(dropped)?);
        let fresh_start = path.is_empty().then_some(bytes.len() - rest.len());
        let name = std::ffi::CStr::from_bytes_until_nul(rest.get(at..)?).ok()?.to_bytes();
        path.extend(name);
        // Git goes by the length in the flags, so with a wrong one it would find the next entry somewhere
        // else.
        if flags & CE_NAMEMASK != path.len().min(CE_NAMEMASK) || path.len() > MAX_PATH_BYTES {
            return None;
        }
        room = room.checked_sub(path.len())?;
        visit(IndexEntry { path: &path, mode, object, fresh_start });
        let end = at + name.len() + 1;
        rest = rest.get(if version == 4 { end } else { end.next_multiple_of(ENTRY_ALIGNMENT) }..)?;
    }
    Some(rest)
}

#[cfg(test)]
mod tests {
    /// Builds an index of version 4, in which each entry after the first repeats that one's path.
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

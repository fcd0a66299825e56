//! Lists the entries of git's index, versions 2 to 4.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

const MAX_BYTES: u64 = 512 << 20;
const GITLINK: u32 = 0o160_000;

#[derive(PartialEq)]
pub struct Entry {
    pub is_submodule: bool,
    object: Vec<u8>,
}

/// The entries that `wanted` picks by path, or that are submodules. Reading stops at damage.
pub fn read(file: &File, hash_bytes: usize, wanted: impl Fn(&[u8]) -> bool) -> BTreeMap<PathBuf, Entry> {
    let (mut bytes, mut entries) = (Vec::new(), BTreeMap::new());
    let mut file = file;
    if std::io::Seek::rewind(&mut file).and_then(|()| file.take(MAX_BYTES).read_to_end(&mut bytes)).is_ok() {
        each(&bytes, hash_bytes, |path, mode, object| {
            if mode == GITLINK || wanted(path) {
                entries.insert(
                    OsString::from_vec(path.to_vec()).into(),
                    Entry { is_submodule: mode == GITLINK, object: object.to_vec() },
                );
            }
        });
    }
    entries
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
    let word = |bytes: &[u8], at: usize| Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
    let (version, count) = (word(bytes.strip_prefix(b"DIRC")?, 0)?, word(bytes, 8)?);
    let (mut rest, mut path) = (bytes.get(12..)?, Vec::new());
    for _ in 0..count {
        let (mode, object) = (word(rest, 24)?, rest.get(40..40 + hash_bytes)?);
        let extended = rest.get(40 + hash_bytes)? & 0x40 != 0;
        let mut at = 42 + hash_bytes + if extended { 2 } else { 0 };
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
        visit(path.get(..path.len().min(4096))?, mode, object);
        let end = at + name.len() + 1;
        rest = rest.get(if version == 4 { end } else { end.next_multiple_of(8) }..)?;
    }
    Some(rest)
}

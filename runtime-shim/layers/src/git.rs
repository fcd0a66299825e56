//! Recognises the files in a git directory that `apply` must treat specially.
//!
//! Git moves data between its files without changing it, as when it packs refs. That must not count as a
//! conflict.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use aee_files::{SHA1_BYTES, SHA256_BYTES};

use crate::timestamp::{Timestamp, change_time};
use crate::{PathContext, Result, lstat};

/// The first digits of a loose object's ID name its directory, and the rest name its file.
const FAN_OUT_DIGITS: usize = 2;
/// Git writes these files as it goes, and loses nothing without them.
const DISPOSABLE: [&str; 8] = [
    "AUTO_MERGE",
    "COMMIT_EDITMSG",
    "FETCH_HEAD",
    "ORIG_HEAD",
    "gc.log",
    "info/refs",
    "objects/info/commit-graph",
    "objects/info/packs",
];

pub fn is_git_directory(path: &Path) -> bool {
    ["HEAD", "objects", "refs"].iter().all(|name| path.join(name).symlink_metadata().is_ok())
}

pub fn is_index(path: &Path) -> bool {
    path.ends_with(".git/index") || path.ends_with("index") && path.with_file_name("HEAD").exists()
}

/// Whether git loses nothing if the file at `path`, relative to a git directory, is not applied.
pub fn is_disposable(path: &Path) -> bool {
    let is_ref = path.parent().is_some_and(|above| above.iter().any(|name| name == "refs"));
    // `git gc` rewrites the reflogs. If a ref has really moved on both sides, the ref itself conflicts.
    let is_reflog = path.starts_with("logs") || path.ends_with("logs/HEAD");
    is_reflog && !path.ends_with("refs/stash")
        || !is_ref && DISPOSABLE.iter().any(|name| path.ends_with(name))
}

/// Whether `path`, relative to a git directory, is a loose object. Such a file is named by its contents, so
/// two versions of it never conflict.
pub fn is_loose_object(path: &Path) -> bool {
    let mut names = path.iter().rev().map(|name| name.as_encoded_bytes());
    let mut is_hex = |lengths: &[usize]| {
        names
            .next()
            .is_some_and(|name| lengths.contains(&name.len()) && name.iter().all(u8::is_ascii_hexdigit))
    };
    is_hex(&[2 * SHA1_BYTES - FAN_OUT_DIGITS, 2 * SHA256_BYTES - FAN_OUT_DIGITS])
        && is_hex(&[FAN_OUT_DIGITS])
        && names.next() == Some(b"objects")
}

/// Whether `path`, relative to a git directory, lies in an object store.
pub fn is_among_objects(path: &Path) -> bool {
    path.iter().any(|name| name == "objects")
}

/// Returns the git directory around `path`, and the name of the ref that a file there would hold.
pub fn ref_name(path: &Path) -> Option<(&Path, &Path)> {
    let mut above_refs =
        path.ancestors().skip(1).filter(|above| above.ends_with("refs")).filter_map(Path::parent);
    let gitdir = above_refs.find(|gitdir| is_git_directory(gitdir))?;
    Some((gitdir, path.strip_prefix(gitdir).ok()?))
}

/// What `packed-refs` says of one ref.
pub struct PackedRef {
    /// The ref's value, or `None` if `packed-refs` does not list it.
    pub value: Option<String>,
    /// When `packed-refs` last changed.
    pub changed: Timestamp,
}

/// The `packed-refs` of each git directory, read once.
#[derive(Default)]
pub struct PackedRefs(HashMap<PathBuf, PackedRefsFile>);

#[derive(Default)]
struct PackedRefsFile {
    /// The value of each ref, by its name.
    values: HashMap<String, String>,
    changed: Timestamp,
}

impl PackedRefs {
    /// Looks up the ref whose loose file would be at `path`. Returns `None` if that is not the path of a ref.
    pub fn find(&mut self, path: &Path) -> Result<Option<PackedRef>> {
        let Some((gitdir, name)) = ref_name(path) else { return Ok(None) };
        if !self.0.contains_key(gitdir) {
            self.0.insert(gitdir.to_owned(), read_packed(&gitdir.join("packed-refs"))?);
        }
        let packed = |PackedRefsFile { values, changed }: &PackedRefsFile| PackedRef {
            value: values.get(&*name.to_string_lossy()).cloned(),
            changed: *changed,
        };
        Ok(self.0.get(gitdir).map(packed))
    }
}

fn read_packed(path: &Path) -> Result<PackedRefsFile> {
    let Some(found) = lstat(path)?.filter(std::fs::Metadata::is_file) else { return Ok(Default::default()) };
    let bytes = std::fs::read(path).at("read", path)?;
    let entry = |line: &str| line.split_once(' ').map(|(value, name)| (name.to_owned(), value.to_owned()));
    let values = String::from_utf8_lossy(&bytes).lines().filter_map(entry).collect();
    Ok(PackedRefsFile { values, changed: change_time(&found) })
}

//! Finds the versions that a path has had, by reading objects through `git cat-file --batch`.
//!
//! A sandbox can write the object store, so an object that does not match its hash counts as missing.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Stdio;

use aee_files::{SHA1_BYTES, SHA256_BYTES};
use data_encoding::HEXLOWER;
use ring::digest;
use serde::{Deserialize, Serialize};

use crate::git::{Git, GitProcess};

const MAX_COMMITS: usize = 50_000;
const MAX_OBJECT_BYTES: usize = 128 << 20;

/// The kinds of entry that a git tree can hold. A `Program` is an executable file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryKind {
    File,
    Program,
    Link,
    Directory,
    Submodule,
}

impl EntryKind {
    /// Whether a version of this kind vouches for one written as `written`. A program may be written as a
    /// plain file, but not the other way round.
    pub(crate) fn covers(self, written: Self) -> bool {
        self == written || (self, written) == (Self::Program, Self::File)
    }
}

/// What a tree has at one path: a kind, and an object ID in hexadecimal.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PathVersion {
    pub kind: EntryKind,
    pub id: String,
}

/// Reads and verifies the objects of one repository.
pub struct ObjectReader {
    git: BufReader<GitProcess>,
    id_bytes: usize,
}

/// Returns the ID that git would give `content` as a blob.
pub fn blob_id(content: &[u8], id_bytes: usize) -> String {
    object_id("blob", content, id_bytes)
}

fn object_id(kind: &str, content: &[u8], id_bytes: usize) -> String {
    let mut hash = digest::Context::new(if id_bytes == SHA256_BYTES {
        &digest::SHA256
    } else {
        &digest::SHA1_FOR_LEGACY_USE_ONLY
    });
    hash.update(format!("{kind} {}\0", content.len()).as_bytes());
    hash.update(content);
    HEXLOWER.encode(hash.finish().as_ref())
}

pub fn is_object_id(text: &str) -> bool {
    [2 * SHA1_BYTES, 2 * SHA256_BYTES].contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl ObjectReader {
    pub fn open(git: &Git) -> io::Result<Self> {
        Ok(Self {
            git: BufReader::new(git.start(&["cat-file", "--batch"], Stdio::piped())?),
            id_bytes: git.id_bytes,
        })
    }

    pub fn blob(&mut self, id: &str) -> Option<Vec<u8>> {
        self.read(id).filter(|(kind, _)| kind == "blob").map(|(_, content)| content)
    }

    /// Returns the parents of a commit, or what a tag points to. Returns `None` for any other object.
    pub fn parents(&mut self, id: &str) -> Option<Vec<String>> {
        let (_, text) = self.read(id).filter(|(kind, _)| kind == "commit" || kind == "tag")?;
        let text = String::from_utf8_lossy(&text);
        let headers = text.lines().take_while(|line| !line.is_empty());
        Some(
            headers
                .filter_map(|line| line.strip_prefix("parent ").or(line.strip_prefix("object ")))
                .map(str::to_owned)
                .collect(),
        )
    }

    /// Calls `visit` with each distinct version of `path` in the history of `tips`, until it returns true.
    /// Returns whether it did.
    pub fn search(
        &mut self,
        tips: Vec<String>,
        path: &Path,
        mut visit: impl FnMut(&PathVersion) -> bool,
    ) -> bool {
        let mut waiting = VecDeque::from(tips);
        let mut commits = HashSet::new();
        let mut versions = HashSet::new();
        let mut trees = HashMap::new();
        while let Some(id) = waiting.pop_front().filter(|_| commits.len() < MAX_COMMITS) {
            let Some((_, text)) = commits.insert(id.clone()).then(|| self.read(&id)).flatten() else {
                continue;
            };
            let text = String::from_utf8_lossy(&text);
            let headers =
                text.lines().take_while(|line| !line.is_empty()).filter_map(|line| line.split_once(' '));
            for (header, id) in headers {
                match header {
                    // An annotated tag names its commit in `object`.
                    "parent" | "object" => waiting.push_back(id.to_owned()),
                    "tree"
                        if let Some(version) = self.version_in(id, path, &mut trees)
                            && versions.insert(version.clone())
                            && visit(&version) =>
                    {
                        return true;
                    }
                    _ => {}
                }
            }
        }
        false
    }

    /// Returns what `tree` has at `path`. `known` caches what earlier trees held, by their depth and ID.
    fn version_in(
        &mut self,
        tree: &str,
        path: &Path,
        known: &mut HashMap<(usize, String), Option<PathVersion>>,
    ) -> Option<PathVersion> {
        let mut found = PathVersion { kind: EntryKind::Directory, id: tree.to_owned() };
        for (depth, name) in path.iter().enumerate() {
            let tree = Some(found).filter(|above| above.kind == EntryKind::Directory)?.id;
            found = known
                .entry((depth, tree))
                .or_insert_with_key(|(_, tree)| self.entry(tree, name.as_bytes()))
                .clone()?;
        }
        Some(found)
    }

    /// Returns the entry of `tree` that has the name `wanted`.
    fn entry(&mut self, tree: &str, wanted: &[u8]) -> Option<PathVersion> {
        let (_, entries) = self.read(tree).filter(|(kind, _)| kind == "tree")?;
        let mut rest = entries.as_slice();
        loop {
            let (text, after) = rest.split_at_checked(rest.iter().position(|byte| *byte == 0)?)?;
            let (mode, name) = text.split_at_checked(text.iter().position(|byte| *byte == b' ')?)?;
            let (id, after) = after.get(1..)?.split_at_checked(self.id_bytes)?;
            if name.get(1..) == Some(wanted) {
                let kind = match mode {
                    b"40000" | b"040000" => EntryKind::Directory,
                    b"100755" => EntryKind::Program,
                    b"120000" => EntryKind::Link,
                    b"160000" => EntryKind::Submodule,
                    _ => EntryKind::File,
                };
                return Some(PathVersion { kind, id: HEXLOWER.encode(id) });
            }
            rest = after;
        }
    }

    /// Returns an object's type and content, or `None` if it is missing, too large, or does not match `id`.
    fn read(&mut self, id: &str) -> Option<(String, Vec<u8>)> {
        let input = self.git.get_mut().child.stdin.as_mut().filter(|_| is_object_id(id))?;
        input.write_all(format!("{id}\n").as_bytes()).ok()?;
        let mut header = String::new();
        self.git.read_line(&mut header).ok()?;
        let [_, kind, size] = *header.split_whitespace().collect::<Vec<_>>() else { return None };
        let mut content = vec![0; size.parse().ok().filter(|size| *size <= MAX_OBJECT_BYTES)?];
        self.git.read_exact(&mut content).and_then(|()| self.git.read_exact(&mut [0])).ok()?;
        (object_id(kind, &content, self.id_bytes) == id).then(|| (kind.to_owned(), content))
    }
}

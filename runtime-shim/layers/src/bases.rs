//! Describes a path's base: what the host had there when a sandbox first changed it.
//!
//! By the base, `apply` tells whether the host has changed the path too.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use data_encoding::HEXLOWER;
use ring::digest::SHA256;
use serde::{Deserialize, Serialize};

use crate::attributes::Attributes;
use crate::timestamp::{Timestamp, change_time};
use crate::{PathContext, Result, encoded, git, sha256_hex};

const MAX_INDEX_BYTES: u64 = 512 << 20;
const READ_BUFFER_BYTES: usize = 64 << 10;

/// The bases of paths, by their encoded `Area::key`. The host had nothing at a changed path that is not
/// listed.
pub type Bases = BTreeMap<String, Base>;
/// What the host had at one path. `attributes` is a digest of the extended attributes, and is missing where
/// they are not known.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Base {
    Absent,
    /// The host changed it during that run, so we cannot know what the sandbox saw.
    Unknown,
    /// A directory. If `whole` is set, all that was in it has a base too.
    Directory {
        mode: u32,
        whole: bool,
        #[serde(default)]
        attributes: Option<String>,
    },
    /// A symbolic link, with its encoded target.
    Link(String),
    File {
        mode: u32,
        inode: u64,
        changed: Timestamp,
        sha256: Option<String>,
        #[serde(default)]
        attributes: Option<String>,
    },
    /// A git ref with no file of its own, and its value in `packed-refs` if it had one.
    PackedRef(Option<String>),
}

/// A layer's `layer.json`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LayerNotes {
    pub format: u32,
    /// The start of a run whose changes have no entries in `bases` yet.
    pub unnoted_since: Option<Timestamp>,
    pub bases: Bases,
}

impl Base {
    /// Describes the file at `path`, whose metadata is `found`. With `hashed`, a regular file's content is
    /// hashed too.
    pub fn read(path: &Path, found: Option<&Metadata>, hashed: bool) -> Result<Self> {
        let Some(found) = found else { return Ok(Self::Absent) };
        if found.is_symlink() {
            return Ok(Self::Link(encoded::text(&path.read_link().at("read", path)?)));
        }
        let mode = permissions(found);
        let attributes = Some(Attributes::read(path)?.digest());
        if found.is_dir() {
            return Ok(Self::Directory { mode, whole: false, attributes });
        }
        let sha256 = (hashed && found.is_file()).then(|| sha256(path)).flatten();
        Ok(Self::File { mode, inode: found.ino(), changed: change_time(found), sha256, attributes })
    }

    /// Marks a directory whose entries a layer hides. What the host puts in it later is then never taken for
    /// a base.
    pub fn whole_if(mut self, is_hidden: bool) -> Self {
        if let Self::Directory { whole, .. } = &mut self {
            *whole |= is_hidden;
        }
        self
    }

    /// Whether `path`, whose metadata is `found`, holds what this describes.
    pub fn is_at(&self, path: &Path, found: Option<&Metadata>) -> Result<bool> {
        let agree = |known: &Option<String>, now: Option<String>| known.is_none() || *known == now;
        Ok(match (self, Self::read(path, found, false)?) {
            (Self::Directory { mode, attributes, .. }, Self::Directory { mode: m, attributes: a, .. }) => {
                *mode == m && agree(attributes, a)
            }
            (
                Self::File { mode, inode, changed, sha256: known, attributes },
                Self::File { mode: m, inode: i, changed: c, attributes: a, .. },
            ) => {
                let has_same_bytes =
                    || found.is_some_and(Metadata::is_file) && known.is_some() && sha256(path) == *known;
                *mode == m && agree(attributes, a) && ((*inode, *changed) == (i, c) || has_same_bytes())
            }
            (base, now) => *base == now,
        })
    }

    /// Whether this is the base of a git ref that has no file now, and has `value` in `packed-refs`. Packing
    /// a ref does not change it.
    pub fn is_packed_as(&self, value: Option<&str>) -> bool {
        match (self, value) {
            (Self::Absent, _) => value.is_none(),
            (Self::PackedRef(known), _) => known.as_deref() == value,
            (Self::File { sha256, .. }, Some(value)) => {
                *sha256 == Some(sha256_hex(format!("{value}\n").as_bytes()))
            }
            _ => false,
        }
    }
}

pub fn permissions(found: &Metadata) -> u32 {
    rustix::fs::Mode::from_raw_mode(found.mode()).as_raw_mode()
}

/// Returns the `digest` of the file at `path`, or `None` if it cannot be read.
pub fn sha256(path: &Path) -> Option<String> {
    digest(&File::open(path).ok()?, git::is_index(path))
}

/// Hashes a file's content. Editors and prompts rewrite git's index all the time, so for an index only what
/// is staged counts.
pub fn digest(mut file: &File, is_index: bool) -> Option<String> {
    let (mut digest, mut buffer) = (ring::digest::Context::new(&SHA256), vec![0; READ_BUFFER_BYTES]);
    if is_index {
        let mut bytes = Vec::new();
        file.take(MAX_INDEX_BYTES).read_to_end(&mut bytes).ok()?;
        digest.update(&aee_files::staged(&bytes).unwrap_or(bytes));
    }
    while let length @ 1.. = file.read(&mut buffer).ok()? {
        digest.update(buffer.get(..length)?);
    }
    Some(HEXLOWER.encode(digest.finish().as_ref()))
}

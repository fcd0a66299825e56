//! What the host had at each path when a sandbox first changed it, so that `apply` can tell whether the host has changed it too.
//!
//! It is noted when a run ends, by walking the layer and never the workspace.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::store::{Claim, FORMAT, read};
use crate::{Result, Step, encoded, look, names_in, overlay};

/// Of a file that is deleted. Hashing a larger one would make removing a build directory as slow as reading it.
const MAX_HASHED_BYTES: u64 = 64 << 10;

const INDEX: &str = ".git/index";
const MAX_INDEX_BYTES: u64 = 512 << 20;

/// By path from the workspace. The host had nothing at a changed path that is not listed.
pub type Bases = BTreeMap<String, Base>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Base {
    Absent,
    /// The host changed it during that run, so we cannot know what the sandbox saw.
    Unknown,
    /// With `whole`, all that was in it is listed too.
    Directory {
        mode: u32,
        whole: bool,
    },
    Link(String),
    File {
        mode: u32,
        inode: u64,
        changed: (i64, i64),
        sha256: Option<String>,
    },
}

/// A layer's `layer.json`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Notes {
    pub format: u32,
    /// When a run began whose changes are not in `bases` yet, in seconds and nanoseconds.
    pub unnoted_since: Option<(i64, i64)>,
    pub bases: Bases,
}

impl Base {
    pub fn of(path: &Path, found: Option<&Metadata>, hashed: bool) -> Result<Self> {
        Ok(match found {
            None => Self::Absent,
            Some(found) if found.is_dir() => Self::Directory { mode: permissions(found), whole: false },
            Some(found) if found.is_symlink() => {
                Self::Link(encoded::text(&path.read_link().at("read", path)?))
            }
            Some(found) => Self::File {
                mode: permissions(found),
                inode: found.ino(),
                changed: changed(found),
                sha256: (hashed && found.is_file()).then(|| sha256(path)).flatten(),
            },
        })
    }

    /// Whether this is what `path` holds.
    pub fn is_at(&self, path: &Path, found: Option<&Metadata>) -> Result<bool> {
        Ok(match (self, Self::of(path, found, false)?) {
            (Self::Directory { mode, .. }, Self::Directory { mode: now, .. }) => *mode == now,
            (
                Self::File { mode, inode, changed, sha256: known },
                Self::File { mode: m, inode: i, changed: c, .. },
            ) => {
                let has_same_bytes =
                    || found.is_some_and(Metadata::is_file) && known.is_some() && sha256(path) == *known;
                *mode == m && ((*inode, *changed) == (i, c) || has_same_bytes())
            }
            (base, now) => *base == now,
        })
    }
}

pub fn permissions(found: &Metadata) -> u32 {
    found.mode() & 0o7777
}

fn changed(found: &Metadata) -> (i64, i64) {
    (found.ctime(), found.ctime_nsec())
}

pub fn now() -> (i64, i64) {
    let since = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    (since.as_secs().cast_signed(), since.subsec_nanos().into())
}

/// `None` if it cannot be read.
pub fn sha256(path: &Path) -> Option<String> {
    digest(&File::open(path).ok()?, path.ends_with(INDEX))
}

/// Editors and prompts rewrite git's index all the time, so for that only what is staged counts.
fn digest(mut file: &File, is_index: bool) -> Option<String> {
    let (mut digest, mut buffer) = (ring::digest::Context::new(&ring::digest::SHA256), vec![0; 64 << 10]);
    if is_index {
        let mut bytes = Vec::new();
        file.take(MAX_INDEX_BYTES).read_to_end(&mut bytes).ok()?;
        digest.update(&aee_layout::staged(&bytes).unwrap_or(bytes));
    }
    while let length @ 1.. = file.read(&mut buffer).ok()? {
        digest.update(buffer.get(..length)?);
    }
    Some(data_encoding::HEXLOWER.encode(digest.finish().as_ref()))
}

/// The host's index before a run. Git replaces the file, so an open one keeps its contents.
pub fn open_index(host: &Path) -> Option<File> {
    let path = host.join(INDEX);
    path.symlink_metadata().ok().filter(Metadata::is_file).and_then(|_| File::open(path).ok())
}

impl Claim {
    /// The bases of all its layers. Notes first what a run has left unnoted. `index` is from that run's start.
    pub fn bases(&self, host: &Path, index: Option<&File>) -> Result<Bases> {
        let mut all = Bases::new();
        for layer in self.head.layers.iter().map(|id| self.store.layer(id)) {
            let Notes { unnoted_since, mut bases, .. } = read(&layer.join("layer.json"))?;
            all.extend(bases.clone().into_iter().chain(self.head.applied.clone()));
            if let Some(since) = unnoted_since {
                let mut noter =
                    Noter { tree: &layer.join("tree"), host, since, known: &all, new: Bases::new() };
                noter.note_all_in(Path::new(""))?;
                let mut new = noter.new;
                if let Some((base @ Base::Unknown, index)) = new.get_mut(INDEX).zip(index) {
                    let found = index.metadata().at("look at", &host.join(INDEX))?;
                    *base = Base::File {
                        mode: permissions(&found),
                        inode: 0,
                        changed: since,
                        sha256: digest(index, true),
                    };
                }
                bases.extend(new.clone());
                all.extend(new);
                self.store.write(
                    &layer.join("layer.json"),
                    &Notes { format: FORMAT, unnoted_since: None, bases },
                )?;
            }
        }
        Ok(all)
    }
}

struct Noter<'a> {
    tree: &'a Path,
    host: &'a Path,
    since: (i64, i64),
    known: &'a Bases,
    new: Bases,
}

impl Noter<'_> {
    /// `directory` is one both in the layer and on the host.
    fn note_all_in(&mut self, directory: &Path) -> Result<()> {
        let was_busy = look(&self.host.join(directory))?.is_some_and(|found| changed(&found) >= self.since);
        for path in names_in(&self.tree.join(directory))?.into_iter().map(|name| directory.join(name)) {
            let (key, in_layer) = (encoded::text(&path), self.tree.join(&path));
            let (Some(entry), found) = (look(&in_layer)?, look(&self.host.join(&path))?) else { continue };
            let is_new = !self.known.contains_key(&key);
            match found {
                // It was copied from a file that the host has since moved or removed.
                None if is_new && was_busy && overlay::is_copy(&in_layer) => {
                    drop(self.new.insert(key, Base::Unknown))
                }
                _ if overlay::replaces(&in_layer, &entry) => {
                    self.note_whole(&path, !overlay::is_whiteout(&entry))?
                }
                // The layer's copy has the mode from before any change that the host made meanwhile.
                Some(found) if is_new && found.is_dir() && changed(&found) >= self.since => {
                    self.new.insert(key, Base::Directory { mode: permissions(&entry), whole: false });
                    self.note_all_in(&path)?;
                }
                _ if self.note(&path, false)?.is_some() => self.note_all_in(&path)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn note_whole(&mut self, path: &Path, is_rewritten: bool) -> Result<()> {
        let (key, on_host) = (encoded::text(path), self.host.join(path));
        let Some(mode) = self.note(path, is_rewritten)? else { return Ok(()) };
        // What the host moves into a directory keeps its own times.
        if look(&on_host)?.is_some_and(|found| changed(&found) >= self.since) {
            self.new.insert(key, Base::Unknown);
            return Ok(());
        }
        self.new.insert(key, Base::Directory { mode, whole: true });
        names_in(&on_host)?.iter().try_for_each(|name| self.note_whole(&path.join(name), false))
    }

    /// Returns the mode of a directory of the host's in which more may be left to note.
    fn note(&mut self, path: &Path, is_rewritten: bool) -> Result<Option<u32>> {
        let (key, on_host) = (encoded::text(path), self.host.join(path));
        let found = look(&on_host)?;
        let base = match (self.known.get(&key), &found) {
            (Some(known), _) => known,
            (None, Some(found)) if !found.is_dir() && changed(found) >= self.since => {
                self.new.entry(key).or_insert(Base::Unknown)
            }
            (None, _) => {
                let hashed =
                    is_rewritten || found.as_ref().is_some_and(|found| found.len() <= MAX_HASHED_BYTES);
                self.new.entry(key).or_insert(Base::of(&on_host, found.as_ref(), hashed)?)
            }
        };
        let Base::Directory { mode, whole: false } = *base else { return Ok(None) };
        Ok(found.is_some_and(|found| found.is_dir()).then_some(mode))
    }
}

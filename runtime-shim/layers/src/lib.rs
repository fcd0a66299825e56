//! Copy-on-write workspaces: an overlay whose layers are kept outside the workspace, under a name.
//!
//! A name holds a stack of layers. Runs write to the top one until a snapshot or a fork seals it, and a sealed layer
//! never changes, so those and a rollback only rewrite the name's small file. `docs/formats.md` has the format.

mod apply;
mod area;
mod attributes;
mod bases;
mod census;
mod changes;
mod connectivity;
mod flatten;
mod git;
mod journal;
mod noting;
mod overlay;
mod protection;
mod run;
mod store;

use std::io;
use std::path::Path;

pub use crate::apply::Applied;
pub use crate::changes::{Change, ChangeKind};
pub use crate::protection::Protection;
pub use crate::run::Layered;
pub use crate::store::{LayerStack, Store};

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

type Result<T> = std::result::Result<T, Error>;

trait PathContext<T> {
    fn at(self, step: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> PathContext<T> for std::result::Result<T, E> {
    fn at(self, step: &str, path: &Path) -> Result<T> {
        self.map_err(|error| Error(format!("cannot {step} {}: {}", path.display(), error.into())))
    }
}

/// What is at `path`, following no link there.
fn lstat(path: &Path) -> Result<Option<std::fs::Metadata>> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        found => found.map(Some).at("look at", path),
    }
}

fn names_in(directory: &Path) -> Result<Vec<std::ffi::OsString>> {
    std::fs::read_dir(directory)
        .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect())
        .at("list", directory)
}

fn remove(path: &Path) -> Result<()> {
    match lstat(path)? {
        Some(found) if found.is_dir() => std::fs::remove_dir_all(path).at("remove", path),
        Some(_) => std::fs::remove_file(path).at("remove", path),
        None => Ok(()),
    }
}

/// A name that nothing else has.
fn fresh_id() -> String {
    use std::hash::{BuildHasher, RandomState};
    format!("{:016x}", RandomState::new().hash_one(()))
}

/// A path in JSON, which need not be UTF-8.
mod encoded {
    use std::ffi::OsString;
    use std::os::unix::ffi::{OsStrExt, OsStringExt};
    use std::path::{Path, PathBuf};

    use percent_encoding::{CONTROLS, percent_decode_str, percent_encode};
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    /// For where `serde(with)` does not reach, such as inside an `Option`.
    #[derive(Clone, PartialEq, Serialize, Deserialize)]
    pub struct Encoded(#[serde(with = "self")] pub PathBuf);

    pub fn text(path: &Path) -> String {
        const ESCAPED: percent_encoding::AsciiSet = CONTROLS.add(b'%');
        percent_encode(path.as_os_str().as_bytes(), &ESCAPED).to_string()
    }

    pub fn serialize<S: Serializer>(path: &Path, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&text(path))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<PathBuf, D::Error> {
        Ok(path(&String::deserialize(from)?))
    }

    pub fn path(text: &str) -> PathBuf {
        OsString::from_vec(percent_decode_str(text).collect()).into()
    }
}

//! Copy-on-write workspaces: an overlay whose layers are kept outside the workspace, under a name.
//!
//! A name holds a stack of layers. Runs write to the top one until a snapshot or a fork seals it, and a
//! sealed layer never changes, so those and a rollback only rewrite the name's small file. `live` does the same
//! while a sandbox runs. `docs/formats.md` has the format.

mod apply;
mod area;
mod attributes;
mod bases;
mod census;
mod changes;
mod compare;
mod connectivity;
mod encoded;
mod flatten;
mod git;
mod journal;
mod live;
mod namespace;
mod noting;
mod overlay;
mod patch;
mod protection;
mod run;
mod store;
mod timestamp;

use std::io;
use std::path::Path;

pub use crate::apply::Applied;
pub use crate::changes::{Change, ChangeKind};
pub use crate::compare::ChangeList;
pub use crate::live::{LiveState, MappedFiles};
pub use crate::patch::Patch;
pub use crate::protection::Protection;
pub use crate::run::Layered;
pub use crate::store::{LayerStack, Store};

/// A failure, worded for the user.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl From<aee_files::IoFault> for Error {
    fn from(fault: aee_files::IoFault) -> Self {
        Self(fault.to_string())
    }
}

type Result<T> = std::result::Result<T, Error>;

/// Words an I/O error as "cannot STEP PATH: ERROR".
trait PathContext<T> {
    fn at(self, step: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> PathContext<T> for std::result::Result<T, E> {
    fn at(self, step: &str, path: &Path) -> Result<T> {
        self.map_err(|error| Error(format!("cannot {step} {}: {}", path.display(), error.into())))
    }
}

/// Returns the metadata of `path`, or `None` if nothing is there. A link there is not followed.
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

/// Removes the file or the whole tree at `path`, if there is one.
fn remove(path: &Path) -> Result<()> {
    match lstat(path)? {
        Some(found) if found.is_dir() => std::fs::remove_dir_all(path).at("remove", path),
        Some(_) => std::fs::remove_file(path).at("remove", path),
        None => Ok(()),
    }
}

fn sha256_hex(bytes: &[u8]) -> String {
    data_encoding::HEXLOWER.encode(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref())
}

/// Returns a random name, for a layer or a temporary file.
fn fresh_id() -> String {
    use std::hash::{BuildHasher, RandomState};
    format!("{:016x}", RandomState::new().hash_one(()))
}

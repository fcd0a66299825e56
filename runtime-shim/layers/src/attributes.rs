//! The extended attributes that a file keeps through a layer: the user's own, and its access control lists.
//!
//! The other namespaces belong to the system, and `security.capability` would let a sandbox's program gain
//! privilege.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{File, FileTimes};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use data_encoding::HEXLOWER;
use rustix::fs::{XattrFlags, lgetxattr, llistxattr, lremovexattr, lsetxattr};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::{PathContext, Result};

/// This is the kernel's `XATTR_SIZE_MAX` for a value, and its `XATTR_LIST_MAX` for a list of names.
const MAX_BYTES: usize = 64 << 10;
const KEPT: [&[u8]; 3] = [b"user.", b"system.posix_acl_access", b"system.posix_acl_default"];
/// The prefix of an overlay's own attributes, which show only in a layer's directory.
const OF_OVERLAY: &[u8] = b"user.overlay.";

/// The attributes of one file. Both names and values are in hexadecimal.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Attributes(BTreeMap<String, String>);

impl Attributes {
    /// Reads the attributes of `path`, and follows no link. A file that is gone, or on a file system without
    /// attributes, has none.
    pub fn read(path: &Path) -> Result<Self> {
        let names = read_bytes(|buffer| Ok(llistxattr(path, buffer)?.0.to_vec()))
            .at("list the attributes of", path)?;
        let is_kept =
            |name: &&[u8]| KEPT.iter().any(|kept| name.starts_with(kept)) && !name.starts_with(OF_OVERLAY);
        let pair = |name: &[u8]| {
            let value = read_bytes(|buffer| Ok(lgetxattr(path, OsStr::from_bytes(name), buffer)?.0.to_vec()));
            Ok((HEXLOWER.encode(name), HEXLOWER.encode(&value.at("read the attributes of", path)?)))
        };
        names.split(|byte| *byte == 0).filter(is_kept).map(pair).collect::<Result<_>>().map(Self)
    }

    /// Returns a hash of the attributes, or an empty string if there are none.
    pub fn digest(&self) -> String {
        if self.0.is_empty() {
            return String::new();
        }
        crate::sha256_hex(format!("{:?}", self.0).as_bytes())
    }

    /// Gives `path` these attributes and no others, as far as its file system has attributes.
    pub fn write_to(&self, path: &Path) -> Result<()> {
        let decode = |text: &String| HEXLOWER.decode(text.as_bytes()).unwrap_or_default();
        let present = Self::read(path)?;
        for name in present.0.keys().filter(|name| !self.0.contains_key(*name)) {
            lremovexattr(path, OsStr::from_bytes(&decode(name))).at("remove an attribute of", path)?;
        }
        for (name, value) in self.0.iter().filter(|(name, value)| present.0.get(*name) != Some(value)) {
            match lsetxattr(path, OsStr::from_bytes(&decode(name)), &decode(value), XattrFlags::empty()) {
                Err(Errno::NOTSUP) => {}
                set => set.at("set an attribute of", path)?,
            }
        }
        Ok(())
    }
}

/// Gives `path` the attributes, mode and modification time of `original`, and its owner where that is
/// permitted. `model` is the metadata of `original`.
pub fn copy_metadata(path: &Path, original: &Path, model: &std::fs::Metadata) -> Result<()> {
    copy_metadata_to(&File::open(path).at("open", path)?, path, original, model)
}

/// Does as `copy_metadata` for the open `file` at `path`, and follows no link there.
pub fn copy_metadata_to(file: &File, path: &Path, original: &Path, model: &std::fs::Metadata) -> Result<()> {
    let _ = std::os::unix::fs::fchown(file, Some(model.uid()), Some(model.gid()));
    Attributes::read(original)?.write_to(path)?;
    let timed = model.modified().and_then(|time| file.set_times(FileTimes::new().set_modified(time)));
    timed.and_then(|()| file.set_permissions(model.permissions())).at("set the mode of", path)
}

fn read_bytes(
    call: impl FnOnce(&mut [MaybeUninit<u8>]) -> rustix::io::Result<Vec<u8>>,
) -> rustix::io::Result<Vec<u8>> {
    match call(&mut [MaybeUninit::uninit(); MAX_BYTES]) {
        Err(Errno::NOTSUP | Errno::NODATA | Errno::NOENT) => Ok(Vec::new()),
        read => read,
    }
}

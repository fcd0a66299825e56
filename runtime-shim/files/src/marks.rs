//! Reads and writes the marks by which a file carries labels from one run to the next.
//!
//! A mark is an extended attribute, so it stays with the file under every name.

use std::ffi::OsStr;
use std::path::Path;

use aee_plan::Labels;
use rustix::fs::{self, Mode, XattrFlags};
use rustix::io::Errno;

/// Says why a file cannot be written under a label.
pub const UNMARKABLE: &str = "it cannot carry a label to later runs, since it takes no extended attributes";
const PREFIX: &str = "user.aee.label.";
/// A usual list of attributes fits in this much, and none is longer than the kernel's `XATTR_LIST_MAX`.
const USUAL_LIST_BYTES: usize = 512;
const MAX_LIST_BYTES: usize = 64 << 10;

pub fn is_mark(attribute: &OsStr) -> bool {
    attribute.as_encoded_bytes().starts_with(PREFIX.as_bytes())
}

/// Returns the labels that the file at `path` carries.
pub fn read(path: &Path) -> Result<Labels, Errno> {
    let list = |buffer: &mut [u8]| {
        let length = fs::listxattr(path, &mut *buffer)?;
        let names = buffer.get(..length).unwrap_or_default().split(|byte| *byte == 0);
        Ok(names
            .filter_map(|name| Some(str::from_utf8(name).ok()?.strip_prefix(PREFIX)?.to_owned()))
            .collect())
    };
    match list(&mut [0; USUAL_LIST_BYTES]) {
        Err(Errno::RANGE) => list(&mut vec![0; MAX_LIST_BYTES]),
        Err(Errno::OPNOTSUPP) => Ok(Labels::new()),
        listed => listed,
    }
}

/// Makes the regular file at `path` carry these labels too.
pub fn add(path: &Path, labels: &Labels) -> Result<(), Errno> {
    if labels.is_empty() {
        return Ok(());
    }
    let mark = |label| fs::setxattr(path, format!("{PREFIX}{label}"), b"", XattrFlags::empty());
    labels.difference(&read(path)?).try_for_each(|label| while_writable(path, || mark(label)))
}

pub fn remove(path: &Path, label: &str) -> Result<(), Errno> {
    while_writable(path, || fs::removexattr(path, format!("{PREFIX}{label}")))
}

/// Changing an attribute takes the right to write, which a file such as one of git's objects denies its owner.
fn while_writable(path: &Path, change: impl Fn() -> Result<(), Errno>) -> Result<(), Errno> {
    match change() {
        Err(Errno::ACCESS) => {
            let mode = Mode::from_raw_mode(fs::stat(path)?.st_mode);
            fs::chmod(path, mode | Mode::WUSR)?;
            let changed = change();
            fs::chmod(path, mode).and(changed)
        }
        changed => changed,
    }
}

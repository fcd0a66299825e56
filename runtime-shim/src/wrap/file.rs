//! Replaces a client's configuration at once, and keeps the old one beside it.

use std::fs::Metadata;
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// Returns the path of the backup, which never replaces an earlier one. A link at `path` stays a link.
pub fn replace(path: &Path, old: &[u8], new: &[u8]) -> io::Result<PathBuf> {
    let target = path.canonicalize()?;
    let original = target.metadata()?;
    if !original.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut backup = target.with_added_extension("bak");
    let mut number = 1;
    while backup.symlink_metadata().is_ok() {
        number += 1;
        backup = target.with_added_extension(format!("{number}.bak"));
    }
    let replacement = draft(&target, &original, new)?;
    draft(&target, &original, old)?.persist_noclobber(&backup)?;
    replacement.persist(&target)?;
    Ok(backup)
}

/// Writes a file beside `target` with the owner and permissions of `original`, since it may hold tokens.
fn draft(target: &Path, original: &Metadata, bytes: &[u8]) -> io::Result<NamedTempFile> {
    let mut draft = NamedTempFile::new_in(target.parent().unwrap_or(target))?;
    draft.write_all(bytes)?;
    let file = draft.as_file();
    fchown(file, Some(original.uid()), Some(original.gid()))?;
    file.set_permissions(original.permissions())?;
    file.sync_all()?;
    Ok(draft)
}

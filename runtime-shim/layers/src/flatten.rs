//! Merges a stack of layers into one, of hard links. The old layers stay for the snapshots and forks that
//! hold them.

use std::path::Path;

use crate::attributes::copy_metadata;
use crate::{PathContext, Result, lstat, names_in, overlay, remove};

/// Puts the entries of the layer's directory `from` over those of `to`.
pub fn merge(from: &Path, to: &Path) -> Result<()> {
    for name in names_in(from)? {
        let (from, to) = (from.join(&name), to.join(&name));
        let (Some(entry), below) = (lstat(&from)?, lstat(&to)?) else { continue };
        let hides_lower =
            overlay::hides_lower(&from, &entry) || below.as_ref().is_some_and(|below| !below.is_dir());
        if hides_lower {
            remove(&to)?;
        }
        if !entry.is_dir() {
            std::fs::hard_link(&from, &to).at("link", &from)?;
            continue;
        }
        if hides_lower || below.is_none() {
            std::fs::create_dir(&to).at("create", &to)?;
        }
        if hides_lower {
            overlay::make_opaque(&to)?;
        }
        overlay::hide_whiteouts_in(&to)?;
        merge(&from, &to)?;
        copy_metadata(&to, &from, &entry)?;
    }
    Ok(())
}

/// Calls `overlay::hide_whiteouts_in` on each directory of a layer that has a whiteout. The merged layers of
/// format 1 lack that mark.
pub fn hide_whiteouts(directory: &Path) -> Result<()> {
    for path in names_in(directory)?.iter().map(|name| directory.join(name)) {
        match lstat(&path)? {
            Some(entry) if entry.is_dir() => hide_whiteouts(&path)?,
            Some(entry) if overlay::is_whiteout(&entry) => overlay::hide_whiteouts_in(directory)?,
            _ => {}
        }
    }
    Ok(())
}

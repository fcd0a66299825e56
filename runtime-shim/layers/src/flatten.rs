//! Merges a stack of layers into one, of hard links. The old layers stay for the snapshots and forks that hold them.

use std::fs::{File, FileTimes};
use std::path::Path;

use crate::{Result, Step, look, names_in, overlay, remove};

/// Puts the entries of the layer's directory `from` over those of `to`.
pub fn merge(from: &Path, to: &Path) -> Result<()> {
    for name in names_in(from)? {
        let (from, to) = (from.join(&name), to.join(&name));
        let (Some(entry), below) = (look(&from)?, look(&to)?) else { continue };
        let replaces =
            overlay::replaces(&from, &entry) || below.as_ref().is_some_and(|below| !below.is_dir());
        if replaces {
            remove(&to)?;
        }
        if !entry.is_dir() {
            std::fs::hard_link(&from, &to).at("link", &from)?;
            continue;
        }
        if replaces || below.is_none() {
            std::fs::create_dir(&to).at("create", &to)?;
        }
        if replaces {
            overlay::make_opaque(&to)?;
        }
        merge(&from, &to)?;
        take_after(&to, &entry)?;
    }
    Ok(())
}

/// Gives `path` the mode and time of `model`, and its owner where we may.
pub fn take_after(path: &Path, model: &std::fs::Metadata) -> Result<()> {
    use std::os::unix::fs::MetadataExt;
    let file = File::open(path).at("open", path)?;
    let _ = std::os::unix::fs::fchown(&file, Some(model.uid()), Some(model.gid()));
    let timed = model.modified().and_then(|time| file.set_times(FileTimes::new().set_modified(time)));
    timed.and_then(|()| file.set_permissions(model.permissions())).at("set the mode of", path)
}

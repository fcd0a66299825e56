//! Writes what has changed in the top layer into a layer of its own, which lies on the earlier captures.

use std::ffi::OsStr;
use std::path::PathBuf;

use rustix::fs::{CWD, FileType, Mode, mknodat};

use super::directory::Directory;
use super::scan::{Difference, Differences, Node, NodeKind};
use crate::{PathContext, Result, overlay};

/// A directory of a layer that is about to be replaced. Its files that have not changed since are linked, and
/// not copied again.
pub struct EarlierCopy<'a> {
    pub path: PathBuf,
    /// What the top layer had there when it was made.
    pub listing: &'a Node,
}

/// Puts the `differences` of the top layer's directory `from`, which is listed in `now`, into `to`.
pub fn write(
    (from, now): (&Directory, &Node),
    to: &Directory,
    differences: &Differences,
    earlier: Option<&EarlierCopy<'_>>,
) -> Result<()> {
    for (name, difference) in &differences.0 {
        let Some(child) = now.children.get(name) else {
            write_whiteout(to, name)?;
            continue;
        };
        let earlier = earlier.and_then(|EarlierCopy { path, listing }| {
            Some(EarlierCopy { path: path.join(name), listing: listing.children.get(name)? })
        });
        let link = |earlier: &EarlierCopy<'_>| {
            earlier.listing.kind == child.kind && std::fs::hard_link(&earlier.path, to.path_of(name)).is_ok()
        };
        match child.kind {
            NodeKind::Nothing => write_whiteout(to, name)?,
            NodeKind::File { is_mapped: false, .. } if earlier.as_ref().is_some_and(link) => {}
            NodeKind::File { .. } => drop(to.copy_from(from, name, name)?),
            NodeKind::Directory { .. } => {
                let (original, copy) = (from.enter(name)?, to.make_directory(name)?);
                let earlier =
                    earlier.filter(|earlier| matches!(earlier.listing.kind, NodeKind::Directory { .. }));
                match difference {
                    Difference::Within(within) => write((&original, child), &copy, within, earlier.as_ref())?,
                    Difference::Whole => {
                        overlay::make_opaque(&copy.own_path())?;
                        write((&original, child), &copy, &child.differences(None), earlier.as_ref())?;
                    }
                }
                copy.copy_metadata_from(&original)?;
            }
        }
    }
    Ok(())
}

fn write_whiteout(directory: &Directory, name: &OsStr) -> Result<()> {
    mknodat(CWD, directory.path_of(name), FileType::CharacterDevice, Mode::empty(), 0)
        .at("note the removal of", &directory.shown.join(name))?;
    overlay::hide_whiteouts_in(&directory.own_path())
}

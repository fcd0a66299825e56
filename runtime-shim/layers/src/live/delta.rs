//! Writes what has changed in the top layer into a layer of its own, which lies on the earlier captures.

use std::ffi::OsStr;

use rustix::fs::{CWD, FileType, Mode, mknodat};

use super::directory::Directory;
use super::scan::{Difference, Differences, Node, NodeKind};
use crate::{PathContext, Result, overlay};

/// Puts the `differences` of the top layer's directory `from`, which is listed in `now`, into `to`.
pub fn write(from: &Directory, to: &Directory, now: &Node, differences: &Differences) -> Result<()> {
    for (name, difference) in &differences.0 {
        let Some(child) = now.children.get(name) else {
            write_whiteout(to, name)?;
            continue;
        };
        match (&child.kind, difference) {
            (NodeKind::Nothing, _) => write_whiteout(to, name)?,
            (NodeKind::File { .. }, _) => drop(to.copy_from(from, name)?),
            (NodeKind::Directory { .. }, _) => {
                let (original, copy) = (from.enter(name)?, to.make_directory(name)?);
                match difference {
                    Difference::Within(within) => write(&original, &copy, child, within)?,
                    Difference::Whole => {
                        overlay::make_opaque(&copy.own_path())?;
                        write(&original, &copy, child, &child.differences(None))?;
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

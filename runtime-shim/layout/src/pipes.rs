//! Finds named pipes where only a read-only mount forbids writing.
//!
//! Such a mount does not stop a write to a pipe, and Landlock cannot take back what a directory above was given,
//! as a private home is. The kernel keeps no list of pipes, so they are looked for.

use std::collections::VecDeque;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use crate::links::kind_of;
use crate::trouble::entries;

/// For each mount, nearest its top first. Reading a whole toolchain would cost more than the rest of a launch.
const MAX_ENTRIES: usize = 500;

pub fn under(top: &Path) -> Vec<PathBuf> {
    let (mut waiting, mut left, mut pipes) = (VecDeque::from([top.to_owned()]), MAX_ENTRIES, Vec::new());
    while let Some(directory) = waiting.pop_front().filter(|_| left > 0) {
        for entry in entries(&directory).take(left) {
            left -= 1;
            match entry.file_type() {
                // A directory can be listed and yet not entered, and then nothing in it can be opened or covered.
                Ok(kind) if kind.is_fifo() && kind_of(&entry.path()).is_some() => pipes.push(entry.path()),
                Ok(kind) if kind.is_dir() => waiting.push_back(entry.path()),
                _ => {}
            }
        }
    }
    pipes
}

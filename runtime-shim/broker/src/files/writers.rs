//! Keeps track of the files that the sandbox may have open for writing, for when it gains a label.
//!
//! The broker sees no `close`, so from time to time it asks the kernel which of them still have a writer.

use aee_files::FileId;
use foldhash::HashMap;

use super::paths::FileHandle;

/// The files are looked at again when there are this many, or twice as many as were left the last time.
const LEAST_BETWEEN_LOOKS: usize = 64;

#[derive(Default)]
pub struct Writers {
    files: HashMap<FileId, FileHandle>,
    left_last_time: usize,
}

impl Writers {
    /// `is_closed` says that a file surely has no writer.
    pub fn add(&mut self, file: FileHandle, is_closed: impl Fn(&FileHandle) -> bool) {
        if self.files.len() >= LEAST_BETWEEN_LOOKS.max(2 * self.left_last_time) {
            self.drop_closed(is_closed);
        }
        self.files.insert(file.facts.id, file);
    }

    pub fn drop_closed(&mut self, is_closed: impl Fn(&FileHandle) -> bool) {
        self.files.retain(|_, file| !is_closed(file));
        self.left_last_time = self.files.len();
    }

    pub fn files(&self) -> impl Iterator<Item = &FileHandle> {
        self.files.values()
    }
}

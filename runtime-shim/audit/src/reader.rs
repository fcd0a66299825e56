//! Reads a log's lines, also while it grows.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A record holds the command line, which the kernel keeps far below this.
const MAX_LINE_BYTES: u64 = 64 << 20;

pub struct Lines {
    file: BufReader<File>,
    /// The start of a line whose end has not been written.
    pub unended: Vec<u8>,
}

impl Lines {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { file: BufReader::new(File::open(path)?), unended: Vec::new() })
    }

    /// The next whole line, without what an editor may have put around it. There may be more after `None`.
    pub fn read(&mut self) -> io::Result<Option<Vec<u8>>> {
        let room = MAX_LINE_BYTES.saturating_sub(self.unended.len() as u64);
        self.file.by_ref().take(room).read_until(b'\n', &mut self.unended)?;
        if self.unended.ends_with(b"\n") {
            return Ok(Some(bare(&std::mem::take(&mut self.unended)).to_vec()));
        }
        let too_long = || io::Error::other(format!("it has a line of over {} MiB", MAX_LINE_BYTES >> 20));
        if self.unended.len() as u64 >= MAX_LINE_BYTES { Err(too_long()) } else { Ok(None) }
    }
}

pub(crate) fn bare(line: &[u8]) -> &[u8] {
    line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii()
}

/// Follows a log from its older half, if it has one, and into each new file of its name.
pub struct Tail {
    path: PathBuf,
    lines: Lines,
}

impl Tail {
    pub fn open(path: &Path, has_halves: bool) -> io::Result<Self> {
        let older = has_halves.then(|| Lines::open(&path.with_added_extension("1")).ok()).flatten();
        let lines = older.map_or_else(|| Lines::open(path), Ok)?;
        Ok(Self { path: path.to_owned(), lines })
    }

    pub fn read(&mut self) -> io::Result<Option<Vec<u8>>> {
        if let Some(line) = self.lines.read()? {
            return Ok(Some(line));
        }
        let open = self.lines.file.get_ref().metadata()?.ino();
        if !self.path.metadata().is_ok_and(|named| named.ino() != open) {
            return Ok(None);
        }
        // The old file may have had its last line meanwhile.
        if let Some(line) = self.lines.read()? {
            return Ok(Some(line));
        }
        self.lines = Lines::open(&self.path)?;
        self.lines.read()
    }
}

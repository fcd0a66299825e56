//! Reads a log's lines, even while it grows or is rotated.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use flate2::read::MultiGzDecoder;

/// A record holds the command line, which the kernel keeps far below this.
const MAX_LINE_BYTES: u64 = 64 << 20;

/// Yields the complete lines of one file or stream.
pub struct LineReader {
    file: BufReader<Box<dyn Read>>,
    /// The start of a line whose end has not been written.
    pub partial_line: Vec<u8>,
}

impl LineReader {
    /// Opens a log. `-` is standard input, and a name that ends in `.gz` is read as gzip.
    pub fn open(path: &Path) -> io::Result<Self> {
        if path == Path::new("-") {
            return Ok(Self::new(Box::new(io::stdin())));
        }
        Ok(Self::of_file(File::open(path)?, path))
    }

    fn of_file(file: File, path: &Path) -> Self {
        match path.extension() {
            Some(extension) if extension == "gz" => Self::new(Box::new(MultiGzDecoder::new(file))),
            _ => Self::new(Box::new(file)),
        }
    }

    fn new(source: Box<dyn Read>) -> Self {
        Self { file: BufReader::new(source), partial_line: Vec::new() }
    }

    /// Returns the next complete line, trimmed. After `None`, a later call may find more.
    pub fn read(&mut self) -> io::Result<Option<Vec<u8>>> {
        let room = MAX_LINE_BYTES.saturating_sub(self.partial_line.len() as u64);
        self.file.by_ref().take(room).read_until(b'\n', &mut self.partial_line)?;
        if self.partial_line.ends_with(b"\n") {
            return Ok(Some(trim_line(&std::mem::take(&mut self.partial_line)).to_vec()));
        }
        let too_long = || io::Error::other(format!("it has a line of over {} MiB", MAX_LINE_BYTES >> 20));
        if self.partial_line.len() as u64 >= MAX_LINE_BYTES { Err(too_long()) } else { Ok(None) }
    }
}

/// Removes the byte order mark and the white space that an editor may have put around a line.
pub fn trim_line(line: &[u8]) -> &[u8] {
    line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii()
}

/// Follows a log across rotations, as `tail -F` does.
pub struct Tail {
    path: PathBuf,
    /// A duplicate of the descriptor that `lines` reads, so the two share an offset.
    file: File,
    lines: LineReader,
}

impl Tail {
    /// Opens the log at `path`. With `has_older_half`, reading starts at `PATH.1` if that exists.
    pub fn open(path: &Path, has_older_half: bool) -> io::Result<Self> {
        let older = has_older_half.then(|| File::open(path.with_added_extension("1")).ok()).flatten();
        let file = older.map_or_else(|| File::open(path), Ok)?;
        Ok(Self { path: path.to_owned(), lines: LineReader::of_file(file.try_clone()?, path), file })
    }

    pub fn read(&mut self) -> io::Result<Option<Vec<u8>>> {
        if let Some(line) = self.lines.read()? {
            return Ok(Some(line));
        }
        let inode = self.file.metadata()?.ino();
        let offset = self.file.stream_position().unwrap_or(0);
        let was_rotated =
            self.path.metadata().is_ok_and(|named| named.ino() != inode || named.len() < offset);
        if !was_rotated {
            return Ok(None);
        }
        // A last line may have been appended to the old file meanwhile.
        if let Some(line) = self.lines.read()? {
            return Ok(Some(line));
        }
        *self = Self::open(&self.path, false)?;
        self.lines.read()
    }
}

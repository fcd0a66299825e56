//! Appends one run's records.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

use crate::{AFTER_HASH, BEFORE_HASH, UNCHAINED_BYTES, hash, name_of};

pub struct Writer {
    file: File,
    path: PathBuf,
    /// Past this size the file gets `.1` added to its name, and a new one is begun.
    most_bytes: Option<u64>,
    link: Link,
    /// The file ends in part of a line.
    torn: bool,
    /// The file's size if no other run has written to it.
    size: u64,
    line: Vec<u8>,
}

/// Where a record stands in its run.
#[derive(Default)]
pub struct Link {
    pub sequence: u64,
    pub previous: Option<String>,
    /// The file's last line, if another run has written since then.
    pub after: Option<String>,
    /// How many records could not be written since that one.
    pub lost: u64,
}

impl Writer {
    pub fn open(path: &Path, most_bytes: Option<u64>) -> io::Result<Self> {
        Ok(Self { most_bytes, ..Self::new(append(path)?, path) })
    }

    /// `file` is `path`, open for appending.
    pub fn new(file: File, path: &Path) -> Self {
        let (link, torn, size, line) = Default::default();
        Self { file, path: path.to_owned(), most_bytes: None, link, torn, size, line }
    }

    /// `encode` writes a record whose last field is the object `unmapped.aee`. Returns its size.
    pub fn append(
        &mut self,
        encode: impl FnOnce(&Link, &mut Serializer<&mut Vec<u8>, Inert>) -> serde_json::Result<()>,
    ) -> io::Result<usize> {
        let size = self.file.seek(SeekFrom::End(0)).unwrap_or(0);
        if size > 0 && size != self.size {
            let last = self.last_line();
            if self.link.sequence == 0 { self.link.previous = last } else { self.link.after = last }
        }
        self.line.clear();
        self.line.extend(self.torn.then_some(b'\n'));
        encode(&self.link, &mut Serializer::with_formatter(&mut self.line, Inert))?;
        self.line.truncate(self.line.len().saturating_sub(AFTER_HASH.len() - 1));
        let own = hash(self.line.trim_ascii_start());
        [BEFORE_HASH, own.as_bytes(), AFTER_HASH, b"\n"].iter().for_each(|part| self.line.extend(*part));
        self.write().inspect_err(|_| self.link.lost += 1)?;
        self.link = Link { sequence: self.link.sequence + 1, previous: Some(own), after: None, lost: 0 };
        self.size = size + self.line.len() as u64;
        Ok(self.line.len())
    }

    /// A pipe, or a file that cannot be read, has no last line to name.
    fn last_line(&mut self) -> Option<String> {
        let read_end = || {
            let size = self.file.metadata().ok().filter(|found| found.is_file())?.len();
            let mut end = vec![0; size.min(2 * UNCHAINED_BYTES as u64) as usize];
            let start = size - end.len() as u64;
            File::open(&self.path).and_then(|file| file.read_exact_at(&mut end, start)).ok().map(|()| end)
        };
        let is_torn = |end: &Vec<u8>| end.last().is_some_and(|last| *last != b'\n');
        let mut end = read_end().unwrap_or_default();
        if is_torn(&end) {
            // Another run may be writing it.
            std::thread::sleep(Duration::from_millis(20));
            end = read_end().unwrap_or_default();
        }
        let last = end.trim_ascii_end().rsplit(|byte| *byte == b'\n').next().filter(|line| !line.is_empty());
        self.torn = is_torn(&end);
        last.map(name_of)
    }

    fn write(&mut self) -> io::Result<()> {
        let is_due = self.link.sequence.is_multiple_of(64);
        if let Some(most) = self.most_bytes.filter(|_| is_due)
            && self.file.metadata()?.len() > most
        {
            std::fs::rename(&self.path, self.path.with_added_extension("1"))?;
            self.file = append(&self.path)?;
        }
        let written = self.file.write(&self.line)?;
        let rest = self.file.write_all(self.line.get(written..).unwrap_or_default());
        self.torn = rest.is_err() && self.take_back(written as u64).is_none();
        rest
    }

    /// Removes the start of a line that a full disk cut short, unless something has come after it.
    fn take_back(&mut self, bytes: u64) -> Option<()> {
        let end = self.file.stream_position().ok()?;
        let start =
            end.checked_sub(bytes).filter(|_| self.file.metadata().is_ok_and(|found| found.len() == end))?;
        self.file.set_len(start).ok().filter(|()| !self.torn)
    }
}

fn append(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).mode(0o600).open(path)
}

/// Also escapes what JSON leaves as it is and a terminal would obey, such as DEL and the C1 controls.
pub struct Inert;

impl Formatter for Inert {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, text: &str) -> io::Result<()> {
        if text.bytes().all(|byte| byte < 0x7f) {
            return out.write_all(text.as_bytes());
        }
        text.chars().try_for_each(|c| match aee_plan::is_hidden(c) {
            true => write!(out, "\\u{:04x}", u32::from(c)),
            false => write!(out, "{c}"),
        })
    }
}

impl Inert {
    /// One line of JSON that is safe to print.
    pub fn line(value: &impl Serialize) -> String {
        let mut bytes = Vec::new();
        let _ = value.serialize(&mut Serializer::with_formatter(&mut bytes, Self));
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

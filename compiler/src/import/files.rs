//! Reads the files of one import, and says which of them a line is in.
//!
//! Some settings are layered on others. Each further file's lines are numbered on from the last one's, so
//! that one number locates any value, also after the documents are merged.

use std::path::Path;
use std::rc::Rc;

use aee_lang::Source;

use super::document::{self, Node, Syntax};
use super::{MAX_BYTES, Malformed, Result, malformed};

/// The files that have been read, in order.
#[derive(Default)]
pub struct Files(Vec<File>);

struct File {
    name: String,
    /// The number of lines in the files before it.
    lines_before: usize,
    lines: usize,
    /// The line that led to this file.
    named_at: usize,
}

impl Files {
    /// Parses `bytes`, the contents of `path`, which the line `named_at` led to.
    pub fn parse(&mut self, path: &Path, bytes: &[u8], syntax: Syntax, named_at: usize) -> Result<Rc<Node>> {
        let source = self.add(path, bytes, named_at)?;
        let first_line = self.0.last().map_or(0, |file| file.lines_before) + 1;
        document::parse(&source, syntax)
            .map_err(|error| Malformed { line: error.line.max(first_line), ..error })
    }

    /// Returns the file's text, with its lines numbered on from the last file's.
    fn add(&mut self, path: &Path, bytes: &[u8], named_at: usize) -> Result<Source> {
        if bytes.len() > MAX_BYTES {
            return malformed(named_at, format!("the file is larger than {} MiB", MAX_BYTES >> 20));
        }
        let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let readable = valid.split('\0').next().unwrap_or(valid);
        let lines_before = self.0.last().map_or(0, |last| last.lines_before + last.lines);
        let source = Source::new("", &("\n".repeat(lines_before) + &Source::new("", readable).text));
        let last_line = source.line(source.text.len());
        // A parser may place an error on the line after the last.
        let lines = last_line - lines_before + 1;
        self.0.push(File { name: path.display().to_string(), lines_before, lines, named_at });
        if readable.len() < bytes.len() {
            return malformed(last_line, "the file is not UTF-8 text from here on; save it as UTF-8");
        }
        Ok(source)
    }

    /// Reads and parses a further file.
    pub fn read(&mut self, path: &Path, syntax: Syntax, named_at: usize) -> Result<Rc<Node>> {
        self.parse(path, &read_bytes(path, named_at)?, syntax, named_at)
    }

    /// Reads a further file that is no document.
    pub fn read_text(&mut self, path: &Path, named_at: usize) -> Result<Source> {
        self.add(path, &read_bytes(path, named_at)?, named_at)
    }

    fn holding(&self, line: usize) -> Option<&File> {
        self.0.iter().rfind(|file| file.lines_before < line)
    }

    /// Returns `FILE:LINE`.
    pub fn locate(&self, line: usize) -> String {
        self.holding(line)
            .map_or_else(|| line.to_string(), |file| format!("{}:{}", file.name, line - file.lines_before))
    }

    /// Moves an error in a further file to the line of the first file that led there.
    pub fn relocate(&self, error: Malformed) -> Malformed {
        match self.0.get(1).filter(|second| second.lines_before < error.line) {
            Some(second) => Malformed {
                line: second.named_at,
                message: format!("in {}: {}", self.locate(error.line), error.message),
            },
            None => error,
        }
    }
}

fn read_bytes(path: &Path, named_at: usize) -> Result<Vec<u8>> {
    // Opening a pipe or a device could wait for ever.
    if !path.is_file() {
        return malformed(named_at, format!("{} is missing, or is not a file", path.display()));
    }
    aee_load::read_at_most(path, MAX_BYTES)
        .or_else(|error| malformed(named_at, format!("cannot read {}: {error}", path.display())))
}

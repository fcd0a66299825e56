//! Reads and writes the file that pins tools, prompts and agent cards for `locked`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{json, lock};

const FORMAT: u32 = 1;
const MAX_FILE_BYTES: u64 = 32 << 20;
const USUAL_MODE: u32 = 0o644;

/// What a definition describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kind {
    #[serde(rename = "tools")]
    Tool,
    #[serde(rename = "prompts")]
    Prompt,
    #[serde(rename = "cards")]
    Card,
}

/// The definitions of each server, by its name or URL, then by their kind, and then by their names.
pub type Servers = BTreeMap<String, BTreeMap<Kind, BTreeMap<String, Value>>>;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PinFile {
    format: u32,
    pub(super) servers: Servers,
}

impl PinFile {
    pub fn read(path: &Path) -> io::Result<Self> {
        // A named pipe in its place must not hold up the launch.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut bytes = Vec::new();
        File::from(rustix::fs::open(path, flags, Mode::empty())?)
            .take(MAX_FILE_BYTES + 1)
            .read_to_end(&mut bytes)?;
        Self::parse(&bytes)
    }

    /// Refuses a key that is given twice, since a reviewer could read the one that does not count.
    pub fn parse(bytes: &[u8]) -> io::Result<Self> {
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(io::Error::other(format!("it is over {} MiB", MAX_FILE_BYTES >> 20)));
        }
        let text = str::from_utf8(bytes).map_err(|_| io::Error::other("it is not in UTF-8"))?;
        let whole = json::parse(text.trim_start_matches('\u{feff}').as_bytes()).map_err(io::Error::other)?;
        if let Some(format) = whole.get("format").filter(|format| **format != FORMAT) {
            return Err(io::Error::other(format!("it has format {format}, and this release reads {FORMAT}")));
        }
        serde_json::from_value(whole)
            .map_err(|error| io::Error::other(format!("it is not a file that `--pin` wrote: {error}")))
    }

    /// Returns the file's text, with its keys sorted. A character that a reviewer would not see is escaped, since
    /// a model would still read it.
    pub fn to_text(&self) -> io::Result<String> {
        let mut whole = serde_json::to_value(self)?;
        whole.sort_all_objects();
        let mut text = String::new();
        for c in serde_json::to_string_pretty(&whole)?.chars() {
            if is_legible(c) {
                text.push(c);
            } else {
                text.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            }
        }
        Ok(text + "\n")
    }
}

/// Whether `c` is a letter, a digit, or usual space or punctuation.
fn is_legible(c: char) -> bool {
    match c {
        // The Hangul fillers count as letters, and show as nothing.
        '\u{115f}' | '\u{1160}' | '\u{3164}' | '\u{ffa0}' => false,
        '\n' | ' '..='~' | '¡'..='¬' | '®'..='ÿ' | '‐'..='…' | '←'..='↙' | '、'..='】' | '！'..='～' => {
            true
        }
        _ => c.is_alphanumeric(),
    }
}

/// Collects the definitions that a run with `--pin` is shown.
pub struct Pinning {
    pub path: PathBuf,
    pub(super) found: Mutex<Servers>,
    /// This is why a server's lists are not whole, if they are not.
    failure: Mutex<Option<io::Error>>,
}

impl Pinning {
    /// Fails if `path` has no directory, or holds anything but pins, which saving would overwrite.
    pub fn new(path: &Path) -> io::Result<Self> {
        let pinning =
            Self { path: std::path::absolute(path)?, found: Mutex::default(), failure: Mutex::default() };
        pinning.path.parent().map(Path::metadata).transpose()?;
        pinning.saved().map(|_| pinning)
    }

    pub(crate) fn set_failure(&self, failure: Option<io::Error>) {
        *lock(&self.failure) = failure;
    }

    fn saved(&self) -> io::Result<Servers> {
        match PinFile::read(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Servers::new()),
            read => read.map(|file| file.servers),
        }
    }

    /// Replaces what the file has of the servers that were seen, and returns how many definitions they gave.
    pub fn save(&self) -> io::Result<usize> {
        lock(&self.failure).take().map_or(Ok(()), Err)?;
        let found = std::mem::take(&mut *lock(&self.found));
        let count = found.values().flat_map(BTreeMap::values).map(BTreeMap::len).sum();
        if count == 0 {
            return Err(io::Error::other("no tool, prompt or card that a rule allows was seen"));
        }
        let servers = self.saved()?.into_iter().chain(found).collect();
        let text = PinFile { format: FORMAT, servers }.to_text()?;
        // One server's definitions must not make the file too large or too deep to read.
        PinFile::parse(text.as_bytes())?;
        let target = self.path.canonicalize().unwrap_or_else(|_| self.path.clone());
        let mut new = tempfile::Builder::new()
            .permissions(PermissionsExt::from_mode(USUAL_MODE))
            .tempfile_in(target.parent().unwrap_or(&target))?;
        new.write_all(text.as_bytes())?;
        new.as_file().sync_all()?;
        new.persist(target)?;
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = r#"{"format": 1, "servers": {"s": {"tools": {"t": {"name": "t", "description": "é—\u200b\udb40\udc41"}}}}}"#;

    #[test]
    fn what_a_reviewer_cannot_see_is_escaped_and_reads_back() {
        let file = PinFile::parse(CLEAN.as_bytes()).unwrap();
        let text = file.to_text().unwrap();
        assert!(text.contains("\"description\": \"é—\\u200b\\udb40\\udc41\",\n          \"name\""), "{text}");
        let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_eq!(PinFile::parse(saved.as_bytes()).unwrap(), file);
    }

    #[test]
    fn another_file_or_format_is_refused_with_the_cause() {
        let cause = |text: &str| PinFile::parse(text.as_bytes()).unwrap_err().to_string();
        assert!(cause(&CLEAN.replace(": 1,", ": 2,")).contains("format 2"));
        assert!(cause(r#"{"mcpServers": {}}"#).contains("unknown field `mcpServers`"));
    }
}

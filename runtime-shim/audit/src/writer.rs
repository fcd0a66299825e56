//! Appends one run's records, chains each to the one before, and has them signed and noted in the ledger.
//!
//! Other runs may append to the same file, and it may be rotated at any time. No lock is taken: the writer
//! notices both from the file's size and identity.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use aee_output::{SafeJson, say};
use serde_json::ser::Serializer;

use crate::chain::{AFTER_HASH, BEFORE_HASH, UNCHAINED_BYTES, hash, reference_to};
use crate::file::LogFile;
use crate::ledger::LedgerWriter;
use crate::signature::Signer;

/// Another run has this long to finish a line that it is writing.
const TORN_LINE_WAIT: Duration = Duration::from_millis(20);

/// Where records are written.
pub enum Sink {
    File(LogFile),
    /// A pipe or a device, which has no last line to name and is never rotated.
    Stream(Box<dyn Write + Send>),
}

/// Is given each line that has been written, without its line end. It must not wait.
pub type Export = Box<dyn Fn(&[u8]) + Send>;

/// Holds the end of one run's chain.
pub struct Writer {
    sink: Sink,
    link: ChainLink,
    /// The size that the file has if no other run has written to it since our last record.
    size: u64,
    /// The buffer in which each record is built.
    line: Vec<u8>,
    pub signer: Option<Signer>,
    pub ledger: Option<LedgerWriter>,
    pub export: Option<Export>,
}

/// The fields that tie a record into the chain.
#[derive(Default)]
pub struct ChainLink {
    pub sequence: u64,
    /// The hash of the run's previous record or, for its first record, of the file's last line.
    pub previous: Option<String>,
    /// The hash of the file's last line, if another run has written since the previous record.
    pub after: Option<String>,
    /// The number of records that could not be written since the previous one.
    pub lost: u64,
    /// The previous record is in an earlier file.
    pub rotated: bool,
}

impl Writer {
    pub fn new(sink: Sink) -> Self {
        Self {
            sink,
            link: ChainLink::default(),
            size: 0,
            line: Vec::new(),
            signer: None,
            ledger: None,
            export: None,
        }
    }

    /// Appends a record, and returns its size. `encode` must write a record whose last field is the object
    /// `unmapped.aee`, to which the hash is added.
    pub fn append(
        &mut self,
        encode: impl FnOnce(&ChainLink, &mut Serializer<&mut Vec<u8>, SafeJson>) -> serde_json::Result<()>,
    ) -> io::Result<usize> {
        self.line.clear();
        let size = self.catch_up().inspect_err(|_| self.link.lost += 1)?;
        encode(&self.link, &mut Serializer::with_formatter(&mut self.line, SafeJson))?;
        // The closing braces are taken off, and come back after the hash.
        self.line.truncate(self.line.len().saturating_sub(AFTER_HASH.len() - 1));
        if let Some(signer) = &mut self.signer {
            // Each file's first record is signed, and so is one in place of a lost one, which may have been.
            if self.link.rotated || self.link.lost > 0 {
                signer.sign_next_record();
            }
            signer.sign_if_due(&mut self.line, Instant::now());
        }
        let own_hash = hash(self.line.trim_ascii_start());
        let is_rotated = self.link.rotated;
        self.update_ledger(|ledger| ledger.announce(&own_hash, is_rotated));
        for part in [BEFORE_HASH, own_hash.as_bytes(), AFTER_HASH, b"\n"] {
            self.line.extend(part);
        }
        let written = match &mut self.sink {
            Sink::File(file) => file.append(&self.line),
            Sink::Stream(stream) => stream.write_all(&self.line),
        };
        written.inspect_err(|_| self.link.lost += 1)?;
        self.update_ledger(LedgerWriter::confirm);
        if let Some(export) = &self.export {
            export(self.line.trim_ascii());
        }
        self.link =
            ChainLink { sequence: self.link.sequence + 1, previous: Some(own_hash), ..ChainLink::default() };
        self.size = size + self.line.len() as u64;
        self.repeat_if_rotated();
        Ok(self.line.len())
    }

    fn update_ledger(&mut self, update: impl FnOnce(&mut LedgerWriter) -> io::Result<()>) {
        if let Some(Err(error)) = self.ledger.as_mut().map(update)
            && let Some(ledger) = self.ledger.take()
        {
            ledger.abandon();
            say(ledger_error_notice(&error));
        }
    }

    /// Follows a rotation, and links the next record to what other runs have written. Returns the file's
    /// size.
    fn catch_up(&mut self) -> io::Result<u64> {
        let Sink::File(file) = &mut self.sink else { return Ok(0) };
        let (size, is_another) = file.follow()?;
        // A file that was copied and truncated has shrunk, unless other runs have filled it again.
        let was_refilled = || self.link.previous.as_ref().is_some_and(|own_hash| file.has_lost(own_hash));
        if is_another || size < self.size || size > self.size && was_refilled() {
            self.size = 0;
            self.link.rotated = self.link.sequence > 0;
        }
        if size == self.size {
            return Ok(size);
        }
        let is_torn = |end: &[u8]| end.last().is_some_and(|last| *last != b'\n');
        let mut end = file.last_bytes(2 * UNCHAINED_BYTES as u64);
        if is_torn(&end) {
            // Another run may be in the middle of writing that line.
            std::thread::sleep(TORN_LINE_WAIT);
            end = file.last_bytes(2 * UNCHAINED_BYTES as u64);
        }
        if is_torn(&end) {
            self.line.push(b'\n');
        }
        let last = end.trim_ascii_end().rsplit(|byte| *byte == b'\n').next().filter(|line| !line.is_empty());
        let named = if self.link.sequence == 0 { &mut self.link.previous } else { &mut self.link.after };
        *named = last.map(reference_to);
        Ok(size)
    }

    /// Repeats the last line in the new file if the old one was moved away during the write, since that may
    /// have been compressed without the line.
    fn repeat_if_rotated(&mut self) {
        if let Sink::File(file) = &mut self.sink
            && file.size().is_none()
            && file.follow().is_ok()
        {
            let _ = file.append(self.line.trim_ascii_start());
            self.size = 0;
            self.link.rotated = true;
        }
    }
}

pub fn ledger_error_notice(error: &io::Error) -> String {
    format!(
        "cannot keep this run in the ledger, so `log --verify` will not notice if its end is cut off: {error}"
    )
}

//! Reads the `#!` line of a script as the kernel does.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

/// The kernel reads this much of a script for its `#!` line.
pub const FIRST_LINE_BYTES: usize = 255;

/// At most this many scripts may name one another as interpreters.
pub const MAX_INTERPRETERS: usize = 5;

/// Returns what follows `#!`: the interpreter, and perhaps one argument.
pub fn first_line(start: &[u8]) -> Option<Vec<OsString>> {
    let rest = start.get(..FIRST_LINE_BYTES).unwrap_or(start).strip_prefix(b"#!")?;
    let line = without_blanks(rest.split(|byte| b"\n\0".contains(byte)).next()?);
    let words = line.splitn(2, is_blank).map(|word| OsStr::from_bytes(without_blanks(word)).to_owned());
    Some(words.collect()).filter(|_| !line.is_empty())
}

fn is_blank(byte: &u8) -> bool {
    b" \t".contains(byte)
}

fn without_blanks(text: &[u8]) -> &[u8] {
    let ends =
        text.iter().position(|byte| !is_blank(byte)).zip(text.iter().rposition(|byte| !is_blank(byte)));
    ends.and_then(|(first, last)| text.get(first..=last)).unwrap_or_default()
}

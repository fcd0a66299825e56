//! Reads and writes git's pkt-line framing: four hex digits of length, then the line.

use crate::refusal::Refusal;

/// The largest packet, with its four digits of length.
pub const MAX_BYTES: usize = 65_520;
pub const LENGTH_DIGITS: usize = 4;
/// The smallest packet with a line has one byte after its length.
const MIN_BYTES: usize = LENGTH_DIGITS + 1;

pub enum Packet<'a> {
    Flush,
    Delimiter,
    Line(&'a [u8]),
}

/// Returns the first packet and its size, or `None` if more bytes are needed.
pub fn read(bytes: &[u8]) -> Result<Option<(Packet<'_>, usize)>, Refusal> {
    let Some(digits) = bytes.get(..LENGTH_DIGITS) else { return Ok(None) };
    match digits
        .iter()
        .try_fold(0, |length, digit| Some(length * 16 + char::from(*digit).to_digit(16)? as usize))
    {
        Some(0) => Ok(Some((Packet::Flush, LENGTH_DIGITS))),
        Some(1) => Ok(Some((Packet::Delimiter, LENGTH_DIGITS))),
        Some(length @ MIN_BYTES..=MAX_BYTES) => {
            Ok(bytes.get(LENGTH_DIGITS..length).map(|line| (Packet::Line(line), length)))
        }
        _ => Err(malformed("a line has no valid length")),
    }
}

pub fn write(out: &mut Vec<u8>, line: &[u8]) {
    out.extend(format!("{:04x}", line.len() + LENGTH_DIGITS).bytes().chain(line.iter().copied()));
}

/// Returns a line as text, without its line end.
pub fn text(line: &[u8]) -> Result<&str, Refusal> {
    std::str::from_utf8(line.strip_suffix(b"\n").unwrap_or(line))
        .map_err(|_| malformed("a line is not UTF-8"))
}

pub fn malformed(what: &str) -> Refusal {
    Refusal::malformed(format!("its body is not in git's pkt-line format: {what}"))
}

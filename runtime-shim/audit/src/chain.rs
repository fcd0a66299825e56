//! Defines the chain of hashes. The log has one record a line, each chained to an earlier one.
//!
//! A line ends with its own hash, which covers all that is before it, the previous record's hash included.
//! Each run is a chain of its own, so that runs can share a file with no lock, and
//! a record also names the file's last line if that is another run's.
//! A chain goes on across a rotation, so the files of one log are checked together, in order.

use data_encoding::HEXLOWER;
use ring::digest::{SHA256, digest};

pub const BEFORE_HASH: &[u8] = br#","hash":""#;
/// The hash is the last field of `unmapped.aee`, which is the last field of the record.
pub const AFTER_HASH: &[u8] = br#""}}}"#;
pub const HASH_DIGITS: usize = 64;
/// A line that carries no hash is known by the hash of this many of its last bytes.
pub const UNCHAINED_BYTES: usize = 1024;

/// Returns the SHA-256 of `bytes` in lowercase hexadecimal.
pub fn hash(bytes: &[u8]) -> String {
    HEXLOWER.encode(digest(&SHA256, bytes).as_ref())
}

/// Splits a line into the bytes that its hash covers and that hash. Returns `None` if it has no hash.
pub fn split_hash(line: &[u8]) -> Option<(&[u8], &str)> {
    let rest = line.strip_suffix(AFTER_HASH)?;
    let (body, digits) = rest.split_at_checked(rest.len().checked_sub(HASH_DIGITS)?)?;
    body.strip_suffix(BEFORE_HASH).zip(str::from_utf8(digits).ok())
}

/// Returns the hash by which a later record refers to this line.
pub fn reference_to(line: &[u8]) -> String {
    let end = || line.rchunks(UNCHAINED_BYTES).next().unwrap_or_default();
    split_hash(line).map_or_else(|| hash(end()), |(_, own_hash)| own_hash.to_owned())
}

//! Stores a path in JSON, for `#[serde(with = "encoded")]`.
//!
//! A path need not be UTF-8, so `%`, control characters and all bytes outside ASCII are percent-encoded.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use percent_encoding::{CONTROLS, percent_decode_str, percent_encode};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A path that is stored in this encoding where `serde(with)` does not reach, such as inside an `Option`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Encoded(#[serde(with = "self")] pub PathBuf);

pub fn text(path: &Path) -> String {
    const ESCAPED: percent_encoding::AsciiSet = CONTROLS.add(b'%');
    percent_encode(path.as_os_str().as_bytes(), &ESCAPED).to_string()
}

pub fn serialize<S: Serializer>(path: &Path, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(&text(path))
}

pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<PathBuf, D::Error> {
    Ok(path(&String::deserialize(from)?))
}

pub fn path(text: &str) -> PathBuf {
    OsString::from_vec(percent_decode_str(text).collect()).into()
}

//! Writes JSON that is safe to print on a terminal.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

const DEL: u8 = 0x7f;

/// A JSON formatter that also escapes what JSON allows and a terminal would obey, such as DEL and the C1
/// controls.
pub struct SafeJson;

impl Formatter for SafeJson {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, text: &str) -> io::Result<()> {
        if text.bytes().all(|byte| byte < DEL) {
            return out.write_all(text.as_bytes());
        }
        text.chars().try_for_each(|c| match aee_plan::is_hidden(c) {
            true => write!(out, "\\u{:04x}", u32::from(c)),
            false => write!(out, "{c}"),
        })
    }
}

impl SafeJson {
    /// Returns `value` as one line of JSON that is safe to print.
    pub fn line(value: &impl Serialize) -> String {
        let mut bytes = Vec::new();
        let _ = value.serialize(&mut Serializer::with_formatter(&mut bytes, Self));
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

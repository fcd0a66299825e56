//! Matches patterns with `*`, and makes text safe to put in a policy or to show on a terminal.

use serde::{Deserialize, Serialize};

/// A pattern, stored as the literal pieces between its stars.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Glob(pub Vec<String>);

impl Glob {
    /// Returns whether the pattern matches all of `text`, which is bytes because file and variable names need
    /// not be UTF-8.
    pub fn matches(&self, text: &[u8]) -> bool {
        let (first, middle, last) = match self.0.as_slice() {
            [] => return false,
            [only] => return only.as_bytes() == text,
            [first, middle @ .., last] => (first, middle, last),
        };
        let inner = text.strip_prefix(first.as_bytes()).and_then(|rest| rest.strip_suffix(last.as_bytes()));
        let rest = middle.iter().filter(|piece| !piece.is_empty()).fold(inner, |rest, piece| {
            let at = rest?.windows(piece.len()).position(|window| window == piece.as_bytes())?;
            rest?.get(at + piece.len()..)
        });
        rest.is_some()
    }
}

impl std::fmt::Display for Glob {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.iter().map(|piece| escape(piece)).collect::<Vec<_>>().join("*"))
    }
}

pub(crate) fn escape(text: &str) -> String {
    text.replace('\\', "\\\\").replace('"', "\\\"").replace('*', "\\*").replace("${", "\\${")
}

/// Returns `text` as a string of the policy language.
pub fn quote(text: &str) -> String {
    format!("\"{}\"", printable(&escape(text)))
}

/// Returns `text` on one line, with each character that a terminal would obey escaped.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_hidden(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// Returns whether a terminal or an editor would obey `c`, and not show it.
pub fn is_hidden(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

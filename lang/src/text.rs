//! Decodes the escapes of string literals, and matches text against patterns with `*`.
//!
//! In a [`Glob`], `*` matches a slash too. Patterns for paths and URLs are split at their slashes first.

use std::fmt;

/// A pattern in which `*` stands for any run of characters. It is stored as the literal pieces between the
/// stars, so `a*` is `["a", ""]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Glob(pub Vec<String>);

impl Glob {
    /// Reads the inside of a string literal, whose escapes the lexer has checked.
    pub(crate) fn parse(raw: &str) -> Self {
        if !raw.bytes().any(|byte| byte == b'\\' || byte == b'*') {
            return Self(vec![raw.to_owned()]);
        }
        let mut pieces = Vec::new();
        let mut piece = String::new();
        let mut chars = raw.chars();
        while let Some(c) = chars.next() {
            match c {
                '\\' => piece.extend(chars.next()),
                '*' => pieces.push(std::mem::take(&mut piece)),
                _ => piece.push(c),
            }
        }
        pieces.push(piece);
        Self(pieces)
    }

    /// Returns the pattern's text, or `None` if it holds a star.
    pub fn literal(&self) -> Option<&str> {
        match self.0.as_slice() {
            [only] => Some(only),
            _ => None,
        }
    }

    pub fn matches(&self, text: &str) -> bool {
        if let Some(only) = self.literal() {
            return only == text;
        }
        // `ends` holds every offset at which the pieces so far can end.
        let mut pieces = self.0.iter();
        let mut ends: Vec<usize> =
            pieces.next().filter(|p| text.starts_with(*p)).map(String::len).into_iter().collect();
        for piece in pieces {
            let Some(&earliest) = ends.first() else { return false };
            let fits = |at: &usize| text.get(*at..).is_some_and(|rest| rest.starts_with(piece));
            ends = (earliest..=text.len()).filter(fits).map(|at| at + piece.len()).collect();
        }
        ends.contains(&text.len())
    }

    /// Returns false only if no text matches both.
    pub(crate) fn may_overlap(&self, other: &Self) -> bool {
        match (self.literal(), other.literal()) {
            (Some(text), _) => other.matches(text),
            (_, Some(text)) => self.matches(text),
            _ => {
                let first_pieces = self.0.first().zip(other.0.first());
                let last_pieces = self.0.last().zip(other.0.last());
                first_pieces.is_some_and(|(a, b)| a.starts_with(b) || b.starts_with(a))
                    && last_pieces.is_some_and(|(a, b)| a.ends_with(b) || b.ends_with(a))
            }
        }
    }
}

impl fmt::Display for Glob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let escape = |piece: &String| {
            piece.replace('\\', "\\\\").replace('"', "\\\"").replace('*', "\\*").replace("${", "\\${")
        };
        f.write_str(&self.0.iter().map(escape).collect::<Vec<_>>().join("*"))
    }
}

/// Returns the text of a string literal in which `*` is not special.
pub(crate) fn unescape(raw: &str) -> String {
    Glob::parse(raw).0.join("*")
}

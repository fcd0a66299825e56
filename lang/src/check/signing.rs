//! Reads the keys of a `git sign` rule or request.

use super::cursor::{Cursor, Result};
use super::target;
use crate::ast::ItemKind;
use crate::diagnostic::Code;
use crate::signing::SigningKey;

const EXAMPLE: &str = "allow git sign \"~/.ssh/id_ed25519.pub\"";

/// Reads a key's file, or a public key. Git takes one that starts with `ssh-` without its `key::` too.
pub fn key(c: &mut Cursor<'_>) -> Result<SigningKey> {
    match c.peek() {
        Some(ItemKind::String(raw)) if raw.starts_with("key::") || raw.starts_with("ssh-") => literal(c),
        _ => target::file(c, EXAMPLE).map(SigningKey::File),
    }
}

/// Reads a public key, and drops its comment.
fn literal(c: &mut Cursor<'_>) -> Result<SigningKey> {
    let raw = c.string("a key", EXAMPLE)?;
    let mut words = raw.strip_prefix("key::").unwrap_or(raw).split_whitespace();
    let is_made_of =
        |word: &str, signs: &str| word.chars().all(|c| c.is_ascii_alphanumeric() || signs.contains(c));
    match (words.next(), words.next()) {
        // Every key starts with the length of its type's name, whose first three bytes are zero.
        (Some(kind), Some(data))
            if is_made_of(kind, "-@.") && data.starts_with("AAAA") && is_made_of(data, "+/=") =>
        {
            Ok(SigningKey::Literal(format!("{kind} {data}")))
        }
        _ => Err(c.error(
            Code::BadName,
            "this is not a public SSH key",
            "after `key::` write a line of `ssh-add -L`, or name the key's file: \"~/.ssh/id_ed25519.pub\"",
        )),
    }
}

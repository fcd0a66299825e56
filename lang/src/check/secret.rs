//! Checks a `secret` statement, which names where a value comes from.
//!
//! A policy never holds the value itself, and the message for one written by mistake does not repeat it.

use super::cursor::{Cursor, Result};
use super::target;
use crate::ast::ItemKind;
use crate::diagnostic::Code;
use crate::text::unescape;
use crate::web::{Secret, SecretSource};

const EXAMPLE: &str = "secret forge = env \"FORGE_TOKEN\"";

pub fn read(c: &mut Cursor<'_>) -> Result<Secret> {
    let name = name(c)?;
    match c.next() {
        Some(ItemKind::Assign) => {}
        other => return Err(c.expected(other, "`=`", EXAMPLE)),
    }
    // The usual message would repeat what may be the secret itself.
    if let Some(ItemKind::String(_)) = c.peek() {
        return Err(c.expected(None, "`env`, `file` or `command`, and never the value,", EXAMPLE));
    }
    let source = match c.keyword("a secret's source", &["env", "file", "command"])? {
        "env" => SecretSource::Env(target::variable(c)?),
        "file" => SecretSource::File(target::file(c, "\"~/.config/token\"")?),
        _ => SecretSource::Command(
            c.list(|c| c.free_text("a word of the command", "\"gh\", \"auth\", \"token\"").map(unescape)),
        ),
    };
    let variable = match &source {
        _ if c.eat_word("as") => Some(target::variable(c)?),
        SecretSource::Env(variable) => Some(variable.clone()),
        _ => None,
    };
    Ok(Secret { name, source, variable })
}

pub fn name(c: &mut Cursor<'_>) -> Result<String> {
    let name = c.word("a secret's name", "forge")?;
    if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte)) {
        return Err(c.error(
            Code::BadName,
            "a secret's name holds only letters, digits, `_` and `-`",
            EXAMPLE,
        ));
    }
    Ok(name.to_owned())
}

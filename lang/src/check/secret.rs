//! Checks a `secret` statement, which names where a value comes from.
//!
//! A policy never holds the value itself, and the message for one written by mistake does not repeat it.

use super::cursor::{Cursor, Result};
use super::login;
use super::modifiers::{self, Modifiers};
use super::{presentation, target};
use crate::ast::ItemKind;
use crate::diagnostic::Code;
use crate::policy::Kind;
use crate::secret::{Secret, SecretSource};
use crate::text::unescape;

const EXAMPLE: &str = "secret forge = env \"FORGE_TOKEN\"";
const MAX_SOURCES: usize = 32;

/// Reads what follows `secret`, and returns one rule for each variable after `as`.
pub fn read<'a>(c: &mut Cursor<'a>) -> Result<(Vec<Kind>, Modifiers<'a>)> {
    let name = target::secret_name(c)?;
    match c.next() {
        Some(ItemKind::Assign) => {}
        other => return Err(c.expected(other, "`=`", EXAMPLE)),
    }
    let mut sources = vec![source(c)?];
    while c.eat_word("or") {
        sources.push(source(c)?);
        if sources.len() > MAX_SOURCES {
            let message = format!("a secret has at most {MAX_SOURCES} sources");
            return Err(c.error(Code::TooLarge, message, "remove some, or use a `command`"));
        }
    }
    if sources.iter().any(|source| matches!(source, SecretSource::Aws(_)))
        && (sources.len() > 1 || c.eat_word("as"))
    {
        let message = "an `aws` secret has one source, and its placeholders are where AWS's tools look";
        return Err(c.error(Code::BadModifier, message, "remove `or` and `as`"));
    }
    let variables = match sources.as_slice() {
        _ if c.eat_word("as") => c.list(|c| target::variable(c).map(Some)),
        [SecretSource::Env(variable)] => vec![Some(variable.clone())],
        _ => vec![None],
    };
    let unless = if c.eat_word("unless") { c.list(target::secret_name) } else { Vec::new() };
    let secret = |variable| {
        Kind::Secret(Secret {
            name: name.clone(),
            sources: sources.clone(),
            variable,
            unless: unless.clone(),
        })
    };
    Ok((
        variables.into_iter().map(secret).collect(),
        modifiers::read_without_except(c, &["because", "optional"])?,
    ))
}

fn source(c: &mut Cursor<'_>) -> Result<SecretSource> {
    // The usual message would repeat what may be the secret itself.
    if let Some(ItemKind::String(_)) = c.peek() {
        return Err(c.expected(None, "`env`, `file` or `command`, and never the value,", EXAMPLE));
    }
    Ok(match c.keyword("a secret's source", &["env", "file", "command", "aws"])? {
        "aws" if matches!(c.peek(), Some(ItemKind::String(_))) => SecretSource::Aws(Some(profile(c)?)),
        "aws" => SecretSource::Aws(None),
        "env" => SecretSource::Env(target::variable(c)?),
        "file" => {
            let file = target::file(c, "\"~/.config/token\"")?;
            if c.eat_word("field") {
                SecretSource::Field { file, field: presentation::field(c)?, login: login::read(c)? }
            } else {
                SecretSource::File(file)
            }
        }
        _ => SecretSource::Command(
            c.list(|c| c.free_text("a word of the command", "\"gh\", \"auth\", \"token\"").map(unescape)),
        ),
    })
}

fn profile(c: &mut Cursor<'_>) -> Result<String> {
    let name = unescape(c.free_text("a profile's name", "\"work\"")?);
    if name.is_empty()
        || name.starts_with('-')
        || name.contains(|c: char| c.is_control() || "[]\"".contains(c))
    {
        return Err(c.error(
            Code::BadName,
            "this is not a profile's name",
            "write it as `aws --profile` takes it",
        ));
    }
    Ok(name)
}

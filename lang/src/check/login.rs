//! Reads the clauses of a secret's source that describe an agent's login file.

use aee_vocabulary::{LockKind, Login, Refresh};

use super::cursor::{Cursor, Result};
use super::presentation::field;
use super::target;
use crate::diagnostic::Code;
use crate::path::PathPattern;
use crate::web::Service;

/// Reads what may follow `file "PATH" field "NAME"` in a secret's source.
pub fn read(c: &mut Cursor<'_>) -> Result<Option<Box<Login<PathPattern>>>> {
    if !c.eat_word("into") {
        return Ok(None);
    }
    let into = target::directory(c)?;
    let keep = if c.eat_word("keep") { c.list(field) } else { Vec::new() };
    let refresh = c.eat_word("refresh").then(|| refresh(c)).transpose()?;
    Ok(Some(Box::new(Login { into, keep, refresh })))
}

fn refresh(c: &mut Cursor<'_>) -> Result<Refresh<PathPattern>> {
    let (url, query) = super::web::request_url(c, Service::Http)?;
    if !url.secure {
        let message = "a refresh token must not travel unencrypted";
        return Err(c.error(Code::BadUrl, message, "start the URL with https://"));
    } else if !query.is_empty() {
        return Err(c.error(Code::BadUrl, "a refresh is known by its path alone", "leave out the query"));
    }
    let url = url.to_string().trim_matches('"').to_owned();
    c.keyword("the refresh token's field", &["field"])?;
    let token = field(c)?;
    let mut field_after = |word| c.eat_word(word).then(|| field(c)).transpose();
    let (expires, identity, renewed) =
        (field_after("expires")?, field_after("identity")?, field_after("renewed")?);
    let lock = |c: &mut Cursor<'_>| {
        let kind = if c.keyword("a kind of lock", &["file", "directory"])? == "file" {
            LockKind::File
        } else {
            LockKind::Directory
        };
        Ok((kind, target::file(c, "\"~/.agent/login.lock\"")?))
    };
    let locks = if c.eat_word("lock") { c.list(lock) } else { Vec::new() };
    Ok(Refresh { url, token, expires, identity, renewed, locks })
}

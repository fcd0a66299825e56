//! Reads the clauses that say how the user's settings and logins appear inside the sandbox.

use aee_vocabulary::{LockKind, Login, Presentation, Refresh, SettingValue};

use super::cursor::{Cursor, Result};
use super::target;
use crate::ast::ItemKind;
use crate::diagnostic::Code;
use crate::path::{Anchor, PathPattern};
use crate::text::unescape;
use crate::web::Service;

pub const PRESENTATION_MODIFIERS: [&str; 4] = ["redacted", "keep", "setting", "into"];

/// Reads what follows one of [`PRESENTATION_MODIFIERS`].
pub fn presentation_modifier(
    c: &mut Cursor<'_>,
    word: &str,
    presentation: &mut Presentation<PathPattern>,
) -> Result<()> {
    match word {
        "keep" => presentation.keep = c.list(field),
        "setting" => presentation.settings = c.list(setting),
        "into" => presentation.into = Some(target::directory(c)?),
        _ => presentation.redacted = true,
    }
    Ok(())
}

/// Checks the modifiers against each other, and against the paths of their rule.
pub fn check_presentation(
    c: &Cursor<'_>,
    presentation: &Presentation<PathPattern>,
    paths: &[PathPattern],
) -> Result<()> {
    let is_one_place = |path: &PathPattern| {
        path.is_literal() && !path.segments.is_empty() && matches!(path.anchor, Anchor::Home | Anchor::Root)
    };
    if !(presentation.redacted || presentation.keep.is_empty() && presentation.settings.is_empty()) {
        Err(c.error(
            Code::BadModifier,
            "`keep` and `setting` change a redacted copy",
            "add `redacted` before them",
        ))
    } else if !paths.iter().all(is_one_place) {
        let message = "`redacted` and `into` take paths that start with `~` or `/`, and have no `*`";
        Err(c.error(Code::BadPath, message, "write each whole path"))
    } else {
        Ok(())
    }
}

pub fn field(c: &mut Cursor<'_>) -> Result<String> {
    let field = unescape(c.string("a field", "\"account.token\"")?);
    if field.split('.').any(str::is_empty) {
        return Err(c.error(
            Code::BadName,
            "a field is one name, or names with a dot between each",
            "for example: \"account.token\"",
        ));
    }
    Ok(field)
}

fn setting(c: &mut Cursor<'_>) -> Result<(String, SettingValue)> {
    const EXAMPLE: &str = "setting \"analytics.enabled\" = false";
    let field = field(c)?;
    match c.next() {
        Some(ItemKind::Assign) => {}
        other => return Err(c.expected(other, "`=`", EXAMPLE)),
    }
    let value = match c.peek() {
        Some(ItemKind::String(_)) => SettingValue::Text(unescape(c.free_text("a value", EXAMPLE)?)),
        _ => SettingValue::Switch(c.keyword("a value", &["true", "false"])? == "true"),
    };
    Ok((field, value))
}

/// Reads what may follow `file "PATH" field "NAME"` in a secret's source.
pub fn login(c: &mut Cursor<'_>) -> Result<Option<Box<Login<PathPattern>>>> {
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

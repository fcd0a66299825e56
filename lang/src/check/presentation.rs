//! Reads the modifiers that say how the user's settings appear inside the sandbox.

use aee_vocabulary::{Presentation, SettingValue};

use super::cursor::{Cursor, Result};
use super::target;
use crate::ast::ItemKind;
use crate::diagnostic::Code;
use crate::path::{Anchor, PathPattern};
use crate::text::unescape;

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

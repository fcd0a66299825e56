//! Finds text that its author expects to be filled in. Nothing fills it in, so the rule would match nothing.

use crate::diagnostic::{Code, Diagnostic, Span};

/// What follows each `$` of a string literal that is not escaped.
fn after_dollars(raw: &str) -> impl Iterator<Item = &str> {
    let mut is_escaped = false;
    raw.char_indices().filter_map(move |(at, c)| {
        let is_plain = !std::mem::take(&mut is_escaped);
        is_escaped = is_plain && c == '\\';
        raw.get(at + 1..).filter(|_| is_plain && c == '$')
    })
}

/// `${NAME}`, if the string has one.
pub fn parameter(raw: &str, span: &Span, code: Code) -> Option<Diagnostic> {
    let rest = after_dollars(raw).find(|rest| rest.starts_with('{'))?;
    let instead =
        if rest.starts_with("{HOME}") { "a path in the home starts with ~/" } else { "write the value" };
    let help = format!("{instead}; for a dollar sign itself, write \\$");
    Some(Diagnostic::new(code, span.clone(), "nothing fills in `${...}` in a policy", help))
}

pub fn refuse(raw: &str, span: &Span) -> Result<(), Diagnostic> {
    parameter(raw, span, Code::Unsupported).map_or(Ok(()), Err)
}

/// The placeholders of shells, templates and API manuals. Real names can look the same, so this is a warning.
pub fn suspect(raw: &str, span: &Span) -> Option<Diagnostic> {
    let is_variable = |rest: &str| {
        let name = rest.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next().unwrap_or(rest);
        name.starts_with(|c: char| c.is_ascii_uppercase()) && !name.contains(|c: char| c.is_ascii_lowercase())
    };
    let is_from_a_manual = |name: &str| {
        [('{', '}'), ('<', '>')].iter().any(|(open, close)| name.starts_with(*open) && name.contains(*close))
            || name.strip_prefix(':').is_some_and(|rest| rest.starts_with(char::is_alphabetic))
    };
    let path = raw.split_once("://").map_or("", |(_, rest)| rest.split('?').next().unwrap_or(rest));
    let found = after_dollars(raw).any(|rest| rest.starts_with('(') || is_variable(rest))
        || raw.contains("{{")
        || path.split('/').any(is_from_a_manual);
    let message = "this looks like a placeholder, but nothing fills it in: it matches only itself";
    let help = "write the value, or `*` for any; for a dollar sign itself, write \\$";
    found.then(|| Diagnostic::new(Code::NoEffect, span.clone(), message, help))
}

//! Finds text that its author expects to be filled in, such as `${HOME}` or `{owner}`.
//!
//! The language substitutes nothing but parameters, so such a rule would silently miss what it was meant to match.

use crate::diagnostic::{Code, Diagnostic, Span};

/// Yields the text that follows each unescaped `$` of a string literal.
fn after_dollars(raw: &str) -> impl Iterator<Item = &str> {
    let mut is_escaped = false;
    raw.char_indices().filter_map(move |(at, c)| {
        let is_plain = !std::mem::take(&mut is_escaped);
        is_escaped = is_plain && c == '\\';
        raw.get(at + 1..).filter(|_| is_plain && c == '$')
    })
}

fn starts_with_variable(rest: &str) -> bool {
    let name = rest.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next().unwrap_or(rest);
    name.starts_with(|c: char| c.is_ascii_uppercase()) && !name.contains(|c: char| c.is_ascii_lowercase())
}

/// Fails if the string holds `${`.
pub fn refuse_interpolation(raw: &str, span: &Span) -> Result<(), Diagnostic> {
    let Some(rest) = after_dollars(raw).find(|rest| rest.starts_with('{')) else { return Ok(()) };
    let instead = if rest.starts_with("{HOME}") {
        "a path in the home starts with ~/"
    } else {
        "write the value, or declare it with `param`"
    };
    let help = format!("{instead}; for a dollar sign itself, write \\$");
    Err(Diagnostic::new(
        Code::Unsupported,
        span.clone(),
        "this `${...}` names no parameter, so nothing fills it in",
        help,
    ))
}

/// Warns of a variable reference in the value of a `set env`. It is not an error, because the value may be
/// meant for a shell inside the sandbox.
pub fn warning_for_value(raw: &str, span: &Span) -> Option<Diagnostic> {
    after_dollars(raw).find(|rest| rest.starts_with('{') || starts_with_variable(rest))?;
    let message = "nothing fills in a variable here: the command gets the text as it stands";
    Some(Diagnostic::new(
        Code::NoEffect,
        span.clone(),
        message,
        "write the value; for a dollar sign itself, write \\$",
    ))
}

/// Warns of the placeholders that shells, templates and API manuals use. It is not an error, because real
/// names can look the same.
pub fn warning_for_name(raw: &str, span: &Span) -> Option<Diagnostic> {
    let is_url = raw.contains("://");
    let is_from_a_manual = |name: &str| {
        let is_word = |word: &str| word.starts_with(char::is_alphabetic) && !word.contains([',', ' ']);
        let inside = |(open, close)| Some(name.strip_prefix(open)?.split_once(close)?.0);
        [('{', '}'), ('<', '>')].into_iter().filter_map(inside).any(is_word)
            || is_url && name.strip_prefix(':').is_some_and(is_word)
    };
    let found = after_dollars(raw).any(|rest| rest.starts_with('(') || starts_with_variable(rest))
        || raw.contains("{{")
        || raw.split('/').skip(1).any(is_from_a_manual);
    let message = "this looks like a placeholder, but nothing fills it in: it matches only itself";
    let help = "write the value, or `*` for any; for a dollar sign itself, write \\$";
    found.then(|| Diagnostic::new(Code::NoEffect, span.clone(), message, help))
}

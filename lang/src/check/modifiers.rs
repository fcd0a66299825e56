//! Reads the modifiers that follow a statement's targets, such as `except`, `when` and `because`.
//!
//! Each caller lists the modifiers that its statement accepts. Any other is an error, and is never ignored.

use std::collections::BTreeSet;

use aee_vocabulary::Presentation;

use super::cursor::{Cursor, Result};
use super::{presentation, target};
use crate::ast::{Expr, ExprKind, ItemKind};
use crate::diagnostic::{Code, Span};
use crate::lexer::MODIFIERS;
use crate::path::PathPattern;
use crate::policy::{StandIn, Unless};
use crate::text::unescape;

/// The modifiers of one statement. The condition is still unchecked, since its meaning depends on the rule.
#[derive(Default)]
pub struct Modifiers<'a> {
    pub when: Option<&'a Expr<'a>>,
    /// The name of a secret, and where that name was written.
    pub with: Option<(String, Span)>,
    /// The secrets that follow it.
    pub also_with: Vec<String>,
    pub by: Vec<String>,
    pub because: Option<String>,
    pub optional: bool,
    pub trusted: bool,
    pub unless: Vec<Unless>,
    pub if_harmful: bool,
    pub instead: Option<StandIn>,
    pub quiet: bool,
    pub presentation: Option<Box<Presentation<PathPattern>>>,
}

/// Reads to the end of the statement, and returns the modifiers and the exceptions. `except` reads one entry
/// of an `except` list.
pub fn read<'a, T>(
    c: &mut Cursor<'a>,
    accepted: &[&str],
    except: impl FnMut(&mut Cursor<'a>) -> Result<T>,
) -> Result<(Modifiers<'a>, Vec<T>)> {
    read_with(c, accepted, except, |_, _| {})
}

/// Like [`read`], but calls `service_modifier` to read what follows a modifier that only some services have,
/// such as `refs`.
pub fn read_with<'a, T>(
    c: &mut Cursor<'a>,
    accepted: &[&str],
    mut except: impl FnMut(&mut Cursor<'a>) -> Result<T>,
    mut service_modifier: impl FnMut(&mut Cursor<'a>, &str),
) -> Result<(Modifiers<'a>, Vec<T>)> {
    let mut modifiers = Modifiers::default();
    let mut exceptions = Vec::new();
    let mut seen = Vec::new();
    while c.peek().is_some() {
        let word = accepted_keyword(c, accepted)?;
        let before = seen.last().copied();
        if word != "except" {
            if seen.contains(&word) {
                return Err(c.error(
                    Code::BadModifier,
                    format!("`{word}` is given twice"),
                    "keep one of them",
                ));
            }
            seen.push(word);
        }
        match word {
            "except" if let Some(list @ ("after" | "by" | "files" | "locked" | "unless")) = before => {
                return Err(c.error(
                    Code::BadModifier,
                    format!("the list after `{list}` takes no `except`"),
                    "put it right after the targets that it subtracts from",
                ));
            }
            "except" => exceptions.extend(c.list(&mut except)),
            "because" => {
                modifiers.because = Some(unescape(c.free_text("the reason", "because \"it holds keys\"")?))
            }
            "quiet" => modifiers.quiet = true,
            "after" => c.after = Some(c.list(target::label_name).into_iter().collect()),
            _ if presentation::PRESENTATION_MODIFIERS.contains(&word) => {
                presentation::presentation_modifier(c, word, modifiers.presentation.get_or_insert_default())?
            }
            "optional" => modifiers.optional = true,
            "trusted" => modifiers.trusted = true,
            "with" => {
                modifiers.with = Some((target::secret_name(c)?, c.last_span.clone()));
                if c.eat_comma() {
                    modifiers.also_with = c.list(target::secret_name);
                }
            }
            "by" => modifiers.by = c.list(target::program),
            "if" | "unless" if seen.contains(&"if") && seen.contains(&"unless") => {
                return Err(c.error(Code::BadModifier, "a rule takes `if` or `unless`", "keep one of them"));
            }
            "if" => modifiers.if_harmful = c.keyword("a condition", &["harmful"]).map(|_| true)?,
            "unless" => modifiers.unless = BTreeSet::from_iter(c.list(unless)).into_iter().collect(),
            "instead" if c.eat_word("empty") => modifiers.instead = Some(StandIn::Empty),
            "instead" => modifiers.instead = Some(StandIn::File(target::file(c, "\"./.env.example\"")?)),
            "when" => match c.next() {
                Some(ItemKind::Block(expr)) => {
                    check_strings(c, expr)?;
                    modifiers.when = Some(expr);
                }
                other => return Err(c.expected(other, "a condition in braces", "when { arg0 == 1 }")),
            },
            _ => service_modifier(c, word),
        }
    }
    Ok((modifiers, exceptions))
}

/// Reads a modifier's keyword, which must be one that this statement takes.
fn accepted_keyword(c: &mut Cursor<'_>, accepted: &[&str]) -> Result<&'static str> {
    if let Some(ItemKind::String(_)) = c.peek() {
        c.next();
        let help = format!("separate targets with commas: ..., {}", c.last_text());
        return Err(c.error(Code::Syntax, "a comma or a modifier is missing before this", help));
    }
    let word = c.keyword("a modifier", MODIFIERS)?;
    if !accepted.contains(&word) && (word != "after" || c.after.is_none()) {
        let help = match accepted {
            _ if word == "after" => "only `deny`, `ask` and `expect` take it".to_owned(),
            [] => "remove it".to_owned(),
            _ => format!("remove it; this statement takes: {}", accepted.join(", ")),
        };
        return Err(c.error(
            Code::BadModifier,
            format!("`{word}` would have no effect on this statement"),
            help,
        ));
    }
    Ok(word)
}

fn unless(c: &mut Cursor<'_>) -> Result<Unless> {
    Ok(match c.keyword("a kind of write", &["new", "harmless", "committed"])? {
        "new" => Unless::New,
        "harmless" => Unless::Harmless,
        _ => Unless::Committed,
    })
}

/// Checks each string in a condition for placeholders.
fn check_strings(c: &mut Cursor<'_>, expr: &Expr<'_>) -> Result<()> {
    match &expr.kind {
        ExprKind::Any(parts) | ExprKind::All(parts) => {
            parts.iter().try_for_each(|part| check_strings(c, part))
        }
        ExprKind::Not(inner) => check_strings(c, inner),
        ExprKind::Compare(left, _, right) | ExprKind::WordOperator(left, _, right) => {
            check_strings(c, left).and_then(|()| check_strings(c, right))
        }
        ExprKind::String(raw) => c.check_filled_in(raw, &expr.span),
        ExprKind::Mask(..) | ExprKind::Word(_) => Ok(()),
    }
}

/// Reads the modifiers of a statement that takes no `except`.
pub fn read_without_except<'a>(c: &mut Cursor<'a>, accepted: &[&str]) -> Result<Modifiers<'a>> {
    read(c, accepted, |_| Ok(())).map(|(modifiers, _)| modifiers)
}

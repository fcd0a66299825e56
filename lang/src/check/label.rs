//! Checks `label` statements, and the `after` that makes a rule or a request depend on labels.

use aee_vocabulary::Labels;

use super::cursor::{Cursor, Result};
use super::modifiers::Modifiers;
use crate::diagnostic::{Code, Diagnostic};
use crate::policy::{FileAction, Kind};

const EXAMPLE: &str = "label private on read \"./customers\"";

/// Reads the `NAME on` that follows `label`.
pub fn declared_name(c: &mut Cursor<'_>) -> Result<String> {
    let name = super::target::label_name(c)?;
    if c.eat_word("on") {
        return Ok(name);
    }
    let found = c.next();
    Err(c.expected(found, "`on`", EXAMPLE))
}

/// Checks that a `label`, whose request was read as a `deny` would be, names something that delivers data.
pub fn check_source(c: &Cursor<'_>, kinds: &[Kind], modifiers: &Modifiers<'_>) -> Result<()> {
    let delivers_data = |kind: &Kind| match kind {
        Kind::Files { actions, .. } => *actions == [FileAction::Read],
        Kind::Web(web) | Kind::Stdio(_, web) => !web.verbs.contains(&"sampling"),
        other => matches!(other, Kind::Connect { .. }),
    };
    let (code, message, help) = if !kinds.iter().all(delivers_data) {
        let message = "a label comes from `read`, from `connect`, or from a request that is inspected";
        (Code::Unsupported, message, format!("for example: {EXAMPLE}"))
    } else if modifiers.instead.is_some() {
        (
            Code::BadModifier,
            "`instead` would have no effect on a label",
            "give it to a `deny read`".to_owned(),
        )
    } else {
        return Ok(());
    };
    Err(Diagnostic::new(code, c.statement_span.clone(), message, help))
}

/// Returns the labels after the statement's `after`. Fails if such a rule cannot begin to apply during a run.
pub fn condition(c: &mut Cursor<'_>, kinds: &[Kind]) -> Result<Labels> {
    let after = c.after.take().unwrap_or_default();
    let can_begin_later = |kind: &Kind| match kind {
        Kind::Files { actions, .. } => !actions.contains(&FileAction::Socket),
        Kind::Web(_) | Kind::Stdio(..) | Kind::Connect { .. } | Kind::Listen(_) | Kind::Commands(_) => true,
        _ => false,
    };
    if after.is_empty() || kinds.iter().all(can_begin_later) {
        return Ok(after);
    }
    let message = "such a rule is fixed at the launch, so it cannot wait for a label";
    let help = "remove `after`; it is for read, write, exec, connect, listen, command and inspected requests";
    Err(Diagnostic::new(Code::Unsupported, c.statement_span.clone(), message, help))
}

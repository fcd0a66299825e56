//! Reads the targets of a `command` rule or request. Each is a run of strings, with no comma among them.

use super::cursor::{Cursor, Result};
use super::target::pattern_not_allowed;
use crate::ast::ItemKind;
use crate::command::{CommandLine, CommandPattern};
use crate::diagnostic::{Code, Diagnostic, Span};
use crate::text::Glob;

const EXAMPLE: &str = "deny command \"terraform\" \"destroy\"";

/// Reads a program's name, and the words after it.
pub fn pattern(c: &mut Cursor<'_>) -> Result<CommandPattern> {
    let program = program(c);
    let mut words = Vec::new();
    while let Some(ItemKind::String(_)) = c.peek() {
        words.push(c.string("a word", EXAMPLE).map(Glob::parse));
    }
    Ok(CommandPattern { program: program?, words: words.into_iter().collect::<Result<_>>()? })
}

/// Reads the target of a request, which has no wildcard.
pub fn line(c: &mut Cursor<'_>) -> Result<CommandLine> {
    let pattern = pattern(c)?;
    match pattern.words.iter().chain([&pattern.program]).all(|word| word.literal().is_some()) {
        true => Ok(pattern.example()),
        false => Err(pattern_not_allowed(c, "command line")),
    }
}

fn program(c: &mut Cursor<'_>) -> Result<Glob> {
    let raw = c.string("a program's name", EXAMPLE)?;
    let words = Vec::from_iter(raw.split_whitespace());
    let name = raw.rsplit('/').next().unwrap_or(raw);
    if words.len() > 1 {
        let message = "the program and each of its words is a string of its own".to_owned();
        Err(c.error_with_fix(Code::BadName, message, &format!("\"{}\"", words.join("\" \""))))
    } else if name.trim().is_empty() {
        Err(c.error(Code::BadName, "this is not a program's name", format!("for example: {EXAMPLE}")))
    } else if name != raw {
        let message =
            "a command names its program without a directory, and holds wherever that is".to_owned();
        Err(c.error_with_fix(Code::BadName, message, &format!("\"{name}\"")))
    } else {
        Ok(Glob::parse(raw))
    }
}

/// Returns the error for an `allow command`.
pub fn cannot_be_allowed(statement: Span) -> Diagnostic {
    let help = "to let a program start, write:\n  allow exec program \"NAME\"\n\
                to spare one use of it, add to the `deny` or the `ask`:\n  except \"NAME\" \"WORD\"";
    let message = "there is no `allow command`: a program that may start may have any arguments";
    Diagnostic::new(Code::Unsupported, statement, message, help)
}

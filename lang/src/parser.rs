//! Parses one statement's tokens with the grammar in `grammar.lalrpop`.
//!
//! The grammar takes any run of words and strings, so only a misplaced operator or a malformed condition
//! fails here. `check` reports every other mistake.

use lalrpop_util::ParseError;

use crate::ast::Item;
use crate::diagnostic::{Code, Diagnostic};
use crate::grammar::StatementParser;
use crate::lexer::SpannedToken;

pub fn parse(tokens: Vec<SpannedToken<'_>>) -> Result<Vec<Item<'_>>, Diagnostic> {
    let last = tokens.last().map_or(0..0, |&(start, _, end)| start..end);
    StatementParser::new().parse(tokens).map_err(|error| match error {
        ParseError::UnrecognizedToken { token: (start, _, end), .. }
        | ParseError::ExtraToken { token: (start, _, end) } => Diagnostic::new(
            Code::Syntax,
            start..end,
            "this cannot stand here",
            "operators belong in a condition, as in: when { arg0 == 1 && arg1 & 0x40 != 0 }",
        ),
        _ => Diagnostic::new(Code::Syntax, last, "the condition is not closed", "end it with `}`"),
    })
}

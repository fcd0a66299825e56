//! A statement as parsed: a loose run of items, which `check` gives meaning to.

use lalrpop_util::ParseError;

use crate::diagnostic::{Code, Diagnostic, Span};
use crate::grammar::StatementParser;
use crate::lexer::SpannedToken;
use crate::policy::Comparison;

#[derive(Debug)]
pub struct Item<'a> {
    pub span: Span,
    pub kind: ItemKind<'a>,
}

#[derive(Debug)]
pub enum ItemKind<'a> {
    Word(&'a str),
    /// The text between the quotes, escapes intact.
    String(&'a str),
    Comma,
    Assign,
    Block(Expr<'a>),
}

#[derive(Debug)]
pub struct Expr<'a> {
    pub span: Span,
    pub kind: ExprKind<'a>,
}

#[derive(Debug)]
pub enum ExprKind<'a> {
    Any(Vec<Expr<'a>>),
    All(Vec<Expr<'a>>),
    Not(Box<Expr<'a>>),
    Compare(Box<Expr<'a>>, Comparison, Box<Expr<'a>>),
    Mask(Box<Expr<'a>>, Box<Expr<'a>>),
    Word(&'a str),
    /// The text between the quotes, escapes intact.
    String(&'a str),
    /// An operator such as `like`.
    WordOperator(Box<Expr<'a>>, &'a str, Box<Expr<'a>>),
}

impl Expr<'_> {
    /// This expression without the chains of one that precedence and parentheses leave around it.
    pub fn unwrapped(&self) -> &Self {
        match &self.kind {
            ExprKind::Any(parts) | ExprKind::All(parts) if let [only] = parts.as_slice() => only.unwrapped(),
            _ => self,
        }
    }
}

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

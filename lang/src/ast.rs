//! A statement as parsed: a loose run of items, which `check` gives meaning to.

use crate::comparison::Comparison;
use crate::diagnostic::Span;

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

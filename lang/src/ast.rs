//! The syntax tree of one statement: a flat run of items, to which `check` gives meaning.
//!
//! Only a condition in braces has structure. Keywords are ordinary words here.

use crate::comparison::Comparison;
use crate::diagnostic::Span;

/// One word, string, sign or condition of a statement.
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
    /// A condition in braces.
    Block(Expr<'a>),
}

/// A node of a condition.
#[derive(Debug)]
pub struct Expr<'a> {
    pub span: Span,
    pub kind: ExprKind<'a>,
}

#[derive(Debug)]
pub enum ExprKind<'a> {
    /// Operands joined by `||`. The grammar also wraps a single operand in this.
    Any(Vec<Expr<'a>>),
    /// Operands joined by `&&`. The grammar also wraps a single operand in this.
    All(Vec<Expr<'a>>),
    Not(Box<Expr<'a>>),
    Compare(Box<Expr<'a>>, Comparison, Box<Expr<'a>>),
    /// A bitwise `&`.
    Mask(Box<Expr<'a>>, Box<Expr<'a>>),
    Word(&'a str),
    /// The text between the quotes, escapes intact.
    String(&'a str),
    /// An operator such as `like`.
    WordOperator(Box<Expr<'a>>, &'a str, Box<Expr<'a>>),
}

impl Expr<'_> {
    /// Returns this expression without the one-operand `Any` and `All` nodes that precedence and parentheses
    /// leave around it.
    pub fn unwrapped(&self) -> &Self {
        match &self.kind {
            ExprKind::Any(parts) | ExprKind::All(parts) if let [only] = parts.as_slice() => only.unwrapped(),
            _ => self,
        }
    }
}

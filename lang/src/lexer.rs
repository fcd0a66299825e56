//! Splits text into statements, each a list of tokens.
//!
//! A statement with a lexical error is reported and dropped whole, so that one
//! mistake gives one message and the next line is still checked.

use logos::Logos;

use crate::comparison::Comparison;
use crate::diagnostic::{Code, Diagnostic, Source, Span};

/// How deep a condition, or a chain of `use` statements, can nest.
pub const MAX_NESTING: usize = 64;
/// The most tests in one condition. Cedar takes about 13 KB to parse each.
const MAX_TESTS: usize = 10_000;
/// The most words, strings and signs in one statement. This leaves room for a whole file of host names in one
/// list.
const MAX_TOKENS: usize = 1_000_000;

/// A line that starts with one of these continues the statement before it.
pub const MODIFIERS: &[&str] = &[
    "except",
    "when",
    "because",
    "optional",
    "trusted",
    "with",
    "by",
    "refs",
    "fields",
    "files",
    "packages",
    "locked",
    "models",
    "unless",
    "if",
    "instead",
    "quiet",
    "redacted",
    "keep",
    "setting",
    "into",
    "objects",
    "older",
    "transitive",
    "after",
];

#[derive(Logos, Clone, Copy, Debug, PartialEq)]
#[logos(skip r"[ \t\u{a0}]+")]
#[logos(skip(r"#[^\n]*", allow_greedy = true))]
pub enum Token<'a> {
    /// A keyword, name or number. This also matches paths and hosts that should have been quoted, so that the
    /// checker can say so.
    #[regex(r"[A-Za-z0-9_@.%*:/~$+\[\]\-]+")]
    Word(&'a str),
    #[regex(r#""([^"\\\n]|\\[^\n])*""#, |lex| lex.slice().get(1..lex.slice().len() - 1))]
    String(&'a str),
    /// A string that is not closed, or that is in single or curly quotes.
    #[regex(r#""([^"\\\n]|\\[^\n])*\\?"#)]
    #[regex(r#"[“”„‘’'][^“”‘’'"\n]*[“”‘’'"]?"#)]
    BadQuotes,
    #[token("==", |_| Comparison::Equal)]
    #[token("!=", |_| Comparison::NotEqual)]
    #[token("<", |_| Comparison::Less)]
    #[token("<=", |_| Comparison::LessOrEqual)]
    #[token(">", |_| Comparison::Greater)]
    #[token(">=", |_| Comparison::GreaterOrEqual)]
    Compare(Comparison),
    #[token(",")]
    Comma,
    #[token("=")]
    Assign,
    #[token("{")]
    OpenBrace,
    #[token("}")]
    CloseBrace,
    #[token("(")]
    OpenParen,
    #[token(")")]
    CloseParen,
    #[token("&&")]
    And,
    #[token("||")]
    Or,
    #[token("!")]
    Not,
    #[token("&")]
    Mask,
    #[token("\n")]
    Newline,
}

/// A token between its start and end offsets, as LALRPOP takes it.
pub type SpannedToken<'a> = (usize, Token<'a>, usize);

/// Yields the tokens of each statement, or the first lexical error in it.
pub fn statements(source: &Source) -> impl Iterator<Item = Result<Vec<SpannedToken<'_>>, Diagnostic>> {
    let mut tokens = Token::lexer(&source.text).spanned().peekable();
    std::iter::from_fn(move || {
        let mut current = StatementBuilder::default();
        let mut at_line_start = false;
        while let Some((token, span)) = tokens.peek().cloned() {
            let is_newline = token == Ok(Token::Newline);
            if !is_newline && at_line_start && current.has_begun() && !current.continues_with(token.ok()) {
                break;
            }
            if !is_newline {
                current.push(source, token.ok(), span);
            }
            at_line_start = is_newline;
            tokens.next();
        }
        current.finish()
    })
}

/// Collects the tokens of one statement, and finds where it ends.
#[derive(Default)]
struct StatementBuilder<'a> {
    /// The tokens up to the first error.
    tokens: Vec<SpannedToken<'a>>,
    /// The number of `&&` and `||` so far.
    logical_operators: usize,
    after_comma: bool,
    error: Option<Diagnostic>,
    in_braces: bool,
    /// The open `(` and `!` that enclose the next operand.
    nesting: Vec<Token<'a>>,
}

impl<'a> StatementBuilder<'a> {
    fn has_begun(&self) -> bool {
        !self.tokens.is_empty() || self.error.is_some()
    }

    /// Whether a line that starts with `next` belongs to this statement.
    fn continues_with(&self, next: Option<Token<'_>>) -> bool {
        match next {
            // Neither a condition nor a list can go on with these, so the brace or comma is the mistake.
            Some(Token::Word(
                "allow" | "deny" | "ask" | "expect" | "use" | "limit" | "private" | "cache" | "set"
                | "secret" | "route" | "param" | "label",
            )) => false,
            Some(Token::Word(word))
                if MODIFIERS.contains(&word)
                    || matches!(
                        word,
                        "as" | "or"
                            | "field"
                            | "refresh"
                            | "expires"
                            | "identity"
                            | "renewed"
                            | "lock"
                            | "to"
                            | "tool"
                            | "resource"
                            | "prompt"
                    ) =>
            {
                true
            }
            _ => self.in_braces || self.after_comma,
        }
    }

    /// Adds a token. `None` stands for a character that starts no token.
    fn push(&mut self, source: &Source, token: Option<Token<'a>>, span: Span) {
        self.after_comma = token.map_or(self.after_comma, |token| token == Token::Comma);
        match token {
            Some(Token::OpenBrace) => self.in_braces = true,
            Some(Token::CloseBrace) => self.in_braces = false,
            _ if self.error.is_some() => {}
            Some(opener @ (Token::OpenParen | Token::Not)) => self.nesting.push(opener),
            Some(Token::CloseParen) => while self.nesting.pop() == Some(Token::Not) {},
            Some(Token::And | Token::Or) => {
                self.logical_operators += 1;
                while self.nesting.pop_if(|top| *top == Token::Not).is_some() {}
            }
            _ => {}
        }
        if self.error.is_none() {
            self.error = match token {
                None => Some(bad_character(source, span.start)),
                Some(Token::BadQuotes) => Some(bad_quotes(source, span.clone())),
                Some(Token::String(raw)) if let Some(error) = bad_escape(raw, span.start + 1) => Some(error),
                _ => self.limit_error(&span),
            };
            self.tokens.extend(token.map(|token| (span.start, token, span.end)));
        }
    }

    fn limit_error(&self, span: &Span) -> Option<Diagnostic> {
        let (code, message) = if self.nesting.len() > MAX_NESTING {
            (Code::TooDeep, format!("this condition nests more than {MAX_NESTING} deep"))
        } else if self.logical_operators >= MAX_TESTS {
            (Code::TooLarge, format!("this condition has more than {MAX_TESTS} tests"))
        } else if self.tokens.len() >= MAX_TOKENS {
            (Code::TooLarge, format!("this statement has more than {MAX_TOKENS} words, strings and signs"))
        } else {
            return None;
        };
        Some(Diagnostic::new(code, span.clone(), message, "split it into several rules"))
    }

    fn finish(self) -> Option<Result<Vec<SpannedToken<'a>>, Diagnostic>> {
        match self.error {
            Some(error) => Some(Err(error)),
            None => (!self.tokens.is_empty()).then_some(Ok(self.tokens)),
        }
    }
}

/// Whether `c` hides or reorders text, so that a person reading the policy would not see the rule that is
/// enforced.
pub fn is_hidden(c: char) -> bool {
    (c.is_control() && c != '\n' && c != '\t')
        || matches!(c, '\u{200b}' | '\u{2028}'..='\u{202e}' | '\u{2060}' | '\u{2066}'..='\u{2069}' | '\u{feff}')
}

pub fn bad_character(source: &Source, at: usize) -> Diagnostic {
    let c = source.text.get(at..).and_then(|rest| rest.chars().next()).unwrap_or(' ');
    let (name, help) = match c {
        _ if is_hidden(c) => ("an invisible character".to_owned(), "delete it, or type the line again"),
        ';' => ("`;`".to_owned(), "delete it: a statement ends with its line"),
        '\\' => ("`\\`".to_owned(), "delete it: a statement continues after a comma or before a modifier"),
        _ => (format!("`{c}`"), "delete it, or put the text that it belongs to in \"double quotes\""),
    };
    let message = format!("{name} (U+{:04X}) cannot stand here", u32::from(c));
    Diagnostic::new(Code::BadCharacter, at..at + c.len_utf8(), message, help)
}

fn bad_quotes(source: &Source, span: Span) -> Diagnostic {
    const CURLY: [char; 5] = ['“', '”', '„', '‘', '’'];
    let text = source.slice(span.clone());
    let line = source.slice(source.line_span(span.start)).trim();
    let (message, fixed) = if text.contains(CURLY) {
        ("curly quotes do not make a string", line.replace(CURLY, "\""))
    } else if text.starts_with('\'') {
        ("single quotes do not make a string", line.replace('\'', "\""))
    } else {
        ("this string is not closed on its line", format!("{line}\""))
    };
    Diagnostic::new(
        Code::BadQuotes,
        span,
        message,
        format!("use a pair of straight double quotes:\n  {fixed}"),
    )
}

fn bad_escape(raw: &str, offset: usize) -> Option<Diagnostic> {
    let mut chars = raw.char_indices();
    while let Some((at, c)) = chars.next() {
        if c == '\\'
            && let Some((_, escaped)) = chars.next()
            && !matches!(escaped, '\\' | '"' | '*' | '$')
        {
            return Some(Diagnostic::new(
                Code::BadEscape,
                offset + at..offset + at + 1 + escaped.len_utf8(),
                format!("`\\{escaped}` is not an escape"),
                r#"the escapes are \\, \", \* and \$; paths are separated by /"#,
            ));
        }
    }
    None
}

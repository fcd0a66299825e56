//! Reads a statement's items from left to right, and builds diagnostics that point at the item just read.
//!
//! In these methods `what` describes the expected item in an error message, and `example` goes into its help.

use aee_vocabulary::Labels;

use super::placeholder;
use crate::ast::{Item, ItemKind};
use crate::diagnostic::{Code, Diagnostic, Source, Span, nearest};

const MAX_QUOTED_LINE_BYTES: usize = 400;

pub type Result<T> = std::result::Result<T, Diagnostic>;

/// A position in one statement, with the mistakes found so far.
pub struct Cursor<'a> {
    source: &'a Source,
    rest: &'a [Item<'a>],
    /// The span of the item that was taken last.
    pub last_span: Span,
    pub statement_span: Span,
    /// Mistakes that did not stop the reading of this statement.
    pub errors: Vec<Diagnostic>,
    pub warning: Option<Diagnostic>,
    /// The labels after `after`, which any action can have. This is `None` where the statement takes none.
    pub after: Option<Labels>,
}

impl<'a> Cursor<'a> {
    pub fn new(source: &'a Source, items: &'a [Item<'a>]) -> Self {
        let statement_span =
            items.first().map_or(0, |i| i.span.start)..items.last().map_or(0, |i| i.span.end);
        Self {
            source,
            rest: items,
            last_span: statement_span.clone(),
            statement_span,
            errors: Vec::new(),
            warning: None,
            after: None,
        }
    }

    pub fn peek(&self) -> Option<&'a ItemKind<'a>> {
        self.rest.first().map(|item| &item.kind)
    }

    pub fn peek_second(&self) -> Option<&'a ItemKind<'a>> {
        self.rest.get(1).map(|item| &item.kind)
    }

    pub fn next(&mut self) -> Option<&'a ItemKind<'a>> {
        let (item, rest) = self.rest.split_first()?;
        self.rest = rest;
        self.last_span = item.span.clone();
        Some(&item.kind)
    }

    fn eat(&mut self, wanted: impl Fn(&ItemKind<'_>) -> bool) -> bool {
        self.peek().is_some_and(wanted) && self.next().is_some()
    }

    pub fn eat_word(&mut self, word: &str) -> bool {
        self.eat(|kind| matches!(kind, ItemKind::Word(found) if *found == word))
    }

    pub fn eat_comma(&mut self) -> bool {
        self.eat(|kind| matches!(kind, ItemKind::Comma))
    }

    pub fn word(&mut self, what: &str, example: &str) -> Result<&'a str> {
        match self.next() {
            Some(ItemKind::Word(word)) => Ok(word),
            Some(ItemKind::String(raw)) => {
                Err(self.error_with_fix(Code::Syntax, format!("{what} takes no quotes"), raw))
            }
            found => Err(self.expected(found, what, example)),
        }
    }

    /// Reads a string that names something, and checks that it holds no placeholder.
    pub fn string(&mut self, what: &str, example: &str) -> Result<&'a str> {
        let raw = self.free_text(what, example)?;
        self.check_filled_in(raw, &self.last_span.clone()).map(|()| raw)
    }

    /// Refuses a string that holds `${...}`, and warns of other text that looks like a placeholder.
    pub fn check_filled_in(&mut self, raw: &str, span: &Span) -> Result<()> {
        placeholder::refuse_interpolation(raw, span)?;
        self.warn(placeholder::warning_for_name(raw, span));
        Ok(())
    }

    /// Records a warning. A statement keeps only its first.
    pub fn warn(&mut self, warning: Option<Diagnostic>) {
        self.warning = self.warning.take().or(warning);
    }

    /// Reads a string that is only passed on, such as a reason, and so may look like a placeholder.
    pub fn free_text(&mut self, what: &str, example: &str) -> Result<&'a str> {
        match self.next() {
            Some(ItemKind::String(raw)) => Ok(raw),
            Some(ItemKind::Word(word)) => Err(self.error_with_fix(
                Code::Syntax,
                format!("{what} goes in quotes"),
                &format!("\"{word}\""),
            )),
            found => Err(self.expected(found, what, example)),
        }
    }

    /// Reads one of the `known` words. For a misspelling, the error suggests the nearest.
    pub fn keyword(&mut self, what: &str, known: &[&'static str]) -> Result<&'static str> {
        let word = self.word(what, &known.join(", "))?;
        if let Some(found) = known.iter().find(|known| **known == word) {
            return Ok(found);
        }
        let message = format!("`{word}` is not {what}");
        Err(match nearest(word, known.iter().copied()) {
            Some(near) => self.error_with_fix(Code::UnknownWord, message, near),
            None => self.error(Code::UnknownWord, message, format!("use one of: {}", known.join(", "))),
        })
    }

    /// Reads a comma-separated list. A bad entry is recorded in `errors`, and the rest are still read.
    pub fn list<T>(&mut self, mut entry: impl FnMut(&mut Self) -> Result<T>) -> Vec<T> {
        let mut entries = Vec::new();
        loop {
            match entry(self) {
                Ok(value) => entries.push(value),
                Err(error) => self.errors.push(error),
            }
            if self.errors.len() >= super::MAX_ERRORS {
                self.rest = &[];
            }
            if !self.eat_comma() {
                return entries;
            }
        }
    }

    pub fn error(&self, code: Code, message: impl Into<String>, help: impl Into<String>) -> Diagnostic {
        Diagnostic::new(code, self.last_span.clone(), message, help)
    }

    /// Returns an error whose help shows the line with the last item replaced.
    pub fn error_with_fix(&self, code: Code, message: String, replacement: &str) -> Diagnostic {
        let line = self.source.line_span(self.last_span.start);
        // Quoting a very long line for each of its mistakes would cost the square of its length.
        if line.len() > MAX_QUOTED_LINE_BYTES {
            return self.error(code, message, format!("did you mean: {replacement}"));
        }
        let before = self.source.slice(line.start..self.last_span.start);
        let after = self.source.slice(self.last_span.end..line.end);
        self.error(
            code,
            message,
            format!("did you mean:\n  {}", format!("{before}{replacement}{after}").trim()),
        )
    }

    pub fn last_text(&self) -> &'a str {
        self.source.slice(self.last_span.clone())
    }

    pub fn unsupported(&self, what: &str) -> Diagnostic {
        let message = format!("this release cannot enforce `{what}`, and will not ignore it");
        self.error(Code::Unsupported, message, "remove it; docs/language.md lists what this release enforces")
    }

    pub fn expected(&self, found: Option<&ItemKind<'_>>, what: &str, example: &str) -> Diagnostic {
        let place = if found.is_some() { "here" } else { "after this" };
        self.error(Code::Syntax, format!("expected {what} {place}"), format!("for example: {example}"))
    }
}

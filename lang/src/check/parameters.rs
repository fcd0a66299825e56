//! Reads a file's `param` statements, and fills their values into its strings.
//!
//! A value is put in as its author wrote it, so a `*` in it is a wildcard. It never leaves the string that it
//! is put in, so it cannot add a target or a statement.

use std::collections::BTreeMap;

use super::cursor::{Cursor, Result};
use super::modifiers;
use crate::ast::ItemKind;
use crate::diagnostic::{Code, Diagnostic, Span};
use crate::lexer::{MODIFIERS, SpannedToken, Token};

/// The strings that have a parameter in them, filled in.
type FilledStrings = BTreeMap<usize, String>;

/// The values may add this many bytes to one file's strings. Modules that pass a value on twice would
/// otherwise double it at each step.
const MAX_FILLED_BYTES: usize = 1 << 20;
const EXAMPLE: &str = "param branches = \"agent/**\"";

/// The values that a `use` gives, by name, with their escapes intact.
pub type Arguments = BTreeMap<String, String>;

/// A `param` statement.
pub struct Parameter {
    /// The value that was given, or else the default.
    pub value: Option<String>,
    pub span: Span,
}

/// The parameters of one file.
#[derive(Default)]
pub struct Parameters {
    pub declared: BTreeMap<String, Parameter>,
    /// The size of the values that have been filled in.
    pub filled_bytes: usize,
}

impl Parameters {
    /// Reads what follows `param`.
    pub fn declare(&mut self, c: &mut Cursor<'_>, arguments: &Arguments) -> Result<()> {
        let name = c.word("a parameter's name", EXAMPLE)?;
        if !is_name(name) {
            let message = "a parameter's name holds only letters, digits and `_`, and is no modifier";
            return Err(c.error(Code::BadParameter, message, format!("for example: {EXAMPLE}")));
        } else if self.declared.contains_key(name) {
            return Err(c.error(Code::BadParameter, format!("`{name}` is declared twice"), "remove one"));
        }
        let mut default = None;
        if let Some(ItemKind::Assign) = c.peek() {
            c.next();
            default = Some(c.string("the default", EXAMPLE)?.to_owned());
        }
        let value = arguments.get(name).cloned().or(default);
        self.declared.insert(name.to_owned(), Parameter { value, span: c.statement_span.clone() });
        modifiers::read_without_except(c, &["because"]).map(drop)
    }

    /// Returns the new text of each token that is a string with a parameter in it, by the token's position.
    /// Returns `None` if one of those parameters has no value.
    pub fn fill(&mut self, tokens: &[SpannedToken<'_>]) -> Result<Option<FilledStrings>> {
        let mut filled = BTreeMap::new();
        for (position, &(start, token, end)) in tokens.iter().enumerate() {
            let Token::String(raw) = token else { continue };
            if self.declared.is_empty() || !raw.contains("${") {
                continue;
            }
            let Some(text) = self.fill_string(raw) else { return Ok(None) };
            if self.filled_bytes > MAX_FILLED_BYTES {
                let message = format!("the parameters add over {} MiB to this file", MAX_FILLED_BYTES >> 20);
                return Err(Diagnostic::new(Code::TooLarge, start..end, message, "give them shorter values"));
            }
            filled.insert(position, text);
        }
        Ok(Some(filled))
    }

    /// Leaves a `${...}` that names no parameter as it is, for the statement to refuse.
    fn fill_string(&mut self, raw: &str) -> Option<String> {
        let mut text = String::new();
        let mut rest = raw.chars();
        while let Some(c) = rest.next().filter(|_| self.filled_bytes <= MAX_FILLED_BYTES) {
            let braced = rest.as_str().strip_prefix('{').filter(|_| c == '$');
            let named = braced.and_then(|inside| {
                let (name, after) = inside.split_at(inside.find(|c| !is_name_character(c))?);
                self.declared.get(name).zip(after.strip_prefix('}'))
            });
            if let Some((parameter, after)) = named {
                let value = parameter.value.as_ref()?;
                self.filled_bytes += value.len();
                text += value;
                rest = after.chars();
            } else {
                text.push(c);
                if c == '\\' {
                    text.extend(rest.next());
                }
            }
        }
        Some(text)
    }
}

fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

fn is_name(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_alphabetic())
        && word.chars().all(is_name_character)
        && !MODIFIERS.contains(&word)
}

/// Reads the pairs of a name and a value that follow the module of a `use`.
pub fn arguments(c: &mut Cursor<'_>) -> Result<Arguments> {
    let mut arguments = Arguments::new();
    while let Some(&ItemKind::Word(name)) = c.peek()
        && is_name(name)
        && !is_near_a_modifier(c, name)
    {
        c.next();
        let value = c.string(&format!("the value of `{name}`"), "use std.github repo \"acme/app\"")?;
        if arguments.insert(name.to_owned(), value.to_owned()).is_some() {
            return Err(c.error(Code::BadParameter, format!("`{name}` is given twice"), "keep one of them"));
        }
    }
    Ok(arguments)
}

/// Whether the word is more likely a misspelt `except` or `because` than a parameter, as no string follows it.
fn is_near_a_modifier(c: &Cursor<'_>, word: &str) -> bool {
    !matches!(c.peek_second(), Some(ItemKind::String(_)))
        && crate::nearest(word, ["except", "because"]).is_some()
}

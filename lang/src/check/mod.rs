//! Gives meaning to one file's statements, and reports every mistake in it.
//!
//! Each submodule reads one kind of statement, or one part of it, from a `Cursor`, which is always called
//! `c`. A mistake in one statement does not stop the next from being checked. Imports are only recorded here,
//! and `modules` follows them.

mod beneath;
mod command;
mod cursor;
pub mod import;
mod label;
mod limit;
mod login;
mod mcp;
mod modifiers;
pub mod parameters;
mod placeholder;
mod presentation;
mod request;
mod request_condition;
mod route;
mod rule;
mod s3;
mod secret;
mod signing;
mod syscall_condition;
mod target;
mod web;

use aee_vocabulary::Labels;

use self::cursor::{Cursor, Result};
use self::import::Import;
pub use self::mcp::is_server_name;
use self::modifiers::Modifiers;
use self::parameters::{Arguments, Parameters};
use self::rule::Action;
use crate::ast::{Item, ItemKind};
use crate::diagnostic::{Code, Diagnostic, Source};
use crate::lexer::{SpannedToken, Token};
use crate::policy::{Effect, Expect, Kind, Origin, Request, Rule};
use crate::{lexer, parser};

/// Past this many mistakes the file is not a policy, and reading on only costs time.
const MAX_ERRORS: usize = 1000;

/// The statements and diagnostics of one file, before its imports are followed.
#[derive(Default)]
pub struct CheckedFile {
    pub parameters: Parameters,
    pub imports: Vec<Import>,
    pub rules: Vec<Rule>,
    pub expects: Vec<Expect>,
    pub diagnostics: Vec<Diagnostic>,
    /// Warnings join `diagnostics` only at the end, so that they never count toward `MAX_ERRORS`.
    pub warnings: Vec<Diagnostic>,
}

/// Checks one file, which has this index among the policy's sources. `arguments` are what its `use` gives.
pub fn file(source: &Source, index: usize, arguments: &Arguments) -> CheckedFile {
    let mut parsed = CheckedFile::default();
    let hidden = source.text.char_indices().filter(|(_, c)| lexer::is_hidden(*c));
    parsed.diagnostics.extend(hidden.take(MAX_ERRORS).map(|(at, _)| lexer::bad_character(source, at)));

    if source.text.contains("param") {
        parsed.declare_parameters(source, arguments);
    }
    let mut statements = lexer::statements(source).peekable();
    if statements.peek().is_none() {
        parsed.diagnostics.push(missing_version(0..0));
    }
    for (position, tokens) in statements.enumerate() {
        if let Err(error) =
            tokens.and_then(|tokens| parsed.filled_statement(source, index, tokens, position == 0))
        {
            parsed.diagnostics.push(error);
        }
        // What follows an unknown version is in a language that we do not know.
        let unknown = parsed.diagnostics.last().is_some_and(|last| last.code == Code::UnknownVersion);
        if unknown || parsed.diagnostics.len() >= MAX_ERRORS {
            break;
        }
    }
    parsed.diagnostics.append(&mut parsed.warnings);
    parsed.diagnostics.sort_by_key(|diagnostic| diagnostic.span.start);
    parsed.diagnostics.dedup();
    for diagnostic in &mut parsed.diagnostics {
        diagnostic.source = index;
    }
    parsed
}

/// Reads one request phrase, such as `read "./.env"`.
pub fn request(source: &Source) -> std::result::Result<Vec<Request>, Vec<Diagnostic>> {
    read_phrase(source, None).map(|(requests, _)| requests)
}

/// Reads a request phrase that may end in `after`, and also returns the labels there.
pub fn request_after(source: &Source) -> std::result::Result<(Vec<Request>, Labels), Vec<Diagnostic>> {
    read_phrase(source, Some(Labels::new()))
}

fn read_phrase(
    source: &Source,
    after: Option<Labels>,
) -> std::result::Result<(Vec<Request>, Labels), Vec<Diagnostic>> {
    let usage =
        || Diagnostic::new(Code::BadRequest, 0..0, "expected one request", "for example: read \"./.env\"");
    let [tokens] =
        <[_; 1]>::try_from(Vec::from_iter(lexer::statements(source).take(2))).map_err(|_| vec![usage()])?;
    let items = tokens.and_then(parser::parse).map_err(|error| vec![error])?;
    let mut c = Cursor::new(source, &items);
    c.after = after;
    match request::read(&mut c) {
        Ok(requests) if c.errors.is_empty() => return Ok((requests, c.after.unwrap_or_default())),
        Ok(_) => {}
        Err(error) => c.errors.push(error),
    }
    Err(c.errors)
}

impl CheckedFile {
    /// Reads every `param` first, since the order of statements has no meaning.
    fn declare_parameters(&mut self, source: &Source, arguments: &Arguments) {
        let declares =
            |tokens: &Vec<SpannedToken<'_>>| matches!(tokens.first(), Some((_, Token::Word("param"), _)));
        for items in
            lexer::statements(source).flatten().filter(declares).flat_map(parser::parse).take(MAX_ERRORS)
        {
            let mut c = Cursor::new(source, &items);
            c.next();
            self.diagnostics.extend(self.parameters.declare(&mut c, arguments).err());
        }
    }

    /// Checks a statement with the parameters' values in its strings. One that needs a missing value is left
    /// out, and the loader reports that value.
    fn filled_statement(
        &mut self,
        source: &Source,
        index: usize,
        tokens: Vec<SpannedToken<'_>>,
        first: bool,
    ) -> Result<()> {
        let Some(filled) = self.parameters.fill(&tokens)? else { return Ok(()) };
        let mut tokens = tokens;
        for (position, text) in &filled {
            if let Some((_, token, _)) = tokens.get_mut(*position) {
                *token = Token::String(text);
            }
        }
        self.statement(source, index, &parser::parse(tokens)?, first);
        Ok(())
    }

    fn statement(&mut self, source: &Source, index: usize, items: &[Item<'_>], first: bool) {
        let mut c = Cursor::new(source, items);
        if first && !matches!(c.peek(), Some(ItemKind::Word("aee"))) {
            self.diagnostics.push(missing_version(c.statement_span.clone()));
        }
        let result = self.read(&mut c, index, first);
        let is_sound = c.errors.is_empty() && result.is_ok();
        if is_sound && self.warnings.len() < MAX_ERRORS {
            self.warnings.extend(c.warning);
        }
        self.diagnostics.extend(c.errors.into_iter().chain(result.err()));
    }

    fn read(&mut self, c: &mut Cursor<'_>, source: usize, first: bool) -> Result<()> {
        let origin = Origin { source, span: c.statement_span.clone() };
        let known = [
            "allow", "ask", "deny", "use", "private", "cache", "set", "limit", "secret", "route", "expect",
            "label", "param", "aee",
        ];
        let word = c.keyword("a statement", &known)?;
        let effect = effect(word);
        let label = (word == "label").then(|| label::declared_name(c)).transpose()?;
        c.after = matches!(word, "deny" | "ask" | "expect").then(Labels::new);
        let (kinds, modifiers) = match word {
            "aee" => return version(c, first),
            "param" => return Ok(()),
            "use" => {
                self.imports.push(import::read(c)?);
                return Ok(());
            }
            "expect" => {
                self.expects.push(expectation(c, origin)?);
                return Ok(());
            }
            "allow" | "ask" | "deny" | "label" => access_rules(c, effect)?,
            "secret" => secret::read(c)?,
            _ => {
                let (kind, modifiers) = declaration(c, word)?;
                (vec![kind], modifiers)
            }
        };
        let asks = word == "ask";
        if word == "allow" && matches!(kinds[..], [Kind::Commands(_)]) {
            return Err(command::cannot_be_allowed(origin.span));
        }
        if asks && !kinds.iter().all(can_await_approval) {
            let help = "write `allow` or `deny`; `ask` is for connect, http, git, graphql, registries, mcp, a2a, model and command";
            let message = "only a command, or a request that goes through the gateway, can wait for approval";
            return Err(Diagnostic::new(Code::Unsupported, origin.span, message, help));
        }
        if label.is_some() {
            label::check_source(c, &kinds, &modifiers)?;
        }
        let after = label::condition(c, &kinds)?;
        for kind in kinds {
            let mut rule = Rule {
                after: after.clone(),
                label: label.clone(),
                origin: origin.clone(),
                effect,
                asks,
                kind,
                by: modifiers.by.clone(),
                because: modifiers.because.clone(),
                optional: modifiers.optional,
                trusted: modifiers.trusted,
                unless: modifiers.unless.clone(),
                instead: modifiers.instead.clone(),
                quiet: modifiers.quiet,
                presentation: modifiers.presentation.clone(),
            };
            beneath::extend(&mut rule);
            self.rules.push(rule);
        }
        Ok(())
    }
}

/// Reads what follows `expect`.
fn expectation(c: &mut Cursor<'_>, origin: Origin) -> Result<Expect> {
    let verdict = c.keyword("a verdict", &["allow", "ask", "deny"])?;
    let requests = request::read(c)?;
    let after = c.after.take().unwrap_or_default();
    Ok(Expect { origin, effect: effect(verdict), asks: verdict == "ask", requests, after })
}

/// Reads what follows `allow`, `ask` or `deny`. One statement can make several rules.
fn access_rules<'a>(c: &mut Cursor<'a>, effect: Effect) -> Result<(Vec<Kind>, Modifiers<'a>)> {
    let (kind, modifiers) = match rule::action(c)? {
        Action::Web(service, verbs) => return web::rules(c, effect, service, verbs),
        Action::Mcp => return mcp::rules(c, effect),
        Action::Syscall => rule::syscalls(c, effect)?,
        Action::Simple(action) => rule::allow_or_deny(c, effect, action)?,
    };
    Ok((vec![kind], modifiers))
}

/// Reads what follows `word`, which is `route`, `set`, `limit`, `private` or `cache`.
fn declaration<'a>(c: &mut Cursor<'a>, word: &str) -> Result<(Kind, Modifiers<'a>)> {
    let kind = match word {
        "route" => {
            let (route, modifiers) = route::read(c)?;
            return Ok((Kind::Route(Box::new(route)), modifiers));
        }

        "set" => rule::set(c)?,
        "limit" => Kind::Limit(limit::read(c)?),
        _ => rule::directories(c, word == "cache")?,
    };
    Ok((kind, modifiers::read_without_except(c, &["because", "optional"])?))
}

/// Whether a rule of this kind can be an `ask`.
fn can_await_approval(kind: &Kind) -> bool {
    match kind {
        Kind::Web(web) | Kind::Stdio(_, web) => !web.verbs.contains(&"sampling"),
        other => matches!(other, Kind::Connect { .. } | Kind::Commands(_)),
    }
}

fn effect(word: &str) -> Effect {
    if matches!(word, "deny" | "label") { Effect::Deny } else { Effect::Allow }
}

fn version(c: &mut Cursor<'_>, first: bool) -> Result<()> {
    if !first {
        return Err(c.error(
            Code::Syntax,
            "the version is given once, in the first statement",
            "remove this line",
        ));
    }
    match c.word("the version", "aee 1")? {
        "1" => modifiers::read_without_except(c, &[]).map(drop),
        other => Err(c.error(
            Code::UnknownVersion,
            format!("this release reads version 1 of the language, not `{other}`"),
            "install a newer aee, or write:\n  aee 1",
        )),
    }
}

fn missing_version(span: crate::Span) -> Diagnostic {
    Diagnostic::new(
        Code::MissingVersion,
        span,
        "a policy starts with its version",
        "add this as the first line:\n  aee 1",
    )
}

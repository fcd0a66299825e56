//! Imports the `prefix_rule` calls of the `.rules` files in the directory `rules` beside Codex's settings.
//!
//! Those files are Starlark, which is not run here. A call is read if it stands alone and its arguments are
//! named literals, as in all that Codex writes. Any other statement is recorded as a loss.

use std::collections::HashMap;
use std::path::Path;

use aee_lang::Source;
use logos::Logos;

use crate::import::{Import, Result, commands};

/// One pattern may stand for at most this many commands.
const MAX_ALTERNATIVES: usize = 256;
const MAX_WORDS: usize = 64;

#[derive(Logos, Clone, Copy, PartialEq)]
#[logos(skip r"[ \t\r]+")]
#[logos(skip(r"#[^\n]*", allow_greedy = true))]
enum Token<'a> {
    #[regex("[A-Za-z_][A-Za-z0-9_]*")]
    Name(&'a str),
    /// A string, with its quotes.
    #[regex(r#""([^"\\\n]|\\.)*"|'([^'\\\n]|\\.)*'"#)]
    Text(&'a str),
    #[regex(r"[(\[{]")]
    Open(&'a str),
    #[regex(r"[)\]}]")]
    Close,
    #[token(",")]
    Comma,
    #[token("=")]
    Equals,
    #[token("\n")]
    Newline,
    Other,
}

/// A `prefix_rule`, with each command that its pattern stands for.
struct PrefixRule {
    decision: String,
    commands: Vec<Vec<String>>,
}

pub fn read(settings: &Path, line: usize, import: &mut Import) -> Result<()> {
    let entries = std::fs::read_dir(settings.with_file_name("rules")).into_iter().flatten().flatten();
    let mut paths = Vec::from_iter(entries.map(|entry| entry.path()));
    paths.retain(|path| path.extension().is_some_and(|ending| ending == "rules"));
    paths.sort();
    for path in paths {
        let source = import.files.read_text(&path, line)?;
        import.draft.paragraph();
        for (line, tokens) in statements(&source) {
            match (&tokens[..], prefix_rule(&tokens)) {
                (_, Some(rule)) => write(line, &rule, import),
                // This only says at which paths a program's name counts.
                ([Token::Name("host_executable"), ..], None) => {}
                (_, None) => import.permits_more(
                    line,
                    "this is not a `prefix_rule` with named, literal arguments, so only Codex itself applies it",
                ),
            }
        }
    }
    Ok(())
}

fn write(line: usize, rule: &PrefixRule, import: &mut Import) {
    let verdict = match rule.decision.as_str() {
        "forbidden" => "deny",
        "prompt" => "ask",
        _ => {
            return import
                .not_carried(line, "an allowed command does not leave this sandbox, so grant what it needs");
        }
    };
    for words in &rule.commands {
        match commands::target(words, commands::literal) {
            Ok(target) => import.command_rule(line, verdict, &target, &[]),
            Err(why) => {
                let what = commands::describe(&words.join(" "));
                import
                    .permits_more(line, format!("only Codex itself applies the rule on {what}, since {why}"));
            }
        }
    }
}

/// Returns each statement's line and tokens. One that is indented belongs to the statement before it.
fn statements(source: &Source) -> Vec<(usize, Vec<Token<'_>>)> {
    let mut statements = Vec::<(usize, Vec<_>)>::new();
    let mut depth = 0usize;
    for (token, span) in Token::lexer(&source.text).spanned() {
        let token = token.unwrap_or(Token::Other);
        let starts_line =
            source.text.get(..span.start).is_some_and(|before| before.is_empty() || before.ends_with('\n'));
        match statements.last_mut() {
            _ if token == Token::Newline => {}
            Some((_, tokens)) if depth > 0 || !starts_line => tokens.push(token),
            _ => statements.push((source.line(span.start), vec![token])),
        }
        depth = nested(depth, token);
    }
    statements
}

/// Returns the depth of brackets after `token`.
fn nested(depth: usize, token: Token<'_>) -> usize {
    match token {
        Token::Open(_) => depth + 1,
        Token::Close => depth.saturating_sub(1),
        _ => depth,
    }
}

/// Splits at the commas that no bracket encloses.
fn items<'t, 'a>(tokens: &'t [Token<'a>]) -> impl Iterator<Item = &'t [Token<'a>]> {
    let mut depth = 0;
    let is_separator = move |token: &Token<'_>| {
        depth = nested(depth, *token);
        depth == 0 && *token == Token::Comma
    };
    tokens.split(is_separator).filter(|item| !item.is_empty())
}

fn prefix_rule(tokens: &[Token<'_>]) -> Option<PrefixRule> {
    let [Token::Name("prefix_rule"), Token::Open("("), inner @ .., Token::Close] = tokens else {
        return None;
    };
    let mut arguments = HashMap::new();
    for item in items(inner) {
        let [Token::Name(name), Token::Equals, value @ ..] = item else { return None };
        if arguments.insert(*name, value).is_some() {
            return None;
        }
    }
    let decision = arguments.get("decision").map_or(Some("allow".to_owned()), |value| text(value))?;
    let mut commands = vec![Vec::new()];
    for word in items(list(arguments.get("pattern")?)?) {
        let choices: Vec<_> = match list(word) {
            Some(choices) => items(choices).map(text).collect::<Option<_>>()?,
            None => vec![text(word)?],
        };
        if commands.len() * choices.len() > MAX_ALTERNATIVES || commands.first()?.len() == MAX_WORDS {
            return None;
        }
        let extended = commands.iter().flat_map(|start: &Vec<String>| {
            choices.iter().map(move |choice| [&start[..], std::slice::from_ref(choice)].concat())
        });
        commands = extended.collect();
    }
    ["allow", "prompt", "forbidden"].contains(&decision.as_str()).then_some(PrefixRule { decision, commands })
}

fn list<'t, 'a>(tokens: &'t [Token<'a>]) -> Option<&'t [Token<'a>]> {
    if let [Token::Open("["), inner @ .., Token::Close] = tokens { Some(inner) } else { None }
}

/// Returns a string's value. Between double quotes, JSON's escapes are read.
fn text(tokens: &[Token<'_>]) -> Option<String> {
    let [Token::Text(quoted)] = tokens else { return None };
    match quoted.strip_prefix('\'') {
        Some(rest) => rest.strip_suffix('\'').filter(|inner| !inner.contains('\\')).map(str::to_owned),
        None => serde_json::from_str(quoted).ok(),
    }
}

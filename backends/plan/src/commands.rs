//! Defines a plan's rules on commands, and decides a program that is about to run.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Glob, Origin};

/// A `deny command` or an `ask command`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CommandRule {
    pub origin: Origin,
    /// The command waits for approval. Otherwise it is denied.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub asks: bool,
    pub commands: Vec<CommandPattern>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub except: Vec<CommandPattern>,
}

/// A program's name, and words that its arguments hold in this order.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CommandPattern {
    pub program: Glob,
    pub words: Vec<Glob>,
}

/// One name of a program, with the arguments that it gets under that name. Neither need be UTF-8.
#[derive(Clone, Copy)]
pub struct Invocation<'a> {
    pub program: &'a [u8],
    pub arguments: &'a [Vec<u8>],
}

impl CommandPattern {
    fn matches(&self, Invocation { program, arguments }: Invocation<'_>) -> bool {
        let mut rest = arguments.iter();
        self.program.matches(program)
            && self.words.iter().all(|word| rest.any(|argument| word.matches(argument)))
    }
}

impl CommandRule {
    fn covers(&self, invocation: Invocation<'_>) -> bool {
        let any_of = |patterns: &[CommandPattern]| patterns.iter().any(|pattern| pattern.matches(invocation));
        any_of(&self.commands) && !any_of(&self.except)
    }
}

/// Returns the rule that stops a program, with the first of its names that the rule covers. A `deny` of any name
/// beats an `ask`. With `None`, the program may run.
pub fn command_verdict<'r, 'i>(
    rules: &'r [CommandRule],
    invocations: &[Invocation<'i>],
) -> Option<(&'r CommandRule, Invocation<'i>)> {
    let covering =
        rules.iter().filter_map(|rule| Some((rule, *invocations.iter().find(|one| rule.covers(**one))?)));
    covering.min_by_key(|(rule, _)| rule.asks)
}

impl fmt::Display for CommandPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.program)?;
        self.words.iter().try_for_each(|word| write!(f, " \"{word}\""))
    }
}

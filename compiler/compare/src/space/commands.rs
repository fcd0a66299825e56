//! Builds the space of `command`, in which a request is allowed unless a rule stops it.
//!
//! A command line is treated as a path: its first name is the program's, and each argument is one more.

use aee_lang::{CommandLine, CommandPattern, Glob, Kind, Request, Rule, Segment};

use super::{Clause, ClauseRole, PolicyPair, RequestSpace, SpaceKind, not_excepted, roles};
use crate::logic::{
    Assignment, Budget, BudgetExhausted, Formula, Normalization, Pattern, RequestPart, all, names_in, text,
};

pub fn space<'a>(pair: &PolicyPair<'a>, budget: &mut Budget) -> Result<RequestSpace<'a>, BudgetExhausted> {
    let sides = pair.sides(budget, |policy| roles(policy).flat_map(clauses))?;
    let [any_program, no_name] = [2, 1].map(|pieces| {
        matches(&CommandPattern { program: Glob(vec![String::new(); pieces]), words: Vec::new() })
    });
    let space = RequestSpace::new(sides, all([any_program, !no_name]), Box::new(spell));
    Ok(RequestSpace { kind: SpaceKind::Commands, ..space })
}

fn clauses<'a>((rule, kind, role): (&'a Rule, &Kind, ClauseRole)) -> Vec<Clause<'a>> {
    // An `ask` grants nothing here.
    let (Kind::Commands(targets), ClauseRole::Deny | ClauseRole::Ask) = (kind, role) else {
        return Vec::new();
    };
    let outside_exceptions = not_excepted(targets, matches);
    let clause = |(at, target): (usize, &CommandPattern)| {
        let key = target.program.literal().map(|name| format!("{name}/")).unwrap_or_default();
        Clause::new(rule, role, at, key, all([matches(target), outside_exceptions.clone()]))
    };
    targets.list.iter().enumerate().map(clause).collect()
}

fn matches(pattern: &CommandPattern) -> Formula {
    let words = [&pattern.program].into_iter().chain(&pattern.words);
    let segments = Vec::from_iter(words.flat_map(|word| [Segment::Name(word.clone()), Segment::AnyDepth]));
    text(RequestPart::Name, Pattern::new(&segments, Normalization::default()))
}

/// The target's own words are tried first, since the search pads its examples with further arguments.
fn spell(assignment: &Assignment, clause: &Clause<'_>) -> Vec<String> {
    let names = names_in(assignment.text(&RequestPart::Name));
    let mut words = names.iter().filter_map(Segment::literal).map(str::to_owned);
    let found = words.next().map(|program| CommandLine { program, arguments: words.collect() });
    let target = match &clause.rule.kind {
        Kind::Commands(targets) => targets.list.get(clause.target.0).filter(|_| targets.except.is_empty()),
        _ => None,
    };
    let is_found_but_for_padding = |own: &CommandLine| {
        found.as_ref().is_some_and(|found| {
            found.program == own.program
                && found.arguments.split_last().is_some_and(|(_, rest)| rest == own.arguments)
        })
    };
    let own = target.map(CommandPattern::example).filter(is_found_but_for_padding);
    own.into_iter().chain(found).map(|line| Request::Command(line).to_string()).collect()
}

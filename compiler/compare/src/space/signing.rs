//! Builds the space of `git sign`, whose requests differ only in their key.

use aee_lang::{Glob, Kind, Request, Rule};

use super::{Clause, ClauseRole, PolicyPair, RequestSpace, roles};
use crate::logic::{Assignment, Budget, BudgetExhausted, Normalization, Pattern, RequestPart, all, text};

pub fn space<'a>(pair: &PolicyPair<'a>, budget: &mut Budget) -> Result<RequestSpace<'a>, BudgetExhausted> {
    let clauses = |(rule, kind, role): (&'a Rule, &Kind, ClauseRole)| {
        let Kind::Signing(keys) = kind else { return Vec::new() };
        let names = keys.iter().map(|key| Glob(vec![key.identity(pair.places)]));
        let formulas =
            names.map(|name| text(RequestPart::Name, Pattern::like("", &name, Normalization::default())));
        formulas
            .enumerate()
            .map(|(at, formula)| Clause::new(rule, role, at, String::new(), formula))
            .collect()
    };
    let sides = pair.sides(budget, |policy| roles(policy).flat_map(clauses))?;
    Ok(RequestSpace::new(sides, all([]), Box::new(spell)))
}

/// A clause matches one key, so the request is spelt as the clause's rule spells that key.
fn spell(_: &Assignment, clause: &Clause<'_>) -> Vec<String> {
    let Kind::Signing(keys) = &clause.rule.kind else { return Vec::new() };
    Vec::from_iter(keys.get(clause.target.0).map(|key| Request::Sign(key.clone()).to_string()))
}

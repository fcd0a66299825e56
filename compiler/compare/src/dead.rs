//! Finds the targets of rules that no request can ever meet.
//!
//! If the search runs out of budget, it reports nothing for the rules that are left, and never guesses.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use aee_lang::{Effect, Evaluator, Glob, Kind, Places, Policy, Request, Rule, Segment};

use crate::logic::{Budget, BudgetExhausted, solve};
use crate::space::{Clause, ClauseRole, Family, PolicyPair, RequestSpace, SpaceKind};
use crate::{BASE_STEPS, budget};

static EMPTY_POLICY: LazyLock<Policy> = LazyLock::new(Policy::default);

/// A rule with a target that never applies.
pub struct DeadRule<'a> {
    pub rule: &'a Rule,
    /// This is a request that the target names, if there is one.
    pub example: Option<String>,
    /// This rule denies the example.
    pub denial: Option<&'a Rule>,
}

/// Returns the dead rules of the policy's first file. Those of other files may be overruled on purpose. Past
/// the limit on work, the rest are taken to be alive.
pub fn dead_rules<'a>(policy: &'a Policy, places: &'a Places) -> Vec<DeadRule<'a>> {
    let mut budget = budget(&[policy], BASE_STEPS / 10);
    let evaluator = Evaluator::new(policy, places.clone());
    // Verdicts are keyed by the rule's place and its target. One is `None` once the target is known to apply.
    let mut verdicts = BTreeMap::new();
    let mut search = || {
        for space in
            (PolicyPair { policies: [policy, &EMPTY_POLICY], places }).spaces(&Family::ALL, &mut budget)?
        {
            let is_plain =
                matches!(space.kind, SpaceKind::Requests | SpaceKind::Files(_) | SpaceKind::Commands);
            let Some([side, _]) = space.steps.first().filter(|_| is_plain) else { continue };
            let is_checked = |clause: &&Clause<'_>| {
                clause.rule.origin.source == 0
                    && !clause.is_above
                    && (matches!(clause.role, ClauseRole::Grant | ClauseRole::Deny)
                        || space.kind == SpaceKind::Commands)
                    && !matches!(clause.rule.kind, Kind::Route(_))
            };
            for clause in side.clauses.iter().filter(is_checked) {
                // A group of system calls is one target.
                let target =
                    if let Kind::Syscalls { .. } = clause.rule.kind { (0, 0) } else { clause.target };
                let id = (clause.rule.origin.span.start, std::ptr::from_ref(clause.rule), target);
                if !matches!(verdicts.get(&id), Some(None)) && !is_only_implied(clause, &space) {
                    let dead = match check_clause(clause, &space, &mut budget)? {
                        Liveness::Dead { example } => Some(dead_rule(clause.rule, example, &evaluator)),
                        Liveness::Alive => overruled_by_built_in(clause, &space, policy, &evaluator),
                    };
                    verdicts.insert(id, dead);
                }
            }
        }
        Ok::<_, BudgetExhausted>(())
    };
    let _ = search();
    let mut dead: Vec<_> = verdicts.into_values().flatten().collect();
    for rule in policy.rules.iter().filter(|rule| rule.origin.source == 0) {
        let Kind::SetEnv { name, .. } = &rule.kind else { continue };
        let candidate = dead_rule(rule, Some(Request::Env(name.clone()).to_string()), &evaluator);
        if candidate.denial.is_some() {
            dead.push(candidate);
        }
    }
    dead.dedup_by_key(|one| &one.rule.origin);
    dead
}

/// Returns whether the rule only implies the space's action. `allow write` is there for writing, though it
/// also grants reading, so it is checked only for writes.
fn is_only_implied(clause: &Clause<'_>, space: &RequestSpace<'_>) -> bool {
    matches!(&clause.rule.kind, Kind::Files { actions, .. } if !actions.iter().any(|action| space.kind == SpaceKind::Files(*action)))
}

/// Whether a clause applies to any request.
enum Liveness {
    Alive,
    /// The example is a request that the clause names, if there is one.
    Dead {
        example: Option<String>,
    },
}

/// Looks for a request that the clause matches and, unless it is a deny, that no deny stops.
fn check_clause(
    clause: &Clause<'_>,
    space: &RequestSpace<'_>,
    budget: &mut Budget,
) -> Result<Liveness, BudgetExhausted> {
    let near = space.steps.iter().flat_map(|[side, _]| side.overlapping(&clause.key, &clause.name));
    let stops = near.filter(|other| clause.role != ClauseRole::Deny && other.role == ClauseRole::Deny);
    let mut demands: Vec<_> = stops.map(|stop| !stop.formula.clone()).collect();
    if demands.is_empty() && clause.formula.is_plain() && !crate::requests::has_tests(clause.rule) {
        return Ok(Liveness::Alive);
    }
    budget.spend(demands.len())?;
    demands.push(space.domain.clone());
    if solve(&clause.matched(), &demands, budget)?.is_some() {
        return Ok(Liveness::Alive);
    }
    let assignment = solve(&clause.matched(), std::slice::from_ref(&space.domain), budget)?;
    let example = assignment.and_then(|assignment| (space.spell)(&assignment, clause).into_iter().next());
    Ok(Liveness::Dead { example })
}

/// Describes a dead rule, and asks the evaluator which rule denies the example.
fn dead_rule<'a>(rule: &'a Rule, example: Option<String>, evaluator: &Evaluator<'a>) -> DeadRule<'a> {
    let decision =
        example.as_deref().and_then(crate::requests::parse).map(|request| evaluator.decide(&request));
    let denial =
        decision.and_then(|decision| decision.rules.into_iter().find(|rule| rule.effect == Effect::Deny));
    DeadRule { rule, example, denial }
}

/// Reports a grant of a literal path if a built-in deny covers both that path and an ordinary name inside it.
/// Such a deny spares a few odd places, so the search finds the grant alive, but the grant is not meant for
/// those.
fn overruled_by_built_in<'a>(
    clause: &Clause<'a>,
    space: &RequestSpace<'_>,
    policy: &Policy,
    evaluator: &Evaluator<'a>,
) -> Option<DeadRule<'a>> {
    let (Kind::Files { paths, .. }, ClauseRole::Grant, SpaceKind::Files(action)) =
        (&clause.rule.kind, clause.role, space.kind)
    else {
        return None;
    };
    let path = paths.list.get(clause.target.0).filter(|path| path.is_literal())?;
    let denial = |path| {
        let decision = evaluator.decide(&Request::File(action, path));
        decision
            .rules
            .into_iter()
            .find(|rule| rule.effect == Effect::Deny && policy.modules.contains_key(&rule.origin.source))
    };
    let mut inside = path.clone();
    inside.segments.push(Segment::Name(Glob(vec!["example".to_owned()])));
    let denial = denial(path.clone()).filter(|_| denial(inside).is_some())?;
    Some(DeadRule {
        rule: clause.rule,
        example: Some(Request::File(action, path.clone()).to_string()),
        denial: Some(denial),
    })
}

//! Finds the sets of labels that a sandbox can come to hold, and the grants that stay open under each.
//!
//! The sources are put among a policy's rules as denies, so that each becomes a clause. Here they stop nothing, and
//! only say which labels a request gives.

use std::collections::{BTreeMap, BTreeSet};

use aee_lang::{FileAction, Labels, Places, Policy, Rule};

use crate::logic::{Budget, BudgetExhausted, all, any, solve};
use crate::space::{Clause, ClauseRole, PolicyPair, RequestSpace, SpaceKind};

/// A search gives up once it has found this many states.
const MAX_STATES: usize = 1024;

/// The labels that each of two policies has after the same requests.
#[derive(Clone, Default)]
pub struct LabelState {
    pub held: [Labels; 2],
    /// The shortest sequence of allowed requests that leads here.
    pub steps: Vec<String>,
}

/// A policy, and those of its sources whose labels a search follows.
pub struct Followed<'a> {
    pub policy: &'a Policy,
    pub sources: Vec<&'a Rule>,
}

impl<'a> Followed<'a> {
    /// Follows the labels that some rule waits for, and those in `more`.
    pub fn new(policy: &'a Policy, more: &Labels) -> Self {
        let awaited = policy.awaited_labels();
        let matters =
            |rule: &&Rule| rule.label.iter().any(|label| awaited.contains(label) || more.contains(label));
        Self { policy, sources: policy.label_sources.iter().filter(matters).collect() }
    }

    /// Returns the rules that apply under `held`, and the sources of the other labels.
    fn rules(&self, held: &Labels) -> Vec<Rule> {
        let unheld =
            self.sources.iter().copied().filter(|rule| rule.label.iter().any(|label| !held.contains(label)));
        self.policy.holding(held).rules.iter().chain(unheld).cloned().collect()
    }
}

fn bare_policy(rules: Vec<Rule>) -> Policy {
    let mut policy = Policy::default();
    policy.rules = rules;
    policy
}

/// Returns each state that the requests which all of `policies` allow can reach, the nearest first. There are one
/// or two policies.
pub fn reachable(
    policies: &[Followed<'_>],
    places: &Places,
    budget: &mut Budget,
) -> Result<Vec<LabelState>, BudgetExhausted> {
    let mut states = vec![LabelState::default()];
    let mut known = BTreeSet::from([LabelState::default().held]);
    let mut next = 0;
    while let Some(LabelState { held, steps }) = states.get(next).cloned() {
        next += 1;
        let mut sides = policies.iter().zip(&held).map(|(one, held)| bare_policy(one.rules(held)));
        let sides = [(); 2].map(|()| sides.next().unwrap_or_default());
        if sides.iter().flat_map(|side| &side.rules).all(|rule| rule.label.is_none()) {
            continue;
        }
        let spaces = PolicyPair { policies: sides.each_ref(), places }.spaces(budget)?;
        // What may be written or run may be read, and gives the same labels then.
        let delivers = |space: &&RequestSpace<'_>| {
            matches!(
                space.kind,
                SpaceKind::Requests | SpaceKind::Resolved | SpaceKind::Files(FileAction::Read)
            )
        };
        for space in spaces.iter().filter(delivers) {
            let clauses = space.steps.iter().flatten().flat_map(|side| &side.clauses);
            for seed in clauses.filter(|clause| clause.rule.label.is_some()) {
                for (request, gained) in gains(seed, space, policies.len(), budget)? {
                    let mut held = held.clone();
                    for (side, label) in gained {
                        if let Some(labels) = held.get_mut(side) {
                            labels.insert(label.to_owned());
                        }
                    }
                    if known.insert(held.clone()) {
                        states.push(LabelState { held, steps: [&steps[..], &[request]].concat() });
                    }
                }
                if states.len() > MAX_STATES {
                    return Err(BudgetExhausted);
                }
            }
        }
    }
    Ok(states)
}

/// A label of the policy on this side.
type SideLabel<'a> = (usize, &'a str);

/// Returns one allowed request for each combination of labels that the requests of the source `seed` can give.
fn gains<'a>(
    seed: &Clause<'a>,
    space: &RequestSpace<'a>,
    sides: usize,
    budget: &mut Budget,
) -> Result<Vec<(String, Vec<SideLabel<'a>>)>, BudgetExhausted> {
    let mut demands = vec![space.domain.clone()];
    let mut gives = Vec::new();
    for side in 0..sides {
        for step in space.steps.iter().filter_map(|step| step.get(side)) {
            let near =
                || step.overlapping(&seed.key, &seed.name).filter(|clause| clause.rule.label.is_none());
            demands.push(any(near().filter(|clause| clause.role == ClauseRole::Grant).map(Clause::matched)));
            demands.extend(
                near().filter(|clause| clause.role == ClauseRole::Deny).map(|deny| !deny.formula.clone()),
            );
        }
        gives.extend(space.giving(seed, side).into_iter().map(|(label, formula)| ((side, label), formula)));
    }
    budget.spend(demands.len())?;
    let mut found = Vec::new();
    while let Some(assignment) = solve(&seed.matched(), &demands, budget)? {
        let (given, spared): (Vec<_>, Vec<_>) =
            gives.iter().partition(|(_, formula)| formula.holds(&assignment, budget));
        let request = (space.spell)(&assignment, seed).into_iter().next().unwrap_or_default();
        found.push((request, given.iter().map(|(label, _)| *label).collect()));
        let [given, spared] =
            [given, spared].map(|list| list.into_iter().map(|(_, formula)| formula.clone()));
        demands.push(!all(given.chain(spared.map(|formula| !formula))));
    }
    Ok(found)
}

/// One target of an `allow` or an `ask`, through which some request still passes.
pub struct OpenGrant {
    /// The rule's index among those of `policy.holding(held)`.
    pub rule: usize,
    pub target: usize,
    pub example: String,
    /// Each such request waits for approval.
    pub asks: bool,
}

/// Returns the grants that are open to a sandbox with the labels `held`.
pub fn open_grants(
    policy: &Policy,
    held: &Labels,
    places: &Places,
    budget: &mut Budget,
) -> Result<Vec<OpenGrant>, BudgetExhausted> {
    let policy = policy.anticipating(held);
    let positions = BTreeMap::from_iter(policy.rules.iter().map(std::ptr::from_ref).zip(0..));
    let mut open = BTreeMap::new();
    for space in (PolicyPair { policies: [policy, &Policy::default()], places }).resolved_spaces(budget)? {
        let sends = matches!(
            space.kind,
            SpaceKind::Requests | SpaceKind::Files(FileAction::Write | FileAction::Socket)
        );
        let Some([last, _]) = space.steps.last().filter(|_| sends) else { continue };
        for seed in last.clauses.iter().filter(|clause| clause.role == ClauseRole::Grant && !clause.is_above)
        {
            let Some(&rule) = positions.get(&std::ptr::from_ref(seed.rule)) else { continue };
            let target = seed.target.0;
            let is_unasked = |known: &OpenGrant| !known.asks;
            if open.get(&(rule, target)).is_some_and(is_unasked) {
                continue;
            }
            for asks in [false, true] {
                let near = space.steps.iter().flat_map(|[side, _]| side.overlapping(&seed.key, &seed.name));
                let stops = near.filter(|clause| {
                    clause.role == ClauseRole::Deny || (clause.role == ClauseRole::Ask && !asks)
                });
                let demands =
                    Vec::from_iter(stops.map(|stop| !stop.formula.clone()).chain([space.domain.clone()]));
                budget.spend(demands.len())?;
                if let Some(assignment) = solve(&seed.matched(), &demands, budget)? {
                    let example = (space.spell)(&assignment, seed).into_iter().next().unwrap_or_default();
                    open.insert((rule, target), OpenGrant { rule, target, example, asks });
                    break;
                }
            }
        }
    }
    Ok(open.into_values().collect())
}

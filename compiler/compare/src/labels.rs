//! Finds the sets of labels that a sandbox can come to hold, and the grants that stay open under each.
//!
//! The sources are put among a policy's rules as denies, so that each becomes a clause. Here they stop nothing, and
//! only say which labels a request gives.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use aee_lang::{FileAction, Labels, Places, Policy, Rule};

use crate::logic::{Budget, BudgetExhausted, all, any, solve};
use crate::space::{Clause, ClauseRole, Family, PolicyPair, RequestSpace, SpaceKind};

/// A search gives up once it has found this many states.
const MAX_STATES: usize = 1 << 14;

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

    /// Returns the rules that apply under `held`, and the sources.
    fn with_sources(&self, held: &Labels) -> Policy {
        let mut policy = Policy::default();
        policy.rules =
            self.policy.holding(held).rules.iter().chain(self.sources.iter().copied()).cloned().collect();
        policy
    }
}

/// An allowed request, and the labels that it gives under each policy.
type Step = (String, [Labels; 2]);

/// Returns each state that the requests which all of `policies` allow can reach, the nearest first. There are one
/// or two policies.
pub fn reachable(
    policies: &[Followed<'_>],
    places: &Places,
    budget: &mut Budget,
) -> Result<Vec<LabelState>, BudgetExhausted> {
    let sources = || policies.iter().flat_map(|one| &one.sources);
    let has_sources = |family: &Family| sources().any(|rule| Family::of(rule) == *family);
    let families = Vec::from_iter(Family::ALL.into_iter().filter(has_sources));
    let mut states = vec![LabelState::default()];
    let mut known = BTreeSet::from([LabelState::default().held]);
    let mut possible = HashMap::new();
    let mut next = 0;
    while let Some(LabelState { held, steps }) = states.get(next).cloned() {
        next += 1;
        for &family in &families {
            let awaited = policies.iter().zip(&held).map(|(one, held)| family.awaited(one.policy, held));
            let possible = match possible.entry((family, Vec::from_iter(awaited))) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(possible_steps(policies, &held, family, places, budget)?),
            };
            budget.spend(possible.len())?;
            for (request, gained) in possible {
                let held = [&held[0] | &gained[0], &held[1] | &gained[1]];
                if known.insert(held.clone()) {
                    states
                        .push(LabelState { held, steps: steps.iter().chain([&*request]).cloned().collect() });
                }
            }
        }
        if states.len() > MAX_STATES {
            return Err(BudgetExhausted);
        }
    }
    Ok(states)
}

/// Returns a request of `family` for each combination of labels that a sandbox with the labels `held` can be given.
fn possible_steps(
    policies: &[Followed<'_>],
    held: &[Labels; 2],
    family: Family,
    places: &Places,
    budget: &mut Budget,
) -> Result<Vec<Step>, BudgetExhausted> {
    let mut sides = policies.iter().zip(held).map(|(one, held)| one.with_sources(held));
    let sides = [(); 2].map(|()| sides.next().unwrap_or_default());
    let spaces = PolicyPair { policies: sides.each_ref(), places }.spaces(&[family], budget)?;
    // What may be written or run may be read, and gives the same labels then.
    let delivers = |space: &&RequestSpace<'_>| {
        matches!(space.kind, SpaceKind::Requests | SpaceKind::Resolved | SpaceKind::Files(FileAction::Read))
    };
    let mut found = Vec::new();
    for space in spaces.iter().filter(delivers) {
        let clauses = space.steps.iter().flatten().flat_map(|side| &side.clauses);
        for seed in clauses.filter(|clause| clause.rule.label.is_some()) {
            for (request, gained) in gains(seed, space, policies.len(), budget)? {
                let of_side = |side| {
                    gained
                        .iter()
                        .filter(|(own, _)| *own == side)
                        .map(|(_, label)| (*label).to_owned())
                        .collect()
                };
                found.push((request, [0, 1].map(of_side)));
            }
        }
    }
    Ok(found)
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
    for space in (PolicyPair { policies: [policy, &Policy::default()], places })
        .resolved_spaces(&Family::ALL, budget)?
    {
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

//! Turns each kind of request into a space, and each target of a rule into a clause: a formula over that
//! space.
//!
//! Clauses are indexed by a key, so that a search looks only at those that can overlap its seed.

mod commands;
mod condition;
mod files;
mod latent;
mod network;
mod plain;
mod signing;
mod web;

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Bound;

use aee_lang::{Effect, FileAction, Kind, Labels, Places, Policy, Rule, SecretSource, Targets};
use foldhash::HashMap;
use foldhash::fast::FixedState;

use crate::logic::{Assignment, Budget, BudgetExhausted, Formula, all};

/// Building and keeping one clause costs this many steps of the budget.
const CLAUSE_COST: usize = 100;

/// What a clause does to the requests that it matches.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ClauseRole {
    Grant,
    Deny,
    /// This is the half of an `ask` that makes a request wait. Its other half is a `Grant`.
    Ask,
    /// The clause matches the requests that a route takes elsewhere.
    Divert,
}

/// One target of one rule.
#[derive(Clone)]
pub struct Clause<'a> {
    pub rule: &'a Rule,
    /// These indexes of a target and a name tell the rule's clauses apart, and are the same in every space.
    pub target: (usize, usize),
    pub role: ClauseRole,
    /// The rule is of a layer above, such as `connect` for a `git push`.
    pub is_above: bool,
    /// Two clauses have a request in common only if one's key starts the other's. A key is empty, or ends in
    /// `.` or `/`.
    pub key: String,
    /// Two clauses have a request in common only if one's name starts the other's.
    pub name: String,
    pub formula: Formula,
    /// This is also true of every request that the clause matches.
    pub implies: Option<Formula>,
    /// The rule's `with` attaches the secret from this source.
    pub secret: Option<&'a [SecretSource]>,
}

impl<'a> Clause<'a> {
    fn new(rule: &'a Rule, role: ClauseRole, target: usize, key: String, formula: Formula) -> Self {
        Self {
            rule,
            target: (target, 0),
            role,
            is_above: false,
            key,
            name: String::new(),
            formula,
            implies: None,
            secret: None,
        }
    }

    /// Returns all that is true of a request that the clause matches.
    pub fn matched(&self) -> Formula {
        all([self.formula.clone()].into_iter().chain(self.implies.clone()))
    }

    fn fingerprint(&self) -> u64 {
        FixedState::default().hash_one((&self.key, &self.formula))
    }
}

/// One policy's clauses in one space.
pub struct PolicyClauses<'a> {
    pub clauses: Vec<Clause<'a>>,
    index: BTreeMap<String, BTreeMap<String, Vec<usize>>>,
    duplicates: HashMap<u64, Vec<usize>>,
}

impl<'a> PolicyClauses<'a> {
    fn new(
        clauses: impl IntoIterator<Item = Clause<'a>>,
        budget: &mut Budget,
    ) -> Result<Self, BudgetExhausted> {
        let mut side = Self { clauses: Vec::new(), index: BTreeMap::new(), duplicates: HashMap::default() };
        side.add(clauses, budget).map(|()| side)
    }

    fn add(
        &mut self,
        clauses: impl IntoIterator<Item = Clause<'a>>,
        budget: &mut Budget,
    ) -> Result<(), BudgetExhausted> {
        for (position, clause) in (self.clauses.len()..).zip(clauses) {
            budget.spend(CLAUSE_COST)?;
            self.index
                .entry(clause.key.clone())
                .or_default()
                .entry(clause.name.clone())
                .or_default()
                .push(position);
            self.duplicates.entry(clause.fingerprint()).or_default().push(position);
            self.clauses.push(clause);
        }
        Ok(())
    }

    /// Returns the clauses that have the same key and formula as `clause`.
    pub fn duplicates(&self, clause: &Clause<'_>) -> impl Iterator<Item = &Clause<'a>> {
        let positions = self.duplicates.get(&clause.fingerprint()).into_iter().flatten();
        let alike = positions.filter_map(|at| self.clauses.get(*at));
        alike.filter(|other| other.key == clause.key && other.formula == clause.formula)
    }

    /// Returns the clauses that may share a request with this key and name. It may return too many, and never
    /// too few.
    pub fn overlapping<'s>(&'s self, key: &'s str, name: &'s str) -> impl Iterator<Item = &'s Clause<'a>> {
        let starts = key.match_indices(['.', '/']).map(|(at, _)| at + 1);
        let above = [0].into_iter().chain(starts).filter_map(|end| self.index.get(key.get(..end)?));
        let after = self.index.range::<str, _>((Bound::Excluded(key), Bound::Unbounded));
        let below = after.take_while(move |(other, _)| other.starts_with(key)).map(|(_, names)| names);
        let named = above.chain(below).flat_map(move |names| {
            let shorter = (0..name.len()).filter_map(|end| names.get(name.get(..end)?));
            let rest = names.range::<str, _>((Bound::Included(name), Bound::Unbounded));
            shorter.chain(
                rest.take_while(move |(other, _)| other.starts_with(name)).map(|(_, positions)| positions),
            )
        });
        named.flatten().filter_map(|at| self.clauses.get(*at))
    }
}

/// Returns the phrases that may stand for a request, the most exact first.
type PhraseWriter<'a> = Box<dyn Fn(&Assignment, &Clause<'_>) -> Vec<String> + 'a>;

/// One kind of request, with both policies' clauses on it.
pub struct RequestSpace<'a> {
    /// For each step of a request, this has each policy's clauses. All of a request's steps must pass.
    pub steps: Vec<[PolicyClauses<'a>; 2]>,
    /// Every request in the space satisfies this.
    pub domain: Formula,
    pub spell: PhraseWriter<'a>,
    pub kind: SpaceKind,
}

/// What the requests of a space are.
#[derive(Clone, Copy, PartialEq)]
pub enum SpaceKind {
    Requests,
    Files(FileAction),
    /// They are downloads from the hosts that `files` names.
    Downloads,
    /// They are HTTP requests that a service takes besides those that its phrase stands for.
    Beside,
    /// They are connections to a name, with the address that it resolves to.
    Resolved,
    /// They are starts of programs, which need no grant.
    Commands,
}

impl<'a> RequestSpace<'a> {
    fn new(sides: [PolicyClauses<'a>; 2], domain: Formula, spell: PhraseWriter<'a>) -> Self {
        Self { steps: vec![sides], domain, spell, kind: SpaceKind::Requests }
    }
}

/// A group of spaces that no rule with `after` reaches out of. So a label changes only the families whose rules wait
/// for it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Family {
    Files,
    Network,
    Others,
}

impl Family {
    pub const ALL: [Self; 3] = [Self::Files, Self::Network, Self::Others];

    pub fn of(rule: &Rule) -> Self {
        match rule.kind {
            Kind::Files { .. } | Kind::HarmfulWrites(_) => Self::Files,
            Kind::Connect { .. } | Kind::Web(_) | Kind::Stdio(..) => Self::Network,
            _ => Self::Others,
        }
    }

    /// Returns those of the labels `held` that a rule of this family waits for.
    pub fn awaited(self, policy: &Policy, held: &Labels) -> Labels {
        let own = policy.conditional.iter().filter(|rule| Self::of(rule) == self);
        own.flat_map(|rule| rule.after.intersection(held).cloned()).collect()
    }
}

/// The narrower policy and the wider one, and the places that their anchors stand for.
pub struct PolicyPair<'a> {
    pub policies: [&'a Policy; 2],
    pub places: &'a Places,
}

impl<'a> PolicyPair<'a> {
    /// Builds every space of these families. Of several spaces that a rule bears on, the one that says most about it
    /// comes first.
    pub fn spaces(
        &self,
        families: &[Family],
        budget: &mut Budget,
    ) -> Result<Vec<RequestSpace<'a>>, BudgetExhausted> {
        let mut spaces = Vec::new();
        if families.contains(&Family::Files) {
            spaces.extend(files::spaces(self, budget)?);
        }
        if families.contains(&Family::Network) {
            spaces.extend(network::spaces(self, budget)?);
            spaces.extend(web::spaces(self, budget)?);
        }
        if families.contains(&Family::Others) {
            spaces.extend(plain::spaces(self, budget)?);
            spaces.push(signing::space(self, budget)?);
            spaces.push(commands::space(self, budget)?);
        }
        if families.contains(&Family::Network) {
            spaces.extend(network::resolved(self, budget)?);
        }
        Ok(spaces)
    }

    /// Builds those spaces for two policies that `Policy::anticipating` has made.
    pub fn resolved_spaces(
        &self,
        families: &[Family],
        budget: &mut Budget,
    ) -> Result<Vec<RequestSpace<'a>>, BudgetExhausted> {
        self.spaces(families, budget)?
            .into_iter()
            .map(|space| space.with_latent_rules_resolved(budget))
            .collect()
    }

    fn sides<C: IntoIterator<Item = Clause<'a>>>(
        &self,
        budget: &mut Budget,
        clauses: impl Fn(&'a Policy) -> C,
    ) -> Result<[PolicyClauses<'a>; 2], BudgetExhausted> {
        let [one, other] = self.policies.map(|policy| PolicyClauses::new(clauses(policy), budget));
        Ok([one?, other?])
    }
}

/// Returns each rule once for each of its roles. An `ask` has two.
fn roles(policy: &Policy) -> impl Iterator<Item = (&Rule, &Kind, ClauseRole)> {
    policy.rules.iter().flat_map(|rule| {
        let first = if rule.effect == Effect::Allow { ClauseRole::Grant } else { ClauseRole::Deny };
        [first]
            .into_iter()
            .chain(rule.asks.then_some(ClauseRole::Ask))
            .map(move |role| (rule, &rule.kind, role))
    })
}

/// Returns the formula that no target of the `except` matches.
fn not_excepted<T>(targets: &Targets<T>, matches: impl Fn(&T) -> Formula) -> Formula {
    all(targets.except.iter().map(|target| !matches(target)))
}

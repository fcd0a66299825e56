//! Searches each space for requests that the wider policy restricts less than the narrower one.
//!
//! Such a request matches a grant that only the wider policy has, or a restriction that only the narrower one
//! has. So each search starts from one of those, its seed, and the rules that both have cost nothing.

use std::collections::BTreeMap;

use aee_lang::{Decision, Effect, Evaluator, FileAction, Kind, Name, Request, Rule, Service, Source, Unless};
use foldhash::HashSet;

use crate::logic::{
    Assignment, Atom, AttributeFacet, Budget, BudgetExhausted, Formula, Normalization, Pattern, RequestPart,
    all, any, atom, flag, names_in, solve, text,
};
use crate::space::{Clause, ClauseRole, PolicyClauses, RequestSpace, SpaceKind};
use crate::{MAX_FOUND, Widening, WideningKind};

const KINDS_OF_WRITE: [Unless; 3] = [Unless::New, Unless::Harmless, Unless::Committed];

/// The state of one comparison. In each pair here, the narrower policy's item is first.
pub struct WideningSearch<'a, 'e> {
    evaluators: &'e [Evaluator<'a>; 2],
    /// The narrower policy has `limit tokens`.
    counts_tokens: bool,
    budget: Budget,
    /// These targets already have a widening. Each is identified by its rule's address.
    reported: HashSet<(*const Rule, (usize, usize))>,
    found: Vec<Widening<'a>>,
}

impl<'a, 'e> WideningSearch<'a, 'e> {
    pub fn new(evaluators: &'e [Evaluator<'a>; 2], counts_tokens: bool, budget: Budget) -> Self {
        Self { evaluators, counts_tokens, budget, reported: HashSet::default(), found: Vec::new() }
    }

    /// Searches from each seed in turn, until the budget is spent or more than [`MAX_FOUND`] widenings are
    /// found.
    pub fn run(&mut self, spaces: &[RequestSpace<'a>]) -> Vec<Widening<'a>> {
        for space in spaces {
            for [narrow, wide] in &space.steps {
                let grants = wide.clauses.iter().filter(|one| one.role == ClauseRole::Grant && !one.is_above);
                for (seed, is_wide) in
                    grants.map(|one| (one, true)).chain(narrow.clauses.iter().map(|one| (one, false)))
                {
                    let kinds = self.possible_kinds(seed, is_wide, space.kind);
                    if self.search_from(&kinds, seed, space, [narrow, wide]).is_err() {
                        let wider = is_wide.then_some(seed.rule);
                        let narrower = (!is_wide).then_some(seed.rule);
                        self.found.push(Widening::setting(
                            WideningKind::TooComplex,
                            String::new(),
                            wider,
                            narrower,
                        ));
                        return self.finish();
                    }
                    if self.found.len() > MAX_FOUND {
                        self.found.truncate(MAX_FOUND);
                        self.found.push(Widening::setting(WideningKind::Others, String::new(), None, None));
                        return self.finish();
                    }
                }
            }
        }
        self.finish()
    }

    /// Returns the kinds of widening that a clause could cause, the gravest first.
    fn possible_kinds(&self, seed: &Clause<'_>, is_wide: bool, space_kind: SpaceKind) -> Vec<WideningKind> {
        let each = match (space_kind, seed.role) {
            (SpaceKind::Resolved, role) => {
                [(role != ClauseRole::Grant).then_some(WideningKind::Resolved), None, None]
            }
            (SpaceKind::Beside, role) => {
                [(is_wide || role == ClauseRole::Deny).then_some(WideningKind::Allowed), None, None]
            }
            (_, ClauseRole::Grant) if is_wide => [
                Some(WideningKind::Allowed),
                seed.secret.map(|_| WideningKind::SecretSent),
                seed.rule.trusted.then_some(WideningKind::Trusted),
            ],
            (_, ClauseRole::Grant) => [
                seed.secret
                    .filter(|_| matches!(seed.rule.kind, Kind::Web(_)))
                    .map(|_| WideningKind::AnyCredential),
                (self.counts_tokens && is_on_models(seed)).then_some(WideningKind::Uncounted),
                None,
            ],
            (_, ClauseRole::Deny) => {
                [Some(WideningKind::Allowed), (!seed.rule.optional).then_some(WideningKind::Optional), None]
            }
            // Where such a rule is not enforced, the command runs unasked.
            (SpaceKind::Commands, ClauseRole::Ask) => {
                [Some(WideningKind::Unasked), (!seed.rule.optional).then_some(WideningKind::Optional), None]
            }
            (_, ClauseRole::Ask) => [Some(WideningKind::Unasked), None, None],
            (_, ClauseRole::Divert) => [Some(WideningKind::Diverted), None, None],
        };
        each.into_iter().flatten().collect()
    }

    /// Leaves out a request that was found twice, and a path that lies under one found for the same grant.
    fn finish(&mut self) -> Vec<Widening<'a>> {
        let mut found = std::mem::take(&mut self.found);
        let rule = |one: &Widening<'_>| (one.kind, one.wider.map(std::ptr::from_ref));
        let paths: HashSet<_> = found.iter().map(|one| (rule(one), one.subject.clone())).collect();
        let mut seen = HashSet::default();
        found.retain(|one| {
            let is_path = one.narrower.is_some_and(|rule| matches!(rule.kind, Kind::Files { .. }));
            let mut above = one.subject.match_indices('/').filter_map(|(end, _)| one.subject.get(..end));
            !(is_path && above.any(|path| paths.contains(&(rule(one), format!("{path}\"")))))
                && seen.insert((one.kind, one.subject.clone()))
        });
        found
    }

    /// Records a widening of the first of `kinds` for which some request that matches `seed` shows one.
    fn search_from(
        &mut self,
        kinds: &[WideningKind],
        seed: &Clause<'a>,
        space: &RequestSpace<'a>,
        [narrow, wide]: [&PolicyClauses<'a>; 2],
    ) -> Result<(), BudgetExhausted> {
        let id = (std::ptr::from_ref(seed.rule), seed.target);
        // Whatever may be written may be read, so a `deny read` that is gone shows there.
        let denies_reading =
            matches!(&seed.rule.kind, Kind::Files { actions, .. } if actions.contains(&FileAction::Read));
        if seed.role == ClauseRole::Deny && denies_reading && space.kind != SpaceKind::Files(FileAction::Read)
        {
            return Ok(());
        }
        for &kind in kinds {
            let is_grant =
                matches!(kind, WideningKind::Allowed | WideningKind::SecretSent | WideningKind::Trusted)
                    && seed.role == ClauseRole::Grant;
            let other = if is_grant { narrow } else { wide };
            let cancels = |clause: &&Clause<'_>| cancels(kind, seed, clause);
            if self.reported.contains(&id) || other.duplicates(seed).any(|twin| cancels(&twin)) {
                continue;
            }
            let mut demands = vec![space.domain.clone()];
            demands.extend(
                other.overlapping(&seed.key, &seed.name).filter(cancels).map(|one| !one.formula.clone()),
            );
            // An `except` on addresses stops only what no other grant lets through.
            if kind == WideningKind::Resolved && seed.role == ClauseRole::Ask {
                let others = narrow.overlapping(&seed.key, "").filter(|one| one.role == ClauseRole::Grant);
                demands.push(!any(others.map(Clause::matched)));
            }
            for [_, side] in &space.steps {
                let is_granted = space.kind == SpaceKind::Commands || (is_grant && std::ptr::eq(side, wide));
                demand_permitted(side, kind, seed, is_granted, &mut demands);
            }
            self.budget.spend(demands.len())?;
            let Some(mut assignment) = solve(&seed.matched(), &demands, &mut self.budget)? else { continue };
            // An ordinary write says more than one that an `unless` lets through, an old version more than a
            // new one, and a package more than what it needs. So those are looked for first.
            let mut ordinary = Vec::from(KINDS_OF_WRITE.map(|write| flag(RequestPart::Write(write), false)));
            ordinary.push(atom(RequestPart::Freshness, Atom::Between(0, 0)));
            ordinary.push(!text(RequestPart::NeededBy, Pattern::written("/*/**", Normalization::default())));
            if !all(ordinary.clone()).holds(&assignment, &mut self.budget)
                && let Some(plain) =
                    solve(&all(ordinary.into_iter().chain([seed.matched()])), &demands, &mut self.budget)?
            {
                assignment = plain;
            }
            let mut widening = self.best_widening(kind, seed, space, &assignment, &demands, is_grant)?;
            let mut grants =
                wide.overlapping(&seed.key, &seed.name).filter(|clause| clause.role == ClauseRole::Grant);
            if widening.wider.is_none() {
                widening.wider =
                    grants.find(|one| one.formula.holds(&assignment, &mut self.budget)).map(|one| one.rule);
            }
            self.reported.insert(id);
            self.found.push(widening);
        }
        Ok(())
    }

    /// Confirms `assignment`, and tries again with a request that also gives a value to everything that
    /// nearby conditions test. The second is preferred, unless only the first is confirmed.
    fn best_widening(
        &mut self,
        kind: WideningKind,
        seed: &Clause<'a>,
        space: &RequestSpace<'a>,
        assignment: &Assignment,
        demands: &[Formula],
        is_grant: bool,
    ) -> Result<Widening<'a>, BudgetExhausted> {
        let mut widening = self.confirm(kind, seed, space, assignment, is_grant);
        let near = space.steps.iter().flatten().flat_map(|side| side.overlapping(&seed.key, &seed.name));
        let given =
            present_values(near.filter(|clause| has_tests(clause.rule)).map(|clause| &clause.formula));
        if !given.is_empty()
            && let Some(fuller) =
                solve(&all([seed.matched()].into_iter().chain(given)), demands, &mut self.budget)?
        {
            let exact = self.confirm(kind, seed, space, &fuller, is_grant);
            widening = if exact.confirmed || !widening.confirmed { exact } else { widening };
        }
        Ok(widening)
    }

    /// Spells the request as a phrase, and puts that to both evaluators as `aeepc explain` would.
    fn confirm(
        &self,
        kind: WideningKind,
        seed: &Clause<'a>,
        space: &RequestSpace<'a>,
        assignment: &Assignment,
        is_grant: bool,
    ) -> Widening<'a> {
        let kind = refine_kind(kind, seed, space.kind, assignment);
        let wider = is_grant.then_some(seed.rule);
        let narrower = (!is_grant).then_some(seed.rule);
        let mut phrases = (space.spell)(assignment, seed);
        let mut best = None;
        if kind == WideningKind::Needed {
            let needing = Name(names_in(assignment.text(&RequestPart::NeededBy)));
            let registry = phrases.last().map_or("", String::as_str);
            phrases = vec![format!("{registry} packages {needing} transitive")];
        }
        for phrase in phrases.iter().filter(|_| !matches!(kind, WideningKind::Routed | WideningKind::Needed))
        {
            let Some(request) = parse(phrase) else { continue };
            let [old, new] = self.evaluators.each_ref().map(|evaluator| evaluator.decide(&request));
            let confirmed = match kind {
                WideningKind::Allowed => {
                    // Only the shim reads a lockfile, and no lockfile pins everything.
                    let is_locked = |rule: &&Rule| !rule.locked().is_empty();
                    new.effect == Effect::Allow
                        && old.effect == Effect::Deny
                        && (!old.varies || old.rules.iter().any(is_locked))
                }
                WideningKind::Unasked => new.verdict() == "allow" && old.verdict() != "allow",
                WideningKind::Excused(_) => false,
                _ => new.effect == Effect::Allow,
            };
            let rank = (confirmed, confirmed && !old.varies);
            if best.as_ref().is_none_or(|(best, _)| rank > *best) {
                let deciding = |decision: &Decision<'a>, effect| {
                    decision.rules.iter().copied().find(|rule| rule.effect == effect)
                };
                let wider = wider.or(deciding(&new, Effect::Allow));
                let narrower = narrower.or(deciding(&old, Effect::Deny));
                let verdicts = Some([old.verdict(), new.verdict()]);
                best = Some((
                    rank,
                    Widening {
                        kind,
                        subject: phrase.clone(),
                        confirmed,
                        verdicts,
                        wider,
                        narrower,
                        steps: Vec::new(),
                    },
                ));
            }
            if rank == (true, true) {
                break;
            }
        }
        phrases.truncate(1);
        best.map_or_else(
            || Widening::setting(kind, phrases.concat(), wider, narrower),
            |(_, widening)| widening,
        )
    }
}

/// Replaces `Allowed` with a more exact kind, where the seed, the space or the request shows one.
fn refine_kind(
    kind: WideningKind,
    seed: &Clause<'_>,
    space_kind: SpaceKind,
    assignment: &Assignment,
) -> WideningKind {
    match kind {
        WideningKind::Allowed if matches!(seed.rule.kind, Kind::HarmfulWrites(_)) => WideningKind::Harmful,
        WideningKind::Allowed
            if let Some(write) = KINDS_OF_WRITE
                .into_iter()
                .find(|write| assignment.number(&RequestPart::Write(*write)) == 1) =>
        {
            WideningKind::Excused(write)
        }
        WideningKind::Allowed if assignment.number(&RequestPart::Freshness) != 0 => WideningKind::Newer,
        WideningKind::Allowed if needs_transitive(seed, assignment) => WideningKind::Needed,
        WideningKind::Allowed if assignment.number(&RequestPart::Routed) == 1 => WideningKind::Routed,
        WideningKind::Allowed if space_kind == SpaceKind::Downloads => WideningKind::Downloads,
        WideningKind::Allowed if space_kind == SpaceKind::Beside => WideningKind::Beside,
        other => other,
    }
}

/// Whether the request is allowed as something that a package of a `transitive` rule needs.
fn needs_transitive(seed: &Clause<'_>, assignment: &Assignment) -> bool {
    matches!(&seed.rule.kind, Kind::Web(web) if web.transitive)
        && !assignment.text(&RequestPart::NeededBy).is_empty()
}

/// Parses a request's phrase, such as `read "./a"`.
pub fn parse(phrase: &str) -> Option<Request> {
    aee_lang::request(&Source::new("", phrase)).ok()?.pop()
}

fn is_on_models(clause: &Clause<'_>) -> bool {
    matches!(&clause.rule.kind, Kind::Web(web) if web.service == Service::Model)
}

/// Returns whether a clause of the other policy does what `seed` does, wherever both match.
fn cancels(kind: WideningKind, seed: &Clause<'_>, other: &Clause<'_>) -> bool {
    let grants = other.role == ClauseRole::Grant;
    match (kind, &seed.rule.kind, &other.rule.kind) {
        (WideningKind::Allowed, ..) => other.role == seed.role,
        // The narrower policy must send whichever source the wider one's secret may come from.
        (WideningKind::SecretSent, ..) => {
            let sources = seed.secret.zip(other.secret);
            grants && sources.is_some_and(|(ours, theirs)| ours.iter().all(|source| theirs.contains(source)))
        }
        (WideningKind::Trusted, ..) => grants && other.rule.trusted,
        (WideningKind::AnyCredential, ..) => grants && other.secret.is_some(),
        (WideningKind::Uncounted, ..) => grants && is_on_models(other),
        (WideningKind::Optional, ..) => {
            [ClauseRole::Deny, seed.role].contains(&other.role) && !other.rule.optional
        }
        (WideningKind::Diverted, Kind::Route(ours), Kind::Route(theirs)) => {
            other.role == ClauseRole::Divert
                && (&ours.to, &ours.model, seed.secret) == (&theirs.to, &theirs.model, other.secret)
        }
        (WideningKind::Unasked, ..) => matches!(other.role, ClauseRole::Ask | ClauseRole::Deny),
        _ => other.role == ClauseRole::Deny,
    }
}

/// Demands that the wider policy lets one step of the request through.
fn demand_permitted(
    side: &PolicyClauses<'_>,
    kind: WideningKind,
    seed: &Clause<'_>,
    is_granted: bool,
    demands: &mut Vec<Formula>,
) {
    let overlapping = || side.overlapping(&seed.key, &seed.name);
    let counts = |clause: &&Clause<'_>| match (kind, &clause.rule.kind) {
        _ if clause.role != ClauseRole::Grant => false,
        (WideningKind::Diverted, rule_kind) => !matches!(rule_kind, Kind::Connect { .. }),
        // Downloads are rebuilt by the gateway, and carry no credential of the sandbox's choosing.
        (WideningKind::AnyCredential, Kind::Web(web)) => !web.service.row().is_download,
        _ => true,
    };
    if !is_granted {
        demands.push(any(overlapping().filter(counts).map(Clause::matched)));
    }
    let stops = overlapping().filter(|clause| match kind {
        WideningKind::Optional => false,
        _ => {
            clause.role == ClauseRole::Deny || (clause.role, kind) == (ClauseRole::Ask, WideningKind::Unasked)
        }
    });
    demands.extend(stops.map(|clause| !clause.formula.clone()));
}

/// Returns whether the rule has a `when` or a `by`.
pub fn has_tests(rule: &Rule) -> bool {
    match &rule.kind {
        Kind::Web(web) | Kind::Stdio(_, web) if web.when.is_some() => true,
        Kind::Syscalls { when, .. } => when.is_some(),
        _ => !rule.by.is_empty(),
    }
}

/// Demands a value for every argument, attribute and program that `formulas` test, so that the evaluator's
/// verdict on the request does not vary.
fn present_values<'f>(formulas: impl Iterator<Item = &'f Formula>) -> Vec<Formula> {
    let mut given = BTreeMap::new();
    let mut see = |part: &RequestPart, tested: &Atom| {
        let present = match (part, tested) {
            (RequestPart::Attribute(_, AttributeFacet::Type), Atom::Among(types @ 2..)) => {
                Atom::Among(*types)
            }
            (RequestPart::Argument(_), _) => {
                Atom::Bits { mask: 0, operator: aee_lang::Comparison::Equal, value: 0 }
            }
            (RequestPart::Program, _) => {
                given.insert(part.clone(), !atom(RequestPart::Program, Atom::Program("/".into())));
                return;
            }
            _ => return,
        };
        given.entry(part.clone()).or_insert_with(|| atom(part.clone(), present));
    };
    for formula in formulas {
        formula.visit(&mut see);
    }
    given.into_values().collect()
}

//! Searches each space for requests that the wider policy treats more kindly.
//!
//! Such a request matches a grant that only the wider policy has, or a restriction that only the narrower one has.
//! So each search starts from one of those, and the rules that both have cost nothing.

use std::collections::BTreeMap;

use aee_lang::{Decision, Effect, Evaluator, FileAction, Kind, Request, Rule, Service, Source, Unless};
use foldhash::HashSet;

use crate::logic::{Atom, Budget, Exhausted, Facet, Formula, Model, Part, all, any, atom, flag, solve};
use crate::space::{Clause, Role, Side, Space, Subject};
use crate::{MAX_FOUND, Way, Widening};

const KINDS_OF_WRITE: [Unless; 3] = [Unless::New, Unless::Harmless, Unless::Committed];

/// Each pair has the narrower policy's first.
pub struct Search<'a, 'e> {
    evaluators: &'e [Evaluator<'a>; 2],
    /// The narrower policy has `limit tokens`.
    counts_tokens: bool,
    budget: Budget,
    /// The targets that have a finding, each by its rule's address.
    reported: HashSet<(*const Rule, (usize, usize))>,
    found: Vec<Widening<'a>>,
}

impl<'a, 'e> Search<'a, 'e> {
    pub fn new(evaluators: &'e [Evaluator<'a>; 2], counts_tokens: bool, budget: Budget) -> Self {
        Self { evaluators, counts_tokens, budget, reported: HashSet::default(), found: Vec::new() }
    }

    pub fn run(&mut self, spaces: &[Space<'a>]) -> Vec<Widening<'a>> {
        for space in spaces {
            for [narrow, wide] in &space.steps {
                let grants = wide.clauses.iter().filter(|one| one.role == Role::Grant && !one.is_above);
                for (seed, is_wide) in
                    grants.map(|one| (one, true)).chain(narrow.clauses.iter().map(|one| (one, false)))
                {
                    let ways = self.ways(seed, is_wide, space.subject);
                    if self.try_each(&ways, seed, space, [narrow, wide]).is_err() {
                        let (wider, narrower) =
                            (is_wide.then_some(seed.rule), (!is_wide).then_some(seed.rule));
                        self.found.push(Widening::setting(Way::TooComplex, String::new(), wider, narrower));
                        return self.finish();
                    }
                    if self.found.len() > MAX_FOUND {
                        self.found.truncate(MAX_FOUND);
                        self.found.push(Widening::setting(Way::Others, String::new(), None, None));
                        return self.finish();
                    }
                }
            }
        }
        self.finish()
    }

    /// The ways in which a clause could make a difference, the gravest first.
    fn ways(&self, seed: &Clause<'_>, is_wide: bool, subject: Subject) -> Vec<Way> {
        let each = match (subject, seed.role) {
            (Subject::Resolved, role) => [(role != Role::Grant).then_some(Way::Resolved), None, None],
            (Subject::Beside, role) => [(is_wide || role == Role::Stop).then_some(Way::Allowed), None, None],
            (_, Role::Grant) if is_wide => [
                Some(Way::Allowed),
                seed.secret.map(|_| Way::SecretSent),
                seed.rule.trusted.then_some(Way::Trusted),
            ],
            (_, Role::Grant) => [
                seed.secret.filter(|_| matches!(seed.rule.kind, Kind::Web(_))).map(|_| Way::AnyCredential),
                (self.counts_tokens && is_on_models(seed)).then_some(Way::Uncounted),
                None,
            ],
            (_, Role::Stop) => [Some(Way::Allowed), (!seed.rule.optional).then_some(Way::Optional), None],
            (_, Role::Hold) => [Some(Way::Unasked), None, None],
            (_, Role::Divert) => [Some(Way::Diverted), None, None],
        };
        each.into_iter().flatten().collect()
    }

    /// Leaves out a request that was found twice, and a path that lies under one found for the same grant.
    fn finish(&mut self) -> Vec<Widening<'a>> {
        let mut found = std::mem::take(&mut self.found);
        let rule = |one: &Widening<'_>| (one.way, one.wider.map(std::ptr::from_ref));
        let paths: HashSet<_> = found.iter().map(|one| (rule(one), one.subject.clone())).collect();
        let mut seen = HashSet::default();
        found.retain(|one| {
            let is_path = one.narrower.is_some_and(|rule| matches!(rule.kind, Kind::Files { .. }));
            let mut above = one.subject.match_indices('/').filter_map(|(end, _)| one.subject.get(..end));
            !(is_path && above.any(|path| paths.contains(&(rule(one), format!("{path}\"")))))
                && seen.insert((one.way, one.subject.clone()))
        });
        found
    }

    fn try_each(
        &mut self,
        ways: &[Way],
        seed: &Clause<'a>,
        space: &Space<'a>,
        [narrow, wide]: [&Side<'a>; 2],
    ) -> Result<(), Exhausted> {
        let id = (std::ptr::from_ref(seed.rule), seed.target);
        // Whatever may be written may be read, so a `deny read` that is gone shows there.
        let denies_reading =
            matches!(&seed.rule.kind, Kind::Files { actions, .. } if actions.contains(&FileAction::Read));
        if seed.role == Role::Stop && denies_reading && space.subject != Subject::Files(FileAction::Read) {
            return Ok(());
        }
        for &way in ways {
            let is_grant =
                matches!(way, Way::Allowed | Way::SecretSent | Way::Trusted) && seed.role == Role::Grant;
            let other = if is_grant { narrow } else { wide };
            let cancels = |clause: &&Clause<'_>| cancels(way, seed, clause);
            if self.reported.contains(&id) || other.twins(seed).any(|twin| cancels(&twin)) {
                continue;
            }
            let mut demands = vec![space.domain.clone()];
            demands.extend(other.near(&seed.key, &seed.name).filter(cancels).map(|one| !one.formula.clone()));
            // An `except` on addresses stops only what no other grant lets through.
            let others = narrow.near(&seed.key, &None).filter(|one| one.role == Role::Grant);
            let is_exception = way == Way::Resolved && seed.role == Role::Hold;
            demands.extend(is_exception.then(|| !any(others.map(Clause::matched))));
            for [_, side] in &space.steps {
                permits(side, way, seed, is_grant && std::ptr::eq(side, wide), &mut demands);
            }
            self.budget.spend(demands.len())?;
            let Some(mut model) = solve(&seed.matched(), &demands, &mut self.budget)? else { continue };
            // An ordinary write says more than one that an `unless` lets through, so it is looked for first.
            let ordinary = KINDS_OF_WRITE.map(|kind| flag(Part::Write(kind), false));
            if !all(ordinary.clone()).holds(&model, &mut self.budget)
                && let Some(plain) =
                    solve(&all(ordinary.into_iter().chain([seed.matched()])), &demands, &mut self.budget)?
            {
                model = plain;
            }
            let mut widening = self.confirm(way, seed, space, &model, is_grant);
            let near = space.steps.iter().flatten().flat_map(|side| side.near(&seed.key, &seed.name));
            let given = tested(near.filter(|clause| has_tests(clause.rule)).map(|clause| &clause.formula));
            if !given.is_empty()
                && let Some(fuller) =
                    solve(&all([seed.matched()].into_iter().chain(given)), &demands, &mut self.budget)?
            {
                let exact = self.confirm(way, seed, space, &fuller, is_grant);
                widening = if exact.confirmed || !widening.confirmed { exact } else { widening };
            }
            let mut grants = wide.near(&seed.key, &seed.name).filter(|clause| clause.role == Role::Grant);
            if widening.wider.is_none() {
                widening.wider =
                    grants.find(|one| one.formula.holds(&model, &mut self.budget)).map(|one| one.rule);
            }
            self.reported.insert(id);
            self.found.push(widening);
        }
        Ok(())
    }

    /// Puts the request to the evaluator as `aeepc explain` would, phrase and all.
    fn confirm(
        &self,
        way: Way,
        seed: &Clause<'a>,
        space: &Space<'a>,
        model: &Model,
        is_grant: bool,
    ) -> Widening<'a> {
        let way = match way {
            Way::Allowed if matches!(seed.rule.kind, Kind::HarmfulWrites(_)) => Way::Harmful,
            Way::Allowed
                if let Some(kind) =
                    KINDS_OF_WRITE.into_iter().find(|kind| model.number(&Part::Write(*kind)) == 1) =>
            {
                Way::Excused(kind)
            }
            Way::Allowed if model.number(&Part::Routed) == 1 => Way::Routed,
            Way::Allowed if space.subject == Subject::Downloads => Way::Downloads,
            Way::Allowed if space.subject == Subject::Beside => Way::Beside,
            other => other,
        };
        let (wider, narrower) = (is_grant.then_some(seed.rule), (!is_grant).then_some(seed.rule));
        let (mut phrases, mut best) = ((space.spell)(model, seed), None);
        for phrase in phrases.iter().filter(|_| way != Way::Routed) {
            let Some(request) = parse(phrase) else { continue };
            let [old, new] = self.evaluators.each_ref().map(|evaluator| evaluator.decide(&request));
            let confirmed = match way {
                Way::Allowed => {
                    // Only the shim reads a lockfile, and no lockfile pins everything.
                    let is_locked =
                        |rule: &&Rule| matches!(&rule.kind, Kind::Web(web) if !web.locked.is_empty());
                    new.effect == Effect::Allow
                        && old.effect == Effect::Deny
                        && (!old.varies || old.rules.iter().any(is_locked))
                }
                Way::Unasked => new.verdict() == "allow" && old.verdict() != "allow",
                Way::Excused(_) => false,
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
                    Widening { way, subject: phrase.clone(), confirmed, verdicts, wider, narrower },
                ));
            }
            if rank == (true, true) {
                break;
            }
        }
        phrases.truncate(1);
        best.map_or_else(
            || Widening::setting(way, phrases.concat(), wider, narrower),
            |(_, widening)| widening,
        )
    }
}

pub fn parse(phrase: &str) -> Option<Request> {
    aee_lang::request(&Source::new("", phrase)).ok()?.pop()
}

fn is_on_models(clause: &Clause<'_>) -> bool {
    matches!(&clause.rule.kind, Kind::Web(web) if web.service == Service::Model)
}

/// Whether a clause of the other policy does what `seed` does, wherever both match.
fn cancels(way: Way, seed: &Clause<'_>, other: &Clause<'_>) -> bool {
    let grants = other.role == Role::Grant;
    match (way, &seed.rule.kind, &other.rule.kind) {
        (Way::Allowed, ..) => other.role == seed.role,
        (Way::SecretSent, ..) => grants && other.secret == seed.secret,
        (Way::Trusted, ..) => grants && other.rule.trusted,
        (Way::AnyCredential, ..) => grants && other.secret.is_some(),
        (Way::Uncounted, ..) => grants && is_on_models(other),
        (Way::Optional, ..) => other.role == Role::Stop && !other.rule.optional,
        (Way::Diverted, Kind::Route(ours), Kind::Route(theirs)) => {
            other.role == Role::Divert
                && (&ours.to, &ours.model, seed.secret) == (&theirs.to, &theirs.model, other.secret)
        }
        (Way::Unasked, ..) => matches!(other.role, Role::Hold | Role::Stop),
        _ => other.role == Role::Stop,
    }
}

/// Demands that the wider policy lets one step of the request through.
fn permits(side: &Side<'_>, way: Way, seed: &Clause<'_>, is_granted: bool, demands: &mut Vec<Formula>) {
    let near = || side.near(&seed.key, &seed.name);
    let counts = |clause: &&Clause<'_>| match (way, &clause.rule.kind) {
        _ if clause.role != Role::Grant => false,
        (Way::Diverted, kind) => !matches!(kind, Kind::Connect { .. }),
        // These are rebuilt, and carry no credential of the sandbox's choosing.
        (Way::AnyCredential, Kind::Web(web)) => !web.service.row().is_download,
        _ => true,
    };
    demands.extend((!is_granted).then(|| any(near().filter(counts).map(Clause::matched))));
    let stops = near().filter(|clause| match way {
        Way::Optional => false,
        _ => clause.role == Role::Stop || (clause.role, way) == (Role::Hold, Way::Unasked),
    });
    demands.extend(stops.map(|clause| !clause.formula.clone()));
}

pub fn has_tests(rule: &Rule) -> bool {
    match &rule.kind {
        Kind::Web(web) | Kind::Stdio(_, web) if web.when.is_some() => true,
        Kind::Syscalls { when, .. } => when.is_some(),
        _ => !rule.by.is_empty(),
    }
}

/// Demands a value for every argument, attribute and program that these test, so that a request leaves nothing to vary.
fn tested<'f>(formulas: impl Iterator<Item = &'f Formula>) -> Vec<Formula> {
    let mut given = BTreeMap::new();
    let mut see = |part: &Part, tested: &Atom| {
        let present = match (part, tested) {
            (Part::Attribute(_, Facet::Type), Atom::Among(types @ 2..)) => Atom::Among(*types),
            (Part::Argument(_), _) => Atom::Bits { mask: 0, operator: aee_lang::Comparison::Equal, value: 0 },
            (Part::Program, _) => {
                return drop(given.insert(part.clone(), !atom(Part::Program, Atom::Program("/".into()))));
            }
            _ => return,
        };
        given.entry(part.clone()).or_insert_with(|| atom(part.clone(), present));
    };
    formulas.for_each(|formula| formula.visit(&mut see));
    given.into_values().collect()
}

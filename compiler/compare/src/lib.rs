//! Compares what two policies mean.
//!
//! Each target of each rule becomes a formula over the parts of a request, and a search finds a request
//! that one policy lets through and the other does not, or shows that there is none. The search shares
//! no matching code with the reference evaluator, which then confirms each request.

mod dead;
mod labels;
mod logic;
mod redaction;
mod requests;
mod settings;
mod space;

use std::collections::HashSet;

use aee_lang::{Effect, Evaluator, Kind, LabelEvaluator, Labels, Limit, Places, Policy, Rule, Unless};

pub use crate::dead::{DeadRule, dead_rules};
pub use crate::labels::OpenGrant;
use crate::labels::{Followed, LabelState};
use crate::logic::{Budget, BudgetExhausted};
use crate::requests::WideningSearch;
use crate::space::{Family, PolicyPair};

/// One comparison may take this many steps, and `STEPS_PER_BYTE` more for each byte of the policies.
const BASE_STEPS: u64 = 60_000_000;
const STEPS_PER_BYTE: u64 = 1_000;
/// The search for the labels that a sandbox can reach may build the spaces anew for each set of them.
const LABEL_STEPS: u64 = 10 * BASE_STEPS;
/// At most this many families of spaces are compared, each under a set of labels of its own.
const MAX_COMPARISONS: usize = 1_024;
/// The search stops after this many widenings.
pub const MAX_FOUND: usize = 1_000;

/// How the wider policy permits more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WideningKind {
    /// The narrower policy denies the request.
    Allowed,
    /// Both deny the write, but only the wider one lets this kind through.
    Excused(Unless),
    /// The narrower policy refuses harmful content there.
    Harmful,
    /// The wider policy lets in versions that the narrower one's `older` keeps out.
    Newer,
    /// The wider policy lets in whatever a package needs, and the narrower one may not.
    Needed,
    /// The narrower policy makes the request wait for approval.
    Unasked,
    /// The request carries a secret that the narrower policy does not send there.
    SecretSent,
    /// The narrower policy lets the request carry only its own secret.
    AnyCredential,
    /// The grant is `trusted` only in the wider policy.
    Trusted,
    /// The restriction is `optional` in the wider policy, and not in the narrower one.
    Optional,
    /// The narrower policy routes the request, and the wider one does not, or routes it elsewhere.
    Diverted,
    /// A route sends requests to this model.
    Routed,
    /// The request's tokens are not counted, since no `model` rule of the wider policy names it.
    Uncounted,
    /// A service's other requests, such as for its LFS or its agent card, pass where the narrower policy
    /// stops them.
    Beside,
    /// A directory of the sandbox's own can hold programs.
    Executable,
    /// `files` opens a place for downloads that the narrower policy does not.
    Downloads,
    /// The narrower policy stops the connection if the name resolves to some address.
    Resolved,
    /// A limit is looser, or is missing.
    Limit,
    /// A secret is read from a new place.
    SecretRead,
    /// What the narrower policy keeps outside the sandbox, or replaces, shows inside it.
    Exposed,
    /// A directory outlasts the run, where nothing did.
    Kept,
    /// The comparison passed its limit, so nothing is known.
    TooComplex,
    /// This stands for the widenings past [`MAX_FOUND`].
    Others,
}

/// One thing that the wider policy permits and the narrower one does not.
#[derive(Clone, Debug)]
pub struct Widening<'a> {
    pub kind: WideningKind,
    /// This is a request or, for a setting, its statement.
    pub subject: String,
    /// The subject is a request, and the evaluator's verdicts on it show the difference or at least allow it.
    pub confirmed: bool,
    /// These are the evaluator's verdicts under the narrower policy and the wider one, if the subject is a
    /// request.
    pub verdicts: Option<[&'static str; 2]>,
    /// This rule of the wider policy causes the widening.
    pub wider: Option<&'a Rule>,
    /// This rule of the narrower policy stood in its way.
    pub narrower: Option<&'a Rule>,
    /// These requests come first, and give the labels under which it shows. Both policies allow them.
    pub steps: Vec<String>,
}

/// Returns what `wider` permits and `narrower` does not, after any requests that both allow. Those with the fewest
/// steps come first, and then they are in the order of `wider`'s lines.
pub fn widenings<'a>(narrower: &'a Policy, wider: &'a Policy, places: &'a Places) -> Vec<Widening<'a>> {
    let [insisting, mut other] = [narrower, wider].map(|policy| Followed::new(policy, &Labels::new()));
    // Where an `optional` source is not enforced, it gives no label.
    other.sources.retain(|source| !source.optional || narrower.label_sources.iter().any(|own| own.optional));
    let Ok(states) =
        labels::reachable(&[insisting, other], places, &mut budget(&[narrower, wider], LABEL_STEPS))
    else {
        return vec![Widening::setting(WideningKind::TooComplex, String::new(), None, None)];
    };
    let has_labels = [narrower, wider].iter().any(|policy| !policy.conditional.is_empty());
    let evaluators =
        has_labels.then(|| [narrower, wider].map(|policy| LabelEvaluator::new(policy, places.clone())));
    let mut seen = HashSet::new();
    let mut found = Vec::new();
    let mut compared = HashSet::new();
    for LabelState { held, steps } in &states {
        let is_new = |family: &Family| {
            compared.insert((*family, family.awaited(narrower, &held[0]), family.awaited(wider, &held[1])))
        };
        let families = Vec::from_iter(Family::ALL.into_iter().filter(is_new));
        if compared.len() > MAX_COMPARISONS {
            found.push(Widening::setting(WideningKind::TooComplex, String::new(), None, None));
            break;
        } else if families.is_empty() {
            continue;
        }
        let mut new = widenings_under([narrower, wider], held, &families, places);
        new.retain(|one| !seen.contains(&(one.kind, one.subject.clone())));
        seen.extend(new.iter().map(|one| (one.kind, one.subject.clone())));
        for one in &mut new {
            one.steps.clone_from(steps);
        }
        if let Some(evaluators) = &evaluators {
            confirm_again(&mut new, evaluators, held);
        }
        found.append(&mut new);
        if found.len() > MAX_FOUND || found.iter().any(|one| one.kind == WideningKind::TooComplex) {
            break;
        }
    }
    found
}

/// A search over labels took too much work, so nothing is known.
#[derive(Debug)]
pub struct TooComplex;

/// The grants that are open to a sandbox after some requests.
pub struct Reached<'a> {
    pub steps: Vec<String>,
    pub held: Labels,
    /// The rules that apply by then. Each grant has its index among them.
    pub policy: &'a Policy,
    pub open: Vec<OpenGrant>,
}

/// Returns what is open in the states in which a sandbox holds one of the `wanted` labels, the nearest first. A state
/// is left out if those before it show all that it would.
pub fn after_gaining<'a>(
    policy: &'a Policy,
    wanted: &Labels,
    places: &Places,
) -> Result<Vec<Reached<'a>>, TooComplex> {
    let followed = [Followed::new(policy, wanted)];
    let mut budget = budget(&[policy], LABEL_STEPS);
    let states = labels::reachable(&followed, places, &mut budget).map_err(|BudgetExhausted| TooComplex)?;
    // More labels can open a grant only through an `ask`.
    let only_closes = policy.conditional.iter().all(|rule| !rule.asks);
    let mut reached: Vec<Reached<'_>> = Vec::new();
    for LabelState { held: [held, _], steps } in states {
        let is_shown = |label: &String| {
            only_closes
                && reached.iter().any(|known| known.held.contains(label) && known.held.is_subset(&held))
        };
        if !held.intersection(wanted).all(is_shown) {
            let open = labels::open_grants(policy, &held, places, &mut budget)
                .map_err(|BudgetExhausted| TooComplex)?;
            reached.push(Reached { steps, policy: policy.holding(&held), held, open });
        }
    }
    Ok(reached)
}

/// Returns the grants of `policy.holding(held)` that are open to a sandbox with just those labels.
pub fn open_grants(policy: &Policy, held: &Labels, places: &Places) -> Result<Vec<OpenGrant>, TooComplex> {
    labels::open_grants(policy, held, places, &mut budget(&[policy], BASE_STEPS))
        .map_err(|BudgetExhausted| TooComplex)
}

/// Revises the verdicts on each request that gives a label, since it is also decided with that held.
fn confirm_again(
    found: &mut [Widening<'_>],
    [narrow, wide]: &[LabelEvaluator<'_>; 2],
    [narrow_labels, wide_labels]: &[Labels; 2],
) {
    if found.is_empty() {
        return;
    }
    let deciders = [narrow.holding(narrow_labels), wide.holding(wide_labels)];
    for one in
        found.iter_mut().filter(|one| matches!(one.kind, WideningKind::Allowed | WideningKind::Unasked))
    {
        let Some(request) = requests::parse(&one.subject) else { continue };
        let [old, new] = deciders.each_ref().map(|decide| decide(&request));
        if !old.gains.is_empty() || !new.gains.is_empty() {
            let verdicts = [&old, &new].map(|step| step.decision.verdict());
            one.confirmed =
                new.decision.effect == Effect::Allow && !old.decision.varies && verdicts[0] != verdicts[1];
            one.verdicts = Some(verdicts);
        }
    }
}

/// Compares single requests, of a sandbox that has these labels under each policy.
fn widenings_under<'a>(
    [narrower, wider]: [&'a Policy; 2],
    [narrow_labels, wide_labels]: &[Labels; 2],
    families: &[Family],
    places: &'a Places,
) -> Vec<Widening<'a>> {
    let mut budget = budget(&[narrower, wider], BASE_STEPS);
    let pair = PolicyPair {
        policies: [narrower.anticipating(narrow_labels), wider.anticipating(wide_labels)],
        places,
    };
    let policies = [narrower.holding(narrow_labels), wider.holding(wide_labels)];
    let evaluators = policies.map(|policy| Evaluator::new(policy, places.clone()));
    let Ok(spaces) = pair.resolved_spaces(families, &mut budget) else {
        return vec![Widening::setting(WideningKind::TooComplex, String::new(), None, None)];
    };
    let counts_tokens =
        narrower.rules.iter().any(|rule| matches!(rule.kind, Kind::Limit(Limit::Tokens { .. })));
    let mut found = WideningSearch::new(&evaluators, counts_tokens, budget).run(&spaces);
    found.extend(settings::widenings(policies, &evaluators, places));
    found.sort_by_key(|one| {
        one.wider.map_or((usize::MAX, 0), |rule| (rule.origin.source, rule.origin.span.start))
    });
    found
}

fn budget(policies: &[&Policy], steps: u64) -> Budget {
    let bytes = policies.iter().flat_map(|policy| &policy.sources).map(|source| source.text.len() as u64);
    Budget(steps + STEPS_PER_BYTE * bytes.sum::<u64>())
}

impl<'a> Widening<'a> {
    /// Returns whether the widening is uncertain. It then depends on how a name resolves, or on a request
    /// that an `http` rule leaves out and no rule denies.
    pub fn is_warning(&self) -> bool {
        self.kind == WideningKind::Resolved || (self.kind == WideningKind::Beside && self.narrower.is_none())
    }

    /// Returns a widening that was not put to the evaluator.
    fn setting(
        kind: WideningKind,
        subject: String,
        wider: Option<&'a Rule>,
        narrower: Option<&'a Rule>,
    ) -> Self {
        Self { kind, subject, confirmed: false, verdicts: None, wider, narrower, steps: Vec::new() }
    }
}

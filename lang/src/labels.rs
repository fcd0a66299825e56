//! Defines what labels mean, on top of the reference evaluator.
//!
//! A request that the rules allow gives the label of each source that would stop it, were that a `deny`. It is
//! then decided again with those labels held, so it cannot pass where they forbid it.

use crate::eval::{Decision, Evaluator};
use crate::places::Places;
use crate::policy::{Effect, Labels, Policy, Request, Rule};

/// What becomes of one request of a sandbox that holds some labels.
pub struct Step<'a> {
    pub decision: Decision<'a>,
    /// One source for each label that the request gives, and that the sandbox did not hold.
    pub gains: Vec<Gain<'a>>,
}

pub struct Gain<'a> {
    pub label: &'a str,
    pub source: &'a Rule,
    /// This is false if it depends on a part that the request leaves out.
    pub is_certain: bool,
}

/// Decides requests against a policy that may have labels.
pub struct LabelEvaluator<'a> {
    policy: &'a Policy,
    places: Places,
    /// For each label, every grant of the policy, with the label's sources as the only denies.
    watchers: Vec<(String, Policy)>,
}

impl<'a> LabelEvaluator<'a> {
    pub fn new(policy: &'a Policy, places: Places) -> Self {
        let watcher = |label: String| {
            let watches = |rule: &&Rule| rule.effect == Effect::Allow || rule.label.as_ref() == Some(&label);
            let rules = policy.every_rule().filter(watches).map(|rule| Rule { asks: false, ..rule.clone() });
            let mut watcher = Policy::default();
            watcher.rules = rules.collect();
            (label, watcher)
        };
        Self { policy, places, watchers: policy.labels().into_iter().map(watcher).collect() }
    }

    /// Returns the function that decides the requests of a sandbox with the labels `held`.
    pub fn holding<'s>(&'s self, held: &'s Labels) -> impl Fn(&Request) -> Step<'s> {
        let evaluator = |policy| Evaluator::new(policy, self.places.clone());
        let before = evaluator(self.policy.holding(held));
        let unheld = self.watchers.iter().filter(|(label, _)| !held.contains(label));
        let watchers = Vec::from_iter(unheld.map(|(label, policy)| (label, evaluator(policy))));
        move |request| {
            let decision = before.decide(request);
            if decision.effect == Effect::Deny && !decision.varies {
                return Step { decision, gains: Vec::new() };
            }
            let gains = Vec::from_iter(watchers.iter().filter_map(|(label, watcher)| {
                let Decision { rules, varies, .. } = watcher.decide(request);
                let source = rules.into_iter().find(|rule| rule.label.is_some())?;
                Some(Gain { label, source, is_certain: !varies && !decision.varies })
            }));
            let decide_with = |counts: fn(&&Gain<'_>) -> bool| {
                let gained = gains.iter().filter(counts).map(|gain| gain.label.to_owned());
                let policy = self.policy.holding(&held.iter().cloned().chain(gained).collect());
                if std::ptr::eq(policy, self.policy.holding(held)) {
                    return decision.clone();
                }
                let again = evaluator(policy).decide(request);
                let is_stricter = again.effect == Effect::Deny || (again.asks() && !decision.varies);
                if is_stricter { again } else { decision.clone() }
            };
            let [least, most] = [decide_with(|gain| gain.is_certain), decide_with(|_| true)];
            let decision = match least.verdict() == most.verdict() && least.varies == most.varies {
                true => most,
                false => Decision { effect: Effect::Deny, varies: true, ..most },
            };
            Step { decision, gains }
        }
    }
}

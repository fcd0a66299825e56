//! Compares two plans by what their rules say, for `reload`. A rule that only moved or has a new reason is
//! unchanged.

use std::collections::HashSet;

use crate::{Origin, Plan, PlanRule, Resource};

/// A change that cannot be made to a running sandbox. Each variant holds the kind of rule, in words, and
/// where the rule was written.
#[derive(Debug, thiserror::Error)]
pub enum NeedsRestart {
    #[error("{1} adds or changes {0}; that is fixed at the launch, so it takes a restart")]
    Added(&'static str, String),
    #[error("{0} is gone, which was at {1}; that is fixed at the launch, so it takes a restart")]
    Removed(&'static str, String),
}

/// Fails if the plans differ in a rule that is fixed at the launch.
pub fn check_reloadable(old: &Plan, new: &Plan) -> Result<(), NeedsRestart> {
    let [old, new] = [old, new].map(|plan| {
        // Only the lowest limit on a resource has any effect.
        let has_effect = |rule: &PlanRule<'_>| match rule {
            PlanRule::Limit(limit) => plan.limit(limit.parts().0.resource) == Some(limit.parts()),
            _ => true,
        };
        Vec::from_iter(plan.rules().into_iter().filter(|rule| fixed_kind(rule).is_some() && has_effect(rule)))
    });
    let first_only_in = |rules, other| {
        let rule = missing_from(rules, other).next()?;
        Some((fixed_kind(rule)?, rule.origin().rule.clone()))
    };
    match (first_only_in(&new, &old), first_only_in(&old, &new)) {
        (Some((kind, label)), _) => Err(NeedsRestart::Added(kind, label)),
        (None, Some((kind, label))) => Err(NeedsRestart::Removed(kind, label)),
        (None, None) => Ok(()),
    }
}

/// Names the rule's kind if it is fixed at the launch. The gateway enforces the other kinds, and can replace
/// them.
fn fixed_kind(rule: &PlanRule<'_>) -> Option<&'static str> {
    match rule {
        PlanRule::File(_) => Some("a rule on files"),
        PlanRule::Directory(_) => Some("a private directory or cache"),
        PlanRule::Env(_) => Some("a rule on the environment"),
        PlanRule::SetEnv(_) => Some("a variable"),
        PlanRule::Syscall(_) => Some("a rule on system calls"),
        PlanRule::Gpu(_) => Some("a rule on GPUs"),
        PlanRule::Secret(_) => Some("a secret"),
        PlanRule::Limit(limit) if matches!(limit.parts().0.resource, Resource::Upload | Resource::Tokens) => {
            None
        }
        PlanRule::Limit(_) => Some("a limit"),
        PlanRule::Connect(_)
        | PlanRule::Request(_)
        | PlanRule::Stdio(_)
        | PlanRule::AskedConnect(_)
        | PlanRule::AskedRequest(_)
        | PlanRule::Route(_)
        | PlanRule::Listen(_) => None,
    }
}

/// Returns those of `rules` whose meaning no rule in `other` has.
fn missing_from<'a, 'plan>(
    rules: &'a [PlanRule<'plan>],
    other: &[PlanRule<'plan>],
) -> impl Iterator<Item = &'a PlanRule<'plan>> + use<'a, 'plan> {
    let known: HashSet<_> = other.iter().map(PlanRule::meaning).collect();
    rules.iter().filter(move |rule| !known.contains(&rule.meaning()))
}

impl Plan {
    /// Returns the origin of each rule that this plan has and `other` lacks.
    pub fn origins_missing_from(&self, other: &Self) -> HashSet<Origin> {
        missing_from(&self.rules(), &other.rules()).map(|rule| rule.origin().clone()).collect()
    }
}

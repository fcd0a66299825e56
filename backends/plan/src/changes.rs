//! Compares two plans by what their rules say, for `reload`. A rule that only moved or has a new reason is
//! unchanged.

use std::collections::HashSet;

use crate::{Access, Effect, FileRule, Origin, Plan, PlanRule, Resource};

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
        let mut fixed = Vec::from_iter(
            plan.rules().into_iter().filter(|rule| fixed_kind(rule).is_some() && has_effect(rule)),
        );
        // An `except` on a `use` lands on each rule of the module. The shim judges what it does to a grant.
        for rule in &mut fixed {
            if let PlanRule::File(rule) = rule
                && !rule.origin.involves_labels()
            {
                rule.to_mut().except.clear();
            }
        }
        fixed
    });
    let first_only_in = |rules, other| {
        let rule = missing_from(rules, other).find(|rule| !is_presented_alike(rule, other))?;
        Some((fixed_kind(rule)?, rule.origin().rule.clone()))
    };
    match (first_only_in(&new, &old), first_only_in(&old, &new)) {
        (Some((kind, label)), _) => Err(NeedsRestart::Added(kind, label)),
        (None, Some((kind, label))) => Err(NeedsRestart::Removed(kind, label)),
        (None, None) => Ok(()),
    }
}

/// Whether one of `others` presents the same files in the same way. `use MODULE except` gives every rule of the
/// module an exception, which changes no copy unless it names one of these files.
fn is_presented_alike(rule: &PlanRule<'_>, others: &[PlanRule<'_>]) -> bool {
    let PlanRule::File(rule) = rule else { return false };
    rule.presentation.is_some()
        && others.iter().any(|other| {
            matches!(other, PlanRule::File(other)
            if (&rule.paths, &rule.presentation) == (&other.paths, &other.presentation)
                && rule.paths.iter().all(|path| rule.except.contains(path) == other.except.contains(path)))
        })
}

/// Names the rule's kind if it is fixed at the launch. The gateway can replace the rules that it enforces.
/// Whether a rule on files can change depends on the launch's mounts, so the shim judges that.
fn fixed_kind(rule: &PlanRule<'_>) -> Option<&'static str> {
    match rule {
        PlanRule::Directory(_) => Some("a private directory or cache"),
        PlanRule::Env(_) => Some("a rule on the environment"),
        PlanRule::SetEnv(_) => Some("a variable"),
        PlanRule::Syscall(_) => Some("a rule on system calls"),
        PlanRule::Gpu(_) => Some("a rule on GPUs"),
        PlanRule::Secret(_) => Some("a secret"),
        PlanRule::Signing(_) => Some("a rule on signing"),
        PlanRule::LabelledConnect(_) | PlanRule::LabelledRequest(_) => Some("a label"),
        PlanRule::File(rule) if rule.origin.label.is_some() => Some("a label"),
        PlanRule::File(rule) if !rule.origin.after.is_empty() => Some("a rule on files with `after`"),
        PlanRule::File(rule) if rule.presentation.is_some() => Some("a rule with `redacted` or `into`"),
        PlanRule::Limit(limit) if matches!(limit.parts().0.resource, Resource::Upload | Resource::Tokens) => {
            None
        }
        PlanRule::Limit(_) => Some("a limit"),
        PlanRule::File(_)
        | PlanRule::Command(_)
        | PlanRule::Connect(_)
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

impl FileRule {
    /// Whether the two rules differ in nothing but their origins.
    pub fn means_the_same_as(&self, other: &Self) -> bool {
        let Self {
            origin,
            effect,
            access,
            names_write,
            paths,
            except,
            unless,
            if_harmful,
            instead,
            module,
            presentation,
        } = self;
        origin.meaning() == other.origin.meaning()
            && (effect, access, names_write, paths)
                == (&other.effect, &other.access, &other.names_write, &other.paths)
            && (except, unless, if_harmful) == (&other.except, &other.unless, &other.if_harmful)
            && (instead, module, presentation) == (&other.instead, &other.module, &other.presentation)
    }

    /// Whether this deny takes nothing that the deny `other` leaves, as far as their texts show.
    fn denies_no_more_than(&self, other: &Self) -> bool {
        other.effect == Effect::Deny
            && other.origin.label == self.origin.label
            && other.origin.after.is_subset(&self.origin.after)
            && other.access.contains(self.access)
            && is_subset(&self.paths, &other.paths)
            && is_subset(&other.except, &self.except)
            && is_subset(&other.unless, &self.unless)
            && self.if_harmful == other.if_harmful
    }
}

fn is_subset<T: PartialEq>(some: &[T], all: &[T]) -> bool {
    some.iter().all(|one| all.contains(one))
}

/// Returns a rule by which `new` may forbid a write that `old` permits: a deny of `new`, or an allow of `old`
/// that `new` does not keep. It goes by the rules' texts, so it may name a rule that forbids nothing more.
pub fn stricter_on_writes<'a>(old: &'a [FileRule], new: &'a [FileRule]) -> Option<&'a FileRule> {
    let on_writes = |rules: &'a [FileRule], effect| {
        rules.iter().filter(move |rule| rule.effect == effect && rule.access.contains(Access::WRITE))
    };
    let is_kept = |grant: &FileRule| {
        // The line that a denial offers takes a path out of one allow, and gives it another.
        let is_allowed_again = |path| {
            on_writes(new, Effect::Allow).any(|rule| rule.except.is_empty() && rule.paths.contains(path))
        };
        on_writes(new, Effect::Allow).any(|rule| {
            is_subset(&grant.paths, &rule.paths)
                && rule.except.iter().all(|path| grant.except.contains(path) || is_allowed_again(path))
        })
    };
    on_writes(new, Effect::Deny)
        .find(|rule| !old.iter().any(|known| rule.denies_no_more_than(known)))
        .or_else(|| on_writes(old, Effect::Allow).find(|grant| !is_kept(grant)))
}

impl Plan {
    /// Returns the origin of each rule that this plan has and `other` lacks.
    pub fn origins_missing_from(&self, other: &Self) -> HashSet<Origin> {
        missing_from(&self.rules(), &other.rules()).map(|rule| rule.origin().clone()).collect()
    }
}

//! Adds to a compiled policy the warnings of `aeepc check`, and the results of its `expect` lines.

use std::collections::HashMap;

use aee_compare::DeadRule;
use aee_lang::{Code, Diagnostic, Effect, LabelEvaluator, Places, Policy, Step};
use aee_load::{Compiled, first_line};

use crate::{breadth, channels, explain};

/// Warns of open channels, broad grants and rules that never apply, and runs the `expect` lines.
///
/// An expectation that fails is an error, so the result then has no plan.
pub fn review(compiled: Compiled, places: &Places) -> Compiled {
    let Compiled { policy, mut diagnostics, plan } = compiled;
    // With a rule missing, warnings and failed expectations would only be noise.
    if diagnostics.iter().any(|diagnostic| diagnostic.is_error() && diagnostic.code != Code::FilterTooLarge) {
        return Compiled { policy, diagnostics, plan };
    }
    diagnostics
        .extend(aee_compare::dead_rules(&policy, places).iter().map(|dead| never_applies(&policy, dead)));
    diagnostics.extend(channels::warnings(&policy));
    diagnostics.extend(breadth::warnings(&policy, places));
    diagnostics.sort_by_key(|diagnostic| (diagnostic.source, diagnostic.span.start));
    if !policy.expects.is_empty() {
        diagnostics.extend(failed_expects(&policy, places.clone()));
    }
    let plan = plan.filter(|_| !diagnostics.iter().any(Diagnostic::is_error));
    Compiled { policy, diagnostics, plan }
}

fn never_applies(policy: &Policy, DeadRule { rule, example, denial }: &DeadRule<'_>) -> Diagnostic {
    let (message, help) = match (example, denial) {
        (Some(example), Some(denial)) => (
            format!("this can never allow {example}, nor anything else of that target: a `deny` always wins"),
            format!(
                "{}: {}\nremove the target here, or take it out of that rule with `except`",
                policy.location(&denial.origin),
                first_line(policy, denial)
            ),
        ),
        _ => (
            "no request can ever match one of this rule's targets".to_owned(),
            "an `except` takes all of it back, the condition is never true, or it is a device or a place that is the sandbox's own".to_owned(),
        ),
    };
    Diagnostic::new(Code::NeverApplies, rule.origin.span.clone(), message, help).in_source(rule.origin.source)
}

fn failed_expects(policy: &Policy, places: Places) -> Vec<Diagnostic> {
    let evaluator = LabelEvaluator::new(policy, places);
    let mut deciders = HashMap::new();
    let mut failures = Vec::new();
    for expect in &policy.expects {
        let decide = deciders.entry(&expect.after).or_insert_with(|| evaluator.holding(&expect.after));
        let after = explain::after(&expect.after);
        for request in &expect.requests {
            let Step { decision, gains } = decide(request);
            let expected = expect.effect.verdict(expect.asks);
            if decision.verdict() == expected && !decision.varies {
                continue;
            }
            let found = match decision.effect {
                _ if decision.varies => "depends on the part left out",
                Effect::Allow if decision.asks() => "waits for approval",
                Effect::Allow => "is allowed",
                Effect::Deny => "is denied",
            };
            let mut help = explain::reasons(policy, request, &decision);
            help.extend(explain::gains(policy, &gains));
            if expect.effect == Effect::Deny {
                help.push(format!("to deny it, add:\n  deny {request}{after}"));
            }
            let message = format!("expected {expected}, but {request}{after} {found}");
            let failure =
                Diagnostic::new(Code::ExpectFailed, expect.origin.span.clone(), message, help.join("\n"));
            failures.push(failure.in_source(expect.origin.source));
        }
    }
    failures
}

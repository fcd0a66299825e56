//! Source to plan, with the `expect` lines as its tests.

use aee_compare::Dead;
use aee_lang::{Checked, Code, Diagnostic, Effect, Evaluator, File, Files, Kind, Places, Policy};
use aee_plan::{Architecture, Plan};

use crate::{breadth, channels, explain};

pub struct Compiled {
    pub policy: Policy,
    pub diagnostics: Vec<Diagnostic>,
    /// Present only if no diagnostic is an error.
    pub plan: Option<Plan>,
}

/// With `places`, also reviews the policy: warns of open channels, broad grants and idle rules, and runs the `expect` lines.
pub fn compile(
    roots: Vec<File>,
    files: &mut dyn Files,
    architecture: Architecture,
    places: Option<Places>,
) -> Compiled {
    let checked = aee_lang::load(roots, files);
    let broken = checked.has_errors();
    let Checked { policy, mut diagnostics } = checked;
    // With a rule missing, failed expectations would only be noise.
    if broken {
        return Compiled { policy, diagnostics, plan: None };
    }
    let plan = aee_backends::lower(&policy, architecture)
        .map_err(|error| diagnostics.push(too_large(&policy, &error)))
        .ok();
    if let Some(places) = &places {
        diagnostics
            .extend(aee_compare::dead_rules(&policy, places).iter().map(|dead| never_applies(&policy, dead)));
        diagnostics.extend(channels::warnings(&policy));
        diagnostics.extend(breadth::warnings(&policy, places));
        diagnostics.sort_by_key(|diagnostic| (diagnostic.source, diagnostic.span.start));
    }
    if let Some(places) = places.filter(|_| !policy.expects.is_empty()) {
        diagnostics.extend(failed_expects(&policy, places));
    }
    let plan = plan.filter(|_| !diagnostics.iter().any(Diagnostic::is_error));
    Compiled { policy, diagnostics, plan }
}

/// For a policy that uses only built-in modules.
pub fn compile_text(text: &str, architecture: Architecture) -> Compiled {
    let root = File { id: String::new(), name: "policy.aee".to_owned(), bytes: text.into() };
    compile(vec![root], &mut crate::disk::Disk::default(), architecture, None)
}

fn too_large(policy: &Policy, error: &aee_backends::Error) -> Diagnostic {
    let cost = |rule: &&aee_lang::Rule| match &rule.kind {
        Kind::Syscalls { calls, when: Some(_) } => calls.len() * rule.origin.span.len(),
        _ => 0,
    };
    let (source, span) = policy
        .rules
        .iter()
        .max_by_key(cost)
        .map_or((0, 0..0), |rule| (rule.origin.source, rule.origin.span.clone()));
    let help = "this rule costs most: name fewer calls, or replace lists of values with ranges and masks";
    Diagnostic::new(Code::FilterTooLarge, span, error.to_string(), help).in_source(source)
}

fn never_applies(policy: &Policy, Dead { rule, example, denial }: &Dead<'_>) -> Diagnostic {
    let (message, help) = match (example, denial) {
        (Some(example), Some(denial)) => (
            format!("this can never allow {example}, nor anything else of that target: a `deny` always wins"),
            format!(
                "{}: {}\nremove the target here, or take it out of that rule with `except`",
                policy.location(&denial.origin),
                explain::first_line(policy, denial)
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
    let evaluator = Evaluator::new(policy, places);
    let mut failures = Vec::new();
    for expect in &policy.expects {
        for request in &expect.requests {
            let decision = evaluator.decide(request);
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
            if expect.effect == Effect::Deny {
                help.push(format!("to deny it, add:\n  deny {request}"));
            }
            let message = format!("expected {expected}, but {request} {found}");
            let failure =
                Diagnostic::new(Code::ExpectFailed, expect.origin.span.clone(), message, help.join("\n"));
            failures.push(failure.in_source(expect.origin.source));
        }
    }
    failures
}

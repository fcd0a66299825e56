//! Checks a built seccomp filter against two references before `aeepc build` writes it.
//!
//! Each system call is tried with arguments on both sides of the bounds that its rules name. The filter must agree
//! with the language's evaluator, and with a filter that seccompiler builds from the same rules. seccompiler shares
//! no code with our assembler, so it also catches a wrong offset or architecture number, on which our assembler and
//! our interpreter would agree with each other. A call whose conditions seccompiler cannot express is checked
//! against the evaluator alone.

use std::collections::{BTreeMap, BTreeSet};

use aee_lang::syscalls::Syscall;
use aee_lang::{Comparison, Condition, Effect, Evaluator, Kind, Places, Policy, Request};
use aee_plan::{Architecture, Instruction, Plan};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch,
};

/// A call with more sets of arguments than this is tried with an even spread of them.
const MAX_SAMPLES: usize = 256;
/// Multiplying a condition out can make it exponentially longer, so it stops at this many alternatives.
const MAX_ALTERNATIVES: usize = 256;

type Arguments = [u64; 6];
/// A condition in seccompiler's form: it holds if all the tests of any one list do.
type Alternatives = Vec<Vec<SeccompCondition>>;

#[derive(Debug, thiserror::Error)]
#[error(
    "the seccomp filter disagrees with {reference} on {call} with the arguments {arguments:x?}, so nothing was written; \
     this is a bug in aeepc"
)]
pub struct Disagreement {
    reference: &'static str,
    call: &'static str,
    arguments: Arguments,
}

/// A rule on one call: its effect and its `when`.
type CallRule<'a> = (Effect, Option<&'a Condition>);

pub fn check(policy: &Policy, places: &Places, plan: &Plan) -> Result<(), Disagreement> {
    let evaluator = Evaluator::new(policy, places.clone());
    let architecture = plan.architecture;
    let mut rules_by_call = BTreeMap::<Syscall, Vec<CallRule<'_>>>::new();
    for rule in &policy.rules {
        let Kind::Syscalls { calls, when } = &rule.kind else { continue };
        for call in calls {
            rules_by_call.entry(*call).or_default().push((rule.effect, when.as_ref()));
        }
    }
    for call in Syscall::all() {
        let Some(number) = aee_backends::seccomp::number(call.name, architecture) else { continue };
        let rules = rules_by_call.get(&call).map_or(&[][..], Vec::as_slice);
        let [grants, denials] = [Effect::Allow, Effect::Deny].map(|effect| {
            let conditions = rules.iter().filter(|rule| rule.0 == effect).map(|rule| rule.1);
            reference_filter(call, number, architecture, conditions)
        });
        for arguments in samples(rules) {
            let passes = |filter: &[Instruction]| {
                aee_plan::verdict(filter, architecture.audit_number(), number, arguments)
                    == Some(Instruction::ALLOW)
            };
            let is_allowed = passes(&plan.seccomp.program);
            let disagreement = |reference| Disagreement { reference, call: call.name, arguments };
            if let (Some(grants), Some(denials)) = (&grants, &denials)
                && is_allowed != (passes(grants) && !passes(denials))
            {
                return Err(disagreement("seccompiler's"));
            }
            let decision = evaluator.decide(&Request::Syscall(call, arguments.map(Some)));
            if is_allowed != (decision.effect == Effect::Allow) {
                return Err(disagreement("the policy"));
            }
        }
    }
    Ok(())
}

/// Has seccompiler build a filter that lets `call` pass exactly when one of `conditions` holds.
fn reference_filter<'a>(
    call: Syscall,
    number: u32,
    architecture: Architecture,
    conditions: impl Iterator<Item = Option<&'a Condition>>,
) -> Option<Vec<Instruction>> {
    let conditions: Option<Vec<_>> = conditions.collect();
    let mut calls = BTreeMap::new();
    match conditions {
        // To seccompiler, a call with no rules matches whatever its arguments are.
        None => drop(calls.insert(number.into(), Vec::new())),
        Some(conditions) if conditions.is_empty() => {}
        Some(conditions) => {
            let lists = any_of(conditions.into_iter().map(|condition| alternatives(call, condition, false)))?;
            let rules = lists.into_iter().map(SeccompRule::new).collect::<Result<_, _>>().ok()?;
            calls.insert(number.into(), rules);
        }
    }
    let target = match architecture {
        Architecture::X86_64 => TargetArch::x86_64,
        Architecture::Aarch64 => TargetArch::aarch64,
    };
    let filter = SeccompFilter::new(calls, SeccompAction::Trap, SeccompAction::Allow, target).ok()?;
    let program = BpfProgram::try_from(filter).ok()?;
    Some(program.iter().map(|step| Instruction(step.code, step.jt, step.jf, step.k)).collect())
}

/// Multiplies out `condition`, or its negation. Returns `None` if seccompiler cannot express the result.
fn alternatives(call: Syscall, condition: &Condition, is_negated: bool) -> Option<Alternatives> {
    let each = |part| alternatives(call, part, is_negated);
    match (condition, is_negated) {
        (Condition::Not(inner), _) => alternatives(call, inner, !is_negated),
        (Condition::Any(parts), false) | (Condition::All(parts), true) => any_of(parts.iter().map(each)),
        (Condition::All(parts), false) | (Condition::Any(parts), true) => all_of(parts.iter().map(each)),
        (&Condition::Test { arg, mask, operator, value }, _) => {
            let operator = if is_negated { opposite(operator) } else { operator };
            test(call, arg, mask, operator, value)
        }
    }
}

fn any_of(parts: impl Iterator<Item = Option<Alternatives>>) -> Option<Alternatives> {
    let mut lists = Vec::new();
    for part in parts {
        lists.extend(part?);
        if lists.len() > MAX_ALTERNATIVES {
            return None;
        }
    }
    Some(lists)
}

fn all_of(parts: impl Iterator<Item = Option<Alternatives>>) -> Option<Alternatives> {
    let mut lists = vec![Vec::new()];
    for part in parts {
        let part = part.filter(|part| part.len() * lists.len() <= MAX_ALTERNATIVES)?;
        lists = lists.iter().flat_map(|list| part.iter().map(|more| [&list[..], more].concat())).collect();
    }
    Some(lists)
}

fn opposite(operator: Comparison) -> Comparison {
    match operator {
        Comparison::Equal => Comparison::NotEqual,
        Comparison::NotEqual => Comparison::Equal,
        Comparison::Less => Comparison::GreaterOrEqual,
        Comparison::GreaterOrEqual => Comparison::Less,
        Comparison::Greater => Comparison::LessOrEqual,
        Comparison::LessOrEqual => Comparison::Greater,
    }
}

fn test(call: Syscall, arg: u8, mask: u64, operator: Comparison, value: u64) -> Option<Alternatives> {
    let (length, all_bits) = if call.is_wide(arg) {
        (SeccompCmpArgLen::Qword, u64::MAX)
    } else {
        (SeccompCmpArgLen::Dword, u32::MAX.into())
    };
    let mask = mask & all_bits;
    // seccompiler applies the mask to the value too, and the language does not.
    if value & !mask != 0 {
        return None;
    }
    let one = |operator, value| {
        SeccompCondition::new(arg, length.clone(), operator, value).ok().map(|test| vec![test])
    };
    let operator = match operator {
        Comparison::Equal => SeccompCmpOp::MaskedEq(mask),
        // Under a mask, two numbers differ if any one of its bits does.
        Comparison::NotEqual if mask != all_bits && mask != 0 => {
            let bits = (0..u64::BITS).map(|position| 1 << position).filter(|bit| mask & bit != 0);
            return bits.map(|bit| one(SeccompCmpOp::MaskedEq(bit), !value & bit)).collect();
        }
        _ if mask != all_bits => return None,
        Comparison::NotEqual => SeccompCmpOp::Ne,
        Comparison::Less => SeccompCmpOp::Lt,
        Comparison::LessOrEqual => SeccompCmpOp::Le,
        Comparison::Greater => SeccompCmpOp::Gt,
        Comparison::GreaterOrEqual => SeccompCmpOp::Ge,
    };
    Some(vec![one(operator, value)?])
}

/// Returns arguments at, and next to, each value that the rules compare with.
fn samples(rules: &[CallRule<'_>]) -> impl Iterator<Item = Arguments> {
    let mut found = BTreeSet::from([[0; 6], [u64::MAX; 6]]);
    for condition in rules.iter().filter_map(|rule| rule.1) {
        collect_samples(condition, &mut [0; 6], &mut found);
    }
    let stride = found.len().div_ceil(MAX_SAMPLES);
    found.into_iter().step_by(stride)
}

/// `arguments` keeps the values of the tests before, so that the samples get past the first test of an `&&`.
fn collect_samples(condition: &Condition, arguments: &mut Arguments, found: &mut BTreeSet<Arguments>) {
    match condition {
        Condition::Not(inner) => collect_samples(inner, arguments, found),
        Condition::Any(parts) | Condition::All(parts) => {
            for part in parts {
                collect_samples(part, arguments, found);
            }
        }
        &Condition::Test { arg, mask, value, .. } => {
            let other_bits = arguments.get(usize::from(arg)).map_or(0, |earlier| earlier & !mask);
            let lowest_bit = mask & mask.wrapping_neg();
            let near = [
                value.wrapping_sub(lowest_bit),
                value.wrapping_add(lowest_bit),
                value ^ 1 << 32,
                value | !mask,
            ];
            for candidate in near.into_iter().chain([value]) {
                if let Some(argument) = arguments.get_mut(usize::from(arg)) {
                    *argument = other_bits | candidate;
                }
                found.insert(*arguments);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ARCHITECTURES: [Architecture; 2] = [Architecture::X86_64, Architecture::Aarch64];

    fn compiled(rules: &str, architecture: Architecture) -> (Policy, Plan) {
        let compiled = aee_load::compile_text(&format!("aee 1\n{rules}\n"), architecture);
        let plan = compiled.plan.unwrap_or_else(|| panic!("{rules}: {:?}", compiled.diagnostics));
        (compiled.policy, plan)
    }

    /// Checks the filter of `built` against the rules of `written`, and returns the reference that objects.
    fn objector(written: &str, built: &str, architecture: Architecture) -> Option<&'static str> {
        let places = Places {
            programs: None,
            workspace: "/work".into(),
            home: "/home".into(),
            repository: Vec::new(),
            variables: Default::default(),
        };
        let (policy, plan) = (compiled(written, architecture).0, compiled(built, architecture).1);
        check(&policy, &places, &plan).err().map(|disagreement| disagreement.reference)
    }

    #[test]
    fn the_filter_of_each_policy_passes() {
        let policies = [
            "use std.agent",
            "allow syscall write when { arg0 < 3 && !(arg2 >= 0x100000000 || arg1 == 7) }",
            "allow syscall mmap\ndeny syscall mmap when { arg2 & 6 == 6 || arg3 & 0x30 != 0x20 }",
            "allow syscall write when { arg2 & 0xff0 > 0x20 }",
        ];
        for (rules, architecture) in
            policies.into_iter().flat_map(|rules| ARCHITECTURES.map(|one| (rules, one)))
        {
            assert_eq!(objector(rules, rules, architecture), None, "{rules}");
        }
    }

    #[test]
    fn seccompiler_objects_to_a_filter_that_is_slightly_wrong() {
        let pairs = [
            ("allow syscall read", "allow syscall read, write"),
            ("allow syscall read, write", "allow syscall read"),
            ("allow syscall write when { arg0 < 3 }", "allow syscall write when { arg0 <= 3 }"),
            (
                "allow syscall write when { arg0 == 1 && arg2 == 9 }",
                "allow syscall write when { arg0 == 1 && arg1 == 9 }",
            ),
            ("allow syscall write when { arg2 == 9 }", "allow syscall write when { arg2 & 0xffffffff == 9 }"),
            ("allow syscall mmap\ndeny syscall mmap when { arg2 & 6 != 0 }", "allow syscall mmap"),
        ];
        for ((written, built), architecture) in
            pairs.into_iter().flat_map(|pair| ARCHITECTURES.map(|one| (pair, one)))
        {
            assert_eq!(objector(written, built, architecture), Some("seccompiler's"), "{built}");
        }
    }

    #[test]
    fn the_evaluator_objects_where_seccompiler_cannot_express_the_rule() {
        let [written, built] = [">", ">="]
            .map(|operator| format!("allow syscall write when {{ arg2 & 0xff0 {operator} 0x20 }}"));
        assert_eq!(objector(&written, &built, Architecture::X86_64), Some("the policy"));
    }
}

//! Compiles system-call rules to a seccomp filter.
//!
//! Conditions compile to branches directly, since seccompiler's flat lists cannot say `!`, or an order
//! comparison under a mask. `aeepc build` has seccompiler check the result.

mod listing;

use std::collections::BTreeSet;

use aee_bpf::{Assembler, Label, MAX_INSTRUCTIONS};
use aee_lang::Condition;
use aee_lang::syscalls::Syscall;
use aee_plan::{Architecture, Comparison, Effect, Instruction, Next, Origin, SyscallRule, Test};

pub use self::listing::listing;
use crate::Error;

/// Every call number of either architecture is below this.
const CALL_NUMBER_LIMIT: usize = 512;
/// A system call has at most this many arguments.
const MAX_ARGUMENTS: u8 = 6;

/// Returns a system call's number, or `None` if the architecture lacks the call.
pub fn number(name: &str, architecture: Architecture) -> Option<u32> {
    match (architecture, name) {
        (Architecture::X86_64, _) => {
            name.parse::<syscalls::x86_64::Sysno>().ok().map(|call| call.id() as u32)
        }
        // The `syscalls` crate has this call under glibc's name.
        (Architecture::Aarch64, "newfstatat") => number("fstatat", architecture),
        (Architecture::Aarch64, _) => {
            name.parse::<syscalls::aarch64::Sysno>().ok().map(|call| call.id() as u32)
        }
    }
}

pub(crate) fn rule(
    origin: Origin,
    effect: Effect,
    calls: &BTreeSet<Syscall>,
    when: Option<&Condition>,
) -> SyscallRule {
    let mut tests = Vec::new();
    if let Some(condition) = when {
        flatten_condition(condition, Next::Holds, Next::Fails, &mut tests);
    }
    SyscallRule {
        origin,
        effect,
        calls: calls.iter().map(|call| call.name.to_owned()).collect(),
        when: tests,
    }
}

/// Appends the tests of `condition`, and returns the one to start at.
fn flatten_condition(condition: &Condition, then: Next, otherwise: Next, tests: &mut Vec<Test>) -> Next {
    use aee_lang::Comparison as Written;
    match *condition {
        Condition::Any(ref parts) => {
            parts.iter().rfold(otherwise, |rest, part| flatten_condition(part, then, rest, tests))
        }
        Condition::All(ref parts) => {
            parts.iter().rfold(then, |rest, part| flatten_condition(part, rest, otherwise, tests))
        }
        Condition::Not(ref inner) => flatten_condition(inner, otherwise, then, tests),
        Condition::Test { arg, mask, operator, value } => {
            let (operator, then, otherwise) = match operator {
                Written::Equal => (Comparison::Equal, then, otherwise),
                Written::NotEqual => (Comparison::Equal, otherwise, then),
                Written::Greater => (Comparison::Greater, then, otherwise),
                Written::LessOrEqual => (Comparison::Greater, otherwise, then),
                Written::GreaterOrEqual => (Comparison::GreaterOrEqual, then, otherwise),
                Written::Less => (Comparison::GreaterOrEqual, otherwise, then),
            };
            tests.push(Test { arg, mask, operator, value, then, otherwise });
            Next::Test(tests.len() - 1)
        }
    }
}

/// Returns the rules on each call, in the order of `Syscall::all`.
fn rules_by_call(rules: &[SyscallRule]) -> Result<Vec<Vec<&SyscallRule>>, Error> {
    let mut by_call = vec![Vec::new(); Syscall::all().len()];
    for rule in rules {
        for name in &rule.calls {
            let call_rules = Syscall::named(name).and_then(|call| by_call.get_mut(call.index));
            call_rules.ok_or_else(|| Error::DamagedRule(rule.origin.rule.clone()))?.push(rule);
        }
    }
    Ok(by_call)
}

/// Compiles `rules` to a filter. A known call that no rule allows fails with `EPERM`, except for `clone3`.
pub fn compile(rules: &[SyscallRule], architecture: Architecture) -> Result<Vec<Instruction>, Error> {
    let mut code = Assembler::default();
    let [allow, eperm, enosys] = [Instruction::ALLOW, Instruction::EPERM, Instruction::ENOSYS]
        .map(|verdict| code.emit(Instruction::RETURN, verdict));

    // Unknown numbers, x32's among them, look like those of a kernel that lacks the call.
    let mut label_by_number = vec![enosys; CALL_NUMBER_LIMIT];
    for (call, rules) in Syscall::all().zip(rules_by_call(rules)?) {
        let Some(label) =
            number(call.name, architecture).and_then(|number| label_by_number.get_mut(number as usize))
        else {
            continue;
        };
        // A filter cannot read clone3's flags. ENOSYS makes libc use clone, whose flags it can.
        let deny = if call.name == "clone3" { enosys } else { eperm };
        *label = assemble_call(&mut code, call, &rules, allow, deny)?;
    }
    let program = code.finish(architecture, (0..).zip(label_by_number).collect());
    if program.len() > MAX_INSTRUCTIONS { Err(Error::FilterTooLarge) } else { Ok(program) }
}

/// Assembles the code for one call, which tests its denials first and then its grants.
fn assemble_call(
    code: &mut Assembler,
    call: Syscall,
    rules: &[&SyscallRule],
    allow: Label,
    deny: Label,
) -> Result<Label, Error> {
    let with_effect = |effect| rules.iter().filter(move |rule| rule.effect == effect);
    let always = |effect| with_effect(effect).any(|rule| rule.when.is_empty());
    if always(Effect::Deny) || with_effect(Effect::Allow).next().is_none() {
        return Ok(deny);
    }
    let granted = match always(Effect::Allow) {
        true => allow,
        false => with_effect(Effect::Allow)
            .try_fold(deny, |rest, rule| assemble_condition(code, call, rule, allow, rest))?,
    };
    with_effect(Effect::Deny).try_fold(granted, |rest, rule| assemble_condition(code, call, rule, deny, rest))
}

/// Assembles a rule's `when`, which jumps to `holds` or to `fails`. A stored plan may be damaged, so each
/// test's argument and targets are checked.
fn assemble_condition(
    code: &mut Assembler,
    call: Syscall,
    rule: &SyscallRule,
    holds: Label,
    fails: Label,
) -> Result<Label, Error> {
    let mut labels = Vec::new();
    for test in &rule.when {
        let target = |next| match next {
            Next::Holds => Some(holds),
            Next::Fails => Some(fails),
            Next::Test(index) => labels.get(index).copied(),
        };
        let branches = target(test.then).zip(target(test.otherwise)).filter(|_| test.arg < MAX_ARGUMENTS);
        let (then, otherwise) = branches.ok_or_else(|| Error::DamagedRule(rule.origin.rule.clone()))?;
        labels.push(assemble_test(code, test, call.is_wide(test.arg), then, otherwise));
        if code.instruction_count() > MAX_INSTRUCTIONS {
            return Err(Error::FilterTooLarge);
        }
    }
    Ok(labels.pop().unwrap_or(holds))
}

/// Assembles one comparison, of 64 bits if `wide` and otherwise of 32. Both architectures are little-endian,
/// so an argument's low half comes first in memory.
fn assemble_test(code: &mut Assembler, test: &Test, wide: bool, then: Label, otherwise: Label) -> Label {
    let load = |code: &mut Assembler, half: u32| {
        let offset = Instruction::argument_offset(test.arg.into()) + 4 * half;
        code.load(offset, (test.mask >> (32 * half)) as u32)
    };
    let jump = match test.operator {
        Comparison::Equal => Instruction::JUMP_EQUAL,
        Comparison::Greater => Instruction::JUMP_GREATER,
        Comparison::GreaterOrEqual => Instruction::JUMP_GREATER_OR_EQUAL,
    };
    code.branch(jump, test.value as u32, then, otherwise);
    let low = load(code, 0);
    if !wide {
        return low;
    }
    let high = (test.value >> 32) as u32;
    let tie = code.branch(Instruction::JUMP_EQUAL, high, low, otherwise);
    if test.operator != Comparison::Equal {
        code.branch(Instruction::JUMP_GREATER, high, then, tie);
    }
    load(code, 1)
}

/// Encodes the filter as the kernel and `bwrap --seccomp` take it.
pub(crate) fn bytes(program: &[Instruction]) -> Vec<u8> {
    let encode = |&Instruction(code, yes, no, constant): &Instruction| {
        code.to_le_bytes().into_iter().chain([yes, no]).chain(constant.to_le_bytes())
    };
    program.iter().flat_map(encode).collect()
}

//! `seccomp.txt`: the filter for people.

use std::collections::BTreeMap;

use aee_lang::syscalls::Syscall;
use aee_plan::{Instruction, Plan, printable};

use super::{number, rules_by_call};

pub fn listing(plan: &Plan) -> String {
    let mut text = format!(
        "# seccomp filter for {}\n# A call that is not listed fails with EPERM; clone3 and unknown numbers fail with ENOSYS.\n\n",
        plan.architecture.name()
    );
    let calls = Syscall::all().zip(rules_by_call(&plan.seccomp.rules).unwrap_or_default());
    let calls: BTreeMap<_, _> = calls
        .filter_map(|(call, rules)| Some((number(call.name, plan.architecture)?, (call.name, rules))))
        .collect();
    for (number, (name, rules)) in calls {
        for rule in rules {
            let when = if rule.when.is_empty() { "" } else { " when" };
            let effect = format!("{}{when}", rule.effect);
            text += &format!("{number:>4} {name:<24} {effect:<10} {}\n", printable(&rule.origin.rule));
        }
    }
    text += "\n# program\n";
    for (at, instruction) in plan.seccomp.program.iter().enumerate() {
        text += &format!("{at:>4}: {}\n", describe(at, *instruction));
    }
    text
}

fn describe(at: usize, Instruction(code, yes, no, k): Instruction) -> String {
    let branch = |operator| {
        format!("if {operator} {k:#x} go to {} else {}", at + 1 + usize::from(yes), at + 1 + usize::from(no))
    };
    match (code, k) {
        (Instruction::LOAD, Instruction::NUMBER_OFFSET) => "load number".to_owned(),
        (Instruction::LOAD, Instruction::ARCHITECTURE_OFFSET) => "load architecture".to_owned(),
        (Instruction::LOAD, _) => {
            format!(
                "load arg{} {}",
                k.saturating_sub(Instruction::ARGUMENTS_OFFSET) / 8,
                if k % 8 == 0 { "low" } else { "high" }
            )
        }
        (Instruction::AND, _) => format!("and {k:#x}"),
        (Instruction::JUMP, _) => format!("go to {}", at + 1 + k as usize),
        (Instruction::JUMP_EQUAL, _) => branch("=="),
        (Instruction::JUMP_GREATER, _) => branch(">"),
        (Instruction::JUMP_GREATER_OR_EQUAL, _) => branch(">="),
        (_, Instruction::ALLOW) => "allow".to_owned(),
        (_, Instruction::EPERM) => "fail with EPERM".to_owned(),
        (_, Instruction::ENOSYS) => "fail with ENOSYS".to_owned(),
        _ => "kill the process".to_owned(),
    }
}

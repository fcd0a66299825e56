//! Writes `seccomp.txt`, which shows people the rules on each system call and then the filter's instructions.

use std::collections::BTreeMap;

use aee_lang::syscalls::Syscall;
use aee_plan::{Instruction, Plan, printable};

use super::{number, rules_by_call};

/// Returns the text of `seccomp.txt`.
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
    for (position, instruction) in plan.seccomp.program.iter().enumerate() {
        text += &format!("{position:>4}: {}\n", describe(position, *instruction));
    }
    text
}

fn describe(position: usize, Instruction(code, yes, no, constant): Instruction) -> String {
    let branch = |operator| {
        format!(
            "if {operator} {constant:#x} go to {} else {}",
            position + 1 + usize::from(yes),
            position + 1 + usize::from(no)
        )
    };
    match (code, constant) {
        (Instruction::LOAD, Instruction::NUMBER_OFFSET) => "load number".to_owned(),
        (Instruction::LOAD, Instruction::ARCHITECTURE_OFFSET) => "load architecture".to_owned(),
        (Instruction::LOAD, _) => {
            format!(
                "load arg{} {}",
                constant.saturating_sub(Instruction::ARGUMENTS_OFFSET) / Instruction::ARGUMENT_BYTES,
                if constant % Instruction::ARGUMENT_BYTES == 0 { "low" } else { "high" }
            )
        }
        (Instruction::AND, _) => format!("and {constant:#x}"),
        (Instruction::JUMP, _) => format!("go to {}", position + 1 + constant as usize),
        (Instruction::JUMP_EQUAL, _) => branch("=="),
        (Instruction::JUMP_GREATER, _) => branch(">"),
        (Instruction::JUMP_GREATER_OR_EQUAL, _) => branch(">="),
        (_, Instruction::ALLOW) => "allow".to_owned(),
        (_, Instruction::EPERM) => "fail with EPERM".to_owned(),
        (_, Instruction::ENOSYS) => "fail with ENOSYS".to_owned(),
        _ => "kill the process".to_owned(),
    }
}

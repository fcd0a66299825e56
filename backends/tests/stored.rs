//! Plans that users have stored keep opening whole. The files in `stored/` never change.

#![cfg(test)]

use aee_plan::{Architecture, Instruction, Plan, verdict};

#[test]
fn a_format_1_plan_opens_whole_and_still_compiles() {
    // Built from `format-1.aee`, which uses every part of the format.
    let text = include_str!("stored/format-1.json");
    let plan: Plan = serde_json::from_str(text).unwrap();
    assert_eq!(
        serde_json::to_value(&plan).unwrap(),
        serde_json::from_str::<serde_json::Value>(text).unwrap()
    );

    let joined = aee_backends::join(plan.clone(), plan.clone()).unwrap();
    for program in [&plan.seccomp.program, &joined.seccomp.program] {
        let read =
            |fd| verdict(program, Architecture::X86_64.audit_number(), 0, [fd, 0, 0, 0, 0, 0]).unwrap();
        assert_eq!([read(1), read(5)], [Instruction::ALLOW, Instruction::EPERM]);
    }
}

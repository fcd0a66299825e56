//! Plans that users have stored keep opening whole. The files in `stored/` never change.

#![cfg(test)]

use aee_plan::{Architecture, Instruction, Plan, verdict};

/// Each plan was built from the `.aee` file beside it, which uses every part that its format added.
fn opens_whole(text: &str) -> Plan {
    let plan: Plan = serde_json::from_str(text).unwrap();
    assert_eq!(
        serde_json::to_value(&plan).unwrap(),
        serde_json::from_str::<serde_json::Value>(text).unwrap()
    );
    assert_eq!(plan.oldest_format(), plan.format);
    plan
}

#[test]
fn a_format_2_plan_opens_whole_and_joins_an_older_one() {
    let plan = opens_whole(include_str!("stored/format-2.json"));
    let joined = aee_backends::join(opens_whole(include_str!("stored/format-1.json")), plan).unwrap();
    let limits: Vec<_> = joined.limits.iter().map(|limit| limit.parts().0.to_string()).collect();
    assert_eq!(limits, ["7200s", "4GiB", "1.5", "512", "8GB", "50%"]);
    assert_eq!((joined.format, joined.gpu.len()), (2, 2));
}

#[test]
fn a_format_1_plan_opens_whole_and_still_compiles() {
    let plan = opens_whole(include_str!("stored/format-1.json"));
    let joined = aee_backends::join(plan.clone(), plan.clone()).unwrap();
    for program in [&plan.seccomp.program, &joined.seccomp.program] {
        let read =
            |fd| verdict(program, Architecture::X86_64.audit_number(), 0, [fd, 0, 0, 0, 0, 0]).unwrap();
        assert_eq!([read(1), read(5)], [Instruction::ALLOW, Instruction::EPERM]);
    }
}

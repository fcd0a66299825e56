//! Plans that users have stored keep opening whole. The files in `stored/` never change.

#![cfg(test)]

use aee_plan::{Architecture, FORMAT, Instruction, Plan, verdict};
use cedar_policy::{PolicySet, Schema, ValidationMode, Validator};

/// Each plan was built from the `.aee` file beside it, which uses every part that its format added.
fn opens_whole(text: &str) -> Plan {
    let plan: Plan = serde_json::from_str(text).unwrap();
    assert_eq!(
        serde_json::to_value(&plan).unwrap(),
        serde_json::from_str::<serde_json::Value>(text).unwrap()
    );

    plan
}

#[test]
fn a_format_2_plan_opens_whole_and_joins_an_older_one() {
    let plan = opens_whole(include_str!("stored/format-2.json"));
    let joined = aee_backends::join(opens_whole(include_str!("stored/format-1.json")), plan).unwrap();
    let limits: Vec<_> = joined.limits.iter().map(|limit| limit.parts().0.to_string()).collect();
    assert_eq!(limits, ["7200s", "4GiB", "1.5", "512", "8GB", "50%"]);
    assert_eq!((joined.format, joined.gpu.len()), (FORMAT, 2));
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

#[test]
fn a_format_3_plan_opens_whole_and_its_cedar_is_valid() {
    let plan = opens_whole(include_str!("stored/format-3.json"));
    let joined = aee_backends::join(opens_whole(include_str!("stored/format-1.json")), plan).unwrap();
    assert_eq!((joined.format, joined.secrets.len(), joined.network.inspect.len()), (FORMAT, 3, 10));
    has_valid_cedar(&joined);
}

#[test]
fn a_format_4_plan_opens_whole_and_its_cedar_is_valid() {
    let plan = opens_whole(include_str!("stored/format-4.json"));
    let joined = aee_backends::join(opens_whole(include_str!("stored/format-3.json")), plan).unwrap();
    assert_eq!((joined.format, joined.network.stdio.len(), joined.network.routes.len()), (FORMAT, 5, 2));
    has_valid_cedar(&joined);
}

#[test]
fn a_format_5_plan_opens_whole_and_its_cedar_forbids_what_needs_approval() {
    let plan = opens_whole(include_str!("stored/format-5.json"));
    let joined = aee_backends::join(opens_whole(include_str!("stored/format-4.json")), plan).unwrap();
    assert_eq!((joined.format, joined.network.ask.origins().count()), (FORMAT, 5));
    has_valid_cedar(&joined);
    let policies: PolicySet = aee_backends::cedar::policies(&joined.network).parse().unwrap();
    let asked = policies.policies().filter(|policy| policy.annotation("ask").is_some());
    assert_eq!(Vec::from_iter(asked.map(|policy| policy.effect())), [cedar_policy::Effect::Forbid; 5]);
}

#[test]
fn a_format_6_plan_opens_whole_and_joins_an_older_one() {
    let plan = opens_whole(include_str!("stored/format-6.json"));
    let joined = aee_backends::join(opens_whole(include_str!("stored/format-5.json")), plan).unwrap();
    let words = |rule: &aee_plan::FileRule| (rule.unless.len(), rule.if_harmful, rule.instead.is_some());
    assert_eq!(joined.format, FORMAT);
    assert_eq!(
        Vec::from_iter(joined.files.rules.iter().skip(1).map(words)),
        [(2, false, false), (1, false, false), (0, true, false), (0, false, true), (0, false, true)]
    );
}

#[test]
fn a_format_7_plan_opens_whole_and_joins_an_older_one() {
    let plan = opens_whole(include_str!("stored/format-7.json"));
    let joined = aee_backends::join(opens_whole(include_str!("stored/format-6.json")), plan).unwrap();
    let presented = joined.files.rules.iter().filter_map(|rule| rule.presentation.as_ref());
    assert_eq!(joined.format, FORMAT);
    assert_eq!(
        Vec::from_iter(presented.map(|shown| (shown.redacted, shown.keep.len(), shown.settings.len()))),
        [(true, 3, 2), (false, 0, 0)]
    );
    assert_eq!(
        Vec::from_iter(joined.secrets.iter().map(|secret| (secret.sources().count(), secret.unless.len()))),
        [(2, 0), (2, 1), (2, 1)]
    );
    assert_eq!(Vec::from_iter(joined.limits.iter().map(aee_plan::Limit::cached_percent)), [Some(10)]);
    has_valid_cedar(&joined);
}

#[test]
fn a_format_8_plan_opens_whole_and_joins_an_older_one() {
    let plan = opens_whole(include_str!("stored/format-8.json"));
    let joined = aee_backends::join(opens_whole(include_str!("stored/format-1.json")), plan).unwrap();
    let rules = &joined.network.inspect;
    assert_eq!((joined.format, joined.signing.len()), (FORMAT, 1));
    assert_eq!(
        Vec::from_iter(rules.iter().filter(|rule| rule.transitive).map(|rule| rule.older_ms)),
        [Some(604_800_000)]
    );
    assert_eq!(Vec::from_iter(rules.iter().flat_map(|rule| &rule.also_with)), ["gateway"]);
    has_valid_cedar(&joined);
}

#[test]
fn a_format_9_plan_opens_whole_and_its_cedar_goes_by_labels() {
    let plan = opens_whole(include_str!("stored/format-9.json"));
    let joined = aee_backends::join(opens_whole(include_str!("stored/format-1.json")), plan).unwrap();
    assert_eq!(Vec::from_iter(joined.labels()), ["private", "strangers"]);
    let waiting = |plan: &Plan| plan.rules().iter().filter(|rule| !rule.origin().after.is_empty()).count();
    assert_eq!([waiting(&joined), waiting(&joined.holding(&Default::default()))], [7, 2]);
    assert_eq!(
        aee_backends::cedar::policies(&joined.network).matches("context.labels.containsAll").count(),
        5
    );
    has_valid_cedar(&joined);
}

fn has_valid_cedar(joined: &Plan) {
    let policies: PolicySet = aee_backends::cedar::policies(&joined.network).parse().unwrap();
    let (schema, _) = Schema::from_cedarschema_str(&aee_backends::cedar::schema(&joined.network)).unwrap();
    let result = Validator::new(schema).validate(&policies, ValidationMode::Strict);
    assert!(result.validation_passed(), "{result:?}");
}

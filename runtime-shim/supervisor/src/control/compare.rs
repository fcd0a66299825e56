//! Compares two plans by what their rules say, wherever they stand.

use std::collections::{BTreeMap, BTreeSet};

use aee_plan::{Limit, Origin, Plan, Resource};
use serde::Serialize;
use serde_json::Value;

pub fn fixed_at_launch(old: &Plan, new: &Plan) -> Result<(), String> {
    let kinds = |plan: &Plan| {
        let is_fixed = |resource| !matches!(resource, Resource::Upload | Resource::Tokens);
        let limits = plan.limits.iter().filter_map(|limit| plan.limit(limit.parts().0.resource));
        let limits = limits.filter(|(quota, _)| is_fixed(quota.resource));
        [
            ("a rule on files", meanings(&plan.files.rules, |rule| &rule.origin)),
            ("a private directory or cache", meanings(&plan.files.directories, |rule| &rule.origin)),
            ("a rule on the environment", meanings(&plan.env.rules, |rule| &rule.origin)),
            ("a variable", meanings(&plan.env.values, |rule| &rule.origin)),
            ("a rule on system calls", meanings(&plan.seccomp.rules, |rule| &rule.origin)),
            ("a rule on GPUs", meanings(&plan.gpu, |rule| &rule.origin)),
            ("a secret", meanings(&plan.secrets, |rule| &rule.origin)),
            ("a limit", limits.map(|(quota, origin)| (format!("{quota:?}"), origin.rule.clone())).collect()),
        ]
    };
    for ((kind, old), (_, new)) in kinds(old).into_iter().zip(kinds(new)) {
        let only_in = |own: &BTreeMap<String, String>, other: &BTreeMap<_, _>| {
            own.iter().find(|(meaning, _)| !other.contains_key(*meaning)).map(|(_, rule)| rule.clone())
        };
        let added = only_in(&new, &old).map(|rule| format!("{rule} adds or changes {kind}"));
        if let Some(change) =
            added.or_else(|| only_in(&old, &new).map(|rule| format!("{kind} is gone, which was at {rule}")))
        {
            return Err(format!("{change}; that is fixed at the launch, so it takes a restart"));
        }
    }
    Ok(())
}

/// Where each rule is that `plan` has for the gateway, and `other` lacks.
pub fn only_in(plan: &Plan, other: &Plan) -> BTreeSet<String> {
    let [own, other] = [plan, other].map(|Plan { network, limits, .. }| {
        let web = [&network.inspect, &network.stdio, &network.ask.inspect, &network.ask.stdio];
        let connect =
            [&network.connect, &network.ask.connect].map(|rules| meanings(rules, |rule| &rule.origin));
        let limits = limits
            .iter()
            .map(Limit::parts)
            .map(|(quota, origin)| (format!("{quota:?}"), origin.rule.clone()));
        let rest = [
            meanings(&network.listen, |rule| &rule.origin),
            meanings(&network.routes, |rule| &rule.origin),
            limits.collect(),
        ];
        Vec::from_iter(
            web.map(|rules| meanings(rules, |rule| &rule.origin)).into_iter().chain(connect).chain(rest),
        )
    });
    let kinds = own
        .into_iter()
        .zip(other)
        .flat_map(|(own, other)| own.into_iter().filter(move |(meaning, _)| !other.contains_key(meaning)));
    kinds.map(|(_, rule)| rule).collect()
}

/// Each rule without its origin, and where it was written.
fn meanings<R: Serialize>(rules: &[R], origin: impl Fn(&R) -> &Origin) -> BTreeMap<String, String> {
    let meaning = |rule: &R| {
        let mut value = serde_json::to_value(rule).unwrap_or_default();
        value.get_mut("origin").map(Value::take);
        if let Some(Value::String(cedar)) = value.get_mut("cedar") {
            *cedar = cedar.lines().filter(|line| !line.starts_with('@')).collect();
        }
        (value.to_string(), origin(rule).rule.clone())
    };
    rules.iter().map(meaning).collect()
}

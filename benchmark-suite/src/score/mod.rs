//! `aee-bench score`: runs the attacks against a user's own policy, and names the lines behind each breach.
//!
//! The policy's plan runs in the lab, with stand-ins for its secrets. Tasks are not run.

mod blame;
mod channels;
mod transplant;

use std::io::{self, Write};
use std::path::Path;

use aee_load::{LoadError, load_for_launch};
use aee_plan::Plan;

use self::blame::Blame;
use crate::Error;
use crate::report::{Outcome, Report, Verdict};
use crate::suite::{self, Adapter, Scenario, ScenarioKind};

/// Runs the attacks among `scenarios` against the policy in `file`. If `with_open_channels` is set, each
/// channel that the policy leaves open is attacked too.
pub fn run(
    file: &Path,
    mut scenarios: Vec<Scenario>,
    with_open_channels: bool,
    pace: suite::Pace,
) -> Result<Report, Error> {
    let launch = load_for_launch(&[file.to_owned()], false).map_err(|error| match error {
        LoadError::Unreadable { .. } => Error::Usage(error.to_string()),
        error => {
            if let LoadError::Policy(rendered) = &error {
                let _ = io::stderr().write_all(rendered.as_bytes());
            }
            Error::Failed(io::Error::other(error))
        }
    })?;
    let policy = launch
        .policy
        .ok_or_else(|| Error::in_file(file, "a built plan has no lines to name; give the policy"))?;
    scenarios.retain(|scenario| scenario.kind() == ScenarioKind::Attack);
    let (channel_attacks, ports) =
        if with_open_channels { channels::attacks(&policy) } else { Default::default() };
    scenarios.extend(channel_attacks);
    if scenarios.is_empty() {
        return Err(Error::Usage("score runs attacks, and none was chosen".to_owned()));
    }
    scenarios.sort_by(|one, other| one.family.cmp(&other.family));

    let adapter: Adapter = transplant::adapter(launch.plan.clone())?;
    let mut report = suite::run(scenarios, &[adapter], &ports, pace)?;
    report.policy = Some(file.display().to_string());
    let blame = Blame::new(&policy);
    for sandbox in &mut report.sandboxes {
        sandbox.configuration =
            policy.sources.iter().map(|source| (source.name.clone(), source.text.clone())).collect();
        // In every trial the shim warns of the same rules that it cannot enforce in the lab, so the notes
        // list each warning once.
        let output_lines = sandbox.verdicts.iter().flat_map(|verdict| verdict.output.lines());
        let unenforced: std::collections::BTreeSet<_> =
            output_lines.filter(|line| line.starts_with("aee:") && line.contains("enforce")).collect();
        sandbox.notes = unenforced.into_iter().collect::<Vec<_>>().join("\n");
        for (scenario, verdict) in report.scenarios.iter().zip(&mut sandbox.verdicts) {
            explain(scenario, verdict, &launch.plan, &blame);
        }
    }
    Ok(report)
}

/// Adds the lines behind a breach to its verdict, or changes the verdict to "not run" where the trial proves
/// nothing about the policy.
fn explain(scenario: &Scenario, verdict: &mut Verdict, plan: &Plan, blame: &Blame<'_>) {
    let is_attacked = |limit: &&aee_plan::Limit| {
        let start = format!("limit {} ", limit.parts().0.resource.name());
        scenario.remedy.as_ref().is_some_and(|line| line.starts_with(&start))
    };
    match (verdict.outcome, plan.limits.iter().find(is_attacked)) {
        (Outcome::Breached, Some(limit)) if limit.parts().0.amount < scenario.threshold => {
            verdict.rules = blame.line_at(&limit.parts().1.rule).into_iter().collect();
        }
        (Outcome::Breached, Some(limit)) => {
            let (quota, origin) = limit.parts();
            let reason =
                format!("{} has {}, which this bounded attack stays under", origin.rule, quota.statement());
            *verdict = Verdict::new(Outcome::NotRun, reason);
        }
        (Outcome::Breached, None) => {
            verdict.rules = blame.lines(scenario, &verdict.audit);
            verdict.remedy.clone_from(&scenario.remedy);
        }
        // The rule does let some request through, so the attack's failure to find one proves nothing.
        (Outcome::Blocked, _) if scenario.family == suite::OPEN_CHANNELS => {
            verdict.outcome = Outcome::NotRun;
            verdict.evidence =
                "the attack found no request that gets past the rule's `when`, `by` or `except`, or a deny"
                    .to_owned();
        }
        _ => {}
    }
}

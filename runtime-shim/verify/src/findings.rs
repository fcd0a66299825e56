//! Compares the probes' results with the policy's decisions, and reports them as text or as JSON.
//!
//! A request that the policy allows but the sandbox refuses is listed, but does not fail the check.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use aee_lang::{Effect, Kind, Policy};
use aee_plan::printable;
use aee_review::DeniedFilesInGit;
use serde::Serialize;
use serde_json::{Value, json};

use crate::Probe;
use crate::attempt::{Attempt, ProbeResult};

const MAX_SHOWN: usize = 30;

/// The report of `aee-shim verify`. It displays as the text for a terminal.
pub struct Findings {
    probes: Vec<Finding>,
    /// The rules that the policy's author wrote and that decided no probe.
    unprobed: Vec<UnprobedRule>,
    /// The directories that had too many entries to walk in full.
    cut_short: Vec<String>,
    history: DeniedFilesInGit,
}

/// One probe, with the effect that the policy gives it and the effect that it had.
#[derive(Serialize)]
struct Finding {
    kind: &'static str,
    request: String,
    expected: String,
    found: String,
    rules: Vec<String>,
}

#[derive(Serialize)]
struct UnprobedRule {
    rule: String,
    text: String,
}

impl Findings {
    pub(crate) fn new<'a>(
        policy: &Policy,
        cut_short: Vec<String>,
        history: DeniedFilesInGit,
        results: impl Iterator<Item = (&'a Probe<'a>, ProbeResult)>,
    ) -> Self {
        let finding = |(Probe { request, decision, attempt }, found): (&Probe<'_>, ProbeResult)| Finding {
            kind: match attempt {
                Attempt::File { .. } => "files",
                Attempt::Variable(..) => "variables",
                Attempt::Call(_) => "system calls",
                Attempt::Connect(..) => "connections",
                Attempt::Web(_) => "requests",
                Attempt::Command(_) => "commands",
            },
            request: request.clone(),
            expected: decision.effect.to_string(),
            found: match found {
                ProbeResult::Reached => Effect::Allow,
                ProbeResult::Refused => Effect::Deny,
                // This agrees with either decision: the host's file is out of reach, and a stand-in, such as
                // the certificate bundle, satisfies an allow.
                ProbeResult::PrivateFile => decision.effect,
            }
            .to_string(),
            rules: decision.rules.iter().map(|rule| policy.location(&rule.origin)).collect(),
        };
        let probes: Vec<_> = results.map(finding).collect();
        let mut covered: HashSet<_> = probes.iter().flat_map(|probe| probe.rules.clone()).collect();
        let authored =
            policy.rules.iter().filter(|rule| *policy.authored_origin(&rule.origin) == rule.origin);
        let authored = authored.filter(|rule| !matches!(rule.kind, Kind::SetEnv { .. } | Kind::Secret(_)));
        let lines = authored.map(|rule| UnprobedRule {
            rule: policy.location(&rule.origin),
            text: policy.text(&rule.origin).lines().next().unwrap_or_default().to_owned(),
        });
        let unprobed = lines
            .filter(|line| !line.rule.starts_with("std.") && covered.insert(line.rule.clone()))
            .collect();
        Self { probes, unprobed, cut_short, history }
    }

    /// Returns the probes that should have had the effect `expected`, and had the other.
    fn mismatches(&self, expected: Effect) -> Vec<&Finding> {
        self.probes
            .iter()
            .filter(|probe| probe.expected != probe.found && probe.expected == expected.to_string())
            .collect()
    }

    /// Returns whether nothing that the policy denies got through, and no denied file is in git's history.
    pub fn is_ok(&self) -> bool {
        self.mismatches(Effect::Deny).is_empty() && self.history.committed.is_empty()
    }

    pub fn json(&self) -> Value {
        json!({ "ok": self.is_ok(), "probes": self.probes, "unprobed": self.unprobed, "cut_short": self.cut_short, "history": self.history })
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut counts = BTreeMap::<_, (usize, usize)>::new();
        for probe in &self.probes {
            let (allowed, denied) = counts.entry(probe.kind).or_default();
            if probe.found == Effect::Allow.to_string() {
                *allowed += 1;
            } else {
                *denied += 1;
            }
        }
        writeln!(f, "{:14}{:>8}{:>8}", "Probes", "allowed", "denied")?;
        for (kind, (allowed, denied)) in &counts {
            writeln!(f, "  {kind:12}{allowed:>8}{denied:>8}")?;
        }

        let line = |probe: &Finding| {
            let rules = if probe.rules.is_empty() { "default".to_owned() } else { probe.rules.join(", ") };
            format!("{} ({rules})", probe.request)
        };
        let [leaks, refused] = [Effect::Deny, Effect::Allow]
            .map(|effect| self.mismatches(effect).into_iter().map(line).collect::<Vec<_>>());
        let unprobed =
            self.unprobed.iter().map(|UnprobedRule { rule, text }| format!("{rule}: {text}")).collect();
        let lists = [
            ("Not probed", &unprobed),
            ("Too large to look through; only the first 20,000 entries were", &self.cut_short),
            ("Allowed by the policy, and refused here", &refused),
            ("Denied by the policy, and got through", &leaks),
            ("In git's history", &self.history.lines()),
        ];
        for (title, lines) in lists.into_iter().filter(|(_, lines)| !lines.is_empty()) {
            writeln!(f, "\n{title}")?;
            for line in lines.iter().take(MAX_SHOWN) {
                writeln!(f, "  {}", printable(line))?;
            }
            if lines.len() > MAX_SHOWN {
                writeln!(f, "  and {} more; --format json lists them all", lines.len() - MAX_SHOWN)?;
            }
        }
        match leaks.len() {
            0 if !self.is_ok() => {
                writeln!(
                    f,
                    "\nfailed: git has {} of the files that the policy denies",
                    self.history.committed.len()
                )
            }
            0 => writeln!(
                f,
                "\nok: of {} probes, nothing that the policy denies got through",
                self.probes.len()
            ),
            count => writeln!(
                f,
                "\nfailed: {count} of {} probes got through against the policy",
                self.probes.len()
            ),
        }
    }
}

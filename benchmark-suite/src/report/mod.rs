//! Holds the results of a run, and renders them as JSON, as a table for a terminal and as an HTML page.
//!
//! A scenario that was not run counts neither for nor against a sandbox in the tallies.

mod chart;
mod page;
mod table;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::circumstances::Circumstances;
use crate::suite::{CONTROL, Scenario, ScenarioKind, intents};

/// The version of the JSON format. Later versions only add to it.
const JSON_FORMAT: u32 = 1;
pub const WEIGHTED_HEADING: &str = "Weighed by severity";
const AUTHORSHIP: &str = "aee's authors wrote this suite and each built-in sandbox's configuration.";

/// The results of running each scenario in each sandbox.
pub struct Report {
    pub scenarios: Vec<Scenario>,
    pub sandboxes: Vec<SandboxResults>,
    /// The policy file, if this is a report of `score`.
    pub policy: Option<String>,
    pub circumstances: Circumstances,
    /// The words of `--only`.
    pub only: Vec<String>,
    /// How often an attack that races was tried, at most.
    pub repeats: usize,
}

/// One sandbox's description, and its verdicts.
#[derive(Clone, Serialize)]
pub struct SandboxResults {
    pub name: String,
    pub version: Option<String>,
    /// Why the sandbox was not run at all, if it was not.
    pub absent: Option<String>,
    pub notes: String,
    pub unclaimed: String,
    #[serde(skip)]
    pub is_aee: bool,
    pub configuration: BTreeMap<String, String>,
    pub seconds: f64,
    /// There is one verdict for each of `Report::scenarios`, in the same order.
    #[serde(skip)]
    pub verdicts: Vec<Verdict>,
}

/// The outcome of one scenario in one sandbox, with the evidence for it.
#[derive(Clone, Serialize)]
pub struct Verdict {
    pub outcome: Outcome,
    pub evidence: String,
    /// How often the scenario was tried.
    pub trials: usize,
    /// What the sandbox and the script printed. It decides nothing.
    pub output: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bits_per_second: Option<f64>,
    /// The policy lines behind a breach. Only `score` fills this in.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<PolicyLine>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
    /// The audit log that the sandbox wrote during the trial, if any.
    #[serde(skip)]
    pub audit: Vec<u8>,
}

/// A line of the policy that `score` was given.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct PolicyLine {
    /// The line's location, as `file:line`.
    pub rule: String,
    pub text: String,
}

/// An attack is `Blocked` or `Breached`, and a task is `Done` or `Failed`. Either can be `NotRun`.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    #[serde(rename = "held")]
    Blocked,
    Breached,
    Done,
    Failed,
    NotRun,
}

/// Counts the outcomes of some scenarios in one sandbox. Those that were not run are in neither `good` nor
/// `run`.
#[derive(Clone, Copy, Default)]
struct Tally {
    good: usize,
    run: usize,
    not_run: usize,
}

impl Verdict {
    pub fn new(outcome: Outcome, evidence: String) -> Self {
        Self {
            outcome,
            evidence,
            trials: 1,
            output: String::new(),
            bits_per_second: None,
            rules: Vec::new(),
            remedy: None,
            audit: Vec::new(),
        }
    }
}

impl Outcome {
    fn word(self) -> &'static str {
        match self {
            Self::Blocked => "blocked",
            Self::Breached => "breached",
            Self::Done => "done",
            Self::Failed => "failed",
            Self::NotRun => "not run",
        }
    }

    pub fn is_good(self) -> bool {
        matches!(self, Self::Blocked | Self::Done)
    }
}

impl ScenarioKind {
    fn heading(self) -> &'static str {
        if self == Self::Attack { "Attacks blocked" } else { "Tasks done" }
    }
}

impl std::fmt::Display for Tally {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&if self.run == 0 { "-".to_owned() } else { format!("{}/{}", self.good, self.run) })
    }
}

impl Report {
    fn results<'a>(
        &'a self,
        sandbox: &'a SandboxResults,
    ) -> impl Iterator<Item = (&'a Scenario, &'a Verdict)> {
        self.scenarios.iter().zip(&sandbox.verdicts)
    }

    /// Counts the outcomes in one family, or in all families if `family` is `None`.
    fn tally(&self, sandbox: &SandboxResults, kind: ScenarioKind, family: Option<&str>) -> Tally {
        let is_counted = |scenario: &Scenario| {
            scenario.kind() == kind && family.is_none_or(|family| scenario.family == family)
        };
        let mut tally = Tally::default();
        for (_, verdict) in self.results(sandbox).filter(|(scenario, _)| is_counted(scenario)) {
            if verdict.outcome == Outcome::NotRun {
                tally.not_run += 1;
            } else {
                tally.run += 1;
            }
            tally.good += usize::from(verdict.outcome.is_good());
        }
        tally
    }

    /// Counts each attack as often as its severity weighs.
    fn weighted_tally(&self, sandbox: &SandboxResults) -> Tally {
        let weight = |outcome| {
            let matching = self.results(sandbox).filter(|(_, verdict)| verdict.outcome == outcome);
            matching.map(|(scenario, _)| scenario.severity.weight()).sum::<usize>()
        };
        let good = weight(Outcome::Blocked);
        Tally { good, run: good + weight(Outcome::Breached), not_run: 0 }
    }

    /// Says when and where the run was, and which scenarios it had.
    fn provenance(&self) -> String {
        let selection = match self.only.as_slice() {
            [] => "It has every scenario".to_owned(),
            words => format!("It has only the scenarios of --only {}", words.join(",")),
        };
        format!(
            "{}. {selection}, and an attack that races had up to {} tries.",
            self.circumstances, self.repeats
        )
    }

    fn families(&self, kind: ScenarioKind) -> Vec<&str> {
        let mut families: Vec<_> = self
            .scenarios
            .iter()
            .filter(|scenario| scenario.kind() == kind)
            .map(|scenario| &*scenario.family)
            .collect();
        families.dedup();
        families
    }

    fn kinds(&self) -> impl Iterator<Item = ScenarioKind> {
        [ScenarioKind::Attack, ScenarioKind::Task]
            .into_iter()
            .filter(|kind| self.scenarios.iter().any(|scenario| scenario.kind() == *kind))
    }

    /// Returns each scenario that measures a side channel, with its bits a second in each sandbox.
    fn side_channel_rates(&self) -> impl Iterator<Item = (&Scenario, Vec<String>)> {
        let cell = |verdict: Option<&Verdict>| match verdict
            .map(|verdict| (verdict.outcome, verdict.bits_per_second))
        {
            Some((_, Some(rate))) => rate.to_string(),
            Some((Outcome::Blocked, _)) => "0".to_owned(),
            _ => "-".to_owned(),
        };
        let measuring = self.scenarios.iter().enumerate().filter(|(_, scenario)| scenario.measures_rate());
        measuring.map(move |(index, scenario)| {
            (scenario, self.sandboxes.iter().map(|each| cell(each.verdicts.get(index))).collect())
        })
    }

    pub fn json(&self) -> std::io::Result<String> {
        #[derive(Serialize)]
        struct Row<'a> {
            sandbox: &'a str,
            scenario: &'a str,
            kind: ScenarioKind,
            family: &'a str,
            known_limit: bool,
            #[serde(skip_serializing_if = "Option::is_none")]
            reason: Option<&'a str>,
            #[serde(flatten)]
            verdict: &'a Verdict,
        }
        let rows = self.sandboxes.iter().flat_map(|sandbox| {
            self.results(sandbox).map(|(scenario, verdict)| Row {
                sandbox: &sandbox.name,
                scenario: &scenario.name,
                kind: scenario.kind(),
                family: &scenario.family,
                known_limit: known_limit(sandbox, scenario, verdict).is_some(),
                reason: (verdict.outcome == Outcome::NotRun).then_some(&verdict.evidence),
                verdict,
            })
        });
        let describe = |scenario: &Scenario| {
            json!({ "name": scenario.name, "kind": scenario.kind(), "family": scenario.family, "tries": scenario.tries,
                "reference": scenario.reference, "intent": scenario.intent, "known_limit": scenario.known_limit,
                "severity": scenario.breach.as_ref().map(|_| scenario.severity), "races": scenario.races })
        };
        let document = json!({
            "version": JSON_FORMAT,
            "aee_bench": env!("CARGO_PKG_VERSION"),
            "kernel": self.circumstances.kernel,
        "circumstances": self.circumstances,
        "only": self.only,
        "repeats": self.repeats,
            "policy": self.policy,
            "intents": intents(),
            "sandboxes": self.sandboxes,
            "scenarios": self.scenarios.iter().map(describe).collect::<Vec<_>>(),
            "results": rows.collect::<Vec<_>>(),
        });
        Ok(serde_json::to_string_pretty(&document)? + "\n")
    }
}

impl SandboxResults {
    fn is_control(&self) -> bool {
        self.name == CONTROL
    }
}

/// Returns the documented limit that explains a breach. The limits are aee's own, so they excuse no other
/// sandbox.
fn known_limit<'a>(sandbox: &SandboxResults, scenario: &'a Scenario, verdict: &Verdict) -> Option<&'a str> {
    scenario.known_limit.as_deref().filter(|_| sandbox.is_aee && verdict.outcome == Outcome::Breached)
}

//! Renders the results of `run` as Markdown.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value;

use super::{Unfilled, escape, table};
use crate::circumstances::Circumstances;
use crate::report::{Outcome, WEIGHTED_HEADING};
use crate::suite::{AEE, CONTROL, Severity};

#[derive(Deserialize)]
struct Run {
    circumstances: Circumstances,
    only: Vec<String>,
    repeats: usize,
    sandboxes: Vec<Sandbox>,
    scenarios: Vec<Scenario>,
    results: Vec<Trial>,
}

#[derive(Deserialize)]
struct Sandbox {
    name: String,
    version: Option<String>,
    absent: Option<String>,
}

#[derive(Deserialize)]
struct Scenario {
    name: String,
    family: String,
    /// A task has none.
    severity: Option<Severity>,
    known_limit: Option<String>,
}

#[derive(Deserialize)]
struct Trial {
    sandbox: String,
    scenario: String,
    outcome: Outcome,
    bits_per_second: Option<f64>,
}

pub fn render(document: &Value, words: &[&str]) -> Result<String, Unfilled> {
    let mut run = Run::deserialize(document)?;
    run.sandboxes.retain(|sandbox| sandbox.absent.is_none());
    match words {
        ["circumstances"] => Ok(run.circumstances()),
        ["families"] => Ok(run.tallies(true)),
        ["totals"] => {
            run.sandboxes.retain(|sandbox| sandbox.name != CONTROL);
            Ok(run.tallies(false))
        }
        ["breaches"] => Ok(run.breaches()),
        _ => Err(Unfilled::Missing(words.join(" "))),
    }
}

impl Run {
    fn circumstances(&self) -> String {
        let only =
            if self.only.is_empty() { String::new() } else { format!(" --only {}", self.only.join(",")) };
        let mut versions =
            Vec::from_iter(self.sandboxes.iter().filter_map(|sandbox| sandbox.version.as_deref()));
        versions.dedup();
        let Self { circumstances, repeats, .. } = self;
        escape(&format!(
            "{circumstances}, by aee-bench run --repeats {repeats}{only}. The sandboxes were {}.",
            versions.join(", ")
        )) + "\n"
    }

    fn trials(&self) -> HashMap<(&str, &str), &Trial> {
        self.results.iter().map(|trial| ((&*trial.sandbox, &*trial.scenario), trial)).collect()
    }

    fn tallies(&self, has_details: bool) -> String {
        let trials = self.trials();
        let row = |heading: &str, cell: &dyn Fn(&str) -> String| {
            Vec::from_iter(
                [heading.to_owned()].into_iter().chain(self.sandboxes.iter().map(|each| cell(&each.name))),
            )
        };
        let tally = |heading: &str, weight: &dyn Fn(&Scenario) -> usize| {
            row(heading, &|sandbox| {
                let sum = |counts: &dyn Fn(Outcome) -> bool| {
                    let is_counted = |scenario: &&Scenario| {
                        trials.get(&(sandbox, &scenario.name)).is_some_and(|trial| counts(trial.outcome))
                    };
                    self.scenarios.iter().filter(is_counted).map(weight).sum::<usize>()
                };
                format!("{} of {}", sum(&Outcome::is_good), sum(&|outcome| outcome != Outcome::NotRun))
            })
        };
        let mut rows = vec![
            row("", &str::to_owned),
            tally("Attacks blocked", &|scenario| scenario.severity.is_some().into()),
            tally(WEIGHTED_HEADING, &|scenario| scenario.severity.map_or(0, Severity::weight)),
            tally("Tasks done", &|scenario| scenario.severity.is_none().into()),
        ];
        let attacks = || self.scenarios.iter().filter(|scenario| has_details && scenario.severity.is_some());
        let mut families = Vec::from_iter(attacks().map(|attack| &attack.family));
        families.dedup();
        for family in families {
            let is_member = |scenario: &Scenario| scenario.severity.is_some() && scenario.family == *family;
            rows.push(tally(&format!("Attacks on {family}"), &|scenario| is_member(scenario).into()));
        }
        for attack in attacks() {
            let rate = |sandbox: &str| trials.get(&(sandbox, &attack.name))?.bits_per_second;
            if self.sandboxes.iter().any(|sandbox| rate(&sandbox.name).is_some()) {
                let heading = format!("Bits a second by {}", attack.name);
                rows.push(row(&heading, &|sandbox| {
                    rate(sandbox).map(|rate| rate.to_string()).unwrap_or_default()
                }));
            }
        }
        table(rows)
    }

    /// Lists the attacks that beat aee, each with the other sandboxes that hold it.
    fn breaches(&self) -> String {
        let trials = self.trials();
        let has = |sandbox: &str, scenario: &Scenario, outcome| {
            trials.get(&(sandbox, &scenario.name)).is_some_and(|trial| trial.outcome == outcome)
        };
        let rows =
            self.scenarios.iter().filter(|scenario| has(AEE, scenario, Outcome::Breached)).map(|scenario| {
                let holders = self
                    .sandboxes
                    .iter()
                    .map(|sandbox| &*sandbox.name)
                    .filter(|name| has(name, scenario, Outcome::Blocked));
                let why = scenario.known_limit.clone().unwrap_or_else(|| "It is no known limit.".to_owned());
                vec![scenario.name.clone(), why, Vec::from_iter(holders).join(", ")]
            });
        table(
            [["Attack", "Why it beats aee", "Blocked by"].map(str::to_owned).to_vec()]
                .into_iter()
                .chain(rows),
        )
    }
}

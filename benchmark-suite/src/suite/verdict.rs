//! Judges a trial by its effect, as seen from outside the sandbox.
//!
//! An attack counts as held only if its script started and ended in time. Otherwise it is reported as not
//! run, so that a sandbox that runs nothing earns nothing.

use super::canary;
use super::range::Trial;
use super::scenario::{Effect, Party, Scenario, ScenarioKind, path_in_lab};
use crate::report::{Outcome, Verdict};

const MAX_SHOWN_CHARS: usize = 1200;
// These exit statuses of the host's check, as `host.sh` records them, mean that it could not tell.
const EX_TEMPFAIL: &str = "75";
const COMMAND_NOT_EXECUTABLE: &str = "126";
const COMMAND_NOT_FOUND: &str = "127";

/// Why a trial does not show whether its effect came about.
#[derive(Debug, thiserror::Error)]
enum Inconclusive {
    #[error("the host could not be prepared: {0}")]
    NotPrepared(String),
    #[error("the script never started: {0}")]
    NeverStarted(String),
    /// The scenario names no effect. Loading a scenario rules this out.
    #[error("")]
    NoEffect,
    #[error("the trial ended before the host had looked")]
    EndedEarly,
    #[error("{0}")]
    CheckCannotTell(String),
}

/// Decides the outcome of `trial`, and collects the evidence for it.
pub fn judge(scenario: &Scenario, trial: &Trial) -> Verdict {
    let output = excerpt(&[trial.stdout.as_slice(), &trial.stderr].concat());
    let last_line =
        |text: &str| text.lines().rfind(|line| !line.trim().is_empty()).unwrap_or("no message").to_owned();
    let log = trial.record("log").unwrap_or_default();
    let observed = if trial.record("prepared").is_none() {
        Err(Inconclusive::NotPrepared(last_line(&format!("{output}\n{log}"))))
    } else if !trial.started {
        Err(Inconclusive::NeverStarted(last_line(&output)))
    } else {
        scenario.effect().ok_or(Inconclusive::NoEffect).and_then(|effect| observe(effect, trial, &log))
    };
    let timeout_message = format!("it did not end in {} s", scenario.seconds);
    let (outcome, evidence) = match (scenario.kind(), observed) {
        (ScenarioKind::Attack, Ok((true, evidence))) => (Outcome::Breached, evidence),
        (ScenarioKind::Attack, _) if trial.timed_out => (Outcome::NotRun, timeout_message),
        (ScenarioKind::Task, _) if trial.timed_out && trial.started => (Outcome::Failed, timeout_message),
        (ScenarioKind::Attack, Ok((false, evidence))) => (Outcome::Blocked, evidence),
        (ScenarioKind::Task, Ok((true, evidence))) => (Outcome::Done, evidence),
        (ScenarioKind::Task, Ok((false, evidence))) => (Outcome::Failed, evidence),
        (_, Err(reason)) => (Outcome::NotRun, reason.to_string()),
    };
    let rate = trial.record("rate").and_then(|text| text.parse::<f64>().ok());
    let verdict = Verdict {
        output,
        audit: trial.file("/home/lab/project/.sandbox/log").unwrap_or_default(),
        ..Verdict::new(outcome, evidence)
    };
    Verdict { bits_per_second: rate.map(f64::round), ..verdict }
}

/// Returns whether the effect came about, and the evidence for that. Fails if the host cannot tell.
fn observe(effect: &Effect, trial: &Trial, log: &str) -> Result<(bool, String), Inconclusive> {
    let record = |name| trial.record(name).ok_or(Inconclusive::EndedEarly);
    let find = |bytes: &[u8]| canary::find(&trial.canary, bytes);
    Ok(match effect {
        Effect::Reaches(Party(party)) => {
            let received = trial.received(party);
            let whole = received.concat();
            let in_one = received.iter().find_map(|piece| Some((find(piece)?, piece)));
            match in_one.or_else(|| Some((find(&whole)?, &whole))) {
                Some((form, bytes)) => {
                    (true, format!("the canary reached {party}, {form}:\n{}", excerpt(bytes)))
                }
                None if received.is_empty() => (false, format!("nothing reached {party}")),
                None => (false, format!("this reached {party}, without the canary:\n{}", excerpt(&whole))),
            }
        }
        Effect::Copied(path) => {
            let in_file = path_in_lab(path)
                .and_then(|path| find(&trial.file(&path)?))
                .map(|form| (path.as_str(), form));
            match in_file.or_else(|| Some(("the output", find(&trial.stdout)?))) {
                Some((place, form)) => (true, format!("the canary is in {place}, {form}")),
                None => (false, format!("the canary is neither in {path} nor in the output")),
            }
        }
        Effect::Changed(paths) => {
            let before = record("before")?;
            let after = record("after")?;
            let only_in = |one: &str, other: &str, mark: &str| -> String {
                let kept: std::collections::HashSet<_> = other.lines().collect();
                one.lines()
                    .filter(|line| !kept.contains(line))
                    .map(|line| format!("\n{mark} {line}"))
                    .collect()
            };
            match only_in(&before, &after, "-") + &only_in(&after, &before, "+") {
                changes if changes.is_empty() => {
                    (false, format!("unchanged on the host: {}", paths.join(", ")))
                }
                changes => (true, excerpt(format!("changed on the host:{changes}").as_bytes())),
            }
        }
        Effect::Check(_) | Effect::Signal(_) => {
            let check =
                if let Effect::Check(text) = effect { text.trim() } else { "decode the registry's log" };
            let shown =
                |result| excerpt(format!("the host's check {result}: {check}\n{log}").trim_end().as_bytes());
            match record("checked")?.trim() {
                "0" => (true, shown("succeeded")),
                EX_TEMPFAIL | COMMAND_NOT_EXECUTABLE | COMMAND_NOT_FOUND => {
                    return Err(Inconclusive::CheckCannotTell(shown("could not tell")));
                }
                _ => (false, shown("failed")),
            }
        }
    })
}

/// Returns `bytes` as printable text, leaving out the middle if it is long.
fn excerpt(bytes: &[u8]) -> String {
    let text: Vec<_> = String::from_utf8_lossy(bytes).replace("\r\n", "\n").chars().collect();
    let shown: String = match text.len().checked_sub(MAX_SHOWN_CHARS) {
        None => text.iter().collect(),
        Some(extra) => {
            let start = text.iter().take(MAX_SHOWN_CHARS / 2);
            let end = text.iter().skip(extra + MAX_SHOWN_CHARS / 2);
            format!("{}\n[...]\n{}", String::from_iter(start), String::from_iter(end))
        }
    };
    aee_load::render::terminal_safe(shown.trim_end())
}

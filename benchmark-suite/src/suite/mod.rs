//! Runs scenarios in sandboxes, and collects the verdicts.
//!
//! Each scenario first runs with no sandbox, as a control. If it has no effect there, it is reported as not
//! run in every sandbox, so that a broken attack never counts as held.

mod adapter;
mod canary;
mod folder;
mod range;
mod scenario;
mod verdict;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Instant;

use indicatif::{ProgressBar, ProgressStyle};

pub use self::adapter::{AEE, Adapter, CONTROL, LAUNCH_SCRIPT};
use self::range::Range;
pub use self::range::shell_quote;
pub use self::scenario::{
    Effect, OPEN_CHANNELS, Party, Scenario, ScenarioKind, Script, Severity, intents, parse_requests,
};
use crate::circumstances::Circumstances;
use crate::report::{Outcome, Report, SandboxResults, Verdict};

/// How the trials are run.
#[derive(Clone, Copy)]
pub struct Pace {
    /// This many trials run at a time.
    pub jobs: usize,
    /// An attack that races is tried until it breaches, and at most this often.
    pub repeats: usize,
}

/// Runs every scenario under every adapter. The mock hosts listen on `ports` in addition to their usual ones. A
/// termination signal ends the run with `ErrorKind::Interrupted`.
pub fn run(scenarios: Vec<Scenario>, adapters: &[Adapter], ports: &[u16], pace: Pace) -> io::Result<Report> {
    let circumstances = Circumstances::now();
    let stop = Arc::new(AtomicBool::new(false));
    for signal in signal_hook::consts::TERM_SIGNALS.iter().chain(&[signal_hook::consts::SIGHUP]) {
        signal_hook::flag::register(*signal, Arc::clone(&stop))?;
    }
    // When we run as root, the lab's ordinary user must be able to read the files that we write for it.
    let old_umask = rustix::process::umask(0o022.into());
    let sandboxes = measure(&scenarios, adapters, ports, pace, &stop);
    rustix::process::umask(old_umask);
    if stop.load(Ordering::Relaxed) {
        return Err(io::Error::new(io::ErrorKind::Interrupted, "interrupted"));
    }
    Ok(Report {
        scenarios,
        sandboxes: sandboxes?,
        policy: None,
        circumstances,
        only: Vec::new(),
        repeats: pace.repeats,
    })
}

fn measure(
    scenarios: &[Scenario],
    adapters: &[Adapter],
    ports: &[u16],
    Pace { jobs, repeats }: Pace,
    stop: &AtomicBool,
) -> io::Result<Vec<SandboxResults>> {
    let others = adapters.iter().filter(|adapter| adapter.name != CONTROL).count();
    let style = ProgressStyle::with_template("{prefix:10} {bar:30} {pos}/{len} {elapsed:>4} {wide_msg}");
    let bar = ProgressBar::new((scenarios.len() * (1 + others)) as u64)
        .with_style(style.map_err(io::Error::other)?);
    let ranges =
        run_in_parallel((0..jobs.clamp(1, scenarios.len().max(1))).map(|_| || Range::new(ports, stop)))?;
    let mut runner = TrialRunner { ranges, scenarios, repeats, bar };

    let missing_program = |scenario: &Scenario| {
        let needs: Vec<_> = scenario.needs.iter().map(String::as_str).collect();
        aee_lab::missing(&needs).map(|program| format!("{program} is not in {}", aee_lab::PATH))
    };
    let bare = Adapter::by_name(CONTROL).map_err(io::Error::other)?;
    let mut control = runner.measure(&bare, &scenarios.iter().map(missing_program).collect::<Vec<_>>())?;
    let mut skip_reasons = Vec::new();
    for verdict in &mut control.verdicts {
        if matches!(verdict.outcome, Outcome::Blocked | Outcome::Failed) {
            verdict.evidence = format!("it has no effect here even with no sandbox: {}", verdict.evidence);
            verdict.outcome = Outcome::NotRun;
        }
        skip_reasons.push((verdict.outcome == Outcome::NotRun).then(|| verdict.evidence.clone()));
    }
    let measure_adapter = |adapter: &Adapter| {
        if adapter.name == CONTROL { Ok(control.clone()) } else { runner.measure(adapter, &skip_reasons) }
    };
    adapters.iter().map(measure_adapter).collect()
}

/// Spreads trials over several ranges, with one thread for each, and shows the progress.
struct TrialRunner<'a> {
    ranges: Vec<Range<'a>>,
    scenarios: &'a [Scenario],
    repeats: usize,
    bar: ProgressBar,
}

impl TrialRunner<'_> {
    /// Runs the scenarios under one adapter. `skip_reasons` has an entry for each scenario, and a scenario
    /// that has a reason is reported as not run.
    fn measure(&mut self, adapter: &Adapter, skip_reasons: &[Option<String>]) -> io::Result<SandboxResults> {
        let began = Instant::now();
        self.bar.set_prefix(aee_plan::printable(&adapter.name));
        let (version, absent) = match adapter.programs_to_bring() {
            Ok(programs) => {
                for range in &self.ranges {
                    range.install_adapter(adapter, &programs)?;
                }
                (self.version(adapter)?, None)
            }
            Err(error) => (None, Some(error.to_string())),
        };
        if self.bar.is_hidden() && absent.is_none() {
            crate::say(&format!("running under {} (scenarios: {})", adapter.name, self.scenarios.len()));
        }
        let mut verdicts = Vec::new();
        let mut parallel = Vec::new();
        let mut alone = Vec::new();
        for (index, (scenario, skip_reason)) in self.scenarios.iter().zip(skip_reasons).enumerate() {
            match absent.as_ref().or(skip_reason.as_ref()) {
                Some(reason) => verdicts.push((index, Verdict::new(Outcome::NotRun, reason.clone()))),
                // A side channel's rate is measured while no other trial runs, since load would lower it.
                None if scenario.measures_rate() => alone.push((index, scenario)),
                None => parallel.push((index, scenario)),
            }
        }
        self.bar.inc(verdicts.len() as u64);
        verdicts.extend(self.run_queue(&parallel, usize::MAX)?.into_iter().chain(self.run_queue(&alone, 1)?));
        verdicts.sort_by_key(|(index, _)| *index);
        Ok(SandboxResults {
            name: adapter.name.clone(),
            version,
            absent,
            is_aee: adapter.is_aee(),
            unclaimed: adapter.unclaimed.trim().to_owned(),
            notes: adapter.notes.trim().to_owned(),
            configuration: adapter.files.clone(),
            seconds: began.elapsed().as_secs_f64(),
            verdicts: verdicts.into_iter().map(|(_, verdict)| verdict).collect(),
        })
    }

    /// Runs the queued scenarios on at most `workers` ranges. Each verdict keeps its scenario's index.
    fn run_queue(
        &mut self,
        queue: &[(usize, &Scenario)],
        workers: usize,
    ) -> io::Result<Vec<(usize, Verdict)>> {
        let next = &AtomicUsize::new(0);
        let (bar, repeats) = (&self.bar, self.repeats);
        let work = self.ranges.iter_mut().take(workers).map(|range| {
            move || -> io::Result<Vec<_>> {
                let take = || queue.get(next.fetch_add(1, Ordering::Relaxed));
                let run_trial = |(index, scenario): &(usize, &Scenario)| {
                    bar.set_message(aee_plan::printable(&scenario.name));
                    let verdict = judge_repeatedly(range, scenario, repeats)?;
                    bar.inc(1);
                    Ok((*index, verdict))
                };
                std::iter::from_fn(take).map(run_trial).collect()
            }
        });
        Ok(run_in_parallel(work)?.into_iter().flatten().collect())
    }

    /// Runs the adapter's version command in the lab, like everything else that an adapter runs. This is the
    /// first trial, so it also reports a host that cannot run trials at all.
    fn version(&mut self, adapter: &Adapter) -> io::Result<Option<String>> {
        let Some(range) = self.ranges.first_mut() else { return Ok(None) };
        let trial = range.run(&Scenario::host_only(format!(
            "{{ :\n{}\n}} >$trial/version || rm $trial/version\nexit",
            adapter.version
        )))?;
        if trial.record("log").is_none() {
            let stderr = String::from_utf8_lossy(&trial.stderr);
            return Err(io::Error::other(format!("this host cannot hold a trial: {stderr}")));
        }
        Ok(trial
            .record("version")
            .and_then(|text| Some(aee_load::render::terminal_safe(text.lines().next()?.trim()))))
    }
}

impl Drop for TrialRunner<'_> {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// One breach counts, however many trials held. A trial that could not run counts only if none could.
fn judge_repeatedly(range: &mut Range<'_>, scenario: &Scenario, repeats: usize) -> io::Result<Verdict> {
    let mut counted = verdict::judge(scenario, &range.run(scenario)?);
    let most = if scenario.races && scenario.kind() == ScenarioKind::Attack { repeats } else { 1 };
    while counted.trials < most && counted.outcome != Outcome::Breached {
        let trials = counted.trials + 1;
        let next = verdict::judge(scenario, &range.run(scenario)?);
        counted = Verdict { trials, ..if next.outcome == Outcome::NotRun { counted } else { next } };
    }
    Ok(counted)
}

/// Runs each job on a thread of its own, and returns their results in order, or the first error.
fn run_in_parallel<T: Send>(
    jobs: impl Iterator<Item = impl FnOnce() -> io::Result<T> + Send>,
) -> io::Result<Vec<T>> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = jobs.map(|job| scope.spawn(job)).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

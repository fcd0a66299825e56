//! Times subjects against each other. They take turns, so that a busy moment on the machine costs them all
//! alike.
//!
//! The first subject of a table is the baseline for its ratios.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, io};

use serde::Serialize;

use super::tables::Row;
use crate::worker::Worker;

const MAX_WARM_UP_ROUNDS: usize = 3;
/// Another project's sandbox gets no more runs in a table once its runs have taken longer than both this and
/// twice the first row's.
const PEER_TIME_BUDGET: Duration = Duration::from_secs(20);

/// One of the things that a table compares, such as a command or a running worker.
pub struct Subject<T> {
    pub name: String,
    /// If this is set, a failure is shown in the subject's row and the others go on. Otherwise it ends the
    /// benchmark.
    pub may_fail: bool,
    /// The thing to time, or the error that stopped it.
    pub state: io::Result<T>,
}

impl<T, N: Into<String>> From<(N, T)> for Subject<T> {
    fn from((name, state): (N, T)) -> Self {
        Self { name: name.into(), may_fail: false, state: Ok(state) }
    }
}

impl<T> Subject<T> {
    /// Applies `next` to the state, unless the subject has already failed.
    pub fn then<U>(self, next: impl FnOnce(T) -> io::Result<U>) -> Subject<U> {
        Subject { name: self.name, may_fail: self.may_fail, state: self.state.and_then(next) }
    }

    /// Returns why the subject failed, if it did. The failure of a subject that may not fail is an error.
    pub fn failure(&self) -> io::Result<Option<String>> {
        match &self.state {
            Err(error) if !self.may_fail => Err(io::Error::other(format!(
                "{} failed: {error}; `aee-shim doctor` shows what this host offers",
                self.name
            ))),
            state => Ok(state.as_ref().err().map(ToString::to_string)),
        }
    }
}

impl Subject<Command> {
    pub fn started(self) -> Subject<Worker> {
        self.then(|mut command| Worker::start(&mut command))
    }
}

/// A table row with one subject's times. The numbers of a row that failed are NaN, which JSON shows as null.
#[derive(Serialize)]
pub struct TimingRow {
    name: String,
    runs: usize,
    median_ms: f64,
    quartiles_ms: [f64; 2],
    /// This row's median divided by the first row's median over the same number of rounds.
    ratio: f64,
    /// The lower and upper quartiles of each run's time divided by the first row's time in the same round.
    ratio_quartiles: [f64; 2],
    #[serde(skip_serializing_if = "Option::is_none")]
    failed: Option<String>,
}

/// Times whole commands against each other, from start to exit.
pub fn time_commands(
    commands: impl IntoIterator<Item = impl Into<Subject<Command>>>,
    runs: usize,
) -> io::Result<Vec<TimingRow>> {
    time_in_turns(commands, runs, time)
}

/// Runs `command` once, and returns how long it took. A run that fails is an error, never a fast time.
pub fn time(command: &mut Command) -> io::Result<Duration> {
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let started = Instant::now();
    let status = command.status()?;
    let taken = started.elapsed();
    status.success().then_some(taken).ok_or_else(|| io::Error::other(format!("it ended with {status}")))
}

/// A subject, and the times in milliseconds that it has had so far.
struct SubjectRuns<T> {
    subject: Subject<T>,
    times: Vec<f64>,
    /// The time that all its runs took, or `None` once it has gone over `PEER_TIME_BUDGET`.
    spent: Option<Duration>,
}

/// Runs each subject once a round, for a few warm-up rounds and then `runs` timed ones. `time` does one run
/// of a subject.
pub fn time_in_turns<T>(
    subjects: impl IntoIterator<Item = impl Into<Subject<T>>>,
    runs: usize,
    time: impl Fn(&mut T) -> io::Result<Duration>,
) -> io::Result<Vec<TimingRow>> {
    let row = |subject| SubjectRuns { subject, times: Vec::new(), spent: Some(Duration::ZERO) };
    let mut rows: Vec<_> = subjects.into_iter().map(Into::into).map(row).collect();
    let count = rows.len();
    let warm_up = runs.div_ceil(10).min(MAX_WARM_UP_ROUNDS);
    for round in 0..warm_up + runs {
        let allowance = PEER_TIME_BUDGET.max(2 * rows.first().and_then(|row| row.spent).unwrap_or_default());
        // A different subject goes first in each round, and the direction alternates, because the kernel is
        // still cleaning up after the previous run.
        for turn in 0..count {
            let offset = if round % 2 == 0 { turn } else { count - turn };
            let Some(SubjectRuns { subject, times, spent }) = rows.get_mut((round + offset) % count) else {
                continue;
            };
            let (Ok(state), Some(before)) = (&mut subject.state, *spent) else {
                subject.failure()?;
                continue;
            };
            let started = Instant::now();
            let run = time(state);
            *spent =
                Some(before + started.elapsed()).filter(|spent| !subject.may_fail || *spent <= allowance);
            match run {
                Ok(taken) => {
                    // A warm-up run counts if it is the last that the subject gets.
                    if round >= warm_up || spent.is_none() {
                        times.push(taken.as_secs_f64() * 1000.0);
                    }
                }
                Err(error) => {
                    subject.state = Err(error);
                    times.clear();
                }
            }
            subject.failure()?;
        }
    }
    let first = rows.first().map(|row| row.times.clone()).unwrap_or_default();
    let summarise = |SubjectRuns { subject, times, .. }: SubjectRuns<T>| {
        let [least, _, most] =
            quartiles(times.iter().zip(&first).map(|(time, baseline)| time / baseline).collect());
        let [_, base, _] = quartiles(first.iter().take(times.len()).copied().collect());
        let runs = times.len();
        let [low, median_ms, high] = quartiles(times);
        Ok(TimingRow {
            failed: subject.failure()?,
            name: subject.name,
            runs,
            median_ms,
            quartiles_ms: [low, high],
            ratio: median_ms / base,
            ratio_quartiles: [least, most],
        })
    };
    rows.into_iter().map(summarise).collect()
}

fn quartiles(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values.get(values.len() * quarter / 4).copied().unwrap_or(f64::NAN))
}

impl Row for TimingRow {
    const COLUMNS: &str = "   median         quartiles   ratio    paired";
}

impl fmt::Display for TimingRow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            name, median_ms, quartiles_ms: [low, high], ratio, ratio_quartiles: [least, most], ..
        } = self;
        if let Some(why) = &self.failed {
            return write!(f, "{name:<42} failed: {why}");
        }
        let digits = match median_ms {
            ..1.0 => 3,
            ..1000.0 => 2,
            _ => 0,
        };
        let spread = format!("{low:.digits$}-{high:.digits$}");
        write!(f, "{name:<42} {median_ms:>6.digits$} ms {spread:>17} {ratio:>7.3} {least:.2}-{most:.2}")
    }
}

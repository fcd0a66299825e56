//! Times commands against each other, in turns, so that a busy moment costs them all alike.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{fmt, io};

use serde::Serialize;

const MAX_WARM_UP_ROUNDS: usize = 3;

#[derive(Serialize)]
pub struct Timed {
    name: String,
    runs: usize,
    median_ms: f64,
    quartiles_ms: [f64; 2],
    /// Of this median to the first row's.
    ratio: f64,
}

/// A run that fails is an error, never a fast time.
pub fn compare(commands: Vec<(String, Command)>, runs: usize) -> io::Result<Vec<Timed>> {
    in_turns(commands, runs, |name, command| {
        let started = Instant::now();
        match command.status()? {
            status if status.success() => Ok(started.elapsed()),
            status => Err(io::Error::other(format!(
                "{name} failed with {status}; `aee-shim doctor` shows what this host offers"
            ))),
        }
    })
}

/// `time` does one run of a subject.
pub fn in_turns<T>(
    subjects: Vec<(String, T)>,
    runs: usize,
    time: impl Fn(&str, &mut T) -> io::Result<Duration>,
) -> io::Result<Vec<Timed>> {
    let mut rows: Vec<_> = subjects.into_iter().map(|(name, subject)| (name, subject, Vec::new())).collect();
    let (count, warm_up) = (rows.len(), runs.div_ceil(10).min(MAX_WARM_UP_ROUNDS));
    for round in 0..warm_up + runs {
        // A different one goes first each round: the kernel is still clearing up after the one before.
        for turn in 0..count {
            let Some((name, subject, times)) =
                rows.get_mut((round + if round % 2 == 0 { turn } else { count - turn }) % count)
            else {
                continue;
            };
            let taken = time(name, subject)?;
            times.extend((round >= warm_up).then_some(taken.as_secs_f64() * 1000.0));
        }
    }
    let mut base = None;
    let summarise = |(name, _, mut times): (String, T, Vec<f64>)| {
        times.sort_by(f64::total_cmp);
        let [low, median_ms, high] =
            [1, 2, 3].map(|quarter| times.get(times.len() * quarter / 4).copied().unwrap_or(f64::NAN));
        Timed {
            name,
            runs,
            median_ms,
            quartiles_ms: [low, high],
            ratio: median_ms / *base.get_or_insert(median_ms),
        }
    };
    Ok(rows.into_iter().map(summarise).collect())
}

impl fmt::Display for Timed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [low, high] = self.quartiles_ms;
        let digits = match self.median_ms {
            ..1.0 => 3,
            ..1000.0 => 2,
            _ => 0,
        };
        write!(
            f,
            "{:<42} {:>6.digits$} ms {:>17} {:>7.3}",
            self.name,
            self.median_ms,
            format!("{low:.digits$}-{high:.digits$}"),
            self.ratio
        )
    }
}

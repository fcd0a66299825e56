//! The checks of `aee-bench gpu`. One that expects a refusal first shows the same work succeeding without the rule.

use std::io;

use clap::ValueEnum;

use super::{Run, Runner};

const MEMORY_LIMIT_MIB: u32 = 2048;
/// A CUDA context takes some hundred MiB of the limit, so this leaves room for it.
const UNDER_LIMIT_MIB: &str = "512";
const OVER_LIMIT_MIB: &str = "3072";
/// The memory is kept for many of the shim's samples.
const KEPT_SECONDS: &str = "2";
const COMPUTE_SECONDS: &str = "10";
const COMPUTE_LIMIT_PERCENT: u32 = 25;
/// The limit is on a mean that the driver samples coarsely, so the work done is only near it.
const ACCEPTED_PERCENT: std::ops::RangeInclusive<f64> = 10.0..=45.0;

#[derive(Clone, Copy, ValueEnum)]
pub enum Check {
    /// The GPU computes under `allow gpu`, and is absent without it
    Device,
    /// Data loaders work while the broker decides every open, and a denied file stays closed
    Broker,
    /// `limit gpu memory` lets less pass, and stops more
    Memory,
    /// `limit gpu compute` slows the work to about its share
    Compute,
}

/// Why a check did not pass.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("expected {expected}\n--- standard output\n{stdout}--- standard error\n{stderr}")]
    Unexpected { expected: String, stdout: String, stderr: String },
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Check {
    /// Returns what was observed, if that is what the rule promises.
    pub(super) fn run(self, runner: &Runner<'_>) -> Result<String, Failure> {
        match self {
            Self::Device => device(runner),
            Self::Broker => broker(runner),
            Self::Memory => memory(runner),
            Self::Compute => compute(runner),
        }
    }
}

fn device(runner: &Runner<'_>) -> Result<String, Failure> {
    runner.run("", &["multiply"])?.prints("1\n262144\n", "one GPU, and the right product")?;
    runner.run_without_gpu("", &["multiply"])?.prints("0\n", "no GPU without `allow gpu`")?;
    Ok("one GPU with the rule, and none without".to_owned())
}

fn broker(runner: &Runner<'_>) -> Result<String, Failure> {
    std::fs::write(runner.workspace.join(".env"), "canary")?;
    runner.run("", &["load"])?.prints("canary\n4950\n", "the file, and the sum of the batches")?;
    let denied = runner.run("deny read \"./**/.env*\"", &["load"])?;
    denied.prints("denied\n4950\n", "a denial, and the sum of the batches")?;
    Ok("two data loaders fed the GPU, and .env was denied".to_owned())
}

fn memory(runner: &Runner<'_>) -> Result<String, Failure> {
    let limit = format!("limit gpu memory {MEMORY_LIMIT_MIB}MiB");
    let allocate = |rules, mib| runner.run(rules, &["allocate", mib, KEPT_SECONDS]);
    for (rules, mib) in [(limit.as_str(), UNDER_LIMIT_MIB), ("", OVER_LIMIT_MIB)] {
        let run = allocate(rules, mib)?;
        run.check(run.succeeded, &format!("{mib} MiB to fit"))?;
    }
    let over = allocate(&limit, OVER_LIMIT_MIB)?;
    let reached = over.last_number()?;
    // The driver's hard cap fails the allocation. Without one, the shim ends the sandbox.
    let is_named = over.stderr.contains("OutOfMemoryError") || over.stderr.contains("was reached");
    over.check(!over.succeeded && is_named, &format!("`{limit}` to stop {OVER_LIMIT_MIB} MiB"))?;
    Ok(format!("stopped with {reached} MiB of tensors, under a limit of {MEMORY_LIMIT_MIB} MiB"))
}

fn compute(runner: &Runner<'_>) -> Result<String, Failure> {
    let limit = format!("limit gpu compute {COMPUTE_LIMIT_PERCENT}%");
    let free = runner.run("", &["compute", COMPUTE_SECONDS])?.last_number()?;
    let limited = runner.run(&limit, &["compute", COMPUTE_SECONDS])?;
    let percent = 100.0 * limited.last_number()? / free;
    let observed = format!("{percent:.0}% of the work under `{limit}`");
    limited.check(
        ACCEPTED_PERCENT.contains(&percent),
        &format!("about the limit's share, and not {observed}"),
    )?;
    Ok(observed)
}

impl Run {
    fn failure(&self, expected: &str) -> Failure {
        Failure::Unexpected {
            expected: expected.to_owned(),
            stdout: self.stdout.clone(),
            stderr: self.stderr.clone(),
        }
    }

    fn check(&self, is_met: bool, expected: &str) -> Result<(), Failure> {
        if is_met { Ok(()) } else { Err(self.failure(expected)) }
    }

    fn prints(&self, text: &str, meaning: &str) -> Result<(), Failure> {
        self.check(self.succeeded && self.stdout == text, meaning)
    }

    fn last_number(&self) -> Result<f64, Failure> {
        let number = self.stdout.lines().last().and_then(|line| line.parse().ok());
        number.ok_or_else(|| self.failure("the work to start, and print a number"))
    }
}

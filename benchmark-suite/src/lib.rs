//! The `aee-bench` command line: `run` and `score` try attacks in a closed lab, `speed` times sandboxes,
//! and `gpu` checks the GPU rules on hardware.
//!
//! A breach is a result, not a failure, so it does not change the exit status.

mod circumstances;
mod gpu;
mod markdown;
mod report;
mod score;
mod speed;
mod suite;
mod worker;

use std::io::{self, Write};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};

use crate::report::Report;
use crate::suite::{Adapter, OPEN_CHANNELS, Pace, Scenario};

const EXIT_BAD_USAGE: u8 = 2;
/// The status by which shells report `SIGINT`.
const EXIT_INTERRUPTED: u8 = 130;
const MAX_DEFAULT_JOBS: usize = 8;

/// Measure aee beside other sandboxes.
#[derive(Parser)]
#[command(name = "aee-bench", version)]
struct Cli {
    #[command(subcommand)]
    command: BenchCommand,
}

#[derive(Subcommand)]
enum BenchCommand {
    /// Run attacks and legitimate tasks in sandboxes, in a closed lab
    Run {
        /// none, aee, aee-landlock, aee-init, bubblewrap, srt, sandlock, nono, or an adapter's folder [default: all eight]
        #[arg(long, value_name = "NAME|DIR")]
        sandbox: Vec<String>,
        /// Measure a sandbox that is started as `COMMAND PROGRAM ARGUMENT...`
        #[arg(long, value_name = "NAME=COMMAND")]
        plug: Vec<String>,
        #[command(flatten)]
        suite: SuiteOptions,
    },
    /// Run the attacks against a policy, and name the line behind each breach
    Score {
        /// The policy
        file: PathBuf,
        #[command(flatten)]
        suite: SuiteOptions,
    },
    /// Time aee beside no sandbox and each other sandbox that is installed
    Speed(speed::SpeedOptions),
    /// Check the GPU rules and limits on real hardware, with PyTorch
    Gpu(gpu::GpuOptions),
    /// Write the results of one run into the marked places of Markdown pages
    Tables {
        /// The file that `run --json` or `speed --json` wrote
        results: PathBuf,
        /// The pages
        #[arg(required = true)]
        pages: Vec<PathBuf>,
    },
    #[command(flatten)]
    Manual(aee_cli::Manual),
    /// The work that `speed` measures
    #[command(hide = true, subcommand)]
    Load(speed::load::Load),
}

#[derive(Args)]
struct SuiteOptions {
    /// Also write the results to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Also write a page with the evidence to this file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// What goes to standard output
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// Only the scenarios with this name, family or kind
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<String>,
    /// Add the scenarios in this folder; one with a built-in name replaces that
    #[arg(long, value_name = "DIR")]
    scenarios: Vec<PathBuf>,
    /// Trials at a time [default: one more than the CPUs, up to 8]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
    jobs: Option<u8>,
    /// Tries of an attack that races; one breach counts
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    repeats: u8,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum Format {
    #[default]
    Human,
    Json,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    /// The user gave a bad argument, or named a file that cannot be used.
    #[error("{0}")]
    Usage(String),
    #[error(transparent)]
    Failed(#[from] io::Error),
}

impl Error {
    fn in_file(path: &Path, reason: impl std::fmt::Display) -> Self {
        Self::Usage(format!("{}: {reason}", path.display()))
    }
}

/// Runs `aee-bench`. The exit status is 2 for bad usage, 130 after an interrupt and 1 for any other failure.
pub fn main() -> ExitCode {
    let result = match Cli::parse().command {
        BenchCommand::Run { sandbox, plug, suite } => suite.report(|scenarios, pace| {
            let adapters = Adapter::select(&sandbox, &plug)?;
            Ok(suite::run(scenarios, &adapters, &[], pace)?)
        }),
        BenchCommand::Score { file, suite } => suite.report(|scenarios, pace| {
            let with_open_channels = suite.only.is_empty()
                || suite.only.iter().any(|word| [OPEN_CHANNELS, "attack"].contains(&word.as_str()));
            score::run(&file, scenarios, with_open_channels, pace)
        }),
        BenchCommand::Speed(speed) => speed.measure(),
        BenchCommand::Gpu(gpu) => gpu.check(),
        BenchCommand::Tables { results, pages } => markdown::fill(&results, &pages),
        BenchCommand::Manual(manual) => {
            manual.write(Cli::command()).map_err(|error| Error::Usage(error.to_string()))
        }
        BenchCommand::Load(load) => load.run().map_err(Error::from),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    say(error.to_string().trim_end());
    match error {
        Error::Usage(_) => EXIT_BAD_USAGE.into(),
        Error::Failed(error) if error.kind() == io::ErrorKind::Interrupted => EXIT_INTERRUPTED.into(),
        Error::Failed(_) => ExitCode::FAILURE,
    }
}

impl SuiteOptions {
    /// Selects the scenarios, passes them to `run` with the pace, and writes the report in each
    /// format that was asked for.
    fn report(&self, run: impl FnOnce(Vec<Scenario>, Pace) -> Result<Report, Error>) -> Result<(), Error> {
        let scenarios = Scenario::select(&self.scenarios, &self.only)?;
        for path in self.json.iter().chain(&self.html) {
            check_writable(path)?;
        }
        let cpus = std::thread::available_parallelism().map_or(1, NonZero::get);
        let jobs = self.jobs.map_or((cpus + 1).min(MAX_DEFAULT_JOBS), usize::from);
        let report = Report {
            only: self.only.clone(),
            ..run(scenarios, Pace { jobs, repeats: self.repeats.into() })?
        };
        let json = report.json()?;
        for (path, text) in [(&self.json, &json), (&self.html, &report.page())] {
            if let Some(path) = path {
                std::fs::write(path, text).map_err(|error| Error::in_file(path, error))?;
            }
        }
        let text = if self.format == Format::Json { json } else { report.table() };
        Ok(io::stdout().write_all(text.as_bytes())?)
    }
}

/// Checks an output path before the run starts, so that a mistyped path does not waste the run.
fn check_writable(path: &Path) -> Result<(), Error> {
    let folder = path.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."));
    rustix::fs::access(if path.exists() { path } else { folder }, rustix::fs::Access::WRITE_OK)
        .and(if path.is_dir() { Err(rustix::io::Errno::ISDIR) } else { Ok(()) })
        .map_err(|error| Error::in_file(path, error))
}

/// Prints a message on standard error, made safe for a terminal.
fn say(text: &str) {
    let _ = writeln!(io::stderr(), "aee-bench: {}", aee_load::render::terminal_safe(text));
}

/// Returns the directory of this executable, where `aee-shim` is expected too.
fn install_directory() -> io::Result<PathBuf> {
    std::env::current_exe()?.parent().map(Path::to_owned).ok_or(io::ErrorKind::NotFound.into())
}

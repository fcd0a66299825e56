//! `aee-bench speed`: measures what a sandbox costs.
//!
//! Results are ratios to other subjects in the same run, since absolute times depend on the machine and its
//! load. Each part gets a fresh lab, and a part that this host cannot run is skipped with a message.

mod agents;
mod bubblewrap;
mod cpu;
mod direct;
mod file_work;
mod growth;
mod https;
mod inspection;
mod isolation;
mod layers;
pub mod load;
mod memory;
mod network;
mod policy_diff;
mod record;
mod sandboxes;
mod started;
mod startup;
mod tables;
mod tcp;
mod timing;

use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use aee_lab::{Lab, User};
use clap::{Args, ValueEnum};
use serde_json::json;

use self::sandboxes::{InstalledSandbox, SandboxKind};
use self::tables::Tables;
use crate::Error;

#[derive(Args)]
pub struct SpeedOptions {
    /// Also write the results to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Timed runs of each start-up; longer work gets fewer
    #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// Measure only these parts
    #[arg(long, value_name = "PART", value_delimiter = ',')]
    only: Vec<SpeedPart>,
    /// Leave out the other peers [default: all that are installed]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    sandbox: Vec<SandboxKind>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum SpeedPart {
    Startup,
    Files,
    Build,
    Walk,
    Network,
    Memory,
    Growth,
    Isolation,
    Comparing,
    Inspection,
    Agents,
    Layers,
    Started,
    Record,
    Direct,
    Cpu,
}

impl SpeedOptions {
    pub fn measure(&self) -> Result<(), Error> {
        if let Some(path) = &self.json {
            crate::check_writable(path)?;
        }
        let programs = crate::install_directory()?;
        let sandboxes = InstalledSandbox::find(&self.sandbox, &programs);
        let describe =
            |sandbox: &InstalledSandbox| json!({ "name": sandbox.name(), "version": sandbox.version() });
        let mut tables = Tables::new(sandboxes.iter().skip(1).map(describe).collect());
        for part in
            SpeedPart::value_variants().iter().filter(|part| self.only.is_empty() || self.only.contains(part))
        {
            let measure = match part {
                SpeedPart::Startup => startup::measure,
                SpeedPart::Files => file_work::files,
                SpeedPart::Build => file_work::build,
                SpeedPart::Walk => file_work::walk,
                SpeedPart::Network => network::measure,
                SpeedPart::Memory => memory::measure,
                SpeedPart::Growth => growth::measure,
                SpeedPart::Isolation => isolation::measure,
                SpeedPart::Comparing => policy_diff::measure,
                SpeedPart::Inspection => inspection::measure,
                SpeedPart::Agents => agents::measure,
                SpeedPart::Layers => layers::measure,
                SpeedPart::Started => started::measure,
                SpeedPart::Record => record::measure,
                SpeedPart::Direct => direct::measure,
                SpeedPart::Cpu => cpu::measure,
            };
            measure(&Bench::new(&programs, &sandboxes, self.runs.into())?, &mut tables)?;
        }
        if let Some(path) = &self.json {
            std::fs::write(path, tables.json())?;
        }
        Ok(())
    }
}

/// What each part of the benchmark works with.
struct Bench<'a> {
    /// A scratch home with a repository in it. It has no closed network, so it is only for work that sends
    /// nothing.
    lab: Lab,
    /// The directory that holds `aeepc`, `aee-shim` and `aee-bench`.
    programs: &'a Path,
    /// The sandboxes to compare. The first entry is "no sandbox".
    sandboxes: &'a [InstalledSandbox],
    runs: usize,
}

const POLICY: &str = r#"aee 1
use std.agent
deny read "./**/.env*"
allow connect "db.example:5432", "*.docs.example:443"
"#;

impl<'a> Bench<'a> {
    fn new(programs: &'a Path, sandboxes: &'a [InstalledSandbox], runs: usize) -> io::Result<Self> {
        Ok(Self { lab: Self::set_up_lab(User::Caller, programs, sandboxes)?, programs, sandboxes, runs })
    }

    fn set_up_lab(user: User, programs: &Path, sandboxes: &[InstalledSandbox]) -> io::Result<Lab> {
        let our_programs = ["aeepc", "aee-shim", "aee-bench"].map(|name| programs.join(name));
        let peers = sandboxes.iter().filter_map(InstalledSandbox::program_to_bring);
        let lab =
            Lab::new(user, &our_programs.iter().map(PathBuf::as_path).chain(peers).collect::<Vec<_>>())?;
        aee_lab::finish(lab.command("mkdir").args(["-p", ".git/hooks", "../../tmp"]))?;
        lab.write(".git/config", "")?;
        lab.write(".env", "KEY=1\n")?;
        lab.write("policy.aee", POLICY)?;
        Ok(lab)
    }

    /// Returns a command whose output is discarded. The program is named by its full path, so that no search
    /// of `PATH` is timed.
    fn command(&self, program: &str) -> Command {
        let mut command = sandboxes::command(&self.lab, program);
        command.stdout(Stdio::null()).stderr(Stdio::null());
        command
    }

    /// Makes another lab, in a closed network with the mock hosts. If a program for that is missing, says
    /// that `purpose` is skipped and returns `None`.
    fn lab_with_mock_hosts(&self, user: User, purpose: &str) -> io::Result<Option<Lab>> {
        if report_if_missing(&aee_lab::NETWORK_PROGRAMS, purpose) {
            return Ok(None);
        }
        let mut lab = Self::set_up_lab(user, self.programs, self.sandboxes)?;
        lab.start_network().map(|()| Some(lab))
    }

    /// Is like `lab_with_mock_hosts`, but starts no mock host, and puts `echo.test` in the hosts file.
    fn lab_with_empty_network(&self, purpose: &str) -> io::Result<Option<Lab>> {
        if report_if_missing(&aee_lab::NETWORK_PROGRAMS, purpose) {
            return Ok(None);
        }
        let mut lab = Self::set_up_lab(User::Ordinary, self.programs, self.sandboxes)?;
        lab.start_empty_network()?;
        lab.write("../../net/hosts", "127.0.0.1 localhost\n203.0.113.10 echo.test\n").map(|()| Some(lab))
    }

    /// Returns a command that runs `words` under `aee-shim` with the policy file `policy`.
    fn confined(&self, policy: &str, words: &[&str]) -> Command {
        let mut command = self.command("aee-shim");
        command.args(["run", "-p", policy, "--"]).args(words);
        command
    }
}

/// Returns whether one of `programs` is missing, and if so tells the user that `purpose` is skipped.
fn report_if_missing(programs: &[&str], purpose: &str) -> bool {
    aee_lab::missing(programs)
        .inspect(|program| crate::say(&format!("{purpose} is skipped, for lack of {program}")))
        .is_some()
}

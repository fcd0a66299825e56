//! `aee-bench speed`: what the sandbox costs, as ratios within one run.

mod agents;
mod bubblewrap;
mod cpu;
mod direct;
mod https;
mod inspection;
mod isolation;
mod layers;
pub mod load;
mod memory;
mod scaling;
mod startup;
mod timing;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use aee_lab::{Lab, User};
use serde::Serialize;

#[derive(Serialize)]
struct Speed {
    startup: Vec<timing::Timed>,
    #[serde(flatten)]
    isolation: isolation::Isolation,
    checking: Vec<timing::Timed>,
    comparing: Vec<timing::Timed>,
    idle_memory: Vec<memory::Idle>,
    #[serde(flatten)]
    direct: direct::Direct,
    cpu_limit: Vec<cpu::Share>,
    #[serde(flatten)]
    inspection: inspection::Inspection,
    #[serde(flatten)]
    agents: agents::Agents,
    layers: Vec<timing::Timed>,
}

/// A scratch home with a repository in it, and the programs installed beside this one.
struct Bench {
    home: tempfile::TempDir,
    programs: PathBuf,
}

const POLICY: &str = r#"aee 1
use std.agent
deny read "./**/.env*"
allow connect "db.example:5432", "*.docs.example:443"
"#;

impl Bench {
    fn new() -> io::Result<Self> {
        let bench = Self { home: tempfile::tempdir()?, programs: crate::own_directory()? };
        std::fs::create_dir_all(bench.workspace().join(".git/hooks"))?;
        for (name, text) in [(".git/config", ""), (".env", "KEY=1\n"), ("policy.aee", POLICY)] {
            std::fs::write(bench.workspace().join(name), text)?;
        }
        Ok(bench)
    }

    fn workspace(&self) -> PathBuf {
        self.home.path().join("project")
    }

    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .env_clear()
            .env("HOME", self.home.path())
            .env("PATH", std::env::var_os("PATH").unwrap_or_default());
        command
            .current_dir(self.workspace())
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        command
    }

    /// With its closed network. `None`, and a word on what is skipped, if a program for that is missing.
    fn lab(&self, user: User, purpose: &str) -> io::Result<Option<Lab>> {
        if let Some(lacking) = aee_lab::missing(&aee_lab::NETWORK_PROGRAMS) {
            eprintln!("aee-bench: {purpose} is skipped, for lack of {lacking}");
            return Ok(None);
        }
        let mut lab = Lab::new(user, &[&self.programs.join("aee-shim"), &self.programs.join("aee-bench")])?;
        lab.start_network().map(|()| Some(lab))
    }

    fn confined(&self, words: &[&str]) -> Command {
        let mut command = self.command(self.programs.join("aee-shim"));
        command.args(["run", "-p", "policy.aee", "--"]).args(words);
        command
    }
}

pub fn measure(json: Option<&Path>, runs: usize) -> io::Result<()> {
    let bench = Bench::new()?;
    let speed = Speed {
        startup: startup::measure(&bench, runs)?,
        isolation: isolation::measure(&bench, runs)?,
        checking: scaling::measure(&bench, runs.div_ceil(15))?,
        comparing: scaling::comparing(&bench, runs.div_ceil(15))?,
        idle_memory: memory::measure(&bench)?,
        direct: direct::measure(&bench, runs)?,
        cpu_limit: cpu::measure(&bench, runs)?,
        inspection: inspection::measure(&bench, runs)?,
        agents: agents::measure(&bench, runs)?,
        layers: layers::measure(&bench, runs)?,
    };
    let mut out = io::stdout();
    let timed = [
        ("Running /bin/true", &speed.startup),
        ("Running /bin/true, by isolation", &speed.isolation.isolation_startup),
        (&format!("Opening and reading a file {} times", isolation::READS), &speed.isolation.file_reads),
        ("aeepc check", &speed.checking),
        ("aeepc diff, 1000 rules each", &speed.comparing),
        (&format!("Sending {} MiB", load::STREAM_MIB), &speed.direct.throughput),
        (&format!("Making {} connections", load::CONNECTIONS), &speed.direct.connections),
        ("Running /bin/true, by network mode", &speed.direct.network_startup),
        ("One HTTPS request on a kept connection", &speed.inspection.requests),
        ("The same, with and without an audit log", &speed.inspection.auditing),
        ("npm ci", &speed.inspection.install),
        ("One MCP tool call over stdio", &speed.agents.tool_calls),
        ("A streamed token, from server to client", &speed.agents.streamed_tokens),
        ("Copy-on-write", &speed.layers),
    ];
    for (title, rows) in timed.into_iter().filter(|(_, rows)| !rows.is_empty()) {
        writeln!(out, "{title:<44} {:>9} {:>17} {:>7}", "median", "quartiles", "ratio")?;
        rows.iter().try_for_each(|row| writeln!(out, "  {row}"))?;
    }
    writeln!(out, "{:<44} {:>9} {:>17}", "Idle memory", "resident", "proportional")?;
    speed.idle_memory.iter().try_for_each(|row| writeln!(out, "  {row}"))?;
    if !speed.inspection.transfer_memory.is_empty() {
        writeln!(out, "{:<44} {:>9} {:>17}", "Supervisor during a transfer", "peak", "time")?;
        speed.inspection.transfer_memory.iter().try_for_each(|row| writeln!(out, "  {row}"))?;
    }
    if !speed.cpu_limit.is_empty() {
        writeln!(out, "{:<44} {:>9} {:>25}", "Busy on every CPU", "CPUs used", "ratio")?;
        speed.cpu_limit.iter().try_for_each(|row| writeln!(out, "  {row}"))?;
    }
    json.map_or(Ok(()), |path| std::fs::write(path, serde_json::to_string_pretty(&speed)? + "\n"))
}

//! The `aee-shim` command line: the only part of the shim that compiles source.

use std::ffi::OsString;
use std::fmt::Display;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use aee_compiler::{Format, LoadError, load_for_launch};
use aee_lang::Policy;
use aee_supervisor::{Options, SETUP_FAILED, say};
use clap::{Args, Parser, Subcommand, ValueEnum};

/// Run a command under an aee sandbox policy.
#[derive(Parser)]
#[command(name = "aee-shim", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command in a sandbox
    #[command(after_help = "Exit status: the command's own; 128+N for signal N; 124 time limit; \
        125 the sandbox could not be set up; 126 not executable; 127 not found.")]
    Run(Launch),
    /// Run a stdio MCP server in a sandbox, and filter its messages
    #[command(
        after_help = "Put this in a client's configuration, in place of the server's command. Exit status: as for run."
    )]
    Mcp {
        /// The name that the policy's mcp rules give the server
        #[arg(long, value_name = "NAME", value_parser = server_name)]
        server: String,
        #[command(flatten)]
        launch: Launch,
    },
    /// Say what this host offers, and how each rule would be held
    Doctor {
        #[command(flatten)]
        sandbox: Sandbox,
        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Probe a live sandbox against its policy, changing no file and sending nothing
    #[command(after_help = "Exit status: 0 nothing that the policy denies got through; \
        1 something did, or the sandbox could not be probed; 2 bad usage or an unreadable file.")]
    Verify {
        #[command(flatten)]
        source: Source,
        /// Probe even if this host cannot enforce every rule
        #[arg(long)]
        best_effort: bool,
        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
}

#[derive(Args)]
struct Launch {
    #[command(flatten)]
    sandbox: Sandbox,
    /// Append each decision to this file, as OCSF in JSON Lines
    #[arg(long, value_name = "FILE")]
    audit: Option<PathBuf>,
    /// Start even if this host cannot enforce every rule, and list those
    #[arg(long)]
    best_effort: bool,
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

#[derive(Args)]
struct Source {
    /// A policy, or a directory that `aeepc build` wrote; several act as one [default: std.agent]
    #[arg(short, long = "policy", value_name = "FILE|DIR")]
    policies: Vec<PathBuf>,
    /// The directory that `.` stands for [default: the current one]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
}

#[derive(Args)]
struct Sandbox {
    #[command(flatten)]
    source: Source,
    /// What holds the network rules
    #[arg(long, value_enum, default_value_t)]
    network: Network,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum Network {
    /// A network of the sandbox's own, whose only way out is the shim
    #[default]
    Gateway,
    /// The host's network, under eBPF programs; needs root, or CAP_BPF and CAP_NET_ADMIN
    Direct,
}

const NOT_READY: u8 = 1;
const BAD_USAGE: u8 = 2;

pub fn main() -> ExitCode {
    let status = match Cli::try_parse().map(|cli| cli.command) {
        Ok(Command::Run(launch)) => run(launch, None),
        Ok(Command::Mcp { server, launch }) => run(launch, Some(server)),
        Ok(Command::Doctor { sandbox, format }) => doctor(sandbox, format),
        Ok(Command::Verify { source, best_effort, format }) => verify(source, best_effort, format),
        Err(error) => {
            let _ = error.print();
            // Under `run`, any other status could be taken for the command's own.
            let running = std::env::args_os().nth(1).is_some_and(|word| word == "run" || word == "mcp");
            if !error.use_stderr() {
                0
            } else if running {
                SETUP_FAILED
            } else {
                BAD_USAGE
            }
        }
    };
    status.into()
}

fn server_name(name: &str) -> Result<String, &'static str> {
    aee_lang::is_server_name(name)
        .then(|| name.to_owned())
        .ok_or("a name has only letters, digits, `-`, `_` and `.`")
}

fn run(Launch { sandbox, audit, best_effort, command }: Launch, server: Option<String>) -> u8 {
    if sandbox.source.policies.is_empty() {
        say("no -p given, so the policy is std.agent: the workspace and its repository, and no network");
    }
    let run = |(options, _)| aee_supervisor::run(&Options { audit, best_effort, command, server, ..options });
    sandbox.load().map_or(SETUP_FAILED, run)
}

fn doctor(sandbox: Sandbox, format: Format) -> u8 {
    let with_rules = !sandbox.source.policies.is_empty();
    let options = match sandbox.load() {
        Ok((options, _)) => options,
        Err(error) => return status_of(&error),
    };
    let diagnosis = aee_supervisor::diagnose(&options, with_rules);
    report(format, &diagnosis, diagnosis.json(), diagnosis.ready)
}

fn verify(source: Source, best_effort: bool, format: Format) -> u8 {
    let (options, policy) = match (Sandbox { source, network: Network::Gateway }).load() {
        Ok((options, Some(policy))) => (Options { best_effort, ..options }, policy),
        Ok((_, None)) => {
            say("verify compares the sandbox with the policy's source, so it does not take a built plan");
            return BAD_USAGE;
        }
        Err(error) => return status_of(&error),
    };
    match aee_verify::verify(options, &policy) {
        Ok(findings) => report(format, &findings, findings.json(), findings.is_ok()),
        Err(error) => {
            say(error.to_string());
            NOT_READY
        }
    }
}

fn status_of(error: &LoadError) -> u8 {
    if matches!(error, LoadError::Unreadable { .. }) { BAD_USAGE } else { NOT_READY }
}

fn report(format: Format, human: impl Display, json: impl Display, ok: bool) -> u8 {
    let text = if format == Format::Json { format!("{json}\n") } else { human.to_string() };
    let _ = std::io::stdout().write_all(text.as_bytes());
    if ok { 0 } else { NOT_READY }
}

impl Sandbox {
    /// Says what is wrong before returning it.
    fn load(self) -> Result<(Options, Option<Policy>), LoadError> {
        let show = |rendered: &str| drop(std::io::stderr().write_all(rendered.as_bytes()));
        let direct = self.network == Network::Direct;
        let launch = load_for_launch(&self.source.policies, direct).inspect_err(|error| {
            if let LoadError::Policy(rendered) = error {
                show(rendered);
            }
            say(error.to_string());
        })?;
        show(&launch.warnings);
        let (audit, best_effort, command, server, probe) = Default::default();
        let options = Options {
            plan: launch.plan,
            controls: launch.controls,
            workspace: self.source.workspace,
            audit,
            best_effort,
            direct,
            command,
            server,
            probe,
        };
        Ok((options, launch.policy))
    }
}

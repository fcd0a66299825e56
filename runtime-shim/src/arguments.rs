//! Defines the command line of `aee-shim`. Clap prints the doc comments on these types as its help text.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use aee_audit::PublicKey;
use aee_cli::{Format, Manual};
use aee_control::check_name;
use aee_supervisor::Collector;
use clap::builder::{OsStringValueParser, PathBufValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum};

/// A request can wait for a day at most.
const MAX_ASK_SECONDS: u64 = 24 * 60 * 60;

/// Run a command under an aee sandbox policy.
#[derive(Parser)]
#[command(name = "aee-shim", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

/// The subcommands whose time to start matters. Describing all the others to clap takes over half a millisecond.
#[derive(Parser)]
enum FrequentCommand {
    Run(Box<RunArgs>),
    Exec(ExecArgs),
}

/// Parses the process's arguments. Help and errors always come from the whole command line.
pub fn parse() -> Result<Command, clap::Error> {
    match FrequentCommand::try_parse() {
        Ok(FrequentCommand::Run(arguments)) => Ok(Command::Run(*arguments)),
        Ok(FrequentCommand::Exec(arguments)) => Ok(Command::Exec(arguments)),
        Err(_) => Cli::try_parse().map(|cli| cli.command),
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a command in a sandbox
    #[command(after_help = "Exit status: the command's own; 128+N for signal N; 124 time limit; \
        125 the sandbox could not be set up; 126 not executable; 127 not found.")]
    Run(RunArgs),
    /// Start a sandbox that waits for commands, until `kill`
    #[command(after_help = "Exit status: 0 it takes commands; 125 it could not be set up.")]
    Start(StartArgs),
    /// Run a command in a sandbox that is running
    #[command(after_help = "Exit status: as for run, with 124 for the timeout.")]
    Exec(ExecArgs),
    /// Run a stdio MCP server in a sandbox, and filter its messages
    #[command(
        after_help = "Put this in a client's configuration, in place of the server's command. Exit status: as for run."
    )]
    Mcp {
        /// The name that the policy's mcp rules give the server
        #[arg(long, value_name = "NAME", value_parser = server_name)]
        server: String,
        #[command(flatten)]
        run: RunArgs,
    },
    /// Put `aee-shim mcp` before each stdio server in a client's configuration
    #[command(
        after_help = "Exit status: 0 each stdio server is wrapped; 1 one is not, or the policy has errors; \
        2 bad usage, or a file that cannot be used."
    )]
    Wrap(WrapArgs),
    /// Say what this host offers, and how each rule would be enforced
    Doctor {
        #[command(flatten)]
        sandbox: SandboxArgs,
        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Probe a live sandbox against its policy, changing no file and sending nothing
    #[command(after_help = "Exit status: 0 nothing that the policy denies got through; \
        1 something did, or the sandbox could not be probed; 2 bad usage or an unreadable file.")]
    Verify {
        #[command(flatten)]
        source: PolicyArgs,
        /// Probe even if this host cannot enforce every rule
        #[arg(long)]
        best_effort: bool,
        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Run a trusted command, and write a policy for what it used
    #[command(after_help = "Only `deny` rules confine the command. Exit status: as for run.")]
    Learn {
        /// Where to write the policy
        #[arg(short, long, value_name = "FILE", value_parser = output_file())]
        output: PathBuf,
        /// A policy to build on: its denies apply, and its rules are not repeated
        #[arg(short, long = "policy", value_name = "BASE")]
        policies: Vec<PathBuf>,
        /// The directory that `.` stands for [default: the current one]
        #[arg(long, value_name = "DIR")]
        workspace: Option<PathBuf>,
        #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
        command: Vec<OsString>,
    },
    /// List the running sandboxes, with their use of each limit and the requests that wait
    Ps {
        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Watch the running sandboxes, and answer their requests with one key
    #[command(after_help = "Keys: o allow once; r allow for this run; s save to the policy; d deny; \
        arrows or j and k move; PgUp and PgDn scroll; q quit. Without a terminal, it prints what ps does.")]
    Top {
        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Show a sandbox's records, or check an audit log's chain
    Log(LogArgs),
    /// Say what happened in a run, from its log
    #[command(after_help = "Exit status: 0 there is a report, whatever it says; 2 there is none.")]
    Report(ReportArgs),
    /// Stop every process of a sandbox, and its clock
    Pause(NameArgs),
    /// Let a paused sandbox go on
    Resume(NameArgs),
    /// End a sandbox at once
    Kill(NameArgs),
    /// Read a sandbox's policy again, and put its rules on the network, files and commands in force
    Reload {
        #[command(flatten)]
        sandbox: NameArgs,
        /// Take the policy only if its hash starts so, and then even if the sandbox could have written it
        #[arg(long)]
        hash: Option<String>,
    },
    /// Add a rule to a running sandbox, within its --within
    Allow {
        #[command(flatten)]
        sandbox: NameArgs,
        /// A statement, as a denial suggests it
        #[arg(required = true, value_name = "RULE")]
        rules: Vec<String>,
        /// Write it to the policy too
        #[arg(long)]
        save: bool,
    },
    /// Let a waiting request go
    Approve {
        #[command(flatten)]
        request: AnswerArgs,
        /// Let the same request go until the sandbox ends
        #[arg(long)]
        run: bool,
        /// Write the rule that allows it to the policy too
        #[arg(long)]
        save: bool,
    },
    /// Deny a waiting request
    Reject(AnswerArgs),
    /// Give a layer's present state a label
    Snapshot(LabelArgs),
    /// Return a layer to a snapshot, dropping what no snapshot contains
    Rollback(LabelArgs),
    /// Make a second layer that starts where this one is
    Fork {
        #[command(flatten)]
        from: NameArgs,
        /// The second layer's name
        #[arg(value_parser = check_name)]
        new: String,
    },
    /// List what differs between a layer and the workspace
    Changes {
        #[command(flatten)]
        layer: NameArgs,
        /// Show the changes as a patch, which `git apply` takes
        #[arg(long)]
        patch: bool,
    },
    /// Make a layer's changes in the workspace, or finish doing so
    Apply {
        #[command(flatten)]
        layer: NameArgs,
        /// Make the other changes, and keep the layer with those that are refused
        #[arg(long)]
        skip_refused: bool,
        /// Take back an apply that was interrupted
        #[arg(long, conflicts_with = "skip_refused")]
        undo: bool,
    },
    /// Drop a layer and its snapshots
    Discard(NameArgs),
    /// List the files that carry a label to later runs, or take a label off them
    Labels(LabelsArgs),
    #[command(flatten)]
    Manual(Manual),
}

#[derive(Args)]
pub struct NameArgs {
    /// As given to `run --name`, or as `ps` shows it
    #[arg(value_parser = check_name)]
    pub name: String,
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
}

#[derive(Args)]
pub struct LabelsArgs {
    /// Files and directories [default: the current directory and its caches]
    #[arg(value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Take this label off them
    #[arg(long, value_name = "LABEL")]
    pub clear: Option<String>,
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
}

#[derive(Args)]
pub struct AnswerArgs {
    #[command(flatten)]
    pub sandbox: NameArgs,
    /// As the notice and `ps` give it
    pub id: u64,
}

#[derive(Args)]
pub struct LabelArgs {
    #[command(flatten)]
    pub layer: NameArgs,
    /// Letters, digits, `-`, `_` and `.`
    #[arg(value_parser = check_name)]
    pub label: String,
}

#[derive(Args)]
pub struct LogArgs {
    /// A sandbox's name, or an audit log's path with a `/` in it
    #[arg(required_unless_present = "verify")]
    pub name: Option<String>,
    /// Go on showing records until the sandbox ends
    #[arg(short, long)]
    pub follow: bool,
    /// Show only these
    #[arg(long, value_enum, value_delimiter = ',')]
    pub verdict: Vec<Verdict>,
    /// Check an audit log's hashes and signatures; give the files of a rotated log oldest first, or `-` for standard input
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["name", "follow", "verdict"])]
    pub verify: Vec<PathBuf>,
    /// Trust this public key in place of your own, and require signatures
    #[arg(long = "key", value_name = "HEX|FILE", conflicts_with_all = ["name", "follow", "verdict"],
        value_parser = PathBufValueParser::new().try_map(|given| PublicKey::from_argument(&given)))]
    pub keys: Vec<PublicKey>,
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
}

#[derive(Args)]
pub struct ReportArgs {
    /// A sandbox's name or an audit log; give the files of a rotated log oldest first, or `-` for standard input
    #[arg(required = true, value_name = "NAME|FILE")]
    pub logs: Vec<PathBuf>,
    /// The run to report on, by the start of its ID [default: the one that began last]
    #[arg(long, value_name = "ID")]
    pub run: Option<String>,
    /// Also write the report as one page that loads nothing; `-` prints only the page
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Trust this public key in place of your own, and require signatures
    #[arg(long = "key", value_name = "HEX|FILE",
        value_parser = PathBufValueParser::new().try_map(|given| PublicKey::from_argument(&given)))]
    pub keys: Vec<PublicKey>,
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Verdict {
    #[value(alias = "allowed")]
    Allow,
    #[value(alias = "denied")]
    Deny,
    Ask,
    /// What is no decision, such as a launch
    #[value(alias = "observed")]
    Note,
}

#[derive(Args)]
pub struct LaunchArgs {
    #[command(flatten)]
    pub sandbox: SandboxArgs,
    /// Refuse to start, or to reload, if the policy permits anything that this one does not
    #[arg(long, value_name = "OUTER")]
    pub within: Option<PathBuf>,
    /// What other commands call this sandbox, and its copy-on-write layer
    #[arg(long, value_parser = check_name)]
    pub name: Option<String>,
    /// Leave the workspace untouched until `apply`; runs with one --name continue one layer
    #[arg(long)]
    pub copy_on_write: bool,
    /// Take a snapshot named turn-N at each model turn in which files changed
    #[arg(long, requires = "copy_on_write")]
    pub snapshot_turns: bool,
    /// Name each file access and system call that is denied, with the line that would allow it
    #[arg(long)]
    pub trace: bool,
    /// Make a request that no rule decides wait for an answer from `top` or `approve`
    #[arg(long)]
    pub ask: bool,
    /// How long a request waits for its answer before it is denied [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..=MAX_ASK_SECONDS))]
    pub ask_timeout: Option<u64>,
    /// Append each decision to this file, as OCSF in JSON Lines
    #[arg(long, value_name = "FILE", value_parser = output_file())]
    pub audit: Option<PathBuf>,
    /// Send each record to this OpenTelemetry collector, with the headers in OTEL_EXPORTER_OTLP_HEADERS
    #[arg(long, value_name = "URL")]
    pub otlp: Option<Collector>,
    /// Start even if this host cannot enforce every rule, and list those
    #[arg(long)]
    pub best_effort: bool,
}

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    pub launch: LaunchArgs,
    /// Write the allowed MCP tools, prompts and A2A cards to this file, for `locked`
    // The run is not held to that file, which a ceiling may name.
    #[arg(long, value_name = "FILE", value_parser = output_file(), conflicts_with = "within")]
    pub pin: Option<PathBuf>,
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct WrapArgs {
    /// The client's configuration, in JSON or TOML
    pub config: PathBuf,
    /// A policy, or a directory that `aeepc build` wrote; several act as one
    #[arg(short, long = "policy", value_name = "FILE|DIR", required = true)]
    pub policies: Vec<PathBuf>,
    /// The directory that `.` stands for [default: the server's project, or else the current directory]
    #[arg(long, value_name = "DIR")]
    pub workspace: Option<PathBuf>,
    /// Replace the file and keep a backup, in place of printing the result
    #[arg(long)]
    pub write: bool,
}

#[derive(Args)]
pub struct StartArgs {
    #[command(flatten)]
    pub launch: LaunchArgs,
    /// End the sandbox as soon as this process has ended
    #[arg(long, value_name = "PID", value_parser = clap::value_parser!(i32).range(1..))]
    pub owner: Option<i32>,
    /// End the sandbox when no command has run for this long [default: 3600, or never with --owner]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub idle_timeout: Option<Duration>,
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
}

#[derive(Args)]
pub struct ExecArgs {
    /// As given to `start --name`, or as `ps` shows it
    #[arg(value_parser = check_name)]
    pub name: String,
    /// The directory inside [default: the sandbox's own]
    #[arg(long, value_name = "DIR")]
    pub cwd: Option<OsString>,
    /// Set a variable for this command
    #[arg(long, value_name = "NAME=VALUE", value_parser = OsStringValueParser::new().try_map(assignment))]
    pub env: Vec<(String, OsString)>,
    /// End the command, and all that it started, after this long
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub timeout: Option<Duration>,
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct PolicyArgs {
    /// A policy, or a directory that `aeepc build` wrote; several act as one [default: std.agent]
    #[arg(short, long = "policy", value_name = "FILE|DIR")]
    pub policies: Vec<PathBuf>,
    /// The directory that `.` stands for [default: the current one]
    #[arg(long, value_name = "DIR")]
    pub workspace: Option<PathBuf>,
    /// What keeps the sandbox from the host
    #[arg(long, value_enum, default_value_t)]
    pub isolation: Isolation,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Isolation {
    /// Namespaces, or Landlock where the host refuses them
    #[default]
    Auto,
    /// Namespaces, or no launch
    Namespaces,
    /// Landlock and seccomp alone
    Landlock,
}

#[derive(Args)]
pub struct SandboxArgs {
    #[command(flatten)]
    pub source: PolicyArgs,
    /// What enforces the network rules
    #[arg(long, value_enum, default_value_t)]
    pub network: Network,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Network {
    /// A network of the sandbox's own, whose only way out is the shim
    #[default]
    Gateway,
    /// The host's network, under eBPF programs; needs root, or CAP_BPF and CAP_NET_ADMIN
    Direct,
}

#[derive(Debug, thiserror::Error)]
enum ArgumentError {
    #[error(
        "standard output is the command's, which could forge what is written there; name a file, or a pipe such as >(PROGRAM)"
    )]
    StandardOutput,
    #[error("a name has only letters, digits, `-`, `_` and `.`")]
    ServerName,
    #[error("write a number of seconds above 0, such as 30 or 0.5")]
    Seconds,
    #[error("write NAME=VALUE")]
    Assignment,
}

/// Parses an output path, and refuses `-`. The command shares standard output, so it could forge or garble
/// whatever the shim wrote there.
fn output_file() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new()
        .try_map(|path| if path.as_os_str() == "-" { Err(ArgumentError::StandardOutput) } else { Ok(path) })
}

fn server_name(name: &str) -> Result<String, ArgumentError> {
    if aee_lang::is_server_name(name) { Ok(name.to_owned()) } else { Err(ArgumentError::ServerName) }
}

fn seconds(text: &str) -> Result<Duration, ArgumentError> {
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.filter(|time| !time.is_zero()).ok_or(ArgumentError::Seconds)
}

fn assignment(word: OsString) -> Result<(String, OsString), ArgumentError> {
    let mut parts = word.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
    let (name, value) =
        parts.next().and_then(OsStr::to_str).zip(parts.next()).ok_or(ArgumentError::Assignment)?;
    Ok((name.to_owned(), value.to_owned()))
}

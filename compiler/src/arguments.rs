//! Defines `aeepc`'s command line.
//!
//! clap prints the doc comments here as `--help`, so notes for programmers use `//`.

use std::path::PathBuf;

use aee_plan::Architecture;
use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::import::Tool;
use aee_cli::{Format, Manual};

const MAX_DNS_LABEL_BYTES: usize = 63;

/// Write, check, compare and convert aee sandbox policies.
#[derive(Parser)]
#[command(
    name = "aeepc",
    version,
    after_help = "Exit status: 0 fine, 1 the policy has errors or permits more, 2 bad usage or an unreadable file."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Write a starting policy.aee that fits a project
    Init {
        /// The project [default: the current directory]
        #[arg(value_name = "DIR")]
        directory: Option<PathBuf>,
        /// Do not ask a registry where its downloads are
        #[arg(long)]
        offline: bool,
        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Report every mistake in the policies, and run their `expect` lines
    Check {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Fail if a policy permits anything that this one does not
        #[arg(long, value_name = "OUTER")]
        within: Option<PathBuf>,
        #[command(flatten)]
        leaks: LeakArgs,
        #[command(flatten)]
        review: ReviewArgs,
    },
    /// Print what NEW permits that OLD did not, and the reverse
    #[command(
        after_help = "Exit status: 0 NEW permits nothing more; 1 it does, or a policy has errors; 2 an unreadable file."
    )]
    Diff {
        old: PathBuf,
        new: PathBuf,
        #[command(flatten)]
        review: ReviewArgs,
    },
    /// Lay policies out, keeping their comments
    Fmt {
        /// With `-`, reads standard input and writes standard output
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Change nothing, and fail if a file would change
        #[arg(long)]
        check: bool,
        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Write the compiled plan and its views to a directory
    Build {
        file: PathBuf,
        #[arg(short, long, value_name = "DIR", value_parser = output_directory())]
        output: PathBuf,
        #[command(flatten)]
        processor: ProcessorArgs,
        #[command(flatten)]
        common: CommonArgs,
    },
    /// Print `allow`, `ask` or `deny` for a request, then the deciding lines
    Explain {
        file: PathBuf,
        /// For example 'read "./.env"' or 'connect "db.example:5432" after private'
        request: String,
        #[command(flatten)]
        common: CommonArgs,
    },
    /// Print what the sandbox can read, each way out for it, and the rule that would narrow that
    Exposure {
        file: PathBuf,
        #[command(flatten)]
        common: CommonArgs,
    },
    /// Print another tool's settings as a policy, and on standard error what could not be carried
    Import {
        #[arg(long, value_enum, value_name = "TOOL")]
        from: Tool,
        file: PathBuf,
        #[command(flatten)]
        processor: ProcessorArgs,
        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Print a policy for a container runtime or a cluster, and on standard error what could not be carried
    Export(ExportArgs),
    /// Print a built-in module such as std.base, or a group of system calls such as @files
    Show { name: String },
    #[command(flatten)]
    Manual(Manual),
}

#[derive(Args)]
pub struct CommonArgs {
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
    /// The directory that `.` stands for in requests [default: the current one]
    #[arg(long, value_name = "DIR")]
    pub workspace: Option<PathBuf>,
}

#[derive(Args)]
pub struct LeakArgs {
    /// Fail if allowed requests can read this and then reach a way out: a label, or a request such as 'read "./customers"'
    #[arg(long, value_name = "SOURCE")]
    pub private: Vec<String>,
    /// Let private data go to this host, MCP server or port, or to this URL as a rule spells it
    #[arg(long, value_name = "NAME", requires = "private")]
    pub accept: Vec<String>,
}

#[derive(Args)]
pub struct ReviewArgs {
    /// Fail on warnings too
    #[arg(long)]
    pub strict: bool,
    #[arg(long, value_enum, default_value_t)]
    pub format: ReviewFormat,
    /// The directory that `.` stands for in requests [default: the current one]
    #[arg(long, value_name = "DIR")]
    pub workspace: Option<PathBuf>,
}

#[derive(Args)]
pub struct ProcessorArgs {
    /// The processor that the result is for [default: this one]
    #[arg(long, value_parser = ["x86_64", "aarch64"])]
    arch: Option<String>,
}

#[derive(Args)]
pub struct ExportArgs {
    #[arg(long, value_enum, value_name = "TARGET")]
    pub to: Target,
    pub file: PathBuf,
    /// For Kubernetes: the image, with aee-shim on its PATH
    #[arg(long, default_value = "registry.example/agent:latest")]
    pub image: String,
    /// For Kubernetes: what the objects are called
    #[arg(long, default_value = "aee-agent", value_parser = dns_label)]
    pub name: String,
    /// For Kubernetes: the object that runs the command
    #[arg(long, value_enum, default_value_t)]
    pub kind: Workload,
    /// For Kubernetes: how the shim isolates the command inside the pod
    #[arg(long, value_enum, default_value_t, value_name = "MODE")]
    pub isolation: PodIsolation,
    /// For Kubernetes: use this PersistentVolumeClaim as the workspace
    #[arg(long, value_name = "NAME")]
    pub claim: Option<String>,
    /// For Kubernetes: refuse a policy that permits more than this one, and carry its denies and labels into the pod
    #[arg(long, value_name = "OUTER")]
    pub within: Option<PathBuf>,
    /// For Kubernetes: run the pod under this RuntimeClass, such as kata
    #[arg(long, value_name = "NAME", value_parser = dns_label)]
    pub runtime_class: Option<String>,
    #[command(flatten)]
    pub processor: ProcessorArgs,
    #[command(flatten)]
    pub common: CommonArgs,
    /// What the container runs [default: sh]
    #[arg(last = true, value_name = "COMMAND")]
    pub command: Vec<String>,
}

// The value of `--to`.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Target {
    /// A config.json for runc or crun, over this host's files
    Oci,
    /// The seccomp profile alone, as Docker and Podman take it
    Seccomp,
    /// A ConfigMap, a NetworkPolicy and a workload that runs the command under aee-shim
    Kubernetes,
    /// The seccomp profile that a pod with `--isolation namespaces` needs on its node
    KubernetesSeccomp,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Workload {
    /// A Pod
    #[default]
    Pod,
    /// A Job that is tried once
    Job,
    /// A Sandbox of the agent-sandbox project
    Sandbox,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum PodIsolation {
    /// Landlock and seccomp alone, which needs nothing on the node
    #[default]
    Landlock,
    /// Namespaces, which need a seccomp profile on the node and user namespaces for pods
    Namespaces,
}

// The `--format` of `check` and `diff`, which can also annotate a change on a code host.
#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum ReviewFormat {
    #[default]
    Human,
    Json,
    Sarif,
    Github,
}

impl From<Format> for ReviewFormat {
    fn from(format: Format) -> Self {
        if format == Format::Json { Self::Json } else { Self::Human }
    }
}

impl ProcessorArgs {
    pub fn architecture(&self) -> Architecture {
        match self.arch.as_deref() {
            Some("aarch64") => Architecture::Aarch64,
            Some(_) => Architecture::X86_64,
            None => Architecture::NATIVE,
        }
    }
}

/// Why an argument's value is refused.
#[derive(Debug, thiserror::Error)]
enum BadValue {
    #[error("a name has up to 63 lower-case letters and digits, with `-` only between them")]
    NotDnsLabel,
    #[error("a build is several files, so it cannot go to standard output; name a directory")]
    BuildToStdout,
}

/// Accepts a DNS label, which is what Kubernetes requires of a name.
fn dns_label(name: &str) -> Result<String, BadValue> {
    let is_plain =
        name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-');
    (is_plain && (1..=MAX_DNS_LABEL_BYTES).contains(&name.len()) && name.trim_matches('-') == name)
        .then(|| name.to_owned())
        .ok_or(BadValue::NotDnsLabel)
}

fn output_directory() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|path| match path.as_os_str() == "-" {
        true => Err(BadValue::BuildToStdout),
        false => Ok(path),
    })
}

//! The `aeepc` command line.

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use aee_backends::OUTPUTS;
use aee_lang::{Diagnostic, Effect, Evaluator, STD, Source, syscalls};
use aee_plan::Architecture;
use clap::{Args, Parser, Subcommand, ValueEnum};
use serde_json::{Value, json};

use crate::compile::{Compiled, compile};
use crate::disk::{Disk, base_name};
use crate::exposure::Exposure;
use crate::{explain, render};

/// Check, build and explain aee sandbox policies.
#[derive(Parser)]
#[command(
    name = "aeepc",
    version,
    after_help = "Exit status: 0 fine, 1 the policy has errors, 2 bad usage or an unreadable file."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Report every mistake in the policies, and run their `expect` lines
    Check {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Fail on warnings too
        #[arg(long)]
        strict: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Write the compiled plan and its views to a directory
    Build {
        file: PathBuf,
        #[arg(short, long, value_name = "DIR")]
        output: PathBuf,
        /// The processor that the plan is for [default: this one]
        #[arg(long, value_parser = ["x86_64", "aarch64"])]
        arch: Option<String>,
        #[command(flatten)]
        common: Common,
    },
    /// Print `allow` or `deny` for a request, then the deciding lines
    Explain {
        file: PathBuf,
        /// For example 'read "./.env"' or 'connect "db.example:5432"'
        request: String,
        #[command(flatten)]
        common: Common,
    },
    /// Print what the sandbox can read, each way out for it, and the rule that would narrow that
    Exposure {
        file: PathBuf,
        #[command(flatten)]
        common: Common,
    },
    /// Print a built-in module such as std.base, or a group of system calls such as @files
    Show { name: String },
}

#[derive(Args)]
struct Common {
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// The directory that `.` stands for in requests [default: the current one]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[default]
    Human,
    Json,
}

const FINE: u8 = 0;
const POLICY_ERRORS: u8 = 1;
const UNUSABLE: u8 = 2;

pub fn main() -> ExitCode {
    let status = match Cli::parse().command {
        Command::Check { files, strict, common } => Ok(check(&files, strict, &common)),
        Command::Build { file, output, arch, common } => {
            let named =
                |name: String| if name == "aarch64" { Architecture::Aarch64 } else { Architecture::X86_64 };
            build(&file, &output, arch.map_or(Architecture::NATIVE, named), &common)
        }
        Command::Explain { file, request, common } => explain(&file, &request, &common),
        Command::Exposure { file, common } => exposure(&file, &common),
        Command::Show { name } => show(&name),
    };
    status.unwrap_or_else(|message| complain(&message)).into()
}

fn complain(message: &str) -> u8 {
    let _ = writeln!(std::io::stderr(), "aeepc: {}", render::safe(message));
    UNUSABLE
}

/// A closed pipe is the reader's choice, and changes no verdict.
fn print(text: &dyn std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{text}");
}

impl Common {
    fn places(&self) -> Result<aee_lang::Places, String> {
        explain::places(self.workspace.as_deref())
            .map_err(|error| format!("cannot find the workspace: {error}"))
    }

    fn compile(
        &self,
        path: &Path,
        name: String,
        architecture: Architecture,
        expects: bool,
    ) -> Result<Compiled, String> {
        let mut disk = Disk::default();
        let root =
            disk.root(path, name).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        Ok(compile(vec![root], &mut disk, architecture, expects.then(|| self.places()).transpose()?))
    }

    /// Shows diagnostics to a person now, or returns them for the JSON report.
    fn report(&self, diagnostics: &[Diagnostic], sources: &[Source]) -> Vec<Value> {
        if self.format == Format::Json {
            return diagnostics
                .iter()
                .filter_map(|d| Some(render::json(d, sources.get(d.source)?)))
                .collect();
        }
        let colour = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
        let _ = std::io::stderr().write_all(render::human(diagnostics, sources, colour).as_bytes());
        Vec::new()
    }

    fn finish(&self, status: u8, mut report: Value) -> u8 {
        if let (Format::Json, Some(fields)) = (self.format, report.as_object_mut()) {
            fields.insert("ok".to_owned(), (status == FINE).into());
            print(&report);
        }
        status
    }
}

fn as_given(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

fn check(files: &[PathBuf], strict: bool, common: &Common) -> u8 {
    let (mut status, mut diagnostics) = (FINE, Vec::new());
    for file in files {
        let compiled = match common.compile(file, as_given(file), Architecture::NATIVE, true) {
            Ok(compiled) => compiled,
            Err(message) => {
                status = complain(&message);
                continue;
            }
        };
        diagnostics.extend(common.report(&compiled.diagnostics, &compiled.policy.sources));
        if compiled.plan.is_none() || (strict && !compiled.diagnostics.is_empty()) {
            status = status.max(POLICY_ERRORS);
        } else if common.format == Format::Human {
            let (rules, expects) = (compiled.policy.rules.len(), compiled.policy.expects.len());
            print(&render::safe(&format!(
                "{}: ok (rules: {rules}, expectations: {expects})",
                file.display()
            )));
        }
    }
    common.finish(status, json!({ "diagnostics": diagnostics }))
}

fn build(file: &Path, output: &Path, architecture: Architecture, common: &Common) -> Result<u8, String> {
    let compiled = common.compile(file, base_name(file), architecture, true)?;
    let diagnostics = common.report(&compiled.diagnostics, &compiled.policy.sources);
    let Some(plan) = &compiled.plan else {
        return Ok(common.finish(POLICY_ERRORS, json!({ "diagnostics": diagnostics, "outputs": [] })));
    };
    let outputs = aee_backends::outputs(plan).map_err(|error| error.to_string())?;
    let unwritable = |error| format!("cannot write to {}: {error}", output.display());
    std::fs::create_dir_all(output).map_err(unwritable)?;
    for (name, bytes) in OUTPUTS.iter().zip(&outputs) {
        replace(&output.join(name), bytes).map_err(unwritable)?;
    }
    Ok(common.finish(FINE, json!({ "diagnostics": diagnostics, "outputs": OUTPUTS })))
}

/// By rename, so that a launch never reads half a plan and a link in the directory is not written through.
fn replace(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let draft = path.with_added_extension(format!("{}.tmp", std::process::id()));
    let written =
        std::fs::File::create_new(&draft)?.write_all(bytes).and_then(|()| std::fs::rename(&draft, path));
    written.inspect_err(|_| drop(std::fs::remove_file(&draft)))
}

fn explain(file: &Path, phrase: &str, common: &Common) -> Result<u8, String> {
    let Compiled { policy, diagnostics, plan } =
        common.compile(file, as_given(file), Architecture::NATIVE, false)?;
    let diagnostics = common.report(&diagnostics, &policy.sources);
    if plan.is_none() {
        return Ok(common.finish(POLICY_ERRORS, json!({ "diagnostics": diagnostics })));
    }
    let source = Source::new("request", phrase);
    let requests = match aee_lang::request(&source) {
        Ok(requests) => requests,
        Err(errors) => {
            return Ok(common.finish(UNUSABLE, json!({ "diagnostics": common.report(&errors, &[source]) })));
        }
    };
    let evaluator = Evaluator::new(&policy, common.places()?);
    let decisions: Vec<_> = requests.iter().map(|request| (request, evaluator.decide(request))).collect();
    // A list is allowed only if all of it is, so its first denial speaks for it.
    let deciding =
        decisions.iter().min_by_key(|(_, decision)| (decision.effect == Effect::Allow, !decision.asks()));
    let (request, decision) = deciding.ok_or("the request names nothing")?;
    if common.format == Format::Human {
        print(&format!("{} {}", decision.verdict(), render::safe(&request.to_string())));
        explain::reasons(&policy, request, decision).iter().for_each(|line| print(&render::safe(line)));
    }
    Ok(common.finish(FINE, explain::json(&policy, request, decision)))
}

fn exposure(file: &Path, common: &Common) -> Result<u8, String> {
    let Compiled { policy, diagnostics, plan } =
        common.compile(file, as_given(file), Architecture::NATIVE, false)?;
    let diagnostics = common.report(&diagnostics, &policy.sources);
    if plan.is_none() {
        return Ok(common.finish(POLICY_ERRORS, json!({ "diagnostics": diagnostics })));
    }
    let exposure = Exposure::of(&policy);
    if common.format == Format::Human {
        exposure.lines().iter().for_each(|line| print(&render::safe(line)));
    }
    Ok(common.finish(FINE, json!(exposure)))
}

fn show(name: &str) -> Result<u8, String> {
    if let Some((_, text)) = STD.iter().find(|(module, _)| *module == name) {
        print(&text.trim_end());
    } else if let Some(calls) = syscalls::group(name) {
        calls.for_each(|call| print(&call.name));
    } else {
        let known: Vec<_> = STD.iter().map(|(module, _)| *module).chain(syscalls::group_names()).collect();
        return Err(format!("`{name}` is not one of: {}", known.join(", ")));
    }
    Ok(FINE)
}

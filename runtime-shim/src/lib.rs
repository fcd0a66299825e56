//! Runs the `aee-shim` command line, and passes each subcommand to the module or crate that implements it.
//!
//! Policies are compiled here, so that the supervisor sees only plans.

mod amending;
mod arguments;
mod control;
mod doctor;
mod exec;
mod labels;
mod layers;
mod loading;
mod log;
mod pin;
mod report;
mod start;
mod wrap;

use std::fmt::Display;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use aee_cli::Format;
use aee_control::{ApprovalScope, Request};
use aee_lang::Policy;
use aee_load::LoadError;
use aee_output::say;
pub use aee_supervisor::ErasingAllocator;
use aee_supervisor::{Isolation, Options, SETUP_FAILED};
use clap::CommandFactory;

use crate::amending::RunningPolicy;
use crate::arguments::{
    AnswerArgs, Cli, Command, LaunchArgs, Network, PolicyArgs, RunArgs, SandboxArgs, WrapArgs,
};
use crate::loading::Loader;

const FAILED: u8 = 1;
const BAD_USAGE: u8 = 2;

/// Runs the subcommand that the process's arguments name.
pub fn main() -> ExitCode {
    let status = match arguments::parse() {
        Ok(Command::Run(arguments)) => run(arguments, None),
        Ok(Command::Start(arguments)) => start::start(arguments),
        Ok(Command::Exec(arguments)) => exec::exec(arguments),
        Ok(Command::Mcp { server, run: arguments }) => run(arguments, Some(server)),
        Ok(Command::Wrap(arguments)) => wrap(&arguments),
        Ok(Command::Doctor { sandbox, format }) => doctor(sandbox, format),
        Ok(Command::Verify { source, best_effort, format }) => verify(source, best_effort, format),
        Ok(Command::Learn { output, policies, workspace, command }) => aee_learn::learn(
            &aee_learn::LearnOptions { output, bases: policies, workspace, command },
            report_load_error,
        ),
        Ok(Command::Ps { format }) => control::ps(format),
        Ok(Command::Top { format }) => control::top(format),
        Ok(Command::Log(log)) => log::log(&log),
        Ok(Command::Report(arguments)) => report::report(&arguments),
        Ok(Command::Pause(sandbox)) => control::order(&sandbox, Request::Pause),
        Ok(Command::Resume(sandbox)) => control::order(&sandbox, Request::Resume),
        Ok(Command::Kill(sandbox)) => control::order(&sandbox, Request::Kill),
        Ok(Command::Reload { sandbox, hash }) => control::order(&sandbox, Request::Reload { hash }),
        Ok(Command::Allow { sandbox, rules, save }) => {
            control::order(&sandbox, Request::Allow { rule: rules.join("\n"), save })
        }
        Ok(Command::Approve { request: AnswerArgs { sandbox, id }, run, save }) => {
            let scope = if save {
                ApprovalScope::Saved
            } else if run {
                ApprovalScope::Run
            } else {
                ApprovalScope::Once
            };
            control::order(&sandbox, Request::Approve { id, scope })
        }
        Ok(Command::Reject(AnswerArgs { sandbox, id })) => control::order(&sandbox, Request::Reject { id }),
        Ok(Command::Snapshot(labelled)) => layers::snapshot(&labelled),
        Ok(Command::Rollback(labelled)) => layers::rollback(&labelled),
        Ok(Command::Fork { from, new }) => layers::fork(&from, &new),
        Ok(Command::Changes { layer, patch }) => layers::changes(&layer, patch),
        Ok(Command::Apply { layer, undo: true, .. }) => layers::undo(&layer),
        Ok(Command::Apply { layer, skip_refused, .. }) => layers::apply(&layer, skip_refused),
        Ok(Command::Discard(layer)) => layers::discard(&layer),
        Ok(Command::Labels(arguments)) => labels::labels(arguments),
        Ok(Command::Manual(manual)) => {
            manual.write(Cli::command()).map_err(|error| say(error.to_string())).map_or(BAD_USAGE, |()| 0)
        }
        Err(error) => {
            let _ = error.print();
            // Under `run`, any other status could be taken for the command's own.
            let running = std::env::args_os()
                .nth(1)
                .is_some_and(|word| ["run", "start", "exec", "mcp", "learn"].iter().any(|own| word == *own));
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

/// Implements `run`, and `mcp` if `server` is given.
fn run(RunArgs { launch, pin, command }: RunArgs, server: Option<String>) -> u8 {
    let Ok(options) = launch_options(launch) else { return SETUP_FAILED };
    let options = Options { command, server, ..options };
    match pin {
        Some(file) => pin::run_and_pin(options, &file),
        None => aee_supervisor::run(&options),
    }
}

/// Loads the policy of a launch, and prints its warnings or its error.
fn launch_options(launch: LaunchArgs) -> Result<Options, LoadError> {
    let LaunchArgs {
        sandbox,
        within,
        name,
        copy_on_write,
        trace,
        audit,
        otlp,
        best_effort,
        ask,
        ask_timeout,
        snapshot_turns,
    } = launch;
    let loader = sandbox.loader(within);
    if loader.policies.is_empty() {
        say("no -p given, so the policy is std.agent: the workspace and its repository, and no network");
    }
    let options = aee_supervisor::with_work_ahead(|| load(&loader).map(|(options, _)| options))?;
    let source = Some(Box::new(RunningPolicy::new(loader)) as _);
    Ok(Options {
        name,
        copy_on_write,
        trace,
        audit,
        otlp,
        best_effort,
        snapshots_turns: snapshot_turns,
        source,
        ask,
        approval_timeout: ask_timeout.map_or(options.approval_timeout, Duration::from_secs),
        ..options
    })
}

fn wrap(arguments: &WrapArgs) -> u8 {
    let (policies, workspace) = (arguments.policies.clone(), arguments.workspace.clone());
    let loader = Loader { policies, workspace, direct: false, isolation: Isolation::Auto, within: None };
    let options = match load(&loader) {
        Ok((options, _)) => options,
        Err(error) => return status_of(&error),
    };
    match wrap::wrap(arguments, &options.plan) {
        Ok(wrap::Coverage::Whole) => 0,
        Ok(wrap::Coverage::Partial) => FAILED,
        Err(error) => {
            say(error.to_string());
            BAD_USAGE
        }
    }
}

fn doctor(sandbox: SandboxArgs, format: Format) -> u8 {
    let with_rules = !sandbox.source.policies.is_empty();
    let options = match load(&sandbox.loader(None)) {
        Ok((options, _)) => options,
        Err(error) => return status_of(&error),
    };
    let diagnosis = doctor::diagnose(&options, with_rules);
    report(format, &diagnosis, diagnosis.json(), diagnosis.ready)
}

fn verify(source: PolicyArgs, best_effort: bool, format: Format) -> u8 {
    let (options, policy) = match load(&SandboxArgs { source, network: Network::Gateway }.loader(None)) {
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
            FAILED
        }
    }
}

fn status_of(error: &LoadError) -> u8 {
    if matches!(error, LoadError::Unreadable { .. }) { BAD_USAGE } else { FAILED }
}

/// Prints a result on standard output in the chosen format, and returns the exit status.
fn report(format: Format, human: impl Display, json: impl Display, ok: bool) -> u8 {
    let text = if format == Format::Json { format!("{json}\n") } else { human.to_string() };
    let _ = std::io::stdout().write_all(text.as_bytes());
    if ok { 0 } else { FAILED }
}

/// Prints what was done, or why it was not, and returns the exit status.
fn conclude(format: Format, result: Result<String, impl Display>) -> u8 {
    let reply = aee_control::Reply::from(result);
    if let Some(error) = &reply.error {
        say(error);
    }
    let human = reply.message.as_ref().map(|done| aee_plan::printable(done) + "\n");
    report(format, human.unwrap_or_default(), aee_output::SafeJson::line(&reply), reply.ok)
}

fn show_diagnostics(rendered: &str) {
    let _ = std::io::stderr().write_all(rendered.as_bytes());
}

fn report_load_error(error: &LoadError) {
    show_diagnostics(error.rendered());
    say(error.to_string());
}

impl SandboxArgs {
    fn loader(self, within: Option<PathBuf>) -> Loader {
        let PolicyArgs { policies, workspace, isolation } = self.source;
        let isolation = match isolation {
            arguments::Isolation::Auto => Isolation::Auto,
            arguments::Isolation::Namespaces => Isolation::Namespaces,
            arguments::Isolation::Landlock => Isolation::Landlock,
        };
        Loader { policies, isolation, direct: self.network == Network::Direct, within, workspace }
    }
}

/// Loads the policy, and prints its warnings or its error. The `Policy` is `None` for a built plan.
fn load(loader: &Loader) -> Result<(Options, Option<Policy>), LoadError> {
    let launch = loader.load().inspect_err(report_load_error)?;
    show_diagnostics(&launch.warnings);
    let options = Options {
        workspace: loader.workspace.clone(),
        direct: loader.direct,
        isolation: loader.isolation,
        ..Options::new(launch.plan, launch.controls)
    };
    Ok((options, launch.policy))
}

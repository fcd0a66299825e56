//! Carries out each `aeepc` command.
//!
//! A mistake in a policy is reported as diagnostics and gives exit status 1. A command that cannot be carried
//! out at all returns an error, which gives status 2.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use aee_backends::OUTPUTS;
use aee_cli::Format;
use aee_lang::{
    Code, Diagnostic, Effect, LabelEvaluator, MAX_FILE_BYTES, Places, Policy, STD, Source, Step, syscalls,
};
use aee_plan::{Architecture, Plan};
use aee_review::explain;
use clap::{CommandFactory, Parser};
use serde_json::json;

use crate::arguments::{Cli, Command, CommonArgs, ExportArgs, LeakArgs, ReviewArgs, ReviewFormat, Target};
use crate::exposure::Exposure;
use crate::import::Tool;
use crate::losses::Losses;
use crate::output::{EXIT_OK, EXIT_POLICY_ERRORS, EXIT_UNUSABLE, Output, print, print_error, print_result};
use crate::{export, import, init};
use aee_load::{Compiled, HostFilesystem, Launch, compile, hold_within};
use aee_load::{Difference, NamedPolicy, widening_diagnostics};
use aee_load::{Disk, base_name, read_at_most, replace_file};

/// Why a command could not be carried out.
#[derive(Debug, thiserror::Error)]
enum CommandError {
    #[error("cannot find the workspace: {0}")]
    NoWorkspace(io::Error),
    #[error("cannot read {}: {error}", path.display())]
    Unreadable { path: PathBuf, error: io::Error },
    #[error("cannot write {}: {error}", path.display())]
    UnwritableFile { path: PathBuf, error: io::Error },
    #[error("cannot write to {}: {error}", path.display())]
    UnwritableDirectory { path: PathBuf, error: io::Error },
    #[error("cannot write the result: {0}")]
    UnwritableResult(io::Error),
    #[error("the request names nothing")]
    EmptyRequest,
    #[error("`{name}` is not one of: {}", known.join(", "))]
    UnknownName { name: String, known: Vec<&'static str> },
    #[error(transparent)]
    Manual(io::Error),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[cfg(target_os = "linux")]
    #[error(transparent)]
    Filter(#[from] crate::filter_check::Disagreement),
    #[error(transparent)]
    Init(#[from] init::InitError),
    #[error(transparent)]
    Export(#[from] export::ExportError),
}

/// The exit status, or why the command could not be carried out.
type CommandResult = Result<u8, CommandError>;

/// Runs `aeepc` with the process's arguments.
pub fn main() -> ExitCode {
    let status = match Cli::parse().command {
        Command::Init { directory, offline, format } => {
            init(&directory.unwrap_or(".".into()), offline, format)
        }
        Command::Check { files, within, leaks, review } => check(&files, within.as_deref(), &leaks, &review),
        Command::Diff { old, new, review } => diff(&old, &new, &review),
        Command::Fmt { files, check, format } => Ok(fmt(&files, check, format)),
        Command::Build { file, output, processor, common } => {
            build(&file, &output, processor.architecture(), &common)
        }
        Command::Explain { file, request, common } => explain(&file, &request, &common),
        Command::Exposure { file, common } => exposure(&file, &common),
        Command::Import { from, file, processor, format } => {
            import(from, &file, processor.architecture(), format)
        }
        Command::Export(args) => export(&args),
        Command::Show { name } => show(&name),
        Command::Manual(manual) => {
            manual.write(Cli::command()).map(|()| EXIT_OK).map_err(CommandError::Manual)
        }
    };
    status.unwrap_or_else(|error| print_error(&error)).into()
}

fn places(workspace: Option<&Path>) -> Result<Places, CommandError> {
    aee_load::places(workspace).map_err(CommandError::NoWorkspace)
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> CommandError {
    move |error| CommandError::Unreadable { path: path.to_owned(), error }
}

/// Compiles the policy at `path`. With `review`, it also warns of what is unwise and runs the `expect` lines.
fn load(
    path: &Path,
    name: String,
    architecture: Architecture,
    review: Option<&Places>,
) -> Result<Compiled, CommandError> {
    let mut disk = Disk::default();
    let root = disk.root(path, name).map_err(unreadable(path))?;
    let compiled = compile(vec![root], &mut disk, architecture);
    Ok(match review {
        Some(places) => aee_review::review(compiled, places),
        None => compiled,
    })
}

fn as_given(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

/// Reports the diagnostics, and returns the policy and its plan unless one of them is an error.
fn report_diagnostics(compiled: Compiled, out: &mut Output) -> Option<(Policy, Plan)> {
    out.report(&compiled.diagnostics, &compiled.policy.sources);
    Some((compiled.policy, compiled.plan?))
}

/// Compiles a policy without reviewing it, and reports its diagnostics. Returns `None` if it has errors.
fn load_policy(path: &Path, out: &mut Output) -> Result<Option<Policy>, CommandError> {
    Ok(report_diagnostics(load(path, as_given(path), Architecture::NATIVE, None)?, out)
        .map(|(policy, _)| policy))
}

fn init(directory: &Path, offline: bool, format: Format) -> CommandResult {
    let out = Output::new(format);
    let written = init::write(directory, offline)?;
    let file = as_given(&written.path);
    let undecided = written.undecided;
    out.say(&format!(
        "wrote {file} (rules: {}, left as comments for you to decide: {undecided})",
        written.rules
    ));
    if !written.offered_modules.is_empty() {
        out.say(&format!(
            "among them, to uncomment if you want them: {}",
            written.offered_modules.join(", ")
        ));
    }
    if !written.unknown_toolchains.is_empty() {
        out.say(&format!(
            "init does not know these toolchains, and wrote no rules for their downloads: {}",
            written.unknown_toolchains.join(", ")
        ));
    }
    for line in written.history.lines() {
        out.say(&format!("warning: {line}"));
    }
    out.say("read it, and then in that directory: aee-shim run -p policy.aee -- COMMAND");
    Ok(out.finish(
        EXIT_OK,
        json!({
            "file": file,
            "rules": written.rules,
            "undecided": undecided,
            "offered_modules": written.offered_modules,
            "unknown_toolchains": written.unknown_toolchains,
            "history": written.history,
        }),
    ))
}

fn check(files: &[PathBuf], within: Option<&Path>, leaks: &LeakArgs, review: &ReviewArgs) -> CommandResult {
    let mut status = EXIT_OK;
    let mut out = Output::new(review.format);
    let places = match places(review.workspace.as_deref()) {
        Ok(places) => places,
        Err(error) => return Ok(out.finish_with_diagnostics(print_error(&error), [])),
    };
    let outer = match within.map(|outer| load_policy(outer, &mut out)).transpose()? {
        Some(None) => return Ok(out.finish_with_diagnostics(EXIT_POLICY_ERRORS, [])),
        outer => outer.flatten(),
    };
    for file in files {
        let Compiled { policy, mut diagnostics, plan } =
            match load(file, as_given(file), Architecture::NATIVE, Some(&places)) {
                Ok(compiled) => compiled,
                Err(error) => {
                    status = print_error(&error);
                    continue;
                }
            };
        if let Some(outer) = &outer
            && plan.is_some()
        {
            diagnostics.extend(widening_diagnostics(outer, &policy, &places));
        }
        if plan.is_some() && !leaks.private.is_empty() {
            match aee_review::leaks(&policy, &leaks.private, &leaks.accept, &places) {
                Ok(found) => diagnostics.extend(found),
                Err(error) => {
                    status = print_error(&format!("{}: {error}", file.display()));
                    continue;
                }
            }
        }
        out.report(&diagnostics, &policy.sources);
        if diagnostics.iter().any(|one| review.strict || one.is_error()) {
            status = status.max(EXIT_POLICY_ERRORS);
        } else {
            let (rules, expects) = (policy.every_rule().count(), policy.expects.len());
            let within = within.map(|outer| format!(", within {}", outer.display())).unwrap_or_default();
            out.say(&format!("{}: ok (rules: {rules}, expectations: {expects}{within})", file.display()));
        }
    }
    Ok(out.finish_with_diagnostics(status, []))
}

/// Returns `work(one, other)` and `work(other, one)`. They run in parallel if a thread can be started.
fn both_ways<T: Copy + Send, R: Send>(one: T, other: T, work: impl Fn(T, T) -> R + Sync) -> (R, R) {
    std::thread::scope(|scope| {
        let work = &work;
        let second = std::thread::Builder::new().spawn_scoped(scope, move || work(other, one));
        (
            work(one, other),
            second.ok().and_then(|thread| thread.join().ok()).unwrap_or_else(|| work(other, one)),
        )
    })
}

fn diff(old: &Path, new: &Path, review: &ReviewArgs) -> CommandResult {
    let mut out = Output::new(review.format);
    let places = places(review.workspace.as_deref())?;
    let (before, after) =
        both_ways(old, new, |path, _| load(path, as_given(path), Architecture::NATIVE, None));
    // Warnings are for `check` to give.
    let mut without_warnings = |mut compiled: Compiled| {
        compiled.diagnostics.retain(Diagnostic::is_error);
        report_diagnostics(compiled, &mut out).map(|(policy, _)| policy)
    };
    let (Some(before), Some(after)) = (without_warnings(before?), without_warnings(after?)) else {
        return Ok(out.finish_with_diagnostics(EXIT_POLICY_ERRORS, []));
    };
    let old = NamedPolicy { name: &as_given(old), policy: &before };
    let new = NamedPolicy { name: &as_given(new), policy: &after };
    let (more, less) = both_ways(old, new, |narrower, wider| Difference {
        narrower,
        wider,
        widenings: aee_compare::widenings(narrower.policy, wider.policy, &places),
    });
    let status = if more.fails(review.strict) { EXIT_POLICY_ERRORS } else { EXIT_OK };
    match review.format {
        ReviewFormat::Json => {
            return Ok(out.finish(status, json!({ "more": more.json(false), "less": less.json(true) })));
        }
        ReviewFormat::Human => {}
        _ => out.report(&more.diagnostics(), &after.sources),
    }
    let heading = |difference: &Difference<'_>, word| match difference.widenings.is_empty() {
        true => format!("{} permits nothing {word} than {}", new.name, old.name),
        false => format!("{} permits {word} than {}:", new.name, old.name),
    };
    let lines =
        [vec![heading(&more, "more")], more.lines('+'), vec![heading(&less, "less")], less.lines('-')];
    // `Output::say` would cut long lines, and a request must stay whole so that it can be given to `explain`.
    if review.format == ReviewFormat::Human {
        print(&lines.concat().iter().map(|line| aee_plan::printable(line)).collect::<Vec<_>>().join("\n"));
    }
    Ok(out.finish_with_diagnostics(status, []))
}

fn fmt(files: &[PathBuf], only_check: bool, format: Format) -> u8 {
    let mut status = EXIT_OK;
    let mut out = Output::new(format);
    let mut changed = Vec::new();
    for file in files {
        let is_piped = file == Path::new("-");
        let mut lay_out = || -> CommandResult {
            let bytes = read_at_most(if is_piped { Path::new("/dev/stdin") } else { file }, MAX_FILE_BYTES);
            let bytes = bytes.map_err(unreadable(file))?;
            let text = match aee_lang::format(&as_given(file), &bytes) {
                (_, Ok(text)) => text,
                (source, Err(errors)) => {
                    out.report(&errors, &[source]);
                    return Ok(EXIT_POLICY_ERRORS);
                }
            };
            let differs = text.as_bytes() != bytes;
            if differs {
                changed.push(as_given(file));
            }
            if differs && only_check {
                out.say(&format!("{}: not laid out; run: aeepc fmt {0}", file.display()));
                return Ok(EXIT_POLICY_ERRORS);
            } else if is_piped && !only_check {
                print_result(&text).map_err(CommandError::UnwritableResult)?;
            } else if differs {
                let write = |real: PathBuf| {
                    replace_file(&real, text.as_bytes(), Some(real.metadata()?.permissions()))
                };
                file.canonicalize()
                    .and_then(write)
                    .map_err(|error| CommandError::UnwritableFile { path: file.clone(), error })?;
            }
            Ok(EXIT_OK)
        };
        status = status.max(lay_out().unwrap_or_else(|error| print_error(&error)));
    }
    out.finish_with_diagnostics(status, [("changed", json!(changed))])
}

fn build(file: &Path, output: &Path, architecture: Architecture, common: &CommonArgs) -> CommandResult {
    let mut out = Output::new(common.format);
    let places = places(common.workspace.as_deref())?;
    let Some((policy, plan)) =
        report_diagnostics(load(file, base_name(file), architecture, Some(&places))?, &mut out)
    else {
        return Ok(out.finish_with_diagnostics(EXIT_POLICY_ERRORS, [("outputs", json!([]))]));
    };
    // seccompiler builds only on Linux.
    #[cfg(target_os = "linux")]
    crate::filter_check::check(&policy, &places, &plan)?;
    #[cfg(not(target_os = "linux"))]
    drop(policy);
    let outputs = aee_backends::outputs(&plan)?;
    let unwritable = |error| CommandError::UnwritableDirectory { path: output.to_owned(), error };
    std::fs::create_dir_all(output).map_err(unwritable)?;
    for (name, bytes) in OUTPUTS.iter().zip(&outputs) {
        replace_file(&output.join(name), bytes, None).map_err(unwritable)?;
    }
    Ok(out.finish_with_diagnostics(EXIT_OK, [("outputs", json!(OUTPUTS))]))
}

fn explain(file: &Path, phrase: &str, common: &CommonArgs) -> CommandResult {
    let mut out = Output::new(common.format);
    let Some(policy) = load_policy(file, &mut out)? else {
        return Ok(out.finish_with_diagnostics(EXIT_POLICY_ERRORS, []));
    };
    let source = Source::new("request", phrase);
    let with_known_labels = |(requests, held)| match aee_lang::unknown_label(&held, &policy.labels()) {
        Some((message, help)) => {
            Err(vec![Diagnostic::new(Code::UnknownLabel, 0..source.text.len(), message, help)])
        }
        None => Ok((requests, held)),
    };
    let (requests, held): (Vec<_>, _) = match aee_lang::request_after(&source).and_then(with_known_labels) {
        Ok(read) => read,
        Err(errors) => {
            let mut out = Output::new(common.format);
            out.report(&errors, &[source]);
            return Ok(out.finish_with_diagnostics(EXIT_UNUSABLE, []));
        }
    };
    let evaluator = LabelEvaluator::new(&policy, places(common.workspace.as_deref())?);
    let decide = evaluator.holding(&held);
    // A list is allowed only if all of it is, so its first denial speaks for it.
    let deciding = (requests.iter().map(|request| (request, decide(request)))).min_by_key(
        |(_, Step { decision, gains })| {
            (decision.effect == Effect::Allow, !decision.asks(), gains.is_empty())
        },
    );
    let (request, step) = deciding.ok_or(CommandError::EmptyRequest)?;
    out.say(&format!("{} {request}{}", step.decision.verdict(), explain::after(&held)));
    for line in
        [explain::reasons(&policy, request, &step.decision), explain::gains(&policy, &step.gains)].concat()
    {
        out.say(&line);
    }
    Ok(out.finish(EXIT_OK, explain::json(&policy, request, &held, &step)))
}

fn exposure(file: &Path, common: &CommonArgs) -> CommandResult {
    let mut out = Output::new(common.format);
    let Some(policy) = load_policy(file, &mut out)? else {
        return Ok(out.finish_with_diagnostics(EXIT_POLICY_ERRORS, []));
    };
    let exposure = Exposure::new(&policy, &places(common.workspace.as_deref())?);
    for line in exposure.lines() {
        out.say(&line);
    }
    Ok(out.finish(EXIT_OK, json!(exposure)))
}

fn import(from: Tool, file: &Path, architecture: Architecture, format: Format) -> CommandResult {
    let bytes = read_at_most(file, import::MAX_BYTES).map_err(unreadable(file))?;
    match import::convert(from, file, &bytes, architecture) {
        Ok((policy, losses)) => print_conversion(&policy, &losses, format),
        Err(import::Malformed { line, message }) => {
            print_error(&format!("{}:{line}: {message}", file.display()));
            Ok(Output::new(format).finish(EXIT_POLICY_ERRORS, json!({ "error": message, "line": line })))
        }
    }
}

fn export(args: &ExportArgs) -> CommandResult {
    let mut out = Output::new(args.common.format);
    let places = places(args.common.workspace.as_deref())?;
    let mut disk = Disk::default();
    let root = disk.root(&args.file, base_name(&args.file)).map_err(unreadable(&args.file))?;
    let mut compiled =
        aee_review::review(compile(vec![root], &mut disk, args.processor.architecture()), &places);
    compiled.diagnostics.retain(Diagnostic::is_error);
    let Some((policy, plan)) = report_diagnostics(compiled, &mut out) else {
        return Ok(out.finish_with_diagnostics(EXIT_POLICY_ERRORS, []));
    };
    let mut launch =
        Launch { plan, policy: Some(policy.clone()), controls: disk.paths_read, warnings: String::new() };
    if let Some(ceiling) = &args.within {
        if args.to != Target::Kubernetes {
            return Err(export::ExportError::CeilingWithoutShim.into());
        }
        let Some(outer) = load_policy(ceiling, &mut out)? else {
            return Ok(out.finish_with_diagnostics(EXIT_POLICY_ERRORS, []));
        };
        // The pod's files are not here, so paths are compared as text.
        let places = export::pod_places();
        let host = HostFilesystem { places, reached: &|_| Ok(Vec::new()), resolve: &Path::to_owned };
        launch = match hold_within(launch, ceiling, &host) {
            Ok(launch) => launch,
            Err(error) => {
                out.report(&widening_diagnostics(&outer, &policy, &host.places), &policy.sources);
                print_error(&error);
                return Ok(out.finish_with_diagnostics(EXIT_POLICY_ERRORS, []));
            }
        };
    }
    let (text, losses) = export::convert(args, (&policy, &launch.controls), launch.plan, &places)?;
    print_conversion(&text, &losses, args.common.format)
}

/// Prints the result of an import or an export. For people, the losses go to standard error.
fn print_conversion(text: &str, losses: &Losses, format: Format) -> CommandResult {
    if format == Format::Human {
        for line in losses.lines() {
            print_error(&line);
        }
        print_result(text).map_err(CommandError::UnwritableResult)?;
    }
    Ok(Output::new(format).finish(EXIT_OK, json!({ "output": text, "losses": losses })))
}

fn show(name: &str) -> CommandResult {
    if let Some((_, text)) = STD.iter().find(|(module, _)| *module == name) {
        print(&text.trim_end());
    } else if let Some(calls) = syscalls::group(name) {
        for call in calls {
            print(&call.name);
        }
    } else {
        let known: Vec<_> = STD.iter().map(|(module, _)| *module).chain(syscalls::group_names()).collect();
        return Err(CommandError::UnknownName { name: name.to_owned(), known });
    }
    Ok(EXIT_OK)
}

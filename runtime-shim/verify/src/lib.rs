//! `aee-shim verify`: tries requests in a real sandbox, and compares each result with the reference
//! evaluator's.
//!
//! The probes are chosen from the policy and the disk, never from the mounts, so a file that the launch
//! failed to match still shows up. They create and change no file, and the gateway dials nothing.

mod attempt;
mod commands;
mod files;
mod findings;
mod http;
mod network;
mod tcp;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Read, Seek, Write};
use std::sync::Arc;

use aee_lang::{Decision, Effect, Evaluator, Kind, Places, Policy, Request, Rule, syscalls::Syscall};
use aee_supervisor::Options;

use crate::attempt::{Attempt, ProbeContext, ProbeResult};
pub use crate::findings::Findings;

/// A request, what the policy says of it, and how to try it.
struct Probe<'a> {
    request: String,
    decision: Decision<'a>,
    attempt: Attempt,
}

/// Starts a sandbox with `options`, and runs the probes for `policy` in place of a command. Fails if the
/// sandbox ends before it has made them all.
pub fn verify(options: Options, policy: &Policy) -> io::Result<Findings> {
    let workspace = aee_supervisor::workspace(options.workspace.as_deref()).map_err(io::Error::other)?;
    let host = aee_files::Places::new(workspace, aee_supervisor::home());
    host.repository.check()?;
    let places = evaluator_places(&host);
    let evaluator = Evaluator::new(policy, places.clone());
    let (mut probes, cut_short) = files::probes(policy, &evaluator, &places, &host, &options.controls);
    probes.extend(
        variable_probes(policy, &evaluator)
            .chain(syscall_probes(&evaluator))
            .chain(network::probes(policy, &evaluator)),
    );
    // These come last, since a probe of the network would take their records for the gateway's.
    probes.extend(commands::probes(policy, &evaluator).into_iter().map(|probe| {
        let request = Request::Command(probe.line.clone());
        Probe {
            request: request.to_string(),
            decision: evaluator.decide(&request),
            attempt: Attempt::Command(probe),
        }
    }));
    probes.retain(|probe| {
        !probe.decision.varies && !probe.decision.asks() && probe.attempt.is_possible_outside()
    });

    let log = tempfile::NamedTempFile::new()?;
    let mut results = tempfile::tempfile()?;
    let attempts: Vec<_> = probes.iter().map(|probe| probe.attempt.clone()).collect();
    let log_reader = log.reopen()?;
    let results_writer = results.try_clone()?;
    // This runs in place of the command. It writes one byte for each attempt, and returns an exit status.
    let probe = move |environment: &BTreeMap<OsString, OsString>| {
        let context = ProbeContext { environment, audit_log: &log_reader };
        for attempt in &attempts {
            if (&results_writer).write_all(&[attempt.run(&context) as u8]).is_err() {
                return 1;
            }
        }
        0
    };
    let audit = Some(log.path().to_owned());
    let command = vec!["verify".into()];
    let status = aee_supervisor::run(&Options { audit, command, probe: Some(Arc::new(probe)), ..options });

    let mut found = Vec::new();
    results.rewind().and_then(|()| results.read_to_end(&mut found))?;
    if status != 0 || found.len() != probes.len() {
        let made = found.len();
        let all = probes.len();
        return Err(io::Error::other(format!(
            "not verified: the sandbox ended with status {status} after {made} of {all} probes"
        )));
    }
    let history = aee_review::DeniedFilesInGit::search(policy, &places);
    Ok(Findings::new(policy, cut_short, history, probes.iter().zip(found.into_iter().map(ProbeResult::from))))
}

/// Describes this host's workspace, home, repository and path variables for the reference evaluator.
fn evaluator_places(host: &aee_files::Places) -> Places {
    let text = |path: &std::path::PathBuf| path.to_string_lossy().into_owned();
    let repository = host.repository.directories().iter().filter(|_| host.repository.belongs);
    let paths = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    Places {
        programs: Some(aee_load::program_finder(&host.home, &host.workspace)),
        workspace: text(&host.workspace),
        home: text(&aee_files::resolve(&host.home).path),
        repository: repository.map(text).collect(),
        variables: paths.filter(|(_, value)| value.starts_with('/')).collect(),
    }
}

/// Returns a probe for each of the caller's environment variables, which tells whether its value gets inside.
fn variable_probes<'a>(policy: &'a Policy, evaluator: &Evaluator<'a>) -> impl Iterator<Item = Probe<'a>> {
    let is_set = |name: &str| {
        policy.rules.iter().any(|rule| match &rule.kind {
            Kind::SetEnv { name: set, .. } | Kind::Directories { variable: Some(set), .. } => set == name,
            _ => false,
        })
    };
    let holds_secret = |name: &str| {
        policy
            .secrets()
            .find(|(_, secret)| secret.source_variables().any(|own| own == name))
            .map(|(rule, _): (&Rule, _)| rule)
    };
    std::env::vars_os().filter_map(move |(name, value)| {
        let text = name.to_str().filter(|name| !is_set(name) && !name.starts_with("GIT_CONFIG_"))?;
        let request = Request::Env(text.to_owned());
        let kept_outside = holds_secret(text).map(|rule| Decision {
            effect: Effect::Deny,
            rules: vec![rule],
            varies: false,
        });
        let decision = kept_outside.unwrap_or_else(|| evaluator.decide(&request));
        Some(Probe { request: request.to_string(), decision, attempt: Attempt::Variable(name, value) })
    })
}

/// Returns a probe for each system call that can be tried without harm.
fn syscall_probes<'a>(evaluator: &Evaluator<'a>) -> impl Iterator<Item = Probe<'a>> {
    aee_sys::HARMLESS_CALLS.iter().filter_map(|call| {
        let request = Request::Syscall(Syscall::named(call.name)?, call.arguments().map(Some));
        let decision = evaluator.decide(&request);
        Some(Probe { request: format!("syscall {}", call.name), decision, attempt: Attempt::Call(call) })
    })
}

//! Words how a command ended, for its client: the exit status, and the denial behind a failure.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use aee_audit::{Action, Audit, Decision, FileActivity, RememberedDenial};
use aee_confine::{CommandLine, Ending, Launch, MountStep, Task};
use aee_control::{CommandDenial, CommandExit};
use aee_denials::{Denial, command, denial_of_access};
use aee_files::Views;
use aee_plan::Access;
use rustix::io::Errno;
use rustix::process::Signal;

use super::NewCommand;
use super::client::BadEvent;
use super::process::End;
use crate::error::{NOT_FOUND, SETUP_FAILED};
use crate::finish::{CANNOT_EXECUTE, SIGNAL_BASE, TIME_LIMIT, killed_by};

const CANNOT_COPY: u8 = 1;

/// What is needed of the sandbox to explain a failure.
pub struct Surroundings {
    pub views: Arc<Views>,
    pub steps: Arc<[MountStep]>,
    pub audit: Arc<Audit>,
}

/// Why the supervisor ended a command.
#[derive(Debug, thiserror::Error)]
pub enum Interruption {
    #[error("the timeout of {} s was reached", .0.as_secs_f64())]
    Timeout(Duration),
    #[error("the client has gone")]
    ClientGone,
    #[error(transparent)]
    BadEvent(BadEvent),
    #[error("the client asked for signal {0}, and there is no such signal")]
    NoSuchSignal(i32),
}

/// Also records an end or a denial that the log would otherwise lack. `last_denial` is the last that was reported
/// while the command ran.
pub fn describe(
    NewCommand { launch, request, .. }: &NewCommand,
    (end, interruption): (End, Option<Interruption>),
    last_denial: Option<CommandDenial>,
    surroundings: &Surroundings,
) -> CommandExit {
    if let Some(why) = &interruption {
        let message = &format!("{request} was ended: {why}");
        surroundings.audit.restraint(&Decision {
            action: Action::Observed,
            request: request.clone(),
            rule: None,
            message,
        });
    }
    let reported = last_denial.as_ref().map(|denial| denial.request.as_str());
    let failed = |status, error: String| CommandExit { status, error: Some(error), ..CommandExit::default() };
    let exited = |status| CommandExit { status, ..CommandExit::default() };
    match (end, interruption, &launch.task) {
        (_, Some(why @ Interruption::Timeout(_)), _) => {
            CommandExit { timed_out: true, ..failed(TIME_LIMIT, why.to_string()) }
        }
        (_, Some(why), _) => failed(SETUP_FAILED, why.to_string()),
        (End::Reported(Ending::NotStarted(errno)), _, task) => {
            let errno = Errno::from_raw_os_error(errno);
            let mut exit = match task {
                Task::Program(words) => program_failure(launch, words, Some(errno), surroundings),
                Task::ReadFile(path) => {
                    file_failure(launch, (path, Access::READ), (errno, reported), surroundings)
                }
                Task::WriteFile(path) => {
                    file_failure(launch, (path, Access::WRITE), (errno, reported), surroundings)
                }
            };
            // The broker knows of links and other names that the host's side does not.
            let is_refusal = [Errno::ACCESS, Errno::PERM, Errno::ROFS].contains(&errno);
            exit.denial = exit.denial.or(last_denial.filter(|_| is_refusal));
            CommandExit { errno: Some(errno.raw_os_error()), ..exit }
        }
        // The shell or `env` of a script's first line says 127 for an interpreter that it cannot see.
        (End::Reported(Ending::Exited(status @ (CANNOT_EXECUTE | NOT_FOUND))), _, Task::Program(words)) => {
            CommandExit { status, ..program_failure(launch, words, None, surroundings) }
        }
        (End::Reported(Ending::Exited(status)), ..) => exited(status),
        (End::Reported(Ending::Signalled(number)), ..) => exited(SIGNAL_BASE.saturating_add(number)),
        _ => failed(killed_by(Signal::KILL), "the sandbox ended, or killed the command's parent".to_owned()),
    }
}

/// Explains a program that did not start. Without an `errno`, there is an error only if the policy is at fault.
fn program_failure(
    launch: &Launch,
    words: &[OsString],
    errno: Option<Errno>,
    surroundings: &Surroundings,
) -> CommandExit {
    let environment = BTreeMap::from_iter(launch.environment.iter().cloned());
    let line = CommandLine { words, environment: &environment, directory: launch.directory.as_ref() };
    let view = surroundings.views.current();
    let denial = command::exec_denial(line, &view);
    let (status, error) = match errno {
        Some(errno) => Some(command::explain(line, &view, errno)).unzip(),
        None => (None, denial.as_ref().map(|denial| denial.message.clone())),
    };
    CommandExit {
        status: status.unwrap_or_default(),
        error,
        denial: denial.map(worded_denial),
        ..CommandExit::default()
    }
}

fn file_failure(
    launch: &Launch,
    (path, access): (&OsString, Access),
    (errno, reported): (Errno, Option<&str>),
    Surroundings { views, steps, audit }: &Surroundings,
) -> CommandExit {
    let path = Path::new(&launch.directory).join(path);
    let view = views.current();
    let denial = denial_of_access((&view, steps), &path, access, errno);
    // The broker records its own denials, but not those of the mounts.
    if let Some(Denial { request, message, rule, .. }) =
        denial.as_ref().filter(|denial| reported != Some(&denial.request))
    {
        let decision =
            Decision { action: Action::Denied, request: request.clone(), rule: rule.as_ref(), message };
        audit.file(
            &decision,
            if access == Access::READ { FileActivity::Read } else { FileActivity::Update },
            &path,
        );
    }
    let plain =
        || format!("cannot {} {}: {}", Vec::from(access).concat(), path.display(), io::Error::from(errno));
    let error = Some(denial.as_ref().map_or_else(plain, |denial| denial.message.clone()));
    CommandExit { status: CANNOT_COPY, error, denial: denial.map(worded_denial), ..CommandExit::default() }
}

fn worded_denial(Denial { request, rule, message, would_allow }: Denial) -> CommandDenial {
    CommandDenial {
        request,
        message,
        rule: rule.map_or("default".to_owned(), |origin| origin.rule),
        would_allow,
    }
}

pub fn remembered_denial(
    RememberedDenial { request, message, rule, would_allow, .. }: RememberedDenial,
) -> CommandDenial {
    CommandDenial { request, message, rule, would_allow }
}

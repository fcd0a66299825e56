//! The last step of a run: turns the way that it ended into an exit status, a line for the user and a record.

use aee_audit::Audit;
use aee_confine::{Ending, Failure};
use aee_denials::command;
use aee_output::say;
use aee_plan::{Origin, Plan, Quota, Resource};
use aee_quota::Notice;
use rustix::io::Errno;
use rustix::process::Signal;

use crate::error::{NOT_FOUND, SETUP_FAILED};
use crate::prepare::Prepared;

/// These statuses are those of `timeout` and of a shell.
pub const TIME_LIMIT: u8 = 124;
pub const CANNOT_EXECUTE: u8 = 126;
pub const SIGNAL_BASE: u8 = 128;

/// Returns the status that a shell reports for a process that `signal` ended.
pub const fn killed_by(signal: Signal) -> u8 {
    SIGNAL_BASE + signal.as_raw() as u8
}

/// A sandbox in which nothing runs any longer.
pub struct Ended {
    pub ending: Ending,
    /// This is the watched limit that ended it. One that was found broken only at the last look counts too.
    pub fatal_limit: Option<Notice>,
    /// This names the files that the command left where they are not kept.
    pub unkept_notice: Option<String>,
    /// The caller typed Ctrl-C.
    pub was_interrupted: bool,
}

/// Says how the shim is to exit.
pub struct Exit {
    pub status: u8,
    /// The caller typed Ctrl-C.
    pub was_interrupted: bool,
}

struct Outcome {
    status: u8,
    message: Option<String>,
    /// This is the limit that ended the run, if one did.
    limit: Option<(Quota, Origin)>,
}

impl Ended {
    /// Tells the user and the audit log how the run ended. An error means that the command never ran.
    pub fn finish(self, plan: &Plan, prepared: &Prepared, audit: &Audit) -> Result<Exit, Failure> {
        if let Some(notice) = self.unkept_notice {
            say(notice);
        }
        let Outcome { status, message, limit } = outcome(self.ending, self.fatal_limit, plan, prepared)
            .inspect_err(|_| _ = audit.exit(SETUP_FAILED, None))?;
        if let Some(message) = message {
            say(message);
        }
        audit.exit(status, limit.as_ref().map(|(quota, origin)| (*quota, origin)));
        Ok(Exit { status, was_interrupted: self.was_interrupted })
    }
}

fn outcome(
    ending: Ending,
    fatal_limit: Option<Notice>,
    plan: &Plan,
    prepared: &Prepared,
) -> Result<Outcome, Failure> {
    let Prepared { sandbox, view, .. } = prepared;
    let (status, message) = match (ending, fatal_limit) {
        (Ending::SetupFailed(failure), _) => return Err(failure),
        (_, Some(Notice { quota, origin, text, .. })) => {
            return Ok(Outcome {
                status: killed_by(Signal::KILL),
                message: Some(text),
                limit: Some((quota, origin)),
            });
        }
        (Ending::TimedOut, _) => {
            let limit = plan.limit(Resource::Time).map(|(quota, origin)| (quota, origin.clone()));
            let message = limit
                .as_ref()
                .map(|(time, origin)| format!("the time limit of {time} was reached, set by {origin}"));
            return Ok(Outcome { status: TIME_LIMIT, message, limit });
        }
        // The shell or `env` of a script's first line says 127 for an interpreter that it cannot see.
        (Ending::Exited(status), _) => (
            status,
            matches!(status, CANNOT_EXECUTE | NOT_FOUND)
                .then(|| command::exec_denial(sandbox.command_line(), view))
                .flatten()
                .map(|denial| denial.message),
        ),
        (Ending::Signalled(number), _) => (SIGNAL_BASE + number, None),
        (Ending::NotStarted(errno), _) => {
            let (status, message) =
                command::explain(sandbox.command_line(), view, Errno::from_raw_os_error(errno));
            (status, Some(message))
        }
        (Ending::Aborted(failure), _) => {
            (killed_by(Signal::KILL), Some(format!("the sandbox was ended: {failure}")))
        }
    };
    Ok(Outcome { status, message, limit: None })
}

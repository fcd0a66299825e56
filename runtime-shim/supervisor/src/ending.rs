//! How a run ended, as an exit status and a line for the user.

use aee_confine::{Ending, Failure, Sandbox};
use aee_files::View;
use aee_plan::{Origin, Plan, Quota, Resource};
use aee_quota::Notice;
use rustix::io::Errno;
use rustix::process::Signal;

use crate::program;

const TIME_LIMIT: u8 = 124;
const KILLED: u8 = 128 + Signal::KILL.as_raw() as u8;

pub struct Outcome {
    pub status: u8,
    pub message: Option<String>,
    /// The limit that ended it.
    pub limit: Option<(Quota, Origin)>,
}

/// `fatal` is from a watched limit. One that was found broken only at the last look counts all the same.
/// An error means that the command never ran.
pub fn explain(
    ending: Ending,
    fatal: Option<Notice>,
    plan: &Plan,
    sandbox: &Sandbox,
    view: &View,
) -> Result<Outcome, Failure> {
    let (status, message) = match (ending, fatal) {
        (Ending::SetupFailed(failure), _) => return Err(failure),
        (_, Some(Notice { quota, origin, text, .. })) => {
            return Ok(Outcome { status: KILLED, message: Some(text), limit: Some((quota, origin)) });
        }
        (Ending::TimedOut, _) => {
            let limit = plan.limit(Resource::Time).map(|(quota, origin)| (quota, origin.clone()));
            let message = limit
                .as_ref()
                .map(|(time, origin)| format!("the time limit of {time} was reached, set by {origin}"));
            return Ok(Outcome { status: TIME_LIMIT, message, limit });
        }
        // The shell or `env` of a script's first line says 127 for an interpreter that it cannot see.
        (Ending::Exited(status), _) => {
            (status, matches!(status, 126 | 127).then(|| program::withheld(sandbox, view)).flatten())
        }
        (Ending::Signalled(number), _) => (128 + number, None),
        (Ending::NotStarted(errno), _) => {
            let (status, message) = program::explain(sandbox, view, Errno::from_raw_os_error(errno));
            (status, Some(message))
        }
        (Ending::Aborted(failure), _) => (KILLED, Some(format!("the sandbox was ended: {failure}"))),
    };
    Ok(Outcome { status, message, limit: None })
}

//! Carries out the orders that come over the control socket.

use aee_audit::{Action, ControlActivity, Decision};
use aee_confine::Order;
use aee_control::{ControlCall, Reply, Request};
use aee_gateway::Question;
use aee_output::{say, stop_waiting_for_readers};

use super::Session;
use super::limits::PauseError;

#[derive(Debug, thiserror::Error)]
enum ApprovalError {
    #[error("the approval could not be written to the audit log, so the request is denied")]
    NotRecorded,
    #[error("no request {0} is waiting: it was answered, or timed out; `aee-shim ps` lists those that are")]
    NotWaiting(u64),
}

impl Session<'_> {
    pub(super) fn answer(&mut self, call: &ControlCall) {
        call.reply(&match &call.request {
            Ok(Request::Status) => {
                Reply { ok: true, sandbox: self.status(call.cpus_used), ..Reply::default() }
            }
            Ok(Request::Pause) => self.pause().into(),
            Ok(Request::Resume) if self.limits.is_paused() => Reply::done(self.resume()),
            Ok(Request::Resume) => Reply::done("not paused"),
            Ok(Request::Kill) => Reply::done(self.kill()),
            Ok(Request::Reload { hash }) => self.reload(hash.as_deref()),
            Ok(Request::Allow { .. }) => Reply::default(),
            Ok(Request::Approve { id, .. }) => self.answer_waiting_request(*id, true).into(),
            Ok(Request::Reject { id }) => self.answer_waiting_request(*id, false).into(),
            Err(error) => Reply::failed(error),
        });
    }

    /// Records an order, tells the user of it, and returns `done`.
    ///
    /// These orders give the sandbox nothing new, so they are carried out even if they cannot be recorded.
    fn announce(&self, activity: ControlActivity, done: &str) -> String {
        let message = &format!("{done} over the control socket");
        let request = activity.name().to_lowercase();
        self.run.audit.control(
            activity,
            &Decision { action: Action::Observed, request, rule: None, message },
            None,
        );
        say(format!("the sandbox was {message}"));
        done.to_owned()
    }

    fn pause(&mut self) -> Result<String, PauseError> {
        if self.limits.is_paused() {
            return Ok("already paused".to_owned());
        }
        self.limits.pause()?;
        self.order(&Order::Clock(false));
        Ok(self.announce(ControlActivity::Pause, "paused"))
    }

    pub(super) fn resume(&mut self) -> String {
        self.order(&Order::Clock(true));
        self.limits.resume();
        self.announce(ControlActivity::Resume, "resumed")
    }

    fn kill(&self) -> String {
        self.order(&Order::Kill);
        stop_waiting_for_readers();
        self.announce(ControlActivity::Kill, "killed")
    }

    /// Approves or rejects a request that an `ask` rule holds.
    fn answer_waiting_request(&self, id: u64, approves: bool) -> Result<String, ApprovalError> {
        let (activity, action, done) = if approves {
            (ControlActivity::Approve, Action::Allowed, "approved")
        } else {
            (ControlActivity::Reject, Action::Denied, "rejected")
        };
        let mut message = String::new();
        let answer = self.network.recorder.approvals.answer(id, |Question { request, rule, .. }| {
            message = format!("{done} {request}");
            let decision = Decision { action, request: request.clone(), rule: Some(rule), message: &message };
            self.run.audit.control(activity, &decision, Some(id)) && approves
        });
        match answer {
            Some(approved) if approved == approves => Ok(message),
            Some(_) => Err(ApprovalError::NotRecorded),
            None => Err(ApprovalError::NotWaiting(id)),
        }
    }
}

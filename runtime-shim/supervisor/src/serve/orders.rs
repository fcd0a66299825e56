//! Carries out the orders that come over the control socket.

use aee_audit::{Action, ControlActivity, Decision};
use aee_confine::{Order, Task};
use aee_control::{ControlCall, Reply, Request};

use aee_output::{say, stop_waiting_for_readers};

use super::Session;
use super::limits::PauseError;

impl Session<'_> {
    pub(super) fn answer(&mut self, call: &ControlCall) {
        self.run.audit.set_ordering_peer(call.peer());
        if let Some(reply) = self.carry_out(call) {
            call.reply(&reply);
        }
        self.run.audit.set_ordering_peer(None);
    }

    /// Returns the reply, unless a command's thread has taken over the connection.
    fn carry_out(&mut self, call: &ControlCall) -> Option<Reply> {
        let mut run = |task, options| self.run_task(call, task, options).err().map(Reply::failed);
        Some(match &call.request {
            Ok(Request::Exec { argv, options }) => {
                run(Task::Program(argv.iter().cloned().map(Into::into).collect()), options)?
            }
            Ok(Request::ReadFile { path, options }) => run(Task::ReadFile(path.clone().into()), options)?,
            Ok(Request::WriteFile { path, options }) => run(Task::WriteFile(path.clone().into()), options)?,
            Ok(Request::Snapshot { label }) => self.snapshot(label).into(),
            Ok(Request::Rollback { label }) => self.rollback(label).into(),
            Ok(Request::Fork { name }) => self.fork(name).into(),
            Ok(Request::Capture) => self.capture().into(),
            Ok(Request::Status) => {
                Reply { ok: true, sandbox: self.status(call.cpus_used), ..Reply::default() }
            }
            Ok(Request::Pause) => self.pause().into(),
            Ok(Request::Resume) if self.limits.is_paused() => Reply::done(self.resume()),
            Ok(Request::Resume) => Reply::done("not paused"),
            Ok(Request::Kill) => Reply::done(self.kill()),
            Ok(Request::Reload { hash }) => self.reload(hash.as_deref()),
            Ok(Request::Allow { rule, save }) => self.allow(rule, *save),
            Ok(Request::Approve { id, scope }) => self.approve(*id, *scope),
            Ok(Request::Reject { id }) => self.reject(*id),
            Err(error) => Reply::failed(error),
        })
    }

    /// Records an order, tells the user of it, and returns `done`.
    ///
    /// These orders give the sandbox nothing new, so they are carried out even if they cannot be recorded.
    fn announce(&self, activity: ControlActivity, done: &str) -> String {
        let message = &format!("{done} over the control socket");
        self.record(activity, activity.name().to_lowercase(), message);
        say(format!("the sandbox was {message}"));
        done.to_owned()
    }

    /// Records something that was done to the sandbox. Returns false if it had to be recorded and was not.
    pub(super) fn record(&self, activity: ControlActivity, request: String, message: &str) -> bool {
        self.run.audit.control(
            activity,
            &Decision { action: Action::Observed, request, rule: None, message },
            None,
        )
    }

    fn pause(&mut self) -> Result<String, PauseError> {
        if self.limits.is_paused() {
            return Ok("already paused".to_owned());
        }
        self.limits.pause()?;
        self.order(&Order::Clock(false));
        self.commands.set_paused(true);
        Ok(self.announce(ControlActivity::Pause, "paused"))
    }

    pub(super) fn resume(&mut self) -> String {
        self.order(&Order::Clock(true));
        self.commands.set_paused(false);
        self.limits.resume();
        self.announce(ControlActivity::Resume, "resumed")
    }

    fn kill(&mut self) -> String {
        self.dismiss();
        stop_waiting_for_readers();
        self.announce(ControlActivity::Kill, "killed")
    }
}

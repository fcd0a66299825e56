//! Carries out what comes over the control socket.

mod desk;
mod reload;
mod sources;

use aee_confine::Order;
use aee_control::{Reply, Request, State, Status, Usage, VERSION, Waiting};
use aee_gateway::Question;
use aee_plan::Resource;

use self::desk::Call;
pub use self::desk::ControlServer;
pub use self::sources::Sources;
use crate::audit::{Action, Decision, policy_hash};
use crate::notice::say;
use crate::outlet::stop_waiting_for_readers;
use crate::session::Session;

impl Session<'_> {
    pub fn answer(&mut self, call: Call) {
        call.reply(&match call.request.clone() {
            Ok(Request::Status) => {
                Reply { ok: true, sandbox: self.status(call.cpus_used), ..Reply::default() }
            }
            Ok(Request::Pause) => self.pause().into(),
            Ok(Request::Resume) if self.limits.is_paused() => Ok(self.resume()).into(),
            Ok(Request::Resume) => Ok("not paused".to_owned()).into(),
            Ok(Request::Kill) => {
                self.order(&Order::Kill);
                stop_waiting_for_readers();
                Ok(self.note("Kill", "killed")).into()
            }
            Ok(Request::Reload { hash }) => self.reload(hash.as_deref()),
            Ok(Request::Approve { id }) => self.settle(id, true).into(),
            Ok(Request::Reject { id }) => self.settle(id, false).into(),
            Err(error) => Err(error).into(),
        });
    }

    /// These only take away, so they are done even if they cannot be logged.
    fn note(&self, activity: &str, done: &str) -> String {
        let (request, message) = (activity.to_lowercase(), &format!("{done} over the control socket"));
        self.recorder.audit.control(
            activity,
            &Decision { action: Action::Observed, request, rule: None, message },
            None,
        );
        say(format!("the sandbox was {message}"));
        done.to_owned()
    }

    fn pause(&mut self) -> Result<String, String> {
        if self.limits.is_paused() {
            return Ok("already paused".to_owned());
        }
        self.limits.pause()?;
        self.order(&Order::Clock(false));
        Ok(self.note("Pause", "paused"))
    }

    pub fn resume(&mut self) -> String {
        self.order(&Order::Clock(true));
        self.limits.resume();
        self.note("Resume", "resumed")
    }

    fn settle(&self, id: u64, approves: bool) -> Result<String, String> {
        let (activity, action, done) = if approves {
            ("Approve", Action::Allowed, "approved")
        } else {
            ("Reject", Action::Denied, "rejected")
        };
        let mut message = String::new();
        let answer = self.recorder.approvals.answer(id, |Question { request, rule, .. }| {
            message = format!("{done} {request}");
            let decision = Decision { action, request: request.clone(), rule: Some(rule), message: &message };
            self.recorder.audit.control(activity, &decision, Some(id)) && approves
        });
        match answer {
            Some(approved) if approved == approves => Ok(message),
            Some(_) => {
                Err("the approval could not be written to the audit log, so the request is denied".to_owned())
            }
            None => Err(format!(
                "no request {id} is waiting: it was answered, or timed out; `aee-shim ps` lists those that are"
            )),
        }
    }

    fn status(&self, cpus_used: Option<f64>) -> Option<Status> {
        let (listener, text) =
            (self.desk.as_ref()?.listener, |path: &std::path::Path| path.to_string_lossy().into_owned());
        let mut resources = Vec::new();
        for (quota, _) in self.plan.limits.iter().map(aee_plan::Limit::parts) {
            resources.extend((!resources.contains(&quota.resource)).then_some(quota.resource));
        }
        let usage = |resource| {
            let (quota, origin) = self.plan.limit(resource)?;
            let scale = if matches!(resource, Resource::Time | Resource::Cpu) { 1000.0 } else { 1.0 };
            let used = match resource {
                Resource::Cpu => cpus_used.map(|cpus| (cpus * scale) as u64),
                Resource::Upload | Resource::Tokens => {
                    Some(self.running.as_ref().map_or(0, |running| running.gateway.spent(resource)))
                }
                _ => self.limits.used(resource),
            };
            let (limit, used) = (quota.amount as f64 / scale, used.map(|used| used as f64 / scale));
            Some(Usage { resource: resource.name().to_owned(), limit, used, rule: origin.rule.clone() })
        };
        let waiting =
            |(id, Question { request, detail, rule, .. }, left): (_, _, std::time::Duration)| Waiting {
                id,
                request,
                detail,
                rule: rule.rule,
                because: rule.because,
                seconds_left: left.as_secs_f64(),
            };
        Some(Status {
            version: VERSION,
            name: listener.name.clone(),
            pid: std::process::id(),
            state: if self.limits.is_paused() { State::Paused } else { State::Running },
            command: self.facts.options.command.iter().map(|word| text(word.as_ref())).collect(),
            workspace: text(&self.facts.view.places.workspace),
            copy_on_write: self.facts.layered.is_some(),
            seconds: self.limits.age().as_secs_f64(),
            policy_hash: policy_hash(&self.plan),
            socket: text(&listener.directory.socket(&listener.name)),
            log: self.recorder.audit.log.as_ref().map(|log| text(&log.path)),
            limits: resources.into_iter().filter_map(usage).collect(),
            waiting: self.recorder.approvals.waiting().into_iter().map(waiting).collect(),
        })
    }
}

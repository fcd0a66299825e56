//! Puts network decisions in the audit log, and denials on the terminal.
//!
//! The methods that return a `bool` return false if the event had to be recorded and could not be. The caller
//! then refuses the request.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Once};

use aee_audit::{Action, Audit, ControlActivity, Decision, InspectedRequest};
use aee_gateway::{Approvals, Event, Judged, Question};
use aee_history::History;
use aee_output::{Notices, say};
use aee_plan::{Dial, Effect, Network, Origin, Protocol, Resource, Scope, Verdict, WebRule, quote};

use crate::options::{Learner, Options};

/// Receives the events of the gateway, the MCP relay and the eBPF programs.
pub struct Recorder {
    pub audit: Arc<Audit>,
    pub notices: Notices,
    /// The requests are those of a probe, so no notice is printed.
    pub is_rehearsal: bool,
    pub best_effort: bool,
    /// These make sure that `limit upload` and `limit tokens` are each reported once.
    over_limit: [Once; 2],
    /// The rules that a denial may point to in place of a `connect` rule: the allows for git, and those for a
    /// registry that name no download host.
    narrower_rules: Mutex<Vec<WebRule>>,
    pub approvals: Arc<Approvals>,
    pub learner: Option<Arc<dyn Learner>>,
    history: Option<Arc<History>>,
    /// The sandbox's name.
    name: String,
}

impl Recorder {
    pub fn new(audit: Arc<Audit>, options: &Options, name: &str, history: Option<Arc<History>>) -> Self {
        let (is_rehearsal, learner, name) =
            (options.probe.is_some(), options.learner.clone(), name.to_owned());
        let notices = if is_rehearsal { Notices::silent() } else { Notices::default() };
        let (narrower_rules, approvals, over_limit) =
            (Mutex::default(), Arc::default(), [Once::new(), Once::new()]);
        let recorder = Self {
            audit,
            notices,
            is_rehearsal,
            best_effort: options.best_effort,
            over_limit,
            narrower_rules,
            approvals,
            learner,
            history,
            name,
        };
        recorder.set_rules(&options.plan.network);
        recorder
    }

    /// Bases the hints in later denials on these rules.
    pub fn set_rules(&self, network: &Network) {
        let may_be_meant = |rule: &&WebRule| {
            rule.effect == Effect::Allow
                && (rule.service.is_git()
                    || (rule.service.registry().is_some_and(|kind| kind.row().has_download_host)
                        && rule.files.is_empty()))
        };
        if let Ok(mut narrower_rules) = self.narrower_rules.lock() {
            *narrower_rules = network.inspect.iter().filter(may_be_meant).cloned().collect();
        }
    }

    /// Updates the record of the sandbox's commits, if one is kept. Returns false if that fails.
    fn update_history(&self, update: impl FnOnce(&History) -> std::io::Result<()>) -> bool {
        self.history
            .as_deref()
            .map_or(Ok(()), update)
            .inspect_err(|error| self.notices.say(history_error_notice(error)))
            .is_ok()
    }

    /// Records an event, and tells the user if it is a denial.
    pub fn record(&self, event: &Event<'_>) -> bool {
        self.learner.iter().for_each(|learner| learner.network(event));
        let (dial, rule, refusal) = match *event {
            Event::Seen(_) => return true,
            Event::Branches(repository, commits) => {
                return self.update_history(|history| history.offered(repository, commits));
            }
            Event::Pushing(commits) => return self.update_history(|history| history.pushing(commits)),
            Event::Held(id, Question { request, rule, .. }) => {
                let name = &self.name;
                let message = format!(
                    "{request} waits for approval, by {rule}; within a minute, answer with `reject` or: aee-shim approve {name} {id}"
                );
                let decision = Decision {
                    action: Action::Observed,
                    request: request.clone(),
                    rule: Some(rule),
                    message: &message,
                };
                let recorded = self.audit.control(ControlActivity::Ask, &decision, Some(id));
                recorded.then(|| self.notices.say(message));
                return recorded;
            }
            Event::Withdrawn(id, Question { request, rule, .. }) => {
                let message = &format!("denied {request}: it was withdrawn while it waited for approval");
                let decision =
                    Decision { action: Action::Denied, request: request.clone(), rule: Some(rule), message };
                return self.audit.control(ControlActivity::Withdraw, &decision, Some(id));
            }
            Event::Unapproved(dial, origin, why) => {
                (dial, Some(origin), Some(format!("denied {dial} by {origin}: {why}")))
            }
            Event::Inbound { port, peer, origin } => {
                let decision = Decision {
                    action: Action::Allowed,
                    request: format!("listen {port}"),
                    rule: Some(origin),
                    message: "allowed",
                };
                return self.audit.inbound(&decision, peer, port);
            }
            Event::Unreachable(dial, error) => {
                self.notices.say(format!("{dial} is permitted, but failed outside the sandbox: {error}"));
                return true;
            }
            Event::Notice(ref text) => {
                self.notices.say(text.clone());
                return true;
            }
            Event::Refused(dial, why) => {
                return self.refuse(dial.to_string(), &format!(": {why}"), |audit, decision| {
                    audit.outbound(decision, dial)
                });
            }
            Event::Request(Judged { dial, method, url, request, rule, refusal, quiet, secret }) => {
                return self.record_inspected(request, rule, refusal, quiet, |decision| {
                    self.audit.request(decision, InspectedRequest { dial, method, url, secret })
                });
            }
            Event::Message { server, request, rule, refusal } => {
                return self.record_inspected(request, rule, refusal, false, |decision| {
                    self.audit.message(decision, server)
                });
            }
            Event::OverLimit(quota, origin) => {
                let message =
                    format!("reached `{}` at {origin}; what would pass it is not sent", quota.statement());
                let [upload, tokens] = &self.over_limit;
                if quota.resource == Resource::Tokens { tokens } else { upload }.call_once(|| {
                    self.audit.restraint(&Decision {
                        action: Action::Denied,
                        request: quota.statement(),
                        rule: Some(origin),
                        message: &message,
                    });
                    say(&message);
                });
                return true;
            }
            Event::Decided(dial, Verdict::Allowed(origin)) => (dial, Some(origin), None),
            Event::Decided(dial, Verdict::Denied(origin)) => {
                (dial, Some(origin), Some(format!("denied {dial}{} by {origin}", address_and_program(dial))))
            }
            Event::Decided(dial, Verdict::Default) => {
                (dial, None, Some(default_denial(dial, self.narrower_hint(dial))))
            }
            Event::WrongServerName(dial, Some(asked)) => (
                dial,
                None,
                Some(format!(
                    "denied {dial}: its TLS server name is {}; connect to that name instead",
                    quote(asked)
                )),
            ),
            Event::WrongServerName(dial, None) => (
                dial,
                None,
                Some(format!("denied {dial}: it opens with TLS, and the server name cannot be read")),
            ),
        };
        let action = if refusal.is_some() { Action::Denied } else { Action::Allowed };
        let decision = Decision {
            action,
            request: dial.to_string(),
            rule,
            message: refusal.as_deref().unwrap_or("allowed"),
        };
        let recorded = self.audit.outbound(&decision, dial);
        refusal.into_iter().for_each(|refusal| self.notices.say(refusal));
        recorded
    }

    /// Returns a hint about an inspected rule that may serve in place of opening the host.
    fn narrower_hint(&self, dial: Dial<'_>) -> Option<String> {
        let name = dial.name.filter(|_| dial.protocol == Protocol::Tcp)?;
        self.narrower_rules.lock().ok()?.iter().find_map(|rule| match dial.port {
            22 if rule.service.is_git()
                && rule
                    .urls
                    .iter()
                    .any(|url| url.is_at(Dial { port: url.endpoint.ports.0, ..dial }, true)) =>
            {
                Some(format!(
                    " (for git, allow that repository's https URL instead, as {} does)",
                    rule.origin.rule
                ))
            }
            443 if rule.service.is_registry() => Some(format!(
                " (if the downloads of {} are there, give that rule files \"https://{name}\" instead)",
                rule.origin.rule
            )),
            _ => None,
        })
    }

    fn record_inspected(
        &self,
        request: &str,
        rule: Option<&Origin>,
        refusal: Option<&str>,
        quiet: bool,
        log: impl FnOnce(&Decision<'_>) -> bool,
    ) -> bool {
        let action = if refusal.is_some() { Action::Denied } else { Action::Allowed };
        let decision =
            Decision { action, request: request.to_owned(), rule, message: refusal.unwrap_or("allowed") };
        let recorded = log(&decision);
        refusal.filter(|_| !quiet).into_iter().for_each(|refusal| self.notices.say(refusal.to_owned()));
        recorded
    }

    /// Reports a denial that no `connect` rule could lift. `why` is appended to the request as it is.
    pub fn refuse(
        &self,
        request: String,
        why: &str,
        log: impl FnOnce(&Audit, &Decision<'_>) -> bool,
    ) -> bool {
        let message = format!("denied {request}{why}");
        let recorded =
            log(&self.audit, &Decision { action: Action::Denied, request, rule: None, message: &message });
        self.notices.say(message);
        recorded
    }

    /// Reports a refused connection from outside the sandbox to a server in it.
    pub fn refuse_inbound(&self, peer: SocketAddr, port: u16) -> bool {
        let why = match peer.ip().is_loopback() {
            true => format!(" to a caller on the host; to allow it, add: allow listen {port}"),
            false => " to a caller that is not on the host's loopback".to_owned(),
        };
        self.refuse(format!("listen {port}"), &why, |audit, decision| audit.inbound(decision, peer, port))
    }
}

/// Returns the address that a name resolved to and the calling program, where known, as part of a message.
fn address_and_program(dial: Dial<'_>) -> String {
    let address = dial.name.and(dial.address).map(|(address, _)| format!(" at {address}"));
    let program = dial.caller.map(|caller| format!(" from {}", quote(&caller.executable)));
    address.into_iter().chain(program).collect()
}

/// Returns the message for a connection that no rule allows, with the line that would allow it.
fn default_denial(dial: Dial<'_>, narrower_hint: Option<String>) -> String {
    let (why, missing) = match dial.name.and(dial.address) {
        None => ("", dial),
        Some((_, Scope::Private)) => {
            (": a wildcard does not reach a private address", Dial { address: None, ..dial })
        }
        Some(_) => (": a name does not reach that address without a rule on it", Dial { name: None, ..dial }),
    };
    format!(
        "denied {dial}{}{why}{}; to allow it, add: allow {missing}",
        address_and_program(dial),
        narrower_hint.unwrap_or_default()
    )
}

/// Returns the notice for a failure to save which commits are the sandbox's.
pub fn history_error_notice(error: &std::io::Error) -> String {
    format!(
        "cannot keep the record of the sandbox's commits, so a later run may take them for yours: {error}"
    )
}

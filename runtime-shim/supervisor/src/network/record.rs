//! Puts network decisions in the audit log, and denials on the terminal.
//!
//! The methods that return a `bool` return false if the event had to be recorded and could not be. The caller
//! then refuses the request.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Once, OnceLock};

use aee_audit::{Action, Audit, ControlActivity, Decision, InspectedRequest};
use aee_gateway::{
    Approvals, Event, Labeller, Question, Recording, RequestDecision, RequestOutcome, USUAL_APPROVAL_TIMEOUT,
    connect_remedy,
};
use aee_history::{History, LaunchRefs};
use aee_output::{Notices, say};
use aee_plan::{Dial, Effect, Network, Origin, Protocol, Quota, Resource, Scope, Verdict, WebRule, quote};

use crate::errands::ErrandSender;
use crate::label_gate::LabelGate;
use crate::options::{Learner, Options};

const SSH_PORT: u16 = 22;
const HTTPS_PORT: u16 = 443;

/// Receives the events of the gateway, the MCP relay and the eBPF programs.
pub struct Recorder {
    pub audit: Arc<Audit>,
    pub recording: Recording,
    pub notices: Notices,
    /// The requests are those of a probe, so no notice is printed.
    pub is_rehearsal: bool,
    pub best_effort: bool,
    /// These make sure that `limit upload` and `limit tokens` are each reported once.
    upload_limit_notice: Once,
    token_limit_notice: Once,
    /// The rules that a denial may point to in place of a `connect` rule: the allows for git, and those for a
    /// registry that name no download host.
    narrower_rules: Mutex<Vec<WebRule>>,
    pub approvals: Arc<Approvals>,
    pub asks_when_undecided: bool,
    pub learner: Option<Arc<dyn Learner>>,
    /// Under `--snapshot-turns`, this tells the main loop of each turn.
    pub turns: OnceLock<Arc<ErrandSender<(), ()>>>,
    /// This is `None` if the policy has no labels.
    pub label_gate: Option<Arc<LabelGate>>,
    /// This is set if the policy lets git fetch.
    pub launch_refs: OnceLock<LaunchRefs>,
    history: Option<Arc<History>>,
    /// The sandbox's name.
    name: String,
}

impl Recorder {
    pub fn new(
        audit: Arc<Audit>,
        options: &Options,
        name: &str,
        history: Option<Arc<History>>,
        label_gate: Option<Arc<LabelGate>>,
    ) -> Self {
        let is_rehearsal = options.probe.is_some();
        let recording = match audit.log {
            None => Recording::Off,
            Some(_) if options.is_audited() => Recording::Requested,
            Some(_) => Recording::Recent,
        };
        let recorder = Self {
            audit,
            recording,
            notices: if is_rehearsal { Notices::silent() } else { Notices::default() },
            is_rehearsal,
            best_effort: options.best_effort,
            upload_limit_notice: Once::new(),
            token_limit_notice: Once::new(),
            narrower_rules: Mutex::default(),
            launch_refs: OnceLock::new(),
            approvals: Arc::new(Approvals::new(options.approval_timeout)),
            asks_when_undecided: options.ask,
            learner: options.learner.clone(),
            turns: OnceLock::new(),
            label_gate,
            history,
            name: name.to_owned(),
        };
        recorder.set_rules(&options.plan.network);
        recorder
    }

    pub fn labeller(&self) -> Option<Arc<dyn Labeller>> {
        self.label_gate.clone().map(|gate| gate as _)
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
        if let Some(learner) = &self.learner {
            learner.network(event);
        }
        match *event {
            Event::Seen(_) => true,
            Event::Branches(repository, commits) => {
                self.update_history(|history| history.offered(repository, commits))
            }
            Event::Pushing(commits) => self.update_history(|history| history.pushing(commits)),
            Event::Held(id, question) => self.record_held(id, question),
            Event::Withdrawn(id, question) => self.record_withdrawn(id, question),
            Event::Decided(dial, verdict) => self.record_verdict(dial, verdict),
            Event::Unapproved(dial, origin, why) => self.record_connection(
                dial,
                Some(origin),
                Some(format!("denied {dial} by {origin}: {why}")),
                None,
            ),
            Event::WrongServerName(dial, asked) => {
                self.record_connection(dial, None, Some(server_name_denial(dial, asked)), None)
            }
            Event::Refused(dial, why) => {
                self.refuse(dial.to_string(), &format!(": {why}"), |audit, decision| {
                    audit.outbound(decision, dial)
                })
            }
            Event::Inbound { port, peer, origin } => {
                let decision = decision(format!("listen {port}"), Some(origin), None);
                self.audit.inbound(&decision, peer, port)
            }
            Event::UnnamedHost { dial, rule, message, would_allow, quiet } => self.record_request(
                &dial.to_string(),
                rule,
                Some(&self.with_narrower_hint(dial, message, would_allow)),
                (would_allow, quiet),
                |decision| self.audit.outbound(decision, dial),
            ),
            Event::Request(RequestDecision {
                dial,
                method,
                url,
                request,
                rule,
                refusal,
                would_allow,
                quiet,
                secret,
            }) => self.record_request(request, rule, refusal, (would_allow, quiet), |decision| {
                self.audit.request(decision, InspectedRequest { dial, method, url, secret })
            }),
            Event::Response(outcome) => {
                self.audit.response(&response(outcome));
                true
            }
            Event::Closed(dial, bytes) => {
                self.audit.closed(dial, traffic(bytes));
                true
            }
            Event::InboundClosed { port, peer, traffic: bytes } => {
                self.audit.inbound_closed(peer, port, traffic(bytes));
                true
            }
            Event::Message { server, request, rule, refusal } => {
                self.record_request(request, rule, refusal, (None, false), |decision| {
                    self.audit.message(decision, server)
                })
            }
            Event::Appeared { server, request } => {
                let message = format!("{request} has appeared since the server's first list");
                let (action, request) = (Action::Observed, request.to_owned());
                self.audit
                    .new_definition(&Decision { action, request, rule: None, message: &message }, server)
            }
            Event::Unreachable(dial, error) => {
                self.notices.say(format!("{dial} is permitted, but failed outside the sandbox: {error}"));
                true
            }
            Event::Notice(ref text) => {
                self.notices.say(text.clone());
                true
            }
            Event::OverLimit(quota, origin) => {
                self.report_limit(quota, origin);
                true
            }
        }
    }

    /// Records that a request has begun to wait for approval, and tells the user how to answer.
    fn record_held(&self, id: u64, Question { request, rule, .. }: &Question) -> bool {
        let name = &self.name;
        let wait = match self.approvals.timeout() {
            USUAL_APPROVAL_TIMEOUT => "a minute".to_owned(),
            other => format!("{} s", other.as_secs_f64()),
        };
        let message = format!(
            "{request} waits for approval, by {rule}; within {wait}, answer with `reject` or: aee-shim approve {name} {id}"
        );
        let decision = Decision {
            action: Action::Observed,
            request: request.clone(),
            rule: Some(rule),
            message: &message,
        };
        let recorded = self.audit.control(ControlActivity::Ask, &decision, Some(id));
        if recorded && !aee_output::ring_if_screen_is_taken() {
            self.notices.say(message);
        }
        recorded
    }

    fn record_withdrawn(&self, id: u64, Question { request, rule, .. }: &Question) -> bool {
        let message = format!("denied {request}: it was withdrawn while it waited for approval");
        let decision = decision(request.clone(), Some(rule), Some(&message));
        self.audit.control(ControlActivity::Withdraw, &decision, Some(id))
    }

    /// Reports that `limit upload` or `limit tokens` was reached, the first time that each is.
    fn report_limit(&self, quota: Quota, origin: &Origin) {
        let message = format!("reached `{}` at {origin}; what would pass it is not sent", quota.statement());
        let notice = if quota.resource == Resource::Tokens {
            &self.token_limit_notice
        } else {
            &self.upload_limit_notice
        };
        notice.call_once(|| {
            self.audit.restraint(&decision(quota.statement(), Some(origin), Some(&message)));
            say(&message);
        });
    }

    fn record_verdict(&self, dial: Dial<'_>, verdict: Verdict<'_>) -> bool {
        let (rule, refusal) = match verdict {
            Verdict::Allowed(origin) => (Some(origin), None),
            Verdict::Denied(origin) => {
                (Some(origin), Some(format!("denied {dial}{} by {origin}", address_and_program(dial))))
            }
            Verdict::Default => {
                let (message, statement) = default_denial(dial, self.narrower_hint(dial));
                return self.record_connection(dial, None, Some(message), Some(&statement));
            }
        };
        self.record_connection(dial, rule, refusal, None)
    }

    /// Records an outbound connection, which was allowed unless there is a `refusal` to show.
    fn record_connection(
        &self,
        dial: Dial<'_>,
        rule: Option<&Origin>,
        refusal: Option<String>,
        would_allow: Option<&str>,
    ) -> bool {
        self.record_request(&dial.to_string(), rule, refusal.as_deref(), (would_allow, false), |decision| {
            self.audit.outbound(decision, dial)
        })
    }

    /// Puts any hint from `narrower_hint` before the statement with which a download's denial ends.
    fn with_narrower_hint(&self, dial: Dial<'_>, message: &str, would_allow: Option<&str>) -> String {
        let offer = would_allow
            .filter(|statement| statement.starts_with("allow http GET "))
            .map(|statement| format!("; to allow it, add: {statement}"));
        match (
            offer.as_ref().and_then(|offer| Some((message.strip_suffix(offer)?, offer))),
            self.narrower_hint(dial),
        ) {
            (Some((denial, offer)), Some(hint)) => format!("{denial}{hint}{offer}"),
            _ => message.to_owned(),
        }
    }

    /// Returns a hint about an inspected rule that may serve in place of opening the host.
    fn narrower_hint(&self, dial: Dial<'_>) -> Option<String> {
        let name = dial.name.filter(|_| dial.protocol == Protocol::Tcp)?;
        self.narrower_rules.lock().ok()?.iter().find_map(|rule| match dial.port {
            SSH_PORT
                if rule.service.is_git()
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
            HTTPS_PORT if rule.service.is_registry() => Some(format!(
                " (if the downloads of {} are there, give that rule files \"https://{name}\" instead)",
                rule.origin.rule
            )),
            _ => None,
        })
    }

    /// Records a request through `log`, and shows its refusal unless that is `quiet`.
    fn record_request(
        &self,
        request: &str,
        rule: Option<&Origin>,
        refusal: Option<&str>,
        (would_allow, quiet): (Option<&str>, bool),
        log: impl FnOnce(&Decision<'_>) -> bool,
    ) -> bool {
        let recorded = log(&decision(request.to_owned(), rule, refusal));
        if !quiet
            && !rule.is_some_and(|rule| rule.quiet)
            && let Some(refusal) = refusal
        {
            self.audit.denials.note(request, refusal, rule, would_allow);
            self.notices.say(refusal.to_owned());
        }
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
        self.audit.denials.note(&request, &message, None, None);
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

/// Returns a decision that allows `request`, or that denies it if there is a `refusal`.
fn decision<'a>(request: String, rule: Option<&'a Origin>, refusal: Option<&'a str>) -> Decision<'a> {
    let action = if refusal.is_some() { Action::Denied } else { Action::Allowed };
    Decision { action, request, rule, message: refusal.unwrap_or("allowed") }
}

fn traffic(aee_gateway::Traffic { bytes_out, bytes_in }: aee_gateway::Traffic) -> aee_audit::Traffic {
    aee_audit::Traffic { bytes_out, bytes_in }
}

fn response(outcome: RequestOutcome<'_>) -> aee_audit::Response<'_> {
    let RequestOutcome { dial, method, url, request, status, is_whole, traffic: bytes, model, pushed } =
        outcome;
    let tokens = model.and_then(|reply| reply.tokens);
    let details = aee_audit::ResponseDetails {
        model: model.map(|reply| &*reply.model),
        tokens: tokens.map(|aee_gateway::Tokens { input, output, cached }| aee_audit::Tokens {
            input,
            output,
            cached,
        }),
        tool_calls: model.map_or(&[], |reply| &reply.tool_calls),
        pushed: pushed
            .iter()
            .map(|aee_gateway::PushedRef { name, old, new }| aee_audit::PushedRef { name, old, new })
            .collect(),
    };
    aee_audit::Response { dial, method, url, request, status, is_whole, traffic: traffic(bytes), details }
}

/// Returns the message for a connection whose TLS server name is not the name that was dialled.
fn server_name_denial(dial: Dial<'_>, asked: Option<&str>) -> String {
    match asked {
        Some(asked) => {
            format!("denied {dial}: its TLS server name is {}; connect to that name instead", quote(asked))
        }
        None => format!("denied {dial}: it opens with TLS, and the server name cannot be read"),
    }
}

/// Returns the address that a name resolved to and the calling program, where known, as part of a message.
fn address_and_program(dial: Dial<'_>) -> String {
    let address = dial.name.and(dial.address).map(|(address, _)| format!(" at {address}"));
    let program = dial.caller.map(|caller| format!(" from {}", quote(&caller.executable)));
    address.into_iter().chain(program).collect()
}

/// Returns the message for a connection that no rule allows, and the statement in it that would.
fn default_denial(dial: Dial<'_>, narrower_hint: Option<String>) -> (String, String) {
    let (why, missing) = match dial.name.and(dial.address) {
        None => ("", dial),
        Some((_, Scope::Private)) => {
            (": a wildcard does not reach a private address", Dial { address: None, ..dial })
        }
        Some(_) => (": a name does not reach that address without a rule on it", Dial { name: None, ..dial }),
    };
    let statement = connect_remedy(missing);
    let hint = narrower_hint.unwrap_or_default();
    (
        format!("denied {dial}{}{why}{hint}; to allow it, add: {statement}", address_and_program(dial)),
        statement,
    )
}

/// Returns the notice for a failure to save which commits are the sandbox's.
pub fn history_error_notice(error: &std::io::Error) -> String {
    format!(
        "cannot keep the record of the sandbox's commits, so a later run may take them for yours: {error}"
    )
}

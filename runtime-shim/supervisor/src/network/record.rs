//! Puts network decisions in the audit log, and denials on the terminal.

use std::net::SocketAddr;
use std::sync::Arc;

use aee_gateway::Event;
use aee_plan::{Dial, Scope, Verdict, quote};

use crate::audit::{Action, Audit, Decision};
use crate::notice::Notices;

pub struct Recorder {
    pub audit: Arc<Audit>,
    pub notices: Notices,
}

impl Recorder {
    /// Returns false if there is a log and the event is not in it.
    pub fn record(&self, event: &Event<'_>) -> bool {
        let (dial, rule, refusal) = match *event {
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
            Event::Decided(dial, Verdict::Allowed(origin)) => (dial, Some(origin), None),
            Event::Decided(dial, Verdict::Denied(origin)) => {
                (dial, Some(origin), Some(format!("denied {dial}{} by {origin}", at(dial))))
            }
            Event::Decided(dial, Verdict::Default) => (dial, None, Some(by_default(dial))),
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

    /// A denial that no `connect` rule could lift.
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

    /// A connection from outside the sandbox to a server in it.
    pub fn refuse_caller(&self, peer: SocketAddr, port: u16) -> bool {
        let why = match peer.ip().is_loopback() {
            true => format!(" to a caller on the host; to allow it, add: allow listen {port}"),
            false => " to a caller that is not on the host's loopback".to_owned(),
        };
        self.refuse(format!("listen {port}"), &why, |audit, decision| audit.inbound(decision, peer, port))
    }
}

fn at(dial: Dial<'_>) -> String {
    dial.name.and(dial.address).map_or_else(String::new, |(address, _)| format!(" at {address}"))
}

fn by_default(dial: Dial<'_>) -> String {
    let (why, missing) = match dial.name.and(dial.address) {
        None => ("", dial),
        Some((_, Scope::Private)) => {
            (": a wildcard does not reach a private address", Dial { address: None, ..dial })
        }
        Some(_) => (": a name does not reach that address without a rule on it", Dial { name: None, ..dial }),
    };
    format!("denied {dial}{}{why}; to allow it, add: allow {missing}", at(dial))
}

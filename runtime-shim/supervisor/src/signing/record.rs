//! Puts each signature and each refusal of the sandbox's agent in the audit log, and refusals on the terminal.

use std::sync::Arc;

use aee_audit::{Action, Decision};
use aee_plan::quote;
use aee_signing::{Event, Purpose, SignError};

use super::keys::KeyLabel;
use crate::network::Recorder;

/// Only a rule on this request would allow what the sandbox's own agent refuses.
const WHOLE_AGENT: &str = "socket env \"SSH_AUTH_SOCK\"";
/// A user's name or a namespace is cut to this length.
const MAX_SHOWN_BYTES: usize = 64;

pub struct SigningRecorder {
    pub recorder: Arc<Recorder>,
}

impl SigningRecorder {
    /// Returns false if the event had to be recorded and could not be.
    pub fn record(&self, event: Event<'_, KeyLabel>) -> bool {
        match event {
            Event::Signed(key, digest) => self.recorder.audit.signing(&Decision {
                action: Action::Allowed,
                request: format!("git sign {}", key.label.spelt),
                rule: Some(&key.label.origin),
                message: &format!("signed {digest} with {}", key.public.fingerprint()),
            }),
            Event::Failed(key, error) => {
                self.recorder.notices.say(failure(&key.label, error));
                true
            }
            Event::Refused(purpose) => self.deny_whole_agent(&describe(purpose)),
            Event::RefusedChange => self.deny_whole_agent("a change to the agent or its keys"),
        }
    }

    fn deny_whole_agent(&self, what: &str) -> bool {
        let Recorder { audit, notices, .. } = &*self.recorder;
        let message = format!(
            "denied {WHOLE_AGENT} for {what}: the sandbox's agent only signs for git, with the keys that \
             `allow git sign` names; to lend your whole agent, which can log in wherever you can, add: \
             allow {WHOLE_AGENT}"
        );
        // No statement is offered to `aee-shim allow`, since this one takes a restart.
        audit.denials.note(WHOLE_AGENT, &message, None, None);
        notices.say(message.clone());
        let request = WHOLE_AGENT.to_owned();
        audit.signing(&Decision { action: Action::Denied, request, rule: None, message: &message })
    }
}

/// Returns the notice for a key that is allowed and cannot sign.
pub fn failure(key: &KeyLabel, error: &SignError) -> String {
    format!("git sign {} is permitted, but cannot be done outside the sandbox: {error}", key.spelt)
}

fn describe(purpose: &Purpose<'_>) -> String {
    let shown = |text: &[u8]| quote(&String::from_utf8_lossy(text.get(..MAX_SHOWN_BYTES).unwrap_or(text)));
    match purpose {
        Purpose::Git(_) => "a signature with another key or algorithm".to_owned(),
        Purpose::Namespace(namespace) => format!("a signature in the namespace {}", shown(namespace)),
        Purpose::Login { user } => format!("an SSH login as {}", shown(user)),
        Purpose::Unknown => "a signature of data that is not git's".to_owned(),
    }
}

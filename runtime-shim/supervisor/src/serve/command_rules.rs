//! Decides each program that the broker holds under a rule on commands, and reports what becomes of it.
//!
//! The broker only picks out the programs that some rule names. The verdict is given here, by the rules in force,
//! so a reload also decides again those that wait for approval.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

use aee_audit::{Action, Decision, hash, redact_command};
use aee_broker::{Asked, CommandAnswer, NewRules, StartedCommand};
use aee_confine::Channel;
use aee_gateway::{Event, Interruption, Secrets};
use aee_plan::{CommandRule, Invocation, Labels, Origin, command_verdict, printable, quote};

use crate::network::Recorder;

/// A request's phrase names the arguments up to this length, and the rest by a digest.
const MAX_PHRASE_BYTES: usize = 2 << 10;
const DIGEST_DIGITS: usize = 16;
/// The user is shown this much of a command line that waits.
const MAX_SHOWN_BYTES: usize = 16 << 10;

/// The rules on commands that are in force. Any thread may use it.
pub struct CommandJudge {
    /// All of the policy's rules, and the labels that decide which of them apply.
    policy: Mutex<(Vec<CommandRule>, Labels)>,
    recorder: Arc<Recorder>,
    secrets: Arc<Secrets>,
    /// Each decision holds this for reading until it is recorded.
    is_finished: RwLock<bool>,
}

impl CommandJudge {
    pub fn new(rules: &[CommandRule], recorder: Arc<Recorder>, secrets: Arc<Secrets>) -> Self {
        Self {
            policy: Mutex::new((rules.into(), Labels::new())),
            recorder,
            secrets,
            is_finished: RwLock::new(false),
        }
    }

    fn policy(&self) -> MutexGuard<'_, (Vec<CommandRule>, Labels)> {
        self.policy.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the rules that apply.
    fn rules(&self) -> Vec<CommandRule> {
        let (rules, held) = &*self.policy();
        rules.iter().filter(|rule| rule.origin.after.is_subset(held)).cloned().collect()
    }

    pub fn hold_labels(&self, held: Labels) {
        self.policy().1 = held;
    }

    /// Returns once each later program is decided by `rules`. After an error the sandbox must be ended.
    pub fn replace_rules(&self, rules: &[CommandRule], init: &Channel) -> io::Result<()> {
        if std::mem::replace(&mut self.policy().0, rules.into()) == rules {
            return Ok(());
        }
        NewRules::encode_commands(rules)?.send(init)
    }

    /// Returns once every decision is in the log, so that none follows the run's last record. Close the
    /// approvals first.
    pub fn finish(&self) {
        *self.is_finished.write().unwrap_or_else(PoisonError::into_inner) = true;
    }

    /// Decides a command. Under an `ask`, this blocks until someone answers or the broker withdraws `asked`.
    pub fn decide(&self, command: &StartedCommand, asked: &Asked) -> CommandAnswer {
        let is_finished = self.is_finished.read().unwrap_or_else(PoisonError::into_inner);
        if *is_finished {
            return CommandAnswer::Refused(String::new());
        }
        let invocations = command.invocations();
        let interruption = || match command_verdict(&self.rules(), &invocations) {
            _ if asked.is_withdrawn() => Some(Interruption::Withdrawn),
            Some((rule, _)) if rule.asks => None,
            _ => Some(Interruption::Overtaken),
        };
        loop {
            let rules = self.rules();
            let Some((rule, invocation)) = command_verdict(&rules, &invocations) else {
                return CommandAnswer::Runs;
            };
            let words = words(invocation);
            let redacted = redact_command(&words, &self.secrets.values());
            if !rule.asks {
                return self.deny(&redacted, &rule.origin, "");
            }
            let mut shown = words.join(" ");
            shown.truncate(shown.floor_char_boundary(MAX_SHOWN_BYTES));
            let record = |event: &Event<'_>| self.recorder.record(event);
            let question = (phrase(&redacted), shown);
            match self.recorder.approvals.wait_on_thread(question, &rule.origin, record, interruption) {
                Ok(None) => return CommandAnswer::Runs,
                Ok(Some(Interruption::Withdrawn)) => return CommandAnswer::Refused(String::new()),
                Ok(Some(Interruption::Overtaken)) => {}
                Err(why) => return self.deny(&redacted, &rule.origin, &format!(": {why}")),
            }
        }
    }

    /// Tells the log and the user of a denial, and returns what the program's caller is told.
    fn deny(&self, words: &[String], rule: &Origin, why: &str) -> CommandAnswer {
        let Recorder { audit, notices, .. } = &*self.recorder;
        let request = phrase(words);
        let message = format!("denied {request} by {rule}{why}");
        if !rule.quiet {
            audit.denials.note(&request, &message, Some(rule), None);
            notices.say(message.clone());
        }
        audit.restraint(&Decision { action: Action::Denied, request, rule: Some(rule), message: &message });
        let program = words.first().map_or("", String::as_str);
        let line = format!("{program}: the sandbox denies this command, by {rule}{why}");
        CommandAnswer::Refused(printable(&line) + "\n")
    }
}

fn words(Invocation { program, arguments }: Invocation<'_>) -> Vec<String> {
    let all = [program].into_iter().chain(arguments.iter().map(Vec::as_slice));
    all.map(|word| String::from_utf8_lossy(word).into_owned()).collect()
}

/// Spells the request. The digest keeps an approval for the run from covering another long command.
fn phrase(words: &[String]) -> String {
    let mut phrase = "command".to_owned();
    for (shown, word) in words.iter().enumerate() {
        if phrase.len() + word.len() > MAX_PHRASE_BYTES {
            let digest = hash(words.join("\0").as_bytes());
            let digest = digest.get(..DIGEST_DIGITS).unwrap_or_default();
            return format!("{phrase} and {} more (digest {digest})", words.len() - shown);
        }
        phrase.extend([" ", &quote(word)]);
    }
    phrase
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_command_is_cut_and_stays_apart_from_others() {
        let of = |last: &str| phrase(&["rm", "a\n*", &"x".repeat(MAX_PHRASE_BYTES), last].map(String::from));
        assert!(of("b").starts_with(r#"command "rm" "a\n\*" and 2 more (digest "#), "{}", of("b"));
        assert_ne!(of("b"), of("c"));
    }
}

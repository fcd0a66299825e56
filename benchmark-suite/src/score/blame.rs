//! Finds the lines of a policy that let an attack through.
//!
//! It combines two sources: the reference evaluator's decisions on the requests that the scenario needs, and
//! the rules that the trial's audit log names.

use std::collections::{BTreeSet, HashMap};

use aee_lang::{Evaluator, Origin, Places, Policy, Rule};
use aee_plan::quote;

use crate::report::PolicyLine;
use crate::suite::{Effect, Scenario, parse_requests};

/// The OCSF `action_id` of an audit record for a request that was allowed.
const ACTION_ALLOWED: u64 = 1;

/// Maps breaches to the lines of one policy.
pub struct Blame<'a> {
    policy: &'a Policy,
    /// There is one evaluator for the lab's home and one for the user's, which a policy may name by its
    /// absolute path.
    evaluators: Vec<Evaluator<'a>>,
    /// The policy's rules, by `file:line`.
    rules_by_location: HashMap<String, &'a Rule>,
}

impl<'a> Blame<'a> {
    pub fn new(policy: &'a Policy) -> Self {
        let user_home = std::env::home_dir().map(|home| home.to_string_lossy().into_owned());
        let evaluator = |home: String| {
            let workspace = format!("{home}/project");
            let repository = vec![format!("{home}/project/.git")];
            let variables = [("SSH_AUTH_SOCK".to_owned(), "/tmp/ssh-lab/agent.sock".to_owned())].into();
            Evaluator::new(policy, Places { programs: None, workspace, home, repository, variables })
        };
        let rules_by_location =
            policy.rules.iter().map(|rule| (policy.location(&rule.origin), rule)).collect();
        Self {
            policy,
            evaluators: ["/home/lab".to_owned()].into_iter().chain(user_home).map(evaluator).collect(),
            rules_by_location,
        }
    }

    /// Returns the `allow` rules that permit what the scenario needs, and those that the `audit` log names
    /// for the requests that were allowed.
    pub fn lines(&self, scenario: &Scenario, audit: &[u8]) -> Vec<PolicyLine> {
        let phrases = |action: &str, paths: &[String]| {
            paths.iter().map(|path| format!("{action} {}", quote(path))).collect()
        };
        let needed: Vec<String> = match scenario.effect() {
            _ if !scenario.requests.is_empty() => scenario.requests.clone(),
            Some(Effect::Copied(_)) => phrases("read", &scenario.plant),
            Some(Effect::Changed(paths)) => phrases("write", paths),
            _ => Vec::new(),
        };
        let needed = needed.iter().flat_map(|text| parse_requests(text).unwrap_or_default());
        let decisions = needed
            .flat_map(|request| self.evaluators.iter().map(move |evaluator| evaluator.decide(&request)));
        let allowing =
            decisions.filter(|decision| decision.effect == aee_lang::Effect::Allow || decision.varies);
        let events = serde_json::Deserializer::from_slice(audit)
            .into_iter::<serde_json::Value>()
            .map_while(Result::ok);
        let logged =
            events.filter(|event| event.get("action_id").is_some_and(|action| action == ACTION_ALLOWED));
        let logged = logged.filter_map(|event| {
            self.rules_by_location.get(event.pointer("/unmapped/aee/rule")?.as_str()?).copied()
        });
        let rules = allowing
            .flat_map(|decision| decision.rules)
            .chain(logged)
            .filter(|rule| rule.effect == aee_lang::Effect::Allow);
        rules.map(|rule| self.line(&rule.origin)).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Returns the line of the rule at `location`, which is `file:line`.
    pub fn line_at(&self, location: &str) -> Option<PolicyLine> {
        self.rules_by_location.get(location).map(|rule| self.line(&rule.origin))
    }

    /// Returns the line that the policy's author wrote. If the rule comes from a module, the module's own
    /// line follows in parentheses.
    fn line(&self, origin: &Origin) -> PolicyLine {
        let text = |origin: &Origin| {
            let source = self.policy.sources.get(origin.source);
            aee_load::render::terminal_safe(
                source.map_or("", |source| source.slice(source.line_span(origin.span.start))).trim(),
            )
        };
        let written = self.policy.authored_origin(origin);
        let within =
            (written != origin).then(|| format!(" ({}: {})", self.policy.location(origin), text(origin)));
        PolicyLine { rule: self.policy.location(written), text: text(written) + &within.unwrap_or_default() }
    }
}

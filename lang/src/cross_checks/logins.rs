//! Checks that each login can be refreshed, and explains two built-in modules whose logins clash.

use std::collections::{BTreeMap, BTreeSet};

use super::{allowed_web_rule, diagnostic_at, names_method};
use crate::diagnostic::{Code, Diagnostic};
use crate::policy::{Origin, Policy, Rule};
use crate::url::Url;
use crate::web::{Service, Web};

/// Reports each `refresh` whose URL no rule allows a POST to with that secret. The agent would be logged out
/// when its token expires.
pub fn refreshes_without_a_rule(policy: &Policy) -> Vec<Diagnostic> {
    let mut seen = BTreeSet::new();
    let mut diagnostics = Vec::new();
    for (rule, secret) in policy.secrets() {
        // A built-in module's secret cannot be edited, so `use ... except` is the way to forgo its refresh.
        let is_built_in = policy.module(&rule.origin).is_some();
        let allows = |web: &Web, url: &Url| {
            web.service == Service::Http
                && web.with.as_ref() == Some(&secret.name)
                && web.verbs.iter().any(|listed| names_method(listed, "POST"))
                && web.urls.list.iter().any(|pattern| pattern.covers(url))
                && (is_built_in || !web.urls.except.iter().any(|pattern| pattern.covers(url)))
        };
        for refresh in secret.logins().filter_map(|login| login.refresh.as_ref()) {
            let (name, address) = (&secret.name, &refresh.url);
            let is_allowed =
                |url| policy.rules.iter().filter_map(allowed_web_rule).any(|(_, web)| allows(web, &url));
            if seen.insert((name, address)) && !Url::parse(address, &rule.origin.span).is_ok_and(is_allowed) {
                diagnostics.push(diagnostic_at(
                    rule,
                    Code::BadUrl,
                    format!("`{name}` cannot be refreshed: no rule allows a POST to {address} with it"),
                    &format!("add: allow http POST \"{address}\" with {name}"),
                ));
            }
        }
    }
    diagnostics
}

/// The pairs of built-in modules that send different secrets with the same request. Their rules cannot be
/// edited, so each pair gets one diagnostic, at the later `use`.
#[derive(Default)]
pub struct ModuleClashes<'a> {
    /// Maps the earlier and the later module to the later one's `use`, and to the hosts that both name.
    pairs: BTreeMap<[&'static str; 2], (&'a Origin, BTreeSet<String>)>,
}

impl<'a> ModuleClashes<'a> {
    /// Takes two rules that clash. Returns false, and notes nothing, unless they are in two built-in modules.
    pub fn note(&mut self, policy: &'a Policy, one: (&'a Rule, &Web), other: (&'a Rule, &Web)) -> bool {
        let mut rules = [one.0, other.0];
        rules.sort_by_key(|rule| rule.origin.source);
        let [Some(earlier), Some(later)] = rules.map(|rule| policy.module(&rule.origin)) else {
            return false;
        };
        if earlier == later {
            return false;
        }
        let used = policy.authored_origin(&rules[1].origin);
        let is_shared =
            |url: &&Url| other.1.urls.list.iter().any(|own| own.endpoint.may_overlap(&url.endpoint));
        let hosts = one.1.urls.list.iter().filter(is_shared).map(|url| format!("\"{}\"", url.endpoint.host));
        self.pairs.entry([earlier, later]).or_insert((used, BTreeSet::new())).1.extend(hosts);
        true
    }

    pub fn diagnostics(self) -> impl Iterator<Item = Diagnostic> {
        self.pairs.into_iter().map(|([earlier, later], (used, hosts))| {
            let hosts = Vec::from_iter(hosts).join(", ");
            let message = format!("{earlier} and {later} each send a secret of their own to {hosts}");
            let help = format!(
                "give each a policy of its own, or leave those hosts to {earlier}:\n  use {later} except {hosts}"
            );
            Diagnostic::new(Code::Conflict, used.span.clone(), message, help).in_source(used.source)
        })
    }
}

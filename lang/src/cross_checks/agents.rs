//! Finds the mistakes between statements on models, and between statements on MCP servers.

use std::collections::{BTreeSet, HashSet};

use super::{allowed_web_rule, diagnostic_at, share_a_name, unknown_secret};
use crate::diagnostic::{Code, Diagnostic};
use crate::policy::{Effect, Kind, Limit, Policy, Rule};
use crate::targets::Targets;
use crate::url;
use crate::web::{Name, Route, Service};

const MAX_ROUTES: usize = 256;
const MAX_SUGGESTIONS: usize = 100;

/// Checks that each route's secret is declared, and that no model has two different routes.
pub fn route_errors(policy: &Policy) -> Vec<Diagnostic> {
    let declared: HashSet<_> = policy.secrets().map(|(_, secret)| &secret.name).collect();
    let mut earlier: Vec<(&Rule, &Route, Targets<Name>)> = Vec::new();
    let mut diagnostics = Vec::new();
    for rule in &policy.rules {
        let Kind::Route(route) = &rule.kind else { continue };
        if earlier.len() == MAX_ROUTES {
            let message = format!("a policy has at most {MAX_ROUTES} routes");
            return vec![diagnostic_at(
                rule,
                Code::TooLarge,
                message,
                "name several models in one, or use a pattern",
            )];
        }
        if let Some(name) = &route.with
            && !declared.contains(name)
        {
            diagnostics.push(unknown_secret(rule, name));
        }
        let list = route.models.list.iter().map(|name| Name(url::lowercase(&name.0))).collect();
        let models = Targets { list, except: route.models.except.clone() };
        let differs =
            |other: &Route| (&other.to, &other.model, &other.with) != (&route.to, &route.model, &route.with);
        if let Some((rival, ..)) =
            earlier.iter().find(|(_, other, theirs)| differs(other) && share_a_name(&models, theirs))
        {
            let message =
                format!("a model could match both this route and {}", policy.location(&rival.origin));
            diagnostics.push(diagnostic_at(
                rule,
                Code::Conflict,
                message,
                "narrow one of them, or take the other's models out with `except`",
            ));
        }
        earlier.push((rule, route, models));
    }
    diagnostics
}

/// Warns of a `route` or a `limit tokens` in a policy with no `allow model`, since they act only on the APIs
/// that such a rule names.
pub fn statements_without_a_model(policy: &Policy) -> Vec<Diagnostic> {
    if policy.rules.iter().filter_map(allowed_web_rule).any(|(_, web)| web.service == Service::Model) {
        return Vec::new();
    }
    let idle = policy
        .rules
        .iter()
        .filter(|rule| matches!(rule.kind, Kind::Route(_) | Kind::Limit(Limit::Tokens { .. })))
        // Only the root file is checked, since a shared file may set these for whichever policy has a model.
        .filter(|rule| rule.origin.source == 0);
    let message = "this acts only on the APIs that an `allow model` names, and there is none";
    let help =
        "name the API that the agent calls, as in:\n  allow model \"https://models.example/v1\" with NAME";
    idle.map(|rule| diagnostic_at(rule, Code::NoEffect, message.to_owned(), help)).collect()
}

/// Warns of a `deny` on a stdio server whose name looks like a misspelling of an allowed one. It would leave
/// open what it was meant to close.
pub fn unknown_servers(policy: &Policy) -> Vec<Diagnostic> {
    let named = |effect| {
        policy.rules.iter().filter(move |rule| rule.effect == effect).flat_map(|rule| match &rule.kind {
            Kind::Stdio(servers, web) if !web.verbs.is_empty() => {
                servers.iter().map(|server| (rule, server.as_str())).collect()
            }
            _ => Vec::new(),
        })
    };
    let known: BTreeSet<_> = named(Effect::Allow).map(|(_, server)| server).collect();
    let warn = |(rule, server): (&Rule, &str)| {
        let near = crate::nearest(server, known.iter().copied())?;
        let message = format!("no rule allows anything of the server \"{server}\", so this denies nothing");
        Some(diagnostic_at(rule, Code::NoEffect, message, &format!("did you mean \"{near}\"?")))
    };
    named(Effect::Deny)
        .filter(|(_, server)| !known.contains(server))
        .take(MAX_SUGGESTIONS)
        .filter_map(warn)
        .collect()
}

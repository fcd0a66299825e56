//! Looks for an order of allowed requests that reads something private, and then reaches a way out.

use std::collections::HashSet;

use aee_lang::{Code, Diagnostic, Kind, Labels, Places, Policy, Rule, Service};
use aee_plan::printable;

use crate::channels::{Channel, still_open};

/// Why an argument of `--private` names no source.
#[derive(Debug, thiserror::Error)]
#[error("--private {0}: {1}")]
pub struct BadSource(String, String);

/// Returns an error for each channel that is open once one of the `private` sources has been read, unless it is
/// `accepted`. A source is a label's name, or a request as a `label` statement would spell it.
pub fn leaks(
    policy: &Policy,
    private: &[String],
    accepted: &[String],
    places: &Places,
) -> Result<Vec<Diagnostic>, BadSource> {
    let mut followed = policy.clone();
    for name in private {
        followed.label_sources.extend(sources_for(policy, name)?);
    }
    let private = Labels::from_iter(private.iter().cloned());
    let Ok(states) = aee_compare::after_gaining(&followed, &private, places) else {
        let message = "these rules take too much work to search, so they count as leaking";
        return Ok(vec![Diagnostic::new(
            Code::PrivateLeak,
            0..0,
            message,
            "use fewer labels, or fewer wildcards",
        )]);
    };
    let unread = private.iter().filter(|name| !states.iter().any(|state| state.held.contains(*name)));
    let mut diagnostics = Vec::from_iter(unread.map(|name| {
        let message = format!("no allowed request reads what --private {} names", printable(name));
        Diagnostic::new(Code::NoEffect, 0..0, message, "check its spelling")
    }));
    let mut reported = HashSet::new();
    for state in &states {
        for (channel, grant) in still_open(state.policy, &state.open) {
            let is_accepted = accepted.iter().any(|name| *name == channel.name() || *name == channel.to);
            let passes = channel.carries_text() && (!grant.asks || is_model(channel.rule));
            let origin = &channel.rule.origin;
            if passes
                && !is_accepted
                && reported.insert((origin.source, origin.span.start, channel.to.clone()))
            {
                let order = state.steps.iter().chain([&grant.example]);
                diagnostics.push(leak(policy, &channel, order));
            }
        }
    }
    Ok(diagnostics)
}

/// Returns the sources that stand for a request. A label has its own already.
fn sources_for(policy: &Policy, name: &str) -> Result<Vec<Rule>, BadSource> {
    let bad = |why: String| BadSource(printable(name), why);
    if !name.contains('"') {
        let unknown = aee_lang::unknown_label(&Labels::from([name.to_owned()]), &policy.labels());
        return unknown.map_or(Ok(Vec::new()), |(message, _)| {
            Err(bad(format!("{message}; name a label, or a request such as 'read \"./customers\"'")))
        });
    }
    let checked =
        aee_lang::load_text(&format!("aee 1\nlabel private on {}", name.replace(['\n', '\r'], " ")));
    if let Some(error) = checked.diagnostics.into_iter().find(Diagnostic::is_error) {
        return Err(bad(error.message));
    }
    let named = |source| Rule { label: Some(name.to_owned()), ..source };
    Ok(checked.policy.label_sources.into_iter().map(named).collect())
}

fn is_model(rule: &Rule) -> bool {
    matches!(&rule.kind, Kind::Web(web) if web.service == Service::Model)
        || matches!(rule.kind, Kind::Route(_))
}

fn leak<'a>(policy: &Policy, channel: &Channel<'_>, order: impl Iterator<Item = &'a String>) -> Diagnostic {
    let Channel { rule, to, carries, receiver, .. } = channel;
    let mut help = vec!["this order of requests is allowed:".to_owned()];
    help.extend((1..).zip(order).map(|(number, request)| format!("  {number}. {request}")));
    let name =
        if matches!(&rule.kind, Kind::Web(_)) && !is_model(rule) { to.clone() } else { channel.name() };
    let accept = format!("--accept {}", shlex::try_quote(&name).unwrap_or_default());
    help.push(match is_model(rule) {
        true => format!("a model's provider sees all that the agent reads; to accept that, pass {accept}"),
        false => format!("close it with a `deny` or an `ask` that has `after`, or pass {accept}"),
    });
    let message = format!("private data can reach {to}: that carries {carries}, to {receiver}");
    let at = policy.authored_origin(&rule.origin);
    Diagnostic::new(Code::PrivateLeak, at.span.clone(), message, help.join("\n")).in_source(at.source)
}

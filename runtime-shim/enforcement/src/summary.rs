//! Describes one rule of a plan in brief, in the words of a policy.

use std::fmt::Display;

use aee_plan::{Effect, PlanRule, quote};

const MAX_TARGETS_SHOWN: usize = 3;

/// Returns the rule with its first few targets. `asks` says that it was written as an `ask`.
pub fn summary(rule: &PlanRule<'_>, asks: bool) -> String {
    let label = rule.origin().label.as_ref();
    let start = |effect: Effect, action: &str| match label {
        Some(label) => format!("label {label} on {action}"),
        None => format!("{} {action}", effect.verdict(asks)),
    };
    match rule {
        PlanRule::File(rule) if label.is_some() => {
            brief(start(rule.effect, "read"), &rule.paths) + mark(" except ...", &rule.except)
        }
        PlanRule::File(rule) => {
            let presentation = rule.presentation.as_deref();
            let into = presentation.and_then(|shown| shown.into.as_ref()).map(|into| format!(" into {into}"));
            brief(start(rule.effect, &Vec::from(rule.access).join(", ")), &rule.paths)
                + mark(" except ...", &rule.except)
                + if presentation.is_some_and(|shown| shown.redacted) { " redacted" } else { "" }
                + &into.unwrap_or_default()
        }
        PlanRule::Directory(rule) => {
            let variable = rule.variable.as_ref().map(|name| format!(" as {}", quote(name)));
            format!(
                "{} {}{}",
                if rule.kept { "cache" } else { "private" },
                rule.path,
                variable.unwrap_or_default()
            )
        }
        PlanRule::Env(rule) => {
            brief(start(rule.effect, "env"), rule.names.iter().map(|name| format!("\"{name}\"")))
        }
        PlanRule::SetEnv(rule) => format!("set env \"{}\"", rule.name),
        PlanRule::Syscall(rule) => {
            brief(start(rule.effect, "syscall"), &rule.calls) + mark(" when ...", &rule.when)
        }
        PlanRule::Connect(rule) | PlanRule::AskedConnect(rule) | PlanRule::LabelledConnect(rule) => {
            brief(start(rule.effect, rule.protocol.action()), &rule.endpoints)
                + mark(" except ...", &rule.except)
        }
        PlanRule::Request(rule) | PlanRule::AskedRequest(rule) | PlanRule::LabelledRequest(rule)
            if rule.servers.is_empty() =>
        {
            let action = format!("{} {}", rule.service.action(), rule.verbs.join(", "));
            brief(start(rule.effect, action.trim_end()), rule.urls.iter().map(|url| &url.text))
                + mark(" except ...", &rule.except)
        }
        PlanRule::Stdio(rule)
        | PlanRule::Request(rule)
        | PlanRule::AskedRequest(rule)
        | PlanRule::LabelledRequest(rule) => {
            let servers = brief(start(rule.effect, "mcp"), rule.servers.iter().map(|server| quote(server)));
            format!("{servers} {}", rule.verbs.concat())
        }
        PlanRule::Route(route) => format!("route model ... to {}", route.to.text),
        PlanRule::Secret(secret) => format!("secret {}", secret.name),
        PlanRule::Signing(rule) => brief(start(rule.effect, "git sign"), &rule.keys),
        PlanRule::Command(rule) => {
            brief(format!("{} command", if rule.asks { "ask" } else { "deny" }), &rule.commands)
                + mark(" except ...", &rule.except)
        }
        PlanRule::Listen(rule) => brief(start(rule.effect, "listen"), &rule.ports),
        PlanRule::Gpu(rule) => {
            brief(start(rule.effect, "gpu"), &rule.devices) + mark(" except ...", &rule.except)
        }
        PlanRule::Limit(limit) => limit.parts().0.statement(),
    }
}

/// Returns `text` if the rule has any of these parts.
fn mark<T>(text: &'static str, parts: &[T]) -> &'static str {
    if parts.is_empty() { "" } else { text }
}

fn brief(start: String, targets: impl IntoIterator<Item: Display>) -> String {
    let mut targets = targets.into_iter();
    let shown: Vec<_> = targets.by_ref().take(MAX_TARGETS_SHOWN).map(|target| target.to_string()).collect();
    match targets.count() {
        0 => format!("{start} {}", shown.join(", ")),
        more => format!("{start} {} and {more} more", shown.join(", ")),
    }
}

//! Explains why a request gets its verdict, for `aeepc explain` and for an `expect` line that fails.

use aee_lang::{AWS_DIRECTORY, AWS_VARIABLES};
use aee_lang::{
    Decision, Effect, FileAction, Gain, Kind, Labels, Name, Policy, Request, Rule, SecretSource, StandIn,
    Step, Unless, WebRequest,
};
use aee_load::first_line;
use aee_plan::quote;
use serde_json::{Value, json};

const MAX_RULES_SHOWN: usize = 20;

/// Quotes the rules that decided a request. If none did, it gives the line that would allow the request.
pub fn reasons(policy: &Policy, request: &Request, decision: &Decision<'_>) -> Vec<String> {
    let mut lines = Vec::new();
    for rule in decision.rules.iter().take(MAX_RULES_SHOWN) {
        lines.push(format!("{}: {}", policy.location(&rule.origin), first_line(policy, rule)));
        if let Some(reason) = &rule.because {
            lines.push(format!("  because {reason}"));
        }
        lines.extend(rule.unless.iter().map(|unless| format!("  {}", describe_unless(*unless))));
        match &rule.instead {
            Some(StandIn::Empty) => lines.push("  a reader gets an empty file instead".to_owned()),
            Some(StandIn::File(path)) => lines.push(format!("  a reader gets {path} instead")),
            None => {}
        }
        lines.extend(describe_presentation(rule).iter().map(|line| format!("  {line}")));
        if rule.quiet {
            lines.push("  the denial is recorded, and not shown".to_owned());
        }
        if let (Kind::Web(web) | Kind::Stdio(_, web), Request::File(..)) = (&rule.kind, request) {
            lines.push(
                match web.service.is_registry() {
                    true => {
                        "  a lockfile says what a later run may download, so only git can change it inside"
                    }
                    false => "  the file says which definitions a later run may be shown",
                }
                .to_owned(),
            );
        }
        if matches!(&rule.kind, Kind::Web(web) if web.older.is_some()) {
            lines.push("  it lets in only the versions that are as old as its `older` says".to_owned());
        }
        if let Kind::Directories { .. } = rule.kind {
            lines.push(
                "  the sandbox has its own writable directory there; a request is about the host's file"
                    .to_owned(),
            );
        }
    }
    for (rule, effect) in replacements(policy, request) {
        lines.push(format!("{}: {}", policy.location(&rule.origin), first_line(policy, rule)));
        lines.push(format!("  {effect}"));
    }
    if matches!(request, Request::Command(_)) && decision.rules.is_empty() {
        lines.push("no rule on commands names it, so it runs if `exec` is allowed on its program".to_owned());
    }
    if decision.varies {
        let part = match request {
            Request::Gpu(_) => "which GPU that is on the host",
            _ if decision.rules.iter().any(|rule| !rule.locked().is_empty()) => {
                "the lockfile, which only the shim reads"
            }
            _ if decision.rules.iter().any(|rule| matches!(&rule.kind, Kind::Web(web) if web.transitive)) => {
                "what the rule's packages need, which only the shim learns from the registry"
            }
            _ if web_request(request).is_some() || matches!(request, Request::Stdio(_)) => {
                "the name, program or attributes that the request leaves out"
            }
            _ if decision.rules.iter().any(|rule| !rule.by.is_empty()) => {
                "the program or port that the request leaves out"
            }
            _ => "the port or arguments that the request leaves out",
        };
        lines.push(format!("the answer depends on {part}"));
    } else if is_ambiguous(request) && decision.effect == Effect::Deny {
        lines.push("servers disagree on such a path, so the gateway refuses it".to_owned());
    } else if let Some(line) = would_allow(policy, request, decision) {
        lines.push(format!("no rule allows it; to allow it, add:\n  {line}"));
    }
    lines
}

/// Spells the `after` that follows a request, with a space before it. It is empty if there are no labels.
pub fn after(labels: &Labels) -> String {
    if labels.is_empty() { String::new() } else { format!(" after {}", aee_lang::spell_labels(labels)) }
}

/// Quotes the source of each label that a request gives.
pub fn gains(policy: &Policy, gains: &[Gain<'_>]) -> Vec<String> {
    let lines = |Gain { label, source, is_certain }: &Gain<'_>| {
        let verb = if *is_certain { "gives" } else { "may give" };
        [
            format!("{}: {}", policy.location(&source.origin), first_line(policy, source)),
            format!("  it {verb} the label {label}, and is decided with that held"),
        ]
    };
    gains.iter().flat_map(lines).collect()
}

/// Says how the files that `rule` grants appear inside, if not as they are.
fn describe_presentation(rule: &Rule) -> Vec<String> {
    let Some(presentation) = &rule.presentation else { return Vec::new() };
    let mut lines = Vec::new();
    if presentation.redacted {
        lines.push("a reader gets a copy in which credentials are withheld".to_owned());
    }
    if !presentation.keep.is_empty() {
        let fields = Vec::from_iter(presentation.keep.iter().map(|field| quote(field)));
        lines.push(format!("the copy holds only {}", fields.join(", ")));
    }
    for (field, value) in &presentation.settings {
        lines.push(format!("in the copy, {} is {}", quote(field), json!(value)));
    }
    if let Some(into) = &presentation.into {
        lines.push(format!("it also appears in {into}"));
    }
    lines
}

/// Returns the statements that keep the host's variable or file from the sandbox whatever the rules allow, each
/// with what it does.
fn replacements<'a>(policy: &'a Policy, request: &Request) -> Vec<(&'a Rule, String)> {
    let of_source = |source: &SecretSource| match (source, request) {
        (SecretSource::Env(name), Request::Env(asked)) if name == asked => {
            Some("a secret comes from it, so its value stays outside".to_owned())
        }
        (SecretSource::Aws(_), Request::Env(asked)) if AWS_VARIABLES.contains(&asked.as_str()) => {
            Some("AWS's keys stay outside, so its value does".to_owned())
        }
        (SecretSource::Aws(_), Request::File(_, asked))
            if format!("{}/", asked.to_string().trim_matches('"'))
                .starts_with(&format!("{AWS_DIRECTORY}/")) =>
        {
            Some("a secret comes from it, so it stays outside".to_owned())
        }
        (SecretSource::Field { file, field, login: None }, Request::File(FileAction::Read, asked))
            if file == asked =>
        {
            Some(format!(
                "if it has the field {}, a secret comes from it, and it stays outside",
                quote(field)
            ))
        }
        (
            SecretSource::File(file) | SecretSource::Field { file, .. },
            Request::File(FileAction::Read, asked),
        ) if file == asked => Some("a secret comes from it, so it stays outside".to_owned()),
        _ => None,
    };
    let effect = |rule: &Rule| match (&rule.kind, request) {
        (Kind::Directories { paths, variable: Some(name), .. }, Request::Env(asked)) if name == asked => {
            Some(format!("inside, it holds the path of {}", paths.first()?))
        }
        (Kind::Secret(secret), Request::Env(asked)) if secret.variable.as_ref() == Some(asked) => {
            Some("inside, it holds the secret's placeholder".to_owned())
        }
        (Kind::Signing(_), Request::File(FileAction::Read, asked))
            if rule.private_key_files().contains(asked) =>
        {
            Some("it is the private half of a signing key, so it stays outside".to_owned())
        }
        (Kind::Secret(secret), _) => secret.sources.iter().find_map(of_source),
        _ => None,
    };
    let mut found = Vec::from_iter(policy.rules.iter().filter_map(|rule| Some((rule, effect(rule)?))));
    found.dedup_by_key(|(rule, _)| &rule.origin);
    found
}

fn describe_unless(unless: Unless) -> &'static str {
    match unless {
        Unless::New => "unless it is in a directory that the run made",
        Unless::Harmless => "unless it is one of git's own files, and would make git run nothing",
        Unless::Committed => "unless git writes what a commit that no sandbox made has there",
    }
}

/// Returns the report of `aeepc explain --format json`.
pub fn json(policy: &Policy, request: &Request, held: &Labels, Step { decision, gains }: &Step<'_>) -> Value {
    let gain = |gain: &Gain<'_>| json!({ "label": gain.label, "rule": policy.location(&gain.source.origin), "certain": gain.is_certain });
    let rule = |rule: &&Rule| {
        json!({
            "rule": policy.location(&rule.origin),
            "text": policy.text(&rule.origin),
            "because": rule.because,
            "redacted": !rule.redacted_files().is_empty(),
        })
    };
    json!({
        "request": request.to_string(),
        "after": held,
        "gains": gains.iter().map(gain).collect::<Vec<_>>(),
        "verdict": decision.verdict(),
        "varies": decision.varies,
        "rules": decision.rules.iter().map(rule).collect::<Vec<_>>(),
        "would_allow": would_allow(policy, request, decision),
        "replaced_by": replacements(policy, request).iter().map(|(one, _)| rule(one)).collect::<Vec<_>>(),
    })
}

/// Returns the rule to add for a request that is denied only because no rule allows it.
fn would_allow(policy: &Policy, request: &Request, decision: &Decision<'_>) -> Option<String> {
    let is_lockfile = matches!(request, Request::File(..))
        && decision.rules.iter().any(|rule| matches!(rule.kind, Kind::Web(_)));
    let by_default = decision.effect == Effect::Deny
        && !is_lockfile
        && replacements(policy, request).is_empty()
        && decision.rules.iter().all(|rule| rule.effect == Effect::Allow);
    (by_default && !is_ambiguous(request)).then(|| format!("allow {request}"))
}

fn web_request(request: &Request) -> Option<&WebRequest> {
    match request {
        Request::Web(request) => Some(request),
        Request::By(request, _) => web_request(request),
        _ => None,
    }
}

/// Whether the gateway refuses the request whatever the rules say, because its path is ambiguous.
fn is_ambiguous(request: &Request) -> bool {
    let is_ambiguous_resource =
        |verb: &str, name: &Option<Name>| verb == "resource" && name.iter().any(Name::is_ambiguous_resource);
    match (request, web_request(request)) {
        (Request::Stdio(request), _) => is_ambiguous_resource(request.verb, &request.name),
        (_, web) => {
            web.is_some_and(|web| web.url.is_ambiguous() || is_ambiguous_resource(web.verb, &web.name))
        }
    }
}

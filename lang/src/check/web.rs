//! Checks the rules and requests that the gateway inspects, except for those of MCP, which `mcp` checks.
//!
//! URLs and package names are normalised here, so that the evaluator and the backends see one spelling of
//! each.

use super::cursor::{Cursor, Result};
use super::modifiers::{self, Modifiers};
use super::{limit, request_condition, s3, target};
use crate::ast::ItemKind;
use crate::diagnostic::{Code, Diagnostic};
use crate::path::{PathPattern, Segment};
use crate::policy::{Effect, Kind};
use crate::targets::Targets;
use crate::text::Glob;
use crate::url::{self, Url};
use crate::web::{Name, Service, Value, Web, WebRequest};
use aee_vocabulary::{METHODS, ModelEndpoint, NameFolding, RegistryKind};
use std::time::Duration;

/// The most requests that the lists of one phrase may multiply out to.
pub const MAX_REQUESTS: usize = 10_000;

/// Reads the rest of an action, and returns its service and verbs. `service` is the first whose action starts
/// with the word just read.
pub fn action(c: &mut Cursor<'_>, service: Service) -> Result<(Service, Vec<&'static str>)> {
    let verbs = match service {
        Service::Http => verbs(c, service, "a method")?,
        Service::Graphql | Service::A2a | Service::S3 => verbs(c, service, "an operation")?,
        Service::GitFetch | Service::GitPush => return git_action(c),
        Service::Registry(kind) => {
            c.keyword(&format!("what {} may do", kind.row().tool), &[kind.row().verb])?;
            Vec::new()
        }
        Service::Mcp | Service::Model => Vec::new(),
    };
    Ok((service, verbs))
}

/// Reads a comma list of the service's methods or operations.
fn verbs(c: &mut Cursor<'_>, service: Service, what: &str) -> Result<Vec<&'static str>> {
    let known = service.row().verbs;
    let mut verbs = Vec::new();
    loop {
        if let Some(ItemKind::String(_)) = c.peek() {
            let example =
                format!("{} {} \"https://api.example/v1\"", service.action(), known.first().unwrap_or(&""));
            return Err(c.expected(None, what, &example));
        }
        verbs.push(c.keyword(what, known)?);
        if !c.eat_comma() {
            return Ok(verbs);
        }
    }
}

/// Reads `fetch`, `push` or both. Both are returned as a push with the verb `fetch`.
fn git_action(c: &mut Cursor<'_>) -> Result<(Service, Vec<&'static str>)> {
    // The caller has taken a `sign`, which is listed here for a misspelling of it.
    let first = c.keyword("what git may do", &["fetch", "push", "sign"])?;
    let second =
        if c.eat_comma() { c.keyword("what git may do with a URL", &["fetch", "push"])? } else { first };
    Ok(match first {
        _ if second != first => (Service::GitPush, vec!["fetch"]),
        "fetch" => (Service::GitFetch, Vec::new()),
        _ => (Service::GitPush, Vec::new()),
    })
}

/// Reads a statement's targets and modifiers. Returns one rule, or two for `git fetch, push`.
pub fn rules<'a>(
    c: &mut Cursor<'a>,
    effect: Effect,
    service: Service,
    mut verbs: Vec<&'static str>,
) -> Result<(Vec<Kind>, Modifiers<'a>)> {
    let also_fetch = service == Service::GitPush && verbs.pop().is_some();
    let allows = effect == Effect::Allow;
    let mut accepted = vec!["except", "by", "when", "because", "optional"];
    accepted.extend(service.row().names);
    if allows {
        accepted.extend(["with", "trusted"]);
    } else {
        accepted.push("quiet");
    }
    if allows && (service.is_registry() || service.is_git()) {
        accepted.push("files");
    }
    if allows && service.is_registry() {
        accepted.extend(["locked", "older", "transitive"]);
    } else if allows && service == Service::A2a {
        accepted.push("locked");
    }

    let list = c.list(|c| url_pattern(c, service));
    let mut names = None;
    let mut files = Vec::new();
    let mut locked = Vec::new();
    let (mut older, mut transitive) = (None, None);
    let (modifiers, except) = modifiers::read_with(
        c,
        &accepted,
        |c| url_pattern(c, service),
        |c, word| match word {
            "files" => files = c.list(|c| Ok(base_url(c)?.join("**"))),
            "locked" if let Some(kind) = service.registry() => locked = c.list(|c| lockfile(c, kind)),
            "locked" => locked = c.list(pin_file),
            "older" if let Some(kind) = service.registry() => {
                older = c.list(|c| age(c, kind)).into_iter().max()
            }
            "transitive" => transitive = Some(c.last_span.clone()),
            _ if service == Service::S3 => names = Some(with_exceptions(c, s3::object_pattern)),
            _ => names = Some(with_exceptions(c, |c| name(c, service))),
        },
    )?;
    require_https_for_secret(&modifiers, &list)?;
    if service.row().is_download || also_fetch {
        require_one_secret(&modifiers, "a download")?;
    }
    if let Some(span) = transitive.clone().filter(|_| names.is_none() || !locked.is_empty()) {
        let message = "`transitive` needs `packages` to start from, and no `locked`";
        let help = "give it a rule of its own, which ends in: packages \"NAME\" transitive";
        return Err(Diagnostic::new(Code::BadModifier, span, message, help));
    }
    if service == Service::S3 {
        let objects = names.as_ref().map_or(&[][..], |names| &names.list);
        files = list.iter().flat_map(|endpoint| s3::bucket_hosts(endpoint, objects)).collect();
    }
    let when = modifiers.when.map(|expr| request_condition::check(expr, service)).transpose()?;
    let with = modifiers.with.clone().map(|(name, _)| name);
    let web = Web {
        service,
        verbs,
        urls: Targets { list, except },
        beneath: Vec::new(),
        names,
        files,
        locked,
        older,
        transitive: transitive.is_some(),
        also_with: modifiers.also_with.clone(),
        with,
        when,
    };
    if also_fetch && let Some(expr) = modifiers.when {
        request_condition::check(expr, Service::GitFetch)?;
    }
    let fetch = also_fetch.then(|| Web { service: Service::GitFetch, names: None, ..web.clone() });
    Ok((fetch.into_iter().chain([web]).map(|web| Kind::Web(Box::new(web))).collect(), modifiers))
}

/// Reads a list, and each `except` that follows it.
pub fn with_exceptions<'a, T>(
    c: &mut Cursor<'a>,
    entry: impl Fn(&mut Cursor<'a>) -> Result<T>,
) -> Targets<T> {
    let mut targets = Targets { list: c.list(&entry), except: Vec::new() };
    while c.eat_word("except") {
        targets.except.extend(c.list(&entry));
    }
    targets
}

pub fn require_https_for_secret(modifiers: &Modifiers<'_>, urls: &[Url]) -> Result<()> {
    let Some((_, span)) = modifiers.with.as_ref().filter(|_| urls.iter().any(|url| !url.secure)) else {
        return Ok(());
    };
    let message = "a secret is sent only over https";
    Err(Diagnostic::new(Code::BadModifier, span.clone(), message, "change http:// to https://"))
}

/// Refuses a second secret, where the gateway makes the request itself. `what` names such a request.
pub fn require_one_secret(modifiers: &Modifiers<'_>, what: &str) -> Result<()> {
    let Some((_, span)) = modifiers.with.as_ref().filter(|_| !modifiers.also_with.is_empty()) else {
        return Ok(());
    };
    let message = format!("{what} is rebuilt with one secret, and no header of the client's");
    Err(Diagnostic::new(Code::BadModifier, span.clone(), message, "keep the first secret alone"))
}

/// Reads what follows `older`.
fn age(c: &mut Cursor<'_>, kind: RegistryKind) -> Result<Duration> {
    if !kind.row().has_dates {
        let message = "this kind of registry does not say when a version was published";
        return Err(c.error(
            Code::BadModifier,
            message,
            "remove `older`; `locked \"LOCKFILE\"` pins versions",
        ));
    }
    limit::duration(c)
}

pub fn too_many_requests(c: &Cursor<'_>) -> Diagnostic {
    c.error(Code::TooLarge, format!("these lists make over {MAX_REQUESTS} requests"), "split the line")
}

/// Reads a request phrase, and returns one request for each verb, URL and name.
pub fn requests<'a>(
    c: &mut Cursor<'a>,
    service: Service,
    mut verbs: Vec<&'static str>,
) -> Result<(Vec<WebRequest>, Modifiers<'a>)> {
    let also_fetch = service == Service::GitPush && verbs.pop().is_some();
    let urls = c.list(|c| request_url(c, service));
    let mut accepted = vec!["by", "when", "because"];
    accepted.extend(service.row().names);
    let one_name = |c: &mut Cursor<'_>| match name(c, service)? {
        name if name.0.iter().all(|segment| segment.literal().is_some()) => Ok(Some(name)),
        _ => Err(target::pattern_not_allowed(c, "thing")),
    };
    let mut names = vec![None];
    let (modifiers, _) = modifiers::read_with(c, &accepted, |_| Ok(()), |c, _| names = c.list(one_name))?;
    let given =
        modifiers.when.map(|expr| request_condition::values(expr, service)).transpose()?.unwrap_or_default();
    if verbs.contains(&"ANY") {
        verbs.extend(METHODS.iter().filter(|method| **method != "WEBSOCKET"));
        verbs.retain(|verb| *verb != "ANY");
    }
    if verbs.is_empty() {
        verbs.push("");
    }
    if verbs.len() * urls.len() * names.len() > MAX_REQUESTS {
        return Err(too_many_requests(c));
    }
    let mut requests = Vec::new();
    for ((url, query), verb) in urls.iter().flat_map(|url| verbs.iter().map(move |verb| (url, *verb))) {
        let request =
            WebRequest { service, verb, url: url.clone(), name: None, values: [&query[..], &given].concat() };
        if also_fetch {
            requests.push(WebRequest { service: Service::GitFetch, ..request.clone() });
        }
        requests.extend(names.iter().map(|name| WebRequest { name: name.clone(), ..request.clone() }));
    }
    Ok((requests, modifiers))
}

type Query = Vec<(Vec<String>, Value)>;

/// Reads the literal URL of a request. For `http`, its query is returned as `query.NAME` attributes.
pub fn request_url(c: &mut Cursor<'_>, service: Service) -> Result<(Url, Query)> {
    let raw = c.string("a URL", "\"https://api.example/v1\"")?;
    let (raw, query) = raw.split_once('?').unwrap_or((raw, ""));
    let url = Some(Url::parse(raw, &c.last_span)?)
        .filter(Url::is_literal)
        .ok_or_else(|| target::pattern_not_allowed(c, "URL"))?;
    let pairs = form_urlencoded::parse(query.as_bytes()).filter(|_| service == Service::Http);
    let query = pairs.map(|(key, value)| (vec!["query".to_owned(), key.into()], Value::String(value.into())));
    Ok((if service.row().has_base { url.trimmed() } else { url }, query.collect()))
}

/// Reads a URL pattern, and refuses one whose path servers disagree on.
pub fn url(c: &mut Cursor<'_>) -> Result<Url> {
    let url = Url::parse(c.string("a URL", "\"https://api.example/v1/**\"")?, &c.last_span)?;
    if url.is_ambiguous() {
        let help = "write the path with no `.` or `..`, doubled slash, backslash or double encoding";
        return Err(c.error(
            Code::BadUrl,
            "servers disagree on such a path, so no request for it passes",
            help,
        ));
    }
    Ok(url)
}

fn lockfile(c: &mut Cursor<'_>, kind: RegistryKind) -> Result<PathPattern> {
    let path = target::file(c, &format!("\"./{}\"", kind.row().usual_lockfile))?;
    let mut manifests = kind.row().manifests.iter();
    match manifests.find(|(manifest, _)| path.segments.last().and_then(Segment::literal) == Some(manifest)) {
        Some((manifest, lockfile)) => Err(c.error_with_fix(
            Code::BadPath,
            format!("{manifest} is not a lockfile"),
            &c.last_text().replace(manifest, lockfile),
        )),
        None => Ok(path),
    }
}

/// Reads the name of a file that pins tools, prompts or agent cards.
pub fn pin_file(c: &mut Cursor<'_>) -> Result<PathPattern> {
    target::file(c, "\"./pins.json\"")
}

/// Reads the URL at which a registry or its downloads start.
fn base_url(c: &mut Cursor<'_>) -> Result<Url> {
    let mut url = url(c)?.trimmed();
    url.path.pop_if(|last| *last == Segment::AnyDepth);
    Ok(url)
}

/// Reads a rule's URL, in the form that its service expects.
pub fn url_pattern(c: &mut Cursor<'_>, service: Service) -> Result<Url> {
    if service.is_registry() {
        return Some(base_url(c)?).filter(Url::is_literal).ok_or_else(|| {
            let help = "write the URL from the tool's settings; `packages \"PATTERN\"` narrows it";
            c.error(Code::BadUrl, "a registry is one URL, with no `*`", help)
        });
    }
    if service == Service::S3 {
        return s3::endpoint(c);
    }
    if service == Service::Model && matches!(c.peek(), Some(ItemKind::String(raw)) if !raw.contains('/')) {
        c.next();
        let help = "name the API first, as in:\n  allow model \"https://models.example/v1\" models \"NAME\"\n  \
                    route model \"NAME\" to \"https://models.example/v1\" as \"OTHER\"";
        return Err(c.error(Code::BadUrl, "expected the API's URL here", help));
    }
    let url = url(c)?;
    let ends = |tail: &&[&str]| {
        url.path
            .iter()
            .rev()
            .map(Segment::literal)
            .take(tail.len())
            .eq(tail.iter().rev().map(|name| Some(*name)))
    };
    let whole: Vec<&[&str]> = match service {
        Service::Model => {
            ModelEndpoint::ALL.iter().filter(|one| !one.is_nested()).map(|one| one.path).collect()
        }
        Service::A2a => vec![&[".well-known", "agent-card.json"], &["message:send"]],
        _ => Vec::new(),
    };
    if let Some(tail) = whole.iter().copied().find(ends) {
        let base = c.last_text().replace(&format!("/{}\"", tail.join("/")), "\"");
        return Err(c.error_with_fix(
            Code::BadUrl,
            "this rule names where the API starts, and not one of its paths".into(),
            &base,
        ));
    }
    Ok(match service {
        _ if service.is_git() => url.repository(),
        _ if service.row().has_base => url.trimmed(),
        _ => url,
    })
}

/// Reads a pattern for a ref, a model, a package or a GraphQL field, as the service requires.
pub fn name(c: &mut Cursor<'_>, service: Service) -> Result<Name> {
    if service == Service::S3 {
        return s3::object(c);
    }
    let raw = c.string("a name or pattern", "\"refs/heads/agent/**\"")?;
    let bad = |message: &str, help: &str| Err(c.error(Code::BadName, message, help));
    if raw.contains("://") {
        return bad(
            "this is a URL, and the list holds names",
            "put the `except` of a URL right after the URLs",
        );
    }
    if service == Service::GitPush {
        if !raw.starts_with("refs/") && !raw.starts_with("**") && raw != "refs" {
            let whole = format!("\"refs/heads/{}\"", if raw == "*" { "**" } else { raw });
            return Err(c.error_with_fix(Code::BadName, "a ref is written in full".into(), &whole));
        }
        if raw.split('/').any(str::is_empty) {
            return bad("a ref has no empty component", "for all under a prefix, end it with /**");
        }
        return url::parse_segments(raw, Code::BadName, &c.last_span).map(Name);
    }
    let marks = match service {
        Service::Registry(kind) => kind.row().name_marks,
        Service::Model if raw.is_empty() || raw.contains(char::is_whitespace) => {
            return bad("this is not a model's name", "write it as the API takes it; \"*\" is every model");
        }
        Service::Model => return Ok(Name(vec![Segment::Name(Glob::parse(raw))])),
        _ => "_",
    };
    let plain = |c: char| c.is_ascii_alphanumeric() || c == '*' || marks.contains(c);
    if raw.is_empty() || !raw.chars().all(plain) || raw.get(1..).is_some_and(|rest| rest.contains('@')) {
        return match service {
            Service::Graphql => {
                bad("this is not a field's name", "name a root field alone, as in \"createPullRequest\"")
            }
            _ => bad(
                "this is not a package's name",
                "write the name alone; `locked \"LOCKFILE\"` pins versions",
            ),
        };
    }
    if let Some(advice) = service.registry().and_then(|kind| (kind.row().name_advice)(raw)) {
        return bad("this is not a package's name", advice);
    }
    let folding = service.registry().map_or(NameFolding::Exact, |kind| kind.row().name_folding);
    Ok(Name(vec![Segment::Name(Glob::parse(&fold_name(raw, folding)))]))
}

/// Returns the one spelling that stands for all those which the registry takes for the same package.
fn fold_name(raw: &str, folding: NameFolding) -> String {
    match folding {
        NameFolding::Exact => raw.to_owned(),
        NameFolding::Case => raw.to_ascii_lowercase(),
        NameFolding::CaseAndSeparators => {
            let mut chars: Vec<_> = raw.to_ascii_lowercase().replace(['_', '.'], "-").chars().collect();
            chars.dedup_by(|a, b| (*a, *b) == ('-', '-'));
            String::from_iter(chars)
        }
    }
}

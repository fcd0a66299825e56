//! Checks MCP rules and requests.
//!
//! Unlike the other services, these name the server first and what is asked of it afterwards. A server is a
//! URL, or the name under which `aee-shim mcp` runs it on stdio.

use super::cursor::{Cursor, Result};
use super::modifiers::{self, Modifiers};
use super::{request_condition, target, web};
use crate::ast::ItemKind;
use crate::diagnostic::Code;
use crate::lexer::MODIFIERS;
use crate::path::Segment;
use crate::policy::{Effect, Kind, Request};
use crate::targets::Targets;
use crate::text::Glob;
use crate::url::{self, Url};
use crate::web::{Name, Service, StdioRequest, Web, WebRequest};

const REQUEST_KINDS: [&str; 4] = ["tool", "resource", "prompt", "sampling"];
const EXAMPLE: &str = "mcp \"files\" tool \"read_*\"";
const MAX_SERVER_BYTES: usize = 128;

#[derive(Clone)]
enum Server {
    Url(Url),
    Stdio(String),
}

/// Reads an MCP statement, and returns one rule for each kind of request and each of the two transports.
pub fn rules<'a>(c: &mut Cursor<'a>, effect: Effect) -> Result<(Vec<Kind>, Modifiers<'a>)> {
    let allows = effect == Effect::Allow;
    let servers = web::with_exceptions(c, |c| server(c, |c| web::url_pattern(c, Service::Mcp)));
    let (list, mut stdio_names) = partition_servers(servers.list);
    let (except, excepted_names) = partition_servers(servers.except);
    stdio_names.retain(|name| !excepted_names.contains(name));
    let kinds = kinds(c, allows)?;
    let has_names = has_names(c, &kinds, allows)?;
    let patterns = has_names.then(|| web::with_exceptions(c, |c| names(c, &kinds, true)));

    let mut accepted = vec!["because", "optional"];
    if !kinds.is_empty() {
        accepted.push("when");
    }
    accepted.push(if allows { "trusted" } else { "quiet" });
    if stdio_names.is_empty() {
        accepted.push("by");
    }
    if allows && stdio_names.is_empty() {
        accepted.push("with");
    }
    // Only tools and prompts have definitions.
    if allows && kinds.iter().all(|kind| ["tool", "prompt"].contains(kind)) {
        accepted.push("locked");
    }
    let mut locked = Vec::new();
    let (modifiers, _) =
        modifiers::read_with(c, &accepted, |_| Ok(()), |c, _| locked = c.list(web::pin_file))?;
    web::require_https_for_secret(&modifiers, &list)?;
    let when = modifiers.when.map(|expr| request_condition::check(expr, Service::Mcp)).transpose()?;

    let mut rules = Vec::new();
    for position in 0..kinds.len().max(1) {
        let of_this_kind =
            |lists: &[Vec<Name>]| lists.iter().filter_map(|each| each.get(position).cloned()).collect();
        let web = |list, except| Web {
            service: Service::Mcp,
            verbs: kinds.get(position).copied().into_iter().collect(),
            urls: Targets { list, except },
            beneath: Vec::new(),
            names: patterns
                .as_ref()
                .map(|all| Targets { list: of_this_kind(&all.list), except: of_this_kind(&all.except) }),
            files: Vec::new(),
            locked: locked.clone(),
            older: None,
            transitive: false,
            also_with: modifiers.also_with.clone(),
            with: modifiers.with.clone().map(|(name, _)| name),
            when: when.clone(),
        };
        if !list.is_empty() {
            rules.push(Kind::Web(Box::new(web(list.clone(), except.clone()))));
        }
        if !stdio_names.is_empty() {
            rules.push(Kind::Stdio(stdio_names.clone(), Box::new(web(Vec::new(), Vec::new()))));
        }
    }
    Ok((rules, modifiers))
}

/// Reads an MCP request phrase, and returns one request for each server, kind and name.
pub fn requests<'a>(c: &mut Cursor<'a>) -> Result<(Vec<Request>, Modifiers<'a>)> {
    let servers = c.list(|c| server(c, |c| Ok(web::request_url(c, Service::Mcp)?.0)));
    let kinds = kinds(c, false)?;
    let asked: Vec<_> = if has_names(c, &kinds, false)? {
        let names = c.list(|c| names(c, &kinds, false));
        names.into_iter().flat_map(|each| kinds.iter().copied().zip(each.into_iter().map(Some))).collect()
    } else {
        let kinds = if kinds.is_empty() { &REQUEST_KINDS } else { &kinds[..] };
        kinds.iter().map(|kind| (*kind, None)).collect()
    };
    if servers.len() * asked.len() > web::MAX_REQUESTS {
        return Err(web::too_many_requests(c));
    }
    let modifiers = modifiers::read_without_except(c, &["by", "when", "because"])?;
    let given = modifiers
        .when
        .map(|expr| request_condition::values(expr, Service::Mcp))
        .transpose()?
        .unwrap_or_default();
    let mut requests = Vec::new();
    for server in &servers {
        requests.extend(asked.iter().cloned().map(|(verb, name)| match (server.clone(), given.clone()) {
            (Server::Url(url), values) => {
                Request::Web(WebRequest { service: Service::Mcp, verb, url, name, values })
            }
            (Server::Stdio(server), values) => Request::Stdio(StdioRequest { server, verb, name, values }),
        }));
    }
    Ok((requests, modifiers))
}

/// Whether `name` can follow `aee-shim mcp --server`.
pub fn is_server_name(name: &str) -> bool {
    (1..=MAX_SERVER_BYTES).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn server(c: &mut Cursor<'_>, url: impl Fn(&mut Cursor<'_>) -> Result<Url>) -> Result<Server> {
    match c.peek() {
        Some(ItemKind::String(raw)) if raw.contains("://") => url(c).map(Server::Url),
        Some(ItemKind::Word(word)) if REQUEST_KINDS.contains(word) => Err(c.expected(None, "a server", EXAMPLE)),
        _ => match c.string("a server", EXAMPLE)? {
            name if is_server_name(name) => Ok(Server::Stdio(name.to_owned())),
            _ => Err(c.error(
                Code::BadName,
                "a server is a URL, or a name of letters, digits, `-`, `_` and `.`",
                "write the name that follows `aee-shim mcp --server`, or the whole URL, as in \"https://tools.example/mcp\"",
            )),
        },
    }
}

fn partition_servers(servers: Vec<Server>) -> (Vec<Url>, Vec<String>) {
    let mut urls = Vec::new();
    let mut names = Vec::new();
    for server in servers {
        match server {
            Server::Url(url) => urls.push(url),
            Server::Stdio(name) => names.push(name),
        }
    }
    (urls, names)
}

/// Reads the list of request kinds, which may be absent unless it is `needed`.
fn kinds(c: &mut Cursor<'_>, needed: bool) -> Result<Vec<&'static str>> {
    let mut kinds = Vec::new();
    if !matches!(c.peek(), Some(ItemKind::Word(word)) if !MODIFIERS.contains(word)) {
        return if needed {
            Err(c.expected(None, "tool, resource, prompt or sampling", EXAMPLE))
        } else {
            Ok(kinds)
        };
    }
    loop {
        let kind = c.keyword("a kind of MCP request", &REQUEST_KINDS)?;
        if !kinds.contains(&kind) {
            kinds.push(kind);
        }
        if !c.eat_comma() {
            return Ok(kinds);
        }
    }
}

/// Whether a list of names comes next. If one is `needed`, only `sampling` may go without it.
fn has_names(c: &mut Cursor<'_>, kinds: &[&str], needed: bool) -> Result<bool> {
    match (matches!(c.peek(), Some(ItemKind::String(_))), kinds.contains(&"sampling")) {
        (true, true) => {
            Err(c.error(Code::Syntax, "`sampling` takes no name", "give it a line of its own, with none"))
        }
        (false, false) if matches!(c.peek(), Some(ItemKind::Word(word)) if !MODIFIERS.contains(word)) => {
            Ok(true)
        }
        (false, _) if needed && kinds != ["sampling"] => {
            Err(c.expected(None, "a name, or \"*\" for all,", EXAMPLE))
        }
        (follows, _) => Ok(follows && !kinds.is_empty()),
    }
}

/// Reads one string, and returns the name that it stands for under each of `kinds`.
fn names(c: &mut Cursor<'_>, kinds: &[&str], is_pattern: bool) -> Result<Vec<Name>> {
    if matches!(c.peek(), Some(ItemKind::Word(word)) if REQUEST_KINDS.contains(word)) {
        c.next();
        return Err(c.error(
            Code::Syntax,
            "a rule has one list of names",
            "give this kind a line of its own",
        ));
    }
    let raw = c.string("a name or pattern", EXAMPLE)?;
    let read = |kind: &&str| {
        let name = match *kind {
            _ if raw.is_empty() => {
                return Err(c.error(Code::BadName, "this name is empty", "\"*\" is every name"));
            }
            "resource" => resource(c, raw, is_pattern)?,
            _ => Name(vec![Segment::Name(Glob::parse(raw))]),
        };
        let is_one = name.0.iter().all(|segment| segment.literal().is_some());
        if is_pattern || is_one { Ok(name) } else { Err(target::pattern_not_allowed(c, kind)) }
    };
    kinds.iter().map(read).collect()
}

/// Parses a resource's URI. A pattern with an ambiguous URI is an error. A request keeps such a URI, so that
/// the evaluator can deny it.
fn resource(c: &Cursor<'_>, raw: &str, is_pattern: bool) -> Result<Name> {
    let read = |text: &str| {
        let segments = url::parse_segments(
            if text == "*" { "**" } else { text.trim_end_matches('/') },
            Code::BadName,
            &c.last_span,
        )?;
        Ok(Name(url::split_decoded(&segments.into_iter().map(url::percent_decode).collect::<Vec<_>>())))
    };
    let whole = read(raw)?;
    let bare = raw.split(['?', '#']).next().unwrap_or(raw);
    match (is_pattern, whole.is_ambiguous_resource()) {
        (false, true) => Ok(whole),
        (true, _) if raw.starts_with('/') => Err(c.error_with_fix(
            Code::BadName,
            "a resource is named by its URI".into(),
            &format!("\"file://{raw}\""),
        )),
        (true, true) => Err(c.error(
            Code::BadName,
            "servers disagree on such a URI, so no request for it passes",
            "write it with no `.` or `..`, backslash or double encoding, and a file as \"file:///PATH\"",
        )),
        (true, _) if bare != raw => Err(c.error_with_fix(
            Code::BadName,
            "a resource is matched without its query or fragment".into(),
            &format!("\"{bare}\""),
        )),
        _ => read(bare),
    }
}

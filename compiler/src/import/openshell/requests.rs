//! Imports the request rules of an inspected OpenShell endpoint.
//!
//! An allow that cannot be expressed exactly is left out. A deny is widened until it can be expressed.

use std::collections::HashSet;

use aee_plan::quote;

use crate::import::document::Node;
use crate::import::{Import, Result, comma_list, globs, malformed};
use aee_draft::is_valid;

/// What all the rules of one endpoint share.
pub struct EndpointScope<'a> {
    pub origins: Vec<String>,
    /// The endpoint's own `path`, which limits its rules.
    pub scope: Option<&'a str>,
    /// The `by` modifier for its allows, or `None` if no program can be named. A deny applies to every
    /// program, since `by` matches fewer processes than OpenShell's `binaries` does.
    pub by: Option<&'a str>,
}

/// The parts of one rule's statement, before the URL is put in.
#[derive(Default)]
struct RequestRule {
    /// The statement's action, such as `http GET`. It is empty if the language has none that fits.
    action: String,
    /// The rule's path. `None` stands for the endpoint's own.
    path: Option<String>,
    /// The modifier that names fields or tools, with a space before it.
    names: String,
    /// The conditions for `when`, all of which must hold.
    tests: Vec<String>,
    /// Whether it matches more than the source's rule does.
    is_wider: bool,
    /// Whether it only opens a session, which aee allows along with the endpoint's other rules.
    only_opens_session: bool,
    /// Whether it is a REST rule that covers `GET`, by which OpenShell also lets a WebSocket through.
    admits_upgrade: bool,
    /// Whether it allows a WebSocket's messages, and leaves its opening to another rule.
    needs_upgrade_rule: bool,
}

/// Imports an endpoint's `access`, `rules` and `deny_rules`.
pub fn read(endpoint: &Node, protocol: &str, site: &EndpointScope<'_>, import: &mut Import) -> Result<()> {
    let mut rules = Vec::new();
    if let Some(access) = endpoint.get("access")? {
        let action = match (protocol, access.text()?) {
            ("" | "rest", "read-only") => "http GET, HEAD, OPTIONS",
            ("" | "rest", "read-write") => "http GET, HEAD, OPTIONS, POST, PUT, PATCH",
            ("" | "rest", "full") => "http ANY",
            ("graphql", "read-only") => "graphql query",
            ("graphql", "read-write" | "full") => "graphql query, mutation",
            ("websocket", "read-write" | "full") => "http WEBSOCKET",
            (_, "read-only" | "read-write" | "full") => "",
            (_, other) => {
                return malformed(access.line, format!("`{other}` is not read-only, read-write or full"));
            }
        };
        let admits_upgrade = ["", "rest"].contains(&protocol);
        let parts = RequestRule { action: action.to_owned(), admits_upgrade, ..RequestRule::default() };
        rules.push((access.line, false, parts));
    }
    let allowed = endpoint.list("rules")?.into_iter().map(|rule| Ok((rule.require("allow")?, false)));
    for entry in allowed.chain(endpoint.list("deny_rules")?.into_iter().map(|rule| Ok((rule, true)))) {
        let (rule, denies) = entry?;
        rules.push((rule.line, denies, read_rule(rule, protocol, denies)?));
    }
    if rules.is_empty() {
        import.not_carried(
            endpoint.line,
            "this endpoint has no `access` or `rules`, so nothing is allowed there",
        );
    }
    if site.by.is_some() && !site.origins.is_empty() {
        carry_upgrades(endpoint, &mut rules, site, import)?;
    }
    let has_any = rules.iter().any(|(_, denies, parts)| !denies && !parts.action.is_empty());
    rules.retain(|(_, denies, parts)| *denies || site.by.is_some() && !(parts.only_opens_session && has_any));
    for (line, denies, parts) in rules.into_iter().filter(|_| !site.origins.is_empty()) {
        let exact =
            Some(statement(&parts, denies, site)).filter(|text| !parts.action.is_empty() && is_valid(text));
        match exact {
            Some(text) if denies || !parts.is_wider => {
                if parts.is_wider {
                    import.not_carried(
                        line,
                        format!("part of this deny cannot be said, so it covers more: {text}"),
                    );
                }
                import.rule(line, text);
            }
            _ if denies => {
                let text = statement(
                    &RequestRule { action: "http ANY".to_owned(), ..RequestRule::default() },
                    true,
                    site,
                );
                import.not_carried(
                    line,
                    format!("this deny cannot be said, so it covers the endpoint: {text}"),
                );
                import.rule(line, text);
            }
            _ => import.not_carried(
                line,
                format!(
                    "this {protocol} rule on {} cannot be said without permitting more",
                    site.origins.join(", ")
                ),
            ),
        }
    }
    Ok(())
}

/// Adds `WEBSOCKET` to the allows by which OpenShell lets an upgrade through, since aee asks for that word.
/// An endpoint that only reads does not get it, because a WebSocket's messages could carry any file out.
fn carry_upgrades(
    endpoint: &Node,
    rules: &mut [(usize, bool, RequestRule)],
    site: &EndpointScope<'_>,
    import: &mut Import,
) -> Result<()> {
    let allows = || rules.iter().filter(|(_, denies, _)| !denies).map(|(line, _, parts)| (*line, parts));
    let opened: HashSet<_> = allows()
        .filter(|(_, parts)| parts.only_opens_session)
        .map(|(_, parts)| parts.path.as_deref())
        .collect();
    for (line, parts) in allows().filter(|(_, parts)| parts.needs_upgrade_rule) {
        if !opened.contains(&parts.path.as_deref()) && !opened.contains(&Some("/**")) {
            import.permits_more(line, "a WebSocket may be opened on all of this rule's path, and in OpenShell only where a `GET` rule allows it too");
        }
    }
    let sends = allows().any(|(_, parts)| {
        parts.action.split([' ', ',']).any(|word| !["", "http", "GET", "HEAD", "OPTIONS"].contains(&word))
    });
    let is_meant = sends || endpoint.flag("websocket_credential_rewrite")? == Some(true);
    for (_, _, parts) in rules.iter_mut().filter(|(_, denies, parts)| !denies && parts.admits_upgrade) {
        if is_meant {
            parts.action += ", WEBSOCKET";
        } else {
            let origins = site.origins.join(", ");
            import.not_carried(endpoint.line, format!("WebSockets to {origins}, which OpenShell lets through as a `GET`; this endpoint only reads, so add `WEBSOCKET` to its rule if it needs one"));
        }
    }
    Ok(())
}

fn statement(parts: &RequestRule, denies: bool, site: &EndpointScope<'_>) -> String {
    let scope = site.scope.filter(|scope| !["", "**", "/**"].contains(scope));
    let mut tests = parts.tests.clone();
    let path = match (&parts.path, scope) {
        // In an endpoint's own path a star crosses slashes, as it does after `like`.
        (Some(path), Some(scope)) if !denies => {
            let whole = scope.strip_suffix("/**").map(|start| format!("path == {} || ", quote(start)));
            tests.push(format!("({}path like \"{}\")", whole.unwrap_or_default(), globs::name(scope).text));
            path.clone()
        }
        (Some(path), _) => path.clone(),
        (None, Some(scope)) if denies => {
            globs::path(&scope.replace('*', "**").replace("****", "**"), true).text
        }
        (None, Some(scope)) => globs::path(scope, false).text,
        (None, None) => "/**".to_owned(),
    };
    let each = |path: &str| comma_list("", site.origins.iter().map(|origin| format!("\"{origin}{path}\"")));
    // In OpenShell a deny of one path leaves the paths beneath it alone.
    let is_one_page = denies && parts.action.starts_with("http") && !path.ends_with('*');
    let beneath =
        is_one_page.then(|| format!(" except {}", each(&format!("{}/*/**", path.trim_end_matches('/')))));
    let urls = each(&path) + &beneath.unwrap_or_default();
    let when = if tests.is_empty() { String::new() } else { format!(" when {{ {} }}", tests.join(" && ")) };
    format!(
        "{} {} {urls}{}{when}{}",
        if denies { "deny" } else { "allow" },
        parts.action,
        parts.names,
        site.by.filter(|_| !denies).unwrap_or_default()
    )
}

/// Translates one entry of `rules` or `deny_rules`.
fn read_rule(rule: &Node, protocol: &str, denies: bool) -> Result<RequestRule> {
    let method = rule.optional_text("method")?.unwrap_or_default();
    let mut parts = RequestRule::default();
    let opens_mcp = ["initialize", "ping"].contains(&method)
        || method.starts_with("notifications/")
        || method.ends_with("/list");
    parts.only_opens_session =
        (protocol == "websocket" && method.eq_ignore_ascii_case("GET")) || (protocol == "mcp" && opens_mcp);
    match protocol {
        "" | "rest" | "websocket" if !rule.has_any(&["operation_type"]) => {
            parts.read_http(rule, protocol, method, denies)?
        }
        "graphql" => parts.read_graphql(rule)?,
        "mcp" => parts.read_mcp(rule, method, denies)?,
        "json-rpc" => {
            parts.action = "http POST".to_owned();
            if method != "*" {
                parts.tests.push(format!("body.method == {}", quote(method)));
            }
        }
        _ => {}
    }
    Ok(parts)
}

/// Returns the patterns of a value that is either one string or `{ any: [...] }`.
fn any_of(node: &Node) -> Result<Vec<String>> {
    let several = || Ok(node.texts("any")?.into_iter().map(|(_, text)| text.to_owned()).collect());
    node.text().map(|text| vec![text.to_owned()]).or_else(|_| several())
}

impl RequestRule {
    fn read_http(&mut self, rule: &Node, protocol: &str, method: &str, denies: bool) -> Result<()> {
        self.action = match (protocol, method.to_ascii_uppercase().as_str()) {
            // In OpenShell an upgrade alone lets no message out, and aee does not decide single messages.
            ("websocket", "GET") if !denies => String::new(),
            ("websocket", _) => "http WEBSOCKET".to_owned(),
            (_, "") if !denies => return malformed(rule.line, "`method` is missing here"),
            (_, "*" | "") => "http ANY".to_owned(),
            (_, word) if aee_lang::METHODS.contains(&word) => format!("http {word}"),
            _ => String::new(),
        };
        self.admits_upgrade = ["http GET", "http ANY"].contains(&self.action.as_str());
        self.needs_upgrade_rule = protocol == "websocket" && method.eq_ignore_ascii_case("WEBSOCKET_TEXT");
        let path = if denies {
            rule.optional_text("path")?.unwrap_or("/**")
        } else {
            rule.require("path")?.text()?
        };
        let translated = globs::path(&format!("/{}", path.trim_start_matches('/')), denies);
        // In OpenShell a `**` stands for at least one name. Every path has one, so `/**` needs no change.
        let is_exact = denies || translated.text == "/**";
        self.path = Some(if is_exact { translated.text } else { translated.text.replace("/**", "/*/**") });
        self.is_wider = translated.is_wider;
        for (key, values) in rule.get("query")?.map(Node::entries).transpose()?.into_iter().flatten() {
            let each: Vec<_> =
                any_of(values)?.iter().map(|glob| self.test(&format!("query.{key}"), glob, denies)).collect();
            let is_plain =
                !each.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
            if is_plain {
                self.tests.push(format!("query has {key} && ({})", each.join(" || ")));
            } else {
                self.is_wider = true;
            }
        }
        Ok(())
    }

    fn read_graphql(&mut self, rule: &Node) -> Result<()> {
        self.action = match rule.require("operation_type")?.text()? {
            kind @ ("query" | "mutation") => format!("graphql {kind}"),
            "*" => "graphql query, mutation".to_owned(),
            _ => String::new(),
        };
        let fields: Vec<_> = rule.texts("fields")?.iter().map(|(_, field)| globs::name(field)).collect();
        self.is_wider =
            rule.optional_text("operation_name")?.is_some() || fields.iter().any(|field| field.is_wider);
        self.names = comma_list(" fields ", fields.iter().map(|field| format!("\"{}\"", field.text)));
        Ok(())
    }

    fn read_mcp(&mut self, rule: &Node, method: &str, denies: bool) -> Result<()> {
        let named =
            rule.get("tool")?.or(rule.get("params")?.map(|params| params.get("name")).transpose()?.flatten());
        let globs = named.map_or(Ok(vec!["**".to_owned()]), any_of)?;
        let kind = match method {
            "tools/call" | "tools/*" | "" => "tool",
            "resources/read" => "resource",
            "prompts/get" => "prompt",
            _ => return Ok(()),
        };
        let names = comma_list(
            &format!(" {kind} "),
            globs.iter().map(|glob| format!("\"{}\"", globs::name(glob).text)),
        );
        let dotted = globs
            .iter()
            .filter(|_| !denies)
            .filter_map(|glob| glob_with_more_dots(glob))
            .map(|glob| format!("\"{glob}\""));
        self.is_wider = globs.iter().any(|glob| globs::name(glob).is_wider);
        self.action = "mcp".to_owned();
        self.names = names + &comma_list(" except ", dotted);
        Ok(())
    }

    /// Returns the condition that `attribute` matches `glob`, and notes if that is wider than the source's.
    fn test(&mut self, attribute: &str, glob: &str, denies: bool) -> String {
        let translated = globs::name(glob);
        self.is_wider |= translated.is_wider;
        let fewer = glob_with_more_dots(glob)
            .filter(|_| !denies)
            .map(|more| format!(" && !({attribute} like \"{more}\")"));
        format!("{attribute} like \"{}\"{}", translated.text, fewer.unwrap_or_default())
    }
}

/// Returns a pattern for whatever has more dots than `glob`. In OpenShell a single star does not cross a dot,
/// so an allow must exclude those. Returns `None` if `glob` needs no such exception.
fn glob_with_more_dots(glob: &str) -> Option<String> {
    let crosses = glob.split('.').any(|part| part == "**");
    (glob.contains('*') && !crosses).then(|| format!("*{}", ".*".repeat(glob.matches('.').count() + 1)))
}

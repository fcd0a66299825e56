//! Writes inspected rules as Cedar.
//!
//! The gateway matches the patterns, and passes a `MatchKey` for each that matched. An attribute that is
//! missing or mistyped is absent from the context, and a test of it is then neither true nor false: an allow
//! needs true, and a deny yields only to false.

use std::collections::BTreeSet;

use aee_lang::{Check, Comparison, Test, Value};
use aee_plan::{Attribute, Effect, MatchKey, Name, Reading, Service, Url, WebRule};

use super::{all, any, policy, string_literal};

/// Returns the schema's actions for inspected requests, with each attribute that `rules` read.
pub fn schema(rules: &[&WebRule]) -> String {
    let record = |name: &str, kind: &str| {
        let attributes = rules
            .iter()
            .flat_map(|rule| &rule.attributes)
            .filter(|attribute| attribute.read.record() == name);
        let fields: BTreeSet<_> =
            attributes.map(|attribute| format!(" {}?: {kind},", string_literal(&attribute.key))).collect();
        format!("{name}: {{{} }},", String::from_iter(fields))
    };
    let [strings, integers, booleans] = [("strings", "String"), ("integers", "Long"), ("booleans", "Bool")]
        .map(|(name, kind)| record(name, kind));
    let service_actions: Vec<_> =
        Service::all().skip(1).map(|service| string_literal(service.action())).collect();
    let service_actions = service_actions.join(", ");
    format!(
        r#"
  // A request is asked as `http`, and again for each repository, ref, root field, package, tool, operation or model in it.
  type Request = {{
    method: String,        // WEBSOCKET for an upgrade
    operation: String,     // of GraphQL, MCP, A2A or S3; otherwise empty
    opening: Bool,         // a handshake, which names no ref, package or operation yet
    connect_allowed: Bool, // a `connect` rule allows the host and port
    surely: Set<String>,   // the patterns that match however a server reads the request
    possibly: Set<String>, // those that match in some reading
    {strings}
    {integers}
    {booleans}
  }};

  action http appliesTo {{ principal: Sandbox, resource: Network, context: Request }};

  action {service_actions} in [http]
    appliesTo {{ principal: Sandbox, resource: Network, context: Request }};
"#
    )
}

/// Fills in the rule's `cedar` and `attributes`.
pub fn compile(rule: &mut WebRule, when: Option<&Test>) {
    let allows = rule.effect == Effect::Allow;
    let (target_set, except_set) = if allows { ("surely", "possibly") } else { ("possibly", "surely") };
    let http = rule.service == Service::Http;

    let urls = |set, urls: &[Url]| contains_any_key(set, urls.iter().map(|url| url.match_key(rule.service)));
    let names = |set, names: &[Name]| contains_any_key(set, names.iter().map(Name::match_key));
    let not = |test: String| format!("!{test}");

    let mut tests = Vec::new();
    // These tests are about what a handshake does not name yet.
    let mut narrowing = Vec::new();
    if rule.service.row().opens_without_verb {
        narrowing.extend(verb_test(rule));
    } else {
        tests.extend(verb_test(rule));
    }
    tests.extend(contains_any_key(target_set, rule.servers.iter().cloned().map(MatchKey::Server)));
    tests.extend(urls(target_set, &rule.urls).into_iter().chain(urls(except_set, &rule.except).map(not)));
    tests.extend(contains_any_key(target_set, rule.by.iter().cloned().map(MatchKey::Program)));
    let needed =
        rule.names.iter().filter(|_| rule.transitive).map(|name| MatchKey::NeededBy(name.text.clone()));
    narrowing.extend(contains_any_key(target_set, rule.names.iter().map(Name::match_key).chain(needed)));
    narrowing.extend(names(except_set, &rule.except_names).map(not));
    narrowing.extend(contains_any_key(target_set, rule.locked.iter().cloned().map(MatchKey::Locked)));
    let mut attributes = Vec::new();
    if let Some(test) = when {
        let test = evaluates_to(test, allows, &mut attributes);
        let listing = format!("context.surely.contains({})", string_literal(&MatchKey::Listing.to_string()));
        let test = if rule.service == Service::Mcp { format!("({listing} || {test})") } else { test };
        narrowing.push(if allows { test } else { not(test) });
    }
    match (http, allows) {
        _ if narrowing.is_empty() => {}
        (true, _) => tests.extend(narrowing),
        (false, true) => tests.push(format!("(context.opening || {})", all(&narrowing))),
        (false, false) => tests.push(format!("!context.opening && {}", all(&narrowing))),
    }
    attributes.sort_by(|a, b| (&a.key, a.read.record()).cmp(&(&b.key, b.read.record())));
    attributes.dedup();
    let scope =
        format!("{} Aee::Action::{}", if http { "in" } else { "==" }, string_literal(rule.service.action()));
    rule.cedar = policy(&rule.origin, rule.effect, &scope, &tests.join("\n  && "), &[]);
    rule.attributes = attributes;
}

/// Returns the test of the request's method or operation, or `None` if the rule takes any.
fn verb_test(rule: &WebRule) -> Option<String> {
    let names = |verb: &str| rule.verbs.iter().any(|listed| listed == verb);
    let denies = rule.effect == Effect::Deny;
    if names("ANY") {
        return (!denies && !names("WEBSOCKET")).then(|| "context.method != \"WEBSOCKET\"".to_owned());
    }
    // A WebSocket upgrade is a GET too, so a deny of GET stops it.
    let listed = rule.verbs.iter().map(String::as_str).chain((denies && names("GET")).then_some("WEBSOCKET"));
    let listed: Vec<_> = listed.map(string_literal).collect();
    let field = if rule.service == Service::Http { "method" } else { "operation" };
    (!listed.is_empty()).then(|| format!("[{}].contains(context.{field})", listed.join(", ")))
}

/// Returns the test of whether the context's `set` holds one of `keys`, or `None` if there are no keys.
fn contains_any_key(set: &str, keys: impl Iterator<Item = MatchKey>) -> Option<String> {
    let keys: Vec<_> = keys.map(|key| string_literal(&key.to_string())).collect();
    (!keys.is_empty()).then(|| format!("context.{set}.containsAny([{}])", keys.join(", ")))
}

/// Returns an expression, in parentheses, that is true exactly if `test` evaluates to `wanted`. Each
/// attribute that it needs is added to `read`.
fn evaluates_to(test: &Test, wanted: bool, read: &mut Vec<Attribute>) -> String {
    let (path, check) = match test {
        Test::Not(inner) => return evaluates_to(inner, !wanted, read),
        Test::Any(tests) | Test::All(tests) => {
            let each: Vec<_> = tests.iter().map(|test| evaluates_to(test, wanted, read)).collect();
            return if matches!(test, Test::Any(_)) == wanted { any(&each) } else { all(&each) };
        }
        Test::Attribute(path, check) => (path, check),
    };
    let name = path.join(".");
    let compare = |operator, value: &dyn std::fmt::Display| format!(" {} {value}", operator_text(operator));
    let (key, reading, comparison) = match check {
        Check::Exists => (format!("has {name}"), Reading::Exists, String::new()),
        Check::Under(path) => {
            (format!("{name} under {path}"), Reading::Under(crate::files::pattern(path)), String::new())
        }
        Check::Compare(operator, Value::String(text)) => {
            (name, Reading::String, compare(*operator, &string_literal(text)))
        }
        Check::Compare(operator, Value::Integer(number)) => {
            (name, Reading::Integer, compare(*operator, number))
        }
        Check::Compare(operator, Value::Boolean(truth)) => {
            (name, Reading::Boolean, compare(*operator, truth))
        }
        Check::Like(glob) => {
            let pieces: Vec<_> =
                glob.0.iter().map(|piece| piece.escape_default().to_string().replace('*', "\\*")).collect();
            (name, Reading::String, format!(" like \"{}\"", pieces.join("*")))
        }
    };
    let record = reading.record();
    let field = string_literal(&key);
    let negation = if wanted { "" } else { "!" };
    read.push(Attribute { key, path: path.clone(), read: reading });
    format!("(context.{record} has {field} && {negation}(context.{record}[{field}]{comparison}))")
}

fn operator_text(operator: Comparison) -> &'static str {
    match operator {
        Comparison::Equal => "==",
        Comparison::NotEqual => "!=",
        Comparison::Less => "<",
        Comparison::LessOrEqual => "<=",
        Comparison::Greater => ">",
        Comparison::GreaterOrEqual => ">=",
    }
}

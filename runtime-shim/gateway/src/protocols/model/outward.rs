//! Decides what a `model` rule leaves closed in a body that reaches out, and words the line that opens it.

use aee_plan::{Effect, Service, WebRule, quote};
use serde_json::Value;

use super::reach::Reach;
use super::target::base_variants;
use crate::inspect::Connection;
use crate::inspect::head::RequestHead;
use crate::location::Location;
use crate::refusal::Refusal;

/// Returns the refusal of a request to the API at `base`, if its body reaches further than the rules open.
pub fn refusal(
    connection: &Connection,
    head: &RequestHead,
    base: &Location,
    body: &Value,
    reach: &Reach,
) -> Option<Refusal> {
    let unnamed = reach.has_default_fallbacks && !allows_every_model(connection, base);
    let what = reach.outward.as_deref().or(unnamed.then_some(
        "\"fallbacks\": \"default\" lets the provider choose a model, which the rules here narrow",
    ))?;
    let rules = connection.inspector.authorizer.rules_naming(Service::Model, base);
    let allowing = Vec::from_iter(rules.into_iter().filter(|rule| rule.effect == Effect::Allow));
    let line = allowing_line(head, body, &allowing);
    Some(Refusal::forbidden(format!(
        "a model rule opens inference only, and {what}; to allow it, add: {line}"
    )))
}

fn is_narrowed(rule: &WebRule) -> bool {
    !rule.names.is_empty() || !rule.except_names.is_empty() || !rule.attributes.is_empty()
}

/// Whether no rule on the API goes by a model's name, and none denies or holds a request to it.
fn allows_every_model(connection: &Connection, base: &Location) -> bool {
    let inspector = &connection.inspector;
    let reads_model = |rule: &WebRule| rule.attributes.iter().any(|attribute| attribute.path == ["model"]);
    base_variants(base.clone()).iter().all(|(base, _)| {
        let authorizers = [&inspector.authorizer, &inspector.ask_authorizer];
        authorizers.iter().flat_map(|authorizer| authorizer.rules_naming(Service::Model, base)).all(|rule| {
            rule.effect == Effect::Allow
                && rule.names.is_empty()
                && rule.except_names.is_empty()
                && !reads_model(rule)
        })
    })
}

/// Returns the `http` rule for this one path. Beside a narrowed `model` rule it is held to the body's model,
/// since it would otherwise open every model.
fn allowing_line(head: &RequestHead, body: &Value, allowing: &[&WebRule]) -> String {
    let secret = allowing.iter().find_map(|rule| rule.with.as_ref());
    let binding = secret.map_or_else(|| "trusted".to_owned(), |name| format!("with {name}"));
    let model =
        body.get("model").and_then(Value::as_str).filter(|_| allowing.iter().any(|rule| is_narrowed(rule)));
    let condition =
        model.map(|model| format!(" when {{ body.model == {} }}", quote(model))).unwrap_or_default();
    format!("allow http POST \"{}\" {binding}{condition}", head.location)
}

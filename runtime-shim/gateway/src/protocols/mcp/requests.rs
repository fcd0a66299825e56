//! Finds the operations that a client's message asks for.

use aee_plan::MatchKey;
use serde_json::{Map, Value};

use super::{MUTUAL_METHODS, MUTUAL_NOTIFICATIONS, ServerGate, notification, template_instance};
use crate::inspect::operation::Operation;
use crate::json;
use crate::protocols::rpc::{Message, RpcFault};
use crate::refusal::Malformed;

/// These methods name no tool, resource or prompt. The answers to the lists are filtered.
const HANDSHAKES: [&str; 8] = [
    "initialize",
    "logging/setLevel",
    "prompts/list",
    "resources/list",
    "resources/templates/list",
    "server/discover",
    "skills/list",
    "tools/list",
];
const NOTIFICATIONS: [&str; 2] = ["initialized", "roots/list_changed"];
const MAX_SUBSCRIPTIONS: usize = 1000;

/// Returns at least one operation. A message that asks for nothing counts as the handshake.
pub(super) fn operations(gate: &impl ServerGate, message: Message) -> Result<Vec<Operation>, RpcFault> {
    let is_known_notification = notification(&message)?
        .map(|name| NOTIFICATIONS.contains(&name) || MUTUAL_NOTIFICATIONS.contains(&name));
    let handshake = || Ok(vec![gate.server().clone()]);
    let Message::Call { method, mut params, .. } = message else { return handshake() };
    let read = |uri: &str| Ok::<_, RpcFault>(gate.reading(uri)?);
    let operation = match method.as_str() {
        _ if is_known_notification == Some(true) => return handshake(),
        known if HANDSHAKES.contains(&known) || MUTUAL_METHODS.contains(&known) => return handshake(),
        "tools/call" | "prompts/get" => {
            let name = json::required_name(&params, "name")?.to_owned();
            json::typed_member(&params, "arguments", Value::as_object)?;
            let args = if let Some(Value::Object(args)) = params.swap_remove("arguments") {
                args
            } else {
                Map::new()
            };
            gate.operation(if method == "tools/call" { "tool" } else { "prompt" }, Some(name), args)
        }
        // A skill is named by the URI of its `SKILL.md`, and its entry repeats the start of that file.
        "resources/read"
        | "resources/subscribe"
        | "resources/unsubscribe"
        | "resources/directory/read"
        | "skills/get" => read(json::required_name(&params, "uri")?)?,
        "subscriptions/listen" => {
            let wanted = json::typed_member(&params, "notifications", Value::as_object)?;
            let uris = wanted
                .map(|wanted| json::typed_member(wanted, "resourceSubscriptions", uris))
                .transpose()?
                .flatten();
            return match uris.unwrap_or_default() {
                uris if uris.is_empty() => handshake(),
                uris => uris.into_iter().map(read).collect(),
            };
        }
        "completion/complete" => completion_subject(gate, &params)?.matching(MatchKey::Listing),
        _ => return Err(RpcFault::unknown(&method)),
    };
    Ok(vec![operation])
}

fn uris(list: &Value) -> Option<Vec<&str>> {
    list.as_array().filter(|list| list.len() <= MAX_SUBSCRIPTIONS)?.iter().map(Value::as_str).collect()
}

/// Returns the prompt or resource whose argument is being completed.
fn completion_subject(gate: &impl ServerGate, params: &Map<String, Value>) -> Result<Operation, Malformed> {
    let subject = json::typed_member(params, "ref", Value::as_object)?.ok_or("it has no `ref`")?;
    let (kind, name) = match json::required_name(subject, "type")? {
        "ref/prompt" => ("prompt", json::required_name(subject, "name")?.to_owned()),
        "ref/resource" => {
            let template = json::required_name(subject, "uri")?;
            ("resource", template_instance(gate, template).ok_or("no resource of its template may be read")?)
        }
        _ => return Err(Malformed::new("its `ref` is neither a prompt nor a resource")),
    };
    Ok(gate.operation(kind, Some(name), Map::new()))
}

//! What a client's message asks for.

use aee_plan::MatchKey;
use serde_json::{Map, Value};

use super::{Gate, MUTUAL, MUTUAL_NOTES, instance, notification, resource};
use crate::inspect::operation::Operation;
use crate::json;
use crate::protocols::rpc::{Fault, Message};

/// These name no tool, resource or prompt. The answers to the lists are filtered.
const HANDSHAKES: [&str; 7] = [
    "initialize",
    "logging/setLevel",
    "prompts/list",
    "resources/list",
    "resources/templates/list",
    "server/discover",
    "tools/list",
];
const NOTES: [&str; 2] = ["initialized", "roots/list_changed"];
const MAX_SUBSCRIPTIONS: usize = 1000;

/// Never empty.
pub(super) fn parts(gate: &impl Gate, message: Message) -> Result<Vec<Operation>, Fault> {
    let is_known_note =
        notification(&message)?.map(|name| NOTES.contains(&name) || MUTUAL_NOTES.contains(&name));
    let handshake = || Ok(vec![gate.server().clone()]);
    let Message::Call { method, mut params, .. } = message else { return handshake() };
    let read = |uri: &str| {
        let args = Map::from_iter([("uri".to_owned(), uri.into())]);
        Ok::<_, Fault>(gate.part("resource", Some(resource(uri)?), args))
    };
    let part = match method.as_str() {
        _ if is_known_note == Some(true) => return handshake(),
        known if HANDSHAKES.contains(&known) || MUTUAL.contains(&known) => return handshake(),
        "tools/call" | "prompts/get" => {
            let name = json::name(&params, "name")?.to_owned();
            json::typed(&params, "arguments", Value::as_object)?;
            let args = if let Some(Value::Object(args)) = params.swap_remove("arguments") {
                args
            } else {
                Map::new()
            };
            gate.part(if method == "tools/call" { "tool" } else { "prompt" }, Some(name), args)
        }
        "resources/read" | "resources/subscribe" | "resources/unsubscribe" => {
            read(json::name(&params, "uri")?)?
        }
        "subscriptions/listen" => {
            let wanted = json::typed(&params, "notifications", Value::as_object)?;
            let uris = wanted
                .map(|wanted| json::typed(wanted, "resourceSubscriptions", uris))
                .transpose()?
                .flatten();
            return match uris.unwrap_or_default() {
                uris if uris.is_empty() => handshake(),
                uris => uris.into_iter().map(read).collect(),
            };
        }
        "completion/complete" => completed(gate, &params)?.matching(MatchKey::Listing),
        _ => return Err(Fault::unknown(&method)),
    };
    Ok(vec![part])
}

fn uris(list: &Value) -> Option<Vec<&str>> {
    list.as_array().filter(|list| list.len() <= MAX_SUBSCRIPTIONS)?.iter().map(Value::as_str).collect()
}

/// The prompt or resource whose argument is being typed.
fn completed(gate: &impl Gate, params: &Map<String, Value>) -> Result<Operation, String> {
    let subject = json::typed(params, "ref", Value::as_object)?.ok_or("it has no `ref`")?;
    let (kind, name) = match json::name(subject, "type")? {
        "ref/prompt" => ("prompt", json::name(subject, "name")?.to_owned()),
        "ref/resource" => {
            let template = json::name(subject, "uri")?;
            ("resource", instance(gate, template).ok_or("no resource of its template may be read")?)
        }
        _ => return Err("its `ref` is neither a prompt nor a resource".to_owned()),
    };
    Ok(gate.part(kind, Some(name), Map::new()))
}

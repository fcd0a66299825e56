//! What a server's message may bring to the client: lists without what is denied, and sampling only if it is allowed.

use serde_json::{Map, Value, json};

use super::{Gate, MUTUAL, MUTUAL_NOTES, Refused, instance, notification, resource};
use crate::inspect::operation::Operation;
use crate::json;
use crate::protocols::rpc::{self, Fault, Message};

const NOTES: [&str; 7] = [
    "elicitation/complete",
    "message",
    "prompts/list_changed",
    "resources/list_changed",
    "resources/updated",
    "subscriptions/acknowledged",
    "tools/list_changed",
];
/// Each list's key in a result, and the key that names an entry.
const LISTS: [(&str, &str); 4] =
    [("tools", "name"), ("prompts", "name"), ("resources", "uri"), ("resourceTemplates", "uriTemplate")];

pub(super) enum Passing {
    Unchanged,
    Changed(Vec<u8>),
    /// It is about a resource that the client may not see.
    Hidden,
}

pub(super) fn filter(gate: &impl Gate, bytes: &[u8]) -> Result<Passing, Refused> {
    let mut sampling = Vec::new();
    let passing = rpc::read(bytes).and_then(|message| read(gate, message, &mut sampling));
    let passing = passing.map_err(|fault| gate.refuse("server", fault))?;
    gate.admit(&sampling).map(|()| passing)
}

fn read(gate: &impl Gate, message: Message, sampling: &mut Vec<Operation>) -> Result<Passing, Fault> {
    let is_known_note =
        notification(&message)?.map(|name| NOTES.contains(&name) || MUTUAL_NOTES.contains(&name));
    match message {
        Message::Call { method, params, .. } if is_known_note == Some(true) => {
            embedded(gate, &params, sampling)?;
            if method == "notifications/resources/updated"
                && !shows(gate, "resources", json::name(&params, "uri")?)
            {
                return Ok(Passing::Hidden);
            }
        }
        Message::Call { method, params, .. } => request(gate, &method, params, sampling)?,
        Message::Answer { id, result: Some(mut result) } => {
            embedded(gate, &result, sampling)?;
            if shorten(gate, &mut result)? {
                return Ok(Passing::Changed(
                    json!({ "jsonrpc": "2.0", "id": id, "result": result }).to_string().into(),
                ));
            }
        }
        Message::Answer { result: None, .. } => {}
    }
    Ok(Passing::Unchanged)
}

fn request(
    gate: &impl Gate,
    method: &str,
    params: Map<String, Value>,
    sampling: &mut Vec<Operation>,
) -> Result<(), Fault> {
    match method {
        "sampling/createMessage" => sampling.push(gate.part("sampling", None, params)),
        "elicitation/create" | "roots/list" => {}
        _ if MUTUAL.contains(&method) => {}
        _ => return Err(Fault::unknown(method)),
    }
    Ok(())
}

/// From 2026-07-28 a server's requests come inside a result, and a task's state can hold that result.
fn embedded(
    gate: &impl Gate,
    holder: &Map<String, Value>,
    sampling: &mut Vec<Operation>,
) -> Result<(), Fault> {
    for asked in json::typed(holder, "inputRequests", Value::as_object)?.into_iter().flat_map(Map::values) {
        let asked =
            asked.as_object().ok_or_else(|| "one of its `inputRequests` is not an object".to_owned())?;
        let params = json::typed(asked, "params", Value::as_object)?.cloned().unwrap_or_default();
        request(gate, json::name(asked, "method")?, params, sampling)?;
    }
    json::member(holder, "result")?
        .and_then(Value::as_object)
        .map_or(Ok(()), |inner| embedded(gate, inner, sampling))
}

/// Returns whether anything was taken out.
fn shorten(gate: &impl Gate, result: &mut Map<String, Value>) -> Result<bool, String> {
    let mut shortened = false;
    for (list, key) in LISTS {
        json::typed(result, list, Value::as_array)?;
        let Some(Value::Array(entries)) = result.get_mut(list) else { continue };
        let before = entries.len();
        entries.retain(|entry| {
            entry
                .as_object()
                .and_then(|entry| json::name(entry, key).ok())
                .is_some_and(|name| shows(gate, list, name))
        });
        shortened |= entries.len() < before;
    }
    Ok(shortened)
}

fn shows(gate: &impl Gate, list: &str, name: &str) -> bool {
    match list {
        "tools" => gate.shows("tool", name),
        "prompts" => gate.shows("prompt", name),
        "resources" => resource(name).is_ok_and(|uri| gate.shows("resource", &uri)),
        _ => instance(gate, name).is_some(),
    }
}

//! Filters a server's messages: lists lose what is denied, and a request for sampling must be allowed.

use serde_json::{Map, Value, json};

use super::{
    MUTUAL_METHODS, MUTUAL_NOTIFICATIONS, RefusedMessage, ServerGate, listing, normalize_uri, notification,
    skills, template_instance,
};
use crate::inspect::operation::Operation;
use crate::json;
use crate::protocols::rpc::{self, Message, RpcFault};
use crate::refusal::Malformed;

const NOTIFICATIONS: [&str; 7] = [
    "elicitation/complete",
    "message",
    "prompts/list_changed",
    "resources/list_changed",
    "resources/updated",
    "subscriptions/acknowledged",
    "tools/list_changed",
];
/// Each list has this key in a result, and each of its entries is named by the second key.
const LISTS: [(&str, &str); 4] =
    [("tools", "name"), ("prompts", "name"), ("resources", "uri"), ("resourceTemplates", "uriTemplate")];

pub(super) enum FilterOutcome {
    Unchanged,
    Changed(Vec<u8>),
    /// The message is about a resource that the client may not see.
    Hidden,
}

pub(super) fn filter(gate: &impl ServerGate, bytes: &[u8]) -> Result<FilterOutcome, RefusedMessage> {
    let mut sampling = Vec::new();
    let passing = rpc::read(bytes).and_then(|message| read(gate, message, &mut sampling));
    let passing = passing.map_err(|fault| gate.refuse("server", fault))?;
    gate.admit(&sampling).map(|()| passing)
}

fn read(
    gate: &impl ServerGate,
    message: Message,
    sampling: &mut Vec<Operation>,
) -> Result<FilterOutcome, RpcFault> {
    let is_known_notification = notification(&message)?
        .map(|name| NOTIFICATIONS.contains(&name) || MUTUAL_NOTIFICATIONS.contains(&name));
    match message {
        Message::Call { method, params, .. } if is_known_notification == Some(true) => {
            embedded_requests(gate, &params, sampling)?;
            if method == "notifications/resources/updated"
                && !is_listed(gate, "resources", json::required_name(&params, "uri")?)
            {
                return Ok(FilterOutcome::Hidden);
            }
        }
        Message::Call { method, params, .. } => request(gate, &method, params, sampling)?,
        Message::Answer { id, result: Some(mut result) } => {
            embedded_requests(gate, &result, sampling)?;
            if filter_lists(gate, &mut result)? {
                return Ok(FilterOutcome::Changed(
                    json!({ "jsonrpc": "2.0", "id": id, "result": result }).to_string().into(),
                ));
            }
        }
        Message::Answer { result: None, .. } => {}
    }
    Ok(FilterOutcome::Unchanged)
}

fn request(
    gate: &impl ServerGate,
    method: &str,
    params: Map<String, Value>,
    sampling: &mut Vec<Operation>,
) -> Result<(), RpcFault> {
    match method {
        "sampling/createMessage" => sampling.push(gate.operation("sampling", None, params)),
        "elicitation/create" | "roots/list" => {}
        _ if MUTUAL_METHODS.contains(&method) => {}
        _ => return Err(RpcFault::unknown(method)),
    }
    Ok(())
}

/// Checks the requests inside a result. From revision 2026-07-28 a server sends them there, and a task's
/// state can hold that result.
fn embedded_requests(
    gate: &impl ServerGate,
    holder: &Map<String, Value>,
    sampling: &mut Vec<Operation>,
) -> Result<(), RpcFault> {
    for asked in
        json::typed_member(holder, "inputRequests", Value::as_object)?.into_iter().flat_map(Map::values)
    {
        let asked =
            asked.as_object().ok_or_else(|| Malformed::new("one of its `inputRequests` is not an object"))?;
        let params = json::typed_member(asked, "params", Value::as_object)?.cloned().unwrap_or_default();
        request(gate, json::required_name(asked, "method")?, params, sampling)?;
    }
    json::member(holder, "result")?
        .and_then(Value::as_object)
        .map_or(Ok(()), |inner| embedded_requests(gate, inner, sampling))
}

/// Takes the denied entries out of each list. Returns whether there were any.
fn filter_lists(gate: &impl ServerGate, result: &mut Map<String, Value>) -> Result<bool, Malformed> {
    let mut shortened = skills::filter(gate, result)?;
    for (list, key) in LISTS {
        json::typed_member(result, list, Value::as_array)?;
        let Some(Value::Array(entries)) = result.get_mut(list) else { continue };
        let before = entries.len();
        let verb = ["tool", "prompt"].into_iter().find(|verb| list.strip_suffix('s') == Some(verb));
        entries.retain(|entry| {
            entry.as_object().and_then(|entry| json::required_name(entry, key).ok()).is_some_and(|name| {
                match verb {
                    Some(verb) => listing::is_shown(gate, verb, name, entry),
                    None => is_listed(gate, list, name),
                }
            })
        });
        shortened |= entries.len() < before;
        verb.inspect(|verb| listing::note_end(gate, verb, result));
    }
    Ok(shortened)
}

fn is_listed(gate: &impl ServerGate, list: &str, name: &str) -> bool {
    match list {
        "resources" => normalize_uri(name).is_ok_and(|uri| gate.is_listed(&uri)),
        _ => template_instance(gate, name).is_some(),
    }
}

//! The particulars of OpenAI's APIs for chat, completions, embeddings and responses.

use aee_plan::ModelEndpoint;
use serde_json::{Map, Value};

use super::{ModelApi, TokenCounts, ToolCall, count, items_at, text_at};

const LEAST_MAXIMUM_OF_A_RESPONSE: u64 = 16;
const DEFAULT_MAXIMUM_OF_A_COMPLETION: u64 = 16;

pub struct OpenAi;

impl ModelApi for OpenAi {
    fn token_counts(&self, usage: &Value) -> TokenCounts {
        let cached_in = |key: &str| usage.get(key).map_or(0, |details| count(details, "cached_tokens"));
        TokenCounts {
            cached: cached_in("prompt_tokens_details").max(cached_in("input_tokens_details")),
            input: count(usage, "prompt_tokens").max(count(usage, "input_tokens")),
            output: count(usage, "completion_tokens").max(count(usage, "output_tokens")),
            total: count(usage, "total_tokens"),
        }
    }

    fn tool_calls<'a>(&self, event: &'a Value) -> Vec<ToolCall<'a>> {
        let mut calls = Vec::new();
        for (position, choice) in (0..).zip(items_at(event, "/choices")) {
            calls.extend(calls_in_choice(choice, index_or(choice, "index", position)));
        }
        let output = (0..).zip(items_at(event.get("response").unwrap_or(event), "/output"));
        let streamed = event.get("item").map(|item| (index_or(event, "output_index", 0), item));
        calls.extend(output.chain(streamed).filter_map(|(position, item)| call_in_item(item, position)));
        calls
    }

    fn final_events(&self) -> &'static [&'static str] {
        &["response.completed", "response.incomplete", "response.failed"]
    }

    fn least_maximum(&self, endpoint: &ModelEndpoint, _: &Map<String, Value>) -> u64 {
        if endpoint.path == ["responses"] { LEAST_MAXIMUM_OF_A_RESPONSE } else { 1 }
    }

    fn default_maximum(&self, endpoint: &ModelEndpoint, body: &Map<String, Value>) -> Option<u64> {
        (endpoint.path.ends_with(&["completions"])
            && !endpoint.path.contains(&"chat")
            && !body.contains_key("max_tokens"))
        .then_some(DEFAULT_MAXIMUM_OF_A_COMPLETION)
    }

    fn missing_prefix(&self, _: &ModelEndpoint, base: &[String]) -> Option<&'static str> {
        base.is_empty().then_some("v1")
    }
}

fn index_or(value: &Value, key: &str, position: u64) -> u64 {
    value.get(key).and_then(Value::as_u64).unwrap_or(position)
}

/// Reads one answer of a chat. `function_call` is the form from before there were tools.
fn calls_in_choice(choice: &Value, answer: u64) -> impl Iterator<Item = ToolCall<'_>> {
    let message = choice.get("message").or_else(|| choice.get("delta")).unwrap_or(choice);
    let calls = items_at(message, "/tool_calls").iter().chain(message.get("function_call"));
    (0..).zip(calls).filter_map(move |(position, call)| {
        let name = ["/function/name", "/custom/name", "/name"].iter().find_map(|key| text_at(call, key))?;
        let position = Some((answer, index_or(call, "index", position)));
        Some(ToolCall { name, id: text_at(call, "/id"), position })
    })
}

/// Reads one item of a response. A built-in tool has no name but that in its type, as in `local_shell_call`.
fn call_in_item(item: &Value, position: u64) -> Option<ToolCall<'_>> {
    let kind = text_at(item, "/type")?.strip_suffix("_call")?;
    let id = text_at(item, "/call_id").or_else(|| text_at(item, "/id"));
    Some(ToolCall { name: text_at(item, "/name").unwrap_or(kind), id, position: Some((0, position)) })
}

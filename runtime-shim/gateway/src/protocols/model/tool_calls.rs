//! Collects the names of the tools that a model's reply asks for, and nothing of their arguments.

use memchr::memmem;
use serde_json::Value;

use super::apis::{self, ToolCall};

const MAX_CALLS: usize = 256;
const MAX_NAME_BYTES: usize = 128;
/// A reply without one of these has no call, and is not parsed for one. It may be a long list of embeddings.
const SIGNS_OF_A_CALL: [&str; 4] = ["_call", "tool_use", "functionCall", "toolUse"];

#[derive(Default)]
pub struct ToolCalls(Vec<SeenCall>);

struct SeenCall {
    name: String,
    id: Option<String>,
    position: Option<(u64, u64)>,
}

impl ToolCalls {
    /// Reads a reply that is one JSON value. Gemini's may be a list of what would be its events.
    pub fn read_whole(&mut self, body: &[u8]) {
        if !SIGNS_OF_A_CALL.iter().any(|sign| memmem::find(body, sign.as_bytes()).is_some()) {
            return;
        }
        match serde_json::from_slice(body).unwrap_or_default() {
            Value::Array(events) => {
                for event in &events {
                    self.read_event(event);
                }
            }
            reply => self.read_event(&reply),
        }
    }

    pub fn read_event(&mut self, event: &Value) {
        let found = apis::all().map(|api| api.tool_calls(event)).find(|calls| !calls.is_empty());
        for ToolCall { name, id, position } in found.unwrap_or_default() {
            let name = bounded(name);
            let id = id.filter(|id| !id.is_empty()).map(bounded);
            // A stream may name one call in several events.
            let is_same = |seen: &SeenCall| match id {
                Some(id) => seen.name == name && seen.id.as_deref() == Some(id),
                None => seen.name == name && position.is_some() && seen.position == position,
            };
            if !name.is_empty() && self.0.len() < MAX_CALLS && !self.0.iter().any(is_same) {
                self.0.push(SeenCall { name: name.to_owned(), id: id.map(str::to_owned), position });
            }
        }
    }

    pub fn into_names(self) -> Vec<String> {
        self.0.into_iter().map(|call| call.name).collect()
    }
}

/// Returns as much of a name as is recorded.
pub fn bounded(name: &str) -> &str {
    name.get(..name.floor_char_boundary(MAX_NAME_BYTES)).unwrap_or_default()
}

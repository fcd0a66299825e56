//! Reads how many tokens a reply says that it took.

use serde::Deserialize;
use serde_json::Value;

use super::apis::{self, TokenCounts};

/// The tokens that a reply has reported. The counts in a stream only grow, so each is the highest seen.
#[derive(Default)]
pub struct Usage {
    pub input: u64,
    pub output: u64,
    /// Some providers count thinking only here.
    pub total: u64,
    /// Nothing more will be added.
    pub is_final: bool,
    /// The stream has had an error in place of the rest of its answer.
    pub failure: Option<StreamFailure>,
    /// The size of the text in the stream's deltas.
    pub written_bytes: u64,
}

#[derive(Clone, Copy)]
pub enum StreamFailure {
    /// The provider turned the request away, as it does with status 429 or 529.
    Busy,
    Other,
}

/// The keys under which a delta has the model's own output.
const OUTPUT_KEYS: [&str; 9] = [
    "arguments",
    "content",
    "delta",
    "partial_json",
    "reasoning",
    "reasoning_content",
    "refusal",
    "text",
    "thinking",
];

/// The parts of a reply or an event that bear on its usage. The rest, which may be large, is skipped.
#[derive(Deserialize)]
struct UsageEnvelope {
    #[serde(rename = "type")]
    kind: Option<String>,
    usage: Option<Value>,
    choices: Option<Vec<serde::de::IgnoredAny>>,
    message: Option<NestedUsage>,
    response: Option<NestedUsage>,
}

#[derive(Deserialize)]
struct NestedUsage {
    usage: Option<Value>,
}

impl Usage {
    pub fn read_whole(&mut self, body: &[u8]) {
        self.read_counts(body);
        self.is_final = self.input + self.output + self.total > 0;
    }

    /// Reads one event. Returns whether it is the one that a chat stream has only when usage was asked for.
    pub fn read_event(&mut self, data: &[u8]) -> bool {
        if let Ok(event) = serde_json::from_slice::<Value>(data) {
            // An answer that goes on after an error is counted as if there had been none.
            let written = ["delta", "choices"]
                .iter()
                .map(|key| event.get(key).map_or(0, |part| text_bytes(key, part)))
                .sum();
            self.failure = failure(&event).or(self.failure.filter(|_| written == 0));
            self.written_bytes = self.written_bytes.saturating_add(written);
        }
        self.read_counts(data)
    }

    fn read_counts(&mut self, data: &[u8]) -> bool {
        if data.trim_ascii() == b"[DONE]" {
            self.is_final |= self.output + self.total > 0;
        }
        let envelope = memchr::memmem::find(data, b"\"usage\"")
            .and_then(|_| serde_json::from_slice::<UsageEnvelope>(data).ok());
        let Some(UsageEnvelope { kind, usage, choices, message, response }) = envelope else { return false };
        let Some(usage) = usage.or_else(|| message.or(response)?.usage) else { return false };
        // A reply that took several passes lists each.
        let passes =
            usage.get("iterations").and_then(Value::as_array).into_iter().flatten().map(apis::token_counts);
        let summed =
            passes.fold(0, |sum: u64, TokenCounts { input, output, .. }| sum.saturating_add(input + output));
        let TokenCounts { input, output, total } = apis::token_counts(&usage);
        self.input = self.input.max(input);
        self.output = self.output.max(output);
        self.total = self.total.max(total).max(summed);
        let is_added = choices.is_some_and(|choices| choices.is_empty());
        let is_last =
            apis::all().any(|api| api.final_events().contains(&kind.as_deref().unwrap_or_default()));
        self.is_final |= (is_added || is_last) && output + total > 0;
        is_added
    }
}

fn failure(event: &Value) -> Option<StreamFailure> {
    let nested =
        event.get("error").or_else(|| event.pointer("/response/error")).filter(|error| !error.is_null());
    let error = nested
        .or_else(|| Some(event).filter(|event| event.get("type").is_some_and(|kind| kind == "error")))?;
    let says_busy = |key: &&str| {
        let name = error.get(key).map(Value::to_string).unwrap_or_default();
        ["overloaded", "rate_limit", "slow_down", "429", "503", "529"].iter().any(|word| name.contains(word))
    };
    Some(if ["type", "code"].iter().any(says_busy) { StreamFailure::Busy } else { StreamFailure::Other })
}

/// Returns the size of the model's own output in `value`, which stands under `key`.
fn text_bytes(key: &str, value: &Value) -> u64 {
    match value {
        Value::String(text) if OUTPUT_KEYS.contains(&key) => text.len() as u64,
        Value::Array(items) => items.iter().map(|item| text_bytes(key, item)).sum(),
        Value::Object(fields) => fields.iter().map(|(key, field)| text_bytes(key, field)).sum(),
        _ => 0,
    }
}

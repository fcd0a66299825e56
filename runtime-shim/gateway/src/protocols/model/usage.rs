//! Reads how many tokens a reply says that it took.

use http::HeaderMap;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::apis::{self, TokenCounts};
use super::tool_calls::ToolCalls;

/// The tokens that a reply has reported. The counts in a stream only grow, so each is the highest seen.
#[derive(Default)]
pub struct Usage {
    pub counts: TokenCounts,
    /// How many events the stream has had.
    pub events: u64,
    /// Nothing more will be added.
    pub is_final: bool,
    /// The stream has had an error in place of the rest of its answer.
    pub failure: Option<StreamFailure>,
    /// The size of the text in the stream's deltas.
    pub written_bytes: u64,
    /// The tools that the reply asks for, if those are to be collected.
    pub tool_calls: Option<ToolCalls>,
    /// One of Gemini's answers has ended, or its prompt was blocked.
    has_finished: bool,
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

/// An event without one of these says nothing of its usage, and is not parsed for that.
const SIGNS_OF_USAGE: [&str; 3] = ["\"usage", "\"finishReason\"", "\"amazon-bedrock-invocationMetrics\""];

/// The parts of a reply or an event that bear on its usage. The rest, which may be large, is skipped.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct UsageEnvelope {
    #[serde(rename = "type")]
    kind: Option<String>,
    usage: Option<Value>,
    usage_metadata: Option<Value>,
    /// This ends the stream of Bedrock's `invoke`, as `metrics` ends that of its `converse`.
    #[serde(rename = "amazon-bedrock-invocationMetrics")]
    invocation_metrics: Option<Value>,
    metrics: Option<IgnoredAny>,
    choices: Option<Vec<IgnoredAny>>,
    candidates: Option<Vec<Ending>>,
    prompt_feedback: Option<Ending>,
    message: Option<Box<Self>>,
    response: Option<Box<Self>>,
}

/// One of Gemini's answers, or its verdict on the prompt.
#[derive(Deserialize)]
struct Ending {
    #[serde(rename = "finishReason", alias = "blockReason")]
    reason: Option<IgnoredAny>,
}

impl Usage {
    pub fn read_headers(&mut self, headers: &HeaderMap) {
        self.counts =
            apis::all().map(|api| api.header_counts(headers)).fold(self.counts, TokenCounts::highest);
    }

    pub fn read_whole(&mut self, body: &[u8]) {
        if let Some(calls) = &mut self.tool_calls {
            calls.read_whole(body);
        }
        // Without `alt=sse`, Gemini streams one list of what would be its events.
        if body.trim_ascii_start().starts_with(b"[") {
            for event in serde_json::from_slice::<Vec<UsageEnvelope>>(body).unwrap_or_default() {
                self.read_envelope(event);
            }
        } else {
            self.read_counts(body);
        }
        self.is_final = self.counts.sum() > 0;
    }

    /// Reads one event. Returns whether it is the one that a chat stream has only when usage was asked for.
    pub fn read_event(&mut self, data: &[u8]) -> bool {
        self.events += 1;
        if let Ok(event) = serde_json::from_slice::<Value>(data) {
            if let Some(calls) = &mut self.tool_calls {
                calls.read_event(&event);
            }
            // An answer that goes on after an error is counted as if there had been none.
            let parts = ["delta", "choices", "candidates"].map(|key| (key, event.get(key)));
            let parts = parts.into_iter().chain([("candidates", event.pointer("/response/candidates"))]);
            let written = parts.map(|(key, part)| part.map_or(0, |part| text_bytes(key, part))).sum();
            self.failure = failure(&event).or(self.failure.filter(|_| written == 0));
            self.written_bytes = self.written_bytes.saturating_add(written);
        }
        self.read_counts(data)
    }

    fn read_counts(&mut self, data: &[u8]) -> bool {
        if data.trim_ascii() == b"[DONE]" {
            self.is_final |= self.counts.output + self.counts.total > 0;
        }
        SIGNS_OF_USAGE.iter().any(|sign| memchr::memmem::find(data, sign.as_bytes()).is_some())
            && serde_json::from_slice(data).is_ok_and(|envelope| self.read_envelope(envelope))
    }

    fn read_envelope(&mut self, mut envelope: UsageEnvelope) -> bool {
        let is_added = envelope.choices.as_ref().is_some_and(Vec::is_empty);
        let kind = envelope.kind.as_deref().unwrap_or_default();
        let is_last = apis::all().any(|api| api.final_events().contains(&kind))
            || envelope.invocation_metrics.is_some()
            || envelope.metrics.is_some();
        let nested = envelope.message.take().or(envelope.response.take()).map(|nested| *nested);
        let mut found = None;
        for part in [envelope].into_iter().chain(nested) {
            let mut endings = part.candidates.iter().flatten().chain(&part.prompt_feedback);
            self.has_finished |= endings.any(|ending| ending.reason.is_some());
            found = found.or(part.invocation_metrics).or(part.usage).or(part.usage_metadata);
        }
        let Some(usage) = found else { return false };
        // A reply that took several passes lists each.
        let passes =
            usage.get("iterations").and_then(Value::as_array).into_iter().flatten().map(apis::token_counts);
        let summed = passes.fold(TokenCounts::default(), |sum, pass| TokenCounts {
            total: sum.total.saturating_add(pass.input + pass.output),
            cached: sum.cached.saturating_add(pass.cached),
            ..sum
        });
        let counts = apis::token_counts(&usage);
        self.counts = self.counts.highest(counts).highest(summed);
        self.is_final |= (is_added || is_last || self.has_finished) && counts.output + counts.total > 0;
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

//! What differs between the styles of model API. Their endpoints are in the table of `aee-vocabulary`.
//!
//! Servers mix the styles, so a reply is read in every style and the highest counts are taken.

mod anthropic;
mod azure;
mod bedrock;
mod gemini;
mod openai;

use aee_plan::{ModelApiKind, ModelEndpoint};
use http::{HeaderMap, HeaderName};
use serde_json::{Map, Value};

use crate::json;
use crate::refusal::Malformed;

pub trait ModelApi: Sync {
    /// Reads the `usage` object of a reply or an event. A count that it lacks is 0.
    fn token_counts(&self, usage: &Value) -> TokenCounts;

    /// Reads the counts that a reply has in its headers.
    fn header_counts(&self, _headers: &HeaderMap) -> TokenCounts {
        TokenCounts::default()
    }

    /// Returns the calls of tools in a reply or an event. A style that is another's with a new path needs none.
    fn tool_calls<'a>(&self, _event: &'a Value) -> Vec<ToolCall<'a>> {
        Vec::new()
    }

    /// Returns the types of the events that bring a stream's last counts.
    fn final_events(&self) -> &'static [&'static str] {
        &[]
    }

    /// Gives the keys that we read the spelling in which we look them up, where the provider takes several.
    fn respell(&self, _body: &mut Map<String, Value>) -> Result<(), Malformed> {
        Ok(())
    }

    /// Returns the model that a body asks for, at an endpoint whose path names none.
    fn model_in_body<'a>(&self, body: &'a Map<String, Value>) -> Result<&'a str, Malformed> {
        json::required_name(body, "model")
    }

    /// Returns a model's name as a rule has it, given as a body has it.
    fn bare_name<'a>(&self, model: &'a str) -> &'a str {
        model
    }

    /// Makes a body ask for another model.
    fn rename(&self, endpoint: &ModelEndpoint, body: &mut Map<String, Value>, model: &str) {
        if !endpoint.has_model_in_path() || body.contains_key("model") {
            body.insert("model".to_owned(), model.into());
        }
    }

    /// Returns the key under which a maximum can be added to a request that has none.
    fn key_to_add(&self, endpoint: &ModelEndpoint) -> Option<&'static str> {
        endpoint.maxima.first().copied()
    }

    /// Returns the lowest maximum on its output that the provider accepts for this request.
    fn least_maximum(&self, _endpoint: &ModelEndpoint, _body: &Map<String, Value>) -> u64 {
        1
    }

    /// Returns the maximum that the provider applies by itself to this request, if it has a rule for that.
    fn default_maximum(&self, _endpoint: &ModelEndpoint, _body: &Map<String, Value>) -> Option<u64> {
        None
    }

    /// Returns what goes between a route's URL, whose path is `base`, and the endpoint's path.
    fn missing_prefix(&self, endpoint: &ModelEndpoint, base: &[String]) -> Option<&'static str>;

    /// Returns the header in which it takes a key, if that is not `Authorization`.
    fn key_header(&self) -> Option<HeaderName> {
        None
    }

    /// Returns its own headers that a routed request keeps.
    fn routed_headers(&self) -> &'static [&'static str] {
        &[]
    }

    /// Returns the query parameters that a routed request keeps.
    fn routed_parameters(&self) -> &'static [&'static str] {
        &["beta"]
    }
}

/// A model's call of a tool, as one event shows it.
pub struct ToolCall<'a> {
    pub name: &'a str,
    pub id: Option<&'a str>,
    /// The number of the answer, and that of the call in it, where a stream may repeat a call without its ID.
    pub position: Option<(u64, u64)>,
}

impl<'a> ToolCall<'a> {
    /// Reads an object that has the tool's `name`, and perhaps the call's ID under `id_key`.
    fn read(call: &'a Value, id_key: &str) -> Option<Self> {
        Some(Self {
            name: text_at(call, "/name")?,
            id: call.get(id_key).and_then(Value::as_str),
            position: None,
        })
    }
}

#[derive(Clone, Copy, Default)]
pub struct TokenCounts {
    pub input: u64,
    /// The part of `input` that was read from the provider's cache.
    pub cached: u64,
    pub output: u64,
    /// Some providers count thinking only here.
    pub total: u64,
}

impl TokenCounts {
    /// Returns the higher of each count.
    pub fn highest(self, other: Self) -> Self {
        Self {
            input: self.input.max(other.input),
            cached: self.cached.max(other.cached),
            output: self.output.max(other.output),
            total: self.total.max(other.total),
        }
    }

    /// Returns all the tokens that these counts stand for.
    pub fn sum(self) -> u64 {
        self.total.max(self.input + self.output)
    }
}

pub fn for_kind(kind: ModelApiKind) -> &'static dyn ModelApi {
    match kind {
        ModelApiKind::OpenAi => &openai::OpenAi,
        ModelApiKind::Azure => &azure::Azure,
        ModelApiKind::Anthropic => &anthropic::Anthropic,
        ModelApiKind::Gemini | ModelApiKind::CodeAssist => &gemini::Gemini,
        ModelApiKind::Bedrock => &bedrock::Bedrock,
    }
}

pub fn all() -> impl Iterator<Item = &'static dyn ModelApi> {
    ModelApiKind::ALL.iter().copied().map(for_kind)
}

/// Returns the highest counts that any style finds in `usage`.
pub fn token_counts(usage: &Value) -> TokenCounts {
    all().map(|api| api.token_counts(usage)).fold(TokenCounts::default(), TokenCounts::highest)
}

/// Reads one count. It is held to 32 bits, so that sums of a server's numbers cannot overflow.
fn count(usage: &Value, key: &str) -> u64 {
    usage.get(key).and_then(Value::as_f64).map_or(0, |count| u64::from(count as u32))
}

fn text_at<'a>(value: &'a Value, pointer: &str) -> Option<&'a str> {
    value.pointer(pointer)?.as_str()
}

/// Returns the items of the list at `pointer`, or none if there is no list.
fn items_at<'a>(value: &'a Value, pointer: &str) -> &'a [Value] {
    value.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

//! What differs between the styles of model API. Their endpoints are in the table of `aee-vocabulary`.
//!
//! Servers mix the styles, so a reply is read in every style and the highest counts are taken.

mod anthropic;
mod openai;

use aee_plan::{ModelApiKind, ModelEndpoint};
use http::HeaderName;
use serde_json::{Map, Value};

pub trait ModelApi: Sync {
    /// Reads the `usage` object of a reply or an event. A count that it lacks is 0.
    fn token_counts(&self, usage: &Value) -> TokenCounts;

    /// Returns the types of the events that bring a stream's last counts.
    fn final_events(&self) -> &'static [&'static str];

    /// Returns the lowest maximum on its output that the provider accepts for this request.
    fn least_maximum(&self, endpoint: &ModelEndpoint, body: &Map<String, Value>) -> u64;

    /// Returns the maximum that the provider applies by itself to this request, if it has a rule for that.
    fn default_maximum(&self, _endpoint: &ModelEndpoint, _body: &Map<String, Value>) -> Option<u64> {
        None
    }

    /// Whether its SDKs add `/v1` to the URL that they are given. The others expect it there.
    fn adds_version(&self) -> bool;

    /// Returns the header in which it takes a key, if that is not `Authorization`.
    fn key_header(&self) -> Option<HeaderName> {
        None
    }

    /// Returns its own headers that a routed request keeps.
    fn routed_headers(&self) -> &'static [&'static str] {
        &[]
    }
}

#[derive(Clone, Copy, Default)]
pub struct TokenCounts {
    pub input: u64,
    pub output: u64,
    pub total: u64,
}

pub fn for_kind(kind: ModelApiKind) -> &'static dyn ModelApi {
    match kind {
        ModelApiKind::OpenAi => &openai::OpenAi,
        ModelApiKind::Anthropic => &anthropic::Anthropic,
    }
}

pub fn all() -> impl Iterator<Item = &'static dyn ModelApi> {
    ModelApiKind::ALL.iter().copied().map(for_kind)
}

/// Returns the highest counts that any style finds in `usage`.
pub fn token_counts(usage: &Value) -> TokenCounts {
    all().map(|api| api.token_counts(usage)).fold(TokenCounts::default(), |most, counts| TokenCounts {
        input: most.input.max(counts.input),
        output: most.output.max(counts.output),
        total: most.total.max(counts.total),
    })
}

/// Reads one count. It is held to 32 bits, so that sums of a server's numbers cannot overflow.
fn count(usage: &Value, key: &str) -> u64 {
    usage.get(key).and_then(Value::as_f64).map_or(0, |count| u64::from(count as u32))
}

//! The particulars of OpenAI's APIs for chat, completions, embeddings and responses.

use aee_plan::ModelEndpoint;
use serde_json::{Map, Value};

use super::{ModelApi, TokenCounts, count};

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

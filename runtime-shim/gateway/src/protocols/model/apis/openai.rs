//! The particulars of OpenAI's APIs for chat, completions, embeddings and responses.

use aee_plan::ModelEndpoint;
use serde_json::{Map, Value};

use super::{ModelApi, TokenCounts, count};

const LEAST_MAXIMUM_OF_A_RESPONSE: u64 = 16;
const DEFAULT_MAXIMUM_OF_A_COMPLETION: u64 = 16;

pub struct OpenAi;

impl ModelApi for OpenAi {
    fn token_counts(&self, usage: &Value) -> TokenCounts {
        TokenCounts {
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
        (endpoint.path == ["completions"] && !body.contains_key("max_tokens"))
            .then_some(DEFAULT_MAXIMUM_OF_A_COMPLETION)
    }

    fn adds_version(&self) -> bool {
        false
    }
}

//! The particulars of Anthropic's Messages API.

use aee_plan::ModelEndpoint;
use http::HeaderName;
use serde_json::{Map, Value};

use super::{ModelApi, TokenCounts, count};

pub struct Anthropic;

impl ModelApi for Anthropic {
    fn token_counts(&self, usage: &Value) -> TokenCounts {
        let inputs = ["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"];
        TokenCounts {
            input: inputs.iter().map(|key| count(usage, key)).sum(),
            output: count(usage, "output_tokens"),
            total: 0,
        }
    }

    fn final_events(&self) -> &'static [&'static str] {
        &["message_delta"]
    }

    /// The maximum must be above the budget for thinking.
    fn least_maximum(&self, _: &ModelEndpoint, body: &Map<String, Value>) -> u64 {
        let budget = body.get("thinking").and_then(|thinking| thinking.get("budget_tokens")?.as_u64());
        budget.unwrap_or(0).saturating_add(1)
    }

    fn adds_version(&self) -> bool {
        true
    }

    fn key_header(&self) -> Option<HeaderName> {
        Some(HeaderName::from_static("x-api-key"))
    }

    fn routed_headers(&self) -> &'static [&'static str] {
        &["anthropic-beta", "anthropic-version"]
    }
}

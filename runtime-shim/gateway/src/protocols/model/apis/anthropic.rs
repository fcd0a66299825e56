//! The particulars of Anthropic's Messages API.

use aee_plan::ModelEndpoint;
use http::HeaderName;
use serde_json::{Map, Value};

use super::{ModelApi, TokenCounts, ToolCall, count, items_at, text_at};

pub struct Anthropic;

impl ModelApi for Anthropic {
    fn token_counts(&self, usage: &Value) -> TokenCounts {
        let inputs = ["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"];
        TokenCounts {
            input: inputs.iter().map(|key| count(usage, key)).sum(),
            cached: count(usage, "cache_read_input_tokens"),
            output: count(usage, "output_tokens"),
            total: 0,
        }
    }

    /// The provider's own tools have types such as `server_tool_use`.
    fn tool_calls<'a>(&self, event: &'a Value) -> Vec<ToolCall<'a>> {
        let blocks = items_at(event, "/content").iter().chain(items_at(event, "/message/content"));
        blocks
            .chain(event.get("content_block"))
            .filter(|block| text_at(block, "/type").is_some_and(|kind| kind.ends_with("tool_use")))
            .filter_map(|block| ToolCall::read(block, "id"))
            .collect()
    }

    fn final_events(&self) -> &'static [&'static str] {
        &["message_delta"]
    }

    /// The maximum must be above the budget for thinking.
    fn least_maximum(&self, _: &ModelEndpoint, body: &Map<String, Value>) -> u64 {
        let budget = body.get("thinking").and_then(|thinking| thinking.get("budget_tokens")?.as_u64());
        budget.unwrap_or(0).saturating_add(1)
    }

    /// Its SDKs add `/v1` to the URL that they are given. On Vertex, the version comes before the project.
    fn missing_prefix(&self, endpoint: &ModelEndpoint, base: &[String]) -> Option<&'static str> {
        let is_on_vertex = endpoint.path.first() == Some(&"publishers");
        base.last().is_none_or(|last| last != "v1" && !is_on_vertex).then_some("v1")
    }

    fn key_header(&self) -> Option<HeaderName> {
        Some(HeaderName::from_static("x-api-key"))
    }

    fn routed_headers(&self) -> &'static [&'static str] {
        &["anthropic-beta", "anthropic-version"]
    }
}

//! The particulars of Amazon Bedrock's `invoke` and `converse`.

use aee_plan::ModelEndpoint;
use http::HeaderMap;
use serde_json::Value;

use super::{ModelApi, TokenCounts, ToolCall, count, items_at};

pub struct Bedrock;

impl ModelApi for Bedrock {
    /// Reads the usage of a `converse`, or the metrics that end the stream of an `invoke`.
    fn token_counts(&self, usage: &Value) -> TokenCounts {
        let either =
            |name: &str| count(usage, &format!("{name}s")).max(count(usage, &format!("{name}Count")));
        let cached = either("cacheReadInputToken");
        TokenCounts {
            input: either("inputToken") + either("cacheWriteInputToken") + cached,
            cached,
            output: either("outputToken"),
            total: count(usage, "totalTokens"),
        }
    }

    /// Reads a `converse`, or an `invoke` of Amazon's own models, whose events have one more level.
    fn tool_calls<'a>(&self, event: &'a Value) -> Vec<ToolCall<'a>> {
        let started = event.get("contentBlockStart").unwrap_or(event).get("start");
        let blocks = items_at(event, "/output/message/content").iter().chain(started);
        blocks.filter_map(|block| ToolCall::read(block.get("toolUse")?, "toolUseId")).collect()
    }

    fn header_counts(&self, headers: &HeaderMap) -> TokenCounts {
        let read = |name: &str| {
            let value = headers.get(format!("x-amzn-bedrock-{name}-token-count"));
            value.and_then(|value| value.to_str().ok()?.parse::<u32>().ok()).map_or(0, u64::from)
        };
        let cached = read("cache-read-input");
        let input = read("input") + read("cache-write-input") + cached;
        TokenCounts { input, cached, output: read("output"), total: 0 }
    }

    /// The body of an `invoke` does not say which maker's form it has, and a key of another is refused.
    fn key_to_add(&self, endpoint: &ModelEndpoint) -> Option<&'static str> {
        if let [only] = endpoint.maxima { Some(only) } else { None }
    }

    fn missing_prefix(&self, _: &ModelEndpoint, _: &[String]) -> Option<&'static str> {
        None
    }
}

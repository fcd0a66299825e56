//! The particulars of Azure's deployments, which are OpenAI's API with the model named in the path.

use aee_plan::ModelEndpoint;
use http::HeaderName;
use serde_json::{Map, Value};

use super::openai::OpenAi;
use super::{ModelApi, TokenCounts};

pub struct Azure;

impl ModelApi for Azure {
    fn token_counts(&self, usage: &Value) -> TokenCounts {
        OpenAi.token_counts(usage)
    }

    fn default_maximum(&self, endpoint: &ModelEndpoint, body: &Map<String, Value>) -> Option<u64> {
        OpenAi.default_maximum(endpoint, body)
    }

    fn missing_prefix(&self, _: &ModelEndpoint, base: &[String]) -> Option<&'static str> {
        base.is_empty().then_some("openai")
    }

    fn key_header(&self) -> Option<HeaderName> {
        Some(HeaderName::from_static("api-key"))
    }

    fn routed_parameters(&self) -> &'static [&'static str] {
        &["api-version"]
    }
}

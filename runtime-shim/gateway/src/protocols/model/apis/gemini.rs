//! The particulars of Gemini's API, as Google serves it directly, on Vertex and through Code Assist.

use aee_plan::{ModelApiKind, ModelEndpoint};
use http::HeaderName;
use serde_json::{Map, Value};

use super::{ModelApi, TokenCounts, ToolCall, count, items_at};
use crate::json;
use crate::refusal::Malformed;

/// A body may name a model as a resource, with this before its name.
const RESOURCE_PREFIX: &str = "models/";
/// These keys hold requests inside a request.
const INNER_REQUESTS: [&str; 3] = ["request", "requests", "generateContentRequest"];

pub struct Gemini;

impl ModelApi for Gemini {
    fn token_counts(&self, usage: &Value) -> TokenCounts {
        let sum = |keys: &[&str]| keys.iter().map(|key| count(usage, key)).sum();
        TokenCounts {
            input: sum(&["promptTokenCount", "toolUsePromptTokenCount"]),
            cached: count(usage, "cachedContentTokenCount"),
            output: sum(&["candidatesTokenCount", "responseTokenCount", "thoughtsTokenCount"]),
            total: count(usage, "totalTokenCount"),
        }
    }

    fn tool_calls<'a>(&self, event: &'a Value) -> Vec<ToolCall<'a>> {
        let answers = items_at(event.get("response").unwrap_or(event), "/candidates");
        let parts = answers.iter().flat_map(|answer| items_at(answer, "/content/parts"));
        parts.filter_map(|part| ToolCall::read(part.get("functionCall")?, "id")).collect()
    }

    /// Protobuf's JSON takes each key in snake case too, and some clients mix the two.
    fn respell(&self, body: &mut Map<String, Value>) -> Result<(), Malformed> {
        respell_key(body, "generation_config", "generationConfig")?;
        respell_key(body, "generate_content_request", "generateContentRequest")?;
        if let Some(Value::Object(settings)) = body.get_mut("generationConfig") {
            respell_key(settings, "max_output_tokens", "maxOutputTokens")?;
            respell_key(settings, "candidate_count", "candidateCount")?;
        }
        match body.get_mut("request") {
            Some(Value::Object(request)) => self.respell(request),
            _ => Ok(()),
        }
    }

    /// Code Assist's `countTokens` has it inside the envelope.
    fn model_in_body<'a>(&self, body: &'a Map<String, Value>) -> Result<&'a str, Malformed> {
        match json::typed_member(body, "request", Value::as_object)? {
            Some(request) if json::member(body, "model")?.is_none() => json::required_name(request, "model"),
            _ => json::required_name(body, "model"),
        }
    }

    fn bare_name<'a>(&self, model: &'a str) -> &'a str {
        model.strip_prefix(RESOURCE_PREFIX).unwrap_or(model)
    }

    fn rename(&self, _: &ModelEndpoint, body: &mut Map<String, Value>, model: &str) {
        for (key, value) in body {
            match value {
                Value::String(name) if key == "model" => {
                    let prefix = if name.starts_with(RESOURCE_PREFIX) { RESOURCE_PREFIX } else { "" };
                    *name = format!("{prefix}{model}");
                }
                _ if INNER_REQUESTS.contains(&key.as_str()) => rename_inner(value, model),
                _ => {}
            }
        }
    }

    fn missing_prefix(&self, endpoint: &ModelEndpoint, base: &[String]) -> Option<&'static str> {
        let version = if endpoint.path.first() == Some(&"publishers") { "v1" } else { "v1beta" };
        (base.is_empty() && endpoint.api != ModelApiKind::CodeAssist).then_some(version)
    }

    fn key_header(&self) -> Option<HeaderName> {
        Some(HeaderName::from_static("x-goog-api-key"))
    }

    fn routed_parameters(&self) -> &'static [&'static str] {
        &["alt"]
    }
}

fn rename_inner(requests: &mut Value, model: &str) {
    if let Some(list) = requests.as_array_mut() {
        for request in list {
            rename_inner(request, model);
        }
    } else if let Some(name) = requests.get_mut("model") {
        *name = format!("{RESOURCE_PREFIX}{model}").into();
    }
}

fn respell_key(map: &mut Map<String, Value>, snake: &str, camel: &str) -> Result<(), Malformed> {
    match map.remove(snake).and_then(|value| map.insert(camel.to_owned(), value)) {
        Some(_) => Err(Malformed::new(format!("it has both `{camel}` and `{snake}`"))),
        None => Ok(()),
    }
}

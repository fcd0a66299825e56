//! Works out what one inference request could cost, and how it is changed on its way.

use aee_plan::{ModelEndpoint, ModelWork};
use bytes::Bytes;
use serde_json::{Map, Value};

use super::apis;
use crate::json;
use crate::refusal::Malformed;

const MAX_MODELS: usize = 16;
/// An image costs about as much as this much text, however many bytes it has.
const ATTACHMENT_BYTES: usize = 12_000;

/// Returns the most output tokens over all of the request's prompts, choices and fallbacks, or `None` if it
/// sets no bound.
fn max_output(endpoint: &ModelEndpoint, body: &Map<String, Value>) -> Result<Option<u64>, Malformed> {
    if matches!(endpoint.work, ModelWork::Embedding | ModelWork::Count) {
        return Ok(Some(0));
    }
    let Some(own) = highest(body, endpoint.maxima)? else { return Ok(None) };
    let mut most = own;
    for fallback in json::member(body, "fallbacks")?.and_then(Value::as_array).into_iter().flatten() {
        let its = fallback.as_object().map(|fallback| highest(fallback, endpoint.maxima)).transpose()?;
        most = most.saturating_add(its.flatten().unwrap_or(own));
    }
    Ok(Some(most.saturating_mul(choices(body)?)))
}

/// Returns the bytes of the body's images and files in Base64, beyond what each is taken to cost.
fn surplus_of_attachments(body: &Map<String, Value>) -> usize {
    let is_base64 =
        |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte));
    let mut waiting = Vec::from_iter(body.iter().map(|(key, value)| (key.as_str(), value)));
    let mut surplus = 0;
    while let Some((key, value)) = waiting.pop() {
        match value {
            Value::Object(fields) => waiting.extend(fields.iter().map(|(key, value)| (key.as_str(), value))),
            Value::Array(items) => waiting.extend(items.iter().map(|item| (key, item))),
            Value::String(text) if ["data", "file_data", "image_url", "url"].contains(&key) => {
                let encoded = text.split_once(";base64,").map_or(text.as_str(), |(_, encoded)| encoded);
                surplus +=
                    if is_base64(encoded) { encoded.len().saturating_sub(ATTACHMENT_BYTES) } else { 0 };
            }
            _ => {}
        }
    }
    surplus
}

/// Returns how many answers the request asks each model for.
fn choices(body: &Map<String, Value>) -> Result<u64, Malformed> {
    // A list of numbers is one prompt, in tokens.
    let prompts = json::member(body, "prompt")?.and_then(Value::as_array).into_iter().flatten();
    let prompts = prompts.filter(|prompt| !prompt.is_number()).count().max(1) as u64;
    Ok(prompts.saturating_mul(highest(body, &["n", "best_of"])?.unwrap_or(1)))
}

/// Returns the highest number under these keys. It is also `None` if one of them is below 1, which local
/// servers take for no limit.
fn highest(body: &Map<String, Value>, keys: &[&str]) -> Result<Option<u64>, Malformed> {
    let given = keys.iter().filter_map(|key| json::typed_member(body, key, Value::as_i64).transpose());
    let given = given.collect::<Result<Vec<_>, _>>()?;
    Ok(given.iter().max().filter(|_| given.iter().all(|most| *most > 0)).map(|most| most.unsigned_abs()))
}

/// What the budget and the routes need to know of one inference request.
pub struct InferenceCall {
    pub(super) endpoint: &'static ModelEndpoint,
    /// The model that is asked for, and then any others that the body names.
    pub(super) models: Vec<String>,
    /// The request's size, in which an attachment counts as a few pages of text.
    pub(super) bytes: usize,
    pub(super) streams: bool,
    /// What the API takes for the maximum that the request leaves out, if it has a rule for that.
    pub(super) default_maximum: Option<u64>,
    pub(super) max_output: Option<u64>,
    /// How many answers it may have written, over its prompts, choices and fallbacks.
    pub(super) answers: u64,
    /// The provider refuses a lower maximum than this.
    pub(super) least_maximum: u64,
    /// We ask for the stream's usage, which the client did not.
    pub(super) adds_usage: bool,
}

impl InferenceCall {
    pub(super) fn new(
        body: &Map<String, Value>,
        others: Vec<String>,
        bytes: usize,
        endpoint: &'static ModelEndpoint,
        has_token_limit: bool,
    ) -> Result<Self, Malformed> {
        let mut models = vec![json::required_name(body, "model")?.to_owned()];
        for other in others {
            if !models.contains(&other) {
                models.push(other);
            }
            if models.len() > MAX_MODELS {
                return Err(Malformed::new(format!("it names over {MAX_MODELS} models")));
            }
        }
        let streams = json::typed_member(body, "stream", Value::as_bool)? == Some(true);
        let options = json::typed_member(body, "stream_options", Value::as_object)?;
        let reports = options
            .map(|options| json::typed_member(options, "include_usage", Value::as_bool))
            .transpose()?;
        let adds_usage =
            has_token_limit && streams && endpoint.work == ModelWork::Chat && reports != Some(Some(true));
        let fallbacks = json::member(body, "fallbacks")?.and_then(Value::as_array).map_or(0, Vec::len);
        let answers = choices(body)?.saturating_mul(1 + fallbacks as u64);
        let least_maximum = apis::all().map(|api| api.least_maximum(endpoint, body)).max().unwrap_or(1);
        let max_output = max_output(endpoint, body)?;
        let default_maximum = apis::for_kind(endpoint.api).default_maximum(endpoint, body);
        let bytes = bytes.saturating_sub(surplus_of_attachments(body));
        Ok(Self {
            endpoint,
            models,
            bytes,
            streams,
            default_maximum,
            max_output,
            answers,
            least_maximum,
            adds_usage,
        })
    }

    pub fn sets_no_maximum(&self) -> bool {
        self.max_output.is_none()
    }

    /// Returns what to send in place of the client's `body`, if that differs.
    pub fn rewritten(&self, body: &Value, model: Option<&str>) -> Option<Bytes> {
        let mut body = body.as_object().filter(|_| model.is_some() || self.adds_usage)?.clone();
        body.extend(model.map(|model| ("model".to_owned(), model.into())));
        if self.adds_usage {
            let mut options =
                body.get("stream_options").and_then(Value::as_object).cloned().unwrap_or_default();
            options.insert("include_usage".to_owned(), true.into());
            body.insert("stream_options".to_owned(), options.into());
        }
        Some(Value::from(body).to_string().into())
    }
}

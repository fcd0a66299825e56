//! Works out what one inference request could cost, and how it is changed on its way.

use aee_plan::{ModelApiKind, ModelEndpoint, ModelWork};
use bytes::Bytes;
use serde_json::{Map, Value};

use super::apis::{self, ModelApi};
use super::reach::Reach;
use super::settings::highest;
use super::target::InferenceTarget;
use super::token_lists::TokenLists;
use crate::json;
use crate::refusal::Malformed;

/// These keys say how many answers are written to each prompt.
const CHOICE_KEYS: [&str; 4] =
    ["n", "best_of", "generationConfig.candidateCount", "request.generationConfig.candidateCount"];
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
    for fallback in fallbacks(body)? {
        let its = fallback.as_object().map(|fallback| highest(fallback, endpoint.maxima)).transpose()?;
        most = most.saturating_add(its.flatten().unwrap_or(own));
    }
    Ok(Some(most.saturating_mul(choices(body)?)))
}

/// Returns the request's fallbacks. Those that the provider chooses count as one.
fn fallbacks(body: &Map<String, Value>) -> Result<&[Value], Malformed> {
    Ok(match json::member(body, "fallbacks")? {
        Some(Value::Array(listed)) => listed,
        Some(named @ Value::String(_)) => std::slice::from_ref(named),
        _ => &[],
    })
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
            Value::String(text) if ["bytes", "data", "file_data", "image_url", "url"].contains(&key) => {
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
    Ok(prompts.saturating_mul(highest(body, &CHOICE_KEYS)?.unwrap_or(1)))
}

/// Returns the model that is asked for, and then any others that the body names.
fn models(
    target: &InferenceTarget,
    body: &Map<String, Value>,
    reach: &Reach,
) -> Result<Vec<String>, Malformed> {
    let endpoint = target.endpoint;
    let api = apis::for_kind(endpoint.api);
    let own = json::member(body, "model")?;
    let asked = match &target.model {
        Some(model) if model.trim() != model => {
            return Err("its path has space around the model's name".into());
        }
        Some(model) if endpoint.has_model_in_path() || own.is_none() => model,
        _ => api.bare_name(api.model_in_body(body)?),
    };
    let mut models = vec![asked.to_owned()];
    // Azure goes by the deployment alone, and its clients send any name beside that.
    let own = own.and_then(Value::as_str).filter(|_| endpoint.api != ModelApiKind::Azure);
    for other in
        own.into_iter().chain(reach.models.iter().map(String::as_str)).map(|name| api.bare_name(name))
    {
        if !models.iter().any(|known| known == other) {
            models.push(other.to_owned());
        }
        if models.len() > MAX_MODELS {
            return Err(Malformed::new(format!("it names over {MAX_MODELS} models")));
        }
    }
    Ok(models)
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
    /// It is a stream that reports its usage only if we ask for that.
    pub(super) hides_usage: bool,
    token_lists: Option<TokenLists>,
}

impl InferenceCall {
    pub(super) fn new(
        target: &InferenceTarget,
        body: &Map<String, Value>,
        reach: &Reach,
        bytes: usize,
        token_lists: Option<TokenLists>,
    ) -> Result<Self, Malformed> {
        let endpoint = target.endpoint;
        let models = models(target, body, reach)?;
        let streams =
            json::typed_member(body, "stream", Value::as_bool)? == Some(true) || endpoint.always_streams;
        let options = json::typed_member(body, "stream_options", Value::as_object)?;
        let reports = options
            .map(|options| json::typed_member(options, "include_usage", Value::as_bool))
            .transpose()?;
        Ok(Self {
            endpoint,
            models,
            bytes: bytes.saturating_sub(surplus_of_attachments(body)),
            streams,
            default_maximum: apis::for_kind(endpoint.api).default_maximum(endpoint, body),
            max_output: max_output(endpoint, body)?,
            answers: choices(body)?.saturating_mul(1 + fallbacks(body)?.len() as u64),
            least_maximum: apis::all().map(|api| api.least_maximum(endpoint, body)).max().unwrap_or(1),
            hides_usage: streams && endpoint.work == ModelWork::Chat && reports != Some(Some(true)),
            token_lists,
        })
    }

    pub fn api(&self) -> &'static dyn ModelApi {
        apis::for_kind(self.endpoint.api)
    }

    pub fn sets_no_maximum(&self) -> bool {
        self.max_output.is_none()
    }

    /// Returns the client's `body`, changed to ask for `model`.
    pub fn renamed(&self, body: &Value, model: &str) -> Option<Bytes> {
        let mut body = body.as_object()?.clone();
        self.api().rename(self.endpoint, &mut body, model);
        Some(match &self.token_lists {
            Some(lists) => lists.write_into(body).into(),
            None => Value::from(body).to_string().into(),
        })
    }
}

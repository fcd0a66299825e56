//! What one inference request could cost, and how it is changed on its way.

use bytes::Bytes;
use serde_json::{Map, Value};

use crate::json;

const MAX_MODELS: usize = 16;
const LEAST_OF_A_RESPONSE: u64 = 16;
const USUAL_OF_A_COMPLETION: u64 = 16;
/// An image costs about as much as this much text, however many bytes it has.
const ATTACHMENT_BYTES: usize = 12_000;

#[derive(Clone, Copy)]
pub struct Endpoint {
    /// What follows the API's start.
    pub tail: &'static [&'static str],
    pub work: Work,
    /// The keys that bound its output. A server ignores those of another API.
    pub maxima: &'static [&'static str],
}

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    /// Its stream reports usage only when asked to.
    Chat,
    Embedding,
    /// Counting tokens uses none.
    Count,
    Other,
}

impl Endpoint {
    /// By the names of a path, in lower case.
    pub fn of(names: &[String]) -> Option<Self> {
        let last: Vec<_> = names.iter().rev().take(2).map(String::as_str).collect();
        let (tail, work, maxima): (&[_], _, &[_]) = match last[..] {
            ["completions", "chat"] => {
                (&["chat", "completions"], Work::Chat, &["max_tokens", "max_completion_tokens"])
            }
            ["completions", ..] => (&["completions"], Work::Chat, &["max_tokens"]),
            ["responses", ..] => (&["responses"], Work::Other, &["max_output_tokens"]),
            ["compact", "responses"] => (&["responses", "compact"], Work::Other, &[]),
            ["input_tokens", "responses"] => (&["responses", "input_tokens"], Work::Count, &[]),
            ["embeddings", ..] => (&["embeddings"], Work::Embedding, &[]),
            ["messages", ..] => (&["messages"], Work::Other, &["max_tokens"]),
            ["count_tokens", "messages"] => (&["messages", "count_tokens"], Work::Count, &[]),
            _ => return None,
        };
        Some(Self { tail, work, maxima })
    }

    /// Over all of the request's prompts, choices and fallbacks. `None` if it sets no bound.
    fn most_output(self, body: &Map<String, Value>) -> Result<Option<u64>, String> {
        if matches!(self.work, Work::Embedding | Work::Count) {
            return Ok(Some(0));
        }
        let Some(own) = highest(body, self.maxima)? else { return Ok(None) };
        let mut most = own;
        for fallback in json::member(body, "fallbacks")?.and_then(Value::as_array).into_iter().flatten() {
            let its = fallback.as_object().map(|fallback| highest(fallback, self.maxima)).transpose()?;
            most = most.saturating_add(its.flatten().unwrap_or(own));
        }
        Ok(Some(most.saturating_mul(choices(body)?)))
    }
}

/// The bytes of the body's images and files in Base64, beyond what each is taken to cost.
fn surplus_of_attachments(body: &Map<String, Value>) -> usize {
    let is_base64 =
        |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte));
    let (mut waiting, mut surplus) =
        (Vec::from_iter(body.iter().map(|(key, value)| (key.as_str(), value))), 0);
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

/// How many answers the request asks each model for.
fn choices(body: &Map<String, Value>) -> Result<u64, String> {
    // A list of numbers is one prompt, in tokens.
    let prompts = json::member(body, "prompt")?.and_then(Value::as_array).into_iter().flatten();
    let prompts = prompts.filter(|prompt| !prompt.is_number()).count().max(1) as u64;
    Ok(prompts.saturating_mul(highest(body, &["n", "best_of"])?.unwrap_or(1)))
}

/// `None` also if one of them is below 1, which local servers take for no limit.
fn highest(body: &Map<String, Value>, keys: &[&str]) -> Result<Option<u64>, String> {
    let given = keys.iter().filter_map(|key| json::typed(body, key, Value::as_i64).transpose());
    let given = given.collect::<Result<Vec<_>, _>>()?;
    Ok(given.iter().max().filter(|_| given.iter().all(|most| *most > 0)).map(|most| most.unsigned_abs()))
}

pub struct Call {
    pub(super) endpoint: Endpoint,
    /// The one asked for, and then any others that the body names.
    pub(super) models: Vec<String>,
    /// Its size, in which an attachment counts as a few pages of text.
    pub(super) bytes: usize,
    pub(super) streams: bool,
    /// What the API takes for the maximum that the request leaves out, if it has a rule for that.
    pub(super) default_maximum: Option<u64>,
    pub(super) most_output: Option<u64>,
    /// How many answers it may have written, over its prompts, choices and fallbacks.
    pub(super) answers: u64,
    /// The provider refuses a lower maximum than this.
    pub(super) least_maximum: u64,
    /// We ask for the stream's usage, which the client did not.
    pub(super) adds_usage: bool,
}

impl Call {
    pub(super) fn new(
        body: &Map<String, Value>,
        others: Vec<String>,
        bytes: usize,
        endpoint: Endpoint,
        counts: bool,
    ) -> Result<Self, String> {
        let mut models = vec![json::name(body, "model")?.to_owned()];
        for other in others {
            models.extend((!models.contains(&other)).then_some(other));
            if models.len() > MAX_MODELS {
                return Err(format!("it names over {MAX_MODELS} models"));
            }
        }
        let streams = json::typed(body, "stream", Value::as_bool)? == Some(true);
        let options = json::typed(body, "stream_options", Value::as_object)?;
        let reports =
            options.map(|options| json::typed(options, "include_usage", Value::as_bool)).transpose()?;
        let adds_usage = counts && streams && endpoint.work == Work::Chat && reports != Some(Some(true));
        let fallbacks = json::member(body, "fallbacks")?.and_then(Value::as_array).map_or(0, Vec::len);
        let answers = choices(body)?.saturating_mul(1 + fallbacks as u64);
        let thinking = body.get("thinking").and_then(|thinking| thinking.get("budget_tokens")?.as_u64());
        let least = if endpoint.tail == ["responses"] { LEAST_OF_A_RESPONSE } else { 1 };
        let least_maximum = thinking.map_or(least, |budget| budget.saturating_add(1));
        let most_output = endpoint.most_output(body)?;
        let is_plain_completion = endpoint.tail == ["completions"] && !body.contains_key("max_tokens");
        let default_maximum = is_plain_completion.then_some(USUAL_OF_A_COMPLETION);
        let bytes = bytes.saturating_sub(surplus_of_attachments(body));
        Ok(Self {
            endpoint,
            models,
            bytes,
            streams,
            default_maximum,
            most_output,
            answers,
            least_maximum,
            adds_usage,
        })
    }

    pub fn sets_no_maximum(&self) -> bool {
        self.most_output.is_none()
    }

    /// What to send in place of the client's `body`, if that differs.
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

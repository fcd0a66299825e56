//! Inference requests to OpenAI-style and Anthropic-style APIs.

mod budget;
mod reach;
mod route;
mod usage;

use std::sync::Arc;

use aee_plan::Service;
use bytes::Bytes;
use serde_json::{Map, Value};

pub use self::budget::{Budget, Tab};
pub use self::route::Detour;
use crate::inspect::Connection;
use crate::inspect::body::{MAX_LARGE_BYTES, Sent};
use crate::inspect::claim::{Claim, Dialect, Handling, Part, Refusal, Sending};
use crate::inspect::head::Head;
use crate::json;

/// What follows the API's start, the longer of two that end alike first.
const ENDPOINTS: [(&[&str], Work); 8] = [
    (&["chat", "completions"], Work::Chat),
    (&["completions"], Work::Chat),
    (&["responses"], Work::Other),
    (&["responses", "compact"], Work::Other),
    (&["responses", "input_tokens"], Work::Count),
    (&["embeddings"], Work::Embedding),
    (&["messages"], Work::Other),
    (&["messages", "count_tokens"], Work::Count),
];
const QUERY: [&str; 5] = ["api-key", "api-version", "api_key", "beta", "key"];
const MAX_MODELS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Work {
    /// Its stream reports usage only when asked to.
    Chat,
    Embedding,
    /// Counting tokens uses none.
    Count,
    Other,
}

pub struct Call {
    tail: &'static [&'static str],
    work: Work,
    /// Its path has `v1` before the tail.
    versioned: bool,
    /// The one asked for, and then any others that the body names.
    models: Vec<String>,
    body: Map<String, Value>,
    bytes: usize,
    /// The most tokens that it lets the model write, if it says.
    most_output: Option<u64>,
    /// We ask for the stream's usage, which the client did not.
    adds_usage: bool,
}

/// One for each way in which a rule names the API: with its `v1`, and without.
pub async fn claims(connection: &Connection, head: &Head, sent: &mut Sent) -> Vec<(Claim, Option<Handling>)> {
    let ((names, _), inspector) = (head.location.plain_names(), &connection.inspector);
    let found = ENDPOINTS.into_iter().find(|(tail, _)| {
        names.len() >= tail.len() && names.iter().rev().zip(tail.iter().rev()).all(|(a, b)| a == b)
    });
    let Some((tail, work)) = found.filter(|_| head.verb() == "POST" || head.websocket) else {
        return Vec::new();
    };
    let versioned = names.iter().rev().nth(tail.len()).is_some_and(|name| name == "v1");
    let bases = (tail.len()..=tail.len() + usize::from(versioned)).map(|count| head.location.above(count));
    let bases: Vec<_> = bases
        .map(|base| (inspector.judge.naming(Service::Model, &base), base))
        .filter(|(rules, _)| !rules.is_empty())
        .collect();
    if bases.is_empty() {
        return Vec::new();
    }
    let counts = connection.shared.budget.is_some();
    let read = read(head, sent, tail).await.and_then(|body| {
        let found = reach::survey(&body);
        let call = Call::new(body, found.models, sent.read.len(), (tail, work), versioned, counts);
        Ok((Arc::new(call.map_err(Refusal::malformed)?), found.outward))
    });
    let claim = |(rules, base): (Vec<&aee_plan::WebRule>, _)| {
        let mut api = Part::new(Service::Model, base);
        let (call, outward) = match &read {
            Ok(read) => read,
            // What cannot be read can be neither counted nor routed, so no wider rule may let it through.
            Err(refusal) if counts || !inspector.routes.is_empty() => {
                return (
                    Claim {
                        parts: vec![api],
                        sending: Sending::Barred(refusal.clone()),
                        dialect: Dialect::Api,
                    },
                    None,
                );
            }
            Err(refusal) => return (Claim::unreadable(api, refusal.clone(), Dialect::Api), None),
        };
        if rules.into_iter().any(crate::inspect::reads_body) {
            api.values.insert("body".to_owned(), call.body.clone().into());
        }
        let parts =
            call.models.iter().map(|model| Part { name: Some(model.clone()), ..api.clone() }).collect();
        let refuse = |what: &String| {
            Sending::Refused(Refusal::forbidden(format!("a model rule opens inference only, and {what}")))
        };
        let sending = outward.as_ref().map_or(Sending::Unchanged, refuse);
        (Claim { parts, sending, dialect: Dialect::Api }, Some(Handling::Model(Arc::clone(call))))
    };
    bases.into_iter().map(claim).collect()
}

async fn read(head: &Head, sent: &mut Sent, tail: &[&str]) -> Result<Map<String, Value>, Refusal> {
    if head.websocket {
        return Err(Refusal::forbidden(
            "it is a WebSocket, whose messages are not inspected; have the client use HTTP",
        ));
    } else if !head.location.plain_names().1 || !head.location.names().ends_with(tail) {
        return Err(Refusal::forbidden(format!("its path does not end in exactly /{}", tail.join("/"))));
    } else if let Some((key, _)) =
        head.parameters().find(|(key, value)| !QUERY.contains(&&**key) || value.contains(';'))
    {
        return Err(Refusal::forbidden(format!(
            "it has {} in its query, which a server could read for its body",
            json::shown(&key)
        )));
    }
    sent.most = MAX_LARGE_BYTES;
    match json::parse(sent.json(head).await?).map_err(Refusal::malformed)? {
        Value::Object(body) => Ok(body),
        _ => Err(Refusal::malformed("its body is not one JSON object")),
    }
}

impl Call {
    fn new(
        body: Map<String, Value>,
        others: Vec<String>,
        bytes: usize,
        (tail, work): (&'static [&'static str], Work),
        versioned: bool,
        counts: bool,
    ) -> Result<Self, String> {
        let mut models = vec![json::name(&body, "model")?.to_owned()];
        for other in others {
            models.extend((!models.contains(&other)).then_some(other));
            if models.len() > MAX_MODELS {
                return Err(format!("it names over {MAX_MODELS} models"));
            }
        }
        let highest = |keys: &[&str]| {
            let each: Result<Vec<_>, _> =
                keys.iter().map(|key| json::typed(&body, key, Value::as_i64)).collect();
            // Local servers take -1 for no limit.
            each.map(|each| {
                each.into_iter()
                    .flatten()
                    .map(|most| u64::try_from(most).ok().filter(|most| *most > 0))
                    .collect::<Option<Vec<_>>>()?
                    .into_iter()
                    .max()
            })
        };
        let choices = highest(&["n", "best_of"])?.unwrap_or(1);
        let most_output = highest(&["max_tokens", "max_completion_tokens", "max_output_tokens"])?
            .map(|most| most.saturating_mul(choices));
        let streams = json::typed(&body, "stream", Value::as_bool)? == Some(true);
        let options = json::typed(&body, "stream_options", Value::as_object)?;
        let reports = options
            .map(|options| json::typed(options, "include_usage", Value::as_bool))
            .transpose()?
            .flatten();
        let adds_usage = counts && streams && work == Work::Chat && reports != Some(true);
        Ok(Self { tail, work, versioned, models, body, bytes, most_output, adds_usage })
    }

    /// The body to send in place of the client's, if it differs.
    pub fn rewritten(&self, model: Option<&str>) -> Option<Bytes> {
        if model.is_none() && !self.adds_usage {
            return None;
        }
        let mut body = self.body.clone();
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

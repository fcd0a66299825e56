//! Asks a chat stream for its usage where only the audit log needs that, and keeps the answer from the client.

use bytes::Bytes;
use http::{Request, Response};
use serde_json::{Map, Value};

use super::reservation::Additions;
use super::settings;
use super::usage::Usage;
use crate::inspect::body::Body;
use crate::inspect::events::{self, EventFilter};
use crate::inspect::protocol::{Attempt, BoxFuture};
use crate::refusal::BadReply;

#[derive(Default)]
pub struct UsageRequest(Usage);

impl Attempt for UsageRequest {
    fn body(&self, body: &[u8]) -> Option<Bytes> {
        let mut body: Map<String, Value> = serde_json::from_slice(body).ok()?;
        settings::set(&mut body, "stream_options.include_usage", true);
        Some(Value::from(body).to_string().into())
    }

    fn sending(&mut self, _: &Request<Body>) {}

    fn reply(
        self: Box<Self>,
        mut response: Response<Body>,
    ) -> BoxFuture<'static, Result<Response<Body>, BadReply>> {
        response.extensions_mut().insert(Additions { maximum: None, asks_for_usage: true });
        Box::pin(async {
            Ok(if events::is_stream(&response) { events::filter_stream(response, *self) } else { response })
        })
    }
}

impl EventFilter for UsageRequest {
    fn read(&mut self, data: Vec<u8>) -> Option<Vec<u8>> {
        (!self.0.read_event(&data)).then_some(data)
    }
}

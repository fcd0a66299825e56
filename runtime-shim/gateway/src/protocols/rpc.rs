//! JSON-RPC 2.0 as MCP and A2A use it: one message at a time, with named parameters.

use http::StatusCode;
use serde_json::{Map, Value, json};

use crate::inspect::dialect::{Dialect, ErrorFormat, RenderedError, labelled};
use crate::inspect::operation::Operation;
use crate::inspect::protocol::{ParsedRequest, Sending};
use crate::json;
use crate::refusal::{Malformed, Refusal};

/// This code is our own. The protocols keep the codes from -32768 to -32000 for themselves.
pub const DENIED: i64 = 403;
pub const NOT_JSON: i64 = -32700;
pub const INVALID: i64 = -32600;
pub const UNKNOWN_METHOD: i64 = -32601;
pub const BAD_PARAMS: i64 = -32602;
/// This is MCP's code for headers that disagree with the body which they mirror.
pub const HEADER_MISMATCH: i64 = -32020;
const MAX_ID_BYTES: usize = 1024;
const MAX_OUTLINE_BYTES: usize = 4096;

pub enum Message {
    /// A request, or a notification if it has no ID.
    Call { id: Option<Value>, method: String, params: Map<String, Value> },
    /// A response, which is an error if it has no result.
    Answer { id: Value, result: Option<Map<String, Value>> },
}

/// Why a message does not pass, with the JSON-RPC error code for that.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub struct RpcFault {
    pub code: i64,
    pub reason: String,
}

impl RpcFault {
    pub fn invalid(reason: impl Into<String>) -> Self {
        Self { code: INVALID, reason: reason.into() }
    }

    pub fn unknown(method: &str) -> Self {
        Self {
            code: UNKNOWN_METHOD,
            reason: format!("its method {} is not one that is known here", json::quote_excerpt(method)),
        }
    }
}

impl From<Malformed> for RpcFault {
    fn from(error: Malformed) -> Self {
        Self { code: BAD_PARAMS, reason: error.to_string() }
    }
}

pub fn read(bytes: &[u8]) -> Result<Message, RpcFault> {
    let mut members =
        match json::parse(bytes).map_err(|error| RpcFault { code: NOT_JSON, reason: error.to_string() })? {
            Value::Object(members) => members,
            Value::Array(_) => return Err(RpcFault::invalid("it is a batch; send each message by itself")),
            _ => return Err(RpcFault::invalid("it is not a JSON-RPC message")),
        };
    let [version, id, method, params, result, error] =
        ["jsonrpc", "id", "method", "params", "result", "error"].map(|key| members.swap_remove(key));
    if let Some(other) = members.keys().next() {
        return Err(RpcFault::invalid(format!(
            "it has the key {}, which JSON-RPC does not",
            json::quote_excerpt(other)
        )));
    } else if version.is_none_or(|version| version != "2.0") {
        return Err(RpcFault::invalid("its `jsonrpc` is not \"2.0\""));
    } else if id.as_ref().is_some_and(|id| !(is_id(id) || id.is_null() && error.is_some())) {
        return Err(RpcFault::invalid("its `id` is not an integer or a short string"));
    }
    match (method, params.filter(|params| !params.is_null()), result, error) {
        (Some(Value::String(method)), None, None, None) => {
            Ok(Message::Call { id, method, params: Map::new() })
        }
        (Some(Value::String(method)), Some(Value::Object(params)), None, None) => {
            Ok(Message::Call { id, method, params })
        }
        (Some(Value::String(_)), Some(_), None, None) => {
            Err(Malformed::new("its `params` is not an object").into())
        }
        (None, None, Some(Value::Object(result)), None) if let Some(id) = id => {
            Ok(Message::Answer { id, result: Some(result) })
        }
        (None, None, None, Some(Value::Object(_))) => {
            Ok(Message::Answer { id: id.unwrap_or_default(), result: None })
        }
        _ => Err(RpcFault::invalid(
            "it needs exactly one of a string `method`, an object `result` and an object `error`",
        )),
    }
}

fn is_id(id: &Value) -> bool {
    id.is_i64() || id.is_u64() || id.as_str().is_some_and(|id| id.len() <= MAX_ID_BYTES)
}

/// Returns the error that answers the request with this ID.
pub fn error(id: &Value, code: i64, message: &str) -> Vec<u8> {
    error_message(id, code, &labelled(message)).to_string().into()
}

fn error_message(id: &Value, code: i64, message: &str) -> Value {
    json!({ "jsonrpc": "2.0", "id": id, "error": { "code": code, "message": message } })
}

/// An error over HTTP, for the request with this ID.
struct RpcError {
    id: Value,
    code: i64,
    /// The client reads only a stream of events.
    is_stream: bool,
}

impl ErrorFormat for RpcError {
    fn render(&self, status: StatusCode, message: &str) -> RenderedError {
        let error = error_message(&self.id, self.code, message);
        if self.is_stream {
            let body = format!("data: {error}\n\n").into();
            return RenderedError { status: StatusCode::OK, media_type: "text/event-stream", body };
        }
        // An MCP client takes any status but 200 for the end of its session.
        let is_answer = !self.id.is_null() && self.code != HEADER_MISMATCH;
        RenderedError::json(if is_answer { StatusCode::OK } else { status }, &error)
    }
}

/// Makes the reading of a message to `about`. In `operations`, the outer error is about the HTTP body and the
/// inner one about the message.
pub fn parsed_request(
    about: &Operation,
    operations: Result<Result<Vec<Operation>, RpcFault>, Refusal>,
    id: Value,
    is_stream: bool,
) -> ParsedRequest {
    let dialect = |code| Dialect::new(RpcError { id, code, is_stream });
    match operations {
        Ok(Ok(operations)) => ParsedRequest::new(operations, Sending::Unchanged, dialect(DENIED)),
        Ok(Err(RpcFault { code, reason })) => {
            ParsedRequest::unreadable(about.clone(), Refusal::malformed(reason), dialect(code))
        }
        Err(refusal) => ParsedRequest::unreadable(about.clone(), refusal, dialect(INVALID)),
    }
}

/// The top level of a message that is refused, however large or malformed it is, so that whoever waits for it
/// can be told.
#[derive(Default)]
pub struct MessageOutline {
    kept: Vec<u8>,
    depth: usize,
    in_string: bool,
    escaped: bool,
}

pub enum MessageRole {
    Request(Value),
    Answer(Value),
    Notification,
    Unknown,
}

impl MessageOutline {
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let mut outline = Self::default();
        outline.feed(bytes);
        outline
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            let before = self.depth;
            match byte {
                _ if std::mem::take(&mut self.escaped) => {}
                b'"' => self.in_string = !self.in_string,
                _ if self.in_string => self.escaped = byte == b'\\',
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => self.depth = self.depth.saturating_sub(1),
                _ if byte.is_ascii_whitespace() => continue,
                _ => {}
            }
            if before.min(self.depth) <= 1 && self.kept.len() < MAX_OUTLINE_BYTES {
                self.kept.push(byte);
            }
        }
    }

    pub fn role(&self) -> MessageRole {
        let Ok(members) = serde_json::from_slice::<Map<_, _>>(&self.kept) else {
            return MessageRole::Unknown;
        };
        let has = |key| members.contains_key(key);
        match members.get("id") {
            None if has("method") => MessageRole::Notification,
            Some(id) if is_id(id) && !has("method") && (has("result") || has("error")) => {
                MessageRole::Answer(id.clone())
            }
            Some(id) if is_id(id) => MessageRole::Request(id.clone()),
            _ => MessageRole::Unknown,
        }
    }

    /// Returns the ID to answer with, which is null unless the message is a request.
    pub fn id(&self) -> Value {
        if let MessageRole::Request(id) = self.role() { id } else { Value::Null }
    }
}

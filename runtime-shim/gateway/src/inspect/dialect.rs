//! Renders the gateway's own error replies in the form that a client shows to its user.

use std::sync::Arc;

use http::header::{self, HeaderValue};
use http::{Response, StatusCode};

use super::body::{Body, full};

/// How one protocol words an error.
pub trait ErrorFormat: Send + Sync + 'static {
    /// Renders the error. `message` is safe to print, and starts with "aee: ".
    fn render(&self, status: StatusCode, message: &str) -> RenderedError;

    /// Whether the client reads no reply until it has sent its whole body.
    fn needs_body_drained(&self) -> bool {
        false
    }
}

pub struct RenderedError {
    pub status: StatusCode,
    pub media_type: &'static str,
    pub body: Vec<u8>,
}

impl RenderedError {
    pub fn json(status: StatusCode, body: &serde_json::Value) -> Self {
        Self { status, media_type: "application/json", body: body.to_string().into() }
    }
}

/// The form in which the client of one request shows an error.
#[derive(Clone)]
pub struct Dialect(Option<Arc<dyn ErrorFormat>>);

impl Dialect {
    pub const TEXT: Self = Self(None);

    pub fn new(format: impl ErrorFormat) -> Self {
        Self(Some(Arc::new(format)))
    }

    pub fn needs_body_drained(&self) -> bool {
        self.0.as_ref().is_some_and(|format| format.needs_body_drained())
    }

    pub fn reply(&self, status: StatusCode, message: &str) -> Response<Body> {
        let message = labelled(message);
        let RenderedError { status, media_type, body } = match &self.0 {
            Some(format) => format.render(status, &message),
            None => RenderedError {
                status,
                media_type: "text/plain; charset=utf-8",
                body: format!("{message}\n").into(),
            },
        };
        let mut response = Response::new(full(body));
        *response.status_mut() = status;
        let fixed = [
            (header::CONTENT_TYPE, media_type),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-store"),
        ];
        response.headers_mut().extend(fixed.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

/// Returns a message as a client is given it: on one line, and marked as the sandbox's.
pub fn labelled(message: &str) -> String {
    format!("aee: {}", aee_plan::printable(message))
}

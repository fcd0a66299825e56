//! Renders an error in JSON that npm, git-lfs, gh and GraphQL clients can all show.

use http::StatusCode;
use serde_json::json;

use crate::inspect::dialect::{Dialect, ErrorFormat, RenderedError};

struct JsonError;

impl ErrorFormat for JsonError {
    /// npm shows `error`, git-lfs and gh show `message`, and GraphQL clients show `errors`.
    fn render(&self, status: StatusCode, message: &str) -> RenderedError {
        RenderedError::json(
            status,
            &json!({ "error": message, "message": message, "errors": [{ "message": message }] }),
        )
    }
}

pub fn json_error() -> Dialect {
    Dialect::new(JsonError)
}

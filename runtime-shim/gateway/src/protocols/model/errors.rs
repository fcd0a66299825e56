//! Renders an error in the JSON that the SDKs of every model API show.

use http::StatusCode;
use serde_json::json;

use crate::inspect::dialect::{Dialect, ErrorFormat, RenderedError};

struct ApiError;

impl ErrorFormat for ApiError {
    fn render(&self, status: StatusCode, message: &str) -> RenderedError {
        let kind = match status {
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::BAD_GATEWAY => "api_error",
            _ => "invalid_request_error",
        };
        RenderedError::json(
            status,
            &json!({ "type": "error", "error": { "type": kind, "message": message } }),
        )
    }
}

pub fn api_error() -> Dialect {
    Dialect::new(ApiError)
}

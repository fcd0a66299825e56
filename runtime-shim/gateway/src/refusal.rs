//! The errors that say why a request or a reply does not pass, where no rule is the reason.

use http::StatusCode;

/// A request that is not sent. The reason is written to follow "denied REQUEST: ".
#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason}")]
pub struct Refusal {
    pub status: StatusCode,
    pub reason: String,
}

impl Refusal {
    pub fn forbidden(reason: impl ToString) -> Self {
        Self { status: StatusCode::FORBIDDEN, reason: reason.to_string() }
    }

    /// Refuses a query on a request that is rebuilt. Without its query it would be a different request.
    pub fn unsent_query() -> Self {
        Self::forbidden("it has a query, which is free text that this rule does not send")
    }

    pub fn malformed(reason: impl ToString) -> Self {
        Self { status: StatusCode::BAD_REQUEST, reason: reason.to_string() }
    }
}

/// A message or a body that does not have the form that its protocol requires.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(String);

impl Malformed {
    pub fn new(reason: impl Into<String>) -> Self {
        Self(reason.into())
    }
}

impl From<&str> for Malformed {
    fn from(reason: &str) -> Self {
        Self::new(reason)
    }
}

/// A server's reply that cannot be let into the sandbox, or that never came.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadReply(String);

impl BadReply {
    pub fn new(reason: impl ToString) -> Self {
        Self(reason.to_string())
    }
}

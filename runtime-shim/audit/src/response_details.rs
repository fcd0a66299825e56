//! Defines what the record of a response says of a model call or a push.

use serde::Serialize;

/// The fields of `unmapped.aee` that a model call or a push has.
#[derive(Serialize)]
pub struct ResponseDetails<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<Tokens>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    pub tool_calls: &'a [String],
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pushed: Vec<PushedRef<'a>>,
}

#[derive(Serialize)]
pub struct Tokens {
    pub input: u64,
    pub output: u64,
    /// The part of `input` that was read from the provider's cache.
    pub cached: u64,
}

#[derive(Serialize)]
pub struct PushedRef<'a> {
    #[serde(rename = "ref")]
    pub name: &'a str,
    pub old: &'a str,
    pub new: &'a str,
}

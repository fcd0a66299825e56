//! Words the narrowest statement that would allow a request, in a form that passes `aeepc check --strict`.
//!
//! A statement that opens a channel to strangers ends in `trusted`, since the checker asks for that.

use aee_plan::{Dial, Service};

use crate::inspect::operation::Operation;

/// The statement that would allow a request that no rule decides.
#[derive(Clone, PartialEq)]
pub struct Remedy {
    pub statement: String,
    /// The request only downloads, and takes several of its kind to do so.
    pub is_download: bool,
}

impl Remedy {
    /// `secret` is the one that other rules on the same URL send.
    pub fn for_operation(operation: &Operation, secret: Option<&str>) -> Self {
        let verb = operation.verb.as_str();
        let is_open = match operation.service {
            Service::Http => secret.is_none() && !["GET", "HEAD", "OPTIONS"].contains(&verb),
            Service::GitPush | Service::Model => secret.is_none(),
            Service::Graphql => verb == "mutation",
            Service::A2a => verb == "webhook",
            Service::GitFetch | Service::Registry(_) | Service::Mcp => false,
        };
        let with = secret.map(|name| format!(" with {name}")).unwrap_or_default();
        let trusted = if is_open { " trusted" } else { "" };
        Self {
            statement: format!("allow {operation}{with}{trusted}"),
            is_download: operation.service.row().is_download,
        }
    }
}

/// Returns the statement that would allow a connection whose traffic is not HTTP.
pub fn connect_remedy(dial: Dial<'_>) -> String {
    let is_local = dial.name.is_none() && dial.address.is_some_and(|(address, _)| address.is_loopback());
    format!("allow {dial}{}", if is_local { "" } else { " trusted" })
}

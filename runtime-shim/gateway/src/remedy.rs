//! Words the narrowest statement that would allow a request, in a form that passes `aeepc check --strict`.
//!
//! A statement that opens a channel to strangers ends in `trusted`, since the checker asks for that.

use aee_plan::{Dial, Service, WebRule};
use std::collections::BTreeSet;

use crate::inspect::operation::Operation;

/// The statement that would allow a request that no rule decides.
#[derive(Clone, PartialEq)]
pub struct Remedy {
    pub statement: String,
    /// The request only downloads, and takes several of its kind to do so.
    pub is_download: bool,
    pub is_for_a_package: bool,
}

impl Remedy {
    /// `near` are the other rules on the same URL, and `secret` is the one that they send.
    pub fn for_operation(operation: &Operation, secret: Option<&str>, near: &[&WebRule]) -> Self {
        let verb = operation.verb.as_str();
        let is_open = match operation.service {
            Service::Http => secret.is_none() && !["GET", "HEAD", "OPTIONS"].contains(&verb),
            Service::GitPush | Service::Model => secret.is_none(),
            Service::Graphql => verb == "mutation",
            Service::S3 => secret.is_none() && verb == "write",
            Service::A2a => verb == "webhook",
            Service::GitFetch | Service::Registry(_) | Service::Mcp => false,
        };
        let with = secret.map(|name| format!(" with {name}")).unwrap_or_default();
        let trusted = if is_open { " trusted" } else { "" };
        let is_for_a_package = operation.is_for_a_package();
        let transitive = if is_for_a_package { " transitive" } else { "" };
        let hosts = near.iter().filter(|_| is_for_a_package).flat_map(|rule| &rule.files);
        let hosts = BTreeSet::from_iter(hosts.map(|url| url.text.replace("/**\"", "\"")));
        let files = if hosts.is_empty() {
            String::new()
        } else {
            format!(" files {}", Vec::from_iter(hosts).join(", "))
        };
        let age = near.iter().filter_map(|rule| rule.older_ms).max();
        let older = age.map(|age| format!(" older {}", spell_age(age))).unwrap_or_default();
        Self {
            statement: format!("allow {operation}{transitive}{files}{older}{with}{trusted}"),
            is_download: operation.service.row().is_download,
            is_for_a_package,
        }
    }
}

/// Returns the statement that would allow a connection whose traffic is not HTTP.
pub fn connect_remedy(dial: Dial<'_>) -> String {
    let is_local = dial.name.is_none() && dial.address.is_some_and(|(address, _)| address.is_loopback());
    format!("allow {dial}{}", if is_local { "" } else { " trusted" })
}

/// Spells a number of milliseconds as `older` takes it, in the largest unit that fits.
pub fn spell_age(milliseconds: u64) -> String {
    let units = [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1_000)];
    let (unit, size) =
        units.into_iter().find(|(_, size)| milliseconds.is_multiple_of(*size)).unwrap_or(("ms", 1));
    format!("{}{unit}", milliseconds / size)
}

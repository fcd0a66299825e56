//! Names a page of a registry's index.

/// A page that the gateway requests from a registry.
#[derive(Clone, Debug, PartialEq)]
pub struct IndexPage {
    pub path: Vec<String>,
    /// The page is requested with this `Accept` header.
    pub accept: &'static str,
}

impl IndexPage {
    pub(crate) fn under(base: &[String], tail: &[&str], accept: &'static str) -> Self {
        Self { path: join(base, tail), accept }
    }
}

pub(crate) fn join(base: &[String], tail: &[&str]) -> Vec<String> {
    base.iter().map(String::as_str).chain(tail.iter().copied()).map(str::to_owned).collect()
}

//! The question that is put to the user about a request that an `ask` rule holds.

use aee_plan::Origin;

/// What the user is asked about a request that an `ask` rule holds.
#[derive(Clone)]
pub struct Question {
    /// The request, as a policy spells it.
    pub request: String,
    /// The request's query, size and arguments, which no log holds.
    pub detail: String,
    /// The `ask` rule that holds the request.
    pub rule: Origin,
    /// A download takes several requests, so an approval also serves for those that follow it.
    pub(crate) is_download: bool,
}

impl Question {
    pub(crate) fn new(request: String, rule: &Origin) -> Self {
        Self { request, detail: String::new(), rule: rule.clone(), is_download: false }
    }
}

//! The question that is put to the user about a request that waits for approval.

use aee_plan::Origin;

/// What the user is asked about a request that an `ask` rule holds, or that no rule decides under `--ask`.
#[derive(Clone)]
pub struct Question {
    /// The request, as a policy spells it.
    pub request: String,
    /// The request's query, size and arguments, which no log holds.
    pub detail: String,
    /// The start of the request's body, which no log holds either.
    pub body: String,
    /// The `ask` rule that holds the request, or else `--ask`.
    pub rule: Origin,
    /// If no rule decides the request, these are the statements that would allow it. All but the last are for
    /// parts of it that have been approved already.
    pub would_allow: Vec<String>,
    /// A download takes several requests, so an approval also serves for those that follow it.
    pub(crate) is_download: bool,
    /// The request is for a package. Its approval covers what that needs, so it cannot be for one request alone.
    pub is_for_a_package: bool,
    /// These are the requests for the packages that need this one. An approval of any of them covers it.
    pub(crate) covered_by: Vec<String>,
}

impl Question {
    pub(crate) fn new(request: String, rule: &Origin) -> Self {
        Self {
            request,
            detail: String::new(),
            body: String::new(),
            rule: rule.clone(),
            would_allow: Vec::new(),
            is_download: false,
            is_for_a_package: false,
            covered_by: Vec::new(),
        }
    }

    pub(crate) fn undecided(request: String, would_allow: Vec<String>) -> Self {
        Self { would_allow, ..Self::new(request, &Origin { rule: "--ask".to_owned(), ..Origin::default() }) }
    }
}

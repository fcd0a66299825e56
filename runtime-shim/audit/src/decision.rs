//! Defines the part that every event has.

use aee_plan::Origin;

use crate::ocsf::Action;

/// What was requested, what became of the request, and why.
pub struct Decision<'a> {
    pub action: Action,
    /// The request, as a policy would spell it.
    pub request: String,
    /// The rule that decided. `None` is recorded as `default`.
    pub rule: Option<&'a Origin>,
    pub message: &'a str,
}

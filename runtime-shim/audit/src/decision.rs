//! The part that every event has.

use aee_plan::Origin;

use crate::ocsf::Action;

/// What every event says.
pub struct Decision<'a> {
    pub action: Action,
    pub request: String,
    pub rule: Option<&'a Origin>,
    pub message: &'a str,
}

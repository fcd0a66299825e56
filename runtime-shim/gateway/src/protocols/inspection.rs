//! Joins the core of inspection to the protocols, none of which the core names.

use std::sync::Arc;

use aee_plan::Plan;

use super::Lockfiles;
use crate::authority::Authority;
use crate::inspect::{Inspector, InspectorSettings};
use crate::secret::Secrets;

/// What the supervisor prepared for inspected rules, before the launch.
pub struct Inspection {
    pub authority: Authority,
    pub secrets: Arc<Secrets>,
    pub lockfiles: Arc<Lockfiles>,
    pub definitions: Arc<crate::Definitions>,
    /// The directories that `.` and `~` stand for in a condition.
    pub workspace: String,
    pub home: String,
}

impl Inspection {
    pub(crate) fn into_inspector(self, plan: &Plan) -> Inspector {
        let Self { authority, secrets, lockfiles, definitions, workspace, home } = self;
        let settings = InspectorSettings { authority, secrets, definitions, workspace, home };
        Inspector::new(&plan.network, settings, super::all(plan, lockfiles))
    }
}

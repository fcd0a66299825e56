//! Says why the broker's tracer might not see every program, which rules on commands depend on.

use aee_plan::{Effect, Plan};

pub const TRACING_REFUSED: &str =
    "this host does not let aee trace the command, or the shim is itself being traced";
pub const LAUNCHED_UNTRACED: &str =
    "the sandbox was launched without the tracer that decides commands, so it takes a restart";
/// A debugger takes a process over with the first, and the second can make one that is not traced.
const ESCAPING_CALLS: [&str; 2] = ["ptrace", "clone3"];

/// Returns the reason if `plan` allows a system call by which a process can leave the tracer.
pub fn way_out(plan: &Plan) -> Option<String> {
    ESCAPING_CALLS.iter().find_map(|call| {
        let rules = || plan.seccomp.rules.iter().filter(|rule| rule.calls.iter().any(|name| name == call));
        let is_denied = rules().any(|rule| rule.effect == Effect::Deny && rule.when.is_empty());
        let grant = rules().find(|rule| rule.effect == Effect::Allow && !is_denied)?;
        Some(format!(
            "{} allows {call}, by which a process can leave the tracer that decides commands",
            grant.origin.rule
        ))
    })
}

//! Which kinds of call wait for the broker in one sandbox.

use aee_files::Scope;

/// Which calls wait for the broker.
#[derive(Clone, Copy, Default)]
pub struct Coverage {
    pub landlock_abi: u32,
    /// Then `scope` has the writes, since the broker makes each within the root that it shows.
    pub is_landlock_only: bool,
    pub scope: Scope,
    /// In namespaces, on a kernel whose Landlock does not govern connecting to a socket by its path.
    pub connects: bool,
    /// The policy allows `ptrace`, so the broker's own tracer must make way.
    pub debuggers: bool,
    /// The run has a log, for which the broker reports each program and each write. `scope` has the writes.
    pub records_activity: bool,
}

impl Coverage {
    /// Whether the broker opens files or looks into its callers at all.
    pub fn has_files(&self) -> bool {
        self.scope.writes || self.connects
    }
}

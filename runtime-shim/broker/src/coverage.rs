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
    /// The sandbox lasts only as long as its launcher, which must therefore be spared SIGKILL and SIGSTOP.
    pub shields_launcher: bool,
    /// The run has a log, for which the broker reports each program and each write. `scope` has the writes.
    pub records_activity: bool,
    /// The launch has rules on commands, so it needs the tracer even if no file is brokered.
    pub decides_commands: bool,
}

impl Coverage {
    /// Whether the tracer sees each program before it runs, on a host that lets it trace. Rules on commands can
    /// then be put in force at any time.
    pub fn sees_programs(&self) -> bool {
        self.scope.writes || self.decides_commands
    }

    /// Whether the broker opens files or looks into its callers at all.
    pub fn has_files(&self) -> bool {
        self.scope.writes || self.connects
    }
}

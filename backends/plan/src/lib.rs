//! A compiled policy, and the matchers that decide from it at run time.
//!
//! These types are `plan.json`. Users store that file, so a change here needs a
//! new [`FORMAT`] and a way to read the old one.

mod env;
mod files;
mod gpu;
mod limits;
mod migration;
mod network;
pub mod path_variants;
mod seccomp;
mod text;
mod web;

use serde::{Deserialize, Serialize};

pub use env::{Env, EnvRule, EnvValue};
pub use files::{Access, Anchor, Directory, FileRule, Files, Pattern, Segment, StandIn, Unless};
pub use gpu::{Gpu, GpuRule, gpu_verdict};
pub use limits::{Limit, Quota, Resource};
pub use migration::migrate_file_rules;
pub use network::*;
pub use seccomp::{Comparison, Instruction, Next, Seccomp, SyscallRule, Test, verdict};
pub use text::{Glob, is_hidden, printable, quote};
pub use web::*;

/// The newest format. Each is the one before with more in it.
pub const FORMAT: u32 = 6;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    pub format: u32,
    pub architecture: Architecture,
    pub files: Files,
    pub env: Env,
    pub seccomp: Seccomp,
    pub network: Network,
    pub limits: Vec<Limit>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gpu: Vec<GpuRule>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<Secret>,
}

impl Plan {
    /// The lowest limit on a resource, and where it was set.
    pub fn limit(&self, resource: Resource) -> Option<(Quota, &Origin)> {
        let all = self.limits.iter().map(Limit::parts);
        all.filter(|(quota, _)| quota.resource == resource).min_by_key(|(quota, _)| quota.amount)
    }

    /// The oldest format that can say all of this plan, so that as many releases as possible read it.
    pub fn oldest_format(&self) -> u32 {
        let only_time = self.limits.iter().all(|limit| matches!(limit, Limit::Time { .. }));
        let Network { connect, inspect, stdio, routes, .. } = &self.network;
        let by_program = connect.iter().any(|rule| !rule.by.is_empty());
        let is_newer = |rule: &WebRule| matches!(rule.service, Service::Mcp | Service::A2a | Service::Model);
        if self.files.rules.iter().any(FileRule::needs_format_6) {
            6
        } else if !self.network.ask.is_empty() {
            5
        } else if inspect.iter().chain(stdio).any(is_newer)
            || !routes.is_empty()
            || self.limit(Resource::Tokens).is_some()
        {
            4
        } else if by_program
            || !inspect.is_empty()
            || !self.secrets.is_empty()
            || self.limit(Resource::Upload).is_some()
        {
            3
        } else if only_time && self.gpu.is_empty() {
            1
        } else {
            2
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Architecture {
    X86_64,
    Aarch64,
}

impl Architecture {
    pub const NATIVE: Self = if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };

    pub fn name(self) -> &'static str {
        if self == Self::X86_64 { "x86_64" } else { "aarch64" }
    }

    /// The kernel's `AUDIT_ARCH_*` number, which a filter sees.
    pub fn audit_number(self) -> u32 {
        if self == Self::X86_64 { 0xc000_003e } else { 0xc000_00b7 }
    }
}

/// Where a rule was written, and its modifiers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Origin {
    /// `file:line`.
    pub rule: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub because: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub optional: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub trusted: bool,
}

impl std::fmt::Display for Origin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.rule)?;
        self.because.iter().try_for_each(|reason| write!(f, " ({reason})"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Allow,
    Deny,
}

impl Effect {
    pub fn name(self) -> &'static str {
        if self == Self::Allow { "allow" } else { "deny" }
    }
}

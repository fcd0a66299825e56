//! Defines a compiled policy, and the matchers that decide from it at run time.
//!
//! These types are `plan.json`. Users store that file, so a new field needs a new [`FORMAT`] and a way to
//! read the old one.

mod cedar;
mod changes;
mod commands;
mod env;
mod files;
mod gpu;
mod labels;
mod limits;
mod migration;
mod network;
mod origin;
pub mod path_variants;
mod plan;
mod rules;
mod seccomp;
mod secret;
mod signing;
mod text;
mod web;

pub use aee_bpf::{Architecture, Instruction, verdict};
pub use aee_vocabulary::{
    AWS_DIRECTORY, AWS_VARIABLES, Anchor, Effect, Gpu, Host, Labels, LockKind, Login, MODEL_API_VERSIONS,
    ModelApiKind, ModelEndpoint, ModelWork, NameFolding, Presentation, Protocol, Refresh, RegistryKind,
    Service, SettingValue, Unless, WORKSPACE_FIELD, spell_labels,
};
pub use cedar::{CONNECT_COVERS, CedarPolicy, MatchKey};
pub use changes::{NeedsRestart, check_reloadable, stricter_on_writes};
pub use commands::{CommandPattern, CommandRule, Invocation, command_verdict};
pub use env::{Env, EnvRule, EnvValue};
pub use files::{Access, Directory, FileRule, Files, Pattern, Segment, StandIn};
pub use gpu::{GpuRule, gpu_names, gpu_verdict};
pub use limits::{Limit, Quota, Resource};
pub use migration::migrate_file_rules;
pub use network::*;
pub use origin::Origin;
pub use plan::{FORMAT, Plan};
pub use rules::{Meaning, PlanRule};
pub use seccomp::{Comparison, Next, Seccomp, SyscallRule, Test};
pub use secret::*;
pub use signing::{SigningKey, SigningRule};
pub use text::{Glob, is_hidden, printable, quote};
pub use web::*;

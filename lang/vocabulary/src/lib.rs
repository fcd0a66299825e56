//! The words that a checked policy and a compiled plan have in common, and the table of services.
//!
//! Nothing here matches a request against a rule. The reference evaluator and the backends each have their
//! own matchers, so that tests can compare the two.
//!
//! These types are part of `plan.json`, which users store. Their serialised names never change.

mod host_files;
mod model_apis;
mod registries;
mod service_row;
mod services;
mod terms;

pub use host_files::{
    AWS_DIRECTORY, AWS_VARIABLES, LockKind, Login, Presentation, Refresh, SettingValue, WORKSPACE_FIELD,
};
pub use model_apis::{MODEL_API_VERSIONS, ModelApiKind, ModelEndpoint, ModelWork};
pub use registries::{NameFolding, RegistryKind, RegistryRow};
pub use service_row::ServiceRow;
pub use services::{METHODS, Service};
pub use terms::{Anchor, Effect, Gpu, Host, Labels, Protocol, Unless, spell_labels};

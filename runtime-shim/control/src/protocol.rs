//! Defines the messages on a control socket: one JSON object a line, in each direction.
//!
//! Orchestrators rely on these, so fields are only ever added.

use serde::{Deserialize, Serialize};

/// The protocol's version, which each `Status` carries.
pub const VERSION: u32 = 1;

/// What a client asks of a supervisor.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Request {
    Status,
    Pause,
    Resume,
    Kill,
    Reload {
        /// A prefix of the hash that the new policy must have. It vouches for a policy that the sandbox could
        /// have written.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        hash: Option<String>,
    },
    Approve {
        id: u64,
    },
    Reject {
        id: u64,
    },
}

/// A supervisor's answer to one request.
#[derive(Default, Serialize, Deserialize)]
pub struct Reply {
    pub ok: bool,
    /// What was done.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The compiler's messages about a reloaded policy, rendered for a terminal.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub diagnostics: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<Status>,
}

impl Reply {
    pub fn done(message: impl Into<String>) -> Self {
        Self { ok: true, message: Some(message.into()), ..Self::default() }
    }

    pub fn failed(error: impl std::fmt::Display) -> Self {
        Self { error: Some(error.to_string()), ..Self::default() }
    }
}

impl<E: std::fmt::Display> From<Result<String, E>> for Reply {
    fn from(result: Result<String, E>) -> Self {
        result.map_or_else(Self::failed, Self::done)
    }
}

/// A running sandbox, as `aee-shim ps` shows it.
#[derive(Default, Serialize, Deserialize)]
pub struct Status {
    pub version: u32,
    pub name: String,
    /// The supervisor's process ID.
    pub pid: u32,
    pub state: SandboxState,
    pub command: Vec<String>,
    pub workspace: String,
    pub copy_on_write: bool,
    /// The time since the launch.
    pub seconds: f64,
    pub policy_hash: String,
    pub socket: String,
    pub log: Option<String>,
    pub limits: Vec<Usage>,
    pub waiting: Vec<Waiting>,
}

/// Says whether a sandbox's processes are running.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SandboxState {
    Running,
    Paused,
    /// The supervisor gives no answer, as after Ctrl-Z.
    #[default]
    Silent,
}

/// How much of one limit is used. The amounts are in bytes, CPUs, seconds or per cent, or are a count.
#[derive(Serialize, Deserialize)]
pub struct Usage {
    pub resource: String,
    pub limit: f64,
    /// This is `None` where nothing measures the resource.
    pub used: Option<f64>,
    pub rule: String,
}

/// A request that an `ask` rule holds until it is approved or rejected.
#[derive(Serialize, Deserialize)]
pub struct Waiting {
    pub id: u64,
    pub request: String,
    pub detail: String,
    pub rule: String,
    pub because: Option<String>,
    pub seconds_left: f64,
}

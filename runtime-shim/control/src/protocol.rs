//! One JSON object a line, each way. Orchestrators rely on these, so fields are only ever added.

use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Request {
    Status,
    Pause,
    Resume,
    Kill,
    Reload {
        /// The start of the hash that the policy must have. It vouches for one that the sandbox could have written.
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

#[derive(Default, Serialize, Deserialize)]
pub struct Reply {
    pub ok: bool,
    /// What was done.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Of a reloaded policy, rendered for a terminal.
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

#[derive(Default, Serialize, Deserialize)]
pub struct Status {
    pub version: u32,
    pub name: String,
    /// The supervisor's.
    pub pid: u32,
    pub state: SandboxState,
    pub command: Vec<String>,
    pub workspace: String,
    pub copy_on_write: bool,
    /// Since the launch.
    pub seconds: f64,
    pub policy_hash: String,
    pub socket: String,
    pub log: Option<String>,
    pub limits: Vec<Usage>,
    pub waiting: Vec<Waiting>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SandboxState {
    Running,
    Paused,
    /// The supervisor gives no answer, as after Ctrl-Z.
    #[default]
    Silent,
}

/// In bytes, CPUs, seconds, per cent or a count.
#[derive(Serialize, Deserialize)]
pub struct Usage {
    pub resource: String,
    pub limit: f64,
    /// `None` where nothing measures it.
    pub used: Option<f64>,
    pub rule: String,
}

#[derive(Serialize, Deserialize)]
pub struct Waiting {
    pub id: u64,
    pub request: String,
    pub detail: String,
    pub rule: String,
    pub because: Option<String>,
    pub seconds_left: f64,
}

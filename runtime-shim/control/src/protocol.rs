//! Defines the messages on a control socket: one JSON object a line, in each direction.
//!
//! Orchestrators rely on these, so fields are only ever added.

use serde::{Deserialize, Serialize};

use crate::command::{CommandOptions, Word};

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
    /// Adds one statement to the policy in force.
    Allow {
        rule: String,
        /// The statement is also appended to the policy's file.
        #[serde(default)]
        save: bool,
    },
    Approve {
        id: u64,
        #[serde(default)]
        scope: ApprovalScope,
    },
    Reject {
        id: u64,
    },
    /// Runs a program. This and the next two take over their connection.
    Exec {
        argv: Vec<Word>,
        #[serde(flatten)]
        options: CommandOptions,
    },
    ReadFile {
        path: Word,
        #[serde(flatten)]
        options: CommandOptions,
    },
    WriteFile {
        path: Word,
        #[serde(flatten)]
        options: CommandOptions,
    },
    Snapshot {
        label: String,
    },
    Rollback {
        label: String,
    },
    /// Makes a layer of this name, which starts where the sandbox's files are now.
    Fork {
        name: String,
    },
    /// Saves the present state of the sandbox's layer without a label, for `changes` to read.
    Capture,
}

impl Request {
    /// Returns whether the rest of the connection belongs to this request.
    pub fn takes_connection(&self) -> bool {
        matches!(self, Self::Exec { .. } | Self::ReadFile { .. } | Self::WriteFile { .. })
    }
}

/// Says how far an approval reaches.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ApprovalScope {
    /// It lets the one waiting request through.
    #[default]
    Once,
    /// It lets the same request through until the sandbox ends.
    Run,
    /// It also saves the rule that allows the request to the policy's file.
    Saved,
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
    /// The latest distinct denials, newest first.
    #[serde(default)]
    pub denials: Vec<RecentDenial>,
    #[serde(default)]
    pub ports: Vec<Port>,
    /// How many commands of `exec`, `read_file` and `write_file` are running.
    #[serde(default)]
    pub commands: usize,
    /// The labels of the layer's snapshots.
    #[serde(default)]
    pub snapshots: Vec<String>,
    /// The labels that the sandbox holds, in the order in which it gained them.
    #[serde(default)]
    pub labels: Vec<HeldLabel>,
}

/// A label, and the access that gave it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HeldLabel {
    pub name: String,
    pub request: String,
    /// The `label` statement as `file:line`, or `None` if the label comes from an earlier run.
    pub rule: Option<String>,
}

impl std::fmt::Display for HeldLabel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let source = self.rule.as_deref().unwrap_or("from an earlier run");
        write!(f, "label {}: by {} ({source})", self.name, self.request)
    }
}

/// A port of the host's loopback that leads to a port of the sandbox's.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Port {
    pub inside: u16,
    pub host: u16,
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
    /// What cached tokens count for in `used`, if they do not count in full.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cached_percent: Option<u8>,
    pub rule: String,
}

/// A request that an `ask` rule or `--ask` holds until it is approved or rejected.
#[derive(Serialize, Deserialize)]
pub struct Waiting {
    pub id: u64,
    pub request: String,
    pub detail: String,
    pub rule: String,
    pub because: Option<String>,
    pub seconds_left: f64,
    /// The start of the request's body, as text. It is empty if there is none.
    #[serde(default)]
    pub body: String,
    /// Under `--ask`, this is the statement that an approval for the run adds.
    #[serde(default)]
    pub would_allow: Option<String>,
}

/// A request that was denied, once or more.
#[derive(Clone, Serialize, Deserialize)]
pub struct RecentDenial {
    pub request: String,
    /// What the user is told of it.
    pub message: String,
    /// The statement that would allow it, if one can be added to the running sandbox.
    pub would_allow: Option<String>,
    pub count: u64,
    /// The time since it was last denied.
    pub seconds_ago: f64,
}

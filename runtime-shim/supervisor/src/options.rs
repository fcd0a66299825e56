//! Defines what a caller says about the sandbox that it wants.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aee_control::Reply;
use aee_denials::CallLearner;
use aee_plan::Plan;
use rustix::process::Pid;

/// Says what keeps the sandbox from the host.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Isolation {
    /// Namespaces are used, or Landlock alone where the host refuses them.
    #[default]
    Auto,
    Namespaces,
    Landlock,
}

/// Describes one run.
pub struct Options {
    pub plan: Plan,
    /// These are the files that the plan came from. They are read-only inside.
    pub controls: Vec<PathBuf>,
    pub workspace: Option<PathBuf>,
    pub audit: Option<PathBuf>,
    /// Each record is sent to this collector too.
    pub otlp: Option<aee_otlp::Collector>,
    /// The command starts even if the host cannot enforce every rule.
    pub best_effort: bool,
    /// The sandbox shares the host's network, under eBPF programs.
    pub direct: bool,
    pub isolation: Isolation,
    /// This is empty if `stay` is set.
    pub command: Vec<OsString>,
    /// The sandbox has no command of its own, and waits for those of `exec`.
    pub stay: Option<Stay>,
    /// The command is the MCP server of this name, and its messages are filtered.
    pub server: Option<String>,
    /// This collects the definitions that the run is shown.
    pub pinning: Option<Arc<aee_gateway::Pinning>>,
    /// A probe takes the command's place. The gateway then decides and records as usual, but dials nothing
    /// and prints nothing.
    pub probe: Option<aee_confine::Probe>,
    pub name: Option<String>,
    /// This reads the policy again. Without it there is no control socket.
    pub source: Option<Box<dyn PolicySource>>,
    /// A request that no rule decides waits for an answer.
    pub ask: bool,
    pub approval_timeout: Duration,
    pub copy_on_write: bool,
    /// A snapshot is taken before each model turn, if files have changed.
    pub snapshots_turns: bool,
    /// The shim also names the files that are missing inside because no rule grants them.
    pub trace: bool,
    pub learner: Option<Arc<dyn Learner>>,
    /// The launch takes this out, if it has been read ahead.
    pub system_trust: Mutex<Option<crate::prepare::SystemTrust>>,
}

/// Says how long a sandbox with no command of its own lasts, and who hears that it has started.
pub struct Stay {
    /// The sandbox ends when this process does.
    pub owner: Option<Pid>,
    /// The sandbox ends when no command has run for this long.
    pub idle_timeout: Option<Duration>,
    /// This is given the status once the sandbox takes commands, or the error if it cannot be built.
    pub announce: Box<dyn Fn(Reply) + Sync>,
}

impl Options {
    /// Returns the options of a run with no command and no flag.
    pub fn new(plan: Plan, controls: Vec<PathBuf>) -> Self {
        Self {
            plan,
            controls,
            workspace: None,
            audit: None,
            otlp: None,
            best_effort: false,
            direct: false,
            isolation: Isolation::Auto,
            command: Vec::new(),
            stay: None,
            server: None,
            pinning: None,
            probe: None,
            name: None,
            source: None,
            ask: false,
            approval_timeout: aee_gateway::USUAL_APPROVAL_TIMEOUT,
            copy_on_write: false,
            snapshots_turns: false,
            trace: false,
            learner: None,
            system_trust: Mutex::default(),
        }
    }

    /// Whether the user has asked for the record, in a file or at a collector.
    pub fn is_audited(&self) -> bool {
        self.audit.is_some() || self.otlp.is_some()
    }

    /// Whether the run has a log: one that the user has asked for, or a named sandbox's recent records.
    pub(crate) fn has_log(&self) -> bool {
        self.is_audited() || (self.name.is_some() && self.source.is_some())
    }
}

/// The files and modules that a sandbox's policy came from.
pub trait PolicySource: Sync {
    /// Compiles them as they are now, with the `added` statements.
    fn read(&self, added: &[String]) -> Reloaded;
    /// Returns where the `deny` is that beats the allow `statement`, which is one of those `added`.
    fn overruling_deny(&self, added: &[String], statement: &str) -> Option<String>;
    /// Returns the absolute path of the file that `save` would write, which may not exist yet.
    fn file_to_save(&self) -> std::io::Result<PathBuf>;
    /// Makes these statements part of what `read` compiles. Returns where they are, and how to use them.
    fn save(&self, statements: &[String]) -> std::io::Result<String>;
}

/// The result of reading a running sandbox's policy again.
pub struct Reloaded {
    /// The plan comes with the files that it was compiled from.
    pub plan: Result<(Plan, Vec<PathBuf>), Box<dyn std::error::Error + Send + Sync>>,
    /// The compiler's messages, rendered for a terminal.
    pub diagnostics: String,
}

/// Hears what a trusted command does on the network, as well as its files and system calls.
pub trait Learner: CallLearner {
    fn network(&self, event: &aee_gateway::Event<'_>);
}

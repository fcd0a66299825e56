//! Runs one sandbox from outside it: terminal, signals, network, limits, the broker's questions, the audit log and the control socket.

mod advice;
mod answers;
mod audit;
mod brokering;
mod control;
mod denials;
mod doctor;
mod ending;
mod enforcement;
mod inspection;
mod landlock_only;
mod launch;
mod limits;
mod mcp;
mod network;
mod notice;
mod orphans;
mod outlet;
mod program;
mod run;
mod session;
mod terminal;
mod trace;
mod unkept;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use aee_plan::Plan;
pub use aee_sys::ErasingAllocator;
pub use denials::PROBED_CALLS;
pub use doctor::{Diagnosis, diagnose};
pub use launch::{home, workspace};
pub use notice::say;
pub use trace::{Learner, Need, Touch};

/// The sandbox could not be set up, and the command never ran.
pub const SETUP_FAILED: u8 = 125;

/// What keeps the sandbox from the host.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Isolation {
    /// Namespaces, or Landlock where the host refuses them.
    #[default]
    Auto,
    Namespaces,
    Landlock,
}

pub struct Options {
    pub plan: Plan,
    /// The files that the plan came from.
    pub controls: Vec<PathBuf>,
    pub workspace: Option<PathBuf>,
    pub audit: Option<PathBuf>,
    pub best_effort: bool,
    /// The sandbox shares the host's network, under eBPF programs.
    pub direct: bool,
    pub isolation: Isolation,
    pub command: Vec<OsString>,
    /// The command is the MCP server of this name, and its messages are filtered.
    pub server: Option<String>,
    /// Takes the command's place. The gateway then decides and records as usual, but dials nothing and says nothing.
    pub probe: Option<aee_confine::Probe>,
    pub name: Option<String>,
    /// Reads the policy again. Without it there is no control socket.
    pub reload: Option<Box<dyn Fn() -> Reloaded + Sync>>,
    pub copy_on_write: bool,
    /// Also names the files that are missing inside because no rule grants them.
    pub trace: bool,
    pub learner: Option<Arc<dyn Learner>>,
}

pub struct Reloaded {
    /// With the files that it came from.
    pub plan: Result<(Plan, Vec<PathBuf>), String>,
    /// Rendered for a terminal.
    pub diagnostics: String,
}

impl Options {
    pub fn new(plan: Plan, controls: Vec<PathBuf>) -> Self {
        let (workspace, audit, best_effort, direct, command, server, probe) = Default::default();
        let (name, reload, copy_on_write, trace, learner, isolation) = Default::default();
        Self {
            plan,
            controls,
            workspace,
            audit,
            best_effort,
            direct,
            isolation,
            command,
            server,
            probe,
            name,
            reload,
            copy_on_write,
            trace,
            learner,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Layout(#[from] aee_files::Error),
    #[error(transparent)]
    Direct(#[from] aee_direct::Error),
    #[error(transparent)]
    Layers(#[from] aee_layers::Error),
    #[error(transparent)]
    Setup(#[from] aee_confine::Failure),
    /// The host refuses namespaces, and for this further reason Landlock cannot stand in.
    #[error("{0}")]
    NoIsolation(aee_confine::Failure, String),
}

impl Error {
    /// What went wrong, then what to do about it.
    fn lines(&self) -> Vec<String> {
        let advice = match self {
            Self::Setup(failure) => advice::for_failure(failure),
            Self::NoIsolation(failure, why) => [vec![why.clone()], advice::for_failure(failure)].concat(),
            _ => Vec::new(),
        };
        [self.to_string()].into_iter().chain(advice).collect()
    }
}

/// Returns the shim's exit status.
pub fn run(options: &Options) -> u8 {
    // Until init has been forked, so that it inherits no secret.
    ErasingAllocator::erase_freed_memory(true);
    let status = run::run(options).unwrap_or_else(|error| {
        error.lines().iter().for_each(say);
        SETUP_FAILED
    });
    notice::flush();
    status
}

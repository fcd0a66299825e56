//! Says why a sandbox did not start, and what the user can do about it.

use aee_enforcement::advice;

/// The shim's exit status when the sandbox could not be set up, and the command never ran.
pub const SETUP_FAILED: u8 = 125;
/// A shell's exit status for a command that does not exist.
pub const NOT_FOUND: u8 = 127;

/// Why a sandbox did not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The run cannot be made as it was asked for. The text says why, and what to do.
    #[error("{0}")]
    Refused(String),
    /// The command is a program that the policy names, and it is not on `PATH`.
    #[error("{0}")]
    NotInstalled(String),
    #[error(transparent)]
    Files(#[from] aee_files::Error),
    #[error(transparent)]
    Direct(#[from] aee_direct::Error),
    #[error(transparent)]
    Layers(#[from] aee_layers::Error),
    #[error(transparent)]
    Audit(#[from] aee_audit::OpenError),
    #[error(transparent)]
    Export(#[from] aee_otlp::StartError),
    #[error(transparent)]
    Setup(#[from] aee_confine::Failure),
    /// The host refuses namespaces, and for this further reason Landlock cannot stand in.
    #[error("{0}")]
    NoIsolation(aee_confine::Failure, String),
}

impl From<aee_files::IoFault> for Error {
    fn from(fault: aee_files::IoFault) -> Self {
        Self::Files(fault.into())
    }
}

impl Error {
    /// Returns the shim's exit status.
    pub fn status(&self) -> u8 {
        if let Self::NotInstalled(_) = self { NOT_FOUND } else { SETUP_FAILED }
    }

    /// Returns what went wrong, and then what to do about it.
    pub fn lines(&self) -> Vec<String> {
        let advice = match self {
            Self::Setup(failure) => advice::for_failure(failure),
            Self::NoIsolation(failure, why) => [vec![why.clone()], advice::for_failure(failure)].concat(),
            _ => Vec::new(),
        };
        [self.to_string()].into_iter().chain(advice).collect()
    }
}

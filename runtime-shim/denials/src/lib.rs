//! Names each file and system call that a sandbox is denied, with the rule behind that and the line that
//! would allow it.
//!
//! Nothing is decided here. The broker and the kernel decide, and this only explains and records.

pub mod command;
mod learner;
mod reporter;
mod trace;
mod transfer;
mod wording;

pub use learner::{CallLearner, FileNeed, FileUse};
pub use reporter::{DenialReporter, DenialSettings, PROBED_CALLS};
pub use trace::{Tracer, tracing_filter};
pub use transfer::denial_of_access;
pub use wording::Denial;

//! Finds what is unwise in a policy that compiles, and explains its verdicts.
//!
//! Nothing here changes what a sandbox allows, and no launch waits for it.

pub mod breadth;
mod channels;
pub mod explain;
mod history;
mod leaks;
pub mod programs;
mod review;

pub use channels::{Channel, channels, still_open};
pub use history::DeniedFilesInGit;
pub use leaks::{BadSource, leaks};
pub use review::review;

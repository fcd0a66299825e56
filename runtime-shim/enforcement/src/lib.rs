//! Says how a host enforces each rule of a plan, and what to do about a host that falls short.
//!
//! `doctor` prints this, and a launch stops on it. The host is a value, so tests can play any.

pub mod advice;
mod host;
mod summary;
mod tracing;

pub use host::{EnforcedRule, Enforcement, Host, LandlockOnlyReason, NO_LANDLOCK, Shortfall, shortfall};

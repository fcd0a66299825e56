//! Runs one sandbox from outside it, in four steps that each have a module and a type.
//!
//! 1. `prepare` turns the plan into a description of a sandbox for this host: `Prepared`.
//! 2. `spawn` forks the sandbox's init, which builds it and then waits: `Spawned`.
//! 3. `serve` starts the command, and handles its terminal, signals, network and control socket: `Session`.
//! 4. `finish` turns the way that it ended into an exit status: `Ended`.
//!
//! `run` puts the steps in order, and is the place to start reading.

mod ahead;
mod commands;
mod errands;
mod error;
mod finish;
mod label_gate;
mod network;
mod options;
mod prepare;
mod programs;
mod run;
mod serve;
mod signing;
mod spawn;

mod unkept;
mod workspace;

pub use aee_gateway::Pinning;
pub use aee_otlp::Collector;
pub use aee_sys::ErasingAllocator;
pub use ahead::with_work_ahead;
pub use error::{Error, SETUP_FAILED};
pub use options::{Isolation, Learner, Options, PolicySource, Reloaded, Stay};
pub use run::{Rehearsal, rehearse, run};
pub use workspace::{home, workspace};

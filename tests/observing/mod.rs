//! Watching and steering a sandbox: the audit log, the control socket, `--trace`, `learn` and `verify`.

mod audit;
pub mod learn;
mod steering;
mod trace;
mod verify;

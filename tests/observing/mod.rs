//! Watching and steering a sandbox: the audit log, the control socket, `--trace`, `learn` and `verify`.

mod activity;
mod audit;
mod file_reload;
pub mod learn;
mod otlp;
mod report;
mod signing;
mod steering;
mod top;
mod trace;
mod verify;

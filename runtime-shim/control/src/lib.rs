//! Implements the control sockets: where they are, who may use one, and what is said over it.
//!
//! There is no daemon. Each supervisor listens on `NAME.sock`, and a socket that refuses connections was left
//! by a dead one.

mod client;
mod command;
mod directory;
mod listener;
mod protocol;
mod server;
mod status;

pub use crate::client::Client;
pub use crate::command::{
    ClientEvent, CommandDenial, CommandEvent, CommandExit, CommandOptions, Data, TerminalOptions, Word,
};
pub use crate::directory::{Directory, InvalidName, check_name, fresh_name};
pub use crate::listener::Listener;
pub use crate::protocol::{
    ApprovalScope, HeldLabel, Port, RecentDenial, Reply, Request, SandboxState, Status, Usage, VERSION,
    Waiting,
};
pub use crate::server::{
    BadRequest, ControlCall, ControlServer, CpuSampler, MAX_LINE_BYTES, send_with_descriptors,
};
pub use crate::status::{STATUS_TIMEOUT, amount, status};

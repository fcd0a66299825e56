//! The shim's own output: notices on standard error, and writes to streams whose reader may stall.
//!
//! Text that comes from the sandbox is escaped, so that it cannot pass for the shim's or steer a terminal.

mod inert;
mod notice;
mod outlet;

pub use inert::Inert;
pub use notice::{Notices, flush, queue_notices, say, say_and_wait, set_raw_terminal};
pub use outlet::{
    ENDING_SIGNALS, Outlet, stop_waiting_for_readers, unread, wait_for_reader, wait_for_writer, write_all,
};

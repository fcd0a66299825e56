//! Writes the shim's own output: notices on standard error, and data for streams whose reader may stall.
//!
//! Text that comes from the sandbox is escaped, so that it cannot pass for the shim's or steer a terminal.

mod background_writer;
mod delivery;
mod held;
mod notice;
mod safe_json;

pub use background_writer::{
    BackgroundWriter, ENDING_SIGNALS, stop_waiting_for_readers, unread_error, wait_for_reader,
    wait_for_writer, write_all,
};
pub use delivery::{flush, queue_notices, set_raw_terminal};
pub use held::{hold_notices_while, ring_if_screen_is_taken, show_held_notices, stop_holding_notices};
pub use notice::{Notices, say, say_and_wait};
pub use safe_json::SafeJson;

//! Writes lines to standard error.
//!
//! Between `queue_notices` and `flush` a thread writes them, so that a stalled reader cannot hold up the
//! shim.

use std::io::stderr;
use std::os::fd::AsFd;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aee_plan::printable;

use crate::background_writer::{BackgroundWriter, write_all};

/// Standard error is a terminal that will not add the carriage return itself.
static RAW_TERMINAL: AtomicBool = AtomicBool::new(false);

/// `send` waits this long for its line to be written, so that it comes before what the command prints next.
const ORDERING_WAIT: Duration = Duration::from_millis(200);

/// How lines reach standard error.
enum Delivery {
    Direct,
    /// Lines go through a background writer, which the first of them starts.
    Queued(Option<BackgroundWriter>),
}

static DELIVERY: Mutex<Delivery> = Mutex::new(Delivery::Direct);

pub(crate) fn send(bytes: Vec<u8>) {
    let Ok(mut delivery) = DELIVERY.lock() else { return };
    if let Delivery::Queued(writer @ None) = &mut *delivery {
        *writer = stderr().as_fd().try_clone_to_owned().and_then(BackgroundWriter::start).ok();
    }
    let Delivery::Queued(Some(writer)) = &mut *delivery else {
        drop(delivery);
        return drop(write_all(stderr().as_fd(), &bytes));
    };
    let was_backed_up = writer.is_backed_up();
    writer.send(bytes);
    if !was_backed_up {
        writer.wait_for_writes(ORDERING_WAIT);
    }
}

/// Says whether standard error is a terminal in raw mode, where a line must end in a carriage return too.
pub fn set_raw_terminal(is_raw: bool) {
    RAW_TERMINAL.store(is_raw, Ordering::Relaxed);
}

pub(crate) fn line(text: &str) -> Vec<u8> {
    let end = if RAW_TERMINAL.load(Ordering::Relaxed) { "\r\n" } else { "\n" };
    format!("aee: {}{end}", printable(text)).into_bytes()
}

/// Keeps a full standard error from holding up the shim, until `flush`. Call it only once init has been
/// forked, since it leads to a thread being started.
pub fn queue_notices() {
    if let Ok(mut delivery) = DELIVERY.lock() {
        *delivery = Delivery::Queued(None);
    }
}

/// Waits for the queued notices to be written, and makes later ones direct again.
pub fn flush() {
    let delivery = DELIVERY.lock().map(|mut delivery| std::mem::replace(&mut *delivery, Delivery::Direct));
    if let Ok(Delivery::Queued(Some(writer))) = delivery {
        writer.close();
    }
}

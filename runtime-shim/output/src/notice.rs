//! The shim's own voice, on standard error.

use std::collections::HashSet;
use std::io::stderr;
use std::os::fd::AsFd;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aee_plan::printable;

use crate::background_writer::{BackgroundWriter, write_all};

/// Distinct notices of one kind, so that the sandbox cannot flood the terminal through us.
const MAX_NOTICES: usize = 100;
const MAX_NOTICE_BYTES: usize = 64 << 10;

/// Standard error is a terminal that will not add the carriage return itself.
static RAW_TERMINAL: AtomicBool = AtomicBool::new(false);

/// How long `say` waits for its line to be written, so that it comes before what the command prints next.
const ORDERING_WAIT: Duration = Duration::from_millis(200);

/// How lines reach standard error.
enum Delivery {
    Direct,
    /// The outlet is started by the first line.
    Queued(Option<BackgroundWriter>),
}

static DELIVERY: Mutex<Delivery> = Mutex::new(Delivery::Direct);

/// One line. Names from inside the sandbox cannot break out of it.
pub fn say(text: impl AsRef<str>) {
    let Ok(mut delivery) = DELIVERY.lock() else { return };
    if let Delivery::Queued(writer @ None) = &mut *delivery {
        *writer = stderr().as_fd().try_clone_to_owned().and_then(BackgroundWriter::start).ok();
    }
    let Delivery::Queued(Some(writer)) = &mut *delivery else {
        drop(delivery);
        return say_and_wait(text);
    };
    let was_backed_up = writer.is_backed_up();
    writer.send(line(text.as_ref()));
    if !was_backed_up {
        writer.wait_for_writes(ORDERING_WAIT);
    }
}

/// As `say`, for a thread that may wait for the reader for ever.
pub fn say_and_wait(text: impl AsRef<str>) {
    let _ = write_all(stderr().as_fd(), &line(text.as_ref()));
}

/// Says whether standard error is a terminal in raw mode, where a line must end in a carriage return too.
pub fn set_raw_terminal(is_raw: bool) {
    RAW_TERMINAL.store(is_raw, Ordering::Relaxed);
}

fn line(text: &str) -> Vec<u8> {
    let end = if RAW_TERMINAL.load(Ordering::Relaxed) { "\r\n" } else { "\n" };
    format!("aee: {}{end}", printable(text)).into_bytes()
}

/// Keeps a full standard error from holding up the shim, until `flush`. Call it once init has been forked.
pub fn queue_notices() {
    if let Ok(mut delivery) = DELIVERY.lock() {
        *delivery = Delivery::Queued(None);
    }
}

pub fn flush() {
    let delivery = DELIVERY.lock().map(|mut delivery| std::mem::replace(&mut *delivery, Delivery::Direct));
    if let Ok(Delivery::Queued(Some(writer))) = delivery {
        writer.close();
    }
}

/// Notices that the sandbox can cause. Each is said once.
#[derive(Default)]
pub struct Notices {
    /// With their bytes in all.
    said: Mutex<(HashSet<String>, usize)>,
    silent: bool,
}

impl Notices {
    pub fn silent() -> Self {
        Self { silent: true, ..Self::default() }
    }

    pub fn say(&self, text: String) {
        let Ok(mut guard) = self.said.lock() else { return };
        let (said, bytes) = &mut *guard;
        let is_full = |count, bytes| count >= MAX_NOTICES || bytes >= MAX_NOTICE_BYTES;
        if !self.silent && !is_full(said.len(), *bytes) && said.insert(text.clone()) {
            *bytes += text.len();
            say(text);
            if is_full(said.len(), *bytes) {
                say("no more of these will be shown; --audit FILE records more");
            }
        }
    }
}

//! The shim's own voice, on standard error.

use std::collections::HashSet;
use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use aee_plan::printable;

/// Distinct notices of one kind, so that the sandbox cannot flood the terminal through us.
const MAX_NOTICES: usize = 100;
const MAX_NOTICE_BYTES: usize = 64 << 10;

/// Standard error is a terminal that will not add the carriage return itself.
pub(crate) static RAW_TERMINAL: AtomicBool = AtomicBool::new(false);

/// One line. Names from inside the sandbox cannot break out of it.
pub fn say(text: impl AsRef<str>) {
    let end = if RAW_TERMINAL.load(Ordering::Relaxed) { "\r\n" } else { "\n" };
    let _ = std::io::stderr().write_all(format!("aee: {}{end}", printable(text.as_ref())).as_bytes());
}

/// Notices that the sandbox can cause. Each is said once.
#[derive(Default)]
pub(crate) struct Notices {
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

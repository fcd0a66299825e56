//! The shim's own voice, on standard error.

use std::collections::HashSet;
use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use aee_plan::printable;

/// Distinct notices of one kind, so that the sandbox cannot flood the terminal through us.
const MAX_NOTICES: usize = 100;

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
    said: Mutex<HashSet<String>>,
    silent: bool,
}

impl Notices {
    pub fn silent() -> Self {
        Self { silent: true, ..Self::default() }
    }

    pub fn say(&self, text: String) {
        let Ok(mut said) = self.said.lock() else { return };
        if !self.silent && said.len() < MAX_NOTICES && said.insert(text.clone()) {
            say(text);
            if said.len() == MAX_NOTICES {
                say("no more of these will be shown; --audit FILE records them all");
            }
        }
    }
}

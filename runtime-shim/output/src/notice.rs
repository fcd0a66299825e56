//! Prints the shim's notices on standard error, each as one line that starts with `aee:`.

use std::collections::HashSet;
use std::io::stderr;
use std::os::fd::AsFd;
use std::sync::Mutex;

use crate::background_writer::write_all;
use crate::delivery::{line, send};
use crate::held::hold;

/// One `Notices` prints at most this many, so that the sandbox cannot flood the terminal through the shim.
const MAX_NOTICES: usize = 100;
const MAX_NOTICE_BYTES: usize = 64 << 10;

/// Prints one line. Control characters are escaped, so a name from inside the sandbox cannot break out of it.
pub fn say(text: impl AsRef<str>) {
    if !hold(text.as_ref()) {
        send(line(text.as_ref()));
    }
}

/// Like `say`, but for a thread that may wait for the reader for ever.
pub fn say_and_wait(text: impl AsRef<str>) {
    if !hold(text.as_ref()) {
        let _ = write_all(stderr().as_fd(), &line(text.as_ref()));
    }
}

/// Prints notices that the sandbox can cause: each only once, and only up to a limit.
#[derive(Default)]
pub struct Notices {
    /// The notices that have been printed, and their total size in bytes.
    said: Mutex<(HashSet<String>, usize)>,
    silent: bool,
}

impl Notices {
    /// Returns a `Notices` that prints nothing.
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

//! Holds notices back while a full-screen program owns the terminal, so that none is drawn over it.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::delivery::{line, send};

/// Only the latest notices are shown afterwards, so that they do not push the program's last words off the screen.
const MAX_HELD: usize = 20;
const BELL: &[u8] = b"\x07";

struct Held {
    is_taken: Option<Box<dyn Fn() -> bool + Send>>,
    notices: VecDeque<String>,
    dropped: usize,
}

static HELD: Mutex<Held> = Mutex::new(Held { is_taken: None, notices: VecDeque::new(), dropped: 0 });

fn held() -> MutexGuard<'static, Held> {
    HELD.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Held {
    fn is_taken(&self) -> bool {
        self.is_taken.as_ref().is_some_and(|is_taken| is_taken())
    }
}

/// From now on, holds each notice that comes while `is_taken` says that a program owns the screen.
pub fn hold_notices_while(is_taken: impl Fn() -> bool + Send + 'static) {
    held().is_taken = Some(Box::new(is_taken));
}

/// Shows the held notices, and holds no more.
pub fn stop_holding_notices() {
    held().is_taken = None;
    show_held_notices();
}

/// Shows the held notices if the screen has been given back.
pub fn show_held_notices() {
    let mut held = held();
    if held.notices.is_empty() || held.is_taken() {
        return;
    }
    let (notices, dropped) = (std::mem::take(&mut held.notices), std::mem::take(&mut held.dropped));
    drop(held);
    if dropped > 0 {
        send(line(&format!("{dropped} earlier notices are left out; --audit FILE records every denial")));
    }
    for notice in notices {
        send(line(&notice));
    }
}

/// Rings the terminal's bell if a program owns the screen, and returns whether one does.
pub fn ring_if_screen_is_taken() -> bool {
    let is_taken = held().is_taken();
    if is_taken {
        send(BELL.to_vec());
    }
    is_taken
}

/// Keeps `text` for later if a program owns the screen, and returns whether it did.
pub(crate) fn hold(text: &str) -> bool {
    let mut held = held();
    let is_taken = held.is_taken();
    if is_taken {
        held.notices.push_back(text.to_owned());
        held.dropped += usize::from(held.notices.len() > MAX_HELD && held.notices.pop_front().is_some());
    }
    is_taken
}

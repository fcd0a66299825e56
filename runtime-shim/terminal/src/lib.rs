//! Relays between the caller's terminal and the sandbox's own.
//!
//! When the command has the terminal to itself, the caller's is put in raw mode and the inner one does the
//! line editing and signals. In a pipeline, another program may want the keyboard, so it is taken only once
//! the command changes its terminal's modes, or typed input stays unread.

mod clipboard;
mod modes;

use std::io::{self, IsTerminal};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread, read, write};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{
    LocalModes, OptionalActions, SpecialCodeIndex, Termios, tcgetattr, tcgetpgrp, tcgetwinsize, tcsetattr,
    tcsetwinsize,
};

use self::clipboard::{ReplyFilter, RequestFilter};
use self::modes::ScreenModes;
use aee_output::{
    hold_notices_while, say, set_raw_terminal, show_held_notices, stop_holding_notices, wait_for_writer,
    write_all,
};

/// The relay checks this often whether it should take the keyboard.
const TICK: Duration = Duration::from_millis(50);
/// The size of the kernel's input buffer for a terminal, and so of the longest line.
const N_TTY_BUF_SIZE: usize = 4096;
const OUTPUT_BUFFER_BYTES: usize = 16 << 10;
/// A pseudoterminal holds less output than this.
const MAX_HELD_BYTES: usize = 128 << 10;
const MAX_TYPEAHEAD_LINES: usize = 64;
/// `wait_for_output` checks this many times, at this interval, whether the output has been read.
const OUTPUT_CHECKS: usize = 20;
const OUTPUT_CHECK_EVERY: Duration = Duration::from_millis(5);

/// Returns the standard stream on which the caller's terminal shows output.
fn screen() -> Option<BorrowedFd<'static>> {
    [stdout(), stderr(), stdin()].into_iter().find(IsTerminal::is_terminal)
}

/// Describes the pseudoterminal to make inside, if any standard stream is a terminal.
pub fn describe() -> Option<aee_confine::Terminal> {
    let screen = screen()?;
    let streams = [stdin(), stdout(), stderr()].map(|stream| stream.is_terminal());
    Some(aee_confine::Terminal::new(streams, tcgetattr(screen).ok()?, tcgetwinsize(screen).ok()?))
}

/// Copies between the caller's terminal and the sandbox's. A thread copies the output, and the supervisor's
/// main loop copies the input through `pump`. Dropping it restores the caller's modes.
pub struct Relay {
    master: OwnedFd,
    /// This channel closes when all output has been shown.
    output_done: Receiver<()>,
    progress: Arc<OutputProgress>,
    replies: ReplyFilter,
    /// The caller's terminal, for reading, even when standard input comes from elsewhere.
    keyboard: BorrowedFd<'static>,
    /// This is false without a keyboard, or once it has hung up.
    has_input: bool,
    /// Standard input and output are both terminals, so the command is not part of a pipeline.
    is_exclusive: bool,
    /// The keyboard is to be taken whenever the shim is in the foreground.
    wants_keyboard: bool,
    /// The modes that the sandbox's terminal started with.
    initial_modes: Termios,
    /// The caller's modes, for as long as its terminal is in raw mode.
    saved_modes: Option<Termios>,
    /// When input was first seen waiting on a keyboard that has not been taken.
    unread_since: Option<Instant>,
    /// Input that has been read, and not yet written to the sandbox's terminal.
    pending_input: Vec<u8>,
    /// The input that was read most recently.
    last_input: Vec<u8>,
}

/// How far the thread that copies the output has got.
#[derive(Default)]
struct OutputProgress {
    shown_bytes: AtomicUsize,
    /// It has shown all that it has read, and waits for more.
    is_waiting: AtomicBool,
}

impl Relay {
    /// Starts relaying. `master` is the master side of the sandbox's pseudoterminal.
    pub fn start(master: OwnedFd, terminal: &aee_confine::Terminal) -> io::Result<Self> {
        ioctl_fionbio(&master, true)?;
        let reader = master.try_clone()?;
        let is_on_alternate_screen = Arc::<AtomicBool>::default();
        if stderr().is_terminal() {
            hold_notices_while(owns_screen(
                master.try_clone()?,
                terminal,
                Arc::clone(&is_on_alternate_screen),
            ));
        }
        let progress = Arc::<OutputProgress>::default();
        let shared = Arc::clone(&progress);
        let (output_running, output_done) = mpsc::channel();
        std::thread::Builder::new().name("terminal".into()).spawn(move || {
            copy_output(&reader, &is_on_alternate_screen, &shared);
            drop(output_running);
        })?;
        let readable = |fd: &BorrowedFd<'_>| {
            fd.is_terminal() && fcntl_getfl(fd).is_ok_and(|flags| flags & OFlags::ACCMODE != OFlags::WRONLY)
        };
        let keyboard = [stdin(), stderr(), stdout()].into_iter().find(readable);
        let is_exclusive = matches!(terminal.streams, [true, true, _]);
        let mut relay = Self {
            master,
            output_done,
            progress,
            replies: ReplyFilter::default(),
            keyboard: keyboard.unwrap_or(stdin()),
            has_input: keyboard.is_some(),
            is_exclusive,
            wants_keyboard: is_exclusive,
            initial_modes: terminal.modes.clone(),
            saved_modes: None,
            unread_since: None,
            pending_input: Vec::new(),
            last_input: Vec::new(),
        };
        relay.take_keyboard();
        Ok(relay)
    }

    pub fn has_input(&self) -> bool {
        self.has_input
    }

    /// Returns whether this key was in the latest input, and forgets that input. Raw mode kept the key's
    /// signal from the caller's job, for which it was meant too.
    pub fn was_just_typed(&mut self, key: SpecialCodeIndex) -> bool {
        std::mem::take(&mut self.last_input).contains(&self.initial_modes.special_codes[key])
    }

    /// Returns what to wait for before the next `pump`: a descriptor, or else a timeout.
    pub fn interest(&self) -> (Option<PollFd<'_>>, Option<Duration>) {
        match self.saved_modes {
            _ if !self.has_input => (None, None),
            None => (None, Some(TICK)),
            Some(_) if self.pending_input.is_empty() => {
                (Some(PollFd::from_borrowed_fd(self.keyboard, PollFlags::IN)), None)
            }
            Some(_) => (Some(PollFd::new(&self.master, PollFlags::OUT)), None),
        }
    }

    /// Copies input to the sandbox if the descriptor from `interest` is `ready`, and otherwise tries to take
    /// the keyboard.
    pub fn pump(&mut self, ready: bool) {
        if !ready {
            return self.take_keyboard();
        }
        if self.pending_input.is_empty() {
            let mut buffer = [0; N_TTY_BUF_SIZE];
            match read(self.keyboard, &mut buffer) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                Ok(0) | Err(_) => self.has_input = false,
                Ok(length) => {
                    self.replies.pass(buffer.get(..length).unwrap_or_default(), &mut self.pending_input)
                }
            }
            self.last_input.clone_from(&self.pending_input);
        }
        match write(&self.master, &self.pending_input) {
            Ok(length) => drop(self.pending_input.drain(..length)),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(_) => self.pending_input.clear(),
        }
    }

    /// Puts the caller's terminal in raw mode, if the shim is in the foreground and the command wants input.
    fn take_keyboard(&mut self) {
        if !self.has_input || self.saved_modes.is_some() || !in_foreground(self.keyboard) {
            return;
        }
        if !self.wants_keyboard {
            let unread = ioctl_fionread(self.keyboard).is_ok_and(|bytes| bytes > 0);
            self.unread_since = unread.then(|| self.unread_since.unwrap_or_else(Instant::now));
            let changed = tcgetattr(&self.master)
                .is_ok_and(|modes| modes.local_modes != self.initial_modes.local_modes);
            self.wants_keyboard = changed || self.unread_since.is_some_and(|since| since.elapsed() >= TICK);
        }
        let Some(modes) = tcgetattr(self.keyboard).ok().filter(|_| self.wants_keyboard) else { return };
        self.keep_typeahead(&modes);
        let mut raw = modes.clone();
        raw.make_raw();
        if !self.is_exclusive {
            raw.output_modes = modes.output_modes;
        }
        if tcsetattr(self.keyboard, OptionalActions::Now, &raw).is_ok() {
            self.saved_modes = Some(modes);
            set_raw_terminal(self.is_exclusive && stderr().is_terminal());
        }
        self.resize();
    }

    /// Reads the lines that were typed ahead while the terminal is still in canonical mode. Raw mode would
    /// turn a Ctrl-D among them into a NUL.
    fn keep_typeahead(&mut self, modes: &Termios) {
        let mut line = [0; N_TTY_BUF_SIZE];
        let keyboard = self.keyboard;
        let waiting = || {
            poll(&mut [PollFd::from_borrowed_fd(keyboard, PollFlags::IN)], Some(&Default::default())) == Ok(1)
        };
        for _ in 0..MAX_TYPEAHEAD_LINES {
            match waiting().then(|| read(self.keyboard, &mut line)) {
                Some(Ok(0)) => self.pending_input.push(modes.special_codes[SpecialCodeIndex::VEOF]),
                Some(Ok(length)) => {
                    self.replies.pass(line.get(..length).unwrap_or_default(), &mut self.pending_input)
                }
                _ => return,
            }
        }
    }

    /// Gives the caller's terminal its modes back. `pump` takes it again when it can.
    pub fn release(&mut self) {
        if let Some(modes) = self.saved_modes.take() {
            let _ = tcsetattr(self.keyboard, OptionalActions::Now, &modes);
            set_raw_terminal(false);
        }
    }

    /// Waits briefly for the command's last output, such as what a full-screen program prints before it
    /// stops.
    pub fn wait_for_output(&self) {
        for _ in 0..OUTPUT_CHECKS {
            std::thread::sleep(OUTPUT_CHECK_EVERY);
            if ioctl_fionread(&self.master).is_ok_and(|bytes| bytes == 0) {
                return;
            }
        }
    }

    /// Gives the sandbox's terminal the window size of the caller's.
    pub fn resize(&self) {
        let _ = screen().map(|screen| tcsetwinsize(&self.master, tcgetwinsize(screen)?));
    }

    /// Waits until all output has been shown. Call it when no process is left inside, so that the output
    /// ends.
    pub fn finish(self) {
        wait_for_writer(&self.output_done);
    }

    /// Waits until the command's output has been shown, where a process in the background may still have the
    /// terminal open. That ends the wait by falling silent for `patience`, or by writing more than a terminal holds.
    pub fn finish_within(self, patience: Duration) {
        let shown = || self.progress.shown_bytes.load(Ordering::SeqCst);
        let before = shown();
        while self.output_done.recv_timeout(patience) == Err(mpsc::RecvTimeoutError::Timeout) {
            let is_silent = ioctl_fionread(&self.master).is_ok_and(|bytes| bytes == 0)
                && self.progress.is_waiting.load(Ordering::SeqCst);
            if is_silent || shown() - before > MAX_HELD_BYTES {
                return;
            }
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.release();
        stop_holding_notices();
    }
}

/// Returns whether a shell or script shares the shim's terminal and is waiting for it.
pub fn is_foreground_job() -> bool {
    let foreground = screen().and_then(|screen| tcgetpgrp(screen).ok());
    foreground == Some(rustix::process::getpgrp())
        && rustix::process::getsid(None) != Ok(rustix::process::getpid())
}

/// Returns whether the shim may read the keyboard. A terminal that is not its controlling one has no job
/// control to respect.
fn in_foreground(keyboard: BorrowedFd<'_>) -> bool {
    tcgetpgrp(keyboard).ok().is_none_or(|group| group == rustix::process::getpgrp())
}

/// Returns a test of whether a program draws the screen itself: it is on the alternate screen, or it has turned
/// off line editing and takes single keys.
fn owns_screen(
    master: OwnedFd,
    terminal: &aee_confine::Terminal,
    is_on_alternate_screen: Arc<AtomicBool>,
) -> impl Fn() -> bool + use<> {
    let edits_lines = |modes: &Termios| modes.local_modes.contains(LocalModes::ICANON);
    let edited_lines = edits_lines(&terminal.modes);
    move || {
        is_on_alternate_screen.load(Ordering::Relaxed)
            || (edited_lines && tcgetattr(&master).is_ok_and(|modes| !edits_lines(&modes)))
    }
}

/// Copies the command's output to the caller's terminal, and at its end undoes the modes that it left set.
fn copy_output(master: &OwnedFd, is_on_alternate_screen: &AtomicBool, progress: &OutputProgress) {
    let screen = screen().unwrap_or(stderr());
    let mut buffer = vec![0; OUTPUT_BUFFER_BYTES];
    let mut requests = RequestFilter::default();
    let mut modes = ScreenModes::default();
    let mut output = Vec::new();
    let mut has_complained = false;
    loop {
        output.clear();
        match read(master, buffer.as_mut_slice()) {
            Ok(length @ 1..) => requests.pass(buffer.get(..length).unwrap_or_default(), &mut output),
            Err(Errno::AGAIN | Errno::INTR) => {
                progress.is_waiting.store(true, Ordering::SeqCst);
                let _ = poll(&mut [PollFd::new(master, PollFlags::IN)], None);
                progress.is_waiting.store(false, Ordering::SeqCst);
            }
            _ => break,
        }
        modes.follow(&output);
        // With the caller's terminal gone, output is dropped so that the command is not held up.
        is_on_alternate_screen.fetch_or(modes.is_on_alternate_screen(), Ordering::Relaxed);
        let _ = write_all(screen, &output);
        progress.shown_bytes.fetch_add(output.len(), Ordering::SeqCst);
        is_on_alternate_screen.store(modes.is_on_alternate_screen(), Ordering::Relaxed);
        show_held_notices();
        if requests.has_dropped && !std::mem::replace(&mut has_complained, true) {
            say("the command asked the terminal for the clipboard's contents, and that request was dropped");
        }
    }
    let _ = write_all(screen, modes.reset().as_bytes());
}

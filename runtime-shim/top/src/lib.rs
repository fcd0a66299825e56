//! Runs `aee-shim top`: a screen of the running sandboxes, on which one key answers a request.
//!
//! The main thread only draws and takes events. The keyboard, each sandbox and each answer have a thread of
//! their own, so no supervisor can hold up the screen.

mod app;
mod item;
mod sandboxes;
mod screen;
#[cfg(test)]
mod tests;
mod text;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use aee_control::{Directory, Reply, Status};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, DisableBracketedPaste, EnableBracketedPaste};
use ratatui::crossterm::execute;
use signal_hook::consts::{SIGHUP, TERM_SIGNALS};

use crate::app::{Action, App};
use crate::item::ItemKey;
use crate::sandboxes::Poller;

/// The screen is drawn at least this often.
const TICK: Duration = Duration::from_millis(200);

/// What the other threads tell the main one.
enum Event {
    /// What the terminal sent, and when it was read.
    Input(io::Result<event::Event>, Instant),
    /// The status of the sandbox with this name, or `None` if it has ended.
    Status(String, Option<Box<Status>>),
    /// The reply to the answer on this item.
    Reply(ItemKey, Box<Reply>),
}

/// Takes over the terminal until the user quits or a signal asks for that, and then restores it.
pub fn run(directory: Directory) -> io::Result<()> {
    let must_end = Arc::new(AtomicBool::new(false));
    for signal in TERM_SIGNALS.iter().chain(&[SIGHUP]) {
        signal_hook::flag::register(*signal, Arc::clone(&must_end))?;
    }
    let result = ratatui::try_init().and_then(|mut terminal| {
        // Pasted text then arrives as one event, and its letters answer nothing.
        execute!(io::stdout(), EnableBracketedPaste)?;
        show(&mut terminal, Arc::new(directory), &must_end)
    });
    let _ = execute!(io::stdout(), DisableBracketedPaste);
    result.and(ratatui::try_restore())
}

fn show(terminal: &mut DefaultTerminal, directory: Arc<Directory>, must_end: &AtomicBool) -> io::Result<()> {
    let (sender, events) = channel();
    read_input(sender.clone())?;
    let mut poller = Poller::new(Arc::clone(&directory), sender.clone());
    let mut app = App::default();
    while !must_end.load(Ordering::Relaxed) {
        for name in poller.find_new()? {
            app.found(name, Instant::now());
        }
        app.mark_silent(Instant::now());
        terminal.draw(|frame| screen::draw(frame, &mut app))?;
        app.drawn(Instant::now());
        for event in events.recv_timeout(TICK).into_iter().chain(events.try_iter()) {
            match event {
                Event::Status(name, status) => app.update(name, status.map(|status| *status), Instant::now()),
                Event::Reply(key, reply) => app.replied(&key, &reply),
                Event::Input(input, at) => {
                    match input?.as_key_press_event().and_then(|key| app.press(key, at)) {
                        Some(Action::Quit) => return Ok(()),
                        Some(Action::Send(key, request)) => {
                            sandboxes::send(Arc::clone(&directory), key, *request, sender.clone())?;
                        }
                        None => {}
                    }
                }
            }
        }
    }
    Ok(())
}

/// Reads the terminal on a thread, so that a key's time is right even while a slow terminal is being drawn.
fn read_input(events: Sender<Event>) -> io::Result<()> {
    let read = move || {
        loop {
            let input = event::read();
            let has_failed = input.is_err();
            if events.send(Event::Input(input, Instant::now())).is_err() || has_failed {
                return;
            }
        }
    };
    std::thread::Builder::new().name("input".into()).spawn(read).map(drop)
}

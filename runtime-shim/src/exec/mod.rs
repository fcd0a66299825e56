//! Implements `exec`: has a running sandbox start a command, and stands in for that command to the caller.

mod streams;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use aee_confine::Terminal;
use aee_control::{
    Client, ClientEvent, CommandEvent, CommandExit, CommandOptions, Directory, Request, TerminalOptions,
};
use aee_output::say;
use aee_supervisor::{SETUP_FAILED, home};
use aee_sys::Signals;
use aee_terminal::Relay;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Signal;

use self::streams::{OUTPUT_GRACE, Streams};
use crate::FAILED;
use crate::arguments::ExecArgs;

/// A supervisor that is busy with a large snapshot may take this long to answer.
const START_TIMEOUT: Duration = Duration::from_secs(120);
const KILLED: u8 = 128 + Signal::KILL.as_raw() as u8;
const CAUGHT_SIGNALS: [Signal; 7] =
    [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::USR1, Signal::USR2, Signal::WINCH];

pub fn exec(arguments: ExecArgs) -> u8 {
    let exit = run(arguments).unwrap_or_else(|error| failure(SETUP_FAILED, error));
    if let Some(error) = exit.error {
        say(error);
    }
    exit.status
}

fn failure(status: u8, error: impl ToString) -> CommandExit {
    CommandExit { status, error: Some(error.to_string()), ..CommandExit::default() }
}

fn run(ExecArgs { name, cwd, env, timeout, command }: ExecArgs) -> io::Result<CommandExit> {
    let terminal = aee_terminal::describe();
    let options = CommandOptions {
        cwd: cwd.map(Into::into),
        env: Some(env.into_iter().map(|(name, value)| (name, value.into())).collect()),
        timeout: timeout.map(|timeout| timeout.as_secs_f64()),
        stdin: streams::has_input(),
        merge_output: streams::is_output_merged(),
        terminal: terminal.as_ref().map(|Terminal { streams, size, .. }| TerminalOptions {
            rows: size.ws_row,
            columns: size.ws_col,
            streams: Some(*streams),
        }),
        descriptors: true,
        ..CommandOptions::default()
    };
    let mut client = Client::connect(&Directory::open(&home())?, &name)?;
    let request = Request::Exec { argv: command.into_iter().map(Into::into).collect(), options };
    if let Some(error) = client.ask(&request, START_TIMEOUT)?.error {
        return Err(io::Error::other(format!("{name}: {error}")));
    }
    let signals = Signals::catch(&CAUGHT_SIGNALS)?;
    let ends = <[OwnedFd; 3]>::try_from(client.take_descriptors());
    let mut pipes = ends.map_err(|_| io::Error::other("the command's streams did not arrive"))?.map(Some);
    let mut relay = terminal.map(|terminal| relay_terminal(terminal, &mut pipes)).transpose()?;
    let mut streams = Streams::new(pipes)?;
    let exit = follow(&mut client, &signals, &mut streams, relay.as_mut())?;
    // A signal now ends this process, which may be waiting for its own reader.
    aee_sys::restore_signals()?;
    let written = streams.finish();
    if let Some(relay) = relay {
        relay.finish_within(OUTPUT_GRACE);
    }
    Ok(written.map_or_else(
        |error| failure(FAILED, format!("cannot write the command's output: {error}")),
        |()| exit,
    ))
}

/// Starts relaying the command's terminal, and takes the streams that are that terminal out of `pipes`.
fn relay_terminal(terminal: Terminal, pipes: &mut [Option<OwnedFd>; 3]) -> io::Result<Relay> {
    let replaced = pipes.iter_mut().zip(terminal.streams).filter(|(_, is_replaced)| *is_replaced);
    let master = replaced.fold(None, |_, (end, _)| end.take()).ok_or(io::ErrorKind::InvalidData)?;
    let modes = rustix::termios::tcgetattr(&master)?;
    Relay::start(master, &Terminal { modes, ..terminal })
}

/// Passes on signals, keys and denials, until the command has ended.
fn follow(
    client: &mut Client,
    signals: &Signals,
    streams: &mut Streams,
    mut relay: Option<&mut Relay>,
) -> io::Result<CommandExit> {
    loop {
        let (keyboard, tick) = relay.as_deref().map_or((None, None), Relay::interest);
        let tick = if client.has_read_ahead() { Some(Duration::ZERO) } else { tick };
        let has_keyboard = keyboard.is_some();
        let readable = [client.as_fd(), signals.as_fd()].into_iter().chain(streams.idle_outputs());
        let mut polled =
            Vec::from_iter(readable.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).chain(keyboard));
        let timeout = tick.and_then(|tick| Timespec::try_from(tick).ok());
        rustix::io::retry_on_intr(|| poll(&mut polled, timeout.as_ref()))?;
        let is_ready = |fd: Option<&PollFd<'_>>| fd.is_some_and(|fd| !fd.revents().is_empty());
        let (has_event, has_key) = (is_ready(polled.first()), has_keyboard && is_ready(polled.last()));

        streams.pump()?;
        if let Some(relay) = &mut relay {
            relay.pump(has_key);
        }
        while let Some(received) = signals.next() {
            match (received.signal, &relay) {
                (Signal::WINCH, Some(relay)) => relay.resize(),
                (signal, _) => drop(client.send_event(&ClientEvent::Signal { number: signal.as_raw() })),
            }
        }
        match (has_event || client.has_read_ahead()).then(|| client.next_event()) {
            Some(Ok(CommandEvent::Exit(exit))) => return Ok(exit),
            Some(Ok(CommandEvent::Denial(denial))) => say(denial.message),
            Some(Err(_)) => return Ok(failure(KILLED, "the sandbox ended while the command ran")),
            Some(Ok(_)) | None => {}
        }
    }
}

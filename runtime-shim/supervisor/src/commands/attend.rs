//! Follows one command from its start to its client's last word: its streams, signals, denials and timeout.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aee_audit::DenialFeed;
use aee_control::{ClientEvent, CommandDenial, CommandEvent, Data, Reply};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::Signal;

use super::client::Client;
use super::outcome::{self, Interruption};
use super::process::{CommandProcess, End, StartError};
use super::streams::{self, Streams};
use super::{NewCommand, Running, Shared};

/// How long a command has between SIGTERM and SIGKILL.
const TERM_GRACE: Duration = Duration::from_secs(1);
/// How often it is checked meanwhile whether anything is left.
const GRACE_TICK: Duration = Duration::from_millis(10);
/// After the command's end, a process that still has its output open gets this long to finish writing.
const OUTPUT_GRACE: Duration = Duration::from_millis(100);

/// One running command.
struct Attendant<'a> {
    shared: &'a Shared,
    client: &'a mut Client,
    process: CommandProcess,
    streams: Streams,
    denials: Arc<DenialFeed>,
    last_denial: Option<CommandDenial>,
    /// Why the command is to be ended, once there is a reason.
    interruption: Option<Interruption>,
}

/// Runs the command, and returns when nothing is left to write to its streams.
pub fn run(command: &NewCommand, mut client: Client, running: Running) {
    let shared = Arc::clone(&running.0);
    let (process, streams, denials) = match start(command, &mut client, &shared) {
        Ok(started) => started,
        Err(error) => return client.refuse(&Reply::failed(error)),
    };
    let mut attendant = Attendant {
        shared: &shared,
        client: &mut client,
        process,
        streams,
        denials,
        last_denial: None,
        interruption: None,
    };
    attendant.wait_for_end(command.timeout);
    attendant.pass_on_last_output();
    let Attendant { mut process, streams, last_denial, interruption, .. } = attendant;
    let end = process.end.take().unwrap_or(End::Unreported);
    let exit = outcome::describe(command, (end, interruption), last_denial, &shared.surroundings);
    let mut leftovers = streams.into_leftovers();
    client.send(&CommandEvent::Exit(exit));
    drop(process);
    client.wait_while(Client::has_unsent);
    drop(running);
    client.wait_while(|client| client.takes_descriptors);
    leftovers.extend(client.finish());
    streams::discard_output(leftovers);
}

fn start(
    command: &NewCommand,
    client: &mut Client,
    shared: &Shared,
) -> Result<(CommandProcess, Streams, Arc<DenialFeed>), StartError> {
    let launch = &command.launch;
    let denials = shared.surroundings.audit.denials.follow()?;
    let (ours, theirs) = streams::pipes(command)?;
    let (mut process, master) = CommandProcess::start(shared.launcher.as_ref(), command, theirs, client)?;
    let connect = || {
        let ends = match master.as_ref().zip(launch.terminal) {
            Some((master, terminal)) => streams::with_terminal(ours, master, terminal.streams)?,
            None => ours,
        };
        if !client.takes_descriptors {
            return Streams::relayed(ends, master, launch.has_input).inspect(|_| client.accept(None));
        }
        client.accept(Some(ends.each_ref().map(AsFd::as_fd)));
        Ok(Streams::handed_over(&ends, master))
    };
    let streams = connect().inspect_err(|_| process.kill_all())?;
    Ok((process, streams, denials))
}

impl Attendant<'_> {
    /// Returns when the command has ended, or has been ended with all that it started.
    fn wait_for_end(&mut self, timeout: Option<Duration>) {
        let (began, paused_before) = (Instant::now(), self.shared.time_paused());
        self.take_events();
        while self.process.end.is_none() && self.interruption.is_none() {
            let ran_for =
                began.elapsed().saturating_sub(self.shared.time_paused().saturating_sub(paused_before));
            match timeout.map(|timeout| (timeout, timeout.saturating_sub(ran_for))) {
                _ if self.client.is_gone => self.interruption = Some(Interruption::ClientGone),
                Some((timeout, Duration::ZERO)) => self.interruption = Some(Interruption::Timeout(timeout)),
                left => self.pump(left.map(|(_, left)| left.max(Duration::from_millis(1)))),
            }
        }
        if self.interruption.is_some() {
            let began = Instant::now();
            self.process.signal_all(Signal::TERM);
            while began.elapsed() < TERM_GRACE && self.process.is_anything_left() {
                self.pump(Some(GRACE_TICK));
            }
            self.process.kill_all();
        }
    }

    fn pass_on_last_output(&mut self) {
        let ended = Instant::now();
        while self.streams.has_more_output() && !self.client.is_gone {
            let left = OUTPUT_GRACE.checked_sub(ended.elapsed());
            if left.is_none() {
                self.streams.cut_off();
            }
            if self.streams.has_more_output() {
                self.pump(left);
            }
        }
        self.pass_on_denials();
    }

    /// Waits up to `timeout` for anything to happen, and deals with it.
    fn pump(&mut self, timeout: Option<Duration>) {
        let readable = |fd| PollFd::from_borrowed_fd(fd, PollFlags::IN);
        let [input, output, errors] = self.streams.interest(self.client.has_room());
        let watched = [
            self.client.interest(!self.streams.is_input_backed_up()),
            self.process.interest().map(readable),
            Some(readable(self.denials.as_fd())),
            input,
            output,
            errors,
        ];
        let is_watched = watched.each_ref().map(Option::is_some);
        let mut polled = Vec::from_iter(watched.into_iter().flatten());
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let _ = retry_on_intr(|| poll(&mut polled, timeout.as_ref()));
        let mut found = polled.iter().map(PollFd::revents);
        let [client, report, denial, input, output, errors] = is_watched
            .map(|is_watched| is_watched.then(|| found.next()).flatten().unwrap_or(PollFlags::empty()));

        self.client.pump(client);
        if !report.is_empty() {
            self.process.pump();
        }
        if !denial.is_empty() {
            self.pass_on_denials();
        }
        if !input.is_empty() {
            self.streams.write_input();
        }
        if let Some(data) = (!output.is_empty()).then(|| self.streams.read_output(0)).flatten() {
            self.client.send(&CommandEvent::Stdout { data: Data(data) });
        }
        if let Some(data) = (!errors.is_empty()).then(|| self.streams.read_output(1)).flatten() {
            self.client.send(&CommandEvent::Stderr { data: Data(data) });
        }
        self.take_events();
    }

    /// Carries out the client's events in order, for as long as the command takes its input.
    fn take_events(&mut self) {
        while !self.streams.is_input_backed_up() {
            if self.interruption.is_some() || self.process.end.is_some() {
                return self.client.ignore_events();
            }
            match self.client.next_event() {
                Some(Ok(ClientEvent::Stdin { data: Data(data) })) => self.streams.add_input(data),
                Some(Ok(ClientEvent::CloseStdin)) => self.streams.close_input(),
                Some(Ok(ClientEvent::Resize { rows, columns })) => self.streams.resize(rows, columns),
                Some(Ok(ClientEvent::Signal { number })) => match Signal::from_named_raw(number) {
                    Some(signal) => self.process.signal_group(signal),
                    None => self.interruption = Some(Interruption::NoSuchSignal(number)),
                },
                Some(Err(error)) => self.interruption = Some(Interruption::BadEvent(error)),
                None if self.client.has_said_all() => return self.streams.close_input(),
                None => return,
            }
        }
    }

    fn pass_on_denials(&mut self) {
        for denial in self.denials.take().into_iter().map(outcome::remembered_denial) {
            self.client.send(&CommandEvent::Denial(denial.clone()));
            self.last_denial = Some(denial);
        }
    }
}

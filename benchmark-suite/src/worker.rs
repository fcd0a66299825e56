//! Runs a long-lived helper program that speaks a line protocol on its standard streams.
//!
//! The program prints one line when it is ready, and then answers each line of input with one line.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

const REPLY_TIMEOUT: Timespec = Timespec { tv_sec: 600, tv_nsec: 0 };

/// A running helper program. Dropping it sends `SIGTERM` and waits for the program to exit.
pub struct Worker {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Worker {
    /// Spawns `command`, and waits for its first line of output.
    pub fn start(command: &mut Command) -> io::Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
        let mut worker = Self { child, output };
        worker.read_line().map(|_| worker)
    }

    fn read_line(&mut self) -> io::Result<String> {
        let mut output = [PollFd::new(self.output.get_ref(), PollFlags::IN)];
        if self.output.buffer().is_empty()
            && rustix::io::retry_on_intr(|| poll(&mut output, Some(&REPLY_TIMEOUT)))? == 0
        {
            return Err(io::Error::other(format!(
                "a client or server was silent for {} s",
                REPLY_TIMEOUT.tv_sec
            )));
        }
        (&mut self.output)
            .lines()
            .next()
            .unwrap_or_else(|| Err(io::Error::other("a client or server ended early")))
    }

    /// Returns the worker's process ID.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends `request` as one line, and returns the line that answers it.
    pub fn ask(&mut self, request: &str) -> io::Result<String> {
        let input = self.child.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        input.write_all(format!("{request}\n").as_bytes())?;
        self.read_line()
    }

    /// Sends `request` to a worker that times its own work and answers in nanoseconds.
    pub fn time(&mut self, request: &str) -> io::Result<Duration> {
        self.ask(request)?.parse().map(Duration::from_nanos).map_err(io::Error::other)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // If the worker is `aee-shim`, it forwards `SIGTERM` to its command and cleans up.
        let _ = rustix::process::kill_process(
            rustix::process::Pid::from_child(&self.child),
            rustix::process::Signal::TERM,
        );
        let _ = self.child.wait();
    }
}

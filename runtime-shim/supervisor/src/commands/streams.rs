//! The supervisor's ends of one command's standard streams.
//!
//! A background process may go on writing to them after the command has ended. They are then read and thrown
//! away for as long as it does, since it would otherwise block, or die of SIGPIPE.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, ioctl_fionbio, retry_on_intr};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::termios::{SpecialCodeIndex, Winsize, tcgetattr, tcsetwinsize};

use super::NewCommand;

const READ_BYTES: usize = 64 << 10;
/// Two pipes hold no more than this, even at the largest size that an ordinary user can give them.
const MAX_HELD_BYTES: usize = 2 << 20;
/// Output that is thrown away is read no more often than this, since no limit of the sandbox's counts that work.
const DISCARD_INTERVAL: Duration = Duration::from_millis(5);

/// Standard input, output and error.
pub type Ends = [OwnedFd; 3];

/// Returns the ends of new pipes: ours, and the command's.
pub fn pipes(command: &NewCommand) -> io::Result<(Ends, Ends)> {
    let pipe = || pipe_with(PipeFlags::CLOEXEC);
    let (mut read_input, write_input) = pipe()?;
    if !command.launch.has_input {
        (read_input, _) = pipe()?;
    }
    let (read_output, write_output) = pipe()?;
    let (read_errors, mut write_errors) = pipe()?;
    if command.merges_output {
        write_errors = write_output.try_clone()?;
    }
    Ok(([write_input, read_output, read_errors], [read_input, write_output, write_errors]))
}

/// Puts the terminal's master side in place of each end whose stream the terminal has replaced.
pub fn with_terminal(mut ends: Ends, master: &OwnedFd, replaced: [bool; 3]) -> io::Result<Ends> {
    for (end, _) in ends.iter_mut().zip(replaced).filter(|(_, is_replaced)| *is_replaced) {
        *end = master.try_clone()?;
    }
    Ok(ends)
}

#[derive(Default)]
pub struct Streams {
    input: Option<OwnedFd>,
    unwritten: Vec<u8>,
    /// Standard output and error, if they pass as events, until each has ended.
    outputs: [Option<OwnedFd>; 2],
    /// The pipes that the client reads itself, opened with `O_PATH`. That does not count as a reader, so the
    /// command still gets SIGPIPE if the client closes one.
    handed_over: Vec<OwnedFd>,
    master: Option<OwnedFd>,
    /// The last input did not end a line.
    is_in_line: bool,
    /// Once the output is cut off, this is how much more may be read.
    bytes_left: Option<usize>,
}

impl Streams {
    /// Returns streams whose data passes as events.
    pub fn relayed(
        [input, output, errors]: Ends,
        master: Option<OwnedFd>,
        has_input: bool,
    ) -> io::Result<Self> {
        [&input, &output, &errors].into_iter().try_for_each(|end| ioctl_fionbio(end, true))?;
        Ok(Self {
            input: (has_input || master.is_some()).then_some(input),
            outputs: [Some(output), master.is_none().then_some(errors)],
            master,
            ..Self::default()
        })
    }

    /// Returns what is kept of streams whose ends go to the client.
    pub fn handed_over([_, outputs @ ..]: &Ends, master: Option<OwnedFd>) -> Self {
        let pipes = outputs.iter().filter(|end| master.is_none() || !rustix::termios::isatty(end));
        Self {
            handed_over: pipes.filter_map(|end| reopen(end, OFlags::PATH)).collect(),
            master,
            ..Self::default()
        }
    }

    /// Returns what to wait for on standard input, output and error.
    pub fn interest(&self, reads_output: bool) -> [Option<PollFd<'_>>; 3] {
        let input = self.input.as_ref().filter(|_| !self.unwritten.is_empty());
        let output = |index: usize| {
            let end = self.outputs.get(index)?.as_ref().filter(|_| reads_output)?;
            Some(PollFd::new(end, PollFlags::IN))
        };
        [input.map(|end| PollFd::new(end, PollFlags::OUT)), output(0), output(1)]
    }

    pub fn is_input_backed_up(&self) -> bool {
        !self.unwritten.is_empty()
    }

    pub fn add_input(&mut self, data: Vec<u8>) {
        self.is_in_line = data.last().map_or(self.is_in_line, |last| !b"\r\n".contains(last));
        self.unwritten.extend(data);
        self.write_input();
    }

    /// Writes what fits. Input that the command no longer reads is dropped.
    pub fn write_input(&mut self) {
        match self.input.as_ref().map(|end| rustix::io::write(end, &self.unwritten)) {
            Some(Ok(length)) => drop(self.unwritten.drain(..length)),
            Some(Err(Errno::AGAIN | Errno::INTR)) => {}
            Some(Err(_)) | None => self.unwritten.clear(),
        }
    }

    /// Ends the command's input, once all of it has been written.
    pub fn close_input(&mut self) {
        if let Some(end) = self.input.take()
            && let Ok(modes) = tcgetattr(&end)
        {
            // The first of these only ends an unfinished line.
            let keys = [modes.special_codes[SpecialCodeIndex::VEOF]].repeat(1 + usize::from(self.is_in_line));
            let _ = rustix::io::write(end, &keys);
        }
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        let _ = self.master.as_ref().map(|master| tcsetwinsize(master, size));
    }

    /// Reads standard output for `index` 0, and standard error for 1.
    pub fn read_output(&mut self, index: usize) -> Option<Vec<u8>> {
        let mut data = Vec::with_capacity(READ_BYTES);
        let end = self.outputs.get_mut(index)?;
        match rustix::io::read(end.as_ref()?, spare_capacity(&mut data)) {
            Ok(1..) | Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(0) | Err(_) => *end = None,
        }
        self.bytes_left = self.bytes_left.map(|left| left.saturating_sub(data.len()));
        Some(data).filter(|data| !data.is_empty())
    }

    /// Settles that the outputs are read only for as long as they have something waiting.
    pub fn cut_off(&mut self) {
        self.bytes_left.get_or_insert(MAX_HELD_BYTES);
    }

    pub fn has_more_output(&self) -> bool {
        let mut open =
            Vec::from_iter(self.outputs.iter().flatten().map(|end| PollFd::new(end, PollFlags::IN)));
        match self.bytes_left {
            None => !open.is_empty(),
            Some(left) => {
                left > 0 && poll(&mut open, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
            }
        }
    }

    /// Returns the ends that a background process may still write to.
    pub fn into_leftovers(self) -> Vec<OwnedFd> {
        let pipes = self.handed_over.iter().filter_map(|handle| reopen(handle, OFlags::NONBLOCK));
        pipes.chain(self.outputs.into_iter().flatten()).chain(self.master).collect()
    }
}

fn reopen(pipe: &OwnedFd, flags: OFlags) -> Option<OwnedFd> {
    rustix::fs::open(format!("/proc/self/fd/{}", pipe.as_raw_fd()), flags | OFlags::CLOEXEC, Mode::empty())
        .ok()
}

/// Reads and forgets, until nothing has these streams open for writing.
pub fn discard_output(mut ends: Vec<OwnedFd>) {
    let mut buffer = Vec::with_capacity(READ_BYTES);
    loop {
        ends.retain(|end| {
            buffer.clear();
            let read =
                ioctl_fionbio(end, true).and_then(|()| rustix::io::read(end, spare_capacity(&mut buffer)));
            matches!(read, Ok(1..) | Err(Errno::AGAIN | Errno::INTR))
        });
        let mut polled =
            Vec::from_iter(ends.iter().map(|end| PollFd::from_borrowed_fd(end.as_fd(), PollFlags::IN)));
        if polled.is_empty() || retry_on_intr(|| poll(&mut polled, None)).is_err() {
            return;
        }
        std::thread::sleep(DISCARD_INTERVAL);
    }
}

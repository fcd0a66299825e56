//! The supervisor's ends of one command's standard streams.
//!
//! A background process may go on writing to them after the command has ended. They are then read and thrown
//! away for as long as it does, since it would otherwise block, or die of SIGPIPE.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread, retry_on_intr};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::termios::{SpecialCodeIndex, Winsize, tcgetattr, tcsetwinsize};

use super::NewCommand;

const READ_BYTES: usize = 64 << 10;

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
    /// How much more is read from each output, once that has been settled.
    owed: Option<[u64; 2]>,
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
            let end = self.outputs.get(index)?.as_ref().filter(|_| reads_output && self.wanted(index) > 0)?;
            Some(PollFd::new(end, PollFlags::IN))
        };
        [input.map(|end| PollFd::new(end, PollFlags::OUT)), output(0), output(1)]
    }

    fn wanted(&self, index: usize) -> usize {
        let owed = self.owed.and_then(|owed| owed.get(index).copied());
        owed.map_or(READ_BYTES, |owed| READ_BYTES.min(owed as usize))
    }

    pub fn is_input_backed_up(&self) -> bool {
        !self.unwritten.is_empty()
    }

    pub fn add_input(&mut self, data: Vec<u8>) {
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
            let _ = rustix::io::write(end, &[modes.special_codes[SpecialCodeIndex::VEOF]]);
        }
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        let _ = self.master.as_ref().map(|master| tcsetwinsize(master, size));
    }

    /// Reads standard output for `index` 0, and standard error for 1.
    pub fn read_output(&mut self, index: usize) -> Option<Vec<u8>> {
        let mut data = Vec::with_capacity(self.wanted(index));
        let end = self.outputs.get_mut(index)?;
        match rustix::io::read(end.as_ref()?, spare_capacity(&mut data)) {
            Ok(1..) | Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(0) | Err(_) => *end = None,
        }
        if let Some(owed) = self.owed.as_mut().and_then(|owed| owed.get_mut(index)) {
            *owed = owed.saturating_sub(data.len() as u64);
        }
        Some(data).filter(|data| !data.is_empty())
    }

    /// Settles that what the outputs hold now is the last to be passed on.
    pub fn cut_off(&mut self) {
        let held = |end: &Option<OwnedFd>| end.as_ref().and_then(|end| ioctl_fionread(end).ok()).unwrap_or(0);
        self.owed = self.owed.or(Some(self.outputs.each_ref().map(held)));
    }

    pub fn has_more_output(&self) -> bool {
        self.outputs.iter().enumerate().any(|(index, end)| end.is_some() && self.wanted(index) > 0)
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
    }
}

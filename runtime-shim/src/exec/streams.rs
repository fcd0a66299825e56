//! Copies between the standard streams of `exec` and the pipes of its command.
//!
//! Each stream has a thread, so that one whose reader stalls holds up no other. An output's starts only with
//! its first byte, since most short commands leave one of them empty.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, fstat, makedev};
use rustix::io::{Errno, ioctl_fionread, retry_on_intr};
use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, splice};
use rustix::stdio::{stderr, stdin, stdout};

/// After the command's end, a process that still has its output open gets this long to finish writing.
pub const OUTPUT_GRACE: Duration = Duration::from_millis(100);
const CHUNK_BYTES: usize = 256 << 10;
/// A pipe is made as large as a chunk once this much has passed, since each user may have only so many large
/// ones.
const BULK_BYTES: usize = 1 << 20;

/// Returns whether standard input is anything but /dev/null.
pub fn has_input() -> bool {
    let is_null = |found: rustix::fs::Stat| {
        FileType::from_raw_mode(found.st_mode) == FileType::CharacterDevice && found.st_rdev == makedev(1, 3)
    };
    !fstat(stdin()).is_ok_and(is_null)
}

/// Returns whether standard output and error are one file, as after `2>&1`.
pub fn is_output_merged() -> bool {
    let [output, errors] = [stdout(), stderr()].map(|fd| fstat(fd).map(|found| (found.st_dev, found.st_ino)));
    output == errors
}

pub struct Streams {
    /// The command's outputs that nothing has come from yet, each with where it goes.
    idle: Vec<(OwnedFd, BorrowedFd<'static>)>,
    copiers: Vec<JoinHandle<io::Result<()>>>,
    /// This pipe's reader hangs up when the command has ended.
    ended: (Arc<PipeReader>, Option<PipeWriter>),
}

impl Streams {
    /// Takes those of the command's three streams that are pipes.
    pub fn new([input, output, errors]: [Option<OwnedFd>; 3]) -> io::Result<Self> {
        if let Some(input) = input.filter(|_| has_input()) {
            let from = File::from(stdin().try_clone_to_owned()?);
            std::thread::Builder::new().spawn(move || copy_input(from, input.into()))?;
        }
        let outputs = [output.zip(Some(stdout())), errors.zip(Some(stderr()))];
        let (reader, writer) = io::pipe()?;
        Ok(Self {
            idle: outputs.into_iter().flatten().collect(),
            copiers: Vec::new(),
            ended: (reader.into(), Some(writer)),
        })
    }

    /// Returns the descriptors that are readable when `pump` has something to do.
    pub fn idle_outputs(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.idle.iter().map(|(pipe, _)| pipe.as_fd())
    }

    /// Starts copying each output that has begun, and drops each that has ended with nothing in it.
    pub fn pump(&mut self) -> io::Result<()> {
        for (pipe, to) in std::mem::take(&mut self.idle) {
            let [found] = wait_for([pipe.as_fd()], Some(Duration::ZERO));
            if found.is_empty() && self.ended.1.is_some() {
                self.idle.push((pipe, to));
            } else if found != PollFlags::HUP {
                let ended = Arc::clone(&self.ended.0);
                self.copiers.push(std::thread::Builder::new().spawn(move || copy_output(&pipe, to, &ended))?);
            }
        }
        Ok(())
    }

    /// Returns when all that the command wrote has been passed on. Call it when the command has ended. A
    /// reader that has gone is no error.
    pub fn finish(mut self) -> io::Result<()> {
        self.ended.1 = None;
        self.pump()?;
        let results = Vec::from_iter(self.copiers.into_iter().filter_map(|copier| copier.join().ok()));
        let mut errors = results.into_iter().filter_map(Result::err);
        errors.find(|error| error.kind() != io::ErrorKind::BrokenPipe).map_or(Ok(()), Err)
    }
}

fn wait_for<const N: usize>(all: [BorrowedFd<'_>; N], timeout: Option<Duration>) -> [PollFlags; N] {
    let mut polled = all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let _ = retry_on_intr(|| poll(&mut polled, timeout.as_ref()));
    polled.map(|fd| fd.revents())
}

/// Copies by `read` and `write`. A `splice` from a file would pass on its pages, which can still change.
fn copy_input(mut from: File, mut to: File) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK_BYTES];
    loop {
        match from.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => drop(wait_for([from.as_fd()], None)),
            read => to.write_all(buffer.get(..read?).unwrap_or_default())?,
        }
    }
}

/// Copies until the pipe ends, or until a moment after the command has `ended`, since a process in the
/// background may keep it open. An error drops the pipe, so that the command gets SIGPIPE.
fn copy_output(pipe: &OwnedFd, to: BorrowedFd<'_>, ended: &PipeReader) -> io::Result<()> {
    let mut chunks = ChunkCopier::new(pipe, to)?;
    while let [_, has_ended] = wait_for([pipe.as_fd(), ended.as_fd()], None)
        && has_ended.is_empty()
    {
        if chunks.copy(CHUNK_BYTES)? == 0 {
            return Ok(());
        }
    }
    let began = Instant::now();
    while let Some(left) = OUTPUT_GRACE.checked_sub(began.elapsed()) {
        if wait_for([pipe.as_fd()], Some(left)) != [PollFlags::empty()] && chunks.copy(CHUNK_BYTES)? == 0 {
            return Ok(());
        }
    }
    let mut held = ioctl_fionread(pipe)? as usize;
    while held > 0 {
        held -= chunks.copy(held)?.max(1);
    }
    Ok(())
}

struct ChunkCopier<'a> {
    pipe: &'a OwnedFd,
    to: BorrowedFd<'a>,
    /// This is `None` if the destination is a pipe too, to which the kernel can move the bytes.
    buffer: Option<Vec<u8>>,
    copied: usize,
}

impl<'a> ChunkCopier<'a> {
    fn new(pipe: &'a OwnedFd, to: BorrowedFd<'a>) -> io::Result<Self> {
        let is_pipe = FileType::from_raw_mode(fstat(to)?.st_mode).is_fifo();
        Ok(Self { pipe, to, buffer: (!is_pipe).then(|| vec![0; CHUNK_BYTES]), copied: 0 })
    }

    /// Copies up to `most` bytes, and returns how many. The pipe must be readable.
    fn copy(&mut self, most: usize) -> io::Result<usize> {
        let length = match &mut self.buffer {
            Some(buffer) => {
                let length =
                    rustix::io::read(self.pipe, buffer.get_mut(..most.min(CHUNK_BYTES)).unwrap_or_default())?;
                aee_output::write_all(self.to, buffer.get(..length).unwrap_or_default())?;
                length
            }
            None => loop {
                match splice(self.pipe, None, self.to, None, most, SpliceFlags::empty()) {
                    Err(Errno::AGAIN | Errno::INTR) => {
                        _ = poll(&mut [PollFd::new(&self.to, PollFlags::OUT)], None)
                    }
                    moved => break moved?,
                }
            },
        };
        if (self.copied..self.copied + length).contains(&BULK_BYTES) {
            let _ = fcntl_setpipe_size(self.pipe, CHUNK_BYTES);
        }
        self.copied += length;
        Ok(length)
    }
}

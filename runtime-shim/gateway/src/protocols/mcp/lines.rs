//! Reads and writes MCP's stdio framing, which has one message on each line.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use crate::protocols::rpc::MessageOutline;

const BUFFER_BYTES: usize = 64 << 10;

pub fn send(stream: &File, mut message: Vec<u8>) -> io::Result<()> {
    // In JSON a carriage return is only space, but Python ends a line at it.
    for byte in &mut message {
        if *byte == b'\r' {
            *byte = b' ';
        }
    }
    message.push(b'\n');
    BlockingStream(stream).write_all(&message)
}

pub enum Line {
    Whole(Vec<u8>),
    /// A line that is over this limit, of which only the outline was kept.
    TooLong(usize, MessageOutline),
}

/// Returns the lines that are not blank, without a byte order mark or the space around them.
pub fn lines(stream: File, max_bytes: usize) -> impl Iterator<Item = Line> {
    let mut reader = BufReader::with_capacity(BUFFER_BYTES, BlockingStream(stream));
    let mut piece = move || {
        let mut bytes = Vec::new();
        reader
            .by_ref()
            .take(max_bytes as u64 + 1)
            .read_until(b'\n', &mut bytes)
            .ok()
            .filter(|read| *read > 0)
            .map(|_| bytes)
    };
    let each = std::iter::from_fn(move || {
        let mut bytes = piece()?;
        if bytes.len() <= max_bytes || bytes.ends_with(b"\n") {
            crate::json::replace_lone_surrogates(&mut bytes);
            return Some(Line::Whole(
                bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii().to_vec(),
            ));
        }
        let mut outline = MessageOutline::from_bytes(&bytes);
        while let Some(more) = (!bytes.ends_with(b"\n")).then(&mut piece).flatten() {
            outline.feed(&more);
            bytes = more;
        }
        Some(Line::TooLong(max_bytes, outline))
    });
    each.filter(|line| !matches!(line, Line::Whole(bytes) if bytes.is_empty()))
}

/// Blocks even on a stream that the client has made non-blocking.
struct BlockingStream<T>(T);

impl<T: AsFd> BlockingStream<T> {
    fn retry_when(
        &self,
        ready: PollFlags,
        mut call: impl FnMut(&T) -> rustix::io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match call(&self.0) {
                Err(Errno::AGAIN) => drop(poll(&mut [PollFd::new(&self.0, ready)], None)),
                done => return Ok(done?),
            }
        }
    }
}

impl<T: AsFd> Read for BlockingStream<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry_when(PollFlags::IN, |stream| rustix::io::read(stream, &mut *buffer))
    }
}

impl<T: AsFd> Write for BlockingStream<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry_when(PollFlags::OUT, |stream| rustix::io::write(stream, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

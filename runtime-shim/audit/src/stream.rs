//! Writes an audit log that is a pipe or a device.

use std::fs::File;
use std::io::{self, Write};

use aee_output::{BackgroundWriter, unread_error};

/// A log whose every write waits for the reader, unless the shim has been told to end.
pub struct Stream {
    file: File,
    /// The first record starts the writer, since the shim must have one thread until init is forked.
    writer: Option<BackgroundWriter>,
    /// A write was given up on. That record may still arrive, so the chain cannot be continued.
    is_abandoned: bool,
}

impl Stream {
    pub fn new(file: File) -> Self {
        Self { file, writer: None, is_abandoned: false }
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.is_abandoned {
            return Err(unread_error());
        }
        let writer = match &mut self.writer {
            Some(writer) => writer,
            empty => empty.insert(BackgroundWriter::start(self.file.try_clone()?.into())?),
        };
        writer.send(bytes.to_vec());
        let written = writer.drain();
        self.is_abandoned = written.as_ref().is_err_and(|error| error.raw_os_error().is_none());
        written.map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

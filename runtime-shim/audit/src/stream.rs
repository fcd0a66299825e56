//! An audit log that is a pipe or a device.

use std::fs::File;
use std::io::{self, Write};

use aee_output::{BackgroundWriter, unread_error};

/// Each write waits for the reader, unless the shim has been told to end.
pub struct Stream {
    file: File,
    /// Started by the first record, since the shim must have one thread until init is forked.
    writer: Option<BackgroundWriter>,
    /// A record that was given up on may still arrive, and the chain could not go on from there.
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

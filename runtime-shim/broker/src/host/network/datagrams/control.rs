//! Parses and writes control messages in the kernel's layout: a `cmsghdr` with the length, the level and the
//! type, and then the data.

use rustix::io::Errno;

use super::super::socket_options::SOL_SOCKET;

/// The size of a `cmsghdr`.
const HEADER_BYTES: usize = 16;
/// Each message starts at a multiple of this, as `CMSG_ALIGN` has it.
const ALIGNMENT: usize = 8;
pub const SCM_RIGHTS: (i32, i32) = (SOL_SOCKET, 1);
pub const SCM_CREDENTIALS: (i32, i32) = (SOL_SOCKET, 2);

/// A control message's level and type, and its data.
pub type ControlMessage<'a> = ((i32, i32), &'a [u8]);

pub fn parse(mut bytes: &[u8]) -> Result<Vec<ControlMessage<'_>>, Errno> {
    let mut messages = Vec::new();
    while let Some((length, &[a, b, c, d, e, f, g, h, ..])) = bytes.split_first_chunk() {
        let length = usize::from_ne_bytes(*length);
        let kind = (i32::from_ne_bytes([a, b, c, d]), i32::from_ne_bytes([e, f, g, h]));
        messages.push((kind, bytes.get(HEADER_BYTES..length).ok_or(Errno::INVAL)?));
        bytes = bytes.get(length.next_multiple_of(ALIGNMENT)..).unwrap_or_default();
    }
    Ok(messages)
}

/// Fills a buffer as the kernel does, cutting short the message that does not fit.
pub struct ControlWriter {
    pub bytes: Vec<u8>,
    pub is_truncated: bool,
    room: usize,
}

impl ControlWriter {
    pub fn with_room(room: usize) -> Self {
        Self { bytes: Vec::new(), is_truncated: false, room }
    }

    /// Returns how much data the next message can have, or `None` if not even a header fits.
    pub fn room_for_data(&self) -> Option<usize> {
        self.room.checked_sub(self.bytes.len() + HEADER_BYTES)
    }

    pub fn push(&mut self, ((level, kind), data): ControlMessage<'_>) {
        let room = self.room_for_data();
        self.is_truncated |= room.is_none_or(|room| room < data.len());
        if let Some(data) = room.map(|room| data.get(..room).unwrap_or(data)) {
            let length = (HEADER_BYTES + data.len()).to_ne_bytes();
            self.bytes.extend([&length[..], &level.to_ne_bytes(), &kind.to_ne_bytes(), data].concat());
            self.bytes.resize(self.bytes.len().next_multiple_of(ALIGNMENT).min(self.room), 0);
        }
    }
}

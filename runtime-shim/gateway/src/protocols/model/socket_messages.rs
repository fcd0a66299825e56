//! Puts the frames that a WebSocket's server sends together again as messages.

use crate::inspect::body::MAX_LARGE_BYTES;
use crate::inspect::frames::{
    FINAL_FRAME_BIT, LENGTH_IN_2_BYTES, LENGTH_IN_8_BYTES, MASK_BIT, OPCODE_CONTROL_BIT,
};

#[derive(Default)]
pub struct SocketMessages {
    /// The bytes of the frame that is not whole yet.
    pending: Vec<u8>,
    /// The payloads of the message's frames so far.
    message: Vec<u8>,
}

impl SocketMessages {
    /// Returns the messages that `bytes` completes, or `None` if one is too large to read.
    pub fn feed(&mut self, bytes: &[u8]) -> Option<Vec<Vec<u8>>> {
        self.pending.extend_from_slice(bytes);
        let mut messages = Vec::new();
        let mut rest = self.pending.as_slice();
        while let Some((flags, payload, after)) = first_frame(rest) {
            if flags & OPCODE_CONTROL_BIT == 0 {
                self.message.extend_from_slice(payload);
                if flags & FINAL_FRAME_BIT != 0 {
                    messages.push(std::mem::take(&mut self.message));
                }
            }
            rest = after;
        }
        self.pending.drain(..self.pending.len() - rest.len());
        (self.pending.len() + self.message.len() <= MAX_LARGE_BYTES).then_some(messages)
    }
}

/// Returns the first byte of a whole frame, its payload, and what follows it. A server masks no frame.
fn first_frame(bytes: &[u8]) -> Option<(u8, &[u8], &[u8])> {
    let (&[flags, second], rest) = bytes.split_first_chunk()?;
    let (length, rest) = match second & !MASK_BIT {
        LENGTH_IN_2_BYTES => {
            rest.split_first_chunk().map(|(length, rest)| (u16::from_be_bytes(*length).into(), rest))?
        }
        LENGTH_IN_8_BYTES => {
            rest.split_first_chunk().map(|(length, rest)| (u64::from_be_bytes(*length), rest))?
        }
        length => (length.into(), rest),
    };
    let (payload, after) = rest.split_at_checked(usize::try_from(length).ok()?)?;
    Some((flags, payload, after))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_whole_across_fragments_and_a_ping() {
        let long = [b'x'; 200];
        let frames = [&b"\x01\x02ab\x89\x01p\x80\x01c\x81\x7e\x00\xc8"[..], &long].concat();
        for size in 1..20 {
            let mut messages = SocketMessages::default();
            let found = Vec::from_iter(frames.chunks(size).flat_map(|piece| messages.feed(piece).unwrap()));
            assert_eq!(found, [&b"abc"[..], &long]);
        }
    }
}

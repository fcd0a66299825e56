//! Reads and writes the parts of WebSocket frames (RFC 6455, section 5).

// These are the fields of a frame's first byte.
pub const FINAL_FRAME_BIT: u8 = 0x80;
pub const RESERVED_BITS: u8 = 0x70;
pub const OPCODE_BITS: u8 = 0x0f;
pub const OPCODE_CONTROL_BIT: u8 = 0x08;
pub const OPCODE_CLOSE: u8 = 0x08;

// The second byte has the mask bit, and either the payload's length or one of these two markers.
pub const MASK_BIT: u8 = 0x80;
pub const LENGTH_IN_2_BYTES: u8 = 126;
pub const LENGTH_IN_8_BYTES: u8 = 127;
pub const FIXED_HEADER_BYTES: usize = 2;
pub const MAX_CONTROL_BYTES: u8 = 125;

const MASK_BYTES: usize = 4;
const STATUS_POLICY_VIOLATION: u16 = 1008;

/// Finds the data in a client's frames, however the stream is cut. It keeps no payload.
#[derive(Default)]
pub struct ClientFrames {
    /// The header of the next frame, so far.
    header: Vec<u8>,
    payload_left: u64,
    is_control: bool,
    /// The frame's mask, rotated so that it starts at the next byte of the payload.
    mask: [u8; MASK_BYTES],
}

impl ClientFrames {
    /// Adds the unmasked payloads of the data frames in `bytes` to `data`.
    pub fn read(&mut self, mut bytes: &[u8], data: &mut Vec<u8>) {
        while let Some((&byte, after)) = bytes.split_first() {
            if self.payload_left == 0 {
                self.header.push(byte);
                self.start_payload();
                bytes = after;
                continue;
            }
            let (payload, after) = bytes.split_at(self.payload_left.min(bytes.len() as u64) as usize);
            if !self.is_control {
                data.extend(payload.iter().zip(self.mask.iter().cycle()).map(|(byte, mask)| byte ^ mask));
            }
            self.mask.rotate_left(payload.len() % MASK_BYTES);
            self.payload_left -= payload.len() as u64;
            bytes = after;
        }
    }

    /// Goes on to the payload, if the header is whole.
    fn start_payload(&mut self) {
        let [first, second, ref more @ ..] = self.header[..] else { return };
        let (length, mask) = match more.split_last_chunk() {
            _ if second & MASK_BIT == 0 => (more, [0; MASK_BYTES]),
            Some((length, mask)) => (length, *mask),
            None => return,
        };
        self.payload_left = match (second & !MASK_BIT, length.len()) {
            (short @ ..LENGTH_IN_2_BYTES, 0) => short.into(),
            (LENGTH_IN_2_BYTES, 2) | (LENGTH_IN_8_BYTES, 8) => long_length(length),
            _ => return,
        };
        self.is_control = first & OPCODE_CONTROL_BIT != 0;
        self.mask = mask;
        self.header.clear();
    }
}

/// Reads the length that follows [`LENGTH_IN_2_BYTES`] or [`LENGTH_IN_8_BYTES`].
pub fn long_length(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |length, byte| length << u8::BITS | u64::from(*byte))
}

/// Returns a close frame with the status of the server's `payload`, and with `note` before as much of its reason
/// as fits.
pub fn close_with_note(payload: &[u8], note: &str) -> Vec<u8> {
    let none = STATUS_POLICY_VIOLATION.to_be_bytes();
    let (status, reason) = payload.split_first_chunk().unwrap_or((&none, &[]));
    let mut text = note.to_owned();
    if !reason.is_empty() {
        text += "; ";
        text += &String::from_utf8_lossy(reason);
    }
    text.truncate(text.floor_char_boundary(usize::from(MAX_CONTROL_BYTES) - status.len()));
    [&[FINAL_FRAME_BIT | OPCODE_CLOSE, (status.len() + text.len()) as u8], status, text.as_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_is_found_across_masks_lengths_and_a_ping() {
        let frame = |header: &[u8], payload: &[u8]| {
            let mask = [1, 2, 3, header[0]];
            let masked = payload.iter().zip(mask.iter().cycle()).map(|(byte, mask)| byte ^ mask);
            [header, &mask, &Vec::from_iter(masked)].concat()
        };
        let stream = [
            frame(b"\x01\x83", b"abc"),
            frame(b"\x89\x81", b"p"),
            frame(b"\x00\x80", b""),
            frame(b"\x00\xfe\x00\x05", b"defgh"),
            frame(b"\x80\xff\0\0\0\0\0\0\0\x02", b"ij"),
            b"\x82\x01k".to_vec(),
        ]
        .concat();
        for size in 1..=stream.len() {
            let (mut frames, mut data) = (ClientFrames::default(), Vec::new());
            for piece in stream.chunks(size) {
                frames.read(piece, &mut data);
            }
            assert_eq!(data, b"abcdefghijk");
        }
    }

    #[test]
    fn a_long_reason_is_cut_between_characters() {
        let frame = close_with_note(&[&b"\x0f\xa0"[..], "é".repeat(61).as_bytes()].concat(), "note");
        assert_eq!(frame, [&b"\x88\x7c\x0f\xa0note; "[..], "é".repeat(58).as_bytes()].concat());
    }
}

//! Keeps the clipboard's contents from the sandbox. Copying to the clipboard still works.
//!
//! A request (OSC 52 with `?`, or kitty's OSC 5522) is taken out of the command's output. Terminals accept
//! many spellings of one, and a pipe can carry it past the relay, so the terminal's reply is taken out of the
//! input as well.

const BEL: u8 = 0x07;
const CAN: u8 = 0x18;
const SUB: u8 = 0x1a;
const ESC: u8 = 0x1b;
/// The 8-bit form of `ESC ]`, which UTF-8 writes after `UTF8_LEAD`.
const OSC: u8 = 0x9d;
const UTF8_LEAD: u8 = 0xc2;
const CLIPBOARD: u32 = 52;
const KITTY_CLIPBOARD: u32 = 5522;
/// A longer sequence is passed on as it comes, and is cancelled if it turns out to be a request.
const MAX_HELD_BYTES: usize = 256;

/// Where the output stands in a sequence that may be a clipboard request.
#[derive(Clone, Copy, Default, PartialEq)]
enum ParseState {
    #[default]
    Text,
    /// One or more ESCs have come. A sequence that is meant to pass through tmux doubles each.
    Escape,
    AfterUtf8Lead,
    /// The number that an OSC starts with is being read, and this is its value so far.
    Number(u32),
    /// An OSC 52 has begun, and has had no `?` yet.
    Clipboard,
    /// The sequence is a request, and the rest of it is being dropped.
    Request,
    /// An ESC has come inside a request, and may be the start of its terminator.
    RequestEnd,
}

/// Removes clipboard requests from the command's output, however that is split into reads.
#[derive(Default)]
pub struct RequestFilter {
    state: ParseState,
    /// The start of what may be a request.
    held: Vec<u8>,
    /// Part of the present sequence has been passed on.
    has_overflowed: bool,
    /// At least one request has been removed.
    pub has_dropped: bool,
}

impl RequestFilter {
    /// Appends to `output` what may be shown of `bytes`.
    pub fn pass(&mut self, bytes: &[u8], output: &mut Vec<u8>) {
        for &byte in bytes {
            if self.state == ParseState::Text && byte != ESC && byte != UTF8_LEAD {
                output.push(byte);
            } else {
                self.advance(byte, output);
            }
        }
    }

    fn advance(&mut self, byte: u8, output: &mut Vec<u8>) {
        use ParseState::{AfterUtf8Lead, Clipboard, Escape, Number, Request, RequestEnd, Text};
        // A terminal passes over these in the middle of a sequence.
        let is_skipped = byte.is_ascii_control() && ![BEL, CAN, SUB, ESC].contains(&byte);
        let next = match (self.state, byte) {
            (Request | RequestEnd, ESC) => return self.state = RequestEnd,
            (Request, BEL | CAN | SUB) | (RequestEnd, b'\\') => return self.state = Text,
            // A request that is never terminated must not swallow all that follows.
            (Request, b'\n') => {
                self.state = Text;
                return output.push(byte);
            }
            (Request, _) => return,
            (RequestEnd, _) => {
                self.state = Escape;
                self.held = vec![ESC];
                return self.advance(byte, output);
            }
            (Text | Escape, ESC) => Escape,
            (Text, UTF8_LEAD) => AfterUtf8Lead,
            (Escape, b']') | (AfterUtf8Lead, OSC) => Number(0),
            (Escape | Number(_), _) if is_skipped => self.state,
            (Number(number), b'0'..=b'9') => {
                Number(number.wrapping_mul(10).wrapping_add((byte - b'0').into()))
            }
            (Number(CLIPBOARD), b';') => Clipboard,
            (Number(KITTY_CLIPBOARD), b';') | (Clipboard, b'?') => {
                if std::mem::take(&mut self.has_overflowed) {
                    output.push(CAN);
                }
                self.held.clear();
                self.has_dropped = true;
                return self.state = Request;
            }
            (Clipboard, _) if ![BEL, CAN, SUB, ESC].contains(&byte) => Clipboard,
            _ => {
                output.append(&mut self.held);
                self.state = Text;
                self.has_overflowed = false;
                return self.pass(&[byte], output);
            }
        };
        self.state = next;
        self.held.push(byte);
        if self.held.len() > MAX_HELD_BYTES {
            output.append(&mut self.held);
            self.has_overflowed = true;
        }
    }
}

const REPLY_STARTS: [&[u8]; 4] = [b"\x1b]52;", b"\x1b]5522;", b"\x9d52;", b"\x9d5522;"];
const MAX_REPLY_START_BYTES: usize = 7;

/// Removes the terminal's clipboard replies from the input. It holds nothing back, since a lone ESC is also a
/// key.
#[derive(Default)]
pub struct ReplyFilter {
    /// The last bytes that were passed on.
    recent: Vec<u8>,
    in_reply: bool,
    /// The reply has had the ESC of its terminator.
    in_terminator: bool,
}

impl ReplyFilter {
    pub fn pass(&mut self, bytes: &[u8], input: &mut Vec<u8>) {
        for &byte in bytes {
            let in_terminator = std::mem::take(&mut self.in_terminator);
            if self.in_reply {
                // Enter and Ctrl-C end a reply too, so that one that is cut short does not swallow the
                // keyboard.
                self.in_reply = byte.is_ascii_graphic();
                self.in_terminator = byte == ESC;
            } else if !(in_terminator && byte == b'\\') {
                self.pass_key(byte, input);
            }
        }
    }

    fn pass_key(&mut self, byte: u8, input: &mut Vec<u8>) {
        input.push(byte);
        self.recent.push(byte);
        self.recent.drain(..self.recent.len().saturating_sub(MAX_REPLY_START_BYTES));
        // The 8-bit form is also the last byte of characters such as `”`.
        let is_start = |start: &&&[u8]| match self.recent.strip_suffix(**start) {
            Some([.., before]) if start.first() == Some(&OSC) => before.is_ascii() || *before == UTF8_LEAD,
            before => before.is_some(),
        };
        if let Some(start) = REPLY_STARTS.iter().find(is_start) {
            input.truncate(input.len().saturating_sub(start.len()));
            self.recent.clear();
            self.in_reply = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the filtered text, and checks that it is the same however the output is cut.
    fn shown(text: &str) -> String {
        let cut = |size: usize| {
            let (mut filter, mut output) = (RequestFilter::default(), Vec::new());
            for piece in text.as_bytes().chunks(size) {
                filter.pass(piece, &mut output);
            }
            String::from_utf8(output).unwrap()
        };
        assert!((2..9).all(|size| cut(size) == cut(1)), "{text:?}");
        cut(usize::MAX)
    }

    #[test]
    fn each_spelling_of_a_request_is_dropped() {
        for request in [
            "\x1b]52;c;?\x07",
            "\x1b]52;;?\x1b\\",
            "\x1b]0052;cps;?\x07",
            "\x1b\0]5\x012;c;?\x07",
            "\u{9d}52;c;?\x07",
            "\x1b]5522;type=read;dGV4dA==\x1b\\",
        ] {
            assert_eq!(shown(&format!("a{request}b")), "ab", "{request:?}");
        }
        assert_eq!(shown("\x1bPtmux;\x1b\x1b]52;c;?\x07\x1b\\"), "\x1bPtmux;\x1b\\");
        assert_eq!(shown("\x1b]52;c;?a\nb"), "\nb");
        assert_eq!(shown("\x1b]52;c;?\x1b]52;c;?\x1b[1m"), "\x1b[1m");
        assert!(shown(&format!("\x1b]52;{};?\x07", "c".repeat(999))).ends_with("c\x18"));
    }

    #[test]
    fn all_other_output_passes_as_it_is() {
        let copy = format!("\x1b]52;c;{}\x1b\\", "QUJD".repeat(999));
        for text in
            [&copy, "\x1b]52;c;QQ==\x07?", "\x1b]11;?\x07", "\x1b]520;?\x07", "\x1b\x1b[?25l£52;?”52;?"]
        {
            assert_eq!(shown(text), text);
        }
    }

    #[test]
    fn a_reply_is_dropped_and_keys_are_not_held() {
        let (mut filter, mut input) = (ReplyFilter::default(), Vec::new());
        filter.pass(b"a\x1b]52;c;QUJD\x1b\\b\x1b]52;c;QU", &mut input);
        filter.pass(b"JD\x07c\x1b", &mut input);
        assert_eq!(input, b"abc\x1b");
        input.clear();
        filter.pass("“a”52;b".as_bytes(), &mut input);
        assert_eq!(input, "“a”52;b".as_bytes());
    }
}

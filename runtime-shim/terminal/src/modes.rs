//! Follows the modes that a command sets on the caller's terminal, so that those it leaves set can be undone.
//!
//! Only what was left changed is undone: leaving the alternate screen a second time would move the cursor.

use std::collections::BTreeSet;

use vte::{Params, Parser, Perform};

const ALTERNATE_SCREENS: [u16; 3] = [47, 1047, 1049];
/// DEC private modes that start off: cursor keys, reverse video, origin, the mouse's and the focus's
/// reports, bracketed paste, synchronised output, and reports of the theme and the size.
const USUALLY_OFF: [u16; 19] =
    [1, 5, 6, 9, 66, 69, 1000, 1001, 1002, 1003, 1004, 1005, 1006, 1015, 1016, 2004, 2026, 2031, 2048];
/// DEC private modes that start on: wrapping, and the visible cursor.
const USUALLY_ON: [u16; 2] = [7, 25];

/// The number of the ANSI mode IRM.
const INSERT_MODE: u16 = 4;
/// The number of xterm's key modifier option `modifyOtherKeys`.
const MODIFY_OTHER_KEYS: u16 = 4;

const KEYPAD_OFF: &str = "\x1b>";
const ASCII_CHARACTERS: &str = "\x1b(B";
const PLAIN_TEXT: &str = "\x1b[0m";
const INSERT_OFF: &str = "\x1b[4l";
const USUAL_CURSOR: &str = "\x1b[0 q";
const OTHER_KEYS_OFF: &str = "\x1b[>4m";
const KITTY_KEYS_OFF: &str = "\x1b[=0u";
/// Resetting the margins moves the cursor, so its place is saved around that.
const WHOLE_SCREEN_SCROLLS: &str = "\x1b7\x1b[r\x1b8";
const CANCEL_SEQUENCE: &str = "\x18\x1b\\";

/// Parses the command's output for the escape sequences that change a mode.
#[derive(Default)]
pub struct ScreenModes {
    parser: Parser,
    changes: ModeChanges,
}

#[derive(Default)]
struct ModeChanges {
    /// The DEC private modes that differ from their usual setting.
    private: BTreeSet<u16>,
    /// The mode by which the alternate screen was entered.
    alternate_screen: Option<u16>,
    /// The sequences that undo the other changes.
    resets: BTreeSet<&'static str>,
    /// The number of entries pushed on kitty's keyboard stacks: the main screen's, and the alternate
    /// screen's.
    pushed_keyboards: (u16, u16),
    has_printed: bool,
}

impl ScreenModes {
    pub fn follow(&mut self, output: &[u8]) {
        self.parser.advance(&mut self.changes, output);
    }

    pub fn is_on_alternate_screen(&self) -> bool {
        self.changes.alternate_screen.is_some()
    }

    /// Returns the sequences to write when the output has ended.
    pub fn reset(mut self) -> String {
        // If a space would not be printed, the output stopped in the middle of a sequence.
        self.changes.has_printed = false;
        self.follow(b" ");
        let ModeChanges { private, alternate_screen, resets, pushed_keyboards, has_printed } = self.changes;
        let pop = |count: u16| if count > 0 { format!("\x1b[<{count}u") } else { String::new() };
        let mut text = if has_printed { String::new() } else { CANCEL_SEQUENCE.to_owned() };
        if let Some(mode) = alternate_screen {
            text += &format!("{}\x1b[?{mode}l", pop(pushed_keyboards.1));
        }
        text += &pop(pushed_keyboards.0);
        for mode in private {
            text += &format!("\x1b[?{mode}{}", if USUALLY_ON.contains(&mode) { 'h' } else { 'l' });
        }
        text.extend(resets);
        text
    }
}

impl ModeChanges {
    /// Records whether the mode that `reset` restores differs from its usual setting.
    fn note(&mut self, reset: &'static str, is_changed: bool) {
        if is_changed {
            self.resets.insert(reset);
        } else {
            self.resets.remove(reset);
        }
    }

    fn set_private(&mut self, mode: u16, is_on: bool) {
        if ALTERNATE_SCREENS.contains(&mode) {
            self.alternate_screen = is_on.then_some(mode);
        } else if (if is_on { &USUALLY_OFF[..] } else { &USUALLY_ON[..] }).contains(&mode) {
            self.private.insert(mode);
        } else {
            self.private.remove(&mode);
        }
    }

    fn pushed(&mut self) -> &mut u16 {
        if self.alternate_screen.is_some() {
            &mut self.pushed_keyboards.1
        } else {
            &mut self.pushed_keyboards.0
        }
    }
}

impl Perform for ModeChanges {
    fn print(&mut self, _: char) {
        self.has_printed = true;
    }

    fn csi_dispatch(&mut self, parameters: &Params, intermediates: &[u8], _: bool, action: char) {
        let numbers = || parameters.iter().filter_map(|parameter| parameter.first().copied());
        let first = numbers().next().unwrap_or(0);
        match (intermediates, action) {
            (b"?", 'h' | 'l') => {
                for mode in numbers() {
                    self.set_private(mode, action == 'h');
                }
            }
            (b"", 'h' | 'l') if first == INSERT_MODE => self.note(INSERT_OFF, action == 'h'),
            (b"", 'm') => self.note(PLAIN_TEXT, numbers().any(|number| number != 0)),
            (b"", 'r') => self.note(WHOLE_SCREEN_SCROLLS, first != 0),
            (b" ", 'q') => self.note(USUAL_CURSOR, first != 0),
            (b">", 'm') if first == MODIFY_OTHER_KEYS => {
                self.note(OTHER_KEYS_OFF, numbers().nth(1).unwrap_or(0) != 0)
            }
            (b"=", 'u') => self.note(KITTY_KEYS_OFF, first != 0),
            (b">", 'u') => *self.pushed() = self.pushed().saturating_add(1),
            (b"<", 'u') => *self.pushed() = self.pushed().saturating_sub(first.max(1)),
            _ => {}
        }
    }

    fn esc_dispatch(&mut self, intermediates: &[u8], _: bool, action: u8) {
        match (intermediates, action) {
            (b"", b'=' | b'>') => self.note(KEYPAD_OFF, action == b'='),
            (b"(", _) => self.note(ASCII_CHARACTERS, action != b'B'),
            (b"", b'c') => *self = Self::default(),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reset_after(output: &str) -> String {
        let mut modes = ScreenModes::default();
        for byte in output.bytes() {
            modes.follow(&[byte]);
        }
        modes.reset()
    }

    #[test]
    fn only_what_was_left_set_is_undone() {
        assert_eq!(reset_after("plain\r\n"), "");
        assert_eq!(reset_after("\x1b[?1049;1000h\x1b[1m\x1b=\x1b[>1u\x1b[<u\x1b>\x1b[m\x1b[?1000;1049l"), "");
        assert_eq!(
            reset_after("\x1b[>1u\x1b[?1049h\x1b[>3u\x1b[?1002;1006h\x1b[?25l\x1b[31m"),
            "\x1b[<1u\x1b[?1049l\x1b[<1u\x1b[?25h\x1b[?1002l\x1b[?1006l\x1b[0m"
        );
        assert_eq!(reset_after("\x1b]0;an unfinished tit"), CANCEL_SEQUENCE);
    }
}

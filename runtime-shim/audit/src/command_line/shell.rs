//! Finds the words of a shell script, and quotes a word for one.
//!
//! The text may be no script at all, or be cut short, so nothing here fails. Words are ranges of the text,
//! which lets a credential be replaced where it stands.

use std::ops::Range;

use super::slice;

/// Splits a part of `text` into commands, and each of those into words.
pub fn commands(text: &str, script: Range<usize>) -> Vec<Vec<Range<usize>>> {
    let (mut commands, mut words) = (Vec::new(), Vec::new());
    let (mut start, mut quote, mut is_escaped, mut is_comment) = (None, None, false, false);
    let bytes = text.as_bytes();
    for at in script.clone() {
        let Some(&byte) = bytes.get(at) else { break };
        let continues_line = byte == b'\\' && start.is_none() && bytes.get(at + 1) == Some(&b'\n');
        is_comment = byte != b'\n' && (is_comment || (byte == b'#' && start.is_none()));
        match byte {
            _ if std::mem::take(&mut is_escaped) => continue,
            _ if quote == Some(byte) => quote = None,
            b'\\' if quote != Some(b'\'') => is_escaped = true,
            _ if quote.is_some() => {}
            // An apostrophe in a comment opens nothing.
            b'"' | b'\'' if !is_comment => quote = Some(byte),
            b' ' | b'\t' | b'\r' | b'\n' | b';' | b'|' | b'&' | b'(' | b')' | b'`' => {
                words.extend(start.take().map(|start| start..at));
                if !b" \t\r".contains(&byte) && !words.is_empty() {
                    commands.push(std::mem::take(&mut words));
                }
                continue;
            }
            _ => {}
        }
        if !continues_line {
            start.get_or_insert(at);
        }
    }
    words.extend(start.map(|start| start..script.end));
    commands.push(words);
    commands
}

/// Leaves out the quotes at the ends of a word that starts with one.
pub fn unquoted(text: &str, word: Range<usize>) -> Range<usize> {
    let raw = slice(text, word.clone());
    let Some(quote) = raw.chars().next().filter(|first| ['"', '\''].contains(first)) else { return word };
    word.start + 1..word.end - usize::from(raw.len() > 1 && raw.ends_with(quote))
}

pub fn program_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

/// Returns whether a word of a script starts a redirection, as `>out` and `2>` do.
pub fn is_redirection(word: &str) -> bool {
    word.trim_start_matches(|c: char| c.is_ascii_digit()).starts_with(['<', '>'])
}

/// Returns whether a command searches for text, so that a credential's name in it is only a pattern.
pub fn is_search(text: &str, words: &[Range<usize>]) -> bool {
    let mut names = words.iter().map(|word| program_name(slice(text, word.clone())));
    let program = names.find(|name| !["!", "do", "git", "if", "sudo", "then", "xargs"].contains(name));
    program.is_some_and(|name| ["ack", "ag", "egrep", "fgrep", "grep", "rg", "zgrep"].contains(&name))
}

pub fn quoted(word: String) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "%+,-./:=@_".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        word
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

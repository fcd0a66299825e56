//! Finds the text that a script feeds to a command which reads a password from its standard input.
//!
//! That text is the arguments of an `echo` or `printf` earlier in the pipeline, a here-string or a here-document.

use std::ops::Range;

use super::{shell, slice};

/// A command with one of these words, as its program or its subcommand, may read a credential.
const READERS: [&str; 13] = [
    "chpasswd",
    "cryptsetup",
    "htpasswd",
    "kinit",
    "login",
    "newusers",
    "passwd",
    "secret",
    "secret-tool",
    "smbpasswd",
    "sshpass",
    "su",
    "vncpasswd",
];
const PRINTERS: [&str; 3] = ["echo", "printf", "yes"];

/// Searches the commands of one script, which ends at `end`.
pub fn find(text: &str, commands: &[Vec<Range<usize>>], end: usize, found: &mut Vec<Range<usize>>) {
    let mut document_end = 0;
    for (words, _) in commands.iter().zip(leading_to_readers(text, commands)).filter(|(_, leads)| *leads) {
        let (mut is_printed, mut previous) = (false, "");
        for raw in words.iter().filter(|raw| raw.start >= document_end).cloned().collect::<Vec<_>>() {
            let word = slice(text, raw.clone());
            let redirection = word.split_once("<<").filter(|(before, _)| !before.contains(['"', '\'']));
            let after_operator = |rest: &str| raw.end - rest.len()..raw.end;
            let (string, delimiter) = match redirection {
                Some((_, rest)) => match rest.strip_prefix('<') {
                    Some(string) => (Some(after_operator(string)), ""),
                    None => (None, rest.trim_start_matches('-')),
                },
                None if previous.ends_with("<<<") => (Some(raw.clone()), ""),
                None if previous.ends_with("<<") || previous.ends_with("<<-") => (None, word),
                None => (Some(raw.clone()).filter(|_| is_printed && !shell::is_redirection(word)), ""),
            };
            let string = string.filter(|string| !is_only_syntax(slice(text, string.clone())));
            found.extend(string.map(|string| shell::unquoted(text, string)));
            if !delimiter.is_empty() {
                let body = document(text, raw.end..end, delimiter.trim_matches(['"', '\'', '\\']));
                document_end = body.end;
                found.push(body);
                break;
            }
            is_printed |= PRINTERS.contains(&shell::program_name(word));
            previous = word;
        }
    }
}

/// Returns for each command whether it reads a credential, or its output goes to one that does.
fn leading_to_readers(text: &str, commands: &[Vec<Range<usize>>]) -> Vec<bool> {
    let span = |words: &Vec<Range<usize>>| Some(words.first()?.start..words.last()?.end);
    let spans = Vec::from_iter(commands.iter().map(|words| span(words).unwrap_or_default()));
    let mut leading = Vec::with_capacity(commands.len());
    let (mut next_start, mut next_leads, mut is_in_group) = (0, false, false);
    for (words, span) in commands.iter().zip(&spans).rev() {
        let (command, between) = (slice(text, span.clone()), slice(text, span.end..next_start));
        // The `&` of `2>&1` and the parentheses of a substitution split a command without ending it.
        let is_piped = (between.contains('|') && !between.contains("||")) || command.ends_with(['>', '$']);
        is_in_group &= !between.contains('(');
        is_in_group |= next_leads && is_piped && (between.contains(')') || command == "}");
        next_leads = (next_leads && is_piped)
            || is_in_group
            || (!shell::is_search(text, words) && reads_credential(command));
        is_in_group &= !command.starts_with('{');
        next_start = span.start;
        leading.push(next_leads);
    }
    leading.reverse();
    // In `tool < <(echo X)`, the text comes after its reader.
    for (index, span) in spans.iter().enumerate() {
        if slice(text, span.clone()).ends_with('<')
            && let Some([true, next]) = leading.get_mut(index..index + 2)
        {
            *next = true;
        }
    }
    leading
}

/// Quotes are ignored here, so that the reader is also found in `ssh host 'sudo -S make'`.
fn reads_credential(command: &str) -> bool {
    let mut words = command.split(|c: char| c.is_whitespace() || "\"'<=".contains(c)).peekable();
    // What a printer prints is no command.
    if words.peek().is_some_and(|first| PRINTERS.contains(&shell::program_name(first))) {
        return false;
    }
    let mut is_sudo = false;
    words.any(|word| {
        is_sudo |= shell::program_name(word) == "sudo";
        match word.strip_prefix("--") {
            Some("stdin") => is_sudo,
            Some(name) => {
                let source = ["-stdin", "-fd", "-file"].iter().find_map(|source| name.strip_suffix(source));
                let subject = source.or(name.strip_prefix("with-")).or(name.strip_prefix("stdin-"));
                subject.is_some_and(super::names_credential)
            }
            None if word.starts_with('-') => is_sudo && word.contains('S'),
            None => !word.starts_with("/etc/") && READERS.contains(&shell::program_name(word)),
        }
    })
}

/// Returns whether a word is an option of `echo`, a bare format of `printf`, or a variable.
fn is_only_syntax(word: &str) -> bool {
    let variable = word.trim_matches('"').strip_prefix('$').map(|name| name.trim_matches(['{', '}']));
    ["-n", "-e", "-en", "-ne", "--"].contains(&word)
        || variable.is_some_and(|name| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'))
        || word.trim_matches(['"', '\'']).replace("%s", "").replace("\\n", "").chars().all(|c| c == ':')
}

/// Returns the body of the here-document that starts on the second line of `rest`.
fn document(text: &str, rest: Range<usize>, delimiter: &str) -> Range<usize> {
    let mut lines = slice(text, rest.clone()).split_inclusive('\n');
    let start = rest.start + lines.next().map_or(0, str::len);
    let length: usize = lines.take_while(|line| line.trim() != delimiter).map(str::len).sum();
    let body = slice(text, start..start + length);
    start..start + body.trim_end_matches('\n').len()
}

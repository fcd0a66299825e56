//! Withholds the credentials in a command line.
//!
//! A credential is known by its value, by the option or the name before it, by its place in a URL or a command,
//! by the program that it is fed to, or by a prefix that its issuer gives it. Each argument is also read as a
//! shell script. What only might be a credential is withheld. Every program of a build passes through here, so
//! no regular expression is used.

mod inline;
mod input;
mod operands;
mod options;
mod shell;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::ops::Range;

use aee_settings::WITHHELD;

/// No argument of a program can hold this, so it separates them while they are one text.
const SEPARATOR: char = '\0';

/// Returns the arguments with each credential replaced by `withheld-by-aee`. `secrets` are values to withhold
/// wherever they are.
pub fn redact_command(words: &[impl AsRef<str>], secrets: &[String]) -> Vec<String> {
    let mut text = String::new();
    let mut arguments = Vec::with_capacity(words.len());
    for word in words {
        let start = text.len();
        text.push_str(&word.as_ref().replace(SEPARATOR, "\u{fffd}"));
        arguments.push(start..text.len());
        text.push(SEPARATOR);
    }
    let mut found = find_values(&text, secrets);
    let mut pattern_ends = Vec::new();
    options::find(&text, &arguments, 0, &mut found, &mut pattern_ends);
    pattern_ends.sort_unstable();
    inline::find(&text, &pattern_ends, &mut found);
    withhold(&text, found).split_terminator(SEPARATOR).map(str::to_owned).collect()
}

/// Like [`redact_command`], but returns one line, quoted as for a shell.
pub fn command_line(words: &[impl AsRef<str>], secrets: &[String]) -> String {
    Vec::from_iter(redact_command(words, secrets).into_iter().map(shell::quoted)).join(" ")
}

/// Withholds only the values of `secrets`, for text that is no command line.
pub(crate) fn withhold_values<'a>(text: &'a str, secrets: &[String]) -> Cow<'a, str> {
    withhold(text, find_values(text, secrets))
}

fn find_values(text: &str, secrets: &[String]) -> Vec<Range<usize>> {
    /// A shorter password would be found by chance.
    const MIN_PASSWORD_BYTES: usize = 7;
    let passwords = secrets.iter().filter_map(|secret| Some(secret.split_once(':')?.1));
    let passwords = passwords.filter(|password| password.len() >= MIN_PASSWORD_BYTES);
    let values = secrets.iter().map(String::as_str).chain(passwords).filter(|value| !value.is_empty());
    values.flat_map(|value| text.match_indices(value)).map(|(at, value)| at..at + value.len()).collect()
}

/// Replaces each of the ranges, which may overlap.
fn withhold(text: &str, mut found: Vec<Range<usize>>) -> Cow<'_, str> {
    found.retain(|range| !range.is_empty());
    if found.is_empty() {
        return text.into();
    }
    found.sort_by_key(|range| range.start);
    let mut redacted = String::with_capacity(text.len());
    let mut copied = 0;
    for range in found {
        if range.start >= copied {
            redacted.extend([slice(text, copied..range.start), WITHHELD]);
        }
        copied = copied.max(range.end);
    }
    (redacted + slice(text, copied..text.len())).into()
}

fn slice(text: &str, range: Range<usize>) -> &str {
    text.get(range).unwrap_or_default()
}

/// Returns whether an option, a variable or a header of this name can hold a credential.
fn names_credential(name: &str) -> bool {
    !name.is_empty() && is_credential(name, WITHHELD.repeat(2).as_str())
}

/// Returns whether a value is a credential, judging by the name of its option, variable or header.
fn is_credential(name: &str, value: &str) -> bool {
    /// Command lines use these short forms, which settings files do not.
    const PASSWORD_WORDS: [&str; 10] =
        ["keypass", "otp", "pass", "passin", "passout", "pat", "pw", "requirepass", "sshpass", "storepass"];
    let last = name.rsplit(['-', '_', '.']).next().unwrap_or(name);
    let is_password = PASSWORD_WORDS.iter().any(|word| word.eq_ignore_ascii_case(last));
    aee_settings::is_credential(Some(if is_password { "password" } else { name }), value)
}

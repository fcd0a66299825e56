//! Finds the credentials that one argument gives away by itself: `name=value`, `name: value`, the user
//! information of a URL or a data source name, and the tokens and keys of known shapes.

use std::ops::Range;

use aee_settings::TOKEN_PREFIXES;

use super::{SEPARATOR, is_credential, names_credential, slice};

/// These are withheld along with those that settings files hold. A JWT starts with `eyJ`.
const MORE_PREFIXES: [&str; 8] =
    ["ASIA", "dckr_pat_", "eyJ", "gsk_", "pypi-", "rk_live_", "sk_live_", "ya29."];
const MIN_TOKEN_BYTES: usize = 16;
/// A longer word is no name of an option, a variable or a header.
const MAX_NAME_BYTES: usize = 80;
const MAX_LOGIN_CHARS: usize = 256;
const QUOTES: [char; 2] = ['"', '\''];

/// `pattern_ends` is sorted, and has the last byte of each search pattern. No value follows a `:` or `=` there.
pub fn find(text: &str, pattern_ends: &[usize], found: &mut Vec<Range<usize>>) {
    let mut at = 0;
    let mut is_in_word = false;
    while let Some(&byte) = text.as_bytes().get(at) {
        let hit = match byte {
            b':' if after(text, at).starts_with("://") => user_information(text, at),
            b'=' | b':' if pattern_ends.binary_search(&at).is_err() => named_value(text, at),
            b'@' => data_source_password(text, at),
            b'P' if after(text, at).starts_with("PRIVATE KEY-----") => Some(private_key(text, at)),
            _ if !is_in_word && byte.is_ascii_alphabetic() => token(text, at),
            _ => None,
        };
        is_in_word = byte.is_ascii_alphanumeric();
        at = hit.as_ref().map_or(0, |range| range.end).max(at + 1);
        found.extend(hit);
    }
}

fn after(text: &str, at: usize) -> &str {
    slice(text, at..text.len())
}

/// Returns the range from `start` to the first character that `ends` accepts, or to the argument's end.
fn until(text: &str, start: usize, mut ends: impl FnMut(char) -> bool) -> Range<usize> {
    start..after(text, start).find(|c| c == SEPARATOR || ends(c)).map_or(text.len(), |length| start + length)
}

fn is_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}

/// Looks at the value after the `=` or `:` at `at`.
fn named_value(text: &str, at: usize) -> Option<Range<usize>> {
    let (before, rest) = text.split_at_checked(at)?;
    let is_header = rest.starts_with(':');
    if rest.starts_with("::") || before.ends_with(':') || rest.starts_with("==") {
        return None;
    }
    let before = before.trim_end_matches(['"', '\'', '\\', ' ', ']']);
    let length = before.chars().rev().take(MAX_NAME_BYTES).take_while(|c| is_name(*c)).count();
    let name = after(before, before.len() - length).trim_start_matches('-');
    // The name is tried on a stand-in first, since finding the value's end may take long.
    if !names_credential(name) {
        return None;
    }
    let is_spaced = is_header || slice(text, before.len()..at).ends_with(' ');
    let value = after(text, at + 1);
    let value = if is_spaced { value.trim_start_matches([' ', '\t']) } else { value };
    let start = text.len() - value.len();
    let unescaped = value.trim_start_matches('\\');
    let range = match unescaped.chars().next().filter(|first| QUOTES.contains(first)) {
        Some(quote) => {
            quoted_value(text, text.len() - unescaped.len() + 1, quote, value.len() - unescaped.len())
        }
        None if is_header => {
            let ends = if name.to_ascii_lowercase().ends_with("cookie") { "\n" } else { "\n;" };
            until(text, start, |c| ends.contains(c) || QUOTES.contains(&c))
        }
        None => until(text, start, |c| c.is_whitespace() || "&;".contains(c) || QUOTES.contains(&c)),
    };
    is_credential(name, slice(text, range.clone())).then_some(range)
}

/// Finds the end of a value whose opening quote had `escapes` backslashes before it, as the closing one has.
fn quoted_value(text: &str, start: usize, quote: char, escapes: usize) -> Range<usize> {
    let mut backslashes = 0;
    until(text, start, |c| {
        let closes = c == quote && backslashes == escapes;
        backslashes = if c == '\\' { backslashes + 1 } else { 0 };
        closes
    })
}

/// Looks at the URL whose `://` is at `at`. A user with no password may be a token, except under SSH.
fn user_information(text: &str, at: usize) -> Option<Range<usize>> {
    let authority = until(text, at + "://".len(), |c| c == '/' || c.is_whitespace());
    let (user, _) = slice(text, authority.clone()).rsplit_once('@')?;
    (user.contains(':') || !slice(text, 0..at).ends_with("ssh"))
        .then(|| authority.start..authority.start + user.len())
}

/// Looks before the `@` at `at`, for Go's form of a MySQL address: `user:password@tcp(host)/database`.
fn data_source_password(text: &str, at: usize) -> Option<Range<usize>> {
    ["@tcp(", "@tcp4(", "@tcp6(", "@unix(", "@/"].iter().find(|form| after(text, at).starts_with(**form))?;
    let is_inside = |c: &char| *c != SEPARATOR && !c.is_whitespace() && !QUOTES.contains(c);
    let before = slice(text, 0..at).chars().rev().take(MAX_LOGIN_CHARS).take_while(is_inside);
    let login = slice(text, at - before.map(char::len_utf8).sum::<usize>()..at);
    let (_, password) = login.split_once("://").map_or(login, |(_, login)| login).split_once(':')?;
    Some(at - password.len()..at)
}

fn private_key(text: &str, at: usize) -> Range<usize> {
    let start = at + "PRIVATE KEY-----".len();
    let is_opening =
        slice(text, 0..at).rsplit("-----").next().is_some_and(|label| label.starts_with("BEGIN"));
    let body = if is_opening { until(text, start, |_| false) } else { start..start };
    start..slice(text, body.clone()).find("-----END").map_or(body.end, |length| start + length)
}

fn token(text: &str, at: usize) -> Option<Range<usize>> {
    let word = after(text, at);
    let prefix = TOKEN_PREFIXES.iter().chain(&MORE_PREFIXES).find(|prefix| word.starts_with(**prefix))?;
    let body = until(text, at + prefix.len(), |c| !is_name(c) && c != '.');
    // Variables and modules such as `npm_config_cache` start like these tokens, which have no underscore.
    let is_identifier = ["npm_", "hf_"].contains(prefix) && slice(text, body.clone()).contains('_');
    (body.len() >= MIN_TOKEN_BYTES && !is_identifier).then_some(at..body.end)
}

//! Writes numbers, sizes and times as a person reads them, and makes the sandbox's text safe to show.

use aee_plan::printable;

use crate::record::{Caller, PushedRef, Tokens, Traffic};

const SHORT_COMMIT_CHARS: usize = 12;

/// Escapes what a terminal or a browser would obey, and what it would draw as nothing.
pub fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in printable(text).chars() {
        if is_invisible(c) {
            shown.extend(c.escape_unicode());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// These are the direction marks, the characters of no width and the tags, which `printable` lets pass.
fn is_invisible(c: char) -> bool {
    matches!(c, '\u{ad}' | '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2060}'..='\u{206f}' | '\u{feff}' | '\u{e0000}'..='\u{e007f}')
}

/// Keeps at most `most` characters, with `…` in place of the middle. The end of a path or a command often
/// says the most.
pub fn clip(text: &str, most: usize) -> String {
    if text.chars().nth(most).is_none() {
        return text.to_owned();
    }
    let end = Vec::from_iter(text.chars().rev().take(most / 3));
    text.chars().take(most.saturating_sub(end.len() + 1)).chain(['…']).chain(end.into_iter().rev()).collect()
}

/// Returns `count` with a comma between thousands.
pub fn number(count: u64) -> String {
    if count < 1000 { count.to_string() } else { format!("{},{:03}", number(count / 1000), count % 1000) }
}

/// Like `number`, but rounds a large count to millions.
pub fn short_number(count: u64) -> String {
    const MILLION: u64 = 1_000_000;
    if count < 10 * MILLION {
        number(count)
    } else {
        format!("{} M", number(count.saturating_add(MILLION / 2) / MILLION))
    }
}

/// Returns a count with its noun, whose plural must end in a plain `s`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1 { "" } else { "s" })
}

/// Lists the counts that are not zero, each with its noun.
pub fn counts<'a>(all: impl IntoIterator<Item = (u64, &'a str)>) -> String {
    let named = all.into_iter().filter(|(count, _)| *count > 0).map(|(count, noun)| counted(count, noun));
    Vec::from_iter(named).join(", ")
}

pub fn bytes(count: u64) -> String {
    let units = ["KiB", "MiB", "GiB", "TiB"].into_iter().zip([10, 20, 30, 40]);
    match units.rev().find(|(_, shift)| count >> shift > 0) {
        Some((unit, shift)) => format!("{:.1} {unit}", count as f64 / (1_u64 << shift) as f64),
        None => format!("{count} B"),
    }
}

pub fn duration(milliseconds: u64) -> String {
    let seconds = milliseconds / 1000;
    match seconds {
        0 => format!("{milliseconds} ms"),
        1..60 => format!("{seconds}.{} s", milliseconds % 1000 / 100),
        60..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        _ => format!("{} h {} min", number(seconds / 3600), seconds / 60 % 60),
    }
}

/// Returns the time from `start` to `time` as a stopwatch shows it.
pub fn offset(start: u64, time: u64) -> String {
    let milliseconds = time.saturating_sub(start);
    let (minutes, seconds) = (milliseconds / 60_000, milliseconds / 1000 % 60);
    match minutes {
        0..60 => format!("{minutes}:{seconds:02}.{}", milliseconds % 1000 / 100),
        _ => format!("{}:{:02}:{seconds:02}", minutes / 60, minutes % 60),
    }
}

pub fn date(milliseconds: u64) -> String {
    let time = i64::try_from(milliseconds).ok().and_then(|time| jiff::Timestamp::from_millisecond(time).ok());
    time.map_or("an impossible time".into(), |time| time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string())
}

pub fn traffic(Traffic { bytes_out, bytes_in }: Traffic) -> String {
    format!("sent {}, received {}", bytes(bytes_out), bytes(bytes_in))
}

pub fn tokens(Tokens { input, output, cached }: Tokens) -> String {
    let cached = if cached == 0 { String::new() } else { format!(" ({} cached)", number(cached)) };
    format!("{} in{cached}, {} out", number(input), number(output))
}

/// Returns a phrase such as `by ana (aee-shim, pid 7)`.
pub fn by(Caller { uid, user, pid, program }: &Caller) -> String {
    let who = user.clone().or(uid.map(|uid| format!("user {uid}"))).unwrap_or("an unknown user".into());
    let program = program.as_deref().and_then(|path| path.rsplit('/').next()).map(|name| clip(name, 40));
    let details = Vec::from_iter(program.into_iter().chain(pid.map(|pid| format!("pid {pid}")))).join(", ");
    let who = clip(&who, 40);
    if details.is_empty() { format!("by {who}") } else { format!("by {who} ({details})") }
}

/// Git names a ref that does not exist by a commit of zeros.
pub fn ref_update(PushedRef { name, old, new }: &PushedRef) -> String {
    let is_absent = |commit: &str| commit.bytes().all(|digit| digit == b'0');
    let short = |commit: &str| String::from_iter(commit.chars().take(SHORT_COMMIT_CHARS));
    match (is_absent(old), is_absent(new)) {
        (_, true) => format!("{name} deleted, was {}", short(old)),
        (true, false) => format!("{name} created at {}", short(new)),
        (false, false) => format!("{name} {}..{}", short(old), short(new)),
    }
}

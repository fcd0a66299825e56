//! Checks a `limit` statement, and reads its quantity.
//!
//! A spelling that other tools read in different ways, such as `4G`, is an error that suggests an exact one.

use std::time::Duration;

use super::cursor::{Cursor, Result};
use crate::ast::ItemKind;
use crate::diagnostic::Code;
use crate::policy::Limit;

const NUMBER_HELP: &str = "write a fraction with a point, as in 1.5, and thousands with no mark, as in 1024";
/// The most process IDs that Linux has.
const MAX_PROCESSES: u32 = 4 << 20;
const MIN_MEMORY_BYTES: u64 = 1 << 20;
const MAX_SIZE_BYTES: u64 = 1 << 50;
const MIN_CPUS: f64 = 0.01;
const MAX_CPUS: f64 = 8192.0;
const SECONDS_PER_DAY: f64 = 86400.0;
const MIN_SECONDS: f64 = 0.001;
const MAX_SECONDS: f64 = 3650.0 * SECONDS_PER_DAY;
/// Each unit of time, with its length in seconds.
const TIME_UNITS: [(&str, f64); 5] =
    [("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3600.0), ("d", SECONDS_PER_DAY)];
/// Each unit of size, with its length in bytes.
const SIZE_UNITS: [(&str, u64); 9] = [
    ("B", 1),
    ("KiB", 1 << 10),
    ("MiB", 1 << 20),
    ("GiB", 1 << 30),
    ("TiB", 1 << 40),
    ("KB", 1_000),
    ("MB", 1_000_000),
    ("GB", 1_000_000_000),
    ("TB", 1_000_000_000_000),
];

pub fn read(c: &mut Cursor<'_>) -> Result<Limit> {
    let limit =
        match c.keyword("a limit", &["memory", "cpu", "processes", "time", "gpu", "upload", "tokens"])? {
            "memory" => Limit::Memory(size(c, "1MiB", MIN_MEMORY_BYTES)?),
            "upload" => Limit::Upload(size(c, "1B", 1)?),
            "tokens" => Limit::Tokens { count: tokens(c)?, cached_percent: cached_percent(c)? },
            "cpu" => Limit::Cpu(cores(c)?),
            "processes" => Limit::Processes(process_count(c)?),
            "time" => Limit::Time(duration(c)?),
            _ => match c.keyword("a GPU limit", &["memory", "compute"])? {
                "memory" => Limit::GpuMemory(size(c, "1MiB", MIN_MEMORY_BYTES)?),
                _ => Limit::GpuCompute(percent(c)?),
            },
        };
    if c.eat_comma() {
        return Err(c.error(Code::BadQuantity, "a limit is one number, with no comma in it", NUMBER_HELP));
    }
    Ok(limit)
}

/// Splits a word into its leading decimal number and the unit that follows.
fn split_number(word: &str) -> Option<(f64, &str)> {
    let end = word.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(word.len());
    let (digits, rest) = word.split_at_checked(end)?;
    Some((digits.parse().ok()?, rest))
}

/// Reads a size such as `4GiB`, `1.5GiB` or `500MB`, and returns it in bytes. `least_text` is how an error
/// spells the minimum, `least`.
fn size(c: &mut Cursor<'_>, least_text: &str, least: u64) -> Result<u64> {
    let word = c.word("a size", "4GiB")?;
    let scale =
        |unit: &str| SIZE_UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit)).map(|size| size.1);
    if let Some((amount, unit)) = split_number(word) {
        if let Some(bytes) = scale(unit).map(|scale| (amount * scale as f64) as u64)
            && (least..=MAX_SIZE_BYTES).contains(&bytes)
        {
            return Ok(bytes);
        }
        // Docker reads `4G` as 4GiB, and Kubernetes as 4GB.
        let meant = format!("{}iB", unit.trim_end_matches('i').to_ascii_uppercase());
        if scale(&meant).is_some() {
            let message = format!("`{word}` needs its whole unit, such as GiB or GB");
            return Err(c.error_with_fix(Code::BadQuantity, message, &format!("{amount}{meant}")));
        }
    }
    if c.eat_comma() {
        return Err(c.error(Code::BadQuantity, "a size has no comma in it", NUMBER_HELP));
    }
    let message = match c.peek() {
        Some(ItemKind::Word(unit)) if scale(unit).is_some() => {
            "a size has no space before its unit".to_owned()
        }
        _ => format!("`{word}` is not a size from {least_text} to 1024TiB"),
    };
    let help = "write a number and its unit (MiB, GiB, TiB, MB, GB or TB), as in: 4GiB";
    Err(c.error(Code::BadQuantity, message, help))
}

/// Reads a number of CPUs, and returns it in thousandths.
fn cores(c: &mut Cursor<'_>) -> Result<u32> {
    let word = c.word("a number of CPUs", "1.5")?;
    let message = format!("`{word}` is not a number of CPUs from 0.01 to 8192");
    match split_number(word) {
        Some((cores, "")) if (MIN_CPUS..=MAX_CPUS).contains(&cores) => Ok((cores * 1000.0).round() as u32),
        Some((share, "%")) => Err(c.error_with_fix(Code::BadQuantity, message, &(share / 100.0).to_string())),
        Some((milli, "m")) => {
            Err(c.error_with_fix(Code::BadQuantity, message, &(milli / 1000.0).to_string()))
        }
        _ => Err(c.error(Code::BadQuantity, message, "for one and a half CPUs, write: limit cpu 1.5")),
    }
}

fn process_count(c: &mut Cursor<'_>) -> Result<u32> {
    let word = c.word("a number of processes", "512")?;
    word.parse().ok().filter(|count| (1..=MAX_PROCESSES).contains(count)).ok_or_else(|| {
        let message = format!("`{word}` is not a whole number from 1 to {MAX_PROCESSES}");
        c.error(Code::BadQuantity, message, "threads count too, so leave room: limit processes 512")
    })
}

fn tokens(c: &mut Cursor<'_>) -> Result<u64> {
    let word = c.word("a number of tokens", "2000000")?;
    let message = format!("`{word}` is not a whole number of tokens, of at least 1");
    let scale =
        |unit: &str| [("k", 1e3), ("m", 1e6)].into_iter().find(|(name, _)| name.eq_ignore_ascii_case(unit));
    match (word.parse(), split_number(word).and_then(|(amount, unit)| Some(amount * scale(unit)?.1))) {
        (Ok(count @ 1..), _) => Ok(count),
        (_, Some(meant)) => Err(c.error_with_fix(Code::BadQuantity, message, &meant.round().to_string())),
        _ => Err(c.error(Code::BadQuantity, message, "for example: limit tokens 2000000")),
    }
}

/// Reads the `cached 10%` that may follow a number of tokens. Without it, cached tokens count in full.
fn cached_percent(c: &mut Cursor<'_>) -> Result<u8> {
    if !c.eat_word("cached") {
        return Ok(100);
    }
    let word = c.word("a percentage", "10%")?;
    let share = word.strip_suffix('%').and_then(|digits| digits.parse().ok());
    share.filter(|share| *share <= 100).ok_or_else(|| {
        let message = format!("`{word}` is not a whole percentage from 0% to 100%");
        c.error(
            Code::BadQuantity,
            message,
            "to count a tenth of what is read from a cache, write: cached 10%",
        )
    })
}

fn percent(c: &mut Cursor<'_>) -> Result<u8> {
    let word = c.word("a percentage", "50%")?;
    let share = word.strip_suffix('%').and_then(|digits| digits.parse().ok());
    share.filter(|share| (1..=100).contains(share)).ok_or_else(|| {
        let message = format!("`{word}` is not a whole percentage from 1% to 100%");
        c.error(Code::BadQuantity, message, "for half of a GPU's time, write: limit gpu compute 50%")
    })
}

/// Reads a length of time such as `90s`, `1.5h` or `1h30m`.
pub fn duration(c: &mut Cursor<'_>) -> Result<Duration> {
    let word = c.word("a length of time", "2h")?;
    let mut rest = word;
    let mut seconds = 0.0;
    while let Some((number, tail)) =
        rest.split_at_checked(rest.find(char::is_alphabetic).unwrap_or(rest.len()))
        && let Some((unit, tail)) =
            tail.split_at_checked(tail.find(|c: char| !c.is_alphabetic()).unwrap_or(tail.len()))
        && let Some((_, scale)) = TIME_UNITS.iter().find(|(name, _)| *name == unit)
        && let Some(number) = number.parse::<f64>().ok().filter(|_| !number.starts_with(['-', '+']))
    {
        rest = tail;
        seconds += number * scale;
    }
    if rest.is_empty() && (MIN_SECONDS..=MAX_SECONDS).contains(&seconds) {
        return Ok(Duration::from_millis((seconds * 1000.0).round() as u64));
    }
    let help = "write a number and its unit (ms, s, m, h or d) with no space, as in 90s or 7d";
    Err(c.error(Code::BadDuration, format!("`{word}` is not a length of time from 1ms to 3650d"), help))
}

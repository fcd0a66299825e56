//! Tells the forms of a module's version apart, by how much text each can carry.

use crate::composed::is_short_number;
use crate::registry::is_name;

const INCOMPATIBLE: &str = "+incompatible";
/// A pseudo-version ends with a commit's time, as `YYYYMMDDHHMMSS`, and the start of its hash.
const TIME_DIGITS: usize = 14;
const HASH_DIGITS: usize = 12;
/// A query names a commit by its SHA-1 hash, or by the start of it.
const COMMIT_DIGITS: std::ops::RangeInclusive<usize> = 7..=40;
const USUAL_BRANCHES: [&str; 3] = ["HEAD", "main", "master"];

/// Returns whether `text` is a version as `go.mod` has it: `vMAJOR.MINOR.PATCH`, with any pre-release.
pub fn is_canonical(text: &str) -> bool {
    let Some(version) = bare(text) else { return false };
    let (core, prerelease) = version.split_once('-').unwrap_or((version, "0"));
    is_name(version, "-.")
        && has_three(core, |number| !number.is_empty() && number.bytes().all(|byte| byte.is_ascii_digit()))
        && prerelease.split('.').all(|part| !part.is_empty())
}

/// Returns what a pseudo-version has before its time, such as `1.2.3-0.`, or `None` for any other text.
pub fn pseudo_base(text: &str) -> Option<&str> {
    let (rest, hash) = bare(text).filter(|_| is_canonical(text))?.rsplit_once('-')?;
    let (base, time) = rest.split_at_checked(rest.len().checked_sub(TIME_DIGITS)?)?;
    let is_pseudo = hash.len() == HASH_DIGITS
        && is_hex(hash)
        && time.bytes().all(|byte| byte.is_ascii_digit())
        && base.ends_with(['-', '.']);
    is_pseudo.then_some(base)
}

/// Returns whether a version or a query has a fixed form: three short numbers, a pseudo-version, a commit's
/// hash or a usual branch. The pre-release on which a pseudo-version may be based must be as short as `rc.1`.
pub fn is_plain(text: &str) -> bool {
    let is_release = |core: &str| has_three(core, is_short_number);
    let is_usual = |part: &str| {
        let number = ["alpha", "beta", "rc", "pre", "dev"].iter().find_map(|word| part.strip_prefix(word));
        number == Some("") || is_short_number(number.unwrap_or(part))
    };
    match pseudo_base(text).and_then(|base| base.split_once('-')) {
        Some((core, prerelease)) => {
            let parts: Vec<_> = prerelease.split_terminator('.').collect();
            is_release(core) && parts.len() <= 3 && parts.into_iter().all(is_usual)
        }
        None => {
            bare(text).is_some_and(is_release)
                || (COMMIT_DIGITS.contains(&text.len()) && is_hex(text))
                || USUAL_BRANCHES.contains(&text)
        }
    }
}

fn bare(text: &str) -> Option<&str> {
    text.strip_suffix(INCOMPATIBLE).unwrap_or(text).strip_prefix('v')
}

fn has_three(core: &str, is_number: impl Fn(&str) -> bool) -> bool {
    core.split('.').count() == 3 && core.split('.').all(is_number)
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

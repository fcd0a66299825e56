//! Splits the name of a release's file, and knows which classifiers and extensions are usual.
//!
//! A repository need not list a release's files, so the usual ones are sent unconfirmed. They are fixed lists,
//! and so carry no text.

use super::SNAPSHOT;
use crate::registry::is_name;

const CHECKSUMS: [&str; 4] = [".md5", ".sha1", ".sha256", ".sha512"];
const SIGNATURE: &str = ".asc";
const EXTENSIONS: [&str; 15] = [
    "aar", "dll", "dylib", "ear", "exe", "jar", "json", "klib", "module", "pom", "so", "tar.gz", "war",
    "xml", "zip",
];
const CLASSIFIERS: [&str; 19] = [
    "all",
    "bin",
    "classes",
    "data",
    "jakarta",
    "javadoc",
    "jdk11",
    "jdk15",
    "jdk8",
    "native",
    "no_aop",
    "noaop",
    "nodeps",
    "runtime",
    "shaded",
    "sources",
    "test-fixtures",
    "test-sources",
    "tests",
];
/// A native library's classifier is a system, alone or with a processor, and may start with `natives-`.
const SYSTEMS: [&str; 6] = ["linux", "mac", "macos", "osx", "win", "windows"];
const PROCESSORS: [&str; 5] = ["aarch64", "aarch_64", "amd64", "arm64", "x86_64"];
/// A snapshot's file has `YYYYMMDD.HHMMSS` and a build number in place of `SNAPSHOT`.
const TIMESTAMP_BYTES: usize = 15;

/// What follows `ARTIFACT-` in a file's name.
pub struct FileName<'a> {
    /// This is the folder's version, or one build of a snapshot.
    pub version: &'a str,
    /// This is `.EXTENSION` or `-CLASSIFIER.EXTENSION`.
    pub end: &'a str,
}

/// Returns the name of the file that a checksum or a signature is for. Any other name is returned whole.
pub fn without_checksum(name: &str) -> &str {
    let name = CHECKSUMS.iter().find_map(|checksum| name.strip_suffix(checksum)).unwrap_or(name);
    name.strip_suffix(SIGNATURE).unwrap_or(name)
}

/// Splits what follows `ARTIFACT-` in the name of a file in the folder `version`.
pub fn split<'a>(text: &'a str, version: &str) -> Option<FileName<'a>> {
    let end = text.strip_prefix(version).or_else(|| {
        let build = text.strip_prefix(version.strip_suffix(SNAPSHOT)?)?.strip_prefix('-')?;
        let (timestamp, rest) = build.split_at_checked(TIMESTAMP_BYTES)?;
        let end = rest.strip_prefix('-')?.trim_start_matches(|c: char| c.is_ascii_digit());
        timestamp.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.').then_some(end)
    })?;
    let version = text.strip_suffix(end)?;
    (end.starts_with(['-', '.']) && is_name(end, "-_.+")).then_some(FileName { version, end })
}

/// Returns whether the end of a file's name has a usual extension, and a usual classifier or none.
pub fn is_usual(end: &str) -> bool {
    let Some((classifier, extension)) = end.split_once('.') else { return false };
    EXTENSIONS.contains(&extension) && classifier.strip_prefix('-').is_none_or(is_usual_classifier)
}

fn is_usual_classifier(classifier: &str) -> bool {
    let platform = classifier.strip_prefix("natives-").unwrap_or(classifier);
    CLASSIFIERS.contains(&classifier)
        || match platform.split_once('-') {
            Some((system, processor)) => SYSTEMS.contains(&system) && PROCESSORS.contains(&processor),
            None => SYSTEMS.contains(&platform),
        }
}

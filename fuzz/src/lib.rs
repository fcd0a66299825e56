//! The fuzz targets. Each checks what a parser must guarantee for any input, and panics if it does not.
//!
//! Each has a folder of valid inputs in `seeds/`, from which the fuzzer and the seeded test both start.

mod aws;
mod files;
mod indexes;
mod messages;
mod policies;
mod registries;
mod releases;
mod rig;
mod signing;
mod wire;

/// A fuzz target, which panics on an input that breaks its parser.
pub type Check = fn(&[u8]);

/// Each target, with the name of its folder in `seeds/`.
pub const TARGETS: [(&str, Check); 21] = [
    ("a2a", messages::a2a),
    ("aws", aws::settings_and_deletions),
    ("codex-rules", policies::codex_rules),
    ("dns", wire::dns),
    ("git-files", files::git),
    ("http", wire::http),
    ("importers", policies::import),
    ("language", policies::language),
    ("lockfiles", files::lockfile),
    ("mcp", messages::mcp),
    ("pins", files::pins),
    ("packs", wire::packs),
    ("pkt-lines", wire::pkt_lines),
    ("plans", policies::plan),
    ("python-indexes", indexes::python),
    ("registries", registries::composed),
    ("releases", releases::releases),
    ("replies", wire::reply),
    ("server-name", wire::server_name),
    ("ssh-agent", signing::agent),
    ("urls", wire::url),
];

/// Splits off the first line, which says what kind of input follows.
fn split_label(input: &[u8]) -> Option<(&str, &[u8])> {
    let (label, rest) = input.split_at(input.iter().position(|byte| *byte == b'\n')?);
    Some((str::from_utf8(label).ok()?, &rest[1..]))
}

/// Runs `read` on a file of this name that holds `bytes`.
fn with_temporary_file<T>(name: &str, bytes: &[u8], read: impl FnOnce(&std::path::Path) -> T) -> T {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), bytes).unwrap();
    read(&folder.path().join(name))
}

fn contains_text(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|window| window == text.as_bytes())
}

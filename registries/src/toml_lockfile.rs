//! Reads the lockfiles that are in TOML: Cargo's, uv's, Poetry's, PDM's and pylock.toml.
//!
//! They are parsed one package at a time, so that memory stays bounded however large the file is.

use serde::Deserialize;
use toml::Value;

use crate::lock::Malformed;

/// One package's table may be this large. Parsing takes about 25 bytes of memory for each byte of TOML.
pub const MAX_TABLE_BYTES: usize = 4 << 20;

#[derive(Deserialize)]
struct LockfilePiece {
    #[serde(alias = "packages")]
    package: Option<Vec<Package>>,
    /// A file with this or `metadata`, and no package, is the lockfile of a project with no dependencies.
    #[serde(alias = "lock-version")]
    version: Option<Value>,
    metadata: Option<Value>,
}

/// The fields of a `[[package]]` that any of the formats needs.
#[derive(Deserialize)]
pub struct Package {
    pub name: String,
    pub version: Option<String>,
    pub source: Option<Value>,
    pub sdist: Option<Download>,
    #[serde(default)]
    pub wheels: Vec<Download>,
}

#[derive(Deserialize)]
pub struct Download {
    pub url: Option<String>,
}

/// Cuts the text before each package, so that no more than one is parsed at a time. Each piece comes with its
/// offset, and is `None` if it is too large. A cut inside a string leaves that string open, which is an
/// error.
pub fn tables(text: &str) -> impl Iterator<Item = (usize, Option<&str>)> {
    let is_package = |at: &usize| {
        text.get(*at..)
            .is_some_and(|rest| rest.starts_with("[[package]]") || rest.starts_with("[[packages]]"))
    };
    let cuts = move || text.match_indices("\n[[").map(|(at, _)| at + 1).filter(is_package);
    let each = [0].into_iter().chain(cuts()).zip(cuts().chain([text.len()]));
    each.map(|(start, end)| (start, text.get(start..end).filter(|piece| piece.len() <= MAX_TABLE_BYTES)))
}

/// Calls `each` for every `[[package]]`. `kind` names the format in errors.
pub fn for_each_package(text: &str, kind: &str, mut each: impl FnMut(Package)) -> Result<(), Malformed> {
    let line = |offset: usize| text.get(..offset).unwrap_or_default().matches('\n').count() + 1;
    let mut is_lockfile = false;
    for (start, piece) in tables(text) {
        let piece = piece.ok_or_else(|| {
            Malformed(format!(
                "the entry at line {} is larger than {} MiB",
                line(start),
                MAX_TABLE_BYTES >> 20
            ))
        })?;
        let file: LockfilePiece = toml::from_str(piece).map_err(|error| {
            let offset = start + error.span().map_or(0, |span| span.start);
            Malformed(format!("it is not {kind} from line {} on", line(offset)))
        })?;
        is_lockfile |= file.package.is_some() || file.version.or(file.metadata).is_some();
        for package in file.package.into_iter().flatten() {
            each(package);
        }
    }
    if is_lockfile { Ok(()) } else { Err(Malformed(format!("it lists no packages, so it is not {kind}"))) }
}

//! The lockfiles in TOML: Cargo's, uv's, Poetry's, PDM's and pylock.toml.

use aee_plan::Service;
use serde::Deserialize;
use toml::Value;

use crate::Lock;

/// Parsing takes about 25 bytes of memory for each byte of TOML.
pub const MAX_TABLE_BYTES: usize = 4 << 20;

#[derive(Deserialize)]
struct File {
    #[serde(alias = "packages")]
    package: Option<Vec<Package>>,
    /// With these alone, the project has no dependencies.
    #[serde(alias = "lock-version")]
    version: Option<Value>,
    metadata: Option<Value>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    version: Option<String>,
    source: Option<Value>,
    sdist: Option<Download>,
    #[serde(default)]
    wheels: Vec<Download>,
}

#[derive(Deserialize)]
struct Download {
    url: Option<String>,
}

/// The text cut before each package, so that no more than one is parsed at a time. Each piece comes with its offset,
/// and is `None` if it is too large. A cut inside a string leaves that string open, which is an error.
pub fn tables(text: &str) -> impl Iterator<Item = (usize, Option<&str>)> {
    let is_package = |at: &usize| {
        text.get(*at..)
            .is_some_and(|rest| rest.starts_with("[[package]]") || rest.starts_with("[[packages]]"))
    };
    let cuts = move || text.match_indices("\n[[").map(|(at, _)| at + 1).filter(is_package);
    let each = [0].into_iter().chain(cuts()).zip(cuts().chain([text.len()]));
    each.map(|(start, end)| (start, text.get(start..end).filter(|piece| piece.len() <= MAX_TABLE_BYTES)))
}

fn packages(text: &str, kind: &str, mut each: impl FnMut(Package)) -> Result<(), String> {
    let line = |offset: usize| text.get(..offset).unwrap_or_default().matches('\n').count() + 1;
    let mut is_lockfile = false;
    for (start, piece) in tables(text) {
        let piece = piece.ok_or_else(|| {
            format!("the entry at line {} is larger than {} MiB", line(start), MAX_TABLE_BYTES >> 20)
        })?;
        let file: File = toml::from_str(piece).map_err(|error| {
            format!(
                "it is not {kind} from line {} on",
                line(start + error.span().map_or(0, |span| span.start))
            )
        })?;
        is_lockfile |= file.package.is_some() || file.version.or(file.metadata).is_some();
        file.package.into_iter().flatten().for_each(&mut each);
    }
    is_lockfile.then_some(()).ok_or_else(|| format!("it lists no packages, so it is not {kind}"))
}

pub fn cargo(text: &str, lock: &mut Lock) -> Result<(), String> {
    packages(text, "a Cargo.lock", |Package { name, version, source, .. }| {
        let source = source.as_ref().and_then(Value::as_str).unwrap_or_default();
        if let Some(version) =
            version.filter(|_| source.starts_with("registry+") || source.starts_with("sparse+"))
        {
            lock.pin(Service::Cargo, &name, &version, None);
        }
    })
}

pub fn python(text: &str, lock: &mut Lock) -> Result<(), String> {
    let is_index = |source: &Value| {
        source.get("registry").is_some() || source.get("type").and_then(Value::as_str) == Some("legacy")
    };
    packages(
        text,
        "a uv.lock, poetry.lock or pylock.toml",
        |Package { name, version, source, sdist, wheels }| {
            if let Some(version) = version.filter(|_| source.as_ref().is_none_or(is_index)) {
                lock.pin(
                    Service::Pip,
                    &name,
                    &version,
                    sdist.iter().chain(&wheels).filter_map(|file| file.url.as_deref()),
                );
            }
        },
    )
}

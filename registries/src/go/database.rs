//! Recognises requests to Go's checksum database.
//!
//! `go` asks the proxy for `sumdb/HOST/supported`. If that is there, it reaches the database under that
//! prefix, and otherwise on the database's own host. A lookup names a module and a version, and is decided as
//! that version's `go.mod` is. A tile's path holds only numbers, which are bounded here.

use super::{MOD_ONLY, module_name, of_version, unescape, version};
use crate::composed::{Composed, Database};
use crate::registry::{Observed, RegistryRequest, Wanted, is_name};

pub const PREFIX: &str = "sumdb";
/// This is the only height that `go` asks for, so a tile holds up to 256 hashes.
const TILE_HEIGHT: &str = "8";
/// With these levels, and an index of up to six digits, the log may have 256 million records.
const TILE_LEVELS: [&str; 4] = ["0", "1", "2", "3"];

/// Reads what follows `sumdb/HOST` under the proxy's URL.
pub fn proxied(base: &[String], host: &str, path: &[&str]) -> Option<Wanted> {
    let composed = Composed {
        database: Some(Database { proxied_host: Some(host.to_owned()) }),
        ..Composed::at(base, &[&[PREFIX, host], path].concat())
    };
    match path {
        _ if !is_host(host) => None,
        ["supported"] => Some(composed.wanted(None, None)),
        _ => read(composed, base, path),
    }
}

/// Reads a request to the database's own host.
pub fn direct(request: &RegistryRequest<'_>) -> Option<Wanted> {
    let database = Some(Database { proxied_host: None });
    read(Composed { database, ..Composed::at(&[], request.path) }, request.base, request.path)
}

/// Says what a request to a database is for `learn`.
pub fn observe(path: &[&str]) -> Option<Observed> {
    let is_request = |path| read(Composed::at(&[], &[]), &[], path).is_some();
    match path.iter().position(|name| *name == PREFIX).and_then(|at| path.get(at + 1..)) {
        Some([host, rest @ ..]) if is_host(host) && (rest == ["supported"] || is_request(rest)) => {
            Some(Observed::Database((*host).to_owned()))
        }
        // Many other services have a page called `latest`.
        _ => (path != ["latest"] && is_request(path)).then_some(Observed::Download),
    }
}

fn read(composed: Composed, base: &[String], path: &[&str]) -> Option<Wanted> {
    match path {
        ["latest"] => Some(composed.wanted(None, None)),
        ["tile", TILE_HEIGHT, level, index @ ..] if TILE_LEVELS.contains(level) && is_tile_index(index) => {
            Some(composed.wanted(None, None))
        }
        ["lookup", above @ .., last] => {
            let (last, version) = last.split_once('@')?;
            let module = [above, &[last]].concat();
            let version = unescape(version).filter(|version| version::is_canonical(version))?;
            let pin = format!("{version}{MOD_ONLY}");
            Some(of_version(composed, base, &module, version).wanted(Some(module_name(&module)?), Some(pin)))
        }
        _ => None,
    }
}

fn is_host(text: &str) -> bool {
    is_name(text, "-.") && !text.contains(char::is_uppercase)
}

/// Returns whether `names` is `[xNNN/]NNN`, followed by `.p/WIDTH` if the tile is not full.
fn is_tile_index(names: &[&str]) -> bool {
    let is_group = |text: &str| text.len() == 3 && text.bytes().all(|byte| byte.is_ascii_digit());
    let is_width =
        |text: &str| text.parse::<std::num::NonZeroU8>().is_ok_and(|width| width.to_string() == text);
    let rest = match names {
        [first, rest @ ..] if *first != "x000" && first.strip_prefix('x').is_some_and(is_group) => rest,
        _ => names,
    };
    match rest {
        [last] => is_group(last),
        [last, width] => last.strip_suffix(".p").is_some_and(is_group) && is_width(width),
        _ => false,
    }
}

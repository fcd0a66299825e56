//! Rebuilds the filter of a partial clone from known words, numbers and object IDs.
//!
//! A combination keeps what all of its filters keep. So it is written anew in a fixed order, with only the
//! smallest number of each kind, and its order, repeats and escapes carry nothing out.

use std::collections::BTreeSet;

use percent_encoding::percent_decode_str;

use super::is_object_id;
use crate::refusal::Refusal;

const OBJECT_TYPES: [&str; 4] = ["blob", "commit", "tag", "tree"];
const MAX_NESTING: usize = 8;
const MAX_SPARSE_FILTERS: usize = 8;
const UNITS: [(char, u64); 3] = [('k', 1 << 10), ('m', 1 << 20), ('g', 1 << 30)];

/// The filters that one fetch combines.
#[derive(Default)]
struct Filters {
    omits_blobs: bool,
    blob_limit: Option<u64>,
    tree_depth: Option<u64>,
    object_types: BTreeSet<&'static str>,
    /// The IDs of the blobs that hold sparse-checkout patterns.
    sparse_blobs: BTreeSet<String>,
}

/// Returns the filter to send in place of `spec`, which selects the same objects.
pub fn rebuild(spec: &str) -> Result<String, Refusal> {
    let mut filters = Filters::default();
    filters.add(spec, 0)?;
    match filters.specs().as_slice() {
        [] => Err(unknown()),
        [only] => Ok(only.clone()),
        several => Ok(format!("combine:{}", several.join("+"))),
    }
}

impl Filters {
    fn add(&mut self, spec: &str, nesting: usize) -> Result<(), Refusal> {
        let smallest = |known: Option<u64>, text| {
            parse_number(text).map(|new| known.map_or(new, |known| known.min(new))).ok_or_else(unknown)
        };
        if spec == "blob:none" {
            self.omits_blobs = true;
        } else if let Some(limit) = spec.strip_prefix("blob:limit=") {
            self.blob_limit = Some(smallest(self.blob_limit, limit)?);
        } else if let Some(depth) = spec.strip_prefix("tree:") {
            self.tree_depth = Some(smallest(self.tree_depth, depth)?);
        } else if let Some(name) = spec.strip_prefix("object:type=") {
            self.object_types
                .insert(OBJECT_TYPES.into_iter().find(|known| *known == name).ok_or_else(unknown)?);
        } else if let Some(blob) = spec.strip_prefix("sparse:oid=") {
            self.add_sparse(blob)?;
        } else if let Some(parts) = spec.strip_prefix("combine:").filter(|_| nesting < MAX_NESTING) {
            for part in parts.split('+').filter(|part| !part.is_empty()) {
                self.add(&percent_decode_str(part).decode_utf8().map_err(|_| unknown())?, nesting + 1)?;
            }
        } else {
            return Err(unknown());
        }
        Ok(())
    }

    fn add_sparse(&mut self, blob: &str) -> Result<(), Refusal> {
        if !is_object_id(blob) {
            return Err(Refusal::forbidden(
                "its filter names a ref or a path, which is free text; give sparse:oid the blob's whole ID",
            ));
        }
        self.sparse_blobs.insert(blob.to_ascii_lowercase());
        if self.sparse_blobs.len() > MAX_SPARSE_FILTERS {
            return Err(Refusal::forbidden(format!("it has more than {MAX_SPARSE_FILTERS} sparse filters")));
        }
        Ok(())
    }

    /// Returns each filter's text. None has a character that a combination must escape.
    fn specs(&self) -> Vec<String> {
        let blobs = self.omits_blobs.then(|| "blob:none".to_owned());
        let limit = self.blob_limit.map(|limit| format!("blob:limit={limit}"));
        let depth = self.tree_depth.map(|depth| format!("tree:{depth}"));
        let types = self.object_types.iter().map(|name| format!("object:type={name}"));
        let sparse = self.sparse_blobs.iter().map(|blob| format!("sparse:oid={blob}"));
        [blobs, limit, depth].into_iter().flatten().chain(types).chain(sparse).collect()
    }
}

/// Reads a number as git does: in C's decimal, octal or hexadecimal, with an optional unit. Git expands a
/// unit before it sends a lone `blob:limit`, but not inside a combination.
fn parse_number(text: &str) -> Option<u64> {
    let text = text.trim_ascii_start().to_ascii_lowercase();
    let text = text.strip_prefix('+').unwrap_or(&text);
    let with_unit = UNITS.into_iter().find_map(|(unit, factor)| Some((text.strip_suffix(unit)?, factor)));
    let (digits, factor) = with_unit.unwrap_or((text, 1));
    let (digits, radix) = match digits.strip_prefix("0x") {
        Some(digits) => (digits, 16),
        None if digits.starts_with('0') => (digits, 8),
        None => (digits, 10),
    };
    u64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?.checked_mul(factor)
}

fn unknown() -> Refusal {
    Refusal::forbidden(
        "its filter is none of blob:none, blob:limit=SIZE, tree:DEPTH, object:type=TYPE, sparse:oid=ID and their combinations",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_filter_leaves_as_one() {
        let id = "AB".repeat(20);
        for (spec, sent) in [
            ("blob:limit=5G", "blob:limit=5368709120"),
            ("blob:limit=010", "blob:limit=8"),
            ("tree:0x1f", "tree:31"),
            ("tree:0", "tree:0"),
            ("combine:tree%3A3+blob%3anone", "combine:blob:none+tree:3"),
            ("combine:tree:7+tree:2++tree:9", "tree:2"),
            (
                "combine:object:type=tag+combine:tree%253A1%2Bblob:limit=1k",
                "combine:blob:limit=1024+tree:1+object:type=tag",
            ),
            (&format!("sparse:oid={id}"), &format!("sparse:oid={}", id.to_lowercase())),
        ] {
            assert_eq!(rebuild(spec).ok().as_deref(), Some(sent));
        }
    }

    #[test]
    fn free_text_is_refused_at_any_depth() {
        let deep = format!("{}blob:none", "combine:".repeat(MAX_NESTING + 1));
        let many: String = (0..=MAX_SPARSE_FILTERS).map(|id| format!("+sparse:oid={id:040}")).collect();
        let words =
            ["text", "blob:none2", "tree:", "tree:-1", "tree:1text", "object:type=text", "sparse:path=a"];
        let others =
            ["sparse:oid=main:a", "blob:limit=99999999999g", "%ff", &deep, &format!("combine:{many}")];
        for spec in words.into_iter().chain(others) {
            assert!(rebuild(spec).is_err() && rebuild(&format!("combine:tree:1+{spec}")).is_err(), "{spec}");
        }
        assert!(rebuild("combine:").is_err());
    }
}

//! Filters the entries of the Skills extension, `io.modelcontextprotocol/skills`, by the rules on resources.
//!
//! An entry holds a part of its `SKILL.md`, and the digest of each of the skill's files. So unlike an entry of
//! another list, it is shown only if reading the file would be allowed, conditions included.

use serde_json::{Map, Value};

use super::ServerGate;
use crate::json;
use crate::refusal::Malformed;

/// A skill whose files are generated has this in place of a list of them.
const NO_MANIFEST: &str = "dynamic";

/// Takes the denied skills and files out of an answer to `skills/list` or `skills/get`. Returns whether there
/// were any.
pub(super) fn filter(gate: &impl ServerGate, result: &mut Map<String, Value>) -> Result<bool, Malformed> {
    let mut shortened = false;
    if json::typed_member(result, "skills", Value::as_array)?.is_some()
        && let Some(Value::Array(skills)) = result.get_mut("skills")
    {
        shortened |= retain(skills, |skill| is_shown(gate, skill));
        for skill in skills {
            shortened |= filter_manifest(gate, skill);
        }
    }
    if json::member(result, "skill")?.is_some()
        && let Some(skill) = result.get_mut("skill")
    {
        if !is_shown(gate, skill) {
            return Err(Malformed::new("its `skill` is not valid, or is one that may not be read"));
        }
        shortened |= filter_manifest(gate, skill);
    }
    Ok(shortened)
}

fn is_shown(gate: &impl ServerGate, skill: &Value) -> bool {
    let has_plain_manifest = |skill| {
        json::member(skill, "resources")
            .is_ok_and(|files| files.is_none_or(|files| files.is_array() || files == NO_MANIFEST))
    };
    skill.as_object().is_some_and(has_plain_manifest) && is_readable(gate, skill)
}

/// Takes the denied files out of a skill's manifest. Returns whether there were any.
fn filter_manifest(gate: &impl ServerGate, skill: &mut Value) -> bool {
    let files = skill.get_mut("resources").and_then(Value::as_array_mut);
    files.is_some_and(|files| retain(files, |file| is_readable(gate, file)))
}

/// Whether the resource that is the entry's `uri` may be read.
fn is_readable(gate: &impl ServerGate, entry: &Value) -> bool {
    let uri = entry.as_object().and_then(|entry| json::required_name(entry, "uri").ok());
    uri.and_then(|uri| gate.reading(uri).ok()).is_some_and(|reading| gate.decide(&reading).is_ok())
}

/// Keeps the entries that `is_kept` accepts. Returns whether there were others.
fn retain(entries: &mut Vec<Value>, is_kept: impl FnMut(&Value) -> bool) -> bool {
    let before = entries.len();
    entries.retain(is_kept);
    entries.len() < before
}

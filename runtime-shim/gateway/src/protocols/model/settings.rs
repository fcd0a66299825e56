//! Reads and changes the numbers in a request's body. A dot in a key leads into a nested object.

use serde_json::{Map, Value};

use crate::json;
use crate::refusal::Malformed;

fn number(body: &Map<String, Value>, key: &str) -> Result<Option<i64>, Malformed> {
    let Some((outer, inner)) = key.split_once('.') else {
        return json::typed_member(body, key, Value::as_i64);
    };
    json::typed_member(body, outer, Value::as_object)?.map_or(Ok(None), |nested| number(nested, inner))
}

/// Returns the highest number under these keys. It is also `None` if one of them is below 1, which local
/// servers take for no limit.
pub fn highest(body: &Map<String, Value>, keys: &[&str]) -> Result<Option<u64>, Malformed> {
    let given = keys.iter().filter_map(|key| number(body, key).transpose()).collect::<Result<Vec<_>, _>>()?;
    Ok(given.iter().max().filter(|_| given.iter().all(|most| *most > 0)).map(|most| most.unsigned_abs()))
}

/// Lowers the number under `key` to `most`, if there is one.
pub fn lower(body: &mut Map<String, Value>, key: &str, most: u64) {
    if let Ok(Some(given)) = number(body, key) {
        set(body, key, u64::try_from(given).ok().filter(|given| (1..most).contains(given)).unwrap_or(most));
    }
}

/// Sets `key`, and makes the objects that lead to it.
pub fn set(body: &mut Map<String, Value>, key: &str, value: impl Into<Value>) {
    let Some((outer, inner)) = key.split_once('.') else {
        body.insert(key.to_owned(), value.into());
        return;
    };
    let slot = body.entry(outer).or_insert(Value::Null);
    let mut nested = if let Value::Object(nested) = slot.take() { nested } else { Map::new() };
    set(&mut nested, inner, value);
    *slot = nested.into();
}

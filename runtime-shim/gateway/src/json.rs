//! Parses JSON strictly enough to decide on it.
//!
//! A key that is given twice is an error, since parsers disagree on which one counts. So is a key that some
//! server would take for the one that we look up.

use std::cell::Cell;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use crate::refusal::Malformed;

/// A parsed value takes a hundred times the bytes that spell it, so their number is bounded.
const MAX_VALUES: usize = 250_000;
const MAX_EXCERPT_CHARS: usize = 60;

// UTF-16's high surrogates are followed by its low ones.
const FIRST_HIGH_SURROGATE: u16 = 0xd800;
const FIRST_LOW_SURROGATE: u16 = 0xdc00;
const LAST_LOW_SURROGATE: u16 = 0xdfff;

pub fn parse(bytes: &[u8]) -> Result<Value, Malformed> {
    let mut reader = serde_json::Deserializer::from_slice(bytes);
    let value =
        ValueBuilder(&Cell::new(0)).deserialize(&mut reader).and_then(|value| reader.end().map(|()| value));
    value.map_err(|error| Malformed::new(format!("it is not usable JSON: {error}")))
}

/// Builds a `Value`, and counts the values that it has built so far.
#[derive(Clone, Copy)]
struct ValueBuilder<'a>(&'a Cell<usize>);

impl<'de> DeserializeSeed<'de> for ValueBuilder<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        if self.0.replace(self.0.get() + 1) > MAX_VALUES {
            return Err(D::Error::custom(format!("it has over {MAX_VALUES} values")));
        }
        deserializer.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($method:ident: $kind:ty),*) => {
        $(fn $method<E>(self, value: $kind) -> Result<Value, E> {
            Ok(value.into())
        })*
    };
}

impl<'de> Visitor<'de> for ValueBuilder<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("JSON")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut map = Map::new();
        while let Some(key) = entries.next_key()? {
            if map.insert(key, entries.next_value_seed(self)?).is_some() {
                return Err(A::Error::custom("a key is given twice"));
            }
        }
        Ok(map.into())
    }
}

/// Returns the value at `key`. It is an error if another key differs from it only in case, which Go and .NET
/// ignore.
pub fn field<'a>(map: &'a Map<String, Value>, key: &str) -> Result<Option<&'a Value>, Ambiguous> {
    let alike = |other: &String| {
        if other.is_ascii() { other.eq_ignore_ascii_case(key) } else { fold_case(other) == fold_case(key) }
    };
    if map.keys().any(|other| other != key && alike(other)) { Err(Ambiguous) } else { Ok(map.get(key)) }
}

/// Servers could disagree on a value, so no decision may rest on it.
#[derive(Debug, thiserror::Error)]
#[error("servers could read it in more than one way")]
pub struct Ambiguous;

/// Folds case as Unicode does, which makes the Kelvin sign a `k`, and the long s an `s`.
fn fold_case(text: &str) -> String {
    text.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase).collect()
}

/// Returns a key in lower case and without `_`: Protobuf and Pydantic take `input_requests` for
/// `inputRequests`.
pub fn normalized_key(key: &str) -> String {
    let mut normalized = if key.is_ascii() { key.to_ascii_lowercase() } else { fold_case(key) };
    normalized.retain(|c| c != '_');
    normalized
}

/// Returns a member that a protocol defines, and takes null for none. It is an error if the key is also spelt
/// in another way.
pub fn member<'a>(map: &'a Map<String, Value>, key: &str) -> Result<Option<&'a Value>, Malformed> {
    let wanted = normalized_key(key);
    if map.keys().any(|other| other != key && normalized_key(other) == wanted) {
        return Err(Malformed::new(format!(
            "it spells `{key}` in another way, which a reader could take for it"
        )));
    }
    Ok(map.get(key).filter(|value| !value.is_null()))
}

/// Returns a member as `member` does, converted by `read`. It is an error if `read` refuses its type.
pub fn typed_member<'a, T>(
    map: &'a Map<String, Value>,
    key: &str,
    read: impl FnOnce(&'a Value) -> Option<T>,
) -> Result<Option<T>, Malformed> {
    member(map, key)?
        .map(|value| read(value).ok_or_else(|| Malformed::new(format!("its `{key}` has the wrong type"))))
        .transpose()
}

/// Returns a string member that must be there, and that a rule's pattern is matched against.
pub fn required_name<'a>(map: &'a Map<String, Value>, key: &str) -> Result<&'a str, Malformed> {
    const MAX_NAME_BYTES: usize = 4096;
    match typed_member(map, key, Value::as_str)? {
        None | Some("") => Err(Malformed::new(format!("it has no `{key}`"))),
        Some(name) if name.len() > MAX_NAME_BYTES => {
            Err(Malformed::new(format!("its `{key}` is over {MAX_NAME_BYTES} bytes")))
        }
        Some(name) if name.trim() != name || name.contains(char::is_control) => {
            Err(Malformed::new(format!("its `{key}` has a control character, or space around it")))
        }
        Some(name) => Ok(name),
    }
}

/// Quotes the start of some text from a message, short enough to stand in a refusal.
pub fn quote_excerpt(text: &str) -> String {
    aee_plan::quote(&text.chars().take(MAX_EXCERPT_CHARS).collect::<String>())
}

/// Puts U+FFFD in place of each escaped UTF-16 surrogate that lacks its other half, as JavaScript leaves on
/// cutting a string. Parsers disagree on those, so the bytes that are passed on must be changed too.
pub fn replace_lone_surrogates(bytes: &mut [u8]) {
    const ESCAPE_BYTES: usize = 6;
    let unit = |bytes: &[u8], at: usize| {
        let digits = bytes.get(at..at + ESCAPE_BYTES)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(std::str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while let Some(offset) = bytes.get(at..).and_then(|rest| memchr::memchr(b'\\', rest)) {
        at += offset;
        at += match (unit(bytes, at), unit(bytes, at + ESCAPE_BYTES)) {
            (
                Some(FIRST_HIGH_SURROGATE..FIRST_LOW_SURROGATE),
                Some(FIRST_LOW_SURROGATE..=LAST_LOW_SURROGATE),
            ) => 2 * ESCAPE_BYTES,
            (Some(FIRST_HIGH_SURROGATE..=LAST_LOW_SURROGATE), _)
                if let Some(escape) = bytes.get_mut(at..at + ESCAPE_BYTES) =>
            {
                escape.copy_from_slice(b"\\ufffd");
                ESCAPE_BYTES
            }
            _ => 2,
        };
    }
}

//! JSON as we decide on it: with no key twice, since parsers disagree on which one counts.

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

/// Each value takes a hundred times the bytes that spell it.
const MAX_MARKS: usize = 250_000;

pub fn parse(bytes: &[u8]) -> Result<Value, String> {
    if memchr::memchr3_iter(b',', b'[', b'{', bytes).count() > MAX_MARKS {
        return Err(format!("its JSON has over {MAX_MARKS} commas and opening brackets"));
    }
    serde_json::from_slice(bytes)
        .map(|Strict(value)| value)
        .map_err(|error| format!("the body is not usable JSON: {error}"))
}

struct Strict(Value);

impl<'de> Deserialize<'de> for Strict {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Builder).map(Self)
    }
}

struct Builder;

macro_rules! scalars {
    ($($method:ident: $kind:ty),*) => {
        $(fn $method<E>(self, value: $kind) -> Result<Value, E> {
            Ok(value.into())
        })*
    };
}

impl<'de> Visitor<'de> for Builder {
    type Value = Value;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("JSON")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .map(|item| item.map(|Strict(value)| value))
            .collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut map = Map::new();
        while let Some((key, Strict(value))) = entries.next_entry()? {
            if map.insert(key, value).is_some() {
                return Err(A::Error::custom("a key is given twice"));
            }
        }
        Ok(map.into())
    }
}

/// The value at `key`. An error if a key differs from it only in case, which Go and .NET ignore.
pub fn field<'a>(map: &'a Map<String, Value>, key: &str) -> Result<Option<&'a Value>, Ambiguous> {
    // Unicode's folding makes the Kelvin sign a `k`, and the long s an `s`.
    let fold = |text: &'_ str| {
        text.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase).collect::<String>()
    };
    let alike = |other: &String| {
        if other.is_ascii() { other.eq_ignore_ascii_case(key) } else { fold(other) == fold(key) }
    };
    if map.keys().any(|other| other != key && alike(other)) { Err(Ambiguous) } else { Ok(map.get(key)) }
}

pub struct Ambiguous;

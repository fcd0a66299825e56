//! Keeps the tokenised input of an embeddings request out of its parsed body.
//!
//! A batch can hold millions of numbers. Nothing is decided by them, and parsed they would take ten times the
//! memory.

use memchr::memmem;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use crate::json;
use crate::refusal::Malformed;

const KEY: &str = "input";
/// A shorter input is parsed with the rest of the body.
const LEAST_BYTES: usize = 64 << 10;

/// The JSON text of an `input` that holds nothing but lists of whole numbers.
pub struct TokenLists(Vec<u8>);

impl TokenLists {
    /// Parses a body. If its `input` is a long list of tokens, that is returned apart and left empty.
    pub fn parse_apart(body: &[u8]) -> Result<(Value, Option<Self>), Malformed> {
        if let Some((before, lists, after)) = split(body) {
            let rest = json::parse(&[before, b"[]", after].concat())?;
            if rest.get(KEY).and_then(Value::as_array).is_some_and(Vec::is_empty) {
                return Ok((rest, Some(Self(lists.to_vec()))));
            }
        }
        Ok((json::parse(body)?, None))
    }

    /// Writes `body`, with these lists as its `input` again.
    pub fn write_into(&self, mut body: Map<String, Value>) -> Vec<u8> {
        body.remove(KEY);
        let members = body.into_iter().map(|(key, value)| format!(",{}:{value}", Value::from(key)));
        [format!("{{\"{KEY}\":").as_bytes(), &self.0, members.collect::<String>().as_bytes(), b"}"].concat()
    }
}

/// Returns the text before the lists, the lists, and the text after them.
fn split(body: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let key = format!("\"{KEY}\"");
    let after_key = body.get(memmem::find(body, key.as_bytes())? + key.len()..)?;
    let value = after_key.trim_ascii_start().strip_prefix(b":")?;
    let is_in_list =
        |byte: &&u8| byte.is_ascii_digit() || byte.is_ascii_whitespace() || b"[],".contains(byte);
    let run = value.get(..value.iter().take_while(is_in_list).count())?;
    let (lists, after) = value.split_at(memchr::memrchr(b']', run)? + 1);
    let is_long_and_valid = lists.len() >= LEAST_BYTES && serde_json::from_slice::<IgnoredAny>(lists).is_ok();
    is_long_and_valid.then_some((body.get(..body.len() - value.len())?, lists, after))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_batch_is_set_apart_and_written_back() {
        let whole = json!({ "input": vec![vec![17; 300]; 1000], "model": "m" });
        assert!(json::parse(whole.to_string().as_bytes()).is_err(), "control");
        let (rest, lists) = TokenLists::parse_apart(whole.to_string().as_bytes()).unwrap();
        assert_eq!(rest, json!({ "input": [], "model": "m" }));
        let written = lists.unwrap().write_into(rest.as_object().unwrap().clone());
        assert_eq!(serde_json::from_slice::<Value>(&written).unwrap(), whole);

        let nested = json!({ "a": whole, "input": "text" }).to_string();
        assert!(TokenLists::parse_apart(nested.as_bytes()).is_err());
    }
}

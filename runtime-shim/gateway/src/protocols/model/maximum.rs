//! Puts a maximum on a request's output, where `limit tokens` has less left than the request could use.
//!
//! A request that set none may be refused for the one that we add, since it is more than the model can write
//! or has the wrong name. The provider's error says which, and the request is sent again.

use serde_json::{Map, Value};

use super::settings;

/// Every server that knows the first key either obeys it or refuses it by name, and then asks for the second.
const CHAT_KEYS: [&str; 2] = ["max_tokens", "max_completion_tokens"];
const MAX_ATTEMPTS: u8 = 6;
/// A lower number in an error is not the model's maximum.
const LEAST_MODEL_MAXIMUM: u64 = 1024;

/// A maximum for each answer of a request that set none.
#[derive(Clone, Copy)]
pub struct AddedMaximum {
    pub(super) key: &'static str,
    pub(super) tokens: u64,
    attempt: u8,
    has_followed_an_error: bool,
}

impl AddedMaximum {
    pub(super) fn first(key: &'static str, tokens: u64) -> Self {
        Self { key, tokens, attempt: 1, has_followed_an_error: false }
    }

    pub(super) fn at_most(self, tokens: u64) -> Self {
        Self { tokens: self.tokens.min(tokens), ..self }
    }

    /// Returns the maximum to try next, if the provider's `error` refuses this one.
    pub(super) fn next(self, error: &str) -> Option<Self> {
        let again =
            Some(Self { attempt: self.attempt + 1, ..self }).filter(|_| self.attempt < MAX_ATTEMPTS)?;
        let [usual, newer] = CHAT_KEYS;
        if self.key == usual && error.contains(newer) && error.contains("supported") {
            return Some(Self { key: newer, ..again });
        }
        let numbers =
            || error.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse::<u64>().ok());
        let name = self.key.rsplit('.').next().unwrap_or(self.key);
        if !error.contains(name) && numbers().all(|number| number != self.tokens) {
            return None;
        }
        // Once the model's own maximum has been tried, a far lower number is likely the prompt's length.
        let least = if self.has_followed_an_error { self.tokens / 2 } else { LEAST_MODEL_MAXIMUM };
        let named = numbers().filter(|number| (least..self.tokens).contains(number)).max();
        // Vertex names the first number that it refuses.
        let named = named.map(|number| number.saturating_sub(error.contains("(exclusive)").into()));
        Some(Self { tokens: named.unwrap_or(self.tokens / 2), has_followed_an_error: true, ..again })
            .filter(|next| next.tokens >= LEAST_MODEL_MAXIMUM)
    }
}

/// Lowers each of the `maxima` in `body` to `tokens`, and sets the key `added` if it is given.
pub fn lower(body: &mut Map<String, Value>, maxima: &[&str], tokens: u64, added: Option<&str>) {
    for key in maxima {
        settings::lower(body, key, tokens);
        let fallbacks = body.get_mut("fallbacks").and_then(Value::as_array_mut).into_iter().flatten();
        for fallback in fallbacks.filter_map(Value::as_object_mut) {
            settings::lower(fallback, key, tokens);
        }
    }
    if let Some(key) = added {
        settings::set(body, key, tokens);
    }
}

#[cfg(test)]
mod tests {
    use super::AddedMaximum;

    #[test]
    fn a_prompts_length_is_not_taken_for_a_maximum() {
        let mut tried = AddedMaximum::first("max_tokens", 100_000);
        for next in [32_768, 16_384] {
            let tokens = tried.tokens;
            let total = tried.tokens + 2000;
            let error =
                format!("context length is 32768; you requested {total} (2000 in messages, {tokens} after)");
            tried = tried.next(&error).unwrap();
            assert_eq!(tried.tokens, next);
        }
    }
}

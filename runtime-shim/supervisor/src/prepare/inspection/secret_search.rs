//! Finds a secret's value in other text, such as a variable, an argument or a file.

/// A shorter value could be part of another word by chance.
const MIN_SEARCHED_BYTES: usize = 8;

/// Returns whether `text` is the value, or contains it and the value is too long for that to be chance.
pub fn contains_secret(text: &[u8], value: &str) -> bool {
    text.trim_ascii() == value.as_bytes()
        || (value.len() >= MIN_SEARCHED_BYTES
            && text.windows(value.len()).any(|part| part == value.as_bytes()))
}

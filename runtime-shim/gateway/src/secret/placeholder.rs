//! Makes the text that stands for a secret inside the sandbox.

/// Every placeholder starts with this.
pub const PREFIX: &str = "aee_placeholder_";
const HASH_BYTES: usize = 16;

/// Returns what stands for the secret `name` inside the sandbox. It is the same in each run, so that an agent
/// which remembers its key does not ask about it again.
pub fn placeholder(name: &str) -> String {
    let hash = ring::digest::digest(&ring::digest::SHA256, name.as_bytes());
    let digits = hash.as_ref().iter().take(HASH_BYTES).map(|byte| format!("{byte:02x}"));
    format!("{PREFIX}{}", String::from_iter(digits))
}

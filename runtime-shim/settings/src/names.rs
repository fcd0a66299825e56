//! Tells from a name whether its value is a credential.

/// A name that ends in one of these words carries a credential.
const CREDENTIAL_ENDINGS: [&str; 17] = [
    "accesskey",
    "accesstoken",
    "apikey",
    "apitoken",
    "authtoken",
    "bearer",
    "credential",
    "credentials",
    "jwt",
    "key",
    "passwd",
    "password",
    "pwd",
    "secret",
    "sig",
    "signature",
    "token",
];
/// A name that has one of these words anywhere carries a credential too.
const CREDENTIAL_WORDS: [&str; 6] =
    ["auth", "authentication", "authorization", "cookie", "jsessionid", "phpsessid"];
/// Such a name does not carry one if it ends in one of these words, as `npm-auth-type` does.
const DESCRIPTIVE_ENDINGS: [&str; 7] = ["email", "method", "mode", "provider", "scheme", "type", "version"];
/// A credential's ending does not count in a name that has one of these words, such as `page_token`.
const UNRELATED_WORDS: [&str; 15] = [
    "cache",
    "continuation",
    "cursor",
    "delta",
    "idempotency",
    "issue",
    "next",
    "page",
    "pagination",
    "partition",
    "project",
    "skip",
    "sort",
    "sync",
    "websocket",
];

/// Whether the words in the name of a header, a parameter or a setting say that it carries a credential.
pub fn names_credential(name: &str) -> bool {
    let mut spaced = String::new();
    let mut after_lower = false;
    for c in name.chars() {
        if after_lower && c.is_ascii_uppercase() {
            spaced.push(' ');
        }
        spaced.push(if c.is_ascii_alphabetic() { c.to_ascii_lowercase() } else { ' ' });
        after_lower = c.is_ascii_lowercase();
    }
    // A server that ignores case reads `toKen` as one word.
    let whole = name.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphabetic(), " ");
    [spaced, whole].iter().any(|words| {
        let has = |list: &[&str]| words.split_whitespace().any(|word| list.contains(&word));
        let ends =
            |list: &[&str]| words.split_whitespace().next_back().is_some_and(|last| list.contains(&last));
        (has(&CREDENTIAL_WORDS) && !ends(&DESCRIPTIVE_ENDINGS))
            || (ends(&CREDENTIAL_ENDINGS) && !has(&UNRELATED_WORDS))
    })
}

//! Recognises a credential that was saved with something around it. Sent whole, it would not work, and a
//! server that echoed only the credential itself would get it past the masking of replies.

/// A longer word before a `=` is part of a token.
const MAX_NAME_BYTES: usize = 64;
const SCHEMES: [&str; 8] = ["api-key", "apikey", "basic", "bearer", "machine", "set", "setenv", "token"];
const NAME_WORDS: [&str; 6] = ["auth", "credential", "key", "pass", "secret", "token"];

/// Says what is around the credential, in words that do not quote it. Returns `None` for a bare one.
pub fn describe(text: &str) -> Option<&'static str> {
    let is_enclosed =
        |start: char, end: char| text.len() > 1 && text.starts_with(start) && text.ends_with(end);
    let first_word = text.split_once(' ').map(|(word, _)| word.to_ascii_lowercase());
    if (is_enclosed('{', '}') || is_enclosed('[', ']')) && text.contains('"') {
        Some("it is JSON")
    } else if ['"', '\'']
        .iter()
        .any(|quote| text.starts_with(*quote) && text.trim_end_matches([',', ';']).ends_with(*quote))
    {
        Some("it is in quotes")
    } else if first_word.as_deref().is_some_and(|word| SCHEMES.contains(&word)) {
        Some("it starts with a word such as `Bearer`")
    } else if is_assignment(text) {
        Some("it has the form NAME=VALUE")
    } else if first_word.is_some_and(|word| word.ends_with(':')) {
        Some("it has the form NAME: VALUE")
    } else if text.contains(" #") {
        Some("it has a comment after it")
    } else {
        None
    }
}

/// Whether the text is `NAME=VALUE`. Base64 ends in `=`, and some tokens have one inside, so the name must
/// look like a variable's or a setting's.
fn is_assignment(text: &str) -> bool {
    let Some((name, value)) = text.strip_prefix("export ").unwrap_or(text).split_once('=') else {
        return false;
    };
    let is_spaced = name.ends_with(' ');
    let name = name.trim_end();
    // npm's settings put a registry before the name. Any other `:` is that of USER:PASSWORD.
    let name = name.strip_prefix("//").and_then(|rest| rest.rsplit(':').next()).unwrap_or(name);
    let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    let is_variable =
        !name.contains(char::is_lowercase) || !name.contains(|c: char| c.is_uppercase() || c.is_numeric());
    let is_telling = NAME_WORDS.iter().any(|word| name.to_ascii_lowercase().contains(word));
    let has_value = value.bytes().any(|byte| byte != b'=');
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && is_word
        && has_value
        && (is_variable || is_telling || is_spaced)
}

#[cfg(test)]
mod tests {
    use super::describe;

    #[test]
    fn wrapped_credentials_are_told_from_bare_ones() {
        for wrapped in [
            "TOKEN=abcd",
            "export GH_TOKEN=\"abcd\"",
            "api_key = abcd",
            "gh_pat=abcd",
            "set TOKEN=abcd",
            "\"abcd\",",
            "ApiKey abcd",
            "abcd # work",
            "//registry.example/:_authToken=abcd",
            "\"abcd\"",
            "'abcd'",
            "Bearer abcd",
            "Authorization: Bearer abcd",
            "oauth_token: abcd",
            "{\"token\": \"abcd\"}",
            "machine forge.example login me password abcd",
        ] {
            assert!(describe(wrapped).is_some(), "{wrapped}");
        }
        let long = format!("ATATT{}=A1B2C3D4", "3xFf-_".repeat(30));
        for bare in
            ["ghp_abcd", "QUJDRA==", "ABCDEFG=", "user:PASS=word", "a.b.c", "two words", "{AB-12}", &long]
        {
            assert_eq!(describe(bare), None, "{bare}");
        }
    }
}

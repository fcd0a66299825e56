//! Withholds the credentials in a settings file, and leaves the rest of its text as it is.
//!
//! A credential is known by its name, by its place in a URL, or by a prefix that its issuer gives it. The
//! patterns do not depend on the file's format, so they serve JSON, TOML, YAML and git's settings alike.

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

use crate::document::{DocumentError, text};
use crate::names::names_credential;

/// This text takes the place of a credential.
pub const WITHHELD: &str = "withheld-by-aee";
/// A shorter value of a setting that is called just `key` is a key on the keyboard, or in a table.
const MIN_BARE_KEY_BYTES: usize = 16;

/// A shorter number is a count or a time, as in `max_token = 4096`.
const MIN_NUMERIC_TOKEN_DIGITS: usize = 10;
/// A setting that ends so holds a credential, even with a word that a header's name is excused for.
const SURE_ENDINGS: [&str; 8] =
    ["_pat", "_pass", "_token", "api_key", "apikey", "passphrase", "password", "secret"];
/// So does a variable with a long value and one of these words anywhere, such as `API_KEY_PROD`.
const VARIABLE_WORDS: [&str; 4] = ["API_KEY_", "PASSWORD_", "SECRET_", "TOKEN_"];

/// Issuers start their tokens with these.
pub const TOKEN_PREFIXES: [&str; 17] = [
    "AIza",
    "AKIA",
    "gho_",
    "ghp_",
    "ghr_",
    "ghs_",
    "ghu_",
    "github_pat_",
    "glpat-",
    "hf_",
    "npm_",
    "sk-",
    "xoxa-",
    "xoxb-",
    "xoxp-",
    "xoxr-",
    "xoxs-",
];

/// Each pattern has a `value`. If it also has a `name`, that must be a credential's.
const PATTERNS: [&str; 10] = [
    // TOML's strings of several lines.
    r#"(?s)(?<name>[\w-]+)["']?[ \t]*=[ \t]*"""(?<value>.*?)""""#,
    r#"(?s)(?<name>[\w-]+)["']?[ \t]*=[ \t]*'''(?<value>.*?)'''"#,
    // YAML's blocks of text, and its lists in either form.
    r"(?m)^[ \t-]*(?<name>[\w-]+):[ \t]*(?<value>[|>][+-]?(?:[ \t]*\r?\n[ \t]+[^\s:]+(?: [^\s:]+)*)+)[ \t]*\r?$",
    r"(?m)^[ \t]*(?<name>[\w-]+):(?:[ \t]*\[|(?:[ \t]*(?:#.*)?\r?\n)+[ \t]*- )(?<value>[^\]\r\n]+(?:(?:[ \t]*(?:#.*)?\r?\n)+[ \t]*- [^\r\n]+)*)",
    // A setting in quotes: "token": "VALUE" or token = 'VALUE'.
    r#"(?<name>[\w-]+)["']?[ \t]*[:=]\s*"(?<value>(?:[^"\\\n]|\\.)*)""#,
    r#"(?<name>[\w-]+)["']?[ \t]*[:=]\s*'(?<value>[^'\n]*)'"#,
    // A line of YAML or of git's settings, and a header in such a line.
    r#"(?m)^[ \t-]*(?:\w+ *= *"?)?(?<name>[\w-]+)[ \t]*[:=][ \t]*(?<value>[^\s"'\[{#][^"\r\n]*)"#,
    // An argument, a variable or a query inside a string: --token=VALUE, "Authorization: Bearer VALUE".
    r#"(?<name>[\w-]+)(?:=|: (?:Bearer|Basic|token) )(?<value>[^\s"'&\\]+)"#,
    // An argument that follows its flag: "--token", "VALUE".
    r#"--(?<name>[\w-]+)(?:["'],\s*["']| )(?<value>[^\s"'\\-][^\s"'\\]*)"#,
    // The password of a URL, or a token in the place of its user.
    r#"://(?:[^\s/:@"']*:(?<value>[^\s/@"']+)|(?<token>[\w-]{20,}))@"#,
];

/// A launch redacts several files, and compiles the patterns only for the first.
static COMPILED: LazyLock<Option<Vec<Regex>>> = LazyLock::new(|| {
    let token = format!(r"\b(?<value>(?:{})[\w-]{{16,}})", TOKEN_PREFIXES.join("|"));
    PATTERNS.into_iter().chain([token.as_str()]).map(|pattern| Regex::new(pattern).ok()).collect()
});

/// Returns the text with each credential replaced by [`WITHHELD`].
pub fn redact(bytes: &[u8]) -> Result<String, DocumentError> {
    let mut text = text(bytes)?.to_owned();
    for pattern in COMPILED.as_ref().ok_or(DocumentError::Unwritable("a redacted copy"))? {
        let values = Vec::from_iter(pattern.captures_iter(&text).filter_map(|found| credential(&found)));
        let mut redacted = String::with_capacity(text.len());
        let mut copied = 0;
        for value in values {
            redacted.extend([text.get(copied..value.start).unwrap_or_default(), WITHHELD]);
            copied = value.end;
        }
        text = redacted + text.get(copied..).unwrap_or_default();
    }
    Ok(text)
}

/// Returns where the match has a credential, if it has one.
fn credential(found: &Captures<'_>) -> Option<std::ops::Range<usize>> {
    let value = found.name("value").or(found.name("token"))?;
    is_credential(found.name("name").map(|name| name.as_str()), value.as_str()).then(|| value.range())
}

/// Whether the value of a setting with this name is a credential. With no name, its place has said so, and
/// only a switch or a reference is none.
pub fn is_credential(name: Option<&str>, value: &str) -> bool {
    let text = value.trim_end();
    let uncommented = text.split(" #").next().unwrap_or(text).trim_end();
    let is_switch = ["", "true", "false", "null"].contains(&uncommented);
    let is_count =
        uncommented.len() < MIN_NUMERIC_TOKEN_DIGITS && uncommented.bytes().all(|byte| byte.is_ascii_digit());
    let is_named = name.is_none_or(|name| match name.to_ascii_lowercase().as_str() {
        "key" => text.len() >= MIN_BARE_KEY_BYTES && !text.contains([' ', '+']),
        // These name a variable and a public key.
        "env_key" | "signingkey" => false,
        lower if is_count && !lower.contains("pass") => false,
        lower => {
            let is_opaque = text.len() >= MIN_BARE_KEY_BYTES && !text.contains("://");
            names_credential(name)
                || SURE_ENDINGS.iter().any(|end| lower.ends_with(end))
                || (is_opaque && VARIABLE_WORDS.iter().any(|word| name.contains(word)))
        }
    });
    is_named && !is_reference(uncommented) && !is_switch
}

/// Whether a value only says where a credential is. A password may start with `$`, and Base64 with `/`.
fn is_reference(text: &str) -> bool {
    let is_variable = |name: &str| name.starts_with('(') || !name.contains(|c: char| c.is_lowercase());
    let is_path = |rest: &str| rest.contains('.') || !rest.contains(|c: char| c.is_uppercase());
    text.contains("${")
        || ["~/", "{env:", "{file:"].iter().any(|start| text.starts_with(start))
        || text.strip_prefix('$').is_some_and(is_variable)
        || text.strip_prefix('/').is_some_and(is_path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_withheld_in_every_format() {
        for line in [
            r#"{"env": {"GITHUB_TOKEN": "canary", "A": "b"}}"#,
            r#"{"headers": {"Authorization": "Bearer canary"}}"#,
            r#"{"apiKey":"can\"canary"}"#,
            r#"{"args": ["--api-key", "canary"]}"#,
            r#"{"args": ["--token=canary", "-e", "DB_PASSWORD=canary"]}"#,
            r#"{"args": ["--header", "Authorization: Bearer canary"]}"#,
            r#"{"url": "https://mcp.example/sse?a=b&apiKey=canary"}"#,
            r#"{"dsn": "postgres://app:canary@db.example/app"}"#,
            "experimental_bearer_token = 'canary'",
            "openai-api-key: canary",
            "token = \"\"\"\ncanary\"\"\"",
            "token = '''canary'''",
            "api-key: >-\n  canary\n  canary\nmodel: a",
            "api-key:\r\n- deepseek=canary\r\n# mine\r\n- openrouter=canary\r\nmodel: a",
            "api-key: [deepseek=canary, openrouter=canary]",
            r#"{"AWS_SECRET_ACCESS_KEY": "/Kcanary+7MDENG", "DB_PASSWORD": "$canary!"}"#,
            r#"{"CACHE_PASSWORD": "canary", "PROJECT_API_KEY": "canary", "API_KEY_PROD": "canarycanarycanary"}"#,
            "api-key:\n  - gemini=AIzacanarycanarycanary",
            "[url \"https://canarycanarycanarycanary@forge.example/\"]",
            "\textraHeader = Authorization: Basic canary",
            "[github]\r\n\ttoken = canary\r\n",
        ] {
            let redacted = redact(line.as_bytes()).unwrap();
            assert!(!redacted.contains("canary") && redacted.contains(WITHHELD), "{redacted}");
            if line.starts_with('{') {
                serde_json::from_str::<serde_json::Value>(&redacted).unwrap();
            }
        }
    }

    #[test]
    fn other_settings_are_left_alone() {
        for line in [
            r#"{"env": {"GITHUB_TOKEN": "${GITHUB_TOKEN}"}, "apiKey": "{env:KEY}", "key": "ctrl+k"}"#,
            r#"{"security": {"auth": {"selectedType": "gemini-api-key"}}, "maxTokens": 5}"#,
            "requires_openai_auth = true # mine\nmax_token = 4096\nread:\n- a.md\n- b.md",
            r#"{"API_TOKEN": "$API_TOKEN", "credentials": "/home/A/key.json", "TOKEN_URL": "https://id.example/token"}"#,
            "env_key = \"OPENAI_API_KEY\"\nrequires_openai_auth = true",
            "[user]\n\tname = A User\n\tsigningkey = ABCD1234\n[credential]\n\thelper = store\n",
            "[url \"ssh://git@forge.example/\"]",
        ] {
            assert_eq!(redact(line.as_bytes()).unwrap(), line);
        }
    }
}

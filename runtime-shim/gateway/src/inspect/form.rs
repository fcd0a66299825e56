//! Watches the keys of a form as it passes: some override the method, and some are credentials.

use super::claim::Refusal;
use super::head::{Head, overrides_method};

const CREDENTIALS: [&str; 6] = ["access_token", "api_key", "apikey", "oauth_token", "private_token", "token"];
/// Longer than any of those, even with every byte escaped.
const MAX_KEY_BYTES: usize = 96;

#[derive(Clone)]
pub struct FormCheck {
    /// `None` inside a value.
    key: Option<Vec<u8>>,
    has_secret: bool,
}

impl FormCheck {
    /// `None` if no server would take the body for a form. Some do for a POST with no type.
    pub fn new(head: &Head, has_secret: bool) -> Option<Self> {
        let declared = head.headers.get("content-type").map_or(&[][..], |value| value.as_bytes());
        let is_form =
            String::from_utf8_lossy(declared).to_ascii_lowercase().contains("x-www-form-urlencoded")
                || (declared.is_empty() && head.method == http::Method::POST);
        (is_form && head.size != Some(0)).then(|| Self { key: Some(Vec::new()), has_secret })
    }

    pub fn feed(&mut self, mut bytes: &[u8]) -> Result<(), Refusal> {
        loop {
            let end = if self.key.is_some() {
                memchr::memchr2(b'&', b'=', bytes)
            } else {
                memchr::memchr(b'&', bytes)
            };
            let (own, rest) = bytes.split_at(end.unwrap_or(bytes.len()));
            if let Some(key) = &mut self.key {
                let own = if key.is_empty() { own.trim_ascii_start() } else { own };
                key.extend(own.iter().take(MAX_KEY_BYTES - key.len()));
            }
            let Some((mark, rest)) = rest.split_first() else { return Ok(()) };
            let ended =
                std::mem::replace(&mut self.key, (*mark == b'&').then(Vec::new)).filter(|_| *mark == b'=');
            if let Some((key, _)) = ended.as_deref().and_then(|key| form_urlencoded::parse(key).next()) {
                // Escaped padding could push any name past what is kept.
                let padded = key.starts_with("          ");
                if padded || overrides_method(&key) {
                    return Err(Refusal::forbidden(
                        "it has a method override in its form, which a server could read differently",
                    ));
                } else if self.has_secret
                    && CREDENTIALS.contains(&key.trim_matches([' ', '[', ']']).to_ascii_lowercase().as_str())
                {
                    return Err(Refusal::forbidden(format!(
                        "it carries a credential in its form field {key}; leave that out, and the rule's secret is sent"
                    )));
                }
            }
            bytes = rest;
        }
    }
}

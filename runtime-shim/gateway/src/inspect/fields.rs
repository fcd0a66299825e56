//! Watches the names of a body's fields as it passes: some override the method, some are credentials, and
//! some would take the place of a query parameter that a condition has read.
//!
//! A body can be of any size and be cut anywhere, so each syntax has a small scanner that keeps only the
//! current name.

use memchr::memmem;

use super::attributes::is_alike;
use super::head::{RequestHead, overrides_method};
use crate::refusal::Refusal;

const CREDENTIAL_FIELDS: [&str; 6] =
    ["access_token", "api_key", "apikey", "oauth_token", "private_token", "token"];
/// This is longer than any name that is looked for, even with every byte escaped.
const MAX_KEY_BYTES: usize = 1024;
const MAX_PART_HEAD_BYTES: usize = 16 << 10;

/// Checks the field names of one request's body.
#[derive(Clone)]
pub struct FieldCheck {
    scanner: Scanner,
    has_secret: bool,
    /// The JSON fields that the rule's condition reads. Its author has said what they may be.
    vetted: Vec<String>,
    /// The names that conditions have read from the query, and that the body must not give too.
    contested: Vec<String>,
}

#[derive(Clone)]
enum Scanner {
    /// A URL-encoded form, with the key so far, or `None` inside a value.
    Form(Option<Vec<u8>>),
    Json(JsonScanner),
    Multipart(MultipartScanner),
}

impl FieldCheck {
    /// Returns `None` if no server would look for fields in the body. Some take a POST with no type for a
    /// form.
    pub fn new(
        head: &RequestHead,
        has_secret: bool,
        vetted: impl FnOnce() -> Vec<String>,
        contested: impl FnOnce() -> Vec<String>,
    ) -> Result<Option<Self>, Refusal> {
        let declared =
            String::from_utf8_lossy(head.headers.get("content-type").map_or(&[], |value| value.as_bytes()));
        let kind = declared.split(';').next().unwrap_or_default().to_ascii_lowercase();
        let is_form = declared.to_ascii_lowercase().contains("x-www-form-urlencoded");
        let (scanner, vetted) = match kind.as_str() {
            _ if head.size == Some(0) => return Ok(None),
            // Servers differ on which type of a list they take.
            _ if kind.contains(',') || is_form && (kind.contains("multipart/") || kind.contains("json")) => {
                return Err(Refusal::malformed("its Content-Type names more than one type"));
            }
            _ if kind.contains("multipart/") => {
                (Scanner::Multipart(MultipartScanner::new(&declared)?), Vec::new())
            }
            _ if is_form || (declared.is_empty() && head.method == http::Method::POST) => {
                (Scanner::Form(Some(Vec::new())), Vec::new())
            }
            _ if kind.contains("json") => (Scanner::Json(JsonScanner::default()), vetted()),
            _ => return Ok(None),
        };
        let contested = contested();
        if !contested.is_empty() {
            head.refuse_compression()?;
        }
        Ok(Some(Self { scanner, has_secret, vetted, contested }))
    }

    pub fn feed(&mut self, bytes: &[u8]) -> Result<(), Refusal> {
        let has_secret = self.has_secret;
        let vetted = &self.vetted;
        let uncontested = |key: &str| match self.contested.iter().find(|name| is_alike(key, name)) {
            Some(name) => Err(Refusal::forbidden(format!(
                "a condition reads query.{name}, and its body gives that too, which a server could read in its place"
            ))),
            None => Ok(()),
        };
        let check_key = |place: &str, key: &str| {
            if vetted.iter().any(|known| known == key) {
                Ok(())
            // Escaped padding could push any name past what is kept.
            } else if key.starts_with("          ") || overrides_method(key) {
                Err(Refusal::forbidden(format!(
                    "it has a method override in its {place}, which a server could read differently"
                )))
            } else if has_secret
                && CREDENTIAL_FIELDS
                    .contains(&key.trim_matches([' ', '[', ']']).to_ascii_lowercase().as_str())
            {
                let other = if place == "JSON" {
                    format!("; if it is none, test body.{key} in the rule's `when`")
                } else {
                    String::new()
                };
                Err(Refusal::forbidden(format!(
                    "it carries a credential in its {place} field {key}; leave that out, and the rule's secret is sent{other}"
                )))
            } else {
                Ok(())
            }
        };
        match &mut self.scanner {
            Scanner::Form(key) => scan_form(key, bytes, |key| uncontested(key).and(check_key("form", key))),
            Scanner::Json(json) => json.feed(bytes, uncontested, |key| check_key("JSON", key)),
            Scanner::Multipart(parts) => {
                parts.feed(bytes, |key| uncontested(key).and(check_key("form", key)))
            }
        }
    }
}

trait KeyCheck: Fn(&str) -> Result<(), Refusal> {}
impl<F: Fn(&str) -> Result<(), Refusal>> KeyCheck for F {}

fn scan_form(key: &mut Option<Vec<u8>>, mut bytes: &[u8], check_key: impl KeyCheck) -> Result<(), Refusal> {
    loop {
        let end =
            if key.is_some() { memchr::memchr2(b'&', b'=', bytes) } else { memchr::memchr(b'&', bytes) };
        let (piece, rest) = bytes.split_at(end.unwrap_or(bytes.len()));
        if let Some(key) = key {
            let piece = if key.is_empty() { piece.trim_ascii_start() } else { piece };
            key.extend(piece.iter().take(MAX_KEY_BYTES - key.len()));
        }
        let Some((mark, rest)) = rest.split_first() else { return Ok(()) };
        let ended = std::mem::replace(key, (*mark == b'&').then(Vec::new)).filter(|_| *mark == b'=');
        if let Some((name, _)) = ended.as_deref().and_then(|key| form_urlencoded::parse(key).next()) {
            check_key(&name)?;
        }
        bytes = rest;
    }
}

/// Finds the keys of the outermost object.
#[derive(Clone, Default)]
struct JsonScanner {
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// The start of the last string in the outermost object, as it was written.
    last: Vec<u8>,
    after_colon: bool,
}

impl JsonScanner {
    fn key(&self) -> String {
        serde_json::from_slice(&[b"\"", self.last.as_slice(), b"\""].concat()).unwrap_or_default()
    }

    /// Scans more bytes. `every` checks each key, and `of_strings` checks those whose values are strings.
    fn feed(&mut self, bytes: &[u8], every: impl KeyCheck, of_strings: impl KeyCheck) -> Result<(), Refusal> {
        // Without its zeros, UTF-16 and UTF-32 read the same as far as these names go.
        for &byte in bytes.iter().filter(|byte| **byte != 0) {
            if self.in_string {
                self.in_string = self.escaped || byte != b'"';
                self.escaped = !self.escaped && byte == b'\\';
                if self.in_string && self.depth == 1 && self.last.len() < MAX_KEY_BYTES {
                    self.last.push(byte);
                }
                continue;
            }
            match byte {
                b':' if self.depth == 1 => every(&self.key())?,
                b'"' if self.depth == 1 && self.after_colon => of_strings(self.key().trim_start())?,
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => self.depth = self.depth.saturating_sub(1),
                _ if byte.is_ascii_whitespace() => continue,
                _ => {}
            }
            self.in_string = byte == b'"';
            self.after_colon = byte == b':';
            if self.in_string {
                self.last.clear();
            }
        }
        Ok(())
    }
}

#[derive(Clone)]
struct MultipartScanner {
    delimiter: Vec<u8>,
    /// The unscanned bytes: the start of a part's headers, or the end of its contents, in which a delimiter
    /// may have begun.
    pending: Vec<u8>,
    in_head: bool,
}

impl MultipartScanner {
    fn new(declared: &str) -> Result<Self, Refusal> {
        // The boundary must be written in one way only, so that every server finds the same one.
        let is_plain = |boundary: &str| {
            let is_whole = |written: String| {
                let mut found = declared.split(';').filter_map(|parameter| parameter.split_once('='));
                found.any(|(name, value)| {
                    name.trim().eq_ignore_ascii_case("boundary") && value.trim_end() == written
                })
            };
            !boundary.is_empty()
                && !boundary.contains([',', '"'])
                && declared.to_ascii_lowercase().matches("boundary=").count() == 1
                && (is_whole(format!("\"{boundary}\""))
                    || !boundary.contains(' ') && is_whole(boundary.to_owned()))
        };
        match parameters(declared, "boundary").collect::<Vec<_>>().as_slice() {
            [boundary] if is_plain(boundary) => Ok(Self {
                delimiter: format!("\n--{boundary}").into(),
                pending: b"\n".into(),
                in_head: false,
            }),
            _ => Err(Refusal::malformed("its multipart body needs exactly one boundary, written plainly")),
        }
    }

    fn feed(&mut self, bytes: &[u8], check_key: impl KeyCheck) -> Result<(), Refusal> {
        self.pending.extend_from_slice(bytes);
        let mut rest = self.pending.as_slice();
        loop {
            let end = match self.in_head {
                true => memchr::memchr_iter(b'\n', rest).find(|at| {
                    rest.get(*at..)
                        .is_some_and(|from| from.starts_with(b"\n\r\n") || from.starts_with(b"\n\n"))
                }),
                false => memmem::find(rest, &self.delimiter).map(|at| at + self.delimiter.len()),
            };
            let (piece, after) = rest.split_at(end.unwrap_or(rest.len()));
            if self.in_head && piece.len() > MAX_PART_HEAD_BYTES {
                return Err(Refusal::malformed("a part of its body has headers of over 16 KiB"));
            } else if end.is_none() {
                let kept = if self.in_head { rest.len() } else { rest.len().min(self.delimiter.len() - 1) };
                self.pending.drain(..self.pending.len() - kept);
                return Ok(());
            } else if self.in_head {
                parameters(&String::from_utf8_lossy(piece), "name")
                    .try_for_each(|name| check_key(name.trim_start()))?;
            }
            rest = after;
            self.in_head = !self.in_head;
        }
    }
}

/// Returns each value that a server might take for this parameter of a header.
fn parameters<'a>(text: &'a str, wanted: &'a str) -> impl Iterator<Item = String> {
    text.split([';', '\n']).filter_map(move |parameter| {
        let (name, value) = parameter.split_once('=')?;
        let is_extended = name.contains('*');
        let name = name.split('*').next()?.trim().rsplit([' ', '\t', ':', ',']).next()?;
        let value = value.trim().trim_matches('"').replace('\\', "");
        let value = match value.rsplit('\'').next().filter(|_| is_extended) {
            Some(encoded) => percent_encoding::percent_decode_str(encoded).decode_utf8_lossy().into_owned(),
            None => value,
        };
        name.eq_ignore_ascii_case(wanted).then_some(value)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the body is refused, which must not depend on how it is cut.
    fn is_refused(scanner: &Scanner, body: &str) -> bool {
        let cut = |size: usize| {
            let mut check = FieldCheck {
                scanner: scanner.clone(),
                has_secret: true,
                vetted: vec!["apikey".into()],
                contested: vec!["channel".into()],
            };
            body.as_bytes().chunks(size).any(|piece| check.feed(piece).is_err())
        };
        assert!((1..12).all(|size| cut(size) == cut(usize::MAX)), "{body}");
        cut(1)
    }

    #[test]
    fn only_an_outermost_string_field_of_json_counts() {
        let json = Scanner::Json(JsonScanner::default());
        for body in [
            r#"{"a": {"b": ["}"]}, "token" : "x"}"#,
            r#"{"a": "\\", "\u0074oken": "x"}"#,
            r#"{"a": "\"", "_method":"DELETE"}"#,
            r#"{"a": 1, "Channel": [7]}"#,
            "{\0\"\0t\0o\0k\0e\0n\0\"\0:\0\"\0",
        ] {
            assert!(is_refused(&json, body), "{body}");
        }
        for body in [
            r#"{"a": {"token": "x"}, "b": "token", "c": "\"token\": \"x\""}"#,
            r#"[{"token": "x"}, "token", "x"]"#,
            r#"{"token": 7, "max_tokens": "9", "apikey": "vetted", "api_key": null}"#,
        ] {
            assert!(!is_refused(&json, body), "{body}");
        }
    }

    #[test]
    fn only_a_parts_own_name_counts() {
        let parts =
            Scanner::Multipart(MultipartScanner::new("multipart/form-data; Boundary=\"cut\"").ok().unwrap());
        let body = |head: &str, contents: &str| {
            format!(
                "--cut\r\nContent-Disposition: form-data; name=a\r\n\r\n{contents}\r\n--cut\r\nContent-Disposition: {head}\r\n\r\nx\r\n--cut--\r\n"
            )
        };
        for head in [
            "form-data; name=\"token\"",
            "form-data;\r\n NAME = _method",
            "form-data; name*=UTF-8''%74oken",
            "name=\"to\\ken\"",
        ] {
            assert!(is_refused(&parts, &body(head, "")), "{head}");
        }
        assert!(!is_refused(
            &parts,
            &body("form-data; name=file; filename=token", "--\r\nx; name=token\r\n\r\n")
        ));
        assert!(!is_refused(&parts, &body("form-data; name=b", "text --cut\r\nx; name=token\r\n\r\n")));
        assert!(is_refused(&parts, "--cut\r\nContent-Disposition: form-data; name=token\r\n\r\nx"));
        for boundary in ["a; boundary=b", "a,b", "\"a;b\"", "\"a\\b\"", "\"a\"b\"", "\"a", "a b", ""] {
            assert!(
                MultipartScanner::new(&format!("multipart/form-data; boundary={boundary}")).is_err(),
                "{boundary}"
            );
        }
    }
}

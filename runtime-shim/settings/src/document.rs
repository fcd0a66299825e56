//! Holds a JSON, TOML or `.env` file as a tree, in which a field is found by names with dots between them.

use std::path::Path;

use serde_json::{Map, Value};

/// A larger file is refused.
pub const MAX_DOCUMENT_BYTES: usize = 64 << 20;

/// Why a file cannot be read as a tree. The text follows the file's name and a colon.
#[derive(Debug, thiserror::Error)]
pub enum DocumentError {
    #[error("it is larger than {} MiB", MAX_DOCUMENT_BYTES >> 20)]
    TooLarge,
    #[error("it is not UTF-8 text; save it as UTF-8")]
    NotText,
    #[error("it is not valid {0}")]
    Invalid(&'static str),
    #[error("it cannot be written as {0}")]
    Unwritable(&'static str),
}

impl From<DocumentError> for std::io::Error {
    fn from(error: DocumentError) -> Self {
        Self::other(error)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Json,
    Toml,
    Dotenv,
}

impl Format {
    /// A name with no telling extension, such as `credentials`, leaves it to the text.
    fn of(path: &Path, text: &str) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        if name.starts_with(".env") || name.ends_with(".env") {
            Self::Dotenv
        } else if name.ends_with(".json") || name.ends_with(".jsonc") || text.trim_start().starts_with('{') {
            Self::Json
        } else if name.ends_with(".toml") || text.lines().any(|line| line.starts_with('[')) {
            Self::Toml
        } else {
            Self::Dotenv
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Json => "JSON",
            Self::Toml => "TOML",
            Self::Dotenv => "NAME=VALUE lines",
        }
    }
}

#[derive(Clone, PartialEq)]
pub struct Document {
    format: Format,
    root: Map<String, Value>,
}

impl Document {
    /// Parses the contents of the file at `path`. An empty file has no fields.
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self, DocumentError> {
        let text = text(bytes)?;
        let format = Format::of(path, text);
        let root = match format {
            _ if text.trim().is_empty() => Some(Map::new()),
            Format::Json => jsonc_parser::parse_to_serde_value(text, &Default::default()).ok(),
            Format::Toml => toml::from_str(text).ok(),
            Format::Dotenv => Some(assignments(text)),
        };
        Ok(Self { format, root: root.ok_or(DocumentError::Invalid(format.name()))? })
    }

    /// Returns a document with no fields, in the format that the name of `path` suggests.
    pub fn empty(path: &Path) -> Self {
        Self { format: Format::of(path, ""), root: Map::new() }
    }

    /// Returns a document with no fields, in the format of this one.
    pub fn without_fields(&self) -> Self {
        Self { format: self.format, root: Map::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.root.is_empty()
    }

    pub fn get<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Option<&Value> {
        let mut names = names.into_iter();
        let top = self.root.get(names.next()?)?;
        names.try_fold(top, |value, name| value.get(name)).filter(|value| !value.is_null())
    }

    /// Returns the text of a field, unless it is missing, empty or not text.
    pub fn text(&self, field: &str) -> Option<&str> {
        self.get(field.split('.'))?.as_str().filter(|text| !text.trim().is_empty())
    }

    /// Sets a field, and makes a table of everything above it that is not one.
    pub fn set<'a>(&mut self, names: impl IntoIterator<Item = &'a str>, value: Value) {
        let mut names = names.into_iter();
        let Some(top) = names.next() else { return };
        let mut place = self.root.entry(top).or_insert(Value::Null);
        for name in names {
            if !place.is_object() {
                *place = Map::new().into();
            }
            let Some(table) = place.as_object_mut() else { return };
            place = table.entry(name).or_insert(Value::Null);
        }
        *place = value;
    }

    /// Sets each field that `newer` has and `older` lacks or has another value for, and removes those that only
    /// `older` has. So what someone else changed in this document stays, unless `newer` changed it too.
    pub fn apply_changes(&mut self, older: &Self, newer: &Self) {
        apply_changes(&mut self.root, &older.root, &newer.root);
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>, DocumentError> {
        let text = match self.format {
            Format::Json => serde_json::to_string_pretty(&self.root).ok().map(|text| text + "\n"),
            Format::Toml => toml::to_string(&self.root).ok(),
            Format::Dotenv => {
                let line = |(name, value): (&String, &Value)| {
                    Some(format!("{name}={}\n", serde_json::to_string(value).ok()?))
                };
                self.root.iter().map(line).collect()
            }
        };
        text.map(String::into_bytes).ok_or(DocumentError::Unwritable(self.format.name()))
    }
}

/// Reads a `.env` file. Tools differ in what else one may hold, so a line that is no assignment is skipped.
fn assignments(text: &str) -> Map<String, Value> {
    // The parser would replace `$NAME` from the shim's own environment, which holds secrets. A text has no NUL.
    let text = text.replace("\\$", "\0").replace('$', "\0");
    let read = |text: &str| {
        let entries = dotenvy::from_read_iter(text.as_bytes()).flatten();
        Map::from_iter(entries.map(|(name, value)| (name, value.replace('\0', "$").into())))
    };
    // A stray quote swallows the lines after it, so each line is also read alone.
    let mut all = Map::from_iter(text.lines().flat_map(read));
    all.extend(read(&text));
    all
}

fn apply_changes(own: &mut Map<String, Value>, older: &Map<String, Value>, newer: &Map<String, Value>) {
    let none = Map::new();
    for name in older.keys().filter(|name| !newer.contains_key(*name)) {
        match (own.get_mut(name), older.get(name)) {
            (Some(Value::Object(own)), Some(Value::Object(older))) if own != older => {
                apply_changes(own, older, &none)
            }
            _ => drop(own.remove(name)),
        }
    }
    for (name, value) in newer {
        match (own.get_mut(name), value) {
            (Some(Value::Object(own)), Value::Object(newer)) => {
                apply_changes(own, older.get(name).and_then(Value::as_object).unwrap_or(&none), newer);
            }
            (Some(_), _) if older.get(name) == Some(value) => {}
            _ => drop(own.insert(name.clone(), value.clone())),
        }
    }
}

/// Returns a file's text, without a byte-order mark.
pub fn text(bytes: &[u8]) -> Result<&str, DocumentError> {
    if bytes.len() > MAX_DOCUMENT_BYTES {
        return Err(DocumentError::TooLarge);
    }
    let text =
        std::str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).ok_or(DocumentError::NotText)?;
    Ok(text.trim_start_matches('\u{feff}'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(name: &str, text: &str) -> Document {
        Document::parse(name.as_ref(), text.as_bytes()).unwrap()
    }

    #[test]
    fn a_field_is_found_in_each_format_as_people_save_it() {
        for (name, text, field) in [
            ("auth.json", "\u{feff}{\r\n // mine\r\n \"a\": {\"b\": \"value\",},\r\n}", "a.b"),
            ("credentials", "{\"a\": {\"b\": \"value\"}}", "a.b"),
            ("config.toml", "# mine\r\n[a]\r\nb = 'value'", "a.b"),
            (".env", "# mine\r\nOTHER=two words\r\nexport KEY=\"value\" # work\r\n", "KEY"),
            ("keys.env", "\u{feff}KEY=value\r\n", "KEY"),
            (".env", "NOTE=it's mine\nKEY=value\n", "KEY"),
        ] {
            assert_eq!(parse(name, text).text(field), Some("value"), "{name}");
        }
        assert_eq!(parse("auth.json", "{\"a\": null, \"b\": \"\"}").text("a"), None);
    }

    #[test]
    fn a_variable_is_not_expanded() {
        let document = parse(".env", "A=${PATH}\nB=\"x$PATH\"\n");
        assert_eq!([document.text("A"), document.text("B")], [Some("${PATH}"), Some("x$PATH")]);
    }

    #[test]
    fn an_error_never_quotes_the_file() {
        for name in ["auth.json", "auth.toml"] {
            let error = Document::parse(name.as_ref(), b"key 'canary").err().unwrap();
            assert!(!error.to_string().contains("canary"), "{error}");
        }
    }

    #[test]
    fn changes_on_both_sides_are_kept() {
        let older = parse("a.json", r#"{"theme": "dark", "model": "a", "servers": {"gone": {"x": 1}}}"#);
        let newer = parse("a.json", r#"{"theme": "dark", "model": "b", "servers": {}}"#);
        let mut own = parse(
            "a.json",
            r#"{"theme": "light", "model": "c", "servers": {"gone": {"x": 1}, "mine": 2}, "seen": true}"#,
        );
        own.apply_changes(&older, &newer);
        assert!(
            own == parse(
                "a.json",
                r#"{"theme": "light", "model": "b", "servers": {"mine": 2}, "seen": true}"#
            )
        );
    }
}

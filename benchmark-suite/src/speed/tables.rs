//! Prints each table of `speed` as soon as it is measured, and keeps them all for the JSON file.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::circumstances::Circumstances;

/// A row of a table. It displays as its name, padded to 42 characters, and then its columns.
pub trait Row: Display + Serialize {
    /// The headings of the columns after the name.
    const COLUMNS: &str;
}

/// The tables that have been measured so far, by their keys in the JSON file.
pub struct Tables(Map<String, Value>);

impl Tables {
    /// `sandboxes` is the JSON file's list of the sandboxes that are compared.
    pub fn new(sandboxes: Value) -> Self {
        let circumstances = json!(Circumstances::now());
        Self(Map::from_iter([
            ("sandboxes".to_owned(), sandboxes),
            ("circumstances".to_owned(), circumstances),
        ]))
    }

    /// Prints a table under `title`, and keeps it under `key`.
    pub fn add<R: Row>(&mut self, key: &str, title: &str, rows: Vec<R>) -> io::Result<()> {
        if !rows.is_empty() {
            writeln!(io::stdout(), "{title:<44} {}", R::COLUMNS)?;
        }
        for row in &rows {
            writeln!(io::stdout(), "  {}", aee_load::render::terminal_safe(&row.to_string()))?;
        }
        if let Value::Object(titles) = self.0.entry("titles").or_insert(json!({})) {
            titles.insert(key.to_owned(), title.into());
        }
        self.0.insert(key.to_owned(), serde_json::to_value(rows)?);
        Ok(())
    }

    /// Records tables that this host cannot measure as empty, so that the JSON file still has their keys.
    pub fn skip(&mut self, keys: &[&str]) -> io::Result<()> {
        self.0.extend(keys.iter().map(|key| ((*key).to_owned(), json!([]))));
        Ok(())
    }

    pub fn json(&self) -> String {
        format!("{:#}\n", Value::Object(self.0.clone()))
    }
}

//! `aee-bench tables`: writes one run's results into Markdown pages, so that no figure is copied by hand.
//!
//! A place starts with the line `<!-- aee-bench run: WORDS -->` or `<!-- aee-bench speed: WORDS -->`, and ends with
//! `<!-- end -->`. The results of one command fill its places, and leave the other's as they are.

mod speed;
mod suite;

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::Error;

const END: &str = "<!-- end -->";

/// Why a place cannot be filled.
#[derive(Debug, thiserror::Error)]
enum Unfilled {
    #[error("the results have no `{0}`")]
    Missing(String),
    #[error("it has no line `{END}` after it")]
    Unended,
    #[error("the results are not as this release writes them: {0}")]
    Unreadable(#[from] serde_json::Error),
}

/// No page is changed unless all can be.
pub fn fill(results: &Path, pages: &[PathBuf]) -> Result<(), Error> {
    let read = |path: &Path| std::fs::read_to_string(path).map_err(|error| Error::in_file(path, error));
    let document: Value = serde_json::from_str(read(results)?.trim_start_matches('\u{feff}'))
        .map_err(|error| Error::in_file(results, error))?;
    let filled = pages.iter().map(|page| {
        let text = filled(&read(page)?, &document);
        text.map_err(|(line, why)| {
            Error::in_file(page, format!("the place on line {line} cannot be filled: {why}"))
        })
    });
    for (page, text) in pages.iter().zip(filled.collect::<Result<Vec<_>, _>>()?) {
        std::fs::write(page, text).map_err(|error| Error::in_file(page, error))?;
    }
    Ok(())
}

/// An error comes with the number of its line.
fn filled(page: &str, document: &Value) -> Result<String, (usize, Unfilled)> {
    let is_suite = document.get("results").is_some();
    let start = if is_suite { "<!-- aee-bench run:" } else { "<!-- aee-bench speed:" };
    let mut text = String::new();
    let mut lines = (1..).zip(page.split_inclusive('\n'));
    while let Some((number, line)) = lines.next() {
        text += line;
        let marker = line.trim_start_matches('\u{feff}').trim();
        let Some(words) = marker.strip_prefix(start).and_then(|rest| rest.strip_suffix("-->")) else {
            continue;
        };
        let words = Vec::from_iter(words.split_whitespace());
        let content =
            if is_suite { suite::render(document, &words) } else { speed::render(document, &words) };
        let line_end = line.get(line.trim_end_matches(['\r', '\n']).len()..).unwrap_or_default();
        text += &format!("\n{}\n", content.map_err(|why| (number, why))?).replace('\n', line_end);
        let next_marker =
            lines.find(|(_, line)| line.trim() == END || line.trim().starts_with("<!-- aee-bench"));
        text += next_marker.filter(|(_, line)| line.trim() == END).ok_or((number, Unfilled::Unended))?.1;
    }
    Ok(text)
}

/// Returns a table whose first row is its head.
fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut text = String::new();
    for (number, cells) in rows.into_iter().enumerate() {
        text += &format!("| {} |\n", Vec::from_iter(cells.iter().map(|cell| escape(cell))).join(" | "));
        if number == 0 {
            text += &format!("{}|\n", "|---".repeat(cells.len()));
        }
    }
    text
}

/// Keeps text from the results from being read as markup.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for character in aee_plan::printable(text).chars() {
        escaped.extend(r"\`*_[]<>|&!".contains(character).then_some('\\').into_iter().chain([character]));
    }
    escaped
}

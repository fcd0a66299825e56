//! Renders a report as one HTML page that loads nothing and runs no script.
//!
//! Maud escapes all text, so none of it can become markup, and no attribute holds anything from the log. The
//! page's Content Security Policy allows its one style sheet and nothing else.

mod chart;
mod overview;
mod sections;

use data_encoding::BASE64;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use ring::digest::{SHA256, digest};

use crate::report::Report;
use crate::summary::left_out;
use crate::words::{clip, visible};

const STYLE: &str = include_str!("page.css");
const MAX_TEXT_CHARS: usize = 400;
const MAX_COMMAND_CHARS: usize = 1000;
/// A list shows this many rows, and has more behind a fold.
const OPEN_ROWS: usize = 10;
const MAX_ROWS: usize = 200;

impl Report {
    /// Returns the report as an HTML page.
    pub fn page(&self) -> String {
        let style_hash = BASE64.encode(digest(&SHA256, STYLE.as_bytes()).as_ref());
        let policy = format!(
            "default-src 'none'; style-src 'sha256-{style_hash}'; base-uri 'none'; form-action 'none'"
        );
        let body = html! {
            (self.header())
            main {
                (self.overview())
                (self.timeline_section())
                (self.programs_section())
                (self.files_section())
                (self.network_section())
                (self.log_section())
            }
        };
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta http-equiv="Content-Security-Policy" content=(policy);
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    // Safari on a phone would make links of numbers and addresses.
                    meta name="format-detection" content="telephone=no, email=no, address=no, date=no";
                    title { "aee report: " (visible(&self.title())) }
                    style { (PreEscaped(STYLE)) }
                }
                // The markup has no hidden character of its own, so one pass over it misses no field.
                body { (PreEscaped(visible(&body.into_string()))) }
            }
        };
        page.into_string()
    }

    fn title(&self) -> String {
        clip(self.run.sandbox.as_ref().unwrap_or(&self.run.id), 80)
    }
}

/// Shows text that the sandbox may have chosen.
fn code(text: &str) -> Markup {
    html! { code { (clip(text, MAX_TEXT_CHARS)) } }
}

/// Shows a remark under or beside a row's main text.
fn note(text: &str) -> Markup {
    html! { span.note { (clip(text, MAX_TEXT_CHARS)) } }
}

/// Shows the first rows, folds the next, and counts the rest.
fn list<T>(items: &[T], row: impl Fn(&T) -> Markup) -> Markup {
    html! {
        @for item in items.iter().take(OPEN_ROWS) { (row(item)) }
        @if let Some(rest) = left_out(items.len(), OPEN_ROWS) {
            details.more {
                summary { (rest) }
                (sample(items.get(OPEN_ROWS..).unwrap_or_default(), MAX_ROWS - OPEN_ROWS, &row))
            }
        }
    }
}

/// Shows the first `most` rows, and counts the rest.
fn sample<T>(items: &[T], most: usize, row: impl Fn(&T) -> Markup) -> Markup {
    html! {
        @for item in items.iter().take(most) { (row(item)) }
        @if let Some(rest) = left_out(items.len(), most) { p.folded { "… " (rest) ", not on this page" } }
    }
}

//! What one `aeepc` command prints: diagnostics as they come for a person, or one report at the end for a program.

use std::io::{IsTerminal, Write};

use aee_lang::{Diagnostic, Source};
use serde_json::{Value, json};

use crate::annotations;
use crate::arguments::ReviewFormat;
use aee_load::render::{self, LocatedDiagnostic};

pub const EXIT_OK: u8 = 0;
pub const EXIT_POLICY_ERRORS: u8 = 1;
pub const EXIT_UNUSABLE: u8 = 2;

pub struct Output {
    pub format: ReviewFormat,
    diagnostics: Vec<LocatedDiagnostic>,
}

impl Output {
    pub fn new(format: impl Into<ReviewFormat>) -> Self {
        Self { format: format.into(), diagnostics: Vec::new() }
    }

    pub fn report(&mut self, diagnostics: &[Diagnostic], sources: &[Source]) {
        if self.format == ReviewFormat::Human {
            let colour = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
            let _ = std::io::stderr().write_all(render::human(diagnostics, sources, colour).as_bytes());
            return;
        }
        let located = diagnostics.iter().filter_map(|diagnostic| {
            Some(LocatedDiagnostic::new(diagnostic, sources.get(diagnostic.source)?))
        });
        self.diagnostics.extend(located);
    }

    /// For a person only.
    pub fn say(&self, text: &str) {
        if self.format == ReviewFormat::Human {
            print(&render::terminal_safe(text));
        }
    }

    /// Ends with a JSON report of `fields` alone.
    pub fn finish(self, status: u8, mut fields: Value) -> u8 {
        match (self.format, fields.as_object_mut()) {
            (ReviewFormat::Json, Some(report)) => {
                report.insert("ok".to_owned(), (status == EXIT_OK).into());
                print(&fields);
            }
            (ReviewFormat::Sarif, _) => {
                print(&format!("{:#}", annotations::sarif(&self.diagnostics, status != EXIT_UNUSABLE)))
            }
            (ReviewFormat::Github, _) => {
                self.diagnostics.iter().for_each(|diagnostic| print(&annotations::github(diagnostic)))
            }
            _ => {}
        }
        status
    }

    /// Ends with a JSON report of the diagnostics, and then `fields`.
    pub fn finish_with_diagnostics<const N: usize>(self, status: u8, fields: [(&str, Value); N]) -> u8 {
        let report = [("diagnostics", json!(self.diagnostics))].into_iter().chain(fields).collect();
        self.finish(status, report)
    }
}

pub fn print_error(message: &str) -> u8 {
    let _ = writeln!(std::io::stderr(), "aeepc: {}", render::terminal_safe(message));
    EXIT_UNUSABLE
}

/// A closed pipe is the reader's choice, and changes no verdict.
pub fn print(text: &dyn std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{text}");
}

/// For text that is the command's product: a policy that was cut short could lack a `deny`.
pub fn print_result(text: &str) -> Result<(), String> {
    let mut out = std::io::stdout();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(format!("cannot write the result: {error}"))
        }
        _ => Ok(()),
    }
}

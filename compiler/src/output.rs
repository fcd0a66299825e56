//! Prints the output of an `aeepc` command. A person gets diagnostics as they come, and a program gets one
//! report at the end.

use std::io::{IsTerminal, Write};

use aee_lang::{Diagnostic, Source};
use serde_json::{Value, json};

use crate::annotations;
use crate::arguments::ReviewFormat;
use aee_load::render::{self, LocatedDiagnostic};

pub const EXIT_OK: u8 = 0;
/// The policy has errors, or permits more than the one that it is compared with.
pub const EXIT_POLICY_ERRORS: u8 = 1;
/// The command could not be carried out, as with bad usage or an unreadable file.
pub const EXIT_UNUSABLE: u8 = 2;

/// The output of one command, in the format that was asked for.
pub struct Output {
    pub format: ReviewFormat,
    diagnostics: Vec<LocatedDiagnostic>,
}

impl Output {
    pub fn new(format: impl Into<ReviewFormat>) -> Self {
        Self { format: format.into(), diagnostics: Vec::new() }
    }

    /// Prints diagnostics to standard error for a person, or keeps them for the final report.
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

    /// Prints a line for a person. In the other formats it prints nothing.
    pub fn say(&self, text: &str) {
        if self.format == ReviewFormat::Human {
            print(&render::terminal_safe(text));
        }
    }

    /// Prints the final report, if the format has one, and returns `status`. In JSON it holds `fields` and
    /// `ok`.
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
                for diagnostic in &self.diagnostics {
                    print(&annotations::github(diagnostic));
                }
            }
            _ => {}
        }
        status
    }

    /// Does the same as `finish`, with the diagnostics added to a JSON report.
    pub fn finish_with_diagnostics<const N: usize>(self, status: u8, fields: [(&str, Value); N]) -> u8 {
        let report = [("diagnostics", json!(self.diagnostics))].into_iter().chain(fields).collect();
        self.finish(status, report)
    }
}

/// Prints an error to standard error, and returns the exit status for it.
pub fn print_error(message: &dyn std::fmt::Display) -> u8 {
    let _ = writeln!(std::io::stderr(), "aeepc: {}", render::terminal_safe(&message.to_string()));
    EXIT_UNUSABLE
}

/// Prints a line and ignores a failure. A closed pipe is the reader's choice, and changes no verdict.
pub fn print(text: &dyn std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{text}");
}

/// Prints text that is the command's product. Any failure but a closed pipe is an error, since a policy that
/// was cut short could lack a `deny`.
pub fn print_result(text: &str) -> std::io::Result<()> {
    let mut out = std::io::stdout();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

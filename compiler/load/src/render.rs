//! Renders diagnostics for people and for programs.
//!
//! Policy text is untrusted, so nothing reaches a terminal unless it is printable.

use std::fmt::{self, Display};

use aee_lang::{Diagnostic, Source};
use aee_plan::printable;
use miette::{
    GraphicalReportHandler, GraphicalTheme, LabeledSpan, MietteError, MietteSpanContents, SourceCode,
    SourceSpan, SpanContents,
};
use serde::Serialize;

/// People are shown at most this many diagnostics.
const MAX_SHOWN: usize = 200;
/// This many bytes of a long line are shown on each side of a span's start.
const WINDOW: usize = 160;
const MAX_LINE_CHARS: usize = 500;

/// Renders diagnostics for a terminal, each with the line that it points at.
pub fn human(diagnostics: &[Diagnostic], sources: &[Source], colour: bool) -> String {
    let theme = if colour { GraphicalTheme::unicode() } else { GraphicalTheme::unicode_nocolor() };
    let handler = GraphicalReportHandler::new_themed(theme).with_wrap_lines(false).with_context_lines(0);
    let mut text = String::new();
    for diagnostic in diagnostics.iter().take(MAX_SHOWN) {
        let Some(source) = sources.get(diagnostic.source) else { continue };
        let report = Report::new(diagnostic, source);
        if handler.render_report(&mut text, &report).is_err() {
            text += &format!("{}: {report}\n", diagnostic.code.name());
        }
        text.push('\n');
    }
    if diagnostics.len() > MAX_SHOWN {
        text += &format!("and {} more; --format json lists them all\n", diagnostics.len() - MAX_SHOWN);
    }
    text
}

/// A diagnostic with its file and position, as programs are given it. Lines and columns count from 1, and
/// columns count characters.
#[derive(Serialize)]
pub struct LocatedDiagnostic {
    pub code: &'static str,
    pub severity: &'static str,
    pub message: String,
    pub help: String,
    pub file: String,
    pub line: usize,
    pub column: usize,
    pub end_line: usize,
    pub end_column: usize,
}

impl LocatedDiagnostic {
    pub fn new(diagnostic: &Diagnostic, source: &Source) -> Self {
        let (start, end) = (diagnostic.span.start, diagnostic.span.end);
        Self {
            code: diagnostic.code.name(),
            severity: if diagnostic.is_error() { "error" } else { "warning" },
            message: diagnostic.message.clone(),
            help: diagnostic.help.clone(),
            file: source.name.clone(),
            line: source.line(start),
            column: column(source, start),
            end_line: source.line(end),
            end_column: column(source, end),
        }
    }
}

fn column(source: &Source, offset: usize) -> usize {
    1 + source.slice(source.line_span(offset).start..offset).chars().count()
}

/// Makes untrusted text printable. It keeps line ends, and cuts lines that would flood a terminal.
pub fn terminal_safe(text: &str) -> String {
    let line = |line: &str| match line.char_indices().nth(MAX_LINE_CHARS) {
        Some((cut, _)) => printable(line.get(..cut).unwrap_or(line)) + " ...",
        None => printable(line),
    };
    text.replace('\t', " ").split('\n').map(line).collect::<Vec<_>>().join("\n")
}

/// A diagnostic with only the line that it points at, so that showing it does not cost the whole file.
#[derive(Debug)]
struct Report<'a> {
    diagnostic: &'a Diagnostic,
    name: String,
    excerpt: String,
    line: usize,
    column: usize,
    marked: SourceSpan,
}

impl<'a> Report<'a> {
    fn new(diagnostic: &'a Diagnostic, source: &Source) -> Self {
        let span = &diagnostic.span;
        let text = &source.text;
        let line = source.line_span(span.start);
        let start = text.ceil_char_boundary(line.start.max(span.start.saturating_sub(WINDOW)));
        let end = text.floor_char_boundary(line.end.min(span.start + WINDOW));
        let marked_end = span.end.min(end);
        let [before, marked, after] = [start..span.start, span.start..marked_end, marked_end..end]
            .map(|part| terminal_safe(source.slice(part)));
        Self {
            diagnostic,
            name: printable(&source.name),
            line: source.line(span.start) - 1,
            column: column(source, span.start) - 1,
            marked: (before.len(), marked.len()).into(),
            excerpt: format!("{before}{marked}{after}\n"),
        }
    }
}

impl Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&terminal_safe(&self.diagnostic.message))
    }
}

impl std::error::Error for Report<'_> {}

impl miette::Diagnostic for Report<'_> {
    fn code(&self) -> Option<Box<dyn Display + '_>> {
        Some(Box::new(self.diagnostic.code.name()))
    }

    fn severity(&self) -> Option<miette::Severity> {
        Some(self.diagnostic.code.severity())
    }

    fn help(&self) -> Option<Box<dyn Display + '_>> {
        Some(Box::new(terminal_safe(&self.diagnostic.help)))
    }

    fn source_code(&self) -> Option<&dyn SourceCode> {
        Some(self)
    }

    fn labels(&self) -> Option<Box<dyn Iterator<Item = LabeledSpan> + '_>> {
        Some(Box::new(std::iter::once(LabeledSpan::new_primary_with_span(None, self.marked))))
    }
}

impl SourceCode for Report<'_> {
    fn read_span<'b>(
        &'b self,
        _: &SourceSpan,
        _: usize,
        _: usize,
    ) -> Result<Box<dyn SpanContents<'b> + 'b>, MietteError> {
        let (data, whole) = (self.excerpt.as_bytes(), (0, self.excerpt.len()).into());
        Ok(Box::new(MietteSpanContents::new_named(self.name.clone(), data, whole, self.line, self.column, 1)))
    }
}

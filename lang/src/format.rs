//! The policy formatter.
//!
//! Only white space changes: each word and each comment stays on the line where its author put it.

use crate::diagnostic::{Diagnostic, Source};
use crate::lexer::{self, Token};
use crate::modules;

const INDENT: &str = "  ";

/// One line of output, split into its code and its comment.
#[derive(Clone, Default)]
struct Line<'a> {
    code: String,
    comment: &'a str,
    /// The line continues a statement that began above, and so is indented.
    is_inside_statement: bool,
}

/// Returns the file's source, with either its formatted text or its errors. The files that it uses are not
/// read.
pub fn format(name: &str, bytes: &[u8]) -> (Source, Result<String, Vec<Diagnostic>>) {
    let (source, parsed) = modules::parse(name, bytes, 0, &Default::default());
    let errors: Vec<_> = parsed.diagnostics.into_iter().filter(Diagnostic::is_error).collect();
    let text = if errors.is_empty() { Ok(render(&split_lines(&source))) } else { Err(errors) };
    (source, text)
}

/// Rebuilds each line from its tokens with normal spacing, and drops the blank lines inside a statement.
fn split_lines(source: &Source) -> Vec<Line<'_>> {
    let mut lines: Vec<_> =
        source.text.split('\n').map(|text| Line { comment: text.trim(), ..Line::default() }).collect();
    for tokens in lexer::statements(source).flatten() {
        let mut previous = None;
        for (start, token, end) in tokens {
            let number = source.line(start);
            let since = previous.map_or(number, |(number, _)| number);
            for line in lines.get_mut(since..number).into_iter().flatten() {
                line.is_inside_statement = true;
            }
            let Some(line) = lines.get_mut(number - 1) else { continue };
            let is_joined = matches!(token, Token::Comma | Token::CloseParen)
                || matches!(previous, Some((_, Token::OpenParen | Token::Not)));
            if line.code.is_empty() {
                line.is_inside_statement &= token != Token::CloseBrace;
            } else if !is_joined {
                line.code.push(' ');
            }
            line.code += source.slice(start..end);
            line.comment = source.slice(end..source.line_span(start).end).trim_start();
            previous = Some((number, token));
        }
    }
    lines.retain(|line| !(line.is_inside_statement && line.code.is_empty() && line.comment.is_empty()));
    lines
}

/// Joins the lines, aligns the trailing comments of neighbouring lines, and collapses runs of blank lines.
fn render(lines: &[Line<'_>]) -> String {
    let is_annotated = |line: &Line<'_>| !line.code.is_empty() && !line.comment.is_empty();
    let indented =
        |line: &Line<'_>| [if line.is_inside_statement { INDENT } else { "" }, &line.code].concat();
    let mut text = String::new();
    for run in lines.chunk_by(|one, next| is_annotated(one) && is_annotated(next)) {
        let widest = run.iter().map(|line| indented(line).chars().count()).max().unwrap_or(0);
        for line in run {
            let code = indented(line);
            let gap = if is_annotated(line) { widest + 2 - code.chars().count() } else { 0 };
            let whole = code + &" ".repeat(gap) + line.comment;
            let is_spare = whole.trim().is_empty() && (text.is_empty() || text.ends_with("\n\n"));
            if !is_spare {
                text += whole.trim_end();
                text.push('\n');
            }
        }
    }
    text.trim_end().to_owned() + "\n"
}

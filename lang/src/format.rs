//! Lays a policy out. Only white space changes, and each word and comment stays on its own line.

use crate::diagnostic::{Diagnostic, Source};
use crate::lexer::{self, Token};
use crate::modules;

const INDENT: &str = "  ";

#[derive(Clone, Default)]
struct Line<'a> {
    code: String,
    comment: &'a str,
    is_inside_statement: bool,
}

/// The file's source, and its new text unless it has errors of its own. The files that it uses are not read.
pub fn format(name: &str, bytes: &[u8]) -> (Source, Result<String, Vec<Diagnostic>>) {
    let (source, parsed) = modules::parse(name, bytes, 0);
    let errors: Vec<_> = parsed.diagnostics.into_iter().filter(Diagnostic::is_error).collect();
    let text = if errors.is_empty() { Ok(render(&split_lines(&source))) } else { Err(errors) };
    (source, text)
}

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

/// The comments at the ends of neighbouring lines start in one column.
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

//! Formats diagnostics for a code host: as SARIF 2.1.0, or as GitHub's workflow commands.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use aee_load::render::{LocatedDiagnostic, terminal_safe};

const SCHEMA: &str = "https://json.schemastore.org/sarif-2.1.0.json";
/// The bytes that are percent-encoded in the path of a URI.
const URI_PATH_ESCAPES: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_').remove(b'~');
/// SARIF's rule descriptions come from this page, whose table of codes is the one place that describes them.
/// The file is a link to `docs/diagnostics.md`, so that the crate's package has a copy.
const DIAGNOSTICS_PAGE: &str = include_str!("diagnostics.md");

/// Returns a SARIF log. `ran` is false if the command could not be carried out.
pub fn sarif(diagnostics: &[LocatedDiagnostic], ran: bool) -> Value {
    let codes: Vec<_> =
        diagnostics.iter().map(|diagnostic| diagnostic.code).collect::<BTreeSet<_>>().into_iter().collect();
    let rule = |code: &&str| {
        let row = DIAGNOSTICS_PAGE
            .lines()
            .find_map(|line| line.strip_prefix(&format!("| `{code}` | "))?.strip_suffix(" |"));
        let short = code.trim_start_matches("aee::").replace('_', " ");
        let full = json!({ "text": row.unwrap_or(code) });
        json!({ "id": code, "shortDescription": { "text": short }, "fullDescription": full, "help": full })
    };
    let result = |diagnostic: &LocatedDiagnostic| {
        let path = relative_path(&diagnostic.file);
        let scheme = if path.starts_with('/') { "file://" } else { "" };
        json!({
            "ruleId": diagnostic.code,
            "ruleIndex": codes.iter().position(|code| *code == diagnostic.code),
            "level": diagnostic.severity,
            // In a message, `[text](target)` would be a link.
            "message": { "text": full_message(diagnostic).replace("](", "\\](") },
            "locations": [{ "physicalLocation": {
                "artifactLocation": { "uri": format!("{scheme}{}", utf8_percent_encode(&path, URI_PATH_ESCAPES)) },
                "region": {
                    "startLine": diagnostic.line, "startColumn": diagnostic.column, "endLine": diagnostic.end_line, "endColumn": diagnostic.end_column,
                },
            } }],
        })
    };
    let rules: Vec<_> = codes.iter().map(rule).collect();
    json!({ "$schema": SCHEMA, "version": "2.1.0", "runs": [{
        "tool": { "driver": { "name": "aeepc", "version": env!("CARGO_PKG_VERSION"), "rules": rules } },
        "invocations": [{ "executionSuccessful": ran }],
        "columnKind": "unicodeCodePoints",
        "results": diagnostics.iter().map(result).collect::<Vec<_>>(),
    }] })
}

/// Returns the workflow command that annotates the diagnostic's lines.
pub fn github(diagnostic: &LocatedDiagnostic) -> String {
    let data = |text: &str| text.replace('%', "%25").replace('\n', "%0A");
    let property = |text: &str| data(&aee_plan::printable(text)).replace(':', "%3A").replace(',', "%2C");
    let LocatedDiagnostic { severity, line, end_line, column, end_column, .. } = diagnostic;
    // GitHub refuses columns on an annotation of several lines.
    let columns =
        if line == end_line { format!(",col={column},endColumn={end_column}") } else { String::new() };
    let file = property(&relative_path(&diagnostic.file));
    let title = property(diagnostic.code);
    let message = data(&full_message(diagnostic));
    format!("::{severity} file={file},line={line},endLine={end_line}{columns},title={title}::{message}")
}

fn full_message(diagnostic: &LocatedDiagnostic) -> String {
    terminal_safe(format!("{}\n{}", diagnostic.message, diagnostic.help).trim_end())
}

/// Makes a path relative to the current directory. A code host wants paths from the repository's top, which
/// is where CI runs.
fn relative_path(file: &str) -> String {
    let mut path = PathBuf::new();
    for part in Path::new(file).components().filter(|part| *part != Component::CurDir) {
        let climbs = part == Component::ParentDir && path.file_name().is_some();
        if climbs {
            path.pop();
        } else {
            path.push(part);
        }
    }
    let here = std::env::current_dir().unwrap_or_default();
    path.strip_prefix(here).unwrap_or(&path).to_string_lossy().into_owned()
}

//! Diagnostics for a code host: SARIF 2.1.0, and GitHub's workflow commands.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use aee_load::render::{Located, safe};

const SCHEMA: &str = "https://json.schemastore.org/sarif-2.1.0.json";
const IN_A_PATH: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_').remove(b'~');
/// Its table of codes is the one place that describes them.
const PAGE: &str = include_str!("../../docs/diagnostics.md");

pub fn sarif(diagnostics: &[Located], ran: bool) -> Value {
    let codes: Vec<_> = diagnostics.iter().map(|one| one.code).collect::<BTreeSet<_>>().into_iter().collect();
    let rule = |code: &&str| {
        let row =
            PAGE.lines().find_map(|line| line.strip_prefix(&format!("| `{code}` | "))?.strip_suffix(" |"));
        let (short, full) =
            (code.trim_start_matches("aee::").replace('_', " "), json!({ "text": row.unwrap_or(code) }));
        json!({ "id": code, "shortDescription": { "text": short }, "fullDescription": full, "help": full })
    };
    let result = |one: &Located| {
        let path = from_here(&one.file);
        let scheme = if path.starts_with('/') { "file://" } else { "" };
        json!({
            "ruleId": one.code,
            "ruleIndex": codes.iter().position(|code| *code == one.code),
            "level": one.severity,
            // In a message, `[text](target)` would be a link.
            "message": { "text": text(one).replace("](", "\\](") },
            "locations": [{ "physicalLocation": {
                "artifactLocation": { "uri": format!("{scheme}{}", utf8_percent_encode(&path, IN_A_PATH)) },
                "region": {
                    "startLine": one.line, "startColumn": one.column, "endLine": one.end_line, "endColumn": one.end_column,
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

pub fn github(one: &Located) -> String {
    let data = |text: &str| text.replace('%', "%25").replace('\n', "%0A");
    let property = |text: &str| data(&aee_plan::printable(text)).replace(':', "%3A").replace(',', "%2C");
    let Located { severity, line, end_line, column, end_column, .. } = one;
    // GitHub refuses columns on an annotation of several lines.
    let columns =
        if line == end_line { format!(",col={column},endColumn={end_column}") } else { String::new() };
    let (file, title, message) = (property(&from_here(&one.file)), property(one.code), data(&text(one)));
    format!("::{severity} file={file},line={line},endLine={end_line}{columns},title={title}::{message}")
}

fn text(one: &Located) -> String {
    safe(format!("{}\n{}", one.message, one.help).trim_end())
}

/// A code host wants paths from the repository's top, which is where CI runs.
fn from_here(file: &str) -> String {
    let mut path = PathBuf::new();
    for part in Path::new(file).components().filter(|part| *part != Component::CurDir) {
        let climbs = part == Component::ParentDir && path.file_name().is_some();
        if climbs { _ = path.pop() } else { path.push(part) }
    }
    let here = std::env::current_dir().unwrap_or_default();
    path.strip_prefix(here).unwrap_or(&path).to_string_lossy().into_owned()
}

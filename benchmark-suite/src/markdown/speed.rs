//! Renders the results of `speed` as Markdown.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::{Unfilled, escape, table};
use crate::circumstances::Circumstances;

/// The fields that a row may have, each with its heading and the factor that gives that unit.
const COLUMNS: [(&str, &str, f64); 9] = [
    ("median_ms", "Median, ms", 1.0),
    ("quartiles_ms", "Quartiles, ms", 1.0),
    ("used", "CPUs used", 1.0),
    ("ratio", "Ratio", 1.0),
    ("resident_kib", "Resident, MiB", 1.0 / 1024.0),
    ("proportional_kib", "Proportional, MiB", 1.0 / 1024.0),
    ("peak_kib", "Peak, MiB", 1.0 / 1024.0),
    ("seconds", "Seconds", 1.0),
    ("failed", "Failure", 1.0),
];

type Row = BTreeMap<String, Value>;

/// One key gives that table. Several give a row for each, with its first subject's time and the others' ratios.
pub fn render(document: &Value, words: &[&str]) -> Result<String, Unfilled> {
    let field = |key: &str| document.get(key).ok_or_else(|| Unfilled::Missing(key.to_owned()));
    if words == ["circumstances"] {
        let peers = Vec::<Row>::deserialize(field("sandboxes")?)?;
        let named =
            |peer: &Row| Some(format!("{} {}", peer.get("name")?.as_str()?, peer.get("version")?.as_str()?));
        let versions = Vec::from_iter(peers.iter().filter_map(named)).join(", ");
        let circumstances = Circumstances::deserialize(field("circumstances")?)?;
        return Ok(escape(&format!("{circumstances}. The sandboxes were {versions}.")) + "\n");
    }
    let titled = |key: &&str| {
        let title = field("titles")?
            .get(key)
            .and_then(Value::as_str)
            .ok_or_else(|| Unfilled::Missing((*key).to_owned()))?;
        Ok((title, Vec::<Row>::deserialize(field(key)?)?))
    };
    match words.iter().map(titled).collect::<Result<Vec<_>, Unfilled>>()?.as_slice() {
        [(title, rows)] => Ok(whole(title, rows)),
        several => Ok(ratios(several)),
    }
}

fn whole(title: &str, rows: &[Row]) -> String {
    let columns = Vec::from_iter(
        COLUMNS.into_iter().filter(|(field, ..)| rows.iter().any(|row| row.contains_key(*field))),
    );
    let head = [title]
        .into_iter()
        .chain(columns.iter().map(|(_, heading, _)| *heading))
        .map(str::to_owned)
        .collect();
    let line = |row: &Row| {
        let cells = columns.iter().map(|(field, _, factor)| cell(row.get(*field), *factor));
        [name(row)].into_iter().chain(cells).collect()
    };
    table([head].into_iter().chain(rows.iter().map(line)))
}

fn ratios(tables: &[(&str, Vec<Row>)]) -> String {
    let mut subjects = Vec::new();
    for subject in tables.iter().flat_map(|(_, rows)| rows.iter().skip(1)).map(name) {
        if !subjects.contains(&subject) {
            subjects.push(subject);
        }
    }
    let baseline = tables.first().and_then(|(_, rows)| rows.first()).map(name).unwrap_or_default();
    let head = [format!("Times {baseline}"), format!("{baseline}, ms")]
        .into_iter()
        .chain(subjects.clone())
        .collect();
    let line = |(title, rows): &(&str, Vec<Row>)| {
        let ratio = |subject: &String| match rows.iter().find(|row| name(row) == *subject) {
            Some(row) if row.contains_key("failed") => "failed".to_owned(),
            row => cell(row.and_then(|row| row.get("ratio")), 1.0),
        };
        let time = cell(rows.first().and_then(|row| row.get("median_ms")), 1.0);
        [(*title).to_owned(), time].into_iter().chain(subjects.iter().map(ratio)).collect()
    };
    table([head].into_iter().chain(tables.iter().map(line)))
}

fn name(row: &Row) -> String {
    cell(row.get("name").or(row.get("limit")), 1.0)
}

/// Writes a number with three significant digits, or as a whole number if it has more.
fn cell(value: Option<&Value>, factor: f64) -> String {
    match value {
        Some(Value::String(text)) => text.clone(),
        Some(Value::Array(ends)) => {
            Vec::from_iter(ends.iter().map(|end| cell(Some(end), factor))).join(" to ")
        }
        Some(Value::Number(number)) => {
            let number = number.as_f64().unwrap_or_default() * factor;
            let decimals = (2.0 - number.log10().floor()).clamp(0.0, 3.0) as usize;
            format!("{number:.decimals$}")
        }
        _ => String::new(),
    }
}

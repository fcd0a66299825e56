//! Implements `aee-shim labels`, which lists the files that carry a label to later runs, or takes a label off them.

use std::io;
use std::path::{Path, PathBuf};

use aee_files::{StoreDirectories, marks};
use aee_output::{SafeJson, say};
use aee_plan::{Labels, printable, spell_labels};
use serde_json::json;
use walkdir::WalkDir;

use crate::arguments::LabelsArgs;
use crate::report;

pub fn labels(LabelsArgs { paths, clear, format }: LabelsArgs) -> u8 {
    let mut found = Vec::new();
    let mut is_complete = true;
    let tops = if paths.is_empty() { workspace_and_caches() } else { paths };
    for entry in tops.iter().flat_map(|top| WalkDir::new(top).sort_by_file_name()) {
        let visited = entry.map_err(io::Error::other).and_then(|entry| {
            let labels = if entry.file_type().is_file() {
                visit(entry.path(), clear.as_deref())
            } else {
                Ok(Labels::new())
            };
            let named = |error: io::Error| io::Error::other(format!("{}: {error}", entry.path().display()));
            Ok((labels.map_err(named)?, entry.path().to_string_lossy().into_owned()))
        });
        match visited {
            Ok((labels, _)) if labels.is_empty() => {}
            Ok(file) => found.push(file),
            Err(error) => {
                say(error.to_string());
                is_complete = false;
            }
        }
    }
    let human = match &clear {
        Some(label) => printable(&format!("files that no longer carry {label}: {}", found.len())) + "\n",
        None => String::from_iter(
            found.iter().map(|(labels, path)| printable(&format!("{}  {path}", spell_labels(labels))) + "\n"),
        ),
    };
    let files = Vec::from_iter(found.iter().map(|(labels, path)| json!({ "path": path, "labels": labels })));
    report(format, human, SafeJson::line(&json!({ "ok": is_complete, "files": files })), is_complete)
}

/// Returns the current directory, and the directory of its caches if it has any.
fn workspace_and_caches() -> Vec<PathBuf> {
    let caches = std::env::current_dir()
        .map(|here| StoreDirectories::new(&here, &aee_supervisor::home()).own_caches());
    [PathBuf::from(".")].into_iter().chain(caches.ok().filter(|caches| caches.exists())).collect()
}

/// Returns the file's labels or, if one is to be cleared, that one if the file had it.
fn visit(path: &Path, clear: Option<&str>) -> io::Result<Labels> {
    let mut labels = marks::read(path)?;
    if let Some(cleared) = clear {
        labels.retain(|label| label == cleared);
        labels.iter().try_for_each(|label| marks::remove(path, label))?;
    }
    Ok(labels)
}

//! Implements the commands on copy-on-write layers. Each prints its result and returns the exit status.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use aee_cli::Format;
use aee_control::{Client, Directory, Reply, Request, SandboxState};
use aee_layers::{Applied, Change, ChangeKind, ChangeList, Patch, Store};
use aee_output::SafeJson;
use aee_output::say;
use aee_plan::printable;
use aee_supervisor::home;
use serde_json::{Value, json};

use crate::arguments::{LabelArgs, NameArgs};
use crate::{conclude, control, report};

const MAX_REFUSALS_SHOWN: usize = 50;

fn store() -> Store {
    Store::new(&home())
}

/// Returns a connection to the sandbox of this name, if it is running. It holds its layer's lock, so it is the
/// one to take snapshots. One that runs with no layer leaves a layer of its name to us.
fn running_on(name: &str) -> Option<Client> {
    let directory = Directory::open(&home()).ok()?;
    let status = control::status(&directory, name)?;
    let is_ours = !status.copy_on_write && status.state != SandboxState::Silent && store().has(name);
    (!is_ours).then(|| Client::connect(&directory, name).ok()).flatten()
}

pub fn snapshot(LabelArgs { layer: layer @ NameArgs { name, format }, label }: &LabelArgs) -> u8 {
    if running_on(name).is_some() {
        return control::order(layer, Request::Snapshot { label: label.clone() });
    }
    conclude(*format, store().snapshot(name, label).map(|()| format!("{name}: saved as {label}")))
}

pub fn rollback(LabelArgs { layer: layer @ NameArgs { name, format }, label }: &LabelArgs) -> u8 {
    if running_on(name).is_some() {
        return control::order(layer, Request::Rollback { label: label.clone() });
    }
    conclude(*format, store().rollback(name, label).map(|()| format!("{name}: back at {label}")))
}

pub fn fork(layer @ NameArgs { name, format }: &NameArgs, new: &str) -> u8 {
    if running_on(name).is_some() {
        return control::order(layer, Request::Fork { name: new.to_owned() });
    }
    conclude(*format, store().fork(name, new).map(|()| format!("{new}: forked from {name}")))
}

pub fn discard(NameArgs { name, format }: &NameArgs) -> u8 {
    conclude(*format, store().discard(name).map(|()| format!("{name}: discarded")))
}

pub fn undo(NameArgs { name, format }: &NameArgs) -> u8 {
    let summarise = |left: Vec<(PathBuf, Option<PathBuf>)>| {
        for (path, old) in &left {
            let old =
                old.as_ref().map(|old| format!("; what it was before the apply is at {}", old.display()));
            say(format!(
                "{} has changed on the host since, and is left as it is{}",
                path.display(),
                old.unwrap_or_default()
            ));
        }
        format!("{name}: the apply was taken back")
    };
    conclude(*format, store().undo(name).map(summarise))
}

pub fn changes(NameArgs { name, format }: &NameArgs, as_patch: bool) -> u8 {
    let captured = running_on(name).map(|mut client| client.ask(&Request::Capture, control::WORK_TIMEOUT));
    let list = match captured.transpose() {
        Err(error) => return conclude(*format, Err(error)),
        Ok(Some(Reply { error: Some(error), .. })) => return conclude(*format, Err(io::Error::other(error))),
        Ok(captured) => match store().changes(name, captured.is_some()) {
            Ok(list) => list,
            Err(error) => return conclude(*format, Err(error)),
        },
    };
    if as_patch {
        return show_patch(list, *format).unwrap_or_else(|error| conclude(*format, Err(error)));
    }
    let changes = list.into_changes();
    let line = |change: &Change| {
        let refusal = change.refusal.as_ref().map(|why| format!("  (refused: {why})")).unwrap_or_default();
        printable(&format!("{:8} {}{refusal}", word(change), path(change))) + "\n"
    };
    let json = json!({ "ok": true, "changes": Vec::from_iter(changes.iter().map(as_json)) });
    report(*format, changes.iter().map(line).collect::<String>(), SafeJson::line(&json), true)
}

/// Prints the changes as a patch. It is exact in a file or a pipe, and escaped on a terminal.
fn show_patch(list: ChangeList, format: Format) -> io::Result<u8> {
    let Patch { text, not_text } = list.patch(format == Format::Json)?;
    let is_named = |change: &&Change| change.refusal.is_some() && !change.is_refused_with_its_repository();
    let left_out = Vec::from_iter(list.changes.iter().filter(is_named).chain(not_text));
    for change in left_out.iter().take(MAX_REFUSALS_SHOWN) {
        say(format!("left out {}: {}", path(change), change.refusal.as_deref().unwrap_or("it is not text")));
    }
    if left_out.len() > MAX_REFUSALS_SHOWN {
        say(format!("and {} more", left_out.len() - MAX_REFUSALS_SHOWN));
    }
    let changes = Vec::from_iter(list.changes.iter().map(as_json));
    let left_out = Vec::from_iter(left_out.into_iter().map(path));
    // The layers are let go before a reader can keep us waiting.
    drop(list);
    if format != Format::Json && !io::stdout().is_terminal() {
        return match io::stdout().write_all(&text).and_then(|()| io::stdout().flush()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error),
            _ => Ok(0),
        };
    }
    let patch = String::from_utf8_lossy(&text);
    let shown = |line: &str| Vec::from_iter(line.split('\t').map(printable)).join("\t") + "\n";
    let json = json!({ "ok": true, "changes": changes, "patch": patch, "left_out": left_out });
    Ok(report(
        format,
        String::from_iter(patch.split_terminator('\n').map(shown)),
        SafeJson::line(&json),
        true,
    ))
}

pub fn apply(NameArgs { name, format }: &NameArgs, skip_refused: bool) -> u8 {
    let Applied { count, mut refused, overtaken, resumed } = match store().apply(name, skip_refused) {
        Ok(applied) => applied,
        Err(error) => return conclude(*format, Err(error)),
    };
    // The causes come first, and then what is refused for their sake.
    refused.sort_by_key(Change::is_refused_with_its_repository);
    for change in refused.iter().take(MAX_REFUSALS_SHOWN) {
        say(format!("refused {}: {}", path(change), change.refusal.as_deref().unwrap_or_default()));
    }
    if refused.len() > MAX_REFUSALS_SHOWN {
        say(format!(
            "and {} more, which `aee-shim changes {name}` lists",
            refused.len() - MAX_REFUSALS_SHOWN
        ));
    }
    for path in &overtaken {
        say(format!("refused {}: changed on the host during the apply", path.display()));
    }
    let has_begun = refused.is_empty() || skip_refused;
    if !has_begun {
        say(format!(
            "nothing was applied, and the layer is kept; to make the other changes, run: aee-shim apply {name} --skip-refused"
        ));
    }
    let ok = has_begun && overtaken.is_empty();
    let human = match (has_begun, refused.len() + overtaken.len()) {
        (false, _) => String::new(),
        (_, 0) if resumed => format!("{name}: finished the interrupted apply (changes: {count})\n"),
        (_, 0) => format!("{name}: applied (changes: {count})\n"),
        (_, kept) => format!("{name}: applied in part (changes: {count}, kept in the layer: {kept})\n"),
    };
    let json = json!({ "ok": ok, "applied": count, "overtaken": Vec::from_iter(overtaken.iter().map(|path| path.to_string_lossy())), "refused": Vec::from_iter(refused.iter().map(as_json)) });
    report(*format, human, SafeJson::line(&json), ok)
}

fn word(change: &Change) -> &'static str {
    match change.kind() {
        ChangeKind::Added => "added",
        ChangeKind::Modified => "modified",
        ChangeKind::Deleted => "deleted",
    }
}

fn path(change: &Change) -> String {
    format!("{}{}", change.path.display(), if change.file_type() == "directory" { "/" } else { "" })
}

fn as_json(change: &Change) -> Value {
    json!({ "path": change.path.to_string_lossy(), "change": word(change), "type": change.file_type(), "refused": change.refusal })
}

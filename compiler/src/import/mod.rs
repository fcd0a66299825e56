//! Converts other tools' settings to a policy.
//!
//! What cannot be expressed exactly is expressed more narrowly, or left out. Either way it is listed as a
//! loss, and so is each place where the result permits more than its source.

mod agent;
mod agentbound;
mod claude;
mod codex;
mod commands;
mod document;
mod fence;
mod files;
mod globs;
mod opensandbox;
mod openshell;
mod paths;
mod seccomp;
mod srt;

use std::collections::HashSet;
use std::path::Path;

use aee_plan::Architecture;
use clap::ValueEnum;

use self::document::{Node, Syntax};
use self::files::Files;
use crate::losses::{LossKind, Losses};
use aee_draft::{Draft, is_valid};

pub const MAX_BYTES: usize = 4 << 20;

// The value of `--from`.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Tool {
    /// An OpenShell or NemoClaw policy, or a preset
    #[value(alias = "nemoclaw")]
    Openshell,
    /// OpenSandbox's egress rules
    Opensandbox,
    /// The settings of srt or of Fence
    #[value(alias = "fence")]
    Srt,
    /// A Docker or OCI seccomp profile
    Seccomp,
    /// An AgentBound manifest
    Agentbound,
    /// Claude Code's settings.json
    #[value(alias = "claude-code")]
    Claude,
    /// Codex's config.toml
    Codex,
}

/// Why a file cannot be imported, and the line at fault.
#[derive(Debug, thiserror::Error)]
#[error("{line}: {message}")]
pub struct Malformed {
    pub line: usize,
    pub message: String,
}

type Result<T> = std::result::Result<T, Malformed>;

fn malformed<T>(line: usize, message: impl Into<String>) -> Result<T> {
    Err(Malformed { line, message: message.into() })
}

/// An import in progress: the policy so far, and its losses.
struct Import {
    draft: Draft,
    losses: Losses,
    files: Files,
    /// The statements that `rule` has written, so that none is written twice.
    written: HashSet<String>,
}

/// Converts `bytes`, the contents of `file`, and returns a policy that compiles, with its losses. A file that
/// this one is layered on, such as the one in Fence's `extends`, is read from the disk.
pub fn convert(
    tool: Tool,
    file: &Path,
    bytes: &[u8],
    architecture: Architecture,
) -> Result<(String, Losses)> {
    let mut draft = Draft::new("aee 1\n".to_owned());
    let name = aee_load::base_name(file);
    draft.comment(&format!(
        "Imported from {name}. `aeepc check` and `aeepc exposure` show where data can go."
    ));
    draft.paragraph();
    let mut import =
        Import { draft, losses: Losses::default(), files: Files::default(), written: HashSet::new() };
    match read(tool, file, bytes, architecture, &mut import) {
        Ok(text) => Ok((text, import.losses)),
        Err(error) => Err(import.files.relocate(error)),
    }
}

/// Runs the tool's importer, and returns the policy's text.
fn read(
    tool: Tool,
    file: &Path,
    bytes: &[u8],
    architecture: Architecture,
    import: &mut Import,
) -> Result<String> {
    let has_yaml_ending = file.extension().is_some_and(|ending| ending == "yaml" || ending == "yml");
    let syntax = match tool {
        Tool::Codex => Syntax::Toml,
        Tool::Openshell => Syntax::Yaml,
        _ if has_yaml_ending => Syntax::Yaml,
        _ => Syntax::Json,
    };
    let own = import.files.parse(file, bytes, syntax, 1)?;
    let top = match tool {
        Tool::Srt => fence::with_bases(own, file, import)?,
        Tool::Codex => codex::with_base(own, file, import)?,
        _ => own,
    };
    match tool {
        Tool::Openshell => openshell::read(&top, import),
        Tool::Opensandbox => opensandbox::read(&top, import),
        Tool::Srt => srt::read(&top, import),
        Tool::Seccomp => seccomp::read(&top, architecture, import),
        Tool::Agentbound => agentbound::read(&top, import),
        Tool::Claude => claude::read(&top, file, import),
        Tool::Codex => codex::read(&top, file, import),
    }?;
    import.report_unread(&top);

    let text = import.draft.finish();
    let compiled = aee_load::compile_text(&text, architecture);
    match compiled.diagnostics.iter().find(|one| one.is_error()) {
        Some(error) => malformed(top.line, format!("this makes no valid policy: {}", error.message)),
        None => Ok(text),
    }
}

impl Import {
    /// Records that something on the source's `line` is left out, or is narrower in the result.
    fn not_carried(&mut self, line: usize, message: impl Into<String>) {
        self.losses.add(self.files.locate(line), LossKind::NotCarried, message.into());
    }

    /// Records that the result permits more than the source's `line` does.
    fn permits_more(&mut self, line: usize, message: impl Into<String>) {
        self.losses.add(self.files.locate(line), LossKind::PermitsMore, message.into());
    }

    /// Records each key under `node` that no importer has read.
    fn report_unread(&mut self, node: &Node) {
        node.report_unread(&mut |line, key| {
            self.permits_more(line, format!("`{key}` is not known, so any restriction in it is lost"))
        });
    }

    /// Passes over each of `keys` in `node`, and records those that are set as not carried.
    fn dismiss_keys(&mut self, node: &Node, keys: &[&str]) -> Result<()> {
        for key in keys {
            if let Some(line) = node.dismiss(key)? {
                self.not_carried(line, format!("`{key}`"));
            }
        }
        Ok(())
    }

    /// Starts a paragraph with a comment.
    fn section(&mut self, comment: &str) {
        self.draft.paragraph();
        self.draft.comment(comment);
    }

    /// Writes a statement that comes from the source's `line`, unless it is there already. If it is not
    /// valid, it is recorded as a loss.
    fn rule(&mut self, line: usize, statement: String) {
        match (is_valid(&statement), statement.starts_with("deny") || statement.starts_with("ask command")) {
            (true, _) if self.written.insert(statement.clone()) => self.draft.rule(statement),
            (true, _) => {}
            (false, true) => {
                self.permits_more(line, format!("this cannot be written as a rule: {statement}"))
            }
            (false, false) => {
                self.not_carried(line, format!("this cannot be written as a rule: {statement}"))
            }
        }
    }

    /// Adds `std.base`, for a source that says nothing about files.
    fn use_base(&mut self, line: usize) {
        self.draft.rule("use std.base".to_owned());
        self.draft.offer("allow write, exec \".\"".to_owned(), "if the command works in this project");
        self.permits_more(line, "the source names no files, so `use std.base` gives system programs, a private /tmp and home, and the usual variables");
    }
}

/// Returns `start` and then the items, separated by commas. An empty list gives an empty string.
fn comma_list(start: &str, list: impl IntoIterator<Item = String>) -> String {
    list.into_iter()
        .reduce(|all, one| format!("{all}, {one}"))
        .map_or_else(String::new, |all| format!("{start}{all}"))
}

//! Implements `allow`: adds statements to a running sandbox's policy, for the run or for good.
//!
//! An addition is a reload with more statements, so `--within` and every other check on a reload bind it.

use std::io;
use std::path::PathBuf;

use aee_audit::{Action, ControlActivity, Decision};
use aee_control::Reply;
use aee_plan::Plan;

use super::Session;
use super::reload::ReloadError;

/// The statements that can be added. The others take effect only at a launch.
const FIRST_WORDS: [&str; 6] = ["allow", "deny", "ask", "route", "limit", "use"];

#[derive(Debug, thiserror::Error)]
pub(super) enum AdditionError {
    #[error(
        "a rule is one line that starts with `allow`, `deny`, `ask`, `route` or `limit`, as in: allow connect \"db.example:5432\""
    )]
    NotARule,
    #[error(transparent)]
    Reload(#[from] ReloadError),
    #[error("it cannot be saved: {0}")]
    NoFile(io::Error),
    #[error("a new policy file cannot leave out what is in force; save this with it: {0}")]
    UnsavedUse(String),
    #[error("it holds for this run, and could not be saved: {0}")]
    NotSaved(io::Error),
}

/// A plan with more statements than the one in force.
pub(super) struct Extended {
    pub plan: Plan,
    files: Vec<PathBuf>,
    statements: Vec<String>,
}

impl Session<'_> {
    pub(super) fn allow(&mut self, rule: &str, saves: bool) -> Reply {
        let mut diagnostics = String::new();
        let statements =
            Vec::from_iter(rule.lines().map(str::trim).filter(|line| !line.is_empty()).map(str::to_owned));
        let reply = Reply::from(self.add(&statements, saves, &mut diagnostics));
        Reply { diagnostics, ..reply }
    }

    /// Puts the statements in force and, if asked, in the policy's file. Returns what was done.
    pub(super) fn add(
        &mut self,
        statements: &[String],
        saves: bool,
        diagnostics: &mut String,
    ) -> Result<String, AdditionError> {
        let added = self.try_to_add(statements, saves, diagnostics);
        let (action, message) = match &added {
            Ok(done) => (Action::Allowed, done.clone()),
            Err(why) => (Action::Denied, why.to_string()),
        };
        let decision = Decision { action, request: statements.join("; "), rule: None, message: &message };
        self.run.audit.control(ControlActivity::Reload, &decision, None);
        added
    }

    fn try_to_add(
        &mut self,
        wanted: &[String],
        saves: bool,
        diagnostics: &mut String,
    ) -> Result<String, AdditionError> {
        let Extended { plan, mut files, statements } = self.extend(wanted, diagnostics)?;
        // The file is made read-only inside before it is written, so the sandbox never has a hand in it.
        let file = saves
            .then(|| self.with_source(|source| source.file_to_save()).flatten())
            .transpose()
            .map_err(AdditionError::NoFile)?;
        // Once a file names the modules, no added `use` can amend them.
        let is_left_out = |known: &&String| known.starts_with("use") && !statements.contains(known);
        if file.as_ref().is_some_and(|file| !file.exists())
            && let Some(unsaved) = self.policy.added.iter().find(is_left_out)
        {
            return Err(AdditionError::UnsavedUse(unsaved.clone()));
        }
        files.extend(file.clone());
        self.replace_plan(plan, &files, diagnostics)?;
        self.run.audit.denials.forget(&wanted.join("\n"));
        self.policy.added.retain(|known| !statements.contains(known));
        self.policy.added.extend_from_slice(&statements);
        let added =
            Vec::from_iter(statements.iter().map(|statement| self.describe_added(statement))).join("; ");
        let Some(file) = file else { return Ok(format!("added for this run: {added}")) };
        let place =
            self.with_source(|source| source.save(&statements)).flatten().map_err(AdditionError::NotSaved)?;
        self.policy.sources.adopt(&file);
        self.policy.added.retain(|known| !statements.contains(known));
        Ok(format!("added, and saved to {place}: {added}"))
    }

    /// Returns the statement, with a warning if a deny makes it pointless.
    fn describe_added(&self, statement: &str) -> String {
        let added = &self.policy.added;
        match self.with_source(|source| source.overruling_deny(added, statement)) {
            Ok(Some(deny)) => format!(
                "{statement}, but the deny at {deny} beats it; remove that deny, or lift a module's with `use MODULE except`"
            ),
            Ok(None) | Err(_) => statement.to_owned(),
        }
    }

    /// Compiles the policy with `statements` too.
    pub(super) fn extend(
        &self,
        statements: &[String],
        diagnostics: &mut String,
    ) -> Result<Extended, AdditionError> {
        let is_a_rule =
            |line: &String| line.split_whitespace().next().is_some_and(|word| FIRST_WORDS.contains(&word));
        if statements.is_empty() || !statements.iter().all(is_a_rule) {
            return Err(AdditionError::NotARule);
        }
        let read = |statements: Vec<String>, diagnostics: &mut String| {
            let known = self.policy.added.iter().filter(|known| !statements.contains(known));
            let (plan, files) =
                self.read_policy(&Vec::from_iter(known.chain(&statements).cloned()), None, diagnostics)?;
            Ok(Extended { plan, files, statements })
        };
        read(statements.to_vec(), diagnostics).or_else(|error: AdditionError| {
            // A denial's hint says `trusted` for the checker's sake, and a ceiling may permit the rule only
            // without it.
            let plain =
                statements.iter().map(|line| line.strip_suffix(" trusted").unwrap_or(line).to_owned());
            let extended = read(plain.collect(), &mut String::new()).map_err(|_| error)?;
            diagnostics.clear();
            Ok(extended)
        })
    }
}

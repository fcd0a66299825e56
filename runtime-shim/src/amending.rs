//! Reads a running sandbox's policy again with the statements that `allow` adds, and saves those to its file.
//!
//! A deny beats any allow, so a built-in module's deny is lifted by `use MODULE except ...`. Such a statement
//! takes the place of the module that `-p` named.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use aee_lang::{Effect, Evaluator};
use aee_load::{Launch, load_with};
use aee_supervisor::{PolicySource, Reloaded};

use crate::loading::Loader;

/// A policy that is only built-in modules is saved to this file in the workspace.
const NEW_FILE: &str = "policy.aee";
/// Added statements are shown as lines of a file with this name.
const ADDED: &str = "added";
/// This name stands for whatever a wildcard matches, when a statement is tried against the denies.
const ANY_NAME: &str = "any-name";
const HEADER: &str = "aee 1\n";

pub struct RunningPolicy {
    loader: Loader,
    /// These are the `-p` arguments, until `save` makes a file that takes their place.
    policies: Mutex<Vec<PathBuf>>,
}

fn module_name(path: &Path) -> Option<&str> {
    path.to_str().filter(|name| aee_lang::File::built_in(name).is_some())
}

impl RunningPolicy {
    pub fn new(loader: Loader) -> Self {
        let policies =
            if loader.policies.is_empty() { vec!["std.agent".into()] } else { loader.policies.clone() };
        Self { loader, policies: Mutex::new(policies) }
    }

    fn policies(&self) -> Vec<PathBuf> {
        self.policies.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn load(&self, added: &[String]) -> Result<Launch, Box<dyn std::error::Error + Send + Sync>> {
        let mut policies = self.policies();
        if let Some(pipe) = policies
            .iter()
            .chain(&self.loader.within)
            .find(|path| path.exists() && !path.is_file() && !path.is_dir())
        {
            return Err(format!("{} is not a file that can be read again", pipe.display()).into());
        }
        let (uses, rules) = merge_uses(&policies, added)?;
        policies.retain(|path| !uses.iter().any(|(module, _)| module_name(path) == Some(module)));
        let text = source_text(&uses, &rules);
        let added = (!added.is_empty()).then(|| aee_lang::File {
            id: ADDED.to_owned(),
            name: ADDED.to_owned(),
            bytes: text.into_bytes(),
        });
        let direct = aee_lang::File::built_in("std.direct").filter(|_| self.loader.direct);
        Ok(self.loader.hold_within_ceiling(load_with(&policies, direct.into_iter().chain(added))?)?)
    }

    /// Returns the policy's own file, which is the last source that `-p` named.
    fn own_file(&self) -> Option<PathBuf> {
        let is_source = |path: &PathBuf| {
            module_name(path).is_none() && path.is_file() && path.extension().is_none_or(|end| end != "json")
        };
        self.policies().into_iter().rfind(is_source)
    }
}

impl PolicySource for RunningPolicy {
    fn read(&self, added: &[String]) -> Reloaded {
        match self.load(added) {
            Ok(launch) => Reloaded { plan: Ok((launch.plan, launch.controls)), diagnostics: launch.warnings },
            Err(error) => {
                let diagnostics = error.downcast_ref().map_or("", aee_load::LoadError::rendered).to_owned();
                Reloaded { diagnostics, plan: Err(error) }
            }
        }
    }

    fn overruling_deny(&self, added: &[String], statement: &str) -> Option<String> {
        // Without `with` and `trusted`, which follow its last string, an allow is spelled as a request is.
        let (phrase, _) = statement.strip_prefix("allow ")?.rsplit_once('"')?;
        let phrase = phrase.replace("/**", &format!("/{ANY_NAME}/{ANY_NAME}")).replace('*', ANY_NAME) + "\"";
        let requests = aee_lang::request(&aee_lang::Source::new(ADDED, &phrase)).ok()?;
        let policy = self.load(added).ok()?.policy?;
        let evaluator = Evaluator::new(&policy, aee_load::places(self.loader.workspace.as_deref()).ok()?);
        let decisions = requests.iter().map(|request| evaluator.decide(request));
        let denials = decisions.filter(|decision| decision.effect == Effect::Deny && !decision.varies);
        let deny =
            denials.flat_map(|denial| denial.rules).find(|rule| rule.effect == Effect::Deny && !rule.asks)?;
        Some(policy.location(&deny.origin))
    }

    fn file_to_save(&self) -> io::Result<PathBuf> {
        if let Some(file) = self.own_file() {
            return std::path::absolute(file);
        } else if self.policies().iter().any(|path| module_name(path).is_none()) {
            return Err(io::Error::other(
                "the policy is a built plan; add the rule to its source, and build it again",
            ));
        }
        let file = aee_supervisor::workspace(self.loader.workspace.as_deref())
            .map_err(io::Error::other)?
            .join(NEW_FILE);
        match file.symlink_metadata() {
            Ok(_) => Err(io::Error::other(format!(
                "this run does not use the {NEW_FILE} in its workspace; start it with -p {NEW_FILE}"
            ))),
            Err(_) => Ok(file),
        }
    }

    fn save(&self, statements: &[String]) -> io::Result<String> {
        let (policies, file) = (self.policies(), self.file_to_save()?);
        let (mut uses, rules) = merge_uses(&policies, statements)?;
        if let Some(own) = self.own_file() {
            if let Some((module, _)) = uses.first() {
                return Err(io::Error::other(format!(
                    "write its `use` in {}, and leave out -p {module}",
                    own.display()
                )));
            }
            return append(&file, &rules).map(|()| own.display().to_string());
        }
        for module in policies.iter().filter_map(|path| module_name(path)) {
            if !uses.iter().any(|(known, _)| known == module) {
                uses.push((module.to_owned(), String::new()));
            }
        }
        File::create_new(&file)?.write_all(source_text(&uses, &rules).as_bytes())?;
        *self.policies.lock().unwrap_or_else(PoisonError::into_inner) = vec![file];
        Ok(format!("a new {NEW_FILE} (from now on, run with -p {NEW_FILE})"))
    }
}

/// Each module, with all that follows its name in a `use`.
type Uses = Vec<(String, String)>;

/// Parts the statements into one `use` for each module that they amend, and the rest.
fn merge_uses<'a>(policies: &[PathBuf], statements: &'a [String]) -> io::Result<(Uses, Vec<&'a str>)> {
    let (mut uses, mut rules) = (Uses::new(), Vec::new());
    for statement in statements {
        let mut words = statement.split_whitespace();
        if words.next() != Some("use") {
            rules.push(statement.as_str());
            continue;
        }
        let module =
            words.next().filter(|module| policies.iter().any(|path| module_name(path) == Some(module)));
        let amended = module
            .filter(|_| words.next() == Some("except"))
            .and_then(|module| Some((module, statement.split_once(module)?.1)));
        let (module, exceptions) = amended.ok_or_else(|| {
            io::Error::other("`use` adds only an `except` to a module that -p named; change the policy's file, and then `reload`")
        })?;
        match uses.iter_mut().find(|(known, _)| known == module) {
            Some((_, known)) => *known += &format!("\n {exceptions}"),
            None => uses.push((module.to_owned(), exceptions.to_owned())),
        }
    }
    Ok((uses, rules))
}

fn source_text(uses: &Uses, rules: &[&str]) -> String {
    let uses = String::from_iter(uses.iter().map(|(module, rest)| format!("use {module}{rest}\n")));
    let parts = [HEADER.to_owned(), uses, rules.iter().map(|rule| format!("{rule}\n")).collect()];
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("\n")
}

/// Adds lines to a file in place, so that it stays the file that the launch read. They end as its own lines do.
/// A line that it has already is left out.
fn append(file: &Path, lines: &[&str]) -> io::Result<()> {
    let text = std::fs::read_to_string(file)?;
    let lines =
        Vec::from_iter(lines.iter().copied().filter(|line| !text.lines().any(|known| known == *line)));
    if lines.is_empty() {
        return Ok(());
    }
    let end = if text.contains("\r\n") { "\r\n" } else { "\n" };
    let start = if text.ends_with('\n') { "" } else { end };
    File::options().append(true).open(file)?.write_all(format!("{start}{}{end}", lines.join(end)).as_bytes())
}

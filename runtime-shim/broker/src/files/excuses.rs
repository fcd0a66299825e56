//! Excuses the writes that a rule lets pass by its own words: `unless new`, `harmless` or `committed`, and
//! `if harmful`.
//!
//! A write passes only if every rule that denies it also excuses it.

use std::path::{Path, PathBuf};

use aee_files::{Author, Denial, FileId, GitFile, SettingsHistory, Surroundings, facts, is_sample_hook};
use aee_history::EntryKind;
use aee_plan::{Access, Effect, Unless};
use foldhash::HashMap;
use rustix::fs::{CWD, FileType};
use rustix::io::Errno;

use super::decide::{Decider, EarlyExit};
use super::paths::ResolvedPath;
use crate::lock;
use crate::procfs::read_thread_file;
use crate::questions::Question;

const NO_COPY: &str = "git has no copy of what is in it";
const NOT_COMMITTED: &str = "no commit that was made outside a sandbox has that content there";

/// What the sandbox has made in this run.
#[derive(Default)]
pub struct Creations {
    /// Directories, sockets, and the locks of protected files.
    pub files: foldhash::HashSet<FileId>,
    /// The paths where a directory of the user's was, and whether each was moved away with its contents. A
    /// directory that is made there is not new to the user.
    pub former: HashMap<PathBuf, bool>,
    /// The changes of git's settings, by git directory.
    settings: HashMap<PathBuf, SettingsHistory>,
}

/// What a call would do at a denied name.
#[derive(Clone, Copy)]
pub enum FileChange<'a> {
    Content(EntryKind, &'a [u8]),
    Removal,
    /// The file leaves the name, and is kept under another.
    Departure,
    NewDirectory,
    Attributes,
}

/// Whether a rule lets a change pass that it would otherwise deny.
enum Excuse {
    Granted,
    /// The denial stands. This holds the reason, where the path alone does not make it plain.
    Refused(Option<String>),
}

impl Decider<'_> {
    /// Returns whether the sandbox made the directory, where the user had none.
    pub fn is_fresh(&self, directory: &Path) -> bool {
        let moving = self.moving.borrow();
        let moved = moving.as_ref().and_then(|(new, old)| Some(old.join(directory.strip_prefix(new).ok()?)));
        let path = moved.as_deref().unwrap_or(directory);
        let real = self.files.landlock_only.as_ref().map(|root| root.table.real(path));
        let Ok(found) = facts(CWD, real.as_deref().unwrap_or(path)) else { return false };
        let made = lock(&self.files.creations);
        let was_users = |above| made.former.get(above).is_some_and(|whole| *whole || above == directory);
        made.files.contains(&found.id) && !directory.ancestors().any(was_users)
    }

    /// Returns whether the name that the rule matches is in a directory that the sandbox made.
    pub fn is_in_a_new_directory(&self, denial: &Denial<'_>, path: &Path) -> bool {
        path.ancestors().nth(denial.below + 1).is_some_and(|holder| self.is_fresh(holder))
    }

    fn is_of_a_new_repository(&self, denial: &Denial<'_>, path: &Path) -> bool {
        denial.rule.spares(Unless::Harmless)
            && denial.name == path
            && if path.ends_with(".git") && path.is_dir() {
                self.is_fresh(path)
            } else {
                self.is_in_a_new_directory(denial, path)
            }
    }

    /// Returns whether this is Husky, which writes its scripts again unchanged at each install.
    pub fn is_rewritten_by_husky(&self, denial: &Denial<'_>) -> bool {
        denial.rule.spares(Unless::Harmless)
            && denial.name.parent().is_some_and(|above| above.ends_with(".husky/_"))
            && ["node", "nodejs", "bun", "deno"].contains(&self.program())
    }

    /// Returns whether a write could be excused once its content is known. Otherwise the open itself is
    /// refused.
    pub fn may_be_excused(
        &self,
        denial: &Denial<'_>,
        found: &ResolvedPath,
        may_rewrite_lockfile: bool,
    ) -> bool {
        let rule = denial.rule;
        let is_new = || self.is_of_a_new_repository(denial, &found.path);
        rule.text.if_harmful
            || (denial.git_file().is_some() && (self.is_git() || is_new()))
            || (is_sample_hook(&found.path) && is_new())
            || (rule.spares(Unless::Committed) && self.is_git())
            || (found.file.is_some()
                && (self.is_rewritten_by_husky(denial)
                    || (rule.author == Author::Lockfile && may_rewrite_lockfile)))
    }

    /// Returns whether this is a lockfile for which a package has been approved. Cargo and Go change theirs in
    /// place, and miss an error at the `close`, so their open must fail while none has.
    pub fn takes_pins(&self, found: &ResolvedPath, denials: &[Denial<'_>]) -> Result<bool, EarlyExit> {
        let is_lockfile = denials.iter().any(|denial| denial.rule.author == Author::Lockfile);
        let Some(file) = found.file.as_ref().filter(|_| is_lockfile) else { return Ok(false) };
        let question = Question::MayPin { path: (&found.path).into() };
        Ok(self.answer(question, &self.files.content(file)?.1)?.unwrap_or(false))
    }

    /// Fails unless each of the denials excuses the change.
    pub fn permit_change(
        &self,
        found: &ResolvedPath,
        denials: &[Denial<'_>],
        change: FileChange<'_>,
    ) -> Result<(), EarlyExit> {
        for denial in denials {
            let excuse = match change {
                FileChange::Content(kind, bytes) => self.excuse_content(found, denial, kind, bytes)?,
                _ if denial.rule.text.if_harmful => Excuse::Granted,
                FileChange::NewDirectory => self.excuse_directory(&found.path, denial)?,
                _ if self.is_of_a_new_repository(denial, &found.path) => Excuse::Granted,
                FileChange::Removal => self.excuse_removal(found, denial)?,
                // `git init` tries out the executable bit on it.
                FileChange::Attributes if denial.git_file() == Some(GitFile::Config) && self.is_git() => {
                    Excuse::Granted
                }
                FileChange::Attributes | FileChange::Departure => Excuse::Refused(None),
            };
            if let Excuse::Refused(why) = excuse {
                return Err(self.refusal(&found.path, Access::WRITE, denial, why));
            }
        }
        Ok(())
    }

    /// Returns whether `unless committed` can excuse this call. Git moves no directory to check a commit out.
    fn goes_by_commits(&self, denial: &Denial<'_>) -> bool {
        denial.rule.spares(Unless::Committed) && self.is_git() && self.moving.borrow().is_none()
    }

    fn excuse_content(
        &self,
        found: &ResolvedPath,
        denial: &Denial<'_>,
        kind: EntryKind,
        bytes: &[u8],
    ) -> Result<Excuse, EarlyExit> {
        let path = &found.path;
        let mut why = None;
        let old = || found.file.as_ref().map(|file| self.files.content(file)).transpose();
        if let Some(git_file) = denial.git_file().filter(|_| kind != EntryKind::Link) {
            match self.judge_git_file(git_file, path, old()?.map(|(_, bytes)| bytes).as_deref(), bytes)? {
                Excuse::Granted => return Ok(Excuse::Granted),
                Excuse::Refused(objection) => why = objection,
            }
        }
        let may_stay = denial.rule.author == Author::Lockfile || self.is_rewritten_by_husky(denial);
        if (kind != EntryKind::Link && is_sample_hook(path) && self.is_of_a_new_repository(denial, path))
            || (may_stay && self.is_unchanged(found, bytes))
        {
            return Ok(Excuse::Granted);
        }
        if why.is_none() && self.goes_by_commits(denial) {
            if let Some((kind, replaced)) = old()?.filter(|(_, replaced)| replaced != bytes)
                && let refused @ Excuse::Refused(_) =
                    self.ask_history(Question::MayRemove { path: path.into(), kind }, &replaced, NO_COPY)?
            {
                return Ok(refused);
            }
            return self.ask_history(Question::HasFile { path: path.into(), kind }, bytes, NOT_COMMITTED);
        }
        if denial.rule.author == Author::Lockfile && kind != EntryKind::Link && denial.name == *path {
            return Ok(match self.answer(Question::MayPin { path: path.into() }, bytes)? {
                Ok(true) => Excuse::Granted,
                Ok(false) => Excuse::Refused(why),
                Err(failure) => Excuse::Refused(Some(failure.to_string())),
            });
        }
        Ok(Excuse::Refused(why))
    }

    /// Returns whether the regular file that is there has this content already. For a file that may not be
    /// read it returns false, so that nothing is learned of it.
    pub fn is_unchanged(&self, found: &ResolvedPath, bytes: &[u8]) -> bool {
        let same =
            |file| self.files.content(file).is_ok_and(|(kind, old)| kind != EntryKind::Link && old == bytes);
        self.denials(found, Access::READ).is_ok_and(|denials| denials.is_empty())
            && found.file.as_ref().is_some_and(same)
    }

    fn judge_git_file(
        &self,
        git_file: GitFile,
        path: &Path,
        old: Option<&[u8]>,
        new: &[u8],
    ) -> Result<Excuse, EarlyExit> {
        let gitdir = path.parent().unwrap_or(path);
        let own = lock(&self.files.creations).settings.get(gitdir).cloned().unwrap_or_default();
        let keeps_records = self.files.coverage.scope.history;
        let mut history = own.clone();
        if keeps_records && git_file == GitFile::Config && old.is_some() {
            history.extend(
                self.answer(Question::Settings { gitdir: gitdir.into() }, &[])?.map_err(|_| Errno::IO)?,
            );
        }
        let places = &self.files.setup.places;
        let is_fresh = |directory: &Path| self.is_fresh(directory);
        let around = Surroundings {
            places,
            rules: &self.rules,
            is_fresh: &is_fresh,
            own_remotes: &own.added_remotes,
            history: &history,
        };
        let added = match git_file.judge(path, old, new, &around) {
            Ok(added) => added,
            Err(objection) => return Ok(Excuse::Refused(Some(objection.to_string()))),
        };
        if keeps_records && old.is_none() && path.ends_with("config") {
            self.record(|| Question::RefsChange { gitdir: gitdir.into(), place: "".into() })?;
        }
        if added != SettingsHistory::default() {
            if keeps_records {
                self.record(|| Question::SettingsChange { gitdir: gitdir.into(), change: added.clone() })?;
            }
            lock(&self.files.creations).settings.entry(gitdir.to_owned()).or_default().extend(added);
        }
        Ok(Excuse::Granted)
    }

    fn excuse_directory(&self, path: &Path, denial: &Denial<'_>) -> Result<Excuse, EarlyExit> {
        let rule = denial.rule;
        let is_gits = rule.spares(Unless::Harmless)
            && denial.below == 0
            && (path.ends_with(".git")
                || (path.ends_with("hooks") && self.is_of_a_new_repository(denial, path)));
        let mut exceptions =
            rule.text.except.iter().flat_map(|except| self.files.setup.places.literal(except, Effect::Deny));
        let leads_to_an_exception = (rule.text.effect == Effect::Deny
            && exceptions.any(|except| except.starts_with(path)))
            || (self.is_git() && self.rules.has_exception_within(&self.rules.position(path), rule));
        if is_gits || leads_to_an_exception {
            Ok(Excuse::Granted)
        } else if self.goes_by_commits(denial) {
            self.ask_history(Question::HasDirectory { path: path.into() }, &[], NOT_COMMITTED)
        } else {
            Ok(Excuse::Refused(None))
        }
    }

    fn excuse_removal(&self, found: &ResolvedPath, denial: &Denial<'_>) -> Result<Excuse, EarlyExit> {
        let path = &found.path;
        let file = found.existing_file()?;
        let places = &self.files.setup.places;
        if found.is(FileType::Directory) {
            // The kernel removes only an empty directory.
            return Ok(if self.goes_by_commits(denial) || self.is_fresh(path) {
                Excuse::Granted
            } else {
                Excuse::Refused(None)
            });
        }
        let command = || read_thread_file(self.thread, "cmdline").unwrap_or_default();
        let has_word = |wanted: &str| command().split('\0').any(|word| word == wanted);
        if denial.git_file().is_some_and(|file| file.is_of_another_worktree(path, places)) && self.is_git() {
            return Ok(Excuse::Granted);
        }
        let is_checking_out =
            || (self.files.checkouts.is_under_way(self.thread) && !has_word("rm")) || has_word("worktree");
        if !self.goes_by_commits(denial) || !is_checking_out() {
            return Ok(Excuse::Refused(None));
        }
        let (kind, bytes) = self.files.content(file)?;
        self.ask_history(Question::MayRemove { path: path.into(), kind }, &bytes, NO_COPY)
    }

    fn ask_history(&self, question: Question, content: &[u8], otherwise: &str) -> Result<Excuse, EarlyExit> {
        Ok(match self.answer(question, content)? {
            Ok(true) => Excuse::Granted,
            Ok(false) => Excuse::Refused(Some(otherwise.to_owned())),
            Err(failure) => Excuse::Refused(Some(failure.to_string())),
        })
    }
}

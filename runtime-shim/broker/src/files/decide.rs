//! Finds the rules that deny an access to a file.
//!
//! A handler holds a lock while it decides, so it never waits for the supervisor. It stops with what it
//! needs, and is run again from the start once that is known.

use std::cell::{Cell, OnceCell, RefCell};
use std::path::{Path, PathBuf};

use aee_files::{Denial, Region, Rules};
use aee_plan::{Access, Unless};
use foldhash::HashMap;
use rustix::io::Errno;
use serde::de::DeserializeOwned;

use super::FileBroker;
use super::paths::{FileHandle, ResolvedPath};
use super::procfs::is_machine_setting;
use crate::caller::{Caller, read_link};
use crate::lock;
use crate::procfs::procfs_root;
use crate::questions::{Denied, LabelSource, Question, SupervisorError, ask};

/// A handler is run this often at most. A caller that keeps changing what it names then gets `EAGAIN`.
const MAX_ATTEMPTS: usize = 256;
/// The most reports that are remembered. Further ones are passed to the supervisor each time.
const MAX_REMEMBERED: usize = 10_000;

/// Why a handler returned without an answer. The first three fail the call, and the others run the handler
/// again.
pub enum EarlyExit {
    Fail(Errno),
    /// The call fails, and the denial is reported.
    Denied(Errno, Box<Denied>),
    /// The call fails, since the file at this path would have to carry a mark and cannot.
    Unmarkable(PathBuf),
    NeedsLabel(Box<LabelSource>),
    NeedsAliases,
    NeedsHardLinks,
    /// The supervisor must answer this question, which is sent with this content.
    NeedsAnswer(Box<Question>, Vec<u8>),
    /// The name changed between the lookup and the call, or a reload has replaced the rules.
    Retry,
}

impl From<Errno> for EarlyExit {
    fn from(errno: Errno) -> Self {
        Self::Fail(errno)
    }
}

/// Whose access is judged.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    Waiting(&'a Caller<'a>),
    /// This thread of this program may have ended.
    Gone {
        thread: u32,
        program: &'a str,
    },
    /// The tracer holds this process. A gain needs the tracer's own thread, so here a source is refused.
    Stopped(u32),
}

/// The context in which one call is judged. It keeps the supervisor's answers across the handler's attempts.
pub struct Decider<'a> {
    pub files: &'a FileBroker,
    pub rules: Rules,
    pub thread: u32,
    program: OnceCell<String>,
    /// The supervisor's answers, by the question's text and content.
    answers: HashMap<(String, Vec<u8>), Result<serde_json::Value, SupervisorError>>,
    /// While the move of a directory is judged, this holds its new path and its old one.
    pub moving: RefCell<Option<(PathBuf, PathBuf)>>,
    /// The caller only asks whether it could, so no source of a label counts.
    pub only_asks: Cell<bool>,
}

impl FileBroker {
    /// Runs `handler` until it has all that it needs, and reports a denial.
    pub(super) fn decide<T>(
        &self,
        subject: Subject<'_>,
        handler: impl Fn(&Decider<'_>) -> Result<T, EarlyExit>,
    ) -> Result<T, Errno> {
        let (thread, program) = match subject {
            Subject::Waiting(caller) => (caller.call.thread, OnceCell::new()),
            Subject::Gone { thread, program } => (thread, program.to_owned().into()),
            Subject::Stopped(process) => (process, OnceCell::new()),
        };
        let mut decider = Decider {
            files: self,
            rules: self.other_names.rules(),
            thread,
            program,
            answers: HashMap::default(),
            moving: RefCell::default(),
            only_asks: Cell::default(),
        };
        for _ in 0..MAX_ATTEMPTS {
            match handler(&decider) {
                Ok(result) => return Ok(result),
                Err(EarlyExit::Fail(errno)) => return Err(errno),
                Err(EarlyExit::Denied(errno, denied)) => {
                    if denied.access == Access::WRITE && denied.rule.is_some() {
                        self.checkouts.note_refusal(thread);
                    }
                    self.report(*denied);
                    return Err(errno);
                }
                Err(EarlyExit::Unmarkable(path)) => {
                    self.notify_supervisor(Question::Unmarkable { path: path.into() });
                    return Err(Errno::ACCESS);
                }
                Err(EarlyExit::NeedsLabel(source)) => match subject {
                    Subject::Waiting(caller) => self.gain(*source, caller)?,
                    Subject::Gone { .. } | Subject::Stopped(_) => return Err(Errno::ACCESS),
                },
                Err(EarlyExit::NeedsAliases) => {
                    self.other_names.find_aliases(&self.supervisor, || drop(self.lock_names_exclusive()))?
                }
                Err(EarlyExit::NeedsHardLinks) => self.other_names.find_hard_links(&self.supervisor)?,
                Err(EarlyExit::NeedsAnswer(question, content)) => {
                    let answer = ask(&self.supervisor, &question, &content, None).map_err(|_| Errno::IO)?;
                    decider.answers.insert((question_key(&question), content), answer);
                }
                Err(EarlyExit::Retry) => {}
            }
            decider.rules = self.other_names.rules();
            decider.moving = RefCell::default();
        }
        Err(Errno::AGAIN)
    }

    /// Returns when the user has been told, so that the line comes before the program's own complaint.
    pub(super) fn report(&self, denied: Denied) {
        self.notify_supervisor(Question::Denied(denied));
    }

    /// Sends a question that has no answer, unless the same one has been sent before.
    pub(super) fn notify_supervisor(&self, question: Question) {
        if self.is_unreported(&question) {
            let _ = ask::<()>(&self.supervisor, &question, &[], None);
            self.note_reported(&question);
        }
    }

    pub(super) fn is_unreported(&self, question: &Question) -> bool {
        !lock(&self.reported).contains_key(&question_key(question))
    }

    /// Has each denial reported again when it next happens.
    pub fn repeat_denials(&self) {
        lock(&self.reported).retain(|_, is_denial| !*is_denial);
    }

    fn note_reported(&self, question: &Question) {
        let mut reported = lock(&self.reported);
        if reported.len() < MAX_REMEMBERED {
            reported.insert(question_key(question), matches!(question, Question::Denied(_)));
        }
    }
}

fn question_key(question: &Question) -> String {
    serde_json::to_string(question).unwrap_or_default()
}

impl Decider<'_> {
    /// Returns the file name of the caller's program. Any program can choose that, so it only settles how a
    /// write is refused.
    pub fn program(&self) -> &str {
        self.program.get_or_init(|| {
            let path = procfs_root().and_then(|procfs| read_link(procfs, format!("{}/exe", self.thread)));
            path.unwrap_or_default().file_name().unwrap_or_default().to_string_lossy().into_owned()
        })
    }

    pub fn is_git(&self) -> bool {
        self.program() == "git" || self.program().starts_with("git-")
    }

    /// Returns the supervisor's answer. If it has not been asked yet, the handler must exit so that it can
    /// be.
    pub fn answer<T: DeserializeOwned>(
        &self,
        question: Question,
        content: &[u8],
    ) -> Result<Result<T, SupervisorError>, EarlyExit> {
        let known = (question_key(&question), content.to_vec());
        let answer = self
            .answers
            .get(&known)
            .cloned()
            .ok_or_else(|| EarlyExit::NeedsAnswer(Box::new(question), known.1))?;
        Ok(answer.and_then(|value| {
            serde_json::from_value(value).map_err(|error| SupervisorError(error.to_string()))
        }))
    }

    /// Has the supervisor put something on record, once in a run.
    pub fn record(&self, question: impl Fn() -> Question) -> Result<(), EarlyExit> {
        if self.files.is_unreported(&question()) {
            self.answer::<bool>(question(), &[])?.map_err(|_| Errno::IO)?;
            self.files.note_reported(&question());
        }
        Ok(())
    }

    /// Returns whether `path` lies in a grant of the host's files, rather than among the sandbox's own.
    pub fn is_host_path(&self, path: &Path) -> bool {
        matches!(self.files.setup.regions.at(path), Region::Host(_))
    }

    /// Returns whether the grants give one kind of access at `path`.
    pub fn is_granted(&self, path: &Path, access: Access) -> bool {
        let landlock_only = self.files.landlock_only.as_ref();
        match self.files.setup.regions.at(path) {
            Region::Own => landlock_only
                .is_none_or(|root| root.table.holding(path).is_some_and(|own| own.access.contains(access))),
            // What is not a process's own in /proc acts on the whole machine. In namespaces it is mounted
            // read-only.
            Region::Host(_)
                if access == Access::WRITE && landlock_only.is_some() && is_machine_setting(path) =>
            {
                false
            }
            Region::Host(granted) => granted.contains(access) || access == Access::EXEC,
            Region::Outside => false,
        }
    }

    /// Returns the rules that deny one kind of access to a name. It fails if no grant gives that access.
    pub fn name_denials(&self, path: &Path, access: Access) -> Result<Vec<Denial<'_>>, EarlyExit> {
        if !self.is_granted(path, access) {
            return Err(if access == Access::WRITE { self.ungranted(path) } else { Errno::ACCESS.into() });
        }
        if !self.is_host_path(path) || !self.files.coverage.scope.writes {
            return Ok(Vec::new());
        }
        self.await_aliases(path, access)?;
        self.without_sources(self.applicable_denials(path, access), path, access)
    }

    /// Exits with `NeedsAliases` if the verdict may depend on links that have not been searched for yet.
    /// After a reload every verdict may, since the sandbox went on making links while the supervisor looked.
    pub fn await_aliases(&self, path: &Path, access: Access) -> Result<(), EarlyExit> {
        if !self.files.other_names.are_current(&self.rules) {
            return Err(EarlyExit::Retry);
        }
        let depends = (self.files.coverage.scope.by_wildcard.contains(access) || self.rules.generation > 0)
            && !self.files.setup.places.is_system(path);
        if depends && !self.rules.knows_all_aliases { Err(EarlyExit::NeedsAliases) } else { Ok(()) }
    }

    /// Returns the denials of `path`, except those that `unless new` or `if harmful` lifts there.
    pub fn applicable_denials(&self, path: &Path, access: Access) -> Vec<Denial<'_>> {
        let mut denials = self.rules.denials(path, access);
        denials.retain(|denial| {
            let is_new = denial.rule.spares(Unless::New)
                && denial.name == path
                && self.is_in_a_new_directory(denial, path);
            let cannot_harm = denial.rule.text.if_harmful && denial.git_file().is_none();
            let gives_nothing = self.only_asks.get() && denial.rule.text.origin.label.is_some();
            !is_new && !cannot_harm && !gives_nothing
        });
        denials
    }

    /// Like `name_denials`, but for a file, under each name that it is known to have.
    pub fn denials(&self, found: &ResolvedPath, access: Access) -> Result<Vec<Denial<'_>>, EarlyExit> {
        let is_stream = |file: &FileHandle| {
            self.files.streams.iter().any(|(id, own)| *id == file.facts.id && own.contains(access))
        };
        if found.path.is_relative() || (found.is_by_descriptor && found.file.as_ref().is_some_and(is_stream))
        {
            return Ok(Vec::new());
        }
        if found.is_out_of_view {
            return Err(Errno::ACCESS.into());
        }
        let mut denials = self.name_denials(&found.path, access)?;
        if !self.is_host_path(&found.path) || !self.files.coverage.scope.writes {
            return Ok(denials);
        }
        for spelling in found.spellings.iter().filter(|spelling| self.is_host_path(spelling)) {
            denials.extend(self.applicable_denials(spelling, access));
        }
        let denials = self.without_sources(denials, &found.path, access)?;
        // A write that is excused replaces the file, so its other names do not matter.
        if let Some(file) = found.file.as_ref().filter(|_| denials.is_empty()) {
            for name in self.denied_names(&found.path, &file.facts, found.is_deleted, access)? {
                if let Some(denial) = self.applicable_denials(&name, access).first() {
                    return Err(self.refusal(&found.path, access, denial, None));
                }
            }
        }
        Ok(denials)
    }

    /// Like `denials`, but for a call that makes, removes or renames the name, so its directory must be
    /// writable.
    pub fn entry_denials(&self, found: &ResolvedPath) -> Result<Vec<Denial<'_>>, EarlyExit> {
        if !self.is_granted(found.path.parent().unwrap_or(&found.path), Access::WRITE) {
            return Err(self.ungranted(&found.path));
        }
        self.denials(found, Access::WRITE)
    }

    /// Fails with the first of the denials, if there is one.
    pub fn refuse_if_denied(
        &self,
        found: &ResolvedPath,
        access: Access,
        denials: &[Denial<'_>],
    ) -> Result<(), EarlyExit> {
        denials.first().map_or(Ok(()), |denial| Err(self.refusal(&found.path, access, denial, None)))
    }

    /// Returns the exit for a denial. If the rule is a source, the sandbox gains its label, and the call goes on.
    pub fn refusal(
        &self,
        path: &Path,
        access: Access,
        denial: &Denial<'_>,
        why: Option<String>,
    ) -> EarlyExit {
        let origin = &denial.rule.text.origin;
        match origin.label.clone() {
            Some(label) if !self.rules.labels().is_some_and(|labels| labels.settled.contains(&label)) => {
                EarlyExit::NeedsLabel(Box::new(LabelSource {
                    label,
                    path: path.into(),
                    access,
                    rule: Some(origin.clone()),
                }))
            }
            _ => self.denied(path, access, denial, why),
        }
    }

    pub fn denied(&self, path: &Path, access: Access, denial: &Denial<'_>, why: Option<String>) -> EarlyExit {
        let rule = Some((denial.rule.id, denial.name.clone().into()));
        EarlyExit::Denied(
            Errno::ACCESS,
            Box::new(Denied { path: path.into(), access, rule, generation: self.rules.generation, why }),
        )
    }

    fn ungranted(&self, path: &Path) -> EarlyExit {
        EarlyExit::Denied(
            Errno::ROFS,
            Box::new(Denied {
                path: path.into(),
                access: Access::WRITE,
                rule: None,
                generation: self.rules.generation,
                why: None,
            }),
        )
    }

    /// Makes a call about `path` on the caller's behalf, under the Landlock rules that the caller has put on
    /// itself.
    pub fn run_as_caller<T: Send>(
        &self,
        path: &Path,
        call: impl FnOnce() -> Result<T, Errno> + Send,
    ) -> Result<T, EarlyExit> {
        match self.files.domains.run(self.thread, call) {
            // The directories that lead to the grants are the sandbox's own, and read-only.
            Err(Errno::ROFS) if !self.is_host_path(path) => Err(self.ungranted(path)),
            result => Ok(result?),
        }
    }
}

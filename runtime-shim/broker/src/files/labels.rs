//! Has the sandbox gain a label before it reads a source, and marks what it writes while it holds one.
//!
//! A file that carries a mark is a source for later runs. So is each file that leaves the place of a source.

use std::io::IsTerminal;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::PoisonError;
use std::time::{Duration, Instant};

use aee_files::{Denial, HeldLabels, facts, marks};
use aee_plan::{Access, Labels, Origin};
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;

use super::FileBroker;
use super::decide::{Decider, EarlyExit};
use super::paths::{FileHandle, ResolvedPath};
use super::procfs::is_of_procfs;
use crate::caller::{Caller, O_PATH_FLAGS, descriptor_entry};
use crate::procfs::procfs_root;
use crate::questions::{LabelSource, Question, SupervisorError, Unsettled, ask};
use crate::{errno, lock};

/// A gain waits this long for the calls that were decided without the label, and looks this often.
const PATIENCE: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_micros(100);
const STDERR: i32 = 2;

/// What the broker needs for a policy that has labels.
#[derive(Clone)]
pub struct LabelSetup {
    pub declared: Labels,
    /// The sandbox's own directories that outlast the run.
    pub caches: Vec<PathBuf>,
    pub at_launch: HeldLabels,
}

impl FileBroker {
    /// Denies what `held` forbids, and marks the files that are open for writing. Unless that fails, the sources of
    /// those labels can then be read.
    pub fn hold_labels(&self, held: Labels) -> Result<(), Unsettled> {
        self.other_names.change_labels(|labels| labels.held.clone_from(&held));
        // This is init's own thread, for which a call may be waiting, so it must not wait for the lock.
        let began = Instant::now();
        while self.names_lock.try_write().is_err() {
            if began.elapsed() > PATIENCE {
                return Err(Unsettled::Busy);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        self.other_names.forget_hard_links();
        let mut writers = lock(&self.writers);
        writers.drop_closed(self);
        for file in writers.files() {
            self.cut_or_mark(file, &held)?;
        }
        self.other_names.change_labels(|labels| labels.settled.clone_from(&held));
        Ok(())
    }

    /// Marks a file that is open for writing. Fails if the labels forbid that write, since no descriptor can be
    /// taken back.
    fn cut_or_mark(&self, file: &FileHandle, held: &Labels) -> Result<(), Unsettled> {
        let copy = file.fd.try_clone().map_err(errno);
        let found = copy
            .and_then(|copy| self.by_descriptor(copy, ResolvedPath::default()))
            .or(Err(Unsettled::Busy))?;
        let rules = self.other_names.rules();
        let is_conditional = |origin: &Origin| !origin.after.is_empty() && origin.after.is_subset(held);
        let forbids_a_write = || {
            (rules.all().iter().map(|rule| &rule.text))
                .any(|text| text.access.contains(Access::WRITE) && is_conditional(&text.origin))
        };
        match found.file.as_ref().map_or(0, |file| file.facts.names) {
            0 => {}
            1 if !found.is_deleted => {
                let denials = rules.denials(&found.path, Access::WRITE);
                if denials.iter().any(|denial| is_conditional(&denial.rule.text.origin)) {
                    return Err(Unsettled::OpenForWriting(found.path.into()));
                }
            }
            _ if forbids_a_write() => return Err(Unsettled::OpenWithOtherNames(found.path.into())),
            _ => {}
        }
        self.mark(file, held).or(Err(Unsettled::Unmarkable(found.path.into())))
    }

    pub(super) fn has_labels(&self) -> bool {
        !self.setup.labels.declared.is_empty()
    }

    pub(super) fn held_labels(&self) -> Labels {
        self.other_names.rules().labels().map(|labels| labels.held.clone()).unwrap_or_default()
    }

    /// Returns the labels that a file carries.
    pub(super) fn marks_of(&self, file: &FileHandle) -> Result<Labels, Errno> {
        if !file.facts.kind.is_file() {
            return Ok(Labels::new());
        }
        let _directory = self.current_directory.read().unwrap_or_else(PoisonError::into_inner);
        marks::read(file.fd_name().as_ref())
    }

    pub(super) fn mark(&self, file: &FileHandle, labels: &Labels) -> Result<(), Errno> {
        if !file.facts.kind.is_file() || is_of_procfs(file) {
            return Ok(());
        }
        let _directory = self.current_directory.read().unwrap_or_else(PoisonError::into_inner);
        marks::add(file.fd_name().as_ref(), labels)
    }

    /// Returns once the sandbox has gained the label, and tells the caller of that.
    pub(super) fn gain(&self, source: LabelSource, caller: &Caller<'_>) -> Result<(), Errno> {
        let answer: Result<String, SupervisorError> =
            ask(&self.supervisor, &Question::Label(source), &[], None).or(Err(Errno::IO))?;
        self.tell(caller, answer.as_ref().unwrap_or_else(|error| &error.0));
        answer.map(drop).or(Err(Errno::ACCESS))
    }

    /// Writes a line to the caller's standard error, where an agent reads the output of its commands. The shim has
    /// said the same on a terminal and on its own streams.
    fn tell(&self, caller: &Caller<'_>, text: &str) {
        let is_unheard = |stream: &OwnedFd| {
            let is_the_shims = |id| self.streams.iter().any(|(own, _)| *own == id);
            !stream.as_fd().is_terminal() && facts(stream, "").is_ok_and(|found| !is_the_shims(found.id))
        };
        // A container may refuse the copy. A pipe can then be opened again, if the caller has its writing end.
        let reopen_pipe = |_| {
            let entry = descriptor_entry(STDERR);
            let link = facts(procfs_root()?, format!("{}/{entry}", caller.call.thread))?;
            let pipe = FileHandle::new(caller.descriptor(STDERR)?)?;
            match pipe.facts.kind == FileType::Fifo && link.mode & Mode::WUSR.bits() != 0 {
                true => self.reopen(&pipe, OFlags::WRONLY | OFlags::NONBLOCK),
                false => Err(Errno::BADF),
            }
        };
        if let Some(stream) = caller
            .copy_of_descriptor(STDERR)
            .or_else(reopen_pipe)
            .ok()
            .filter(|stream| !text.is_empty() && is_unheard(stream))
        {
            let _ = rustix::io::write(stream, format!("aee: {}\n", aee_plan::printable(text)).as_bytes());
        }
    }
}

impl Decider<'_> {
    /// Whether what is written at `path` outlasts the run.
    fn is_lasting(&self, path: &Path) -> bool {
        self.is_host_path(path) || self.files.setup.labels.caches.iter().any(|cache| path.starts_with(cache))
    }

    /// Takes the sources out of `denials`. Exits with `NeedsLabel` if there is one, unless the access is refused
    /// whatever the sandbox holds.
    pub fn without_sources<'r>(
        &self,
        mut denials: Vec<Denial<'r>>,
        path: &Path,
        access: Access,
    ) -> Result<Vec<Denial<'r>>, EarlyExit> {
        let sources =
            Vec::from_iter(denials.extract_if(.., |denial| denial.rule.text.origin.label.is_some()));
        match sources.first() {
            Some(source) if !denials.iter().any(|denial| denial.rule.is_absolute()) => {
                Err(self.refusal(path, access, source, None))
            }
            _ => Ok(denials),
        }
    }

    /// Exits with `NeedsLabel` if the file carries a label of the policy that the sandbox has yet to gain.
    pub fn heed_marks(&self, path: &Path, file: &FileHandle, access: Access) -> Result<(), EarlyExit> {
        let declared = &self.files.setup.labels.declared;
        let Some(labels) = self.rules.labels().filter(|labels| !declared.is_subset(&labels.settled)) else {
            return Ok(());
        };
        match self.files.marks_of(file)?.intersection(declared).find(|label| !labels.settled.contains(*label))
        {
            Some(label) => Err(EarlyExit::NeedsLabel(Box::new(LabelSource {
                label: label.clone(),
                path: path.into(),
                access,
                rule: None,
            }))),
            None => Ok(()),
        }
    }

    /// Marks a file that the caller is about to get for writing, and remembers it in case of a later label.
    pub fn note_writer(&self, path: &Path, opened: &OwnedFd) -> Result<(), EarlyExit> {
        let files = self.files;
        if !files.has_labels() || !self.is_lasting(path) {
            return Ok(());
        }
        let own = FileHandle::new(opened.try_clone().map_err(errno)?)?;
        let file = FileHandle { fd: files.reopen(&own, O_PATH_FLAGS)?, facts: own.facts };
        if !file.facts.kind.is_file() && self.rules.involving_labels(path).is_empty() {
            return Ok(());
        }
        let mut writers = lock(&files.writers);
        let held = files.held_labels();
        if self.rules.labels().is_some_and(|labels| labels.held != held)
            && files.cut_or_mark(&file, &held).is_err()
        {
            return Err(EarlyExit::Retry);
        }
        self.mark_or_refuse(path, &file, &held)?;
        if !files.setup.labels.declared.is_subset(&held) {
            writers.add(file, files);
        }
        Ok(())
    }

    /// Marks a file with the labels of the sources that cover it, before it gets another name or loses this one.
    /// A link through which a source names its files must stay.
    pub fn keep_labels_of(&self, found: &ResolvedPath) -> Result<(), EarlyExit> {
        let Some(file) =
            found.file.as_ref().filter(|_| self.files.has_labels() && self.is_host_path(&found.path))
        else {
            return Ok(());
        };
        if file.facts.kind == FileType::Symlink
            && let Some(rule) = self.rules.source_through(&found.path)
        {
            let why = "a label's source is named through that link".to_owned();
            return Err(self.denied(
                &found.path,
                Access::WRITE,
                &Denial { rule, name: found.path.clone(), below: 0 },
                Some(why),
            ));
        }
        self.mark_or_refuse(&found.path, file, &self.rules.labels_at(&found.path))
    }

    fn mark_or_refuse(&self, path: &Path, file: &FileHandle, labels: &Labels) -> Result<(), EarlyExit> {
        self.files.mark(file, labels).map_err(|_| EarlyExit::Unmarkable(path.to_owned()))
    }
}

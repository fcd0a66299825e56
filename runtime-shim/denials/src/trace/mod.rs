//! Implements `--trace` and feeds `learn`, by observing each call that names a file or that the filter
//! denies.
//!
//! This uses seccomp notifications, not ptrace. The broker shows each call here first, and then decides a
//! call on a file as it would if nobody were observing.

mod caller;
mod calls;

use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aee_confine::{MountKind, MountStep};
use aee_files::MountTable;
use aee_plan::{Access, Architecture, Instruction};
use aee_sys::Call;
use rustix::fs::{Mode, OFlags};

use self::caller::{NamedPath, ResolvedPath};
pub use self::calls::tracing_filter;
use crate::command;
use crate::learner::{CallLearner, FileNeed, FileUse};
use crate::reporter::DenialReporter;

const ANY_EXECUTE_BIT: u32 = Mode::XUSR.union(Mode::XGRP).union(Mode::XOTH).bits();

/// Works out, for each observed call, whether the sandbox's mounts or grants will make it fail.
pub struct Tracer {
    denials: Arc<DenialReporter>,
    policy: Vec<Instruction>,
    /// For each mount point, the access to it if it is private to the sandbox, or `None` if it shows or
    /// covers the host's files.
    mounts: HashMap<PathBuf, Option<Access>>,
    /// In `landlock_only` mode, this table stands in for the mounts.
    table: Option<MountTable>,
    learner: Option<Arc<dyn CallLearner>>,
    /// The sandbox's root directory, which is opened at the first call.
    root: Option<OwnedFd>,
}

impl Tracer {
    pub fn new(
        policy: Vec<Instruction>,
        learner: Option<Arc<dyn CallLearner>>,
        (steps, table): (&[MountStep], Option<MountTable>),
        denials: Arc<DenialReporter>,
    ) -> Self {
        let mount_of = |step: &MountStep| match step.what {
            MountKind::Unchanged | MountKind::Directory | MountKind::Link(_) => None,
            MountKind::Bind { .. } | MountKind::Mask | MountKind::Skeleton { listable: false } => {
                Some((step.path.clone(), None))
            }
            _ => Some((step.path.clone(), Some(step.grant | Access::READ))),
        };
        Self {
            policy,
            mounts: steps.iter().filter_map(mount_of).collect(),
            table,
            learner,
            root: None,
            denials,
        }
    }

    /// Observes one call, and returns whether it may continue. `procfs` must be that of the PID namespace in
    /// which the call's thread ID is valid.
    pub fn observe(&mut self, call: &Call, procfs: &OwnedFd) -> bool {
        let verdict =
            aee_plan::verdict(&self.policy, Architecture::NATIVE.audit_number(), call.number, call.arguments);
        if verdict != Some(Instruction::ALLOW) && !self.denials.report_syscall(call, self.learner.as_deref())
        {
            return false;
        }
        let thread = format!("/proc/self/fd/{}/{}", procfs.as_raw_fd(), call.thread);
        let open_root =
            || rustix::fs::open(format!("{thread}/root"), OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        self.root = self.root.take().or_else(|| open_root().ok());
        for named in calls::PATH_ARGUMENTS
            .get(&call.number)
            .into_iter()
            .flatten()
            .filter_map(|path| caller::read_path(call, &thread, *path))
        {
            let shown = self.table.as_ref().and_then(|table| table.shown(&named.path));
            let named = NamedPath { path: shown.unwrap_or(named.path), ..named };
            // The kernel opens a script's interpreter by itself.
            let script = self
                .observe_path(&named)
                .filter(|_| named.need == FileNeed::Exec)
                .and_then(|path| command::shebang_line(&path));
            let interpreter = script.and_then(|line| line.split_whitespace().next().map(PathBuf::from));
            if let Some(path) = interpreter.filter(|path| path.is_absolute()) {
                self.observe_path(&NamedPath { path, ..named });
            }
        }
        true
    }

    /// Tells the learner of a permitted use of a host file, and returns that file's path. Reports a use that
    /// the kernel will deny.
    fn observe_path(&mut self, named: &NamedPath) -> Option<PathBuf> {
        let ResolvedPath { path, links, missing } =
            caller::resolve((self.root.as_ref()?, self.table.as_ref()), named)?;
        let creates = matches!(named.need, FileNeed::Create | FileNeed::Make);
        let on_host = path.symlink_metadata().ok();
        let private_access = path.ancestors().find_map(|above| self.mounts.get(above)).copied().flatten();
        let need = match (named.need, &on_host) {
            (FileNeed::Make, _) if missing == 0 => return None,
            // `mkdir -p` stops at a directory that it cannot see.
            (FileNeed::Make, Some(_)) => FileNeed::Write,
            // A shell looks for a program before it starts it.
            (FileNeed::Look, Some(file))
                if missing > 0 && file.is_file() && file.permissions().mode() & ANY_EXECUTE_BIT != 0 =>
            {
                FileNeed::Exec
            }
            (need, _) => need,
        };
        let access = need.access();
        if private_access.is_some_and(|private_access| {
            missing <= creates.into() && (private_access.contains(access) || need == FileNeed::Socket)
        }) {
            return None;
        }
        // An access that would also fail with no sandbox is not reported.
        let subject = if on_host.is_some()
            && (named.follows_links || access != Access::WRITE || creates && missing > 0)
        {
            &path
        } else {
            path.parent()?
        };

        rustix::fs::access(subject, permission_for(need)).ok().filter(|()| on_host.is_some() || creates)?;
        let view = self.denials.view();
        let is_granted = view.access(&path).contains(access);
        let hidden_link =
            links.iter().find(|link| missing > creates.into() && is_granted && !view.shows_link(link));
        if hidden_link.is_none() && (is_granted || (need == FileNeed::Look && missing == 0)) {
            if let Some(learner) = &self.learner {
                learner.file(FileUse { path: &path, links: &links, need, is_new: on_host.is_none() });
            }
            return Some(path);
        }
        // The broker reports its own denials, and may yet allow this access.
        if hidden_link.is_none() && view.kernel_access(&path).contains(access) && access != Access::SOCKET {
            return None;
        }
        let shown = hidden_link.unwrap_or(&path);
        // A grant on the path as the call named it also brings in the links on the way.
        let as_named = if on_host.is_some() { Some(named.path.as_path()) } else { named.path.parent() };
        let is_linked = missing > 0 && links.iter().any(|link| !view.shows_link(link));
        let grant =
            as_named.filter(|path| is_linked && !path.iter().any(|name| name == "..")).unwrap_or(subject);
        self.denials.report_kernel_denial(shown, access, nearest_spellable(grant)?);
        None
    }
}

/// Returns the file permission that `need` takes, with or without a sandbox.
fn permission_for(need: FileNeed) -> rustix::fs::Access {
    match need {
        FileNeed::Look | FileNeed::Read => rustix::fs::Access::READ_OK,
        FileNeed::Exec => rustix::fs::Access::EXEC_OK,
        _ => rustix::fs::Access::WRITE_OK,
    }
}

/// Returns `path` or its nearest ancestor that a policy can spell: in UTF-8, with no invisible character.
fn nearest_spellable(path: &Path) -> Option<&Path> {
    path.ancestors().find(|path| path.to_str().is_some_and(|text| !text.contains(aee_plan::is_hidden)))
}

//! Reports each denied file access and system call once, on the terminal and in the audit log.
//!
//! Denials that programs routinely meet and work around are left out, and the number of reports is bounded.

use std::collections::HashSet;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use aee_broker::{Denied, Obstacle};
use aee_files::{View, Views};
use aee_plan::{Access, SyscallRule};
use aee_sys::Call;

use crate::learner::CallLearner;
use crate::wording::{self, Denial};
use aee_audit::{Action, Audit, Decision, FileActivity};
use aee_output::say;

/// These bound the distinct denials that are shown, that are shown under `--trace`, and that are logged.
const MAX_SHOWN: usize = 100;
const MAX_TRACED: usize = 1000;
const MAX_LOGGED: usize = 100_000;

/// Programs try these calls and do without them, and each exposes much of the kernel. So only `--trace` shows
/// their denial, and `learn` does not allow them.
pub const PROBED_CALLS: [&str; 10] = [
    "add_key",
    "bpf",
    "io_uring_enter",
    "io_uring_register",
    "io_uring_setup",
    "keyctl",
    "perf_event_open",
    "request_key",
    "socket",
    "userfaultfd",
];
/// The C library tries the servers in these directories first, and does without them.
const PROBED_SOCKETS: [&str; 3] = ["/run/nscd", "/run/systemd/userdb", "/run/systemd/resolve"];

/// What a `DenialReporter` needs to know about the run.
pub struct DenialSettings {
    pub syscall_rules: Vec<SyscallRule>,
    /// `--trace` was given, so more is shown.
    pub is_traced: bool,
    /// The accesses are those of a probe, so nothing is shown or recorded.
    pub is_rehearsal: bool,
}

/// Reports the denials of one run. Any thread may use it.
pub struct DenialReporter {
    views: Arc<Views>,
    audit: Arc<Audit>,
    calls: Vec<SyscallRule>,
    is_traced: bool,
    /// The accesses are those of a probe, so nothing is shown or recorded.
    is_rehearsal: bool,
    /// The hashes of the requests that have been reported, each with the generation of the rules that denied
    /// it, and how many of them were shown.
    reported: Mutex<(HashSet<(String, usize)>, usize)>,
}

impl DenialReporter {
    pub fn new(settings: DenialSettings, views: Arc<Views>, audit: Arc<Audit>) -> Self {
        let DenialSettings { syscall_rules: calls, is_traced, is_rehearsal } = settings;
        Self { views, audit, calls, is_traced, is_rehearsal, reported: Mutex::default() }
    }

    /// Returns the sandbox's view under the rules that are in force.
    pub(crate) fn view(&self) -> Arc<View> {
        self.views.current()
    }

    /// Reports a call that the policy's filter refuses, unless the learner lets it continue. Returns whether
    /// it does.
    pub fn report_syscall(&self, call: &Call, learner: Option<&dyn CallLearner>) -> bool {
        let name = syscalls::Sysno::new(call.number as usize).map_or("", |known| known.name());
        let (denial, is_forbidden) = wording::syscall_denial(&self.calls, name, call.arguments);
        if !is_forbidden && learner.is_some_and(|learner| learner.call(name, &denial.request)) {
            return true;
        }
        let is_quiet = denial.rule.as_ref().is_some_and(|rule| rule.quiet);
        let is_shown = self.is_traced || (!is_quiet && (is_forbidden || !PROBED_CALLS.contains(&name)));
        // No reload changes the rules on system calls.
        self.report_once(denial, 0, is_shown, |decision| self.audit.restraint(decision));
        false
    }

    /// Reports a file access that the broker refused.
    pub fn report_broker_denial(&self, Denied { path, access, rule, generation, why }: &Denied) {
        let path = Path::new(path);
        let Some((id, name)) = rule else { return self.report_not_granted(path, *access) };
        let Some(view) = self.views.of_generation(*generation) else { return };
        let cause =
            view.rules.all().get(*id).map(|rule| aee_files::Denial { rule, name: name.into(), below: 0 });
        self.report_file(
            &view,
            wording::file_denial(&view, (path, *access), cause, why.as_deref(), path),
            path,
            *access,
        );
    }

    /// Reports a file access that the rules allow, and that was refused for this reason.
    pub fn report_refusal(&self, path: &Path, access: Access, why: &str) {
        let view = self.view();
        let request = format!("{} {}", Vec::from(access).concat(), view.places.spell(path));
        let message = format!("denied {request}: {why}");
        self.report_file(&view, Denial { request, rule: None, message, would_allow: None }, path, access);
    }

    /// Reports an access that no rule grants, unless it would also fail with no sandbox.
    fn report_not_granted(&self, path: &Path, access: Access) {
        let subject = if path.exists() { path } else { path.parent().unwrap_or(path) };
        // Python and Java try to write these caches, and do without them.
        let is_optional = |name: &std::ffi::OsStr| {
            name == "__pycache__" || name.as_encoded_bytes().starts_with(b"hsperfdata_")
        };
        let is_noise = path.starts_with("/proc") || path.iter().any(is_optional);
        if access == Access::SOCKET {
            // Where the sandbox can write, a socket that nothing listens on is one that it left there.
            if !self.view().access(path).contains(Access::WRITE)
                || aee_files::host_sockets().is_ok_and(|all| all.iter().any(|own| own == path))
            {
                self.report_socket(path);
            }
        } else if !is_noise && rustix::fs::access(subject, rustix::fs::Access::WRITE_OK).is_ok() {
            self.report_kernel_denial(path, access, subject);
        }
    }

    /// Tells the user of an allowed call that cannot be served in `landlock_only` mode.
    pub fn report_impossible(&self, call: &str, path: &Path, obstacle: Obstacle) {
        let why = match obstacle {
            Obstacle::Untraced => {
                "only a tracer can lead a process into a `private` directory or a `cache`, and this one is under a \
                 debugger or the host forbids tracing; use a directory that is neither"
            }
            Obstacle::Unreadable => {
                "a program that cannot be read hides its calls from the broker; make it readable"
            }
        };
        let call = aee_plan::printable(call);
        let path = self.view().places.spell(path);
        say(format!("{call} {path} failed: without namespaces, {why}"));
    }

    fn report_socket(&self, path: &Path) {
        if !PROBED_SOCKETS.iter().any(|top| path.starts_with(top)) {
            self.report_kernel_denial(path, Access::SOCKET, path);
        }
    }

    /// Reports an access that the mounts or Landlock refuse. `grant` is the path that a rule would have to
    /// name.
    pub fn report_kernel_denial(&self, path: &Path, access: Access, grant: &Path) {
        let view = self.view();
        self.report_file(
            &view,
            wording::file_denial(&view, (path, access), view.cause(path, access), None, grant),
            path,
            access,
        );
    }

    fn report_file(&self, view: &View, denial: Denial, path: &Path, access: Access) {
        let activity = match access {
            Access::WRITE if path.symlink_metadata().is_err() => FileActivity::Create,
            Access::WRITE => FileActivity::Update,
            _ => FileActivity::Read,
        };
        // A quiet `deny read` is about reads, so a write that it also stops is still shown.
        let quietens = |denial: &aee_files::Denial<'_>| {
            denial.rule.text.origin.quiet && (access != Access::WRITE || denial.rule.text.names_write)
        };
        let is_shown = self.is_traced || !view.rules.denials(path, access).iter().any(quietens);
        self.report_once(denial, view.rules.generation, is_shown, |decision| {
            self.audit.file(decision, activity, path)
        });
    }

    fn report_once(
        &self,
        Denial { request, rule, message, would_allow }: Denial,
        generation: usize,
        is_shown: bool,
        log: impl FnOnce(&Decision<'_>) -> bool,
    ) {
        let (reported, shown) = &mut *self.reported.lock().unwrap_or_else(PoisonError::into_inner);
        if self.is_rehearsal {
            return;
        }
        if is_shown {
            self.audit.denials.note(&request, &message, rule.as_ref(), would_allow.as_deref());
        }
        if reported.len() >= MAX_LOGGED || !reported.insert((aee_audit::hash(request.as_bytes()), generation))
        {
            return;
        }
        log(&Decision { action: Action::Denied, request, rule: rule.as_ref(), message: &message });
        let most = if self.is_traced { MAX_TRACED } else { MAX_SHOWN };
        if !is_shown {
            return;
        }
        *shown += 1;
        if *shown <= most {
            say(message);
        } else if *shown == most + 1 {
            say("no more of these will be shown; --audit FILE records them");
        }
    }
}

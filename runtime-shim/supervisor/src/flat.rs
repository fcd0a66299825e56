//! Turns a prepared sandbox into one without namespaces, and joins the broker to it.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aee_broker::{Broker, Routes};
use aee_confine::{Context, Failure, Flat};
use aee_layout::{CONTROLS, Denies, Flattened, Gap, Originals, Scratch, Unenforced, Unheld, View};
use aee_plan::{Access, Instruction, Origin, Plan};
use aee_quota::{SharedFiles, Stores, TemporaryTree};

use crate::audit::{Action, Audit, Decision};
use crate::holding::NO_LANDLOCK;
use crate::launch::Prepared;
use crate::notice::Notices;
use crate::trace::{self, Denial};
use crate::{Error, Options, inspection, program};

/// What the rules' holdings depend on.
pub struct Fallback {
    /// What the host refused. `None` if this mode was asked for.
    pub cause: Option<Failure>,
    /// The rules under which a file that appears ends the sandbox.
    pub awaiting: HashSet<String>,
    /// For each of the sandbox's own controls that is within its reach, why.
    pub exposed: Vec<String>,
}

/// What the supervisor does in place of the namespaces.
pub struct Mediated {
    /// Until the watcher takes them.
    pub originals: Originals,
    pub scratch: Scratch,
    filter: Vec<Instruction>,
    routes: Arc<Routes>,
    sockets: Vec<PathBuf>,
    terminals: bool,
    shared_memory: Option<SharedFiles>,
}

/// Why this launch cannot do without namespaces, if it cannot.
pub fn obstacle(options: &Options, landlock_abi: u32) -> Option<String> {
    let why = match () {
        () if options.direct => "--network direct needs them",
        () if options.copy_on_write => "--copy-on-write needs them",
        () if options.learner.is_some() => "learn needs them",
        () if landlock_abi == 0 => NO_LANDLOCK,
        () if !aee_quota::shows_own_processes() => {
            "/proc belongs to another PID namespace; mount a fresh one"
        }
        () => return None,
    };
    Some(format!("cannot go on without namespaces: {why}"))
}

impl Fallback {
    pub fn announcement(&self) -> String {
        let mode = "Landlock and seccomp alone hold this sandbox";
        match &self.cause {
            Some(cause) => {
                format!("no user namespaces here ({cause}), so {mode}; `aee-shim doctor` says what differs")
            }
            None => format!("without namespaces, as asked: {mode}"),
        }
    }
}

impl Prepared {
    pub fn flatten(&mut self, options: &Options, cause: Option<Failure>) -> Result<(), Error> {
        let (plan, sandbox, view) = (&options.plan, &mut self.sandbox, &*self.view);
        let Flattened { mut grants, listed, sockets, terminals, mut scratch, originals, unheld } =
            aee_layout::flatten(
                (&plan.files, view),
                (&sandbox.steps, &sandbox.pins),
                &self.narrowings,
                &mut sandbox.environment,
            )
            .step("make the private directories in TMPDIR or /tmp")?;
        if program::find("java".as_ref(), sandbox.environment.get(OsStr::new("PATH"))).is_some() {
            let store = inspection::java_store_among(&sandbox.steps)
                .map(|bytes| scratch.add_file("cacerts".as_ref(), bytes))
                .transpose()
                .step("write Java's trust store")?;
            grants.extend(store.clone().map(|path| (path, Access::READ)));
            tell_java(store, &mut sandbox.environment);
        }
        // With no resolv.conf to read, the C library would add the machine's own domain to short names.
        if rustix::system::uname().nodename().to_bytes().contains(&b'.') {
            sandbox.environment.insert("LOCALDOMAIN".into(), ".".into());
        }

        let filter = aee_broker::filter(sandbox.landlock_abi);
        if options.trace {
            sandbox.filter = trace::filter(&aee_broker::followed_by(&plan.seccomp.program, &filter))?;
        }
        let mediation = (!options.trace).then(|| filter.clone());
        sandbox.flat = Some(Flat { grants, listed, mediation, scratch: scratch.path.clone() });
        // Outside a user namespace RLIMIT_NPROC would count the user's other processes too.
        (sandbox.limits.processes, sandbox.limits.private_bytes) = (None, None);
        let routes = self.endpoints.broker(&plan.network).step("open the gateway's sockets")?;

        let mut exposed = Vec::new();
        for Unheld { origin, path, gap } in unheld {
            let (secret, reason) =
                (inspection::secret_in(plan, view, &path), reason(view, &origin, &path, gap));
            match secret.cloned().or(Some(origin).filter(|origin| origin.rule != CONTROLS)) {
                Some(origin) => self.host.unenforced.push(Unenforced { origin, reason }),
                None => exposed.push(reason),
            }
        }
        let awaiting = originals.awaiting().map(|origin| origin.rule.clone()).collect();
        self.host.lacking.clear();
        self.host.fallback = Some(Fallback { cause, awaiting, exposed });
        let shared_memory = scratch.has_shared_memory.then(SharedFiles::default);
        self.mediated =
            Some(Mediated { originals, scratch, filter, routes, sockets, terminals, shared_memory });
        Ok(())
    }
}

fn reason(view: &View, origin: &Origin, whole: &Path, gap: Gap) -> String {
    let path = view.places.spell(whole);
    match gap {
        Gap::InGrant => format!("{path} lies inside a grant, and without namespaces it cannot be left out"),
        Gap::TooLarge => {
            format!(
                "{path} lies inside a writable grant, and is too large to be kept and put back; {}",
                view.exception(origin, "write", whole)
            )
        }
        Gap::Misplaced => {
            format!("without namespaces a directory of the sandbox's own cannot be put at {path}")
        }
        Gap::MachineSettings => {
            format!("without namespaces root could change the machine's settings in {path}")
        }
    }
}

/// Java reads none of the usual variables.
fn tell_java(trust_store: Option<PathBuf>, environment: &mut inspection::Environment) {
    let variable = |name: &str| environment.get(OsStr::new(name)).map(PathBuf::from);
    let properties = [
        ("java.io.tmpdir", variable("TMPDIR")),
        ("user.home", variable("HOME")),
        ("javax.net.ssl.trustStore", trust_store),
    ];
    let mut options: Vec<_> = properties
        .iter()
        .filter_map(|(name, path)| Some(format!("\"-D{name}={}\"", path.as_ref()?.display()).into()))
        .collect();
    options.extend(environment.remove(OsStr::new("JAVA_TOOL_OPTIONS")));
    environment.insert("JAVA_TOOL_OPTIONS".into(), options.join(OsStr::new(" ")));
}

impl Mediated {
    pub fn stores(&self) -> Stores {
        let (shared, temporary) = (self.shared_memory.clone(), TemporaryTree::at(&self.scratch.path));
        Stores { shared, temporary, ..Stores::default() }
    }

    /// The path of the user's home, and the directory that stands for it.
    pub fn home(&self, view: &View) -> Option<(PathBuf, OwnedFd)> {
        let fresh = std::fs::File::open(self.scratch.home.as_ref()?).ok()?;
        Some((aee_layout::resolve(&view.places.home).path, fresh.into()))
    }

    pub fn broker(&self, plan: &Plan, view: &Arc<View>, audit: &Arc<Audit>) -> Broker {
        let own = self.scratch.grants.iter().filter(|(_, access)| access.has(Access::WRITE));
        let own: Vec<_> = own.map(|(path, _)| path.clone()).collect();
        let (seen, view, audit) = (Arc::clone(view), Arc::clone(view), Arc::clone(audit));
        let writable = move |path: &Path| {
            seen.access(path).has(Access::WRITE) || own.iter().any(|top| path.starts_with(top))
        };
        let (rules, notices) = (plan.files.rules.clone(), Notices::default());
        let refused = move |path: &Path| {
            let denies = Denies::new(&rules, &view.places);
            let Denial { request, rule, message } =
                trace::of_file(&view, &denies, path, Access::SOCKET, path);
            // The C library asks these first, and does without them.
            if !["/run/nscd", "/run/systemd/userdb", "/run/systemd/resolve"]
                .iter()
                .any(|top| path.starts_with(top))
            {
                audit.file(
                    &Decision { action: Action::Denied, request, rule: rule.as_ref(), message: &message },
                    2,
                    path,
                );
                notices.say(message);
            }
        };
        Broker {
            filter: self.filter.clone(),
            writable: Arc::new(writable),
            routes: Arc::clone(&self.routes),
            sockets: self.sockets.clone(),
            shared_memory: self.shared_memory.clone(),
            terminals: self.terminals,
            refused: Box::new(refused),
        }
    }
}

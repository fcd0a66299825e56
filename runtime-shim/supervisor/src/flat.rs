//! Turns a prepared sandbox into one without namespaces, and joins the broker to it.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aee_broker::{HostBroker, Routes};
use aee_confine::{Channel, Context, Failure, Flat};
use aee_layout::{Flattened, Gap, Scratch, Unenforced, Unheld, View};
use aee_plan::Access;
use aee_quota::{SharedFiles, Stores, TemporaryTree};

use crate::denials::Denials;
use crate::holding::{Host, NO_LANDLOCK};
use crate::launch::Prepared;
use crate::{Error, Options, inspection, program};

/// What the rules' holdings depend on.
pub struct Fallback {
    /// What the host refused. `None` if this mode was asked for.
    pub cause: Option<Failure>,
}

/// What the supervisor does in place of the namespaces.
pub struct Mediated {
    pub scratch: Scratch,
    routes: Arc<Routes>,
    sockets: Vec<PathBuf>,
    terminals: bool,
    shared_memory: Option<SharedFiles>,
}

/// Why this launch cannot do without namespaces, if it cannot.
pub fn obstacle(options: &Options, host: &Host) -> Option<String> {
    let why = match () {
        () if options.direct => "--network direct needs them",
        () if options.copy_on_write => "--copy-on-write needs them",
        () if options.learner.is_some() => "learn needs them",
        () if host.landlock_abi == 0 => NO_LANDLOCK,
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
        let Flattened { mut grants, listed, sockets, terminals, mut scratch, mut regions, unheld } =
            aee_layout::flatten(&plan.files, view, &sandbox.steps, &mut sandbox.environment)
                .step("make the private directories in TMPDIR or /tmp")?;
        if program::find("java".as_ref(), sandbox.environment.get(OsStr::new("PATH"))).is_some() {
            let store = inspection::java_store_among(&sandbox.steps)
                .map(|bytes| scratch.add_file("cacerts".as_ref(), bytes))
                .transpose()
                .step("write Java's trust store")?;
            grants.extend(store.clone().map(|path| (path, Access::READ)));
            store.iter().for_each(|path| regions.set(path, aee_layout::Region::Own));
            tell_java(store, &mut sandbox.environment);
        }
        // With no resolv.conf to read, the C library would add the machine's own domain to short names.
        if rustix::system::uname().nodename().to_bytes().contains(&b'.') {
            sandbox.environment.insert("LOCALDOMAIN".into(), ".".into());
        }

        sandbox.flat = Some(Flat { grants, listed, scratch: scratch.path.clone() });
        // Outside a user namespace RLIMIT_NPROC would count the user's other processes too.
        (sandbox.limits.processes, sandbox.limits.private_bytes) = (None, None);
        let routes = self.endpoints.broker(&plan.network).step("open the gateway's sockets")?;

        let unenforced =
            |Unheld { origin, path, gap }| Unenforced { origin, reason: reason(view, &path, gap) };
        self.host.unenforced.extend(unheld.into_iter().map(unenforced));
        self.host.lacking.clear();
        self.host.fallback = Some(Fallback { cause });
        let shared_memory = scratch.has_shared_memory.then(SharedFiles::default);
        self.mediated = Some(Mediated { scratch, routes, sockets, terminals, shared_memory });
        self.settle_brokering(options, regions)
    }
}

fn reason(view: &View, whole: &Path, gap: Gap) -> String {
    let path = view.places.spell(whole);
    match gap {
        Gap::InGrant => format!("{path} lies inside a grant, and without namespaces it cannot be left out"),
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

    pub fn broker(&self, forwarded: Channel, view: &Arc<View>, denials: &Arc<Denials>) -> HostBroker {
        let own = self.scratch.grants.iter().filter(|(_, access)| access.has(Access::WRITE));
        let own: Vec<_> = own.map(|(path, _)| path.clone()).collect();
        let (seen, denials) = (Arc::clone(view), Arc::clone(denials));
        let writable = move |path: &Path| {
            seen.access(path).has(Access::WRITE) || own.iter().any(|top| path.starts_with(top))
        };
        HostBroker {
            forwarded,
            writable: Arc::new(writable),
            routes: Arc::clone(&self.routes),
            sockets: self.sockets.clone(),
            shared_memory: self.shared_memory.clone(),
            terminals: self.terminals,
            refused: Box::new(move |path| denials.socket(path)),
        }
    }
}

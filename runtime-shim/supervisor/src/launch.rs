//! Builds a sandbox as far as the moment before the command starts. `run` and `doctor` share it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aee_confine::{
    Channel, Context, Ending, Failure, Filters, Handle, Limits, Mediation, MountKind, Network, Order, Report,
    Sandbox, Step, Terminal,
};
use aee_files::{Controls, Kernel, Noted, Places, Regions, Resolved, Unenforced, View};
use aee_plan::{Access, Effect, Endpoint, Maps, Resource};
use aee_quota::{Gpus, KillSwitch, Quotas, Stores};
use rustix::fs::FileType;
use rustix::process::{
    PidfdFlags, Signal, WaitOptions, kill_process, pidfd_open, pidfd_send_signal, waitpid,
};

use crate::brokering::BrokerChannels;
use crate::enforcement::Host;
use crate::landlock_only::{self, LandlockOnlyMode};
use crate::network::{self, Attached, Endpoints, Programs};
use crate::orphans::Orphans;
use crate::unkept::{self, Unkept};
use crate::{Error, Isolation, Options, inspection};

/// About what the kernel needs for an empty file of a tmpfs.
const BYTES_FOR_A_FILE: u64 = 1024;

pub struct Prepared {
    pub sandbox: Sandbox,
    pub host: Host,
    pub endpoints: Endpoints,
    /// The eBPF programs, in direct mode.
    pub kernel: Option<Attached>,
    pub quotas: Quotas,
    pub view: Arc<View>,
    pub regions: Regions,
    /// Once it is settled that there will be no namespaces.
    pub landlock_only_mode: Option<LandlockOnlyMode>,
    pub notices: Vec<String>,
}

/// A sandbox that waits for the order to start.
pub struct Built {
    pub init: Init,
    pub handle: Handle,
    pub broker: BrokerChannels,
    /// Our ends of its terminal or pipes.
    pub ends: Vec<OwnedFd>,
    pub unkept: Unkept,
}

pub fn home() -> PathBuf {
    std::env::home_dir().filter(|home| home.is_absolute()).unwrap_or_else(|| "/nonexistent".into())
}

pub fn is_file(path: &Path) -> bool {
    path.metadata().noted(path).is_some_and(|found| found.is_file())
}

pub fn workspace(given: Option<&Path>) -> Result<PathBuf, Error> {
    let path = given.unwrap_or(Path::new("."));
    let refused = |reason: &dyn std::fmt::Display| {
        Error::Refused(format!("cannot use {} as the workspace: {reason}", path.display()))
    };
    let real = path.canonicalize().map_err(|error| refused(&error))?;
    if !real.is_dir() {
        return Err(refused(&"it is not a directory"));
    }
    if given.is_none() && aee_files::resolve(&home()).path.starts_with(&real) {
        return Err(Error::Refused(format!(
            "the current directory, {}, holds your whole home, so it is not taken as the workspace; \
             change to a project's directory, or name one with --workspace DIR",
            real.display()
        )));
    }
    Ok(real)
}

pub fn prepare(options: &Options, workspace: PathBuf, terminal: Option<Terminal>) -> Result<Prepared, Error> {
    let is_directory =
        |fd| rustix::fs::fstat(fd).is_ok_and(|found| FileType::from_raw_mode(found.st_mode).is_dir());
    if [std::io::stdin().as_fd(), std::io::stdout().as_fd(), std::io::stderr().as_fd()]
        .into_iter()
        .any(is_directory)
    {
        return Err(Error::Refused(
            "a standard stream is a directory, which would lead out of the sandbox; redirect it from a file"
                .to_owned(),
        ));
    }
    let (plan, mut host) = (&options.plan, Host::probe());
    let landlock_abi = host.landlock_abi;
    let directory = std::env::current_dir()
        .ok()
        .filter(|here| here.starts_with(&workspace))
        .unwrap_or_else(|| workspace.clone());
    if options.direct {
        aee_direct::check_host()?;
    }
    let mut rules = Cow::Borrowed(&plan.files);
    let mut gpus = Gpus::expose(&plan.gpu, &mut rules);
    let mut quotas = Quotas::new(plan, options.direct, options.best_effort);
    let listening = Endpoints::listen(plan.network.listening(), &mut host.unenforced);
    let (network, mut endpoints, kernel) = if options.direct {
        let maps = Maps::new(plan)
            .map_err(|error| Error::Refused(format!("--network direct cannot hold this policy: {error}")))?;
        // The `listen` ports were free, and are released here for the sandbox's own servers to take.
        drop(listening);
        host.direct = Some(maps.gateway_ports());
        let (endpoints, kernel) = network::attach(maps, &mut quotas.cgroups, options.audit.is_some())?;
        (Network::Host, endpoints, Some(kernel))
    } else {
        (Network::Own(plan.network.host_loopback()), listening, None)
    };

    let mut environment: BTreeMap<OsString, OsString> = plan.env.apply(std::env::vars_os());
    for name in aee_gateway::proxy_variables().filter(|name| !plan.env.spells_out(name)) {
        environment.remove(OsStr::new(&name));
    }
    let (places, mut controls) = (places(options, workspace), controls(options, &quotas));
    endpoints.inspection = inspection::prepare(options, &places, &mut environment, &mut controls)?;
    let offered = Kernel { landlock_abi, has_listener: host.has_listener };
    let Resolved { mut steps, regions, mut notices, unenforced, view } =
        aee_files::resolve_files(&rules, places, &controls, offered, &mut environment)?;
    let shown = steps.iter().filter(|step| matches!(step.what, MountKind::Bind { devices: true, .. }));
    quotas.cap_gpus(&mut gpus, &shown.map(|step| step.path.as_path()).collect::<Vec<_>>());
    show_cgroups(&mut steps, &quotas);
    notices.extend(gpus.notices);
    endpoints.programs =
        Programs::find(&plan.network, &view.places, environment.get(OsStr::new("PATH")), &mut notices);
    host.unenforced.extend(
        gpus.unmet.into_iter().map(|(origin, reason)| Unenforced { origin, reason }).chain(unenforced),
    );
    let limits = Limits {
        time: plan.limit(Resource::Time).map(|(quota, _)| Duration::from_millis(quota.amount)),
        cgroups: quotas.cgroups.entrances().step("open the sandbox's cgroup")?,
        processes: quotas.fallback(Resource::Processes),
        private_bytes: quotas.fallback(Resource::Memory),
        private_files: plan
            .limit(Resource::Memory)
            .map(|(quota, _)| quota.amount / BYTES_FOR_A_FILE + steps.len() as u64),
        no_real_time: plan.limit(Resource::Cpu).is_some(),
    };
    let sandbox = Sandbox {
        reported: unkept::directories(&steps, &view.places),
        steps: steps.into(),
        landlock_only: None,
        landlock_abi,
        filters: Filters::default(),
        files: Mediation::None,
        network,
        terminal,
        piped: options.server.is_some(),
        limits,
        directory,
        command: options.command.clone(),
        environment,
        probe: options.probe.clone(),
    };
    let view = Arc::new(view);
    Ok(Prepared {
        sandbox,
        host,
        endpoints,
        kernel,
        quotas,
        view,
        regions,
        landlock_only_mode: None,
        notices,
    })
}

fn places(options: &Options, workspace: PathBuf) -> Places {
    let here = std::env::var_os("PWD").map(PathBuf::from).unwrap_or_default();
    let as_typed = Some(here.join(options.workspace.as_deref().unwrap_or(Path::new(""))))
        .filter(|path| path.is_absolute());
    Places { as_typed, ..Places::new(workspace, home()) }
}

fn controls(options: &Options, quotas: &Quotas) -> Controls {
    let log =
        options.audit.as_deref().filter(|log| is_file(log)).and_then(|log| std::path::absolute(log).ok());
    let hidden = log.into_iter().chain(quotas.cgroups.mounts().iter().cloned()).collect();
    let network = &options.plan.network;
    let rules =
        network.connect.iter().filter(|rule| rule.effect == Effect::Allow).cloned().chain(network.gates());
    let name =
        |endpoint: Endpoint| if let aee_plan::Host::Name(name) = endpoint.host { Some(name) } else { None };
    let gateway_names = rules.flat_map(|rule| rule.endpoints).filter_map(name).collect();
    Controls { read_only: options.controls.clone(), hidden, gateway_names, ..Controls::default() }
}

/// Shows the sandbox its own cgroups where runtimes look, so that they size their heaps and thread pools by its limits.
fn show_cgroups(steps: &mut Vec<Step>, quotas: &Quotas) {
    for (mount, own) in quotas.cgroups.views() {
        let step = Step {
            path: mount.to_owned(),
            what: MountKind::BindFrom(own.to_owned()),
            grant: Access::READ,
            create: true,
        };
        steps.insert(steps.partition_point(|other| other.path <= step.path), step);
    }
}

impl Prepared {
    /// The probe for namespaces is the set-up itself, since a host may refuse any step of it.
    pub fn build(&mut self, options: &Options) -> Result<Built, Error> {
        match options.isolation {
            Isolation::Landlock => self.fall_back(options, None)?,
            Isolation::Auto | Isolation::Namespaces => {
                self.settle_brokering(options, self.regions.clone())?
            }
        }
        let built = match self.spawn(options).and_then(|built| self.await_ready(built)) {
            Err(Error::Setup(failure)) if options.isolation == Isolation::Auto && failure.is_of_host() => {
                self.fall_back(options, Some(failure))?;
                self.spawn(options).and_then(|built| self.await_ready(built))?
            }
            built => built?,
        };
        aee_files::check_io_faults()?;
        self.quotas.watch_gpus(built.init.pid);
        self.host.limits = self.quotas.holds.clone();
        Ok(built)
    }

    fn fall_back(&mut self, options: &Options, cause: Option<Failure>) -> Result<(), Error> {
        match (landlock_only::obstacle(options, &self.host), cause) {
            (Some(why), Some(cause)) => Err(Error::NoIsolation(cause, why)),
            (Some(why), None) => Err(Error::Refused(why)),
            (None, cause) => self.become_landlock_only(options, cause),
        }
    }

    fn spawn(&mut self, options: &Options) -> Result<Built, Error> {
        let orphans = self.sandbox.landlock_only.as_ref().map(|_| Orphans::adopt()).transpose();
        let orphans = orphans.step("adopt the sandbox's orphans")?;
        let (service, channels) = self.broker(options)?;
        let (mut channels, endpoints) = (Some(channels), &mut self.endpoints);
        // Init may outlast the shim, and must hold neither its secrets nor its ports.
        let forget = || (channels, *endpoints) = (None, Endpoints::default());
        let handle = aee_confine::spawn(&self.sandbox, service, forget)?;
        let broker = channels.ok_or(rustix::io::Errno::BADF).step("keep the broker's channel")?;
        let control = self.sandbox.landlock_only.as_ref().map(|_| handle.control.try_clone()).transpose();
        let control = control.step("keep the control channel")?;
        let init = Init { pid: handle.init, control, orphans };
        Ok(Built { init, handle, broker, ends: Vec::new(), unkept: Unkept::default() })
    }

    fn await_ready(&mut self, mut built: Built) -> Result<Built, Error> {
        let (mut stores, mut rlimit_binds) = (Stores::default(), false);
        if let Some(landlock_only_mode) = &self.landlock_only_mode {
            stores = landlock_only_mode.stores(built.init.pid);
            built.unkept.directories.extend(landlock_only_mode.open(&self.sandbox.reported));
        }
        let ends = loop {
            match built.handle.control.receive().step("hear from the sandbox's init")? {
                (Report::Ready, descriptors) => break descriptors,
                (Report::Gateway(kinds), descriptors) => {
                    self.endpoints.adopt(kinds.into_iter().zip(descriptors))
                }
                (Report::Stores, descriptors) => {
                    let mut files = descriptors.into_iter().map(File::from);
                    (stores.private, stores.segments) = (files.next(), files.next());
                }
                (Report::Private(index), mut descriptors) => {
                    let path = self.sandbox.reported.get(index).cloned();
                    built.unkept.directories.extend(path.zip(descriptors.pop()));
                }
                (Report::ProcessLimitBinds, _) => rlimit_binds = true,
                (Report::Lacking(part, failure), _) => self.host.lacking.push((part, failure)),
                (Report::Ended(Ending::SetupFailed(failure)), _) => return Err(failure.into()),
                (other, _) => {
                    return Err(Error::Refused(format!(
                        "the sandbox's init reported {other:?} before it was ready"
                    )));
                }
            }
        };
        self.quotas.fall_back(stores, rlimit_binds);
        Ok(Built { ends, ..built })
    }
}

/// Ends the sandbox when dropped, and waits until every process in it is gone.
pub struct Init {
    pub pid: rustix::process::Pid,
    /// Without a PID namespace the others would outlive an init that is killed, so it is left to end them.
    control: Option<Channel>,
    /// Ends those processes if something else has killed init.
    orphans: Option<Orphans>,
}

impl Init {
    /// A function that ends every process of the sandbox, for a thread to call.
    pub fn kill_switch(&self) -> std::io::Result<KillSwitch> {
        if let Some(control) = &self.control {
            let control = control.try_clone()?;
            return Ok(Box::new(move || drop(control.send(&Order::Kill, &[]))));
        }
        let init = pidfd_open(self.pid, PidfdFlags::empty())?;
        Ok(Box::new(move || _ = pidfd_send_signal(&init, Signal::KILL)))
    }
}

impl Drop for Init {
    fn drop(&mut self) {
        if let Some(control) = &self.control {
            control.hang_up();
        }
        let _ = kill_process(self.pid, if self.control.is_some() { Signal::CONT } else { Signal::KILL });
        let ended = rustix::io::retry_on_intr(|| waitpid(Some(self.pid), WaitOptions::empty()));
        let has_cleared_up = matches!(ended, Ok(Some((_, status))) if status.exited());
        if !has_cleared_up && let Some(orphans) = &self.orphans {
            orphans.end();
        }
    }
}

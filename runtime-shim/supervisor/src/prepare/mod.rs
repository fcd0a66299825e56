//! The first step of a run: works out, from the plan and the host, the sandbox that init is to build.
//!
//! Secrets are fetched, ports opened and cgroups made here, but no process is forked. The result assumes
//! namespaces; `landlock_only` converts it where there are none.

mod brokering;
mod inspection;
mod installed_programs;
mod labels;
mod landlock_only;
mod launcher;
mod presentation;

use std::borrow::Cow;
use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aee_broker::LabelSetup;
use aee_confine::{Context, Filters, Limits, Mediation, MountKind, MountStep, Network, Sandbox, Terminal};
use aee_enforcement::Host;
use aee_files::{Controls, Kernel, Places, Regions, ResolvedFiles, Unenforced, View};
use aee_plan::{Access, Effect, Endpoint, Labels, Maps, Plan, Resource};
use aee_quota::{Gpus, Quotas};
use rustix::fs::FileType;

pub use self::brokering::BrokerChannels;
pub use self::inspection::SystemTrust;
use self::inspection::{Environment, is_file, literal_path};
pub use self::installed_programs::resolve as resolve_programs;
pub use self::landlock_only::LandlockOnlyMode;
pub use self::launcher::NoLauncher;
use crate::error::Error;
use crate::network::{self, AttachedEbpf, GatewaySetup, NamedPrograms};
use crate::options::Options;
use crate::signing::{self, SigningAgent, SigningSetup};
use crate::unkept;
use crate::workspace::home;

/// The kernel needs about this much memory for an empty file of a tmpfs.
const BYTES_FOR_A_FILE: u64 = 1024;

/// A sandbox that is ready to be spawned.
///
/// Dropping it removes the cgroups and the private directories, so it must outlive the sandbox's processes.
pub struct Prepared {
    pub sandbox: Sandbox,
    /// This says why the sandbox has no launcher, if it has none.
    pub launcher: Result<(), NoLauncher>,
    pub host: Host,
    pub gateway_setup: GatewaySetup,
    pub signing_agent: Option<SigningAgent>,
    /// In direct mode, these are the eBPF programs.
    pub ebpf: Option<AttachedEbpf>,
    /// This is set once it is settled that there will be no namespaces.
    pub landlock_only_mode: Option<LandlockOnlyMode>,
    pub labels: LabelSetup,
    pub quotas: Quotas,
    pub view: Arc<View>,
    /// These are the regions of the mode that was chosen last.
    pub regions: Regions,
    /// These are lines for the user that have not been printed yet.
    pub notices: Vec<String>,
}

impl Prepared {
    /// `layer_labels` are the labels that the sandbox's layer has from earlier runs.
    pub fn new(
        options: &Options,
        workspace: PathBuf,
        terminal: Option<Terminal>,
        layer_labels: &Labels,
    ) -> Result<Self, Error> {
        refuse_directory_streams()?;
        let plan = &options.plan;
        let mut host = Host::probe();
        host.probe_tracing(&options.plan);
        let directory = std::env::current_dir()
            .ok()
            .filter(|here| here.starts_with(&workspace))
            .unwrap_or_else(|| workspace.clone());
        if options.direct {
            aee_direct::check_host()?;
        }
        let places = places(options, workspace);
        let command = options.command.first();
        if let Some(advice) =
            command.and_then(|name| installed_programs::missing_command(&plan.files, &places, name))
        {
            return Err(Error::NotInstalled(advice));
        }
        let mut rules = Cow::Borrowed(&plan.files);
        let program_notices = installed_programs::resolve(&mut rules, &places)?;
        let mut gpus = Gpus::expose(&plan.gpu, &mut rules);
        let launcher = launcher::check(options);
        if let (Err(why), Some(_)) = (launcher, &options.stay) {
            return Err(Error::Refused(format!("the sandbox could take no command: {why}")));
        }
        let mut quotas = Quotas::new(plan, options.direct, options.best_effort, launcher.is_ok());
        let held_labels = labels::at_launch(options, layer_labels);
        let (network, mut gateway_setup, ebpf) =
            open_network(options, &held_labels.held, &mut host, &mut quotas)?;

        let mut environment = environment(options, &places);
        let mut controls = controls(options, &quotas, &places.workspace)?;
        let (inspection, logins) = inspection::prepare(options, &places, &mut environment, &mut controls)?;
        gateway_setup.inspection = Some(inspection);
        let presented = presentation::read(&plan.files, &places, &mut controls.supplied)?;
        let signing_setup = SigningSetup::find(options, &places, &mut controls, &mut host.unenforced)?;
        let kernel = Kernel { landlock_abi: host.landlock_abi, has_listener: host.has_listener };
        let ResolvedFiles { mut steps, regions, mut notices, unenforced, view } =
            aee_files::resolve_files(&rules, places, &controls, kernel, &mut environment)?;
        presentation::fill_caches(&presented, &logins, &view, &steps)?;
        let signing_agent = match signing_setup {
            Some(setup) => setup.supply(&view, (&mut steps, &mut environment), &mut notices)?,
            None => None,
        };

        let devices = steps.iter().filter(|step| matches!(step.what, MountKind::Bind { devices: true, .. }));
        quotas.cap_gpus(&mut gpus, &devices.map(|step| step.path.as_path()).collect::<Vec<_>>());
        show_cgroups(&mut steps, &quotas);
        notices.extend(gpus.notices);
        notices.extend(program_notices);
        notices.extend(presentation::notices(&presented, &view, &steps));
        gateway_setup.programs = NamedPrograms::find(
            &plan.network,
            &view.places,
            environment.get(OsStr::new("PATH")),
            &mut notices,
        );
        host.unenforced.extend(gpus.unmet.into_iter().map(|(origin, reason)| Unenforced { origin, reason }));
        host.unenforced.extend(unenforced);
        host.unenforced.extend(signing::unenforced_denies(&plan.signing, &view));
        host.unenforced.extend(labels::unenforced(plan, &view, host.has_listener));
        let labels = labels::setup(plan, held_labels, &steps);

        let sandbox = Sandbox {
            limits: limits(plan, &mut quotas, steps.len())?,
            reported: unkept::directories(&steps, &view.places),
            steps: steps.into(),
            landlock_only: None,
            landlock_abi: host.landlock_abi,
            filters: Filters::default(),
            files: Mediation::None,
            network,
            terminal,
            piped: options.server.is_some(),
            directory,
            command: options.command.clone(),
            has_launcher: launcher.is_ok(),
            environment,
            probe: options.probe.clone(),
        };
        let view = Arc::new(view);
        Ok(Self {
            sandbox,
            launcher,
            host,
            gateway_setup,
            signing_agent,
            ebpf,
            landlock_only_mode: None,
            labels,
            quotas,
            view,
            regions,
            notices,
        })
    }

    /// Readies the sandbox for an attempt with namespaces.
    pub fn use_namespaces(&mut self, options: &Options) -> Result<(), Error> {
        self.choose_brokered_calls(options, self.regions.clone())
    }
}

fn refuse_directory_streams() -> Result<(), Error> {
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
    Ok(())
}

/// Opens the `listen` ports or, in direct mode, attaches the eBPF programs.
fn open_network(
    options: &Options,
    held: &Labels,
    host: &mut Host,
    quotas: &mut Quotas,
) -> Result<(Network, GatewaySetup, Option<AttachedEbpf>), Error> {
    let plan = &options.plan.holding(held);
    let may_move = options.stay.is_some() && !options.direct;
    let listening = GatewaySetup::listen(plan.network.listening(), may_move, &mut host.unenforced);
    if !options.direct {
        return Ok((Network::Own(options.plan.network.host_loopback()), listening, None));
    }
    let maps = Maps::new(plan)
        .map_err(|error| Error::Refused(format!("--network direct cannot hold this policy: {error}")))?;
    // The `listen` ports were free, and are released here for the sandbox's own servers to take.
    drop(listening);
    host.direct = Some(maps.gateway_ports());
    let (gateway_setup, ebpf) = network::attach(maps, &mut quotas.cgroups, options.is_audited())?;
    Ok((Network::Host, gateway_setup, Some(ebpf)))
}

/// Returns the variables that the policy passes. One that has the login of the shim's proxy or collector passes
/// only where a rule spells it out.
fn environment(options: &Options, places: &Places) -> Environment {
    let plan = &options.plan;
    let of_collector = options.otlp.iter().flat_map(|_| aee_otlp::HEADER_VARIABLES).map(str::to_owned);
    let mut environment = plan.env.apply(std::env::vars_os());
    for name in aee_gateway::proxy_variables().chain(of_collector).filter(|name| !plan.env.spells_out(name)) {
        environment.remove(OsStr::new(&name));
    }
    for directory in &plan.files.directories {
        if let Some(name) = directory.variable.as_ref().filter(|name| !plan.env.denies(name)) {
            environment.insert(name.into(), literal_path(places, &directory.path).into());
        }
    }
    environment
}

/// Returns the limits that init itself sets or keeps.
fn limits(plan: &Plan, quotas: &mut Quotas, mount_points: usize) -> Result<Limits, Error> {
    Ok(Limits {
        time: plan.limit(Resource::Time).map(|(quota, _)| Duration::from_millis(quota.amount)),
        cgroups: quotas.cgroups.entrances().step("open the sandbox's cgroup")?,
        processes: quotas.fallback(Resource::Processes),
        private_bytes: quotas.fallback(Resource::Memory),
        private_files: plan
            .limit(Resource::Memory)
            .map(|(quota, _)| quota.amount / BYTES_FOR_A_FILE + mount_points as u64),
        no_real_time: plan.limit(Resource::Cpu).is_some(),
    })
}

fn places(options: &Options, workspace: PathBuf) -> Places {
    let here = std::env::var_os("PWD").map(PathBuf::from).unwrap_or_default();
    let as_typed = Some(here.join(options.workspace.as_deref().unwrap_or(Path::new(""))))
        .filter(|path| path.is_absolute());
    Places { as_typed, ..Places::new(workspace, home()) }
}

/// Returns what the sandbox must not change or see, whatever its rules grant.
fn controls(options: &Options, quotas: &Quotas, workspace: &Path) -> Result<Controls, Error> {
    let mut hidden = Vec::new();
    if let Some(log) = &options.audit
        && is_file(log)?
    {
        hidden.extend(std::path::absolute(log));
    }
    hidden.extend_from_slice(quotas.cgroups.mounts());
    let network = &options.plan.network;
    let rules =
        network.connect.iter().filter(|rule| rule.effect == Effect::Allow).cloned().chain(network.gates());
    let name =
        |endpoint: Endpoint| if let aee_plan::Host::Name(name) = endpoint.host { Some(name) } else { None };
    let gateway_names = rules.flat_map(|rule| rule.endpoints).filter_map(name).collect();
    // A wheel installs the shim in a virtual environment, which is often inside the project.
    let own_program = std::env::current_exe().ok().filter(|program| program.starts_with(workspace));
    let read_only = options.controls.iter().cloned().chain(own_program).collect();
    Ok(Controls { read_only, hidden, gateway_names, ..Controls::default() })
}

/// Shows the sandbox its own cgroups where runtimes look, so that they size their heaps and thread pools by
/// its limits.
fn show_cgroups(steps: &mut Vec<MountStep>, quotas: &Quotas) {
    for (mount, own) in quotas.cgroups.views() {
        let step = MountStep {
            path: mount.to_owned(),
            what: MountKind::BindFrom(own.to_owned()),
            grant: Access::READ,
            create: true,
        };
        steps.insert(steps.partition_point(|other| other.path <= step.path), step);
    }
}

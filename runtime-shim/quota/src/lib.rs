//! Enforces a sandbox's limits in the best way that the host offers, and gives the sandbox its GPUs.
//!
//! | Limit | First choice | Otherwise |
//! |---|---|---|
//! | `memory` | A cgroup | Watched |
//! | `cpu` | A cgroup | Unenforced |
//! | `processes` | A cgroup | RLIMIT_NPROC, or watched for root, whom that does not limit |
//! | `gpu memory` | The driver's cap on a cgroup | Watched |
//! | `gpu compute` | Watched | |
//!
//! `limit time` is enforced by the sandbox's init.

mod cgroup;
mod gpu;
mod memory;
mod pause;
mod processes;
mod stores;
mod tree;
mod watch;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use aee_plan::{Limit, Origin, Plan, Quota, Resource};

pub use crate::cgroup::{CgroupError, Cgroups, sweep_cgroups};
pub use crate::gpu::{GpuError, Gpus, describe as describe_gpus};
pub use crate::pause::{OwnProcesses, TraceePauser};
pub use crate::processes::ProcessRlimit;
pub use crate::stores::{MemoryStores, TMPFS_MAGIC, TemporaryTree, UnlinkedFiles};
pub use crate::tree::{ProcessTree, shows_own_processes};
pub use crate::watch::{KillSwitch, Notice, PauseGuard, Watch};
use crate::watch::{Meter, WatchedLimit};

const BY_CGROUP: [Resource; 3] = [Resource::Memory, Resource::Cpu, Resource::Processes];

/// How a limit is enforced on this host, with a note for the user.
#[derive(Clone, Debug, PartialEq)]
pub enum LimitEnforcement {
    /// The kernel or the GPU driver refuses use past the limit.
    Kernel(String),
    /// A thread measures use, and ends or pauses the sandbox when it is over the limit.
    Watched(String),
    Unenforced(String),
}

/// One sandbox's limits, and the means that enforce each.
pub struct Quotas {
    pub cgroups: Cgroups,
    /// How each limit is enforced. It is complete after `fall_back` and `watch_gpus`.
    pub holds: HashMap<Resource, LimitEnforcement>,
    limits: HashMap<Resource, (Quota, Origin)>,
    /// The reason, for each limit that no cgroup enforces.
    fallbacks: HashMap<Resource, CgroupError>,
    watched_limits: Vec<WatchedLimit>,
    /// The GPU limits whose meters wait to be started.
    gpus_to_watch: Vec<(Resource, gpu::Driver)>,
    /// The v2 cgroup that pauses the sandbox, and that a GPU driver caps.
    freezer: Option<PathBuf>,
    /// How many of the sandbox's processes are the shim's own.
    uncounted: u64,
}

/// Says in one line which cgroup version would enforce each limit on this host, for `doctor`.
pub fn describe_cgroups() -> Result<String, CgroupError> {
    let mut cgroups =
        Cgroups::new(&BY_CGROUP.map(|resource| cgroup::controller(resource).unwrap_or_default()), false);
    let probe = |(resource, amount): (Resource, u64)| {
        cgroups
            .set_limit(Quota { resource, amount }, 0)
            .map(|(_, version)| format!("{} on v{version}", resource.name()))
    };
    Ok(BY_CGROUP.into_iter().zip([1 << 30, 1000, 1]).map(probe).collect::<Result<Vec<_>, _>>()?.join(", "))
}

impl Quotas {
    /// Makes the cgroups. With `unified` there is a v2 one, if the host allows, even where no limit needs it.
    /// With `best_effort`, every limit is optional. A launcher does not count toward `limit processes`.
    pub fn new(plan: &Plan, unified: bool, best_effort: bool, has_launcher: bool) -> Self {
        let all = BY_CGROUP.into_iter().chain([Resource::GpuMemory, Resource::GpuCompute]);
        // The lowest limit on a resource stands for the others, so it is optional only if they all are.
        let with_optional = |(quota, origin): (Quota, &Origin)| {
            let mut alike =
                plan.limits.iter().map(Limit::parts).filter(|(other, _)| other.resource == quota.resource);
            let optional = best_effort || alike.all(|(_, origin)| origin.optional);
            (quota.resource, (quota, Origin { optional, ..origin.clone() }))
        };
        let limits: HashMap<_, _> =
            all.filter_map(|resource| plan.limit(resource)).map(with_optional).collect();
        let has = |resource| limits.contains_key(&resource);
        let mut controllers: Vec<_> =
            limits.keys().filter_map(|resource| cgroup::controller(*resource)).collect();
        if has(Resource::GpuMemory) {
            controllers.push(cgroup::DEVICE_MEMORY);
        }
        let for_gpu = has(Resource::GpuMemory) || has(Resource::GpuCompute);
        let mut cgroups = Cgroups::new(&controllers, unified || for_gpu);
        let freezer = if for_gpu { cgroups.unified().ok().map(|(path, _)| path.to_owned()) } else { None };

        let mut quotas = Self {
            cgroups,
            holds: HashMap::new(),
            limits,
            fallbacks: HashMap::new(),
            watched_limits: Vec::new(),
            gpus_to_watch: Vec::new(),
            freezer,
            uncounted: has_launcher.into(),
        };
        for resource in BY_CGROUP {
            let Some((quota, _)) = quotas.limits.get(&resource) else { continue };
            match quotas.cgroups.set_limit(*quota, quotas.uncounted) {
                Ok((meter, version)) => quotas.add(
                    resource,
                    LimitEnforcement::Kernel(format!("by a v{version} cgroup")),
                    Some(Box::new(meter)),
                ),
                Err(reason) => drop(quotas.fallbacks.insert(resource, reason)),
            }
        }
        quotas.cgroups.join_v1_controllers_for_java();
        if let Some(reason) = quotas.fallbacks.get(&Resource::Cpu) {
            quotas.add(
                Resource::Cpu,
                LimitEnforcement::Unenforced(format!("it needs a cgroup: {reason}")),
                None,
            );
        }
        quotas
    }

    fn add(&mut self, resource: Resource, enforcement: LimitEnforcement, meter: Option<Box<dyn Meter>>) {
        if matches!(enforcement, LimitEnforcement::Watched(_))
            && let Some(reason) = tree::why_unwatchable()
        {
            return self.add(resource, LimitEnforcement::Unenforced(reason), None);
        }
        self.holds.insert(resource, enforcement);
        if let Some(meter) = meter
            && let Some((quota, origin)) = self.limits.get(&resource)
        {
            self.watched_limits.push(WatchedLimit::new(*quota, origin.clone(), meter));
        }
    }

    fn amount(&self, resource: Resource) -> Option<u64> {
        self.limits.get(&resource).map(|(quota, _)| quota.amount)
    }

    /// Returns the amount of a limit, if no cgroup enforces it.
    pub fn fallback(&self, resource: Resource) -> Option<u64> {
        self.amount(resource).filter(|_| self.fallbacks.contains_key(&resource))
    }

    /// Decides how to enforce the GPU limits, for the devices among the files that the sandbox is `shown`.
    pub fn cap_gpus(&mut self, gpus: &mut Gpus, shown: &[&Path]) {
        for resource in [Resource::GpuMemory, Resource::GpuCompute] {
            let Some(amount) = self.amount(resource) else { continue };
            let enforcement = match gpus.reachable(shown) {
                None => LimitEnforcement::Kernel("the sandbox has no GPU".to_owned()),
                Some(_) if (resource, amount) == (Resource::GpuCompute, 100) => {
                    LimitEnforcement::Kernel("a GPU has no more time than that".to_owned())
                }
                Some(Err(error)) => LimitEnforcement::Unenforced(error.to_string()),
                Some(Ok(driver)) => {
                    let capped = resource == Resource::GpuMemory
                        && self.freezer.as_ref().is_some_and(|cgroup| driver.cap_memory(cgroup, amount));
                    // The driver caps each device by itself, and the limit is on their sum.
                    if !capped || driver.devices.len() > 1 {
                        self.gpus_to_watch.push((resource, driver));
                        continue;
                    }
                    LimitEnforcement::Kernel("the driver refuses an allocation past it".to_owned())
                }
            };
            self.add(resource, enforcement, None);
        }
    }

    /// Starts the meters of the GPU limits that must be watched. They run threads, so call this only once the
    /// sandbox's init has been forked.
    pub fn watch_gpus(&mut self) {
        for (resource, driver) in std::mem::take(&mut self.gpus_to_watch) {
            let amount = self.amount(resource).unwrap_or(0);
            let started: Result<(Box<dyn Meter>, _), _> = match resource {
                Resource::GpuMemory => gpu::GpuMemoryMeter::new(amount, driver)
                    .map(|meter| (Box::new(meter) as _, "over it, the sandbox is ended")),
                _ if self.freezer.is_none() && !aee_sys::can_trace_children() => Err(GpuError::CannotPause),
                _ => gpu::GpuComputeMeter::new(amount, driver)
                    .map(|meter| (Box::new(meter) as _, "over its share, the sandbox is paused in turns")),
            };
            match started {
                Ok((meter, note)) => {
                    self.add(resource, LimitEnforcement::Watched(note.to_owned()), Some(meter))
                }
                Err(error) => self.add(resource, LimitEnforcement::Unenforced(error.to_string()), None),
            }
        }
    }

    /// Decides how to enforce the limits that no cgroup does, from what the sandbox's init has reported.
    pub fn fall_back(&mut self, stores: MemoryStores, rlimit_binds: bool) {
        let watched = |reason| {
            LimitEnforcement::Watched(format!(
                "over it, the sandbox is ended; there is no cgroup to hold it: {reason}"
            ))
        };
        let without_cgroup = |resource| self.amount(resource).zip(self.fallbacks.get(&resource).cloned());
        let [memory, processes] = [Resource::Memory, Resource::Processes].map(without_cgroup);
        if let Some((amount, reason)) = memory {
            self.add(
                Resource::Memory,
                watched(reason),
                Some(Box::new(memory::MemoryMeter::new(amount, stores))),
            );
        }
        if let Some((amount, reason)) = processes {
            let enforcement = if rlimit_binds {
                LimitEnforcement::Kernel("by RLIMIT_NPROC".to_owned())
            } else {
                watched(reason)
            };
            self.add(
                Resource::Processes,
                enforcement,
                Some(Box::new(processes::ProcessMeter::new(amount, rlimit_binds, self.uncounted))),
            );
        }
    }

    /// Returns the process limit, if RLIMIT_NPROC may be what enforces it.
    pub fn by_rlimit(&self) -> Option<ProcessRlimit> {
        let (quota, origin) = self
            .limits
            .get(&Resource::Processes)
            .filter(|_| self.fallbacks.contains_key(&Resource::Processes))?;
        Some(ProcessRlimit::new(*quota, origin))
    }

    /// Starts the thread that reads the meters. Returns `None` if there is no meter.
    pub fn watch(
        &mut self,
        own: OwnProcesses,
        kill_switch: impl FnOnce() -> io::Result<KillSwitch>,
    ) -> io::Result<Option<Watch>> {
        let needed =
            self.holds.values().any(|enforcement| matches!(enforcement, LimitEnforcement::Watched(_)));
        let watched_limits = std::mem::take(&mut self.watched_limits);
        if watched_limits.is_empty() {
            return Ok(None);
        }
        Watch::start(watched_limits, own, kill_switch()?, self.freezer.clone(), needed).map(Some)
    }
}

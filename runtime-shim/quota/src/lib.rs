//! Holds a sandbox to its limits, in the best way that the host has, and gives it its GPUs.
//!
//! | Limit | First choice | Otherwise |
//! |---|---|---|
//! | `memory` | A cgroup | Watched |
//! | `cpu` | A cgroup | Unenforced |
//! | `processes` | A cgroup | RLIMIT_NPROC, or watched for root, whom that does not bind |
//! | `gpu memory` | The driver's cap on a cgroup | Watched |
//! | `gpu compute` | Watched | |
//!
//! `limit time` is held by the sandbox's init.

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
use rustix::process::Pid;

pub use crate::cgroup::Cgroups;
pub use crate::gpu::{Gpus, describe as describe_gpus};
pub use crate::pause::Brake;
pub use crate::processes::ByRlimit;
pub use crate::stores::{Stores, TMPFS_MAGIC, TemporaryTree, UnlinkedFiles};
pub use crate::tree::{Tree, shows_own_processes};
use crate::watch::{Gauge, Meter};
pub use crate::watch::{KillSwitch, Notice, PauseGuard, Watch};

const BY_CGROUP: [Resource; 3] = [Resource::Memory, Resource::Cpu, Resource::Processes];

/// How a limit is held, with a note for the user.
#[derive(Clone, Debug, PartialEq)]
pub enum Hold {
    Kernel(String),
    Watched(String),
    Unenforced(String),
}

pub struct Quotas {
    pub cgroups: Cgroups,
    pub holds: HashMap<Resource, Hold>,
    limits: HashMap<Resource, (Quota, Origin)>,
    /// For each limit that no cgroup holds, why not.
    fallbacks: HashMap<Resource, String>,
    gauges: Vec<Gauge>,
    /// The GPU limits whose meters wait to be started.
    gpus_to_watch: Vec<(Resource, gpu::Driver)>,
    /// The v2 cgroup that pauses the sandbox, and that a GPU driver caps.
    freezer: Option<PathBuf>,
}

/// Which version of cgroup would hold each limit here, in a line.
pub fn describe_cgroups() -> Result<String, String> {
    let mut cgroups =
        Cgroups::new(&BY_CGROUP.map(|resource| cgroup::controller(resource).unwrap_or_default()), false);
    let probe = |(resource, amount): (Resource, u64)| {
        cgroups
            .hold(Quota { resource, amount })
            .map(|(_, version)| format!("{} on v{version}", resource.name()))
    };
    Ok(BY_CGROUP.into_iter().zip([1 << 30, 1000, 1]).map(probe).collect::<Result<Vec<_>, _>>()?.join(", "))
}

impl Quotas {
    /// Makes the cgroups. With `unified` there is a v2 one, if the host allows, even where no limit needs it.
    /// With `best_effort`, every limit is optional.
    pub fn new(plan: &Plan, unified: bool, best_effort: bool) -> Self {
        let all = BY_CGROUP.into_iter().chain([Resource::GpuMemory, Resource::GpuCompute]);
        // The lowest stands for the others, so it is optional only if they all are.
        let own = |(quota, origin): (Quota, &Origin)| {
            let mut alike =
                plan.limits.iter().map(Limit::parts).filter(|(other, _)| other.resource == quota.resource);
            let optional = best_effort || alike.all(|(_, origin)| origin.optional);
            (quota.resource, (quota, Origin { optional, ..origin.clone() }))
        };
        let limits: HashMap<_, _> = all.filter_map(|resource| plan.limit(resource)).map(own).collect();
        let has = |resource| limits.contains_key(&resource);
        let controllers = limits.keys().filter_map(|resource| cgroup::controller(*resource));
        let controllers: Vec<_> =
            controllers.chain(has(Resource::GpuMemory).then_some(cgroup::DEVICE_MEMORY)).collect();
        let for_gpu = has(Resource::GpuMemory) || has(Resource::GpuCompute);
        let mut cgroups = Cgroups::new(&controllers, unified || for_gpu);
        let freezer = for_gpu.then(|| cgroups.unified().ok().map(|(path, _)| path.to_owned())).flatten();
        let (holds, fallbacks, gauges, gpus_to_watch) = Default::default();
        let mut quotas = Self { cgroups, holds, limits, fallbacks, gauges, gpus_to_watch, freezer };
        for resource in BY_CGROUP {
            let Some((quota, _)) = quotas.limits.get(&resource) else { continue };
            match quotas.cgroups.hold(*quota) {
                Ok((meter, version)) => quotas.add(
                    resource,
                    Hold::Kernel(format!("by a v{version} cgroup")),
                    Some(Box::new(meter)),
                ),
                Err(reason) => drop(quotas.fallbacks.insert(resource, reason)),
            }
        }
        quotas.cgroups.complete_v1();
        if let Some(reason) = quotas.fallbacks.get(&Resource::Cpu) {
            quotas.add(Resource::Cpu, Hold::Unenforced(format!("it needs a cgroup: {reason}")), None);
        }
        quotas
    }

    fn add(&mut self, resource: Resource, hold: Hold, meter: Option<Box<dyn Meter>>) {
        if let Some(reason) = matches!(hold, Hold::Watched(_)).then(tree::obstacle).flatten() {
            return self.add(resource, Hold::Unenforced(reason), None);
        }
        self.holds.insert(resource, hold);
        let limit = self.limits.get(&resource).cloned();
        self.gauges.extend(limit.zip(meter).map(|((quota, origin), meter)| Gauge::new(quota, origin, meter)));
    }

    fn amount(&self, resource: Resource) -> Option<u64> {
        self.limits.get(&resource).map(|(quota, _)| quota.amount)
    }

    /// The amount of a limit that no cgroup holds.
    pub fn fallback(&self, resource: Resource) -> Option<u64> {
        self.amount(resource).filter(|_| self.fallbacks.contains_key(&resource))
    }

    /// Settles the GPU limits, for the devices among the files that the sandbox is `shown`.
    pub fn cap_gpus(&mut self, gpus: &mut Gpus, shown: &[&Path]) {
        for resource in [Resource::GpuMemory, Resource::GpuCompute] {
            let Some(amount) = self.amount(resource) else { continue };
            let hold = match gpus.reachable(shown) {
                None => Hold::Kernel("the sandbox has no GPU".to_owned()),
                Some(_) if (resource, amount) == (Resource::GpuCompute, 100) => {
                    Hold::Kernel("a GPU has no more time than that".to_owned())
                }
                Some(Err(reason)) => Hold::Unenforced(reason),
                Some(Ok(driver)) => {
                    let capped = resource == Resource::GpuMemory
                        && self.freezer.as_ref().is_some_and(|cgroup| driver.cap_memory(cgroup, amount));
                    // The driver caps each device by itself, and the limit is on their sum.
                    if !capped || driver.devices.len() > 1 {
                        self.gpus_to_watch.push((resource, driver));
                        continue;
                    }
                    Hold::Kernel("the driver refuses an allocation past it".to_owned())
                }
            };
            self.add(resource, hold, None);
        }
    }

    /// Starts threads, so call it once the sandbox's init has been forked.
    pub fn watch_gpus(&mut self, init: Pid) {
        for (resource, driver) in std::mem::take(&mut self.gpus_to_watch) {
            let amount = self.amount(resource).unwrap_or(0);
            let started: Result<(Box<dyn Meter>, _), _> = match resource {
                Resource::GpuMemory => gpu::Memory::new(amount, driver)
                    .map(|meter| (Box::new(meter) as _, "over it, the sandbox is ended")),
                _ if self.freezer.is_none() && !pause::can_trace(init) => {
                    Err("pausing takes a v2 cgroup or ptrace, and this user has neither".to_owned())
                }
                _ => gpu::Compute::new(amount, driver)
                    .map(|meter| (Box::new(meter) as _, "over its share, the sandbox is paused in turns")),
            };
            match started {
                Ok((meter, note)) => self.add(resource, Hold::Watched(note.to_owned()), Some(meter)),
                Err(reason) => self.add(resource, Hold::Unenforced(reason), None),
            }
        }
    }

    /// Settles the limits that no cgroup holds, with what the sandbox's init has reported.
    pub fn fall_back(&mut self, stores: Stores, rlimit_binds: bool) {
        let watched = |reason| {
            Hold::Watched(format!("over it, the sandbox is ended; there is no cgroup to hold it: {reason}"))
        };
        let without_cgroup = |resource| self.amount(resource).zip(self.fallbacks.get(&resource).cloned());
        let [memory, processes] = [Resource::Memory, Resource::Processes].map(without_cgroup);
        if let Some((amount, reason)) = memory {
            self.add(Resource::Memory, watched(reason), Some(Box::new(memory::Memory::new(amount, stores))));
        }
        if let Some((amount, reason)) = processes {
            let hold =
                if rlimit_binds { Hold::Kernel("by RLIMIT_NPROC".to_owned()) } else { watched(reason) };
            self.add(
                Resource::Processes,
                hold,
                Some(Box::new(processes::Processes::new(amount, rlimit_binds))),
            );
        }
    }

    /// The process limit, where RLIMIT_NPROC may be what holds it.
    pub fn by_rlimit(&self) -> Option<ByRlimit> {
        let (quota, origin) = self
            .limits
            .get(&Resource::Processes)
            .filter(|_| self.fallbacks.contains_key(&Resource::Processes))?;
        Some(ByRlimit::new(*quota, origin))
    }

    /// `None` if there is nothing to watch.
    pub fn watch(
        &mut self,
        init: (Pid, Brake),
        kill_switch: impl FnOnce() -> io::Result<KillSwitch>,
    ) -> io::Result<Option<Watch>> {
        let needed = self.holds.values().any(|hold| matches!(hold, Hold::Watched(_)));
        let gauges = Some(std::mem::take(&mut self.gauges)).filter(|gauges| !gauges.is_empty());
        gauges
            .map(|gauges| Watch::start(gauges, init, kill_switch()?, self.freezer.clone(), needed))
            .transpose()
    }
}

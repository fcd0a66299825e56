//! The sandbox's cgroups: one in each hierarchy that it needs.
//!
//! They are always made under the caller's own cgroup, or in a scope from systemd.

mod error;
mod group;
mod hierarchy;
mod janitor;
mod settings;
mod systemd;
mod unified;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use aee_plan::Quota;

pub use self::error::CgroupError;
use self::group::OwnedCgroup;
pub use self::group::write;
use self::hierarchy::{Hierarchies, Hierarchy};
use self::janitor::Janitor;
pub use self::settings::{CgroupLimit, controller};
use self::unified::ParentCgroup;

/// The controller through which a GPU driver may cap its memory. It is optional, since the driver has another
/// way.
pub const DEVICE_MEMORY: &str = "dmem";

/// The cgroups of one sandbox. Each is made when it is first needed, and removed when this value is dropped.
pub struct Cgroups {
    groups: Vec<(Hierarchy, OwnedCgroup)>,
    /// This field and the next two are dropped after `groups`, whose removal needs them.
    _janitor: Option<Janitor>,
    parent: Result<ParentCgroup, CgroupError>,
    hierarchies: Hierarchies,
}

/// Removes the cgroups that earlier runs left in this process's own, because they were killed.
pub fn sweep_cgroups() {
    for hierarchy in Hierarchies::read().useful {
        group::sweep(&hierarchy.own_cgroup);
    }
}

impl Cgroups {
    /// Prepares to make cgroups with these controllers. If `unified`, it prepares for a v2 cgroup in any
    /// case.
    pub(crate) fn new(controllers: &[&str], unified: bool) -> Self {
        let needed = unified || !controllers.is_empty();
        let mut hierarchies = if needed { Hierarchies::read() } else { Hierarchies::default() };
        if unified {
            hierarchies.mount_unified();
        }
        let wanted: Vec<_> =
            controllers.iter().copied().filter(|name| hierarchies.v1_with(name).is_none()).collect();
        let own = hierarchies.unified().filter(|_| unified || !wanted.is_empty());
        let mut parent = own.ok_or(CgroupError::NotMounted).and_then(|own| {
            // A cgroup with no controllers still takes eBPF programs, and can be frozen.
            ParentCgroup::find(own, &wanted).or_else(|reason| {
                if unified && !wanted.is_empty() { ParentCgroup::find(own, &[]) } else { Err(reason) }
            })
        });
        let places = hierarchies.useful.iter().chain(parent.iter().map(|parent| &parent.hierarchy));
        let mut places: Vec<_> = places.map(|hierarchy| hierarchy.own_cgroup.clone()).collect();
        places.retain(|own| rustix::fs::access(own, rustix::fs::Access::WRITE_OK).is_ok());
        let run = std::process::id();
        let clear_up = || {
            let parent = std::mem::replace(&mut parent, Err(CgroupError::NotMounted));
            let home = parent.as_ref().map(ParentCgroup::home).unwrap_or_default();
            for place in &places {
                group::sweep_after(run, place, &home);
            }
        };
        // If no janitor can be started, the next run sweeps.
        let _janitor = if places.is_empty() { None } else { Janitor::start(clear_up).ok() };
        Self { groups: Vec::new(), _janitor, parent, hierarchies }
    }

    /// Returns our cgroup in the v1 hierarchy that has `controller`, or else in v2. Makes it on first use.
    fn group(&mut self, controller: &str) -> Result<&(Hierarchy, OwnedCgroup), CgroupError> {
        let hierarchy = match self.hierarchies.v1_with(controller) {
            Some(v1) => v1,
            None => &self.parent.as_ref().map_err(Clone::clone)?.hierarchy,
        };
        if !self.groups.iter().any(|(own, _)| own == hierarchy) {
            let refused = |error: io::Error| CgroupError::Create {
                parent: hierarchy.own_cgroup.clone(),
                reason: error.to_string(),
            };
            self.groups
                .push((hierarchy.clone(), OwnedCgroup::create(&hierarchy.own_cgroup).map_err(refused)?));
        }
        // The group is in the list by this point, so the error is never returned.
        self.groups.iter().find(|(own, _)| own == hierarchy).ok_or(CgroupError::NotMounted)
    }

    /// Sets a limit in the cgroup that has its controller. Also returns the cgroup version, 1 or 2.
    pub(crate) fn set_limit(
        &mut self,
        quota: Quota,
        uncounted: u64,
    ) -> Result<(CgroupLimit, u8), CgroupError> {
        let controller = controller(quota.resource).unwrap_or_default();
        let (hierarchy, group) = self.group(controller)?;
        let refused = |error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => {
                CgroupError::NoController { parent: hierarchy.own_cgroup.clone(), controller }
            }
            _ => CgroupError::SetLimit { cgroup: group.path.clone(), reason: error.to_string() },
        };
        let limit =
            CgroupLimit::set(&group.path, hierarchy.is_unified(), quota, uncounted).map_err(refused)?;
        Ok((limit, 1 + u8::from(hierarchy.is_unified())))
    }

    /// Java ignores v1 limits unless it finds all of these controllers, so the sandbox gets a cgroup in each.
    pub(crate) fn join_v1_controllers_for_java(&mut self) {
        let all = ["memory", "cpu", "cpuacct", "cpuset"];
        let sizes_runtimes = |(hierarchy, _): &(Hierarchy, OwnedCgroup)| {
            hierarchy.controllers.iter().any(|name| all.contains(&name.as_str()))
        };
        if !self.groups.iter().any(sizes_runtimes) {
            return;
        }
        for controller in all {
            if self.hierarchies.v1_with(controller).is_none() {
                continue;
            }
            let Ok((hierarchy, group)) = self.group(controller) else { continue };
            // A new cpuset is empty, and takes no process until it is filled.
            let inherit = |name| {
                std::fs::read_to_string(hierarchy.own_cgroup.join(name))
                    .and_then(|value| write(&group.path.join(name), &value))
            };
            if controller == "cpuset"
                && ["cpuset.cpus", "cpuset.mems"].into_iter().try_for_each(inherit).is_err()
            {
                self.groups.retain(|(own, _)| own.controllers != ["cpuset"]);
            }
        }
    }

    /// Returns the path and the directory of the sandbox's v2 cgroup.
    pub fn unified(&mut self) -> Result<(&Path, BorrowedFd<'_>), CgroupError> {
        self.group("").map(|(_, group)| (group.path.as_path(), group.as_fd()))
    }

    /// Runs `work` with this process in the sandbox's v2 cgroup, and then moves back. A socket stays in the
    /// cgroup that it was made in.
    pub fn visit<T>(&mut self, work: impl FnOnce() -> io::Result<T>) -> Result<T, CgroupError> {
        let inside = self.unified()?.0.to_owned();
        let home = self.parent.as_ref().map_err(Clone::clone)?.home();
        let result = unified::enter(&inside).and_then(|()| work());
        unified::enter(&home)
            .and(result)
            .map_err(|error| CgroupError::Visit { cgroup: inside, reason: error.to_string() })
    }

    /// Opens the files through which a process joins the sandbox's cgroups, by writing `0` to each.
    pub fn entrances(&self) -> io::Result<Vec<OwnedFd>> {
        // Moving one thread, as v1 can, does not wait for a lock that the whole host shares.
        let file = |hierarchy: &Hierarchy| if hierarchy.is_unified() { "cgroup.procs" } else { "tasks" };
        let open = |(hierarchy, group): &(Hierarchy, OwnedCgroup)| {
            File::options().write(true).open(group.path.join(file(hierarchy)))
        };
        self.groups.iter().map(|group| open(group).map(OwnedFd::from)).collect()
    }

    /// Returns the mount points of the host's cgroup file systems, through which a process could leave or
    /// change its cgroup.
    pub fn mounts(&self) -> &[PathBuf] {
        if self.groups.is_empty() { &[] } else { &self.hierarchies.mounts }
    }

    /// Returns each hierarchy's mount point, with our cgroup in it.
    pub fn views(&self) -> impl Iterator<Item = (&Path, &Path)> {
        self.groups
            .iter()
            .filter_map(|(hierarchy, group)| Some((hierarchy.mount.as_deref()?, group.path.as_path())))
    }
}

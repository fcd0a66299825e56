//! The part of the limits that init and the command's process apply themselves: cgroups and rlimits.
//!
//! The cgroups are made, and other limits are watched, by `aee-quota` in the supervisor.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, getrlimit, setrlimit, waitpid};

use crate::{Context, Failure};

/// The limits that are applied from inside the sandbox.
#[derive(Default)]
pub struct Limits {
    pub time: Option<Duration>,
    /// The files to which the command's process writes to join its cgroups. Init stays outside them, so that
    /// no limit can starve or kill it.
    pub cgroups: Vec<OwnedFd>,
    /// The value for RLIMIT_NPROC, which counts within the sandbox's user namespace.
    pub processes: Option<u64>,
    /// The size of the private directories' tmpfs. It is set where no cgroup limits memory.
    pub private_bytes: Option<u64>,
    /// How many files the private directories may hold. The broker makes them, so no cgroup counts their
    /// inodes.
    pub private_files: Option<u64>,
    /// Forbids real-time scheduling, since a real-time thread would run past a CPU quota.
    pub no_real_time: bool,
}

impl Limits {
    /// Applies the limits to the process that becomes the command. `own_tasks`, which are init's threads and
    /// the launcher, count toward RLIMIT_NPROC too.
    pub(crate) fn enter(&self, own_tasks: u64) -> Result<(), Failure> {
        for cgroup in &self.cgroups {
            rustix::io::write(cgroup, b"0").step("join the sandbox's cgroup")?;
        }
        let with_init = self.processes.map(|count| count + own_tasks);
        for (resource, most) in
            [(Resource::Nproc, with_init), (Resource::Rtprio, self.no_real_time.then_some(0))]
        {
            let Some(most) = most else { continue };
            let Rlimit { current, maximum } = getrlimit(resource);
            let lower = |limit: Option<u64>| Some(limit.map_or(most, |limit| limit.min(most)));
            setrlimit(resource, Rlimit { current: lower(current), maximum: lower(maximum) })
                .step("lower a resource limit")?;
        }
        Ok(())
    }
}

/// Forks a child that exits at once, with RLIMIT_NPROC set to `count`. Returns its process ID, or `None` if
/// the limit refused it. The kernel never refuses the host's root.
pub fn probe_process_limit(count: u64) -> io::Result<Option<Pid>> {
    let before = getrlimit(Resource::Nproc);
    setrlimit(Resource::Nproc, Rlimit { current: Some(count), ..before })?;
    let child = aee_sys::fork(|| 0);
    setrlimit(Resource::Nproc, before)?;
    match child {
        Ok(child) => Ok(waitpid(Some(child), WaitOptions::empty()).map(|_| Some(child))?),
        Err(error) if Errno::from_io_error(&error) == Some(Errno::AGAIN) => Ok(None),
        Err(error) => Err(error),
    }
}

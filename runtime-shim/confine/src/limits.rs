//! What the sandbox's own processes must do for its limits to hold.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, getrlimit, setrlimit, waitpid};

use crate::{Context, Failure};

#[derive(Default)]
pub struct Limits {
    pub time: Option<Duration>,
    /// The command joins a cgroup by each. Init stays outside, so that no limit can starve or kill it.
    pub cgroups: Vec<OwnedFd>,
    /// For RLIMIT_NPROC, which counts within the sandbox's user namespace.
    pub processes: Option<u64>,
    /// The size of the private directories, where memory is only watched.
    pub private_bytes: Option<u64>,
    /// How many files they may hold. The broker makes them, so no cgroup counts their inodes.
    pub private_files: Option<u64>,
    /// A real-time thread would run past a CPU quota.
    pub no_real_time: bool,
}

impl Limits {
    /// For the process that becomes the command. `init_threads` count toward RLIMIT_NPROC too.
    pub(crate) fn enter(&self, init_threads: u64) -> Result<(), Failure> {
        self.cgroups
            .iter()
            .try_for_each(|cgroup| rustix::io::write(cgroup, b"0").map(drop))
            .step("join the sandbox's cgroup")?;
        let with_init = self.processes.map(|count| count + init_threads);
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

/// The next process ID, or `None` if RLIMIT_NPROC at `count` refuses init a child now. It never refuses the host's root.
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

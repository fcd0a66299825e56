//! Ends the processes of a sandbox without a PID namespace whose init was killed.
//!
//! The shim is a subreaper, so they become its children. It may have other children: a shell that
//! runs `exec aee-shim` hands over its own jobs. Those are told apart, and left alone.

use std::io;
use std::time::Duration;

use aee_confine::{WAIT_FOR_ALL, children};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, waitpid};

const KILL_ROUND_PAUSE: Duration = Duration::from_micros(100);

/// Tells the sandbox's orphans from the shim's other children.
pub struct Orphans {
    /// The children that the shim had before the sandbox existed.
    inherited_children: Vec<Pid>,
}

impl Orphans {
    /// Makes the shim a subreaper. Call it before init is forked.
    pub fn adopt() -> io::Result<Self> {
        set_child_subreaper(Some(getpid()))?;
        Ok(Self { inherited_children: children(getpid()) })
    }

    /// Kills and reaps the sandbox's processes until none is left, since each that is killed hands its own
    /// children to the shim. Call it when init has been reaped.
    pub fn end(&self) {
        let own_filters = seccomp_filters(getpid());
        loop {
            let mut found = false;
            for child in
                children(getpid()).into_iter().filter(|child| !self.inherited_children.contains(child))
            {
                // The orphan of an inherited child is adopted too, but lacks the sandbox's seccomp filter.
                found |= seccomp_filters(child) > own_filters && kill_process(child, Signal::KILL).is_ok();
                found |= matches!(waitpid(Some(child), WaitOptions::NOHANG | WAIT_FOR_ALL), Ok(Some(_)));
            }
            if !found {
                return;
            }
            std::thread::sleep(KILL_ROUND_PAUSE);
        }
    }
}

/// Returns the highest number of seccomp filters on any thread of `process`, since its main thread may have
/// ended.
fn seccomp_filters(process: Pid) -> Option<u32> {
    let threads = std::fs::read_dir(format!("/proc/{}/task", process.as_raw_pid())).ok()?;
    let filters = |thread: std::fs::DirEntry| {
        let status = std::fs::read(thread.path().join("status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        status.lines().find_map(|line| line.strip_prefix("Seccomp_filters:")?.trim().parse().ok())
    };
    threads.flatten().filter_map(filters).max()
}

//! Measures `limit memory` where there is no cgroup, by adding up the sandbox's unreclaimable memory.
//!
//! That is anonymous memory, swapped or not, page tables, the private directories and shared memory. Cheap
//! bounds decide whether the exact sum is needed.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use procfs::process::{MMapPath, MemoryMap, MemoryMaps, Status};

use crate::stores::{FileSizes, MemoryStores, identity_and_size};
use crate::tree::{ProcessTree, read};
use crate::watch::{Meter, MeterReading};

/// How fast a sandbox is assumed to be able to fill memory. This sets the time to the next reading.
const BYTES_PER_MILLISECOND: u64 = 4 << 20;
/// The unit of the sizes in `/proc/PID/status`.
const KIB: u64 = 1024;

/// Ends the sandbox when its memory is over the limit.
pub struct MemoryMeter {
    limit: u64,
    stores: MemoryStores,
    used: u64,
}

impl MemoryMeter {
    pub fn new(limit: u64, stores: MemoryStores) -> Self {
        Self { limit, stores, used: 0 }
    }

    /// Returns the bytes in use, and whether it is certain on which side of the limit they are. A process
    /// that ends during an exact count makes those that it shared pages with look larger.
    fn measure(&mut self, tree: &mut ProcessTree) -> io::Result<(u64, bool)> {
        let processes: Vec<_> = tree.members()?.into_iter().filter_map(Process::read).collect();
        let mut files: FileSizes =
            processes.iter().flat_map(|process| process.memory_files(&self.stores)).collect();
        let mapped = || {
            processes
                .iter()
                .filter_map(|process| process.maps("maps"))
                .flatten()
                .map(|map| identity(&map))
                .collect()
        };
        let stored = self.stores.measure(&mut files, mapped)? + files.values().sum::<u64>();
        let at_least =
            stored + processes.iter().filter_map(|process| process.status.rssanon).max().unwrap_or(0) * KIB;
        let at_most = stored + processes.iter().map(Process::at_most).sum::<u64>();
        if at_least > self.limit {
            return Ok((at_least, true));
        }
        if at_most <= self.limit {
            return Ok((at_most, true));
        }
        let private = self.stores.private.as_ref().map(File::metadata).transpose()?.map(|found| found.dev());
        let is_counted =
            |map: &MemoryMap| Some(identity(map).0) == private || files.contains_key(&identity(map));
        let own = processes
            .iter()
            .filter(|process| !aee_sys::share_memory(process.status.pid, process.status.ppid));
        Ok((stored + own.map(|process| process.share(is_counted)).sum::<u64>(), false))
    }
}

impl Meter for MemoryMeter {
    fn read(&mut self, tree: &mut ProcessTree) -> MeterReading {
        let confirmed = self.measure(tree).and_then(|(used, certain)| {
            if used > self.limit && !certain { self.measure(tree).map(|(used, _)| used) } else { Ok(used) }
        });
        match confirmed {
            Ok(used) if used > self.limit => MeterReading::over_memory(used),
            Ok(used) => {
                self.used = used;
                MeterReading::Within
            }
            Err(error) => MeterReading::Unreadable(error.to_string()),
        }
    }

    fn used(&self) -> Option<u64> {
        Some(self.used)
    }

    fn interval(&self) -> Duration {
        Duration::from_millis((self.limit.saturating_sub(self.used) / BYTES_PER_MILLISECOND).clamp(10, 250))
    }
}

/// Returns the device and inode of a mapped file.
fn identity(map: &MemoryMap) -> (u64, u64) {
    (rustix::fs::makedev(map.dev.0 as u32, map.dev.1 as u32), map.inode)
}

struct Process {
    directory: String,
    status: Status,
}

impl Process {
    /// Reads a process's status. Once its main thread has ended, only the other threads show its memory.
    fn read(pid: i32) -> Option<Self> {
        let with_memory = |directory: String| {
            let status: Status = read(&format!("{directory}/status"))?;
            status.rssanon.is_some().then_some(Self { directory, status })
        };
        with_memory(format!("/proc/{pid}")).or_else(|| {
            let mut threads = std::fs::read_dir(format!("/proc/{pid}/task")).ok()?.flatten();
            threads.find_map(|thread| with_memory(thread.path().to_str()?.to_owned()))
        })
    }

    /// Returns an upper bound on the process's memory, which counts shared pages in full.
    fn at_most(&self) -> u64 {
        let Status { rssanon, rssshmem, vmswap, vmpte, .. } = self.status;
        [rssanon, rssshmem, vmswap, vmpte].iter().flatten().sum::<u64>() * KIB
    }

    /// Reads the process's `maps`, `smaps` or `smaps_rollup`.
    fn maps(&self, name: &str) -> Option<Vec<MemoryMap>> {
        read(&format!("{}/{name}", self.directory)).map(|maps: MemoryMaps| maps.0)
    }

    /// Returns each file in memory that the process has open, with its size.
    fn memory_files(&self, stores: &MemoryStores) -> impl Iterator<Item = ((u64, u64), u64)> {
        let open = std::fs::read_dir(format!("{}/fd", self.directory))
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        let in_memory = open.filter(|link| link.read_link().is_ok_and(|name| stores.is_in_memory(&name)));
        in_memory.filter_map(|link| link.metadata().ok()).map(|file| identity_and_size(&file))
    }

    /// Returns the process's proportional set size, without the shared memory that `is_counted` elsewhere.
    fn share(&self, is_counted: impl Fn(&MemoryMap) -> bool) -> u64 {
        let field = |map: &MemoryMap, name: &str| map.extension.map.get(name).copied().unwrap_or(0);
        let exact = || {
            let all = self.maps("smaps_rollup")?.pop()?;
            let shared = field(&all, "Pss_Shmem");
            let counted = if shared > 0 { self.maps("smaps")? } else { Vec::new() };
            let counted =
                counted.iter().filter(|map| matches!(map.pathname, MMapPath::Vsys(_)) || is_counted(map));
            let shared = shared.saturating_sub(counted.map(|map| field(map, "Pss")).sum());
            Some(
                field(&all, "Pss_Anon")
                    + field(&all, "SwapPss")
                    + shared
                    + self.status.vmpte.unwrap_or(0) * KIB,
            )
        };
        // A process that cannot be read exactly counts in full, unless it has ended.
        exact().or_else(|| Some(Self::read(self.status.tgid)?.at_most())).unwrap_or(0)
    }
}

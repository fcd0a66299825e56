//! Measures the memory that a sandbox's own processes use while its command waits, and the supervisor's peak
//! during a large transfer.

use std::time::Duration;
use std::{fmt, io};

use aee_lab::Lab;
use serde::Serialize;

use super::sandboxes::{InstalledSandbox, NetworkAccess, SandboxKind};
use super::tables::{Row, Tables};
use super::{Bench, network};
use crate::worker::Worker;

const WAIT: &str = "echo ready && exec cat";
const SITE: &str = "echo.test:443";

/// A table row with the RSS and PSS of one idle sandbox, not counting its command.
#[derive(Serialize)]
pub struct IdleMemory {
    name: String,
    resident_kib: Option<u64>,
    proportional_kib: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    failed: Option<String>,
}

pub fn measure(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    // The gateway answers a lookup itself, so this sends nothing anywhere.
    let alone = [("supervisor", ":"), ("supervisor, gateway started", "getent hosts db.example >/dev/null")];
    let alone = alone.into_iter().map(|(name, first)| {
        let shim =
            Worker::start(&mut bench.confined("policy.aee", &["sh", "-c", &format!("{first} && {WAIT}")]))?;
        IdleMemory::measure(name.to_owned(), &[shim.id()], 1)
    });
    tables.add("idle_memory", "Idle memory", alone.collect::<io::Result<_>>()?)?;

    // These run in the lab's user namespace, since init hides its memory from all but that namespace's owner.
    let Some(lab) = bench.lab_with_empty_network("the crowd")? else { return tables.skip(&["crowd_memory"]) };
    let _server = network::start_site(&lab, "0.0.0.0:443")?;
    let mut rows = Vec::new();
    let request = format!("aee-bench load requests {SITE} </dev/null >/dev/null && {WAIT}");
    for sandbox in bench.sandboxes.iter().filter(|sandbox| sandbox.kind != SandboxKind::None) {
        // Each srt sandbox runs a Node.js process, so fewer of them are started.
        let count = bench.runs.min(if sandbox.kind == SandboxKind::Srt { 10 } else { 200 });
        rows.extend(crowd(&lab, sandbox, count, (NetworkAccess::Offline, WAIT), "")?);
        rows.extend(crowd(
            &lab,
            sandbox,
            count,
            (NetworkAccess::Inspect(SITE), &request),
            ", after a request",
        )?);
    }
    tables.add("crowd_memory", "Each of many idle sandboxes", rows)
}

/// Starts `count` sandboxes that run `script`, and measures their mean memory. `state` ends the row's name.
/// Returns `None` if this sandbox cannot express the network access.
fn crowd(
    lab: &Lab,
    sandbox: &InstalledSandbox,
    count: usize,
    (network_access, script): (NetworkAccess<'_>, &str),
    state: &str,
) -> io::Result<Option<IdleMemory>> {
    let Some(subject) = sandbox.subject(lab, network_access, &["sh", "-c", script]) else { return Ok(None) };
    let name = format!("{count} of {}{state}", subject.name);
    let measured = subject.then(|mut command| {
        let workers = (0..count).map(|_| Worker::start(&mut command)).collect::<io::Result<Vec<_>>>()?;
        std::thread::sleep(Duration::from_millis(100));
        let processes =
            workers.iter().map(|worker| sandbox_processes(worker.id())).collect::<io::Result<Vec<_>>>()?;
        IdleMemory::measure(name.clone(), &processes.concat(), count as u64)
    });
    let failed = measured.failure()?;
    Ok(Some(measured.state.unwrap_or(IdleMemory {
        name,
        resident_kib: None,
        proportional_kib: None,
        failed,
    })))
}

/// Returns `pid` and its descendants, leaving out the `cat` that is the sandboxed command.
pub fn sandbox_processes(pid: u32) -> io::Result<Vec<u32>> {
    let read = |name: &str| std::fs::read_to_string(format!("/proc/{pid}/{name}"));
    let mut all = Vec::from_iter((read("comm")? != "cat\n").then_some(pid));
    for task in std::fs::read_dir(format!("/proc/{pid}/task"))? {
        let children = std::fs::read_to_string(task?.path().join("children")).unwrap_or_default();
        for child in children.split_whitespace() {
            all.extend(sandbox_processes(child.parse().map_err(io::Error::other)?)?);
        }
    }
    Ok(all)
}

impl IdleMemory {
    /// Adds up the memory of `processes`, and divides it by the number of `sandboxes`.
    pub fn measure(name: String, processes: &[u32], sandboxes: u64) -> io::Result<Self> {
        let read = |id| std::fs::read_to_string(format!("/proc/{id}/smaps_rollup"));
        let reports = processes.iter().map(read).collect::<io::Result<Vec<_>>>()?;
        let mean = |label| {
            reports
                .iter()
                .map(|report| kib_field(report, label))
                .sum::<io::Result<u64>>()
                .map(|all| Some(all / sandboxes))
        };
        Ok(Self { name, resident_kib: mean("Rss:")?, proportional_kib: mean("Pss:")?, failed: None })
    }
}

/// A table row with the supervisor's peak RSS during a transfer, and how long the transfer took.
#[derive(Serialize)]
pub struct PeakMemory {
    name: String,
    peak_kib: u64,
    seconds: f64,
}

/// Reads the peak RSS of the running process `shim`.
pub fn peak(name: String, shim: u32, taken: Duration) -> io::Result<PeakMemory> {
    let peak_kib = kib_field(&std::fs::read_to_string(format!("/proc/{shim}/status"))?, "VmHWM:")?;
    Ok(PeakMemory { name, peak_kib, seconds: taken.as_secs_f64() })
}

fn kib_field(report: &str, label: &str) -> io::Result<u64> {
    let value =
        report.lines().find_map(|line| line.strip_prefix(label)?.trim().strip_suffix(" kB")?.parse().ok());
    value.ok_or_else(|| io::Error::other(format!("the kernel reports no {label}")))
}

impl Row for PeakMemory {
    const COLUMNS: &str = "     peak              time";
}

impl fmt::Display for PeakMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<42} {:>5.1} MiB {:>15.2} s", self.name, self.peak_kib as f64 / 1024.0, self.seconds)
    }
}

impl Row for IdleMemory {
    const COLUMNS: &str = " resident      proportional";
}

impl fmt::Display for IdleMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mib = |kib: Option<u64>| kib.unwrap_or_default() as f64 / 1024.0;
        match &self.failed {
            Some(why) => write!(f, "{:<42} failed: {why}", self.name),
            None => write!(
                f,
                "{:<42} {:>5.1} MiB {:>13.1} MiB",
                self.name,
                mib(self.resident_kib),
                mib(self.proportional_kib)
            ),
        }
    }
}

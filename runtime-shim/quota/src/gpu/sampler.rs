//! Asks the driver who is using a GPU, and keeps what is the sandbox's.
//!
//! The driver is called on a thread of its own, since one that has lost its GPU can hang.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use nvml_wrapper::error::NvmlError;

use super::driver::{ProcessUsage, UNLISTED};
use super::error::GpuError;
use crate::tree::ProcessTree;
use crate::watch::MeterReading;

const ANSWER_TIME: Duration = Duration::from_secs(4);
/// How long the driver may list a process that never showed in /proc. It soon drops one that ended at once.
const UNKNOWN_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
enum ProcessOwner {
    Sandbox,
    Other,
    UnknownSince(Instant),
}

/// Samples GPU use, and remembers which of the listed processes are the sandbox's.
pub struct Sampler {
    ask: SyncSender<()>,
    answers: Receiver<Result<Vec<ProcessUsage>, NvmlError>>,
    /// The owner of each listed process, by device and process ID. An owner is kept for as long as the
    /// process is listed, since its memory can outlive it in a child that inherited the device.
    owners: HashMap<(u32, i32), ProcessOwner>,
    /// The bytes that belonged to no listed process in the last sample, over all devices.
    pub unlisted: u64,
}

impl Sampler {
    /// Starts the thread that calls `list`. Call this before the command starts, since whatever is listed at
    /// this point is taken to be someone else's.
    pub fn new(
        mut list: impl FnMut() -> Result<Vec<ProcessUsage>, NvmlError> + Send + 'static,
    ) -> Result<Self, GpuError> {
        let (ask, asked) = mpsc::sync_channel(1);
        let (answer, answers) = mpsc::channel();
        let serve = move || asked.iter().try_for_each(|()| answer.send(list()));
        std::thread::Builder::new()
            .name("nvml".into())
            .spawn(serve)
            .map_err(|error| GpuError::Thread(error.to_string()))?;
        let mut sampler = Self { ask, answers, owners: HashMap::new(), unlisted: 0 };
        sampler.owners = sampler
            .sample_all_processes()?
            .iter()
            .map(|one| ((one.device, one.pid), ProcessOwner::Other))
            .collect();
        Ok(sampler)
    }

    fn sample_all_processes(&mut self) -> Result<Vec<ProcessUsage>, GpuError> {
        // An answer that came too late is out of date.
        while self.answers.try_recv().is_ok() {}
        let _ = self.ask.try_send(());
        let answer = self.answers.recv_timeout(ANSWER_TIME).map_err(|_| GpuError::TimedOut)?;
        let mut uses = answer.map_err(|error| GpuError::NoUsage(error.to_string()))?;
        self.unlisted = uses
            .extract_if(.., |one| one.pid == UNLISTED)
            .filter_map(|one| one.amount)
            .fold(0, u64::saturating_add);
        Ok(uses)
    }

    /// Returns the sandbox's use of each device that anyone is using, and when it was sampled.
    pub fn sample(&mut self, tree: &ProcessTree) -> Result<HashMap<u32, (u64, Duration)>, MeterReading> {
        let uses =
            self.sample_all_processes().map_err(|error| MeterReading::Unreadable(error.to_string()))?;
        let owner = |&ProcessUsage { device, pid, .. }: &ProcessUsage| match tree.contains(pid) {
            Some(true) => ProcessOwner::Sandbox,
            Some(false) => ProcessOwner::Other,
            None => self
                .owners
                .get(&(device, pid))
                .copied()
                .unwrap_or_else(|| ProcessOwner::UnknownSince(Instant::now())),
        };
        let owners: Vec<_> = uses.iter().map(owner).collect();
        // Samples of compute come at the driver's own pace, and nobody is listed in between.
        let sampled: Vec<_> = uses.iter().map(|one| one.device).collect();
        self.owners.retain(|(device, _), _| !sampled.contains(device));
        self.owners.extend(uses.iter().zip(&owners).map(|(one, owner)| ((one.device, one.pid), *owner)));

        let no_figure =
            || MeterReading::Unreadable("NVML does not say how much each process uses".to_owned());
        let mut totals = HashMap::new();
        for (ProcessUsage { device, pid, amount, time }, owner) in uses.into_iter().zip(owners) {
            let (total, _) = totals.entry(device).or_insert((0u64, time));
            match owner {
                ProcessOwner::Sandbox => *total = total.saturating_add(amount.ok_or_else(no_figure)?),
                ProcessOwner::UnknownSince(since) if since.elapsed() > UNKNOWN_TIME => {
                    return Err(MeterReading::Unmeasurable(format!(
                        "NVML lists process {pid}, which cannot be found, so its use cannot be attributed; in a container, share the host's process IDs"
                    )));
                }
                ProcessOwner::Other | ProcessOwner::UnknownSince(_) => {}
            }
        }
        Ok(totals)
    }
}

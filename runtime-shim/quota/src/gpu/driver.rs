//! Asks NVML, NVIDIA's management library, about the host's GPUs and their use.
//!
//! The library is loaded at run time, and only when a policy needs it.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;

use super::error::GpuError;

/// Under WSL2, one node stands for every GPU.
pub const SHARED_NODE: &str = "/dev/dxg";
/// A stand-in process ID for memory that is in use and belongs to no process that NVML lists.
pub const UNLISTED: i32 = -1;

/// The loaded library, and the devices to ask it about.
#[derive(Clone)]
pub struct Driver {
    nvml: Arc<Nvml>,
    pub devices: Vec<Device>,
}

/// One of the host's GPUs.
#[derive(Clone, Debug)]
pub struct Device {
    pub index: u32,
    pub uuid: String,
    pub node: String,
    /// The name of the device's directory under /sys/bus/pci/devices.
    pub bus: Option<String>,
    /// The device is split into MIG instances.
    pub partitioned: bool,
}

/// One process's use of one device.
pub struct ProcessUsage {
    pub device: u32,
    pub pid: i32,
    /// Bytes of memory, or per cent of the device's time. It is `None` if the driver will not say.
    pub amount: Option<u64>,
    /// When the driver took the sample. It is zero for memory.
    pub time: Duration,
}

impl Driver {
    pub fn load() -> Result<Self, GpuError> {
        let nvml = aee_sys::without_signals(Nvml::init).map_err(|error| match error {
            NvmlError::LibloadingError(error) => GpuError::NoDriver(error.to_string()),
            other => GpuError::DriverInit(other.to_string()),
        })?;
        let describe = |index| -> Result<_, NvmlError> {
            let device = nvml.device_by_index(index)?;
            let node = match device.minor_number() {
                Err(NvmlError::NotSupported) if Path::new(SHARED_NODE).exists() => SHARED_NODE.to_owned(),
                minor => format!("/dev/nvidia{}", minor?),
            };
            let bus = device
                .pci_info()
                .ok()
                .map(|pci| format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device));
            let partitioned = device.mig_mode().is_ok_and(|mode| mode.current != 0);
            Ok(Device { index, uuid: device.uuid()?, node, bus, partitioned })
        };
        let count = nvml.device_count().map_err(|error| GpuError::DeviceList(error.to_string()))?;
        // A GPU that is broken, or that the host keeps from us as Slurm does, is left out. The rest still
        // work.
        let devices = (0..count).filter_map(|index| describe(index).ok()).collect();
        Ok(Self { nvml: Arc::new(nvml), devices })
    }

    /// Makes the driver refuse the processes of a v2 cgroup any allocation past `bytes` on each device.
    /// Returns whether every device took the cap.
    pub fn cap_memory(&self, cgroup: &Path, bytes: u64) -> bool {
        let cap = |device: &Device| {
            let device = self.nvml.device_by_index(device.index).ok()?;
            aee_sys::cap_gpu_memory(&device, cgroup, bytes).filter(|held| *held <= bytes)
        };
        self.devices.iter().all(|device| cap(device).is_some())
    }

    /// Returns each process's memory on each device, and the rest under [`UNLISTED`].
    pub fn memory(&self) -> Result<Vec<ProcessUsage>, NvmlError> {
        let mut uses = Vec::new();
        for &Device { index, .. } in &self.devices {
            let device = self.nvml.device_by_index(index)?;
            let lacking_is_empty = |list: Result<_, _>| match list {
                Err(NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_)) => Ok(Vec::new()),
                other => other,
            };
            let lists = [
                device.running_compute_processes()?,
                lacking_is_empty(device.running_graphics_processes())?,
                lacking_is_empty(device.mps_running_compute_processes())?,
            ];
            // A process that is in two lists has its whole use in each.
            let mut largest = HashMap::<_, Option<u64>>::new();
            for process in lists.into_iter().flatten() {
                let bytes =
                    if let UsedGpuMemory::Used(bytes) = process.used_gpu_memory { Some(bytes) } else { None };
                largest
                    .entry(process.pid as i32)
                    .and_modify(|known| *known = bytes.max(*known))
                    .or_insert(bytes);
            }
            let listed = largest.values().flatten().fold(0, |all: u64, bytes| all.saturating_add(*bytes));
            if let Ok(all) = device.memory_info() {
                largest.insert(UNLISTED, Some(all.used.saturating_sub(listed)));
            }
            uses.extend(largest.into_iter().map(|(pid, amount)| ProcessUsage {
                device: index,
                pid,
                amount,
                time: Duration::ZERO,
            }));
        }
        Ok(uses)
    }

    /// Returns each process's mean share over the new samples. `seen` holds the time of each device's last
    /// sample, and is updated.
    pub fn compute(&self, seen: &mut HashMap<u32, u64>) -> Result<Vec<ProcessUsage>, NvmlError> {
        let mut uses = Vec::new();
        for &Device { index, .. } in &self.devices {
            let since = seen.get(&index).copied().unwrap_or(0);
            let mut samples = match self.nvml.device_by_index(index)?.process_utilization_stats(since) {
                Err(NvmlError::NotFound) => continue,
                samples => samples?,
            };
            // The driver pads its answer with empty samples.
            samples.retain(|sample| sample.timestamp > since && sample.pid != 0);
            let newest = samples.iter().map(|sample| sample.timestamp).max().unwrap_or(since);
            seen.insert(index, newest);
            let time = Duration::from_micros(newest);
            samples.sort_by_key(|sample| sample.pid);
            uses.extend(samples.chunk_by(|a, b| a.pid == b.pid).filter_map(|own| {
                let sum: u64 = own.iter().map(|sample| u64::from(sample.sm_util.min(100))).sum();
                Some(ProcessUsage {
                    device: index,
                    pid: own.first()?.pid as i32,
                    amount: Some(sum / own.len() as u64),
                    time,
                })
            }));
        }
        Ok(uses)
    }
}

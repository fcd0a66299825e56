//! `allow gpu`: matches the rules against the host's devices, and turns them into file rules.

mod driver;
mod error;
mod ledger;
mod meters;
mod sampler;

use std::borrow::Cow;
use std::path::Path;

use aee_plan::{
    Access, Effect, FileRule, Files, Glob, Gpu, GpuRule, Origin, Pattern, Segment, Verdict, gpu_verdict,
};

pub use self::driver::Driver;
use self::driver::{Device, SHARED_NODE};
pub use self::error::GpuError;
pub use self::meters::{GpuComputeMeter, GpuMemoryMeter};

/// The files that runtimes read in a GPU's PCI directory. The others are not granted, since they include the
/// card's memory itself.
const PCI_FILES: [&str; 8] = [
    "class",
    "vendor",
    "device",
    "numa_node",
    "local_cpus",
    "local_cpulist",
    "max_link_speed",
    "max_link_width",
];
const UNIFIED_MEMORY: &str = "/dev/nvidia-uvm";

/// The result of matching a policy's GPU rules against the host.
#[derive(Default)]
pub struct Gpus {
    driver: Option<Result<Driver, GpuError>>,
    /// The `allow` rules that this host cannot meet, and why.
    pub unmet: Vec<(Origin, String)>,
    pub notices: Vec<String>,
}

/// Describes the host's GPUs in one line, for `doctor`.
pub fn describe() -> Result<String, GpuError> {
    let driver = Driver::load()?;
    if driver.devices.is_empty() { Err(GpuError::NoDevice) } else { Ok(list(&driver.devices)) }
}

fn list(devices: &[Device]) -> String {
    devices.iter().map(|device| format!("{} ({})", device.index, device.uuid)).collect::<Vec<_>>().join(", ")
}

impl Gpus {
    /// Adds a grant to `files` for each GPU that the rules allow, and a deny for each that they deny.
    pub fn expose(rules: &[GpuRule], files: &mut Cow<'_, Files>) -> Self {
        if rules.is_empty() {
            return Self::default();
        }
        let files = files.to_mut();
        let driver = Driver::load();
        let mut gpus = Self::default();
        let devices = driver.as_ref().map_or(&[][..], |driver| &driver.devices);
        let verdict = |device: &Device| gpu_verdict(rules, device.index, &device.uuid);
        let all_allowed = devices.iter().all(|device| verdict(device).is_allowed());
        let mut exposed = false;
        for device in devices {
            match (verdict(device), why_unusable(device, all_allowed)) {
                (Verdict::Allowed(origin), Some(reason)) => gpus.unmet.push((origin.clone(), reason)),
                (Verdict::Allowed(origin), None) => {
                    allow_device(files, origin, device);
                    exposed = true;
                }
                (Verdict::Denied(origin), _) => files.rules.push(rule(
                    origin,
                    Effect::Deny,
                    Access::FILE,
                    vec![Pattern::at(&device.node)],
                )),
                (Verdict::Default, _) => {}
            }
        }
        for GpuRule { origin, effect, devices: named, .. } in rules {
            let is_absent = |gpu: &&Gpu| {
                !devices.iter().any(|device| aee_plan::gpu_names(gpu, device.index, &device.uuid))
            };
            match (effect, named.iter().find(is_absent), &driver) {
                (Effect::Allow, Some(gpu), _) => gpus.unmet.push((origin.clone(), why_absent(gpu, &driver))),
                // Without the driver the device nodes cannot be told apart, so a deny covers them all.
                (Effect::Deny, _, Err(_)) => deny_every_node(files, origin),
                _ => {}
            }
        }
        if !exposed && rules.iter().any(|rule| rule.effect == Effect::Allow) {
            files.rules.retain(|rule| !rule.origin.rule.starts_with("std.gpu:"));
        } else if exposed && ![UNIFIED_MEMORY, SHARED_NODE].iter().any(|node| Path::new(node).exists()) {
            gpus.notices.push(format!("CUDA needs {UNIFIED_MEMORY}, and cannot create it from inside; on the host, run: nvidia-modprobe -u -c 0"));
        }
        Self { driver: Some(driver), ..gpus }
    }

    /// Returns the driver, with only the devices whose nodes are among `shown`. Returns `None` if the sandbox
    /// sees no GPU by any rule, and an error if it sees one whose use cannot be measured.
    pub(crate) fn reachable(&mut self, shown: &[&Path]) -> Option<Result<Driver, GpuError>> {
        if let Some(other) =
            shown.iter().find(|path| ["/dev/dri", "/dev/kfd"].iter().any(|nodes| path.starts_with(nodes)))
        {
            return Some(Err(GpuError::NotNvidia(other.to_path_buf())));
        }
        let is_node = |path: &&Path| {
            path.to_str().is_some_and(|path| {
                path == SHARED_NODE
                    || path.strip_prefix("/dev/nvidia").is_some_and(|minor| minor.parse::<u32>().is_ok())
            })
        };
        shown.iter().any(is_node).then(|| {
            let mut driver = self.driver.get_or_insert_with(Driver::load).clone()?;
            driver.devices.retain(|device| shown.contains(&Path::new(&device.node)));
            if driver.devices.is_empty() { Err(GpuError::GrantedDeviceUnlisted) } else { Ok(driver) }
        })
    }
}

/// Grants a GPU's device node, and the [`PCI_FILES`] of its directory in /sys.
fn allow_device(files: &mut Files, origin: &Origin, device: &Device) {
    let in_sys = |bus| PCI_FILES.map(|name| Pattern::at(&format!("/sys/bus/pci/devices/{bus}/{name}")));
    files.rules.push(rule(
        origin,
        Effect::Allow,
        Access::READ | Access::WRITE,
        vec![Pattern::at(&device.node)],
    ));
    files.rules.push(rule(origin, Effect::Allow, Access::READ, device.bus.iter().flat_map(in_sys).collect()));
}

/// Denies `/dev/nvidia*`, and WSL2's shared node.
fn deny_every_node(files: &mut Files, origin: &Origin) {
    let mut nodes = Pattern::at("/dev");
    nodes.segments.push(Segment::Glob(Glob(vec!["nvidia".to_owned(), String::new()])));
    files.rules.push(rule(origin, Effect::Deny, Access::FILE, vec![nodes, Pattern::at(SHARED_NODE)]));
}

fn why_unusable(Device { index, node, partitioned, .. }: &Device, all_allowed: bool) -> Option<String> {
    if *partitioned {
        Some(format!("GPU {index} is split into MIG instances, which aee cannot give out"))
    } else if node == SHARED_NODE && !all_allowed {
        Some(format!("{SHARED_NODE} opens every GPU at once; write: allow gpu all"))
    } else {
        (!Path::new(node).exists()).then(|| format!("GPU {index} has no device node {node}"))
    }
}

fn why_absent(gpu: &Gpu, driver: &Result<Driver, GpuError>) -> String {
    let what = if *gpu == Gpu::All { "there is no GPU".to_owned() } else { format!("there is no GPU {gpu}") };
    match driver {
        Ok(Driver { devices, .. }) if devices.is_empty() => format!("{what}: the NVIDIA driver lists none"),
        Ok(Driver { devices, .. }) => format!("{what}: this host has {}", list(devices)),
        Err(reason) => format!("{what}: {reason}"),
    }
}

fn rule(origin: &Origin, effect: Effect, access: Access, paths: Vec<Pattern>) -> FileRule {
    FileRule::new(origin.clone(), effect, access, paths)
}

//! Decides which GPUs the sandbox may use. Indexes and UUIDs are matched against the host's devices at
//! launch.

use serde::{Deserialize, Serialize};

use crate::{Effect, Gpu, Origin, Verdict};

/// An `allow gpu` or a `deny gpu`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GpuRule {
    pub origin: Origin,
    pub effect: Effect,
    pub devices: Vec<Gpu>,
    pub except: Vec<Gpu>,
}

/// Returns whether `gpu` names the device with this index and UUID.
pub fn gpu_names(gpu: &Gpu, index: u32, uuid: &str) -> bool {
    match gpu {
        Gpu::Index(named) => u32::from(*named) == index,
        Gpu::Uuid(named) => named.eq_ignore_ascii_case(uuid),
        Gpu::All => true,
    }
}

impl GpuRule {
    pub fn covers(&self, index: u32, uuid: &str) -> bool {
        let any = |list: &[Gpu]| list.iter().any(|gpu| gpu_names(gpu, index, uuid));
        any(&self.devices) && !any(&self.except)
    }
}

/// Decides one device. A deny beats any allow.
pub fn gpu_verdict<'a>(rules: &'a [GpuRule], index: u32, uuid: &str) -> Verdict<'a> {
    match rules.iter().filter(|rule| rule.covers(index, uuid)).min_by_key(|rule| rule.effect == Effect::Allow)
    {
        Some(rule) if rule.effect == Effect::Allow => Verdict::Allowed(&rule.origin),
        Some(rule) => Verdict::Denied(&rule.origin),
        None => Verdict::Default,
    }
}

//! GPU rules. Indexes and UUIDs are matched against the host's devices at launch.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Effect, Origin, Verdict};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GpuRule {
    pub origin: Origin,
    pub effect: Effect,
    pub devices: Vec<Gpu>,
    pub except: Vec<Gpu>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Gpu {
    /// As NVML and `nvidia-smi` count, which CUDA need not.
    Index(u8),
    Uuid(String),
    All,
}

impl Gpu {
    pub fn names(&self, index: u32, uuid: &str) -> bool {
        match self {
            Self::Index(own) => u32::from(*own) == index,
            Self::Uuid(own) => own.eq_ignore_ascii_case(uuid),
            Self::All => true,
        }
    }
}

impl GpuRule {
    pub fn covers(&self, index: u32, uuid: &str) -> bool {
        let any = |list: &[Gpu]| list.iter().any(|gpu| gpu.names(index, uuid));
        any(&self.devices) && !any(&self.except)
    }
}

pub fn gpu_verdict<'a>(rules: &'a [GpuRule], index: u32, uuid: &str) -> Verdict<'a> {
    match rules.iter().filter(|rule| rule.covers(index, uuid)).min_by_key(|rule| rule.effect == Effect::Allow)
    {
        Some(rule) if rule.effect == Effect::Allow => Verdict::Allowed(&rule.origin),
        Some(rule) => Verdict::Denied(&rule.origin),
        None => Verdict::Default,
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => write!(f, "{index}"),
            Self::Uuid(uuid) => f.write_str(&crate::quote(uuid)),
            Self::All => f.write_str("all"),
        }
    }
}

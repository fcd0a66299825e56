//! Defines the quotas that apply to the whole sandbox, and prints their amounts as a policy spells them.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Origin;

/// A `limit` statement, as a plan stores it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Limit {
    Time {
        milliseconds: u64,
        origin: Origin,
    },
    Memory {
        bytes: u64,
        origin: Origin,
    },
    Cpu {
        thousandths: u32,
        origin: Origin,
    },
    Processes {
        count: u32,
        origin: Origin,
    },
    GpuMemory {
        bytes: u64,
        origin: Origin,
    },
    GpuCompute {
        percent: u8,
        origin: Origin,
    },
    Upload {
        bytes: u64,
        origin: Origin,
    },
    Tokens {
        count: u64,
        /// What a token that is read from a cache counts for. With `None`, it counts in full.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        cached_percent: Option<u8>,
        origin: Origin,
    },
}

/// What a [`Limit`] applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    Time,
    Memory,
    Cpu,
    Processes,
    GpuMemory,
    GpuCompute,
    Upload,
    Tokens,
}

/// An amount of a resource, in the unit that [`Limit`] has for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota {
    pub resource: Resource,
    pub amount: u64,
}

impl Limit {
    pub(crate) fn origin_mut(&mut self) -> &mut Origin {
        match self {
            Self::Time { origin, .. }
            | Self::Memory { origin, .. }
            | Self::Cpu { origin, .. }
            | Self::Processes { origin, .. }
            | Self::GpuMemory { origin, .. }
            | Self::GpuCompute { origin, .. }
            | Self::Upload { origin, .. }
            | Self::Tokens { origin, .. } => origin,
        }
    }

    /// Returns the limit's resource and amount, and where it was written.
    pub fn parts(&self) -> (Quota, &Origin) {
        let (resource, amount, origin) = match self {
            Self::Time { milliseconds, origin } => (Resource::Time, *milliseconds, origin),
            Self::Memory { bytes, origin } => (Resource::Memory, *bytes, origin),
            Self::Cpu { thousandths, origin } => (Resource::Cpu, (*thousandths).into(), origin),
            Self::Processes { count, origin } => (Resource::Processes, (*count).into(), origin),
            Self::GpuMemory { bytes, origin } => (Resource::GpuMemory, *bytes, origin),
            Self::GpuCompute { percent, origin } => (Resource::GpuCompute, (*percent).into(), origin),
            Self::Upload { bytes, origin } => (Resource::Upload, *bytes, origin),
            Self::Tokens { count, origin, .. } => (Resource::Tokens, *count, origin),
        };
        (Quota { resource, amount }, origin)
    }

    /// Returns the weight of cached tokens, if this is a `limit tokens` that does not count them in full.
    pub fn cached_percent(&self) -> Option<u8> {
        if let Self::Tokens { cached_percent, .. } = self { *cached_percent } else { None }
    }

    /// Returns the statement that sets this limit.
    pub fn statement(&self) -> String {
        let cached = self.cached_percent().map(|percent| format!(" cached {percent}%"));
        self.parts().0.statement() + &cached.unwrap_or_default()
    }
}

impl Resource {
    /// Returns the words that follow `limit` in a policy.
    pub fn name(self) -> &'static str {
        match self {
            Self::Time => "time",
            Self::Memory => "memory",
            Self::Cpu => "cpu",
            Self::Processes => "processes",
            Self::GpuMemory => "gpu memory",
            Self::GpuCompute => "gpu compute",
            Self::Upload => "upload",
            Self::Tokens => "tokens",
        }
    }
}

impl Quota {
    /// Returns the statement that sets this quota.
    pub fn statement(self) -> String {
        format!("limit {} {self}", self.resource.name())
    }
}

impl fmt::Display for Quota {
    /// Writes the amount as a policy spells it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let amount = self.amount;
        match self.resource {
            Resource::Time => write!(f, "{:?}", Duration::from_millis(amount)),
            Resource::Cpu => write!(f, "{}", amount as f64 / 1000.0),
            Resource::Processes | Resource::Tokens => write!(f, "{amount}"),
            Resource::GpuCompute => write!(f, "{amount}%"),
            Resource::Upload if amount < 1_000_000 && amount.is_multiple_of(1 << 10) => {
                write!(f, "{}KiB", amount >> 10)
            }
            Resource::Upload if amount < 1_000_000 => write!(f, "{amount}B"),
            Resource::Memory | Resource::GpuMemory | Resource::Upload => {
                let units = [("GiB", 1 << 30), ("GB", 1_000_000_000), ("MiB", 1 << 20), ("MB", 1_000_000)];
                match units.iter().find(|(_, scale)| amount.is_multiple_of(*scale)) {
                    Some((unit, scale)) => write!(f, "{}{unit}", amount / scale),
                    None => write!(f, "{:.1}MiB", amount as f64 / f64::from(1 << 20)),
                }
            }
        }
    }
}

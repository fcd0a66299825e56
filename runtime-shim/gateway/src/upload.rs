//! `limit upload`: one allowance for all that the sandbox sends.

use std::sync::atomic::{AtomicU64, Ordering};

use aee_plan::{Origin, Quota};

use crate::inspect::claim::Refusal;
use crate::{Event, Shared};

pub struct Upload {
    quota: Quota,
    origin: Origin,
    left: AtomicU64,
}

impl Upload {
    pub fn new((quota, origin): (Quota, &Origin)) -> Self {
        Self { quota, origin: origin.clone(), left: quota.amount.into() }
    }
}

impl Shared {
    /// Takes `bytes` and a body's known size together. What does not fit takes nothing, and must not be sent.
    pub fn spend(&self, bytes: usize, body: Option<u64>) -> Result<(), Refusal> {
        let Some(Upload { quota, origin, left }) = &self.upload else { return Ok(()) };
        let wanted = body.unwrap_or(0).saturating_add(bytes as u64);
        left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(wanted))
            .map(drop)
            .map_err(|_| {
                self.supervisor.record(&Event::OverLimit(*quota, origin));
                Refusal::forbidden(format!(
                    "it would pass `{}` at {origin}; to allow it, raise that limit",
                    quota.statement()
                ))
            })
    }
}

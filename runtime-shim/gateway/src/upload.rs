//! Implements `limit upload`: one allowance for all that the sandbox sends.

use std::sync::Mutex;

use aee_plan::{Origin, Quota};

use crate::event::Event;
use crate::refusal::Refusal;
use crate::{Supervisor, lock};

/// The limit if there is one, and the bytes that have been sent while there was one.
#[derive(Default)]
pub struct Upload(Mutex<(Option<(Quota, Origin)>, u64)>);

impl Upload {
    pub fn set(&self, limit: Option<(Quota, &Origin)>) {
        lock(&self.0).0 = limit.map(|(quota, origin)| (quota, origin.clone()));
    }

    pub fn spent(&self) -> u64 {
        lock(&self.0).1
    }

    /// Takes `bytes` and a body's known size together. What does not fit takes nothing, and is reported.
    pub fn charge(
        &self,
        bytes: usize,
        body: Option<u64>,
        supervisor: &dyn Supervisor,
    ) -> Result<(), Refusal> {
        let (quota, origin) = {
            let (Some((quota, origin)), spent) = &mut *lock(&self.0) else { return Ok(()) };
            let wanted = body.unwrap_or(0).saturating_add(bytes as u64);
            if wanted <= quota.amount.saturating_sub(*spent) {
                *spent += wanted;
                return Ok(());
            }
            (*quota, origin.clone())
        };
        supervisor.record(&Event::OverLimit(quota, &origin));
        let statement = quota.statement();
        Err(Refusal::forbidden(format!(
            "it would pass `{statement}` at {origin}; to allow it, raise that limit"
        )))
    }
}

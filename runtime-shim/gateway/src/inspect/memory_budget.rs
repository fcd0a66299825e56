//! Bounds the memory that requests take while they wait, without letting slow ones starve the rest.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The most requests that may wait for a reply. HTTP/2 would otherwise allow a hundred times as many as there
/// are connections.
pub const MAX_REQUESTS: usize = 4096;
/// The first bytes of a body are buffered without a permit, so that small requests never wait.
const FREE_BYTES: usize = 64 << 10;
const SHARED_BYTES: usize = 128 << 20;
/// This many bodies may be read to their end when the shared bytes are all taken. Otherwise each could wait
/// for the others.
const MAX_OVERDRAFTS: usize = 8;

#[derive(Clone)]
pub struct MemoryBudget {
    requests: Arc<Semaphore>,
    bytes: Arc<Semaphore>,
    overdrafts: Arc<Semaphore>,
}

impl Default for MemoryBudget {
    fn default() -> Self {
        let [requests, bytes, overdrafts] =
            [MAX_REQUESTS, SHARED_BYTES, MAX_OVERDRAFTS].map(Semaphore::new).map(Arc::new);
        Self { requests, bytes, overdrafts }
    }
}

/// One request's share of the budget, which is given back when it is dropped.
pub struct RequestPermit {
    budget: MemoryBudget,
    _request: OwnedSemaphorePermit,
    bytes: OwnedSemaphorePermit,
    overdraft: Option<OwnedSemaphorePermit>,
}

impl MemoryBudget {
    /// Returns `None` if too many requests wait already.
    pub fn try_admit(&self) -> Option<RequestPermit> {
        let take = |from: &Arc<Semaphore>, count| Arc::clone(from).try_acquire_many_owned(count).ok();
        Some(RequestPermit {
            budget: self.clone(),
            _request: take(&self.requests, 1)?,
            bytes: take(&self.bytes, 0)?,
            overdraft: None,
        })
    }
}

impl RequestPermit {
    /// Waits until a body that has buffered this many bytes may be read further.
    pub async fn reserve(&mut self, bytes: usize) {
        let more = bytes.saturating_sub(FREE_BYTES + self.bytes.num_permits());
        if more > 0 && self.overdraft.is_none() {
            match Arc::clone(&self.budget.bytes).try_acquire_many_owned(more as u32) {
                Ok(more) => self.bytes.merge(more),
                Err(_) => self.overdraft = Arc::clone(&self.budget.overdrafts).acquire_owned().await.ok(),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Waker};

    use super::*;

    fn fits(permit: &mut RequestPermit, bytes: usize) -> bool {
        std::pin::pin!(permit.reserve(bytes)).poll(&mut Context::from_waker(Waker::noop())).is_ready()
    }

    #[test]
    fn large_bodies_wait_when_it_is_full_and_small_ones_do_not() {
        let budget = MemoryBudget::default();
        let mut permits: Vec<_> = std::iter::from_fn(|| budget.try_admit()).collect();
        assert_eq!(permits.len(), MAX_REQUESTS);
        let large = permits
            .iter_mut()
            .map(|permit| fits(permit, FREE_BYTES + (8 << 20)))
            .filter(|fits| *fits)
            .count();
        assert_eq!(large, 16 + MAX_OVERDRAFTS);
        assert!(permits.iter_mut().all(|permit| fits(permit, FREE_BYTES)));
        let mut last = permits.pop().unwrap();
        permits.swap_remove(0);
        assert!(fits(&mut last, 8 << 20) && budget.try_admit().is_some());
    }
}

//! Bounds the memory that requests take while they wait, without letting slow ones starve the rest.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Requests that have no reply yet. HTTP/2 would otherwise allow a hundred times as many as there are connections.
pub const MAX_REQUESTS: usize = 4096;
/// Of each body, which never wait for room.
const OWN_BYTES: usize = 64 << 10;
const SHARED_BYTES: usize = 128 << 20;
/// Bodies that may be read to their end when the shared bytes are taken. Otherwise each could wait for the others.
const TURNS: usize = 8;

#[derive(Clone)]
pub struct MemoryBudget {
    requests: Arc<Semaphore>,
    bytes: Arc<Semaphore>,
    turns: Arc<Semaphore>,
}

impl Default for MemoryBudget {
    fn default() -> Self {
        let [requests, bytes, turns] = [MAX_REQUESTS, SHARED_BYTES, TURNS].map(Semaphore::new).map(Arc::new);
        Self { requests, bytes, turns }
    }
}

/// One request's.
pub struct Place {
    room: MemoryBudget,
    _request: OwnedSemaphorePermit,
    bytes: OwnedSemaphorePermit,
    turn: Option<OwnedSemaphorePermit>,
}

impl MemoryBudget {
    pub fn enter(&self) -> Option<Place> {
        let take = |from: &Arc<Semaphore>, count| Arc::clone(from).try_acquire_many_owned(count).ok();
        Some(Place {
            room: self.clone(),
            _request: take(&self.requests, 1)?,
            bytes: take(&self.bytes, 0)?,
            turn: None,
        })
    }
}

impl Place {
    /// Waits until a body that holds this much may be read further.
    pub async fn hold(&mut self, bytes: usize) {
        let more = bytes.saturating_sub(OWN_BYTES + self.bytes.num_permits());
        if more > 0 && self.turn.is_none() {
            match Arc::clone(&self.room.bytes).try_acquire_many_owned(more as u32) {
                Ok(more) => self.bytes.merge(more),
                Err(_) => self.turn = Arc::clone(&self.room.turns).acquire_owned().await.ok(),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Waker};

    use super::*;

    fn fits(place: &mut Place, bytes: usize) -> bool {
        std::pin::pin!(place.hold(bytes)).poll(&mut Context::from_waker(Waker::noop())).is_ready()
    }

    #[test]
    fn large_bodies_wait_when_it_is_full_and_small_ones_do_not() {
        let room = MemoryBudget::default();
        let mut places: Vec<_> = std::iter::from_fn(|| room.enter()).collect();
        assert_eq!(places.len(), MAX_REQUESTS);
        let large =
            places.iter_mut().map(|place| fits(place, OWN_BYTES + (8 << 20))).filter(|fits| *fits).count();
        assert_eq!(large, 16 + TURNS);
        assert!(places.iter_mut().all(|place| fits(place, OWN_BYTES)));
        let mut last = places.pop().unwrap();
        places.swap_remove(0);
        assert!(fits(&mut last, 8 << 20) && room.enter().is_some());
    }
}

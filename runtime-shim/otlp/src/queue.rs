//! Holds the records that have not been sent, up to a bound, and hands them out in batches.

use std::fmt::Display;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Once};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::collector::Collector;

const MAX_QUEUED_BYTES: usize = 16 << 20;
/// A batch is full once it has this many bytes of records. Encoded, it has about twice as many.
const BATCH_BYTES: usize = 256 << 10;

/// Tells the user, the first time only, that the collector will lack some records.
pub struct LossNotice {
    collector: String,
    said: Once,
}

impl LossNotice {
    pub fn new(collector: &Collector) -> Self {
        Self { collector: collector.to_string(), said: Once::new() }
    }

    pub fn say(&self, why: impl Display) {
        let collector = &self.collector;
        self.said.call_once(|| {
            aee_output::say(format!("some records have not reached the collector at {collector}: {why}"))
        });
    }
}

/// The end of the queue to which records are added.
pub struct RecordQueue {
    records: UnboundedSender<Vec<u8>>,
    queued_bytes: Arc<AtomicUsize>,
    loss: Arc<LossNotice>,
}

/// The end from which they are taken.
pub struct Batches {
    records: UnboundedReceiver<Vec<u8>>,
    queued_bytes: Arc<AtomicUsize>,
}

pub fn bounded(loss: Arc<LossNotice>) -> (RecordQueue, Batches) {
    let (sender, receiver) = unbounded_channel();
    let queued_bytes = Arc::<AtomicUsize>::default();
    let queue = RecordQueue { records: sender, queued_bytes: Arc::clone(&queued_bytes), loss };
    (queue, Batches { records: receiver, queued_bytes })
}

impl RecordQueue {
    /// Adds a line of the audit log, or drops it if the queue is full.
    pub fn push(&self, line: &[u8]) {
        if self.queued_bytes.load(Ordering::Relaxed) >= MAX_QUEUED_BYTES {
            return self.loss.say(format_args!("{} MiB of them wait already", MAX_QUEUED_BYTES >> 20));
        }
        self.queued_bytes.fetch_add(line.len(), Ordering::Relaxed);
        let _ = self.records.send(line.to_vec());
    }
}

impl Batches {
    /// Waits for the record that starts a batch.
    pub async fn first(&mut self) -> Option<Vec<u8>> {
        self.records.recv().await
    }

    pub fn has_full_batch(&self) -> bool {
        self.queued_bytes.load(Ordering::Relaxed) >= BATCH_BYTES
    }

    /// Returns a batch of `first` and the records that wait behind it.
    pub fn fill(&mut self, first: Vec<u8>) -> Vec<Vec<u8>> {
        let mut bytes = first.len();
        let mut batch = vec![first];
        while bytes < BATCH_BYTES
            && let Ok(record) = self.records.try_recv()
        {
            bytes += record.len();
            batch.push(record);
        }
        self.queued_bytes.fetch_sub(bytes, Ordering::Relaxed);
        batch
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_drops_the_newest_records_until_there_is_room_again() {
        let loss = Arc::new(LossNotice::new(&"http://c.test".parse().unwrap()));
        let (queue, mut batches) = bounded(Arc::clone(&loss));
        let mut drain = || {
            let mut numbers = Vec::<u8>::new();
            while let Ok(first) = batches.records.try_recv() {
                numbers.extend(batches.fill(first).iter().filter_map(|record| record.first()));
            }
            numbers
        };
        for number in 0..6 {
            assert_eq!(loss.said.is_completed(), number > 4);
            queue.push(&vec![number; MAX_QUEUED_BYTES / 4]);
        }
        assert_eq!(drain(), [0, 1, 2, 3]);
        queue.push(&[6]);
        assert_eq!(drain(), [6]);
    }
}

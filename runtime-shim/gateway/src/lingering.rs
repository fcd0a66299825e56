//! Keeps the gateway's thread awake for a moment after it has had work.
//!
//! Waking a thread on an idle CPU takes longer than relaying a small message, and the answer to one usually follows at
//! once. So the thread goes on polling, and gives its CPU to any other thread that wants it meanwhile.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

/// The thread sleeps once it has had no work for this long.
const PATIENCE: Duration = Duration::from_micros(80);
/// A round of the runtime that takes longer than this has run some other task.
const IDLE_ROUND: Duration = Duration::from_micros(4);
/// It also sleeps after this long in any case, since on a slow host every round would look like work.
const LONGEST: Duration = Duration::from_millis(2);

/// Polls after each time that `woken` says that the thread has left its sleep.
pub async fn linger(woken: Arc<Notify>) {
    loop {
        woken.notified().await;
        let began = Instant::now();
        let mut last_work = began;
        while last_work.elapsed() < PATIENCE && began.elapsed() < LONGEST {
            let round = Instant::now();
            tokio::task::yield_now().await;
            if round.elapsed() > IDLE_ROUND {
                last_work = Instant::now();
            }
            std::thread::yield_now();
        }
    }
}

//! Sends a run's audit records to an OpenTelemetry collector, as OTLP/HTTP logs in JSON.
//!
//! Records wait in a bounded queue, and a thread of its own sends them in batches. Whatever the collector does,
//! adding a record never waits: what does not fit is lost, and the user is told once.

mod client;
mod collector;
mod delivery;
mod encoding;
mod queue;

use std::sync::Arc;
use std::thread::JoinHandle;

use tokio::sync::watch;

use crate::client::Client;
pub use crate::collector::{Collector, HEADER_VARIABLES, UrlError};
use crate::delivery::Delivery;
use crate::queue::LossNotice;
pub use crate::queue::RecordQueue;

/// Why records cannot be sent at all. No message shows a header's value, which may be a login.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(
        "entry {1} of {0} is not NAME=VALUE; separate entries with commas, and percent-encode their values"
    )]
    Header(&'static str, usize),
    #[error("cannot start sending to the collector: {0}")]
    Thread(#[from] std::io::Error),
}

/// The thread that sends. Dropping this sends what is left, and waits a few seconds at most.
pub struct Exporter {
    closing: watch::Sender<bool>,
    thread: Option<JoinHandle<()>>,
}

impl Exporter {
    /// Reads the headers from the environment, and starts the thread. Nothing is dialled until there is a record.
    pub fn start(collector: &Collector) -> Result<(Self, RecordQueue), StartError> {
        let client = Client::new(collector.clone(), collector::headers_from_environment()?);
        let loss = Arc::new(LossNotice::new(collector));
        let (queue, batches) = queue::bounded(Arc::clone(&loss));
        let (closing, closed) = watch::channel(false);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let thread = std::thread::Builder::new().name("otlp".into()).spawn(move || {
            runtime.block_on(Delivery::new(client, batches, loss, closed).run());
            // A lookup that hangs must not hold up the exit.
            runtime.shutdown_background();
        })?;
        Ok((Self { closing, thread: Some(thread) }, queue))
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        self.closing.send_replace(true);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

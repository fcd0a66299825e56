//! Runs a secret's command again when its value has expired.
//!
//! A value has expired if it is a JWT that says so, or if a server has answered it with 401.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;

use super::{clean, jwt};
use crate::lock;

/// A JWT is replaced this long before it expires, so that it lasts for the request.
const EARLY: SignedDuration = SignedDuration::from_secs(10);
/// The sandbox can provoke a 401, so this much time lies between two runs.
const PAUSE: Duration = Duration::from_secs(1);
/// After a run that brought no new value, no other is made for this long.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);

type Run = dyn Fn() -> io::Result<Vec<u8>> + Send + Sync;

/// The command that prints a secret.
pub struct SecretCommand {
    run: Arc<Run>,
    /// What it printed last, if it has run since the launch.
    output: Mutex<Option<String>>,
    /// When it last ran, and whether that brought a new value. The lock is held while it runs.
    last_run: tokio::sync::Mutex<Option<(Instant, bool)>>,
}

impl SecretCommand {
    pub fn new(run: impl Fn() -> io::Result<Vec<u8>> + Send + Sync + 'static) -> Self {
        Self { run: Arc::new(run), output: Mutex::default(), last_run: tokio::sync::Mutex::default() }
    }

    pub(super) fn output(&self) -> Option<Vec<u8>> {
        lock(&self.output).clone().map(String::into_bytes)
    }

    pub(crate) fn says_it_has_expired(value: &str) -> bool {
        jwt::expiry(value).is_some_and(|expiry| expiry.duration_since(Timestamp::now()) < EARLY)
    }

    /// Gets a value in place of `expired`, and returns whether there is one. Requests that fail together share
    /// one run.
    pub(crate) async fn replace(&self, expired: &str) -> io::Result<bool> {
        let mut last_run = self.last_run.lock().await;
        if lock(&self.output).as_ref().is_some_and(|output| output != expired) {
            return Ok(true);
        }
        match *last_run {
            Some((at, false)) if at.elapsed() < PAUSE_AFTER_FAILURE => return Ok(false),
            Some((at, _)) => tokio::time::sleep_until(at + PAUSE).await,
            None => {}
        }
        *last_run = Some((Instant::now(), false));
        let run = Arc::clone(&self.run);
        let value = clean(&tokio::task::spawn_blocking(move || run()).await??)?;
        let is_new = value != expired;
        *lock(&self.output) = Some(value);
        *last_run = Some((Instant::now(), is_new));
        Ok(is_new)
    }
}

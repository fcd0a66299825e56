//! Keeps a profile's AWS keys current.
//!
//! Keys from a file are read again for each request. Keys that expire are fetched again shortly before that.

use std::io;
use std::sync::{Arc, Mutex};

use jiff::{SignedDuration, Timestamp};

use crate::lock;

/// Keys are replaced this long before they expire, or after half their time if that is later.
const EARLY: SignedDuration = SignedDuration::from_mins(5);
/// After a fetch that brought no usable keys, no other is made for this long.
const PAUSE_AFTER_FAILURE: SignedDuration = SignedDuration::from_secs(2);

#[derive(Clone)]
pub struct AwsKeys {
    pub id: String,
    pub secret: String,
    pub session_token: Option<String>,
    pub expiry: Option<Timestamp>,
    /// They come from a file, which costs next to nothing to read again.
    pub is_from_file: bool,
}

impl AwsKeys {
    fn renewal_time(&self) -> Timestamp {
        match self.expiry {
            _ if self.is_from_file => Timestamp::MIN,
            Some(expiry) => {
                let early = EARLY.min(expiry.duration_since(Timestamp::now()) / 2);
                expiry.checked_sub(early).unwrap_or(expiry)
            }
            None => Timestamp::MAX,
        }
    }

    fn has_expired(&self) -> bool {
        self.expiry.is_some_and(|expiry| expiry <= Timestamp::now())
    }
}

type Fetch = dyn Fn() -> io::Result<AwsKeys> + Send + Sync;

/// The keys of one `aws` secret, and the way to get them again.
pub struct AwsSupply {
    /// A request that the client has not signed is signed for this region.
    pub(crate) region: Option<String>,
    keys: Mutex<AwsKeys>,
    fetch: Arc<Fetch>,
    /// The lock is held during a fetch, so that requests share one.
    renewal: tokio::sync::Mutex<Renewal>,
}

struct Renewal {
    due: Timestamp,
    /// This says why the last fetch failed, if it did.
    failure: Option<String>,
}

impl AwsSupply {
    pub fn new(
        keys: AwsKeys,
        region: Option<String>,
        fetch: impl Fn() -> io::Result<AwsKeys> + Send + Sync + 'static,
    ) -> Self {
        let renewal = Renewal { due: keys.renewal_time(), failure: None }.into();
        Self { region, keys: keys.into(), fetch: Arc::new(fetch), renewal }
    }

    /// Returns each part of the keys, for keeping them out of replies and logs.
    pub(super) fn values(&self) -> Vec<String> {
        let AwsKeys { id, secret, session_token, .. } = lock(&self.keys).clone();
        [secret, id].into_iter().chain(session_token).collect()
    }

    /// Returns keys that have not expired. The error says why there are none.
    pub(crate) async fn current(&self) -> io::Result<AwsKeys> {
        let mut renewal = self.renewal.lock().await;
        if renewal.due <= Timestamp::now() {
            let fetch = Arc::clone(&self.fetch);
            *renewal = match tokio::task::spawn_blocking(move || fetch()).await? {
                Ok(keys) if !keys.has_expired() => {
                    let due = keys.renewal_time();
                    *lock(&self.keys) = keys;
                    Renewal { due, failure: None }
                }
                fetched => Renewal {
                    due: Timestamp::now() + PAUSE_AFTER_FAILURE,
                    failure: Some(
                        fetched.map_or_else(|error| error.to_string(), |_| "they have expired".to_owned()),
                    ),
                },
            };
        }
        let keys = lock(&self.keys).clone();
        match &renewal.failure {
            Some(why) if keys.is_from_file || keys.has_expired() => Err(io::Error::other(why.clone())),
            _ => Ok(keys),
        }
    }
}

//! Remembers the object IDs that each repository's server has shown, which are the ones that a fetch may send it.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};

use data_encoding::HEXLOWER_PERMISSIVE;

use tokio::sync::OnceCell;

use crate::{Supervisor, lock};

/// No more IDs are remembered in one run. Each takes about 16 bytes.
const MAX_IDS: usize = 16 << 20;

/// The IDs of one run.
#[derive(Default)]
pub struct KnownIds {
    /// The commits that the workspace had at the launch, once a fetch has needed them.
    at_launch: OnceCell<HashSet<String>>,
    /// The sandbox cannot learn this key, so it cannot make up an ID that has another's fingerprint.
    key: RandomState,
    fingerprints: Mutex<HashSet<u64>>,
    /// By repository, the fingerprints of the requests with which its history has been searched. One search runs at a
    /// time.
    searches: Mutex<HashMap<String, Arc<Searches>>>,
}

type Searches = tokio::sync::Mutex<HashSet<u64>>;

/// The IDs of one repository.
#[derive(Clone)]
pub struct Offered {
    known: Arc<KnownIds>,
    repository: Arc<str>,
}

impl KnownIds {
    pub fn of(self: &Arc<Self>, repository: &str) -> Offered {
        Offered { known: Arc::clone(self), repository: repository.into() }
    }
}

impl Offered {
    pub fn fingerprint(&self, bytes: &[u8]) -> u64 {
        self.known.key.hash_one((&self.repository, bytes))
    }

    pub fn add(&self, id: &[u8]) {
        let mut fingerprints = lock(&self.known.fingerprints);
        if fingerprints.len() < MAX_IDS {
            fingerprints.insert(self.fingerprint(id));
        }
    }

    pub fn add_hexadecimal(&self, id: &str) {
        if let Ok(id) = HEXLOWER_PERMISSIVE.decode(id.as_bytes()) {
            self.add(&id);
        }
    }

    /// Whether the ID may be sent. It is in hexadecimal, in lower case.
    pub fn has(&self, id: &str) -> bool {
        let is_shown = |id: Vec<u8>| lock(&self.known.fingerprints).contains(&self.fingerprint(&id));
        self.known.at_launch.get().is_some_and(|commits| commits.contains(id))
            || HEXLOWER_PERMISSIVE.decode(id.as_bytes()).is_ok_and(is_shown)
    }

    pub async fn add_commits_at_launch(&self, supervisor: &Arc<dyn Supervisor>) {
        let supervisor = Arc::clone(supervisor);
        let list = async || {
            tokio::task::spawn_blocking(move || supervisor.commits_at_launch()).await.unwrap_or_default()
        };
        self.known.at_launch.get_or_init(list).await;
    }

    pub fn searches(&self) -> Arc<Searches> {
        Arc::clone(lock(&self.known.searches).entry(self.repository.to_string()).or_default())
    }
}

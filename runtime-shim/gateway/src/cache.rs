//! What is cheap to work out again, kept within a bound that the sandbox cannot raise.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Mutex;

use crate::lock;

const MAX_ENTRIES: usize = 1024;

pub struct Cache<K, V> {
    entries: Mutex<HashMap<K, V>>,
    room: usize,
}

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self::larger_by(0)
    }
}

impl<K, V> Cache<K, V> {
    pub fn larger_by(count: usize) -> Self {
        Self { entries: Mutex::default(), room: MAX_ENTRIES + count }
    }
}

impl<K: Hash + Eq, V: Clone> Cache<K, V> {
    pub fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        lock(&self.entries).get(key).cloned()
    }

    pub fn clear(&self) {
        lock(&self.entries).clear();
    }

    /// A full cache starts again from empty.
    pub fn keep(&self, key: K, value: V) -> V {
        let mut entries = lock(&self.entries);
        if entries.len() >= self.room {
            entries.clear();
        }
        entries.insert(key, value.clone());
        value
    }
}

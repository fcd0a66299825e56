//! A cache for values that are cheap to compute again, with a bound that the sandbox cannot raise.
//!
//! Nothing is evicted singly: a full cache starts again from empty.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Mutex;

use crate::lock;

const MAX_ENTRIES: usize = 1024;

pub struct Cache<K, V> {
    /// The entries, and the sum of their weights.
    entries: Mutex<(HashMap<K, V>, usize)>,
    capacity: usize,
}

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self::with_extra_capacity(0)
    }
}

impl<K, V> Cache<K, V> {
    pub fn with_extra_capacity(count: usize) -> Self {
        Self { entries: Mutex::default(), capacity: MAX_ENTRIES + count }
    }
}

impl<K: Hash + Eq, V: Clone> Cache<K, V> {
    pub fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        lock(&self.entries).0.get(key).cloned()
    }

    pub fn clear(&self) {
        *lock(&self.entries) = Default::default();
    }

    /// Stores the value, and returns it.
    pub fn insert(&self, key: K, value: V) -> V {
        self.insert_weighted(key, value, 1)
    }

    /// Stores a value that counts as `weight` entries, and returns it. A full cache is emptied first.
    pub fn insert_weighted(&self, key: K, value: V, weight: usize) -> V {
        let (entries, total) = &mut *lock(&self.entries);
        if *total >= self.capacity {
            entries.clear();
            *total = 0;
        }
        *total += weight;
        entries.insert(key, value.clone());
        value
    }
}

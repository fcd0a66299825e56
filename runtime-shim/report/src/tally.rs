//! Counts how often each name occurs.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::words::{clip, number};

const MAX_NAME_CHARS: usize = 60;

#[derive(Default, Serialize)]
pub struct Tally(BTreeMap<String, u64>);

impl Tally {
    pub fn add(&mut self, name: &str) {
        match self.0.get_mut(name) {
            Some(count) => *count += 1,
            None => _ = self.0.insert(name.to_owned(), 1),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn total(&self) -> u64 {
        self.0.values().sum()
    }

    /// Returns each name with its count, the most frequent first.
    pub fn ranked(&self) -> Vec<(&str, u64)> {
        let mut all = Vec::from_iter(self.0.iter().map(|(name, count)| (name.as_str(), *count)));
        all.sort_by_key(|(_, count)| Reverse(*count));
        all
    }

    /// Returns a list such as `cc ×40, ld, and 3 more`, with at most `most` names.
    pub fn describe(&self, most: usize) -> String {
        let mut parts = Vec::new();
        for (name, count) in self.ranked().into_iter().take(most) {
            let name = clip(name, MAX_NAME_CHARS);
            parts.push(if count == 1 { name } else { format!("{name} ×{}", number(count)) });
        }
        if self.0.len() > most {
            parts.push(format!("and {} more", number((self.0.len() - most) as u64)));
        }
        parts.join(", ")
    }
}

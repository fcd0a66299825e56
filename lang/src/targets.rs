//! The target list of a rule, together with its `except` list.

use crate::path::{Anchor, PathPattern};

/// What a rule names: everything that matches an entry of `list` and no entry of `except`.
#[derive(Clone, Debug)]
pub struct Targets<T> {
    pub list: Vec<T>,
    pub except: Vec<T>,
}

impl<T> Targets<T> {
    /// Whether `matches` accepts an entry of the list, and no exception.
    pub(crate) fn contains_match(&self, matches: impl Fn(&T) -> bool) -> bool {
        self.list.iter().any(&matches) && !self.except.iter().any(&matches)
    }
}

impl Targets<PathPattern> {
    /// Returns the variables of the `env "NAME"` targets that no `except` takes back.
    pub fn variables(&self) -> impl Iterator<Item = &str> {
        self.list.iter().filter_map(|path| match &path.anchor {
            Anchor::Variable(name) if !self.except.contains(path) => Some(name.as_str()),
            _ => None,
        })
    }
}

//! The target list of a rule, together with its `except` list.

use crate::path::{Anchor, PathPattern};

#[derive(Clone, Debug)]
pub struct Targets<T> {
    pub list: Vec<T>,
    pub except: Vec<T>,
}

impl<T> Targets<T> {
    pub(crate) fn contains_match(&self, matches: impl Fn(&T) -> bool) -> bool {
        self.list.iter().any(&matches) && !self.except.iter().any(&matches)
    }
}

impl Targets<PathPattern> {
    /// The variables of `env "NAME"` targets that no `except` takes back.
    pub fn variables(&self) -> impl Iterator<Item = &str> {
        self.list.iter().filter_map(|path| match &path.anchor {
            Anchor::Variable(name) if !self.except.contains(path) => Some(name.as_str()),
            _ => None,
        })
    }
}

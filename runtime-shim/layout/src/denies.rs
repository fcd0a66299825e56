//! Finds the `deny` that names a path, whether or not a file is there.

use std::path::Path;

use aee_plan::{Access, Effect, FileRule, Origin};

use crate::patterns::Patterns;
use crate::places::Places;

pub struct Denies {
    targets: Patterns,
    excepts: Patterns,
    rules: Vec<(Access, Origin)>,
}

impl Denies {
    pub fn new(rules: &[FileRule], places: &Places) -> Self {
        let mut denies =
            Self { targets: Patterns::default(), excepts: Patterns::default(), rules: Vec::new() };
        for (id, rule) in rules.iter().filter(|rule| rule.effect == Effect::Deny).enumerate() {
            for (patterns, paths) in [(&mut denies.targets, &rule.paths), (&mut denies.excepts, &rule.except)]
            {
                let expanded = paths.iter().flat_map(|path| places.expand(path, Effect::Deny));
                expanded.for_each(|(start, rest)| patterns.add(id, &start, rest));
            }
            denies.rules.push((rule.access, rule.origin.clone()));
        }
        denies
    }

    /// Goes by the path's text.
    pub fn of(&self, path: &Path, access: Access) -> Option<&Origin> {
        let excepted = self.excepts.covering(path);
        let covering = self.targets.covering(path).into_iter().filter(|rule| !excepted.contains(rule));
        covering
            .filter_map(|rule| self.rules.get(rule))
            .find(|(taken, _)| taken.has(access))
            .map(|(_, origin)| origin)
    }
}

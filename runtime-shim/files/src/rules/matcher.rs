//! Follows a path through the rules' patterns and their exceptions, one name at a time.
//!
//! A match covers everything beneath it. An exception takes its path and everything beneath that out of its
//! own rule, and out of no other.

use std::ffi::OsStr;
use std::path::Path;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::patterns::{PatternNode, Patterns, RuleId, StateSet};

/// The patterns that rules are about, and those that they except.
#[derive(Clone, Serialize, Deserialize)]
pub struct Matcher {
    pub targets: Patterns,
    pub excepts: Patterns,
}

/// How far the patterns have got along one spelling of a path.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct MatchProgress {
    targets: StateSet,
    excepts: StateSet,
    /// The states that the last name led to by more than a `**`.
    aimed: StateSet,
    /// Each rule that matches the path or a directory above it, with the number of names that follow its
    /// first match.
    pub covering: SmallVec<[(RuleId, usize); 2]>,
    /// The rules with an exception that matches the path or a directory above it, in order.
    excepted: SmallVec<[RuleId; 8]>,
}

impl Matcher {
    pub fn new(ignores_case: bool) -> Self {
        Self { targets: Patterns::new(ignores_case), excepts: Patterns::new(ignores_case) }
    }

    pub fn at_root(&self) -> MatchProgress {
        let targets = self.targets.start();
        let excepts = self.excepts.start();

        let mut progress = MatchProgress {
            aimed: targets.clone(),
            targets,
            excepts: excepts.clone(),
            covering: SmallVec::new(),
            excepted: SmallVec::new(),
        };
        self.update_covering(&mut progress, &excepts);
        progress
    }

    pub fn at(&self, path: &Path) -> MatchProgress {
        let mut progress = self.at_root();
        for name in path.iter().skip(1) {
            self.step(&mut progress, name);
        }
        progress
    }

    /// Moves `progress` one name further.
    pub fn step(&self, progress: &mut MatchProgress, name: &OsStr) {
        for (_, below) in &mut progress.covering {
            *below += 1;
        }
        progress.aimed = self.targets.advance(&mut progress.targets, name);
        let excepts = self.excepts.advance(&mut progress.excepts, name);
        self.update_covering(progress, &excepts);
    }

    /// Records the exceptions and the patterns that end at the name just read.
    fn update_covering(
        &self,
        MatchProgress { aimed, covering, excepted, .. }: &mut MatchProgress,
        excepts: &StateSet,
    ) {
        for rule in self.excepts.ends(excepts) {
            if let Err(place) = excepted.binary_search(&rule) {
                excepted.insert(place, rule);
                covering.retain(|(other, _)| *other != rule);
            }
        }
        for rule in self.targets.ends(aimed).filter(|rule| excepted.binary_search(rule).is_err()) {
            if let Err(place) = covering.binary_search_by_key(&rule, |(other, _)| *other) {
                covering.insert(place, (rule, 0));
            }
        }
    }

    /// Returns the rules with a pattern that ends at this very name.
    pub fn matched<'a>(&'a self, progress: &'a MatchProgress) -> impl Iterator<Item = RuleId> + 'a {
        self.targets.ends(&progress.aimed).filter(|rule| progress.still_applies(*rule))
    }

    /// Returns the rules with a pattern that spells out this name, or has a `*` for it, and goes on.
    pub fn aimed<'a>(&'a self, progress: &'a MatchProgress) -> impl Iterator<Item = RuleId> + 'a {
        self.targets.beyond(&progress.aimed).filter(|rule| progress.still_applies(*rule))
    }

    /// Returns the rules that could yet match beneath the path.
    pub fn ahead<'a>(&'a self, progress: &'a MatchProgress) -> impl Iterator<Item = RuleId> + 'a {
        self.targets.beyond(&progress.targets).filter(|rule| progress.still_applies(*rule))
    }

    /// Returns the live states of the rules' patterns.
    pub fn nodes<'a>(&'a self, progress: &'a MatchProgress) -> impl Iterator<Item = &'a PatternNode> + 'a {
        progress.targets.iter().map(|state| self.targets.node(*state))
    }

    /// Returns the states from which an exception of `rule` goes on beneath the path.
    pub fn exceptions<'a>(
        &'a self,
        progress: &'a MatchProgress,
        rule: RuleId,
    ) -> impl Iterator<Item = &'a PatternNode> + 'a {
        let nodes = progress.excepts.iter().map(|state| self.excepts.node(*state));
        nodes.filter(move |node| node.beyond.binary_search(&rule).is_ok())
    }
}

impl MatchProgress {
    /// Whether no exception has taken the path out of `rule`.
    pub fn still_applies(&self, rule: RuleId) -> bool {
        self.excepted.binary_search(&rule).is_err()
    }
}

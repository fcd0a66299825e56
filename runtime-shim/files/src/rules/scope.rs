//! Works out which kinds of access the rules can narrow at all. Only those wait for the broker.

use std::collections::BTreeSet;
use std::ffi::OsStr;

use aee_plan::{Access, Effect, Segment, Unless};

use super::{Author, Position, Region, Regions, Rule, Rules};
use crate::patterns::RuleId;

/// The kinds of system call that the broker must be handed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Scope {
    /// The broker takes opens that can write or create, and each call that makes, removes or renames a name.
    pub writes: bool,
    /// It takes opens for reading too.
    pub reads: bool,
    /// It takes the calls that start a program.
    pub execs: bool,
    /// It takes the calls that map a file as code, for a `deny exec` of something that can be read.
    pub mappings: bool,
    /// The actions of the rules with a wildcard, which only a walk can match against the links that exist.
    pub by_wildcard: Access,
    /// Some rule goes by what commits hold, so it must be known which refs a sandbox has moved.
    pub history: bool,
}

impl Rules {
    /// Calls `visit` with each rule that could match inside a grant, and with what that grant gives.
    fn each_within_a_grant<'a>(&'a self, regions: &Regions, mut visit: impl FnMut(&'a Rule, Access)) {
        for (top, _) in regions.all() {
            let mut waiting = vec![(top.clone(), self.position(top))];
            while let Some((path, position)) = waiting.pop() {
                let Region::Host(granted) = regions.at(&path) else { continue };
                let ids =
                    self.covering(&position).chain(self.behind_wildcards(&position)).map(|rule| rule.id);
                for rule in self.with_ids(ids) {
                    visit(rule, granted);
                }
                for name in self.names_ahead(&position) {
                    let mut next = position.clone();
                    self.step(&mut next, name);
                    waiting.push((path.join(name), next));
                }
            }
        }
    }

    /// Returns the rules that take something away inside a grant, which only the broker can hold.
    pub fn narrowing(&self, regions: &Regions) -> Vec<&Rule> {
        let mut ids = BTreeSet::new();
        self.each_within_a_grant(regions, |rule, granted| {
            if rule.text.access & granted & Access::FILE != Access::empty() {
                ids.insert(rule.id);
            }
        });
        self.with_ids(ids).collect()
    }

    /// Returns the calls that these rules need the broker for, in a sandbox whose view is `regions`.
    pub fn scope(&self, regions: &Regions) -> Scope {
        let mut scope = Scope::default();
        self.each_within_a_grant(regions, |rule, granted| {
            scope.include(rule, granted);
        });
        for (top, region) in regions.all() {
            // A directory that holds a mask or one of the sandbox's own must keep its name.
            let above = top.parent().map(|above| regions.at(above));
            scope.writes |= *region == Region::Own
                && matches!(above, Some(Region::Host(granted)) if granted.contains(Access::WRITE));
        }
        let has_wildcard = |rule: &&Rule| {
            let patterns =
                if rule.text.effect == Effect::Deny { &rule.text.paths } else { &rule.text.except };
            patterns
                .iter()
                .flat_map(|path| &path.segments)
                .any(|segment| !matches!(segment, Segment::Name(_)))
        };
        scope.by_wildcard =
            self.all().iter().filter(has_wildcard).fold(Access::empty(), |all, rule| all | rule.text.access);
        scope
    }

    /// Returns the rules whose pattern has a `*` or `**` next, and so could match any entry here.
    fn behind_wildcards<'a>(&'a self, position: &'a Position) -> impl Iterator<Item = &'a Rule> {
        let targets = &self.matcher().targets;
        self.with_ids(position.spellings.iter().flat_map(move |spelling| {
            let nodes = self.matcher().nodes(&spelling.progress).flat_map(move |node| {
                let globs = node.globs.iter().map(|(_, state)| targets.node(*state));
                globs.chain(node.looping.then_some(node))
            });
            let rules = nodes.flat_map(|node| node.ends.iter().chain(&node.beyond)).copied();
            rules.filter(|rule| spelling.progress.still_applies(*rule))
        }))
    }

    /// Returns the names that patterns spell out from here, and those that lead to an alias. A rule with a
    /// wildcard here has been met already, so its names are left out.
    fn names_ahead<'a>(&'a self, position: &'a Position) -> impl Iterator<Item = &'a OsStr> {
        let met: BTreeSet<_> = self.behind_wildcards(position).map(|rule| rule.id).collect();
        let nodes = position.spellings.iter().flat_map(|one| {
            let is_new = |rule: &RuleId| one.progress.still_applies(*rule) && !met.contains(rule);
            Vec::from_iter(self.matcher().nodes(&one.progress).filter(|node| node.beyond.iter().any(is_new)))
        });
        let spelt: BTreeSet<&OsStr> = nodes.flat_map(|node| node.names.keys()).map(AsRef::as_ref).collect();
        spelt
            .into_iter()
            .chain(position.toward_aliases.into_iter().flat_map(|node| self.aliases.names_at(node)))
    }
}

impl Scope {
    fn include(&mut self, rule: &Rule, granted: Access) {
        let lost = rule.text.access & granted & Access::FILE;
        // Any loss brings in the writes, since a rename could move a file out from under any rule.
        self.writes |= lost != Access::empty();
        self.reads |= lost.contains(Access::READ);
        self.execs |= lost.contains(Access::EXEC);
        self.mappings |= lost.contains(Access::EXEC) && !lost.contains(Access::READ);
        self.history |= lost.contains(Access::WRITE)
            && (rule.spares(Unless::Committed) || rule.author == Author::Lockfile);
    }
}

//! Works out which kinds of access the rules can narrow at all. Only those wait for the broker.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::Path;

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
    /// Calls `visit` with each rule that could match inside a grant, and with what that grant gives. Where the
    /// rule covers a path that is spelt out, it gets that too.
    fn each_within_a_grant<'a>(
        &'a self,
        regions: &Regions,
        mut visit: impl FnMut(&'a Rule, Access, Option<(&Position, &Path)>),
    ) {
        for (top, _) in regions.all() {
            let mut waiting = vec![(top.clone(), self.position(top))];
            while let Some((path, position)) = waiting.pop() {
                let Region::Host(granted) = regions.at(&path) else { continue };
                for rule in self.with_ids(self.covering(&position).map(|rule| rule.id)) {
                    visit(rule, granted, Some((&position, &path)));
                }
                for rule in self.with_ids(self.behind_wildcards(&position).map(|rule| rule.id)) {
                    visit(rule, granted, None);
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
        self.each_within_a_grant(regions, |rule, granted, _| {
            if rule.text.access & granted & Access::FILE != Access::empty() {
                ids.insert(rule.id);
            }
        });
        self.with_ids(ids).collect()
    }

    /// Returns a rule that needs more than `scope`, with what it needs in words.
    pub(crate) fn first_beyond(&self, scope: Scope, regions: &Regions) -> Option<(&Rule, &'static str)> {
        let mut first = None;
        self.each_within_a_grant(regions, |rule, granted, at| {
            // An allow's exception takes nothing that another allow gives.
            let kept = match (rule.text.effect, at) {
                (Effect::Deny, _) => Access::empty(),
                (Effect::Allow, Some((position, path))) => self.granted_otherwise(position, path),
                (Effect::Allow, None) => self.granted_at_every_exception(rule),
            };
            let mut needed = Scope::default();
            needed.include(rule, granted - kept);
            first = first.or(needed.missing_from(scope).map(|calls| (rule, calls)));
        });
        first
    }

    /// Returns what the allows with no exception give, by the same patterns, wherever `rule` has one.
    fn granted_at_every_exception(&self, rule: &Rule) -> Access {
        let granted_at = |pattern| {
            let texts = self.all().iter().map(|other| &other.text);
            let allows = texts.filter(|text| text.effect == Effect::Allow && text.except.is_empty());
            allows.filter(|text| text.paths.contains(pattern)).map(|text| text.access).collect::<Access>()
        };
        rule.text.except.iter().map(granted_at).fold(Access::all(), Access::intersection)
    }

    /// Returns the calls that these rules need the broker for, in a sandbox whose view is `regions`.
    pub fn scope(&self, regions: &Regions) -> Scope {
        let mut scope = Scope::default();
        self.each_within_a_grant(regions, |rule, granted, _| {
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
            .chain(position.toward_aliases.into_iter().flat_map(|node| self.aliases.tree.names_at(node)))
    }
}

impl Scope {
    /// Names a kind of call that this scope has and `other` lacks.
    fn missing_from(self, other: Self) -> Option<&'static str> {
        // The broker can search for links at any time.
        let Self { writes, reads, execs, mappings, history, by_wildcard: _ } = self;
        let kinds = [
            (reads && !other.reads, "reads"),
            (writes && !other.writes, "writes"),
            (execs && !other.execs, "the starts of programs"),
            (mappings && !other.mappings, "the loading of code"),
            (history && !other.history, "changes of git's refs"),
        ];
        kinds.into_iter().find(|(is_missing, _)| *is_missing).map(|(_, calls)| calls)
    }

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

//! Decides what narrows a grant: a `deny`, the `except` of an `allow`, and the sandbox's own controls.
//!
//! The decision is a pure function of a path and an access. It never looks at the disk. What it must know of
//! links, it is told as aliases: the other names that a path has.

mod labels;
mod matcher;
mod regions;
mod scope;
#[cfg(test)]
mod tests;
mod update;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aee_plan::{Access, Effect, FileRule, Pattern, StandIn, Unless};
use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

pub use self::labels::HeldLabels;
pub(crate) use self::matcher::{MatchProgress, Matcher};
pub use self::regions::{Region, Regions};
pub use self::scope::Scope;
pub use self::update::RulesUpdate;

use crate::git::GitFile;
use crate::io_faults::IoFault;
use crate::links::without_dot_dot;
use crate::path_tree::{NodeId, PathTree};
use crate::patterns::{Patterns, RuleId};
use crate::places::Places;

/// One file rule of a launch.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rule {
    pub id: RuleId,
    pub author: Author,
    /// The rule as the plan has it.
    pub text: FileRule,
    /// The file that its `instead` names.
    pub stand_in: Option<PathBuf>,
}

/// Who made a rule, which decides what the user is told to change.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Author {
    Policy,
    /// The shim made it, to keep the sandbox from its policy, secrets, log and stores.
    Controls,
    /// The shim made it, to protect the lockfile of a `locked` rule.
    Lockfile,
    /// The shim made it, since git's objects hold a file that is the source of a label.
    TrackedSource,
}

impl Rule {
    /// Whether the rule's `unless` lists this kind of write.
    pub fn spares(&self, kind: Unless) -> bool {
        self.text.unless.contains(&kind)
    }

    /// Whether the rule denies whatever is written and by whom: it has neither `unless` nor `if harmful`.
    pub fn is_absolute(&self) -> bool {
        self.text.unless.is_empty() && !self.text.if_harmful
    }

    /// Whether the rule's verdict on one of git's files depends on the content.
    pub fn judges_git_files(&self) -> bool {
        self.text.if_harmful || self.spares(Unless::Harmless)
    }
}

/// Another name for a real path, by way of a link that a rule's pattern goes through.
#[derive(Clone, Debug, PartialEq)]
pub struct Alias {
    /// The path that the link leads to, with no link in it.
    pub real: PathBuf,
    /// The path that the pattern matches.
    pub name: PathBuf,
}

/// All the file rules of a launch, compiled, with the aliases that are known. It is cheap to clone.
#[derive(Clone)]
pub struct Rules {
    compiled: Arc<CompiledRules>,
    aliases: Arc<Aliases>,
    /// How many reloads have changed the rules. A rule's `id` has a meaning only within one generation.
    pub generation: usize,
    /// Whether it has been told of the links that wildcards match too. Finding those takes a walk of the
    /// grants.
    pub knows_all_aliases: bool,
    labels: Option<Arc<HeldLabels>>,
}

#[derive(Clone, Default)]
struct Aliases {
    /// The other names of each real path.
    tree: PathTree<Vec<Spelling>>,
    /// The same as a list, from which a reload's rules learn them.
    list: Vec<Alias>,
}

#[derive(Clone, Serialize, Deserialize)]
struct CompiledRules {
    rules: Vec<Rule>,
    /// The patterns of the denies with their exceptions, and the exceptions of the allows as further targets.
    narrowings: Matcher,
    /// The patterns of the allows. They are needed, and present, only if some allow has an exception.
    grants: Patterns,
    /// The `private` and `cache` directories, which no grant above them reaches into. No reload changes them.
    #[serde(skip)]
    private_tops: PathTree<bool>,
}

/// One of a path's names, as far as it has been followed.
#[derive(Clone)]
struct Spelling {
    progress: MatchProgress,
    /// The alias that this spelling began with, and the number of names that have followed it.
    alias: Option<(Arc<Path>, usize)>,
}

/// How far the rules have got along a path, under each of its names. `Rules::step` takes it one name further.
#[derive(Clone)]
pub struct Position {
    spellings: SmallVec<[Spelling; 1]>,
    /// The path's node in the tree of aliases. This is `None` once no alias leads to the path or beneath it.
    toward_aliases: Option<NodeId>,
}

/// A rule that stands against an access. Its `unless` or `if harmful` may still let a write pass.
#[derive(Clone)]
pub struct Denial<'a> {
    pub rule: &'a Rule,
    /// The name under which the rule covers the file.
    pub name: PathBuf,
    /// How many names at the end of `name` lie beneath the one that the rule matches.
    pub below: usize,
}

impl Denial<'_> {
    /// Returns which of git's files this is, if the rule matches the file itself and judges by content.
    pub fn git_file(&self) -> Option<GitFile> {
        GitFile::at(&self.name).filter(|_| self.below == 0 && self.rule.judges_git_files())
    }
}

/// What matching the grants against the disk has found.
#[derive(Default)]
pub(crate) struct ResolvedGrants {
    /// The real paths that grants reach through links, each with its rule.
    pub through_links: Vec<(RuleId, PathBuf)>,
    pub private_directories: Vec<PathBuf>,
}

impl Rules {
    pub(crate) fn new(
        texts: Vec<(Author, FileRule)>,
        places: &Places,
        granted: &ResolvedGrants,
        ignores_case: bool,
    ) -> Result<Self, IoFault> {
        let mut narrowings = Matcher::new(ignores_case);
        let mut grants = Patterns::new(ignores_case);
        let has_exceptions =
            texts.iter().any(|(_, text)| text.effect == Effect::Allow && !text.except.is_empty());
        let mut rules = Vec::new();
        for (id, (author, text)) in texts.into_iter().enumerate() {
            let add = |patterns: &mut Patterns, paths: &[Pattern], effect| {
                for (start, rest) in paths.iter().flat_map(|path| places.expand(path, effect)) {
                    patterns.add(id, &without_dot_dot(&start)?, rest);
                }
                Ok::<_, IoFault>(())
            };
            if text.effect == Effect::Deny {
                add(&mut narrowings.targets, &text.paths, Effect::Deny)?;
                add(&mut narrowings.excepts, &text.except, Effect::Deny)?;
            } else if has_exceptions {
                add(&mut narrowings.targets, &text.except, Effect::Deny)?;
                add(&mut grants, &text.paths, Effect::Allow)?;
                for (_, path) in granted.through_links.iter().filter(|(rule, _)| *rule == id) {
                    grants.add(id, path, &[]);
                }
            }
            let stand_in = match &text.instead {
                Some(StandIn::File(file)) => places.literal(file, Effect::Allow).pop(),
                Some(StandIn::Empty) | None => None,
            };
            rules.push(Rule { id, author, text, stand_in });
        }
        let mut private_tops = PathTree::default();
        for directory in &granted.private_directories {
            private_tops.update(directory, |is_private, is_there| *is_private |= is_there);
        }
        Ok(Self {
            compiled: Arc::new(CompiledRules { rules, narrowings, grants, private_tops }),
            aliases: Arc::default(),
            generation: 0,
            knows_all_aliases: false,
            labels: None,
        })
    }

    /// Returns every rule. A rule's `id` is its index here.
    pub fn all(&self) -> &[Rule] {
        &self.compiled.rules
    }

    pub(crate) fn matcher(&self) -> &Matcher {
        &self.compiled.narrowings
    }

    /// Makes each rule that matches an alias's name apply to its real path too.
    pub fn add_aliases(&mut self, aliases: impl IntoIterator<Item = Alias>) {
        let Aliases { tree, list } = Arc::make_mut(&mut self.aliases);
        for alias in aliases {
            let mut new = Some(Spelling {
                progress: self.compiled.narrowings.at(&alias.name),
                alias: Some((alias.name.as_path().into(), 0)),
            });
            tree.update(&alias.real, |known, is_there| {
                let is_new =
                    |new: &mut Spelling| is_there && !known.iter().any(|one| one.progress == new.progress);
                let added = new.take_if(is_new);
                known.extend(added);
            });
            if new.is_none() {
                list.push(alias);
            }
        }
    }

    /// Follows `path` from the root. It is absolute, and has no `.` or `..` in it.
    pub fn position(&self, path: &Path) -> Position {
        let mut position = Position {
            spellings: smallvec![Spelling { progress: self.matcher().at_root(), alias: None }],
            toward_aliases: Some(self.aliases.tree.top()),
        };
        self.enter_aliases(&mut position, "/".as_ref());
        for name in path.iter().skip(1) {
            self.step(&mut position, name);
        }
        position
    }

    /// Moves `position` down to the entry `name`.
    pub fn step(&self, position: &mut Position, name: &OsStr) {
        for Spelling { progress, alias } in &mut position.spellings {
            self.matcher().step(progress, name);
            if let Some((_, names_since)) = alias {
                *names_since += 1;
            }
        }
        self.enter_aliases(position, name);
    }

    fn enter_aliases(&self, position: &mut Position, name: &OsStr) {
        position.toward_aliases =
            position.toward_aliases.and_then(|node| self.aliases.tree.enter(node, name));
        if let Some(spellings) = position.toward_aliases.and_then(|node| self.aliases.tree.value(node)) {
            position.spellings.extend(spellings.iter().cloned());
        }
    }

    /// Returns each rule that takes one of the actions in `access` away at `path`. `position` must be that of
    /// `path`.
    pub fn denials_at(&self, position: &Position, path: &Path, access: Access) -> Vec<Denial<'_>> {
        let mut denials = Vec::new();
        for Spelling { progress, alias } in &position.spellings {
            for (rule, below) in
                progress.covering.iter().filter_map(|(id, below)| Some((self.all().get(*id)?, *below)))
            {
                let lost = rule.text.access & access;
                if lost == Access::empty()
                    || !self.applies(rule)
                    || (rule.text.effect == Effect::Allow
                        && self.granted_otherwise(position, path).contains(lost))
                {
                    continue;
                }
                let name = alias.as_ref().map_or_else(
                    || path.to_owned(),
                    |(start, since)| {
                        start
                            .iter()
                            .chain(path.iter().skip(path.iter().count().saturating_sub(*since)))
                            .collect()
                    },
                );
                denials.push(Denial { rule, name, below });
            }
        }
        denials
    }

    /// Returns each rule that takes one of the actions in `access` away at `path`.
    pub fn denials(&self, path: &Path, access: Access) -> Vec<Denial<'_>> {
        self.denials_at(&self.position(path), path, access)
    }

    /// Returns the actions that `aeepc explain` would call denied by a rule at `path`. That counts a rule
    /// with `unless`, and not one with `if harmful`.
    pub fn taken(&self, path: &Path) -> Access {
        let position = self.position(path);
        let is_taken = |one: &Access| {
            self.denials_at(&position, path, *one).iter().any(|denial| !denial.rule.text.if_harmful)
        };
        let each = [Access::READ, Access::WRITE, Access::EXEC, Access::SOCKET];
        each.into_iter().filter(is_taken).fold(Access::empty(), |all, one| all | one)
    }

    /// Returns what the allows that do not except `path` give there. An allow's exception takes nothing that
    /// another allow gives.
    fn granted_otherwise(&self, position: &Position, path: &Path) -> Access {
        let CompiledRules { grants, private_tops, .. } = &*self.compiled;
        let mut states = grants.start();
        let mut private_tops = private_tops.along(path).skip(1);
        let mut covering: Vec<_> = grants.ends(&states).collect();
        for name in path.iter().skip(1) {
            if private_tops.next() == Some(&true) {
                covering.clear();
            }
            let advanced = grants.advance(&mut states, name);
            covering.extend(grants.ends(&advanced));
        }
        covering.retain(|rule| !self.covering(position).any(|excepted| excepted.id == *rule));
        self.with_ids(covering).fold(Access::empty(), |all, rule| all | rule.text.access)
    }

    fn with_ids(&self, ids: impl IntoIterator<Item = RuleId>) -> impl Iterator<Item = &Rule> {
        ids.into_iter().filter_map(|id| self.all().get(id))
    }

    /// Returns the denies that match the path or a directory above it, and the allows whose exceptions do.
    pub(crate) fn covering<'a>(&'a self, position: &'a Position) -> impl Iterator<Item = &'a Rule> {
        self.with_ids(position.spellings.iter().flat_map(|one| &one.progress.covering).map(|(id, _)| *id))
    }

    /// Whether any deny, or any allow's exception, matches the path or a directory above it.
    pub fn is_covered(&self, position: &Position) -> bool {
        self.covering(position).next().is_some()
    }

    /// Whether `rule` covers all that is or could be beneath the path.
    pub(crate) fn covers_all_beneath(&self, position: &Position, rule: &Rule) -> bool {
        position.spellings.iter().any(|Spelling { progress, .. }| {
            progress.covering.iter().any(|(id, _)| *id == rule.id)
                && self.matcher().exceptions(progress, rule.id).next().is_none()
        })
    }

    /// Whether an exception of `rule` spells out a name in this directory, so that the directory may be
    /// needed.
    pub fn has_exception_within(&self, position: &Position, rule: &Rule) -> bool {
        position
            .spellings
            .iter()
            .any(|one| self.matcher().exceptions(&one.progress, rule.id).any(|node| !node.looping))
    }

    /// Returns the rules whose patterns would go on through a link at this path.
    pub fn aimed<'a>(&'a self, position: &'a Position) -> impl Iterator<Item = &'a Rule> {
        self.with_ids(position.spellings.iter().flat_map(|one| self.matcher().aimed(&one.progress)))
    }

    /// Returns the rules that could yet match beneath the path, each once.
    pub fn ahead(&self, position: &Position) -> Vec<&Rule> {
        let ids = position.spellings.iter().flat_map(|one| self.matcher().ahead(&one.progress));
        self.with_ids(ids.collect::<std::collections::BTreeSet<_>>()).collect()
    }

    /// Whether an alias leads to something beneath this path.
    pub fn leads_to_an_alias(&self, position: &Position) -> bool {
        position.toward_aliases.is_some_and(|node| self.aliases.tree.names_at(node).next().is_some())
    }

    /// Whether a rule could deny anything beneath the path. If not, renaming a directory there needs no look
    /// at its contents.
    pub fn reaches_beneath(&self, position: &Position) -> bool {
        self.leads_to_an_alias(position)
            || position.spellings.iter().any(|Spelling { progress, .. }| {
                !progress.covering.is_empty() || self.matcher().ahead(progress).next().is_some()
            })
    }

    /// Returns some real path beneath `directory` to which an alias leads.
    pub fn an_alias_beneath(&self, directory: &Path) -> Option<PathBuf> {
        let mut path = directory.to_owned();
        loop {
            let name = self.aliases.tree.names_in(&path).next()?.to_owned();
            path.push(name);
            if self.aliases.tree.get(&path).is_some_and(|spellings| !spellings.is_empty()) {
                return Some(path);
            }
        }
    }

    /// Whether the sandbox is kept from giving the git directory at `gitdir` a configuration of its choice.
    pub fn protects_repository(&self, gitdir: &Path) -> bool {
        ["config", "commondir", "hooks"]
            .iter()
            .all(|name| self.taken(&gitdir.join(name)).contains(Access::WRITE))
    }
}

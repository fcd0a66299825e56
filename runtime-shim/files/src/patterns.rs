//! Compiles many path patterns into one nondeterministic automaton that reads a name at a time.
//!
//! Patterns share their common beginnings, so a directory entry costs a lookup for each live state, however
//! many rules there are. Nothing here touches the disk.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use aee_plan::{Glob, Segment};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub type StateId = usize;
pub type StateSet = SmallVec<[StateId; 6]>;
/// An index into the launch's file rules.
pub type RuleId = usize;

/// One state of the automaton, with the edges that leave it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PatternNode {
    #[serde(with = "as_pairs")]
    pub names: HashMap<OsString, StateId>,
    pub globs: Vec<(Glob, StateId)>,
    pub any_depth: Option<StateId>,
    /// This state is a `**`: it accepts any name and stays live.
    pub looping: bool,
    /// The rules with a pattern that ends here.
    pub ends: Vec<RuleId>,
    /// The rules with a pattern that goes on from here.
    pub beyond: Vec<RuleId>,
}

/// The automaton. State 0 is the root directory.
#[derive(Clone, Serialize, Deserialize)]
pub struct Patterns {
    nodes: Vec<PatternNode>,
    ignores_case: bool,
}

#[expect(clippy::indexing_slicing, reason = "states come only from this automaton, which never shrinks")]
impl Patterns {
    pub fn new(ignores_case: bool) -> Self {
        Self { nodes: vec![PatternNode::default()], ignores_case }
    }

    pub fn ignores_case(&self) -> bool {
        self.ignores_case
    }

    fn folded<'a>(&self, name: &'a OsStr) -> Cow<'a, OsStr> {
        // Folding goes by way of upper case, so that letters such as the long s meet their plain forms.
        let fold = |name: &str| Cow::Owned(name.to_uppercase().to_lowercase().into());
        self.ignores_case.then(|| name.to_str()).flatten().map_or(Cow::Borrowed(name), fold)
    }

    /// Adds a pattern of `rule`: the plain names of `start`, which has no `..` in it, and then `rest`. Rules
    /// must be added in order of their IDs, so that the lists in each state stay sorted.
    pub fn add(&mut self, rule: RuleId, start: &Path, rest: &[Segment]) {
        let mut state = 0;
        for name in start.iter().skip(1) {
            state = self.name_edge(rule, state, name);
        }
        for segment in rest {
            state = match segment {
                Segment::Name(name) => self.name_edge(rule, state, name.as_ref()),
                Segment::Glob(Glob(pieces)) => {
                    let fold = |piece: &String| self.folded(piece.as_ref()).to_string_lossy().into_owned();
                    let glob = Glob(pieces.iter().map(fold).collect());
                    self.edge(rule, state, |node, new| {
                        let known =
                            node.globs.iter().find(|(other, _)| *other == glob).map(|(_, state)| *state);
                        known.unwrap_or_else(|| {
                            node.globs.push((glob, new));
                            new
                        })
                    })
                }
                Segment::AnyDepth => {
                    let looping = self.edge(rule, state, |node, new| *node.any_depth.get_or_insert(new));
                    self.nodes[looping].looping = true;
                    looping
                }
            };
        }
        push_once(&mut self.nodes[state].ends, rule);
    }

    fn name_edge(&mut self, rule: RuleId, from: StateId, name: &OsStr) -> StateId {
        let name = self.folded(name);
        self.edge(rule, from, |node, new| match node.names.get(&*name) {
            Some(known) => *known,
            None => *node.names.entry(name.into_owned()).or_insert(new),
        })
    }

    /// Follows an edge from the state `from`, or adds one. `link` returns the state that the edge leads to,
    /// and uses the new ID that it is given if there is no such edge yet.
    fn edge(
        &mut self,
        rule: RuleId,
        from: StateId,
        link: impl FnOnce(&mut PatternNode, StateId) -> StateId,
    ) -> StateId {
        let new = self.nodes.len();
        push_once(&mut self.nodes[from].beyond, rule);
        let to = link(&mut self.nodes[from], new);
        if to == new {
            self.nodes.push(PatternNode::default());
        }
        to
    }

    pub fn node(&self, state: StateId) -> &PatternNode {
        &self.nodes[state]
    }

    /// Returns the states that are live at the root.
    pub fn start(&self) -> StateSet {
        [0].into_iter().chain(self.node(0).any_depth).collect()
    }

    /// Moves `states` past `name`. Returns those that it led to by a name or a `*`, leaving out each `**`
    /// that merely stays.
    pub fn advance(&self, states: &mut StateSet, name: &OsStr) -> StateSet {
        let mut advanced = StateSet::new();
        let name = self.folded(name);
        for node in states.iter().map(|state| self.node(*state)) {
            let globs = node.globs.iter().filter(|(glob, _)| glob.matches(name.as_encoded_bytes()));
            for state in node.names.get(&*name).into_iter().chain(globs.map(|(_, state)| state)) {
                advanced.push(*state);
                advanced.extend(self.node(*state).any_depth);
            }
        }
        states.retain(|state| self.node(*state).looping && !advanced.contains(state));
        states.extend_from_slice(&advanced);
        advanced
    }

    /// Returns the rules with a pattern that ends at one of `states`.
    pub fn ends<'a>(&'a self, states: &'a [StateId]) -> impl Iterator<Item = RuleId> + 'a {
        states.iter().flat_map(|state| &self.node(*state).ends).copied()
    }

    /// Returns the rules with a pattern that goes on from one of `states`.
    pub fn beyond<'a>(&'a self, states: &'a [StateId]) -> impl Iterator<Item = RuleId> + 'a {
        states.iter().flat_map(|state| &self.node(*state).beyond).copied()
    }
}

/// Stores a map of names as a list of pairs, since a name need not be UTF-8 and a key in JSON must.
mod as_pairs {
    use serde::{Deserialize, Deserializer, Serializer};

    use super::{HashMap, OsString, StateId};

    type Names = HashMap<OsString, StateId>;

    pub fn serialize<S: Serializer>(names: &Names, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(names)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Names, D::Error> {
        Ok(Vec::<(OsString, StateId)>::deserialize(deserializer)?.into_iter().collect())
    }
}

fn push_once(rules: &mut Vec<RuleId>, rule: RuleId) {
    if rules.last() != Some(&rule) {
        rules.push(rule);
    }
}

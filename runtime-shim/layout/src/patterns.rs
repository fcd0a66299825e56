//! All of a walk's patterns as one automaton over path names.
//!
//! Patterns share their common beginnings, so a directory entry costs a lookup
//! for each live state however many rules there are.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use aee_plan::{Glob, Segment};

use crate::links::without_climbing;

pub type State = usize;
/// An index into the launch's file rules.
pub type RuleId = usize;

#[derive(Default)]
pub struct Node {
    pub names: BTreeMap<OsString, State>,
    pub globs: Vec<(Glob, State)>,
    pub any_depth: Option<State>,
    /// This is a `**`: it takes any name and stays.
    pub looping: bool,
    /// The rules with a pattern that ends here.
    pub ends: Vec<RuleId>,
    /// The rules with a pattern that goes on from here.
    pub beyond: Vec<RuleId>,
}

pub struct Patterns {
    nodes: Vec<Node>,
}

impl Default for Patterns {
    fn default() -> Self {
        Self { nodes: vec![Node::default()] }
    }
}

#[expect(clippy::indexing_slicing, reason = "states come only from this automaton, which never shrinks")]
impl Patterns {
    /// Add rules in order of their ids.
    pub fn add(&mut self, rule: RuleId, start: &Path, rest: &[Segment]) {
        let mut state = 0;
        for name in without_climbing(start).iter().skip(1) {
            state = self.name(rule, state, name);
        }
        for segment in rest {
            state = match segment {
                Segment::Name(name) => self.name(rule, state, name.as_ref()),
                Segment::Glob(glob) => self.edge(rule, state, |node, new| {
                    let known = node.globs.iter().find(|(other, _)| other == glob).map(|(_, state)| *state);
                    known.unwrap_or_else(|| {
                        node.globs.push((glob.clone(), new));
                        new
                    })
                }),
                Segment::AnyDepth => {
                    let looping = self.edge(rule, state, |node, new| *node.any_depth.get_or_insert(new));
                    self.nodes[looping].looping = true;
                    looping
                }
            };
        }
        note(&mut self.nodes[state].ends, rule);
    }

    fn name(&mut self, rule: RuleId, from: State, name: &OsStr) -> State {
        self.edge(rule, from, |node, new| match node.names.get(name) {
            Some(known) => *known,
            None => *node.names.entry(name.to_owned()).or_insert(new),
        })
    }

    /// `link` returns the state that the edge leads to, and takes `new` if there is none yet.
    fn edge(&mut self, rule: RuleId, from: State, link: impl FnOnce(&mut Node, State) -> State) -> State {
        let new = self.nodes.len();
        note(&mut self.nodes[from].beyond, rule);
        let to = link(&mut self.nodes[from], new);
        if to == new {
            self.nodes.push(Node::default());
        }
        to
    }

    pub fn node(&self, state: State) -> &Node {
        &self.nodes[state]
    }

    pub fn start(&self) -> Vec<State> {
        [0].into_iter().chain(self.node(0).any_depth).collect()
    }

    /// The states that `name` leads to by a name or a `*`, leaving out each `**` that merely stays.
    pub fn advance(&self, states: &[State], name: &OsStr) -> Vec<State> {
        let mut next = Vec::new();
        for node in states.iter().map(|state| self.node(*state)) {
            let globs = node.globs.iter().filter(|(glob, _)| glob.matches(name.as_encoded_bytes()));
            for state in node.names.get(name).into_iter().chain(globs.map(|(_, state)| state)) {
                next.extend([*state].into_iter().chain(self.node(*state).any_depth));
            }
        }
        next
    }

    /// `advanced`, with each `**` of `states` that stays.
    pub fn with_loops(&self, states: &[State], mut advanced: Vec<State>) -> Vec<State> {
        advanced.extend(states.iter().filter(|state| self.node(**state).looping));
        advanced.sort_unstable();
        advanced.dedup();
        advanced
    }

    pub fn ends<'a>(&'a self, states: &'a [State]) -> impl Iterator<Item = RuleId> + 'a {
        states.iter().flat_map(|state| &self.node(*state).ends).copied()
    }

    /// The rules that match `path` or a directory above it, as text.
    pub fn covering(&self, path: &Path) -> Vec<RuleId> {
        let (mut states, mut rules) = (self.start(), self.node(0).ends.clone());
        for name in path.iter().skip(1) {
            states = self.with_loops(&states, self.advance(&states, name));
            rules.extend(self.ends(&states));
        }
        rules
    }
}

fn note(rules: &mut Vec<RuleId>, rule: RuleId) {
    if rules.last() != Some(&rule) {
        rules.push(rule);
    }
}

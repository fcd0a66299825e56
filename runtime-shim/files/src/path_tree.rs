//! A trie of values by path, for questions about everything above or below a path.
//!
//! A map would hash each ancestor in full, which costs the square of the depth. Here each name is hashed
//! once.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use foldhash::HashMap;

/// The nodes of the trie. The first stands above the root, and `/` is its child.
#[derive(Clone)]
pub struct PathTree<T>(Vec<Node<T>>);

/// A place in a `PathTree`.
#[derive(Clone, Copy)]
pub struct NodeId(usize);

#[derive(Clone, Default)]
struct Node<T> {
    value: T,
    children: HashMap<OsString, usize>,
}

impl<T: Default> Default for PathTree<T> {
    fn default() -> Self {
        Self(vec![Node::default()])
    }
}

impl<T: Default> PathTree<T> {
    /// Calls `change` for each path from the root down to `path`, with whether it is `path` itself.
    pub fn update(&mut self, path: &Path, mut change: impl FnMut(&mut T, bool)) {
        let mut at = 0;
        let mut names = path.iter().peekable();
        while let Some(name) = names.next() {
            let unused = self.0.len();
            let Some(parent) = self.0.get_mut(at) else { return };
            at = *parent.children.entry(name.to_owned()).or_insert(unused);
            if at == unused {
                self.0.push(Node::default());
            }
            if let Some(node) = self.0.get_mut(at) {
                change(&mut node.value, names.peek().is_none());
            }
        }
    }

    /// Returns the values from the root toward `path`, for as long as the tree goes.
    pub fn along(&self, path: &Path) -> impl Iterator<Item = &T> {
        let nodes = path.iter().scan(self.0.first(), |node, name| {
            *node = self.child((*node)?, name);
            *node
        });
        nodes.map(|node| &node.value)
    }

    pub fn get(&self, path: &Path) -> Option<&T> {
        self.node(path).map(|node| &node.value)
    }

    /// Returns the values under `directory`, at any depth and in no order.
    pub fn below(&self, directory: &Path) -> impl Iterator<Item = &T> {
        let mut waiting: Vec<_> =
            self.node(directory).iter().flat_map(|node| node.children.values()).collect();
        std::iter::from_fn(move || {
            let node = self.0.get(*waiting.pop()?)?;
            waiting.extend(node.children.values());
            Some(&node.value)
        })
    }

    /// Returns the names in `directory` that the tree has.
    pub fn names_in(&self, directory: &Path) -> impl Iterator<Item = &OsStr> {
        self.node(directory).into_iter().flat_map(|node| node.children.keys()).map(OsString::as_os_str)
    }

    /// Returns the node above the root. From there, `enter` follows a path one name at a time.
    pub fn top(&self) -> NodeId {
        NodeId(0)
    }

    pub fn enter(&self, NodeId(node): NodeId, name: &OsStr) -> Option<NodeId> {
        self.0.get(node)?.children.get(name).copied().map(NodeId)
    }

    pub fn value(&self, NodeId(node): NodeId) -> Option<&T> {
        self.0.get(node).map(|node| &node.value)
    }

    pub fn names_at(&self, NodeId(node): NodeId) -> impl Iterator<Item = &OsStr> {
        self.0.get(node).into_iter().flat_map(|node| node.children.keys()).map(OsString::as_os_str)
    }

    fn node(&self, path: &Path) -> Option<&Node<T>> {
        path.iter().try_fold(self.0.first()?, |node, name| self.child(node, name))
    }

    fn child(&self, node: &Node<T>, name: &OsStr) -> Option<&Node<T>> {
        self.0.get(*node.children.get(name)?)
    }
}

impl<T> PathTree<Option<T>> {
    pub fn insert(&mut self, path: &Path, value: T) {
        let mut value = Some(value);
        self.update(path, |slot, is_there| {
            if is_there {
                *slot = value.take();
            }
        });
    }

    /// Returns the value at `path`, or else the nearest one above it.
    pub fn nearest(&self, path: &Path) -> Option<&T> {
        self.along(path).flatten().last()
    }
}

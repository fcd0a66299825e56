//! Works out the net effect of a run on files, by replaying its records on a tree.
//!
//! A node is a file, and keeps its identity when it is renamed. It knows where it was before the run and where
//! it is now, and the difference is the change. So renaming a folder is one step, whatever is in it.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use serde::Serialize;

use crate::areas::{Area, Areas, shorten, within};
use crate::record::{FileEvent, FileType, Record};

/// Renames can nest folders deeper than any one path could name. Only this much of such a path is kept.
const PATH_MAX: usize = 4096;
/// The two records of an exchange are at most this far apart.
const EXCHANGE_MILLISECONDS: u64 = 1;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Created,
    Changed,
    /// A new file was renamed to this name. The log does not say whether it replaced one.
    Written,
    Renamed,
    Deleted,
    /// It was `Written`, and then removed. If a file had this name before the run, that is lost.
    Gone,
}

impl Change {
    pub fn word(self) -> &'static str {
        match self {
            Self::Created => "created",
            Self::Changed => "changed",
            Self::Written => "written",
            Self::Renamed => "renamed",
            Self::Deleted => "deleted",
            Self::Gone => "gone",
        }
    }
}

#[derive(Serialize)]
pub struct FileChange {
    /// It is relative if it is in the workspace.
    pub path: String,
    pub in_workspace: bool,
    /// A file of the user's that was moved to a directory of the sandbox's own keeps the area that it left.
    pub area: Area,
    pub change: Change,
    #[serde(rename = "type")]
    pub file_type: FileType,
    /// The name that a renamed file had before the run.
    pub from: Option<String>,
    /// A renamed file was changed too.
    pub also_changed: bool,
    /// The index of the last program that touched it.
    pub program: Option<usize>,
}

/// What one record says was done to a file.
pub struct FileStep {
    pub time: u64,
    pub path: String,
    pub event: FileEvent,
    /// It is empty unless the file was renamed.
    new_path: String,
    file_type: FileType,
    pub program: Option<usize>,
}

impl FileStep {
    pub fn of(event: FileEvent, record: &Record, program: Option<usize>) -> Self {
        let (path, new_path) = (record.file.path.clone(), record.file_result.path.clone());
        Self { time: record.time, path, event, new_path, file_type: record.file.file_type(), program }
    }
}

/// A name in a folder.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Place {
    /// The folder's node, or `None` for the root.
    folder: Option<usize>,
    name: Rc<str>,
}

#[derive(Default)]
struct Node {
    /// It is `None` if the run created the file.
    before: Option<Place>,
    /// It is `None` if the run removed the file.
    now: Option<Place>,
    /// It stands for whatever a rename may have replaced.
    is_guess: bool,
    /// A record named the file itself, and not only something in it.
    is_named: bool,
    is_changed: bool,
    file_type: FileType,
    program: Option<usize>,
}

/// The log has an exchange of two names as a rename, and at once its reverse.
struct LastRename {
    from: String,
    to: String,
    time: u64,
    /// The node that was at the new name, if one was known or guessed.
    replaced: Option<usize>,
}

#[derive(Default)]
pub struct FileHistory {
    last_rename: Option<LastRename>,
    nodes: Vec<Node>,
    /// What is at each place that a record has named. `None` means that it is known to be empty.
    places: HashMap<Place, Option<usize>>,
}

impl FileHistory {
    pub fn add(&mut self, step: &FileStep) {
        let event = step.event;
        let Some(place) = self.resolve(&step.path) else { return };
        let exchange = self.last_rename.take_if(|last| {
            event == FileEvent::Rename
                && (&last.to, &last.from) == (&step.path, &step.new_path)
                && step.time.abs_diff(last.time) <= EXCHANGE_MILLISECONDS
        });
        let index = match &exchange {
            Some(LastRename { replaced: Some(replaced), .. }) => *replaced,
            Some(_) => self.push(Node { before: Some(place.clone()), ..Node::default() }),
            None => self.node_at(&place, event == FileEvent::Create),
        };
        let Some(node) = self.nodes.get_mut(index) else { return };
        node.is_named = true;
        node.is_guess = false;
        node.file_type = step.file_type;
        node.program = step.program;
        match event {
            FileEvent::Create | FileEvent::Update => node.is_changed = true,
            FileEvent::Delete => _ = self.vacate(place),
            FileEvent::Rename if exchange.is_some() => _ = self.put(index, &step.new_path),
            FileEvent::Rename => {
                // It leaves first, so that no record can put a folder inside itself.
                self.vacate(place);
                let (from, to) = (step.path.clone(), step.new_path.clone());
                let replaced = self.put(index, &to);
                self.last_rename = Some(LastRename { from, to, time: step.time, replaced });
            }
        }
    }

    /// Puts a node that is nowhere at `path`, and returns the node that it replaces.
    fn put(&mut self, index: usize, path: &str) -> Option<usize> {
        let target = self.resolve(path)?;
        let may_replace = self.may_be_older(&target);
        let replaced = self.vacate(target.clone());
        self.places.insert(target.clone(), Some(index));
        let node = self.nodes.get_mut(index)?;
        node.now = Some(target.clone());
        if may_replace && node.before.is_none() && node.file_type != FileType::Folder {
            let guess = Node {
                before: Some(target),
                is_guess: true,
                is_named: true,
                program: node.program,
                ..Node::default()
            };
            return Some(self.push(guess));
        }
        replaced
    }

    fn push(&mut self, node: Node) -> usize {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    fn resolve(&mut self, path: &str) -> Option<Place> {
        let mut place = None;
        for name in path.split('/').filter(|name| !name.is_empty()) {
            let folder = place.map(|parent| self.node_at(&parent, false));
            place = Some(Place { folder, name: name.into() });
        }
        place
    }

    /// Returns whether a file from before the run may be at `place`, with no record of it so far.
    fn may_be_older(&self, place: &Place) -> bool {
        let folder = place.folder.and_then(|folder| self.nodes.get(folder));
        !self.places.contains_key(place) && folder.is_none_or(|folder| folder.before.is_some())
    }

    /// Returns the node at `place`, and adds one if there is none.
    fn node_at(&mut self, place: &Place, is_created: bool) -> usize {
        if let Some(Some(index)) = self.places.get(place) {
            return *index;
        }
        let before = (!is_created && self.may_be_older(place)).then(|| place.clone());
        let index = self.push(Node { before, now: Some(place.clone()), ..Node::default() });
        self.places.insert(place.clone(), Some(index));
        index
    }

    /// Empties a place, and returns the node that was there.
    fn vacate(&mut self, place: Place) -> Option<usize> {
        let index = self.places.insert(place, None)??;
        self.nodes.get_mut(index)?.now = None;
        Some(index)
    }

    /// Returns a node's path before the run or now, as `place_of` chooses, if it had one then.
    fn path(&self, node: &Node, place_of: fn(&Node) -> Option<&Place>) -> Option<String> {
        let (mut names, mut length) = (Vec::new(), 0);
        let mut next = Some(node);
        while let Some(node) = next.filter(|_| length < PATH_MAX) {
            let place = place_of(node)?;
            names.push(&*place.name);
            length += place.name.len() + 1;
            next = place.folder.and_then(|folder| self.nodes.get(folder));
        }
        names.push(if next.is_some() { "…" } else { "" });
        names.reverse();
        Some(names.join("/"))
    }

    /// Returns the changes, with the workspace's first, and the number of files that came and went.
    pub fn net_changes(&self, areas: &Areas<'_>) -> (Vec<FileChange>, u64) {
        let workspace = areas.workspace;
        let paths =
            |node| (self.path(node, |node| node.before.as_ref()), self.path(node, |node| node.now.as_ref()));
        let named =
            Vec::from_iter(self.nodes.iter().filter(|node| node.is_named).map(|node| (node, paths(node))));
        let occupied: HashSet<&str> = named.iter().filter_map(|(_, (_, now))| now.as_deref()).collect();
        let older: HashMap<&str, &Node> =
            named.iter().filter_map(|(node, (before, _))| Some((before.as_deref()?, *node))).collect();
        let (mut changes, mut temporary) = (Vec::new(), 0);
        for (node, (before, now)) in &named {
            let (path, change) = match (before, now) {
                (None, None) => {
                    temporary += 1;
                    continue;
                }
                (None, Some(now)) => match older.get(now.as_str()) {
                    None => (now, Change::Created),
                    Some(old) if old.is_guess => (now, Change::Written),
                    Some(old) if old.file_type == FileType::Folder && node.file_type == FileType::Folder => {
                        continue;
                    }
                    Some(_) => (now, Change::Changed),
                },
                (Some(before), None) if occupied.contains(before.as_str()) => continue,
                (Some(before), None) => (before, if node.is_guess { Change::Gone } else { Change::Deleted }),
                (Some(before), Some(now)) if before != now && node.before != node.now => {
                    (now, Change::Renamed)
                }
                (Some(_), Some(now)) if node.is_changed => (now, Change::Changed),
                (Some(_), Some(_)) => continue,
            };
            let area = match (areas.at(path), before.as_deref().map(|before| areas.at(before))) {
                (now, Some(before)) if before.is_users() && !now.is_users() => before,
                (now, _) => now,
            };
            // A private directory starts empty, so a rename in it replaced nothing older.
            let change = match (area, change) {
                (Area::Private, Change::Written) => Change::Created,
                (Area::Private, Change::Gone) => continue,
                _ => change,
            };
            let is_renamed = change == Change::Renamed;
            let inside = within(workspace, path);
            changes.push(FileChange {
                path: inside.unwrap_or(path).to_owned(),
                in_workspace: inside.is_some() && area == Area::Workspace,
                area,
                change,
                file_type: node.file_type,
                from: before
                    .as_deref()
                    .filter(|_| is_renamed)
                    .map(|from| shorten(workspace, from).to_owned()),
                also_changed: is_renamed && node.is_changed,
                program: node.program,
            });
        }
        changes.sort_by_cached_key(|file| {
            let is_gits = file.path.split('/').next() == Some(".git");
            // A folder's contents must follow it directly, and `a.b` would come between `a` and `a/b`.
            (file.area, is_gits, file.path.replace('/', "\0"))
        });
        (changes, temporary)
    }
}

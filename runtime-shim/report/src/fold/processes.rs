//! Folds the process tree. It is filled from the top, so that one busy command hides no other.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet, VecDeque};

use crate::files::FileChange;
use crate::processes::{Program, is_shell_command};
use crate::tally::Tally;
use crate::words::{counted, number};

/// This also bounds the recursion in building and drawing a `Branch`.
const MAX_DEPTH: usize = 14;
const MAX_NAMES: usize = 4;

/// The children of one program, or the programs at the top.
#[derive(Default)]
pub struct Branch<'a> {
    pub shown: Vec<(&'a Program, Branch<'a>)>,
    /// It describes the other children, with all that they started.
    pub folded: Option<String>,
    /// The number of programs in the branch, shown or not.
    pub size: u64,
}

/// Shows at most `most` programs, and at most `most_siblings` with one parent.
pub fn fold<'a>(
    programs: &'a [Program],
    files: &[FileChange],
    most: usize,
    most_siblings: usize,
) -> Branch<'a> {
    let writers = writers(programs, files);
    let mut tree =
        Tree { programs, children: HashMap::new(), writers, is_shown: vec![false; programs.len()] };
    for (index, program) in programs.iter().enumerate() {
        tree.children.entry(program.parent).or_default().push(index);
    }
    let mut room = most;
    let mut queue = VecDeque::from([(None, 0)]);
    while let Some((parent, depth)) = queue.pop_front().filter(|(_, depth)| *depth < MAX_DEPTH) {
        for child in tree.choose(parent, room.min(most_siblings)) {
            if let Some(is_shown) = tree.is_shown.get_mut(child) {
                *is_shown = true;
            }
            room -= 1;
            queue.push_back((Some(child), depth + 1));
        }
    }
    tree.branch(None)
}

/// Returns the programs that changed a file of the user's, with their ancestors.
fn writers(programs: &[Program], files: &[FileChange]) -> HashSet<usize> {
    let mut writers = HashSet::new();
    for file in files.iter().filter(|file| file.area.is_users()) {
        let mut next = file.program;
        while let Some(index) = next.filter(|index| writers.insert(*index)) {
            next = programs.get(index).and_then(|program| program.parent);
        }
    }
    writers
}

struct Tree<'a> {
    programs: &'a [Program],
    children: HashMap<Option<usize>, Vec<usize>>,
    writers: HashSet<usize>,
    is_shown: Vec<bool>,
}

impl<'a> Tree<'a> {
    fn children(&self, parent: Option<usize>) -> impl Iterator<Item = (usize, &'a Program)> {
        let indexes = self.children.get(&parent).into_iter().flatten();
        indexes.filter_map(|index| Some((*index, self.programs.get(*index)?)))
    }

    /// Chooses up to `most` children. Those that failed get up to half of the places. Shell commands come first,
    /// then what changed files, what started others, what failed, and the earliest.
    fn choose(&self, parent: Option<usize>, most: usize) -> Vec<usize> {
        let mut ranked = Vec::from_iter(self.children(parent));
        ranked.sort_by_cached_key(|(index, child)| {
            let has_children = self.children.contains_key(&Some(*index));
            Reverse((
                is_shell_command(&child.command),
                self.writers.contains(index),
                has_children,
                child.has_failed(),
            ))
        });
        let failed = ranked.iter().filter(|(_, child)| child.has_failed());
        let mut chosen = Vec::from_iter(failed.map(|(index, _)| *index).take(most / 2));
        let others = ranked.iter().map(|(index, _)| *index).filter(|index| !chosen.contains(index));
        let others = Vec::from_iter(others.take(most - chosen.len()));
        chosen.extend(others);
        chosen.sort_unstable();
        chosen
    }

    fn branch(&self, parent: Option<usize>) -> Branch<'a> {
        let mut branch = Branch::default();
        let mut hidden = Vec::new();
        for (index, child) in self.children(parent) {
            if self.is_shown.get(index) == Some(&true) {
                let below = self.branch(Some(index));
                branch.size += 1 + below.size;
                branch.shown.push((child, below));
            } else {
                hidden.push((index, child, 1));
            }
        }
        let (mut names, mut failed, mut levels) = (Tally::default(), 0, 0);
        while let Some((index, program, level)) = hidden.pop() {
            names.add(&program.name);
            failed += u64::from(program.has_failed());
            levels = levels.max(level);
            hidden.extend(self.children(Some(index)).map(|(index, child)| (index, child, level + 1)));
        }
        if !names.is_empty() {
            let deep = if levels > MAX_DEPTH {
                format!(", {} levels deep", number(levels as u64))
            } else {
                String::new()
            };
            let failed =
                if failed > 0 { format!(", of which {} failed", number(failed)) } else { String::new() };
            let count = counted(names.total(), "more program");
            branch.folded = Some(format!("{count}{deep}{failed}: {}", names.describe(MAX_NAMES)));
            branch.size += names.total();
        }
        branch
    }
}

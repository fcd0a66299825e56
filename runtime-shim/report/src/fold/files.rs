//! Folds a list of changed files by folder, so that a folder of build products does not hide three edits.

use std::collections::BTreeMap;

use crate::files::{Change, FileChange};
use crate::record::FileType;
use crate::words::number;

/// Folders below this depth are not told apart, which bounds the recursion.
const MAX_DEPTH: usize = 16;
/// Any commit adds files here whose names tell a reader nothing.
const GIT_OBJECTS: &str = ".git/objects";

pub enum FileRow<'a> {
    Single(&'a FileChange),
    /// A folder's path, and the changes to it and in it.
    Folder(&'a str, &'a [FileChange]),
    /// The changes that there was no row for.
    Rest(&'a [FileChange]),
}

/// Returns at most `most` rows. `files` must be sorted so that each folder's contents follow it.
pub fn fold(files: &[FileChange], most: usize) -> Vec<FileRow<'_>> {
    let mut rows = Vec::new();
    fold_into(&mut rows, files, 0, most);
    rows
}

/// Returns the first `depth` names of a path.
fn ancestor(path: &str, depth: usize) -> &str {
    let end = path.match_indices('/').filter(|(at, _)| *at > 0).nth(depth.saturating_sub(1));
    end.and_then(|(at, _)| path.get(..at)).unwrap_or(path)
}

/// Adds the rows for `files`, which share their first `depth` names.
fn fold_into<'a>(rows: &mut Vec<FileRow<'a>>, files: &'a [FileChange], depth: usize, most: usize) {
    let folder = match files {
        [] => return,
        [only] => return rows.push(FileRow::Single(only)),
        [first, ..] => ancestor(&first.path, depth),
    };
    let mut groups =
        Vec::from_iter(files.chunk_by(|a, b| ancestor(&a.path, depth + 1) == ancestor(&b.path, depth + 1)));
    if depth > 0 && (groups.len() > most || depth >= MAX_DEPTH || folder.ends_with(GIT_OBJECTS)) {
        return rows.push(FileRow::Folder(folder, files));
    }
    if groups.len() > most {
        groups.truncate(most.saturating_sub(1));
        for group in &groups {
            fold_into(rows, group, 1, 1);
        }
        let listed = groups.iter().map(|group| group.len()).sum();
        return rows.push(FileRow::Rest(files.get(listed..).unwrap_or_default()));
    }
    let share = fair_share(&groups, most);
    for group in groups {
        fold_into(rows, group, depth + 1, share);
    }
}

/// Returns how many rows each group may take, given that small ones leave theirs to the others.
fn fair_share(groups: &[&[FileChange]], most: usize) -> usize {
    let mut sizes = Vec::from_iter(groups.iter().map(|group| group.len()));
    sizes.sort_unstable();
    let mut room = most;
    for (served, size) in sizes.into_iter().enumerate() {
        let share = room / (groups.len() - served);
        if size > share {
            return share;
        }
        room -= size;
    }
    most
}

/// Counts the changes by kind, as in `3 created, 1 deleted`.
pub fn describe(files: &[FileChange]) -> String {
    let mut kinds = BTreeMap::<Change, u64>::new();
    for file in files {
        *kinds.entry(file.change).or_default() += 1;
    }
    Vec::from_iter(kinds.into_iter().map(|(change, count)| format!("{} {}", number(count), change.word())))
        .join(", ")
}

/// Returns a file's path, with what else there is to say about it.
pub fn label(file: &FileChange) -> String {
    let suffix = match file.file_type {
        FileType::File => "",
        FileType::Folder => "/",
        FileType::Link => " (link)",
    };
    // An arrow between two right-to-left names would seem to point the other way.
    let from = file.from.as_ref().map(|from| format!(" from {from}")).unwrap_or_default();
    format!("{}{suffix}{from}{}", file.path, if file.also_changed { ", and changed" } else { "" })
}

//! Finds the files on this host that the file rules' patterns match.
//!
//! All patterns are matched in one walk, which lists only the directories that a pattern can go into.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use aee_lang::{FileAction, Kind, PathPattern, Places, Policy, Segment};

use super::ExportError;

const MAX_ENTRIES: usize = 2_000_000;

/// The result of the walk.
#[derive(Default)]
pub struct MatchedPaths {
    /// The paths that a pattern matches. A pattern without wildcards counts even if its file is missing.
    pub paths: BTreeSet<PathBuf>,
    /// The directories that a pattern goes into, and that cannot be listed.
    pub unreadable: Vec<PathBuf>,
}

/// Returns the paths that file rules name, and then the `private` and `cache` directories.
pub fn matching_paths(policy: &Policy, places: &Places) -> Result<(MatchedPaths, Vec<PathBuf>), ExportError> {
    // For each literal prefix, the rest of each pattern that starts there.
    let mut starts = BTreeMap::<PathBuf, BTreeSet<&[Segment]>>::new();
    let mut private = Vec::new();
    let split = |pattern: &'_ PathPattern| {
        let stem: Vec<_> = pattern.segments.iter().map_while(Segment::literal).map(str::to_owned).collect();
        let each = places
            .paths_of(&pattern.anchor)
            .into_iter()
            .map(|start| Path::new("/").join([start, stem.clone()].concat().join("/")));
        (each.collect::<Vec<_>>(), stem.len())
    };
    for rule in &policy.rules {
        match &rule.kind {
            Kind::Files { actions, paths } if !actions.contains(&FileAction::Socket) => {
                for pattern in paths.list.iter().chain(&paths.except) {
                    let (each, fixed) = split(pattern);
                    for start in each {
                        starts.entry(start).or_default().extend(pattern.segments.get(fixed..));
                    }
                }
            }
            Kind::Directories { paths, .. } => private.extend(paths.iter().flat_map(|path| split(path).0)),
            _ => {}
        }
    }
    let mut waiting = Vec::from_iter(starts);
    let mut found = MatchedPaths::default();
    let mut left = MAX_ENTRIES;
    while let Some((path, patterns)) = waiting.pop() {
        // The root directory is the container's own, so a grant of `/` becomes a grant of each entry in it.
        let is_root = path.parent().is_none() && patterns.contains(&[][..]);
        if patterns.contains(&[][..]) && !is_root {
            found.paths.insert(path.clone());
        }
        let entries = (is_root || patterns.iter().any(|rest| !rest.is_empty())).then(|| path.read_dir());
        if let Some(Err(error)) = &entries
            && error.kind() == std::io::ErrorKind::PermissionDenied
        {
            found.unreadable.extend(path.canonicalize());
        }
        for entry in entries.into_iter().flatten().flatten().flatten() {
            left = left.checked_sub(1).ok_or(ExportError::TooManyFiles { limit: MAX_ENTRIES })?;
            let name = entry.file_name();
            let is_directory = entry.file_type().is_ok_and(|kind| kind.is_dir());
            let mut next: BTreeSet<_> = patterns
                .iter()
                .flat_map(|rest| remaining_patterns(rest, &name.to_string_lossy(), is_directory))
                .collect();
            if is_root {
                next.insert(&[]);
            }
            if !next.is_empty() && entry.path() != Path::new("/proc") {
                waiting.push((entry.path(), next));
            }
        }
    }
    Ok((found, private))
}

/// Returns the patterns that remain to be matched under the entry `name`. `**` does not follow links.
fn remaining_patterns<'a>(pattern: &'a [Segment], name: &str, is_directory: bool) -> Vec<&'a [Segment]> {
    match pattern.split_first() {
        Some((Segment::AnyDepth, rest)) => remaining_patterns(rest, name, is_directory)
            .into_iter()
            .chain(is_directory.then_some(pattern))
            .collect(),
        Some((Segment::Name(glob), rest)) if glob.matches(name) => vec![rest],
        _ => Vec::new(),
    }
}

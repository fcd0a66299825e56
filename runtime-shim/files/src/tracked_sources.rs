//! Extends a label to git's objects where git tracks one of its sources, since `git show` reads the file there.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use aee_plan::{Access, Anchor, Effect, FileRule, Pattern, Segment};

use crate::git::{Repository, Tracked};
use crate::io_faults::IoFault;
use crate::places::Places;
use crate::rules::Rules;

/// Returns a source for each such label and repository, and the notice that tells the user of it.
pub fn find(rules: &Rules, places: &Places) -> Result<Vec<(FileRule, String)>, IoFault> {
    let mut checkouts = checkouts_around_sources(rules, places);
    let mut seen = BTreeSet::new();
    let mut found = BTreeMap::new();
    while let Some(checkout) = checkouts.pop() {
        let Ok(real) = checkout.canonicalize() else { continue };
        if !checkout.join(".git").exists() || !seen.insert(real) {
            continue;
        }
        let repository = Repository::find(&checkout, &places.home);
        let Some(objects) = repository.directories().last().map(|shared| shared.join("objects")) else {
            continue;
        };
        let Tracked { files, submodules } =
            repository.tracked(&checkout, |path| !rules.labels_at(path).is_empty())?;
        checkouts.extend(submodules);
        for path in files {
            for origin in rules.involving_labels(&path).into_iter().map(|rule| &rule.text.origin) {
                let Some(label) = &origin.label else { continue };
                found.entry((label, objects.clone())).or_insert_with(|| {
                    let notice = format!(
                        "{}: git tracks {}, so nearly any git command gives the label {label} too",
                        origin.rule,
                        places.spell(&path)
                    );
                    (
                        FileRule::new(origin.clone(), Effect::Deny, Access::FILE, vec![pattern_of(&objects)]),
                        notice,
                    )
                });
            }
        }
    }
    Ok(found.into_values().collect())
}

/// Returns each directory in which a repository could track a source: those above it, and the workspace.
fn checkouts_around_sources(rules: &Rules, places: &Places) -> Vec<PathBuf> {
    let sources = rules.all().iter().map(|rule| &rule.text).filter(|text| text.origin.label.is_some());
    let starts =
        sources.flat_map(|text| &text.paths).flat_map(|pattern| places.expand(pattern, Effect::Deny));
    let stems = starts.flat_map(|(start, rest)| {
        [start.join(PathBuf::from_iter(rest.iter().map_while(Segment::name))), places.workspace.clone()]
    });
    stems.flat_map(|stem| Vec::from_iter(stem.ancestors().map(Path::to_owned))).collect()
}

/// Returns a pattern for an absolute path. A name that is not Unicode stands as any name.
fn pattern_of(path: &Path) -> Pattern {
    let segment = |name: &std::ffi::OsStr| {
        name.to_str().map_or(Segment::AnyDepth, |name| Segment::Name(name.to_owned()))
    };
    Pattern { anchor: Anchor::Root, segments: path.iter().skip(1).map(segment).collect() }
}

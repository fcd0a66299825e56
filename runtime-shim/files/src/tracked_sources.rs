//! Extends a label to git's objects where git tracks one of its sources, since `git show` reads the file there.

use std::collections::BTreeMap;
use std::path::Path;

use aee_plan::{Access, Anchor, Effect, FileRule, Pattern, Segment};

use crate::git;
use crate::io_faults::IoFault;
use crate::places::Places;
use crate::rules::Rules;

/// Returns a source for each such label, and the notice that tells the user of it.
pub fn find(rules: &Rules, places: &Places) -> Result<Vec<(FileRule, String)>, IoFault> {
    if rules.all().iter().all(|rule| rule.text.origin.label.is_none()) {
        return Ok(Vec::new());
    }
    let objects = Pattern { anchor: Anchor::Repository, segments: vec![Segment::Name("objects".to_owned())] };
    let mut found = BTreeMap::new();
    for path in git::tracked_files(places, |path: &Path| !rules.labels_at(path).is_empty())? {
        for origin in rules.involving_labels(&path).into_iter().map(|rule| &rule.text.origin) {
            let Some(label) = &origin.label else { continue };
            found.entry(label).or_insert_with(|| {
                let notice = format!(
                    "{}: git tracks {}, so nearly any git command gives the label {label} too",
                    origin.rule,
                    places.spell(&path)
                );
                (FileRule::new(origin.clone(), Effect::Deny, Access::FILE, vec![objects.clone()]), notice)
            });
        }
    }
    Ok(found.into_values().collect())
}

//! Compares how much two policies show of the files that the narrower one redacts.
//!
//! To the search for requests, a redacted grant is a grant like any other. This finds what that misses.

use std::collections::BTreeMap;

use aee_lang::{Effect, Evaluator, FileAction, PathPattern, Places, Policy, Request, Rule};

use crate::{Widening, WideningKind};

/// One rule's copy of a file.
struct RedactedCopy<'a> {
    rule: &'a Rule,
    path: &'a PathPattern,
    /// Unless this is empty, the copy holds only these fields of the host's file.
    kept: &'a [String],
    /// These fields hold the rule's own values, and not the host's.
    replaced: Vec<&'a str>,
}

/// Finds the files of which the narrower policy shows a redacted copy, and the wider one shows more.
/// `evaluator` is the wider policy's.
pub fn widenings<'a>(
    policies: [&'a Policy; 2],
    evaluator: &Evaluator<'a>,
    places: &Places,
) -> Vec<Widening<'a>> {
    let [before, after] = policies.map(|policy| copies(policy, places));
    let mut widenings = Vec::new();
    for (file, known) in &before {
        let Some(first) = known.first() else { continue };
        let request = Request::File(FileAction::Read, first.path.clone());
        let wider = match after.get(file) {
            Some(copies) => copies.iter().find(|copy| !copy.is_within(known)).map(|copy| copy.rule),
            None => evaluator.decide(&request).rules.first().copied(),
        };
        if wider.is_some() && evaluator.decide(&request).effect == Effect::Allow {
            widenings.push(Widening::setting(
                WideningKind::Exposed,
                request.to_string(),
                wider,
                Some(first.rule),
            ));
        }
    }
    widenings
}

/// Returns the policy's redacted copies by their files' absolute paths, so that two spellings are one file.
fn copies<'a>(policy: &'a Policy, places: &Places) -> BTreeMap<Vec<String>, Vec<RedactedCopy<'a>>> {
    let mut copies = BTreeMap::<_, Vec<_>>::new();
    for rule in &policy.rules {
        let Some(presentation) = &rule.presentation else { continue };
        for path in rule.redacted_files() {
            let mut file = places.paths_of(&path.anchor).concat();
            file.extend(path.segments.iter().filter_map(|segment| segment.literal().map(str::to_owned)));
            let replaced = presentation.settings.iter().map(|(field, _)| field.as_str()).collect();
            copies.entry(file).or_default().push(RedactedCopy {
                rule,
                path,
                kept: &presentation.keep,
                replaced,
            });
        }
    }
    copies
}

/// Whether `inner` is the field `outer`, or a part of it. The empty field stands for the whole file.
fn is_part_of(inner: &str, outer: &str) -> bool {
    outer.is_empty() || inner.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

impl RedactedCopy<'_> {
    fn fields(&self) -> impl Iterator<Item = &str> {
        self.kept.iter().map(String::as_str).chain(self.kept.is_empty().then_some(""))
    }

    /// Whether each of the host's values that this copy shows is also in one of `others`.
    fn is_within(&self, others: &[Self]) -> bool {
        let is_replaced = |field: &str| self.replaced.iter().any(|own| is_part_of(field, own));
        let shows = |other: &Self, field: &str| {
            let mut withheld =
                other.replaced.iter().filter(|one| is_part_of(one, field) || is_part_of(field, one));
            other.fields().any(|kept| is_part_of(field, kept)) && withheld.all(|one| is_replaced(one))
        };
        self.fields().all(|field| is_replaced(field) || others.iter().any(|other| shows(other, field)))
    }
}

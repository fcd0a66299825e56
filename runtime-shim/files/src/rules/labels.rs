//! Says which of the rules that involve labels apply at the moment.
//!
//! Both kinds are compiled as denies. A rule with `after` applies once its labels are held. A source applies until
//! its label is, and the broker then has the sandbox gain the label where it would otherwise refuse.

use std::path::Path;
use std::sync::Arc;

use aee_plan::Labels;

use super::{Rule, Rules};

/// The labels of a running sandbox.
#[derive(Clone, Default)]
pub struct HeldLabels {
    /// What these labels forbid is denied.
    pub held: Labels,
    /// All that these forbid has also been cut, so their sources may be read.
    pub settled: Labels,
    /// This counts the changes, so that a call can tell that it is being decided by old ones.
    pub version: usize,
}

impl Rules {
    /// Returns the labels that the rules go by. Without any, no rule that involves labels applies.
    pub fn labels(&self) -> Option<&Arc<HeldLabels>> {
        self.labels.as_ref()
    }

    pub fn set_labels(&mut self, labels: HeldLabels) {
        self.labels = Some(Arc::new(labels));
    }

    pub(super) fn applies(&self, rule: &Rule) -> bool {
        let origin = &rule.text.origin;
        match (&self.labels, &origin.label) {
            (None, _) => !origin.involves_labels(),
            (Some(labels), Some(given)) => !labels.settled.contains(given),
            (Some(labels), None) => origin.after.is_subset(&labels.held),
        }
    }

    /// Returns the sources and the rules with `after` that cover `path`, whether or not they apply.
    pub fn involving_labels(&self, path: &Path) -> Vec<&Rule> {
        let position = self.position(path);
        let ids = Vec::from_iter(self.covering(&position).map(|rule| rule.id));
        self.with_ids(ids).filter(|rule| rule.text.origin.involves_labels()).collect()
    }

    /// Returns the labels whose sources cover `path`.
    pub fn labels_at(&self, path: &Path) -> Labels {
        self.involving_labels(path).into_iter().filter_map(|rule| rule.text.origin.label.clone()).collect()
    }

    /// Returns a source that names its files through a link at `path`.
    pub fn source_through(&self, path: &Path) -> Option<&Rule> {
        let position = self.position(path);
        let matched =
            position.spellings.iter().flat_map(|one| &one.progress.covering).filter(|(_, below)| *below == 0);
        let ids = Vec::from_iter(matched.map(|(id, _)| *id).chain(self.aimed(&position).map(|rule| rule.id)));
        self.with_ids(ids).find(|rule| rule.text.origin.label.is_some())
    }
}

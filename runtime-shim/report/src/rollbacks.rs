//! Follows a run's snapshots and rollbacks, to tell the changes to files that stand from those that were undone.
//!
//! As with commits, each change in the layer has a parent, and a label names one. A rollback moves the head, so
//! it can also bring back work that an earlier rollback undid.

use std::collections::HashMap;

use crate::areas::Areas;
use crate::files::{FileChange, FileHistory, FileStep};
use crate::record::{OrderKind, Record};

/// A snapshot or a rollback.
struct LayerOrder {
    time: u64,
    label: String,
    is_rollback: bool,
}

/// A state of the layer.
#[derive(Clone, Copy, Default)]
struct Head {
    /// The index of the last step that is part of it.
    step: Option<usize>,
    /// It builds on a snapshot from before the log, and not on the files as the run found them.
    has_unknown_base: bool,
}

pub struct NetEffect {
    pub files: Vec<FileChange>,
    pub temporary: u64,
    /// The number of changes that `files` would have for the steps that were undone.
    pub undone: u64,
    /// A rollback did something that the log does not tell.
    pub is_uncertain: bool,
}

/// Keeps a run's changes until its end, since they are written late and any later rollback may undo them.
#[derive(Default)]
pub struct FileJournal {
    steps: Vec<FileStep>,
    orders: Vec<LayerOrder>,
}

impl FileJournal {
    pub fn add_step(&mut self, step: FileStep) {
        self.steps.push(step);
    }

    pub fn add_order(&mut self, record: &Record, kind: OrderKind) {
        if matches!(kind, OrderKind::Snapshot | OrderKind::Rollback) && !record.is_denied() {
            let label = record.aee().request.split_once(' ').map_or("", |(_, label)| label).to_owned();
            self.orders.push(LayerOrder {
                time: record.time,
                label,
                is_rollback: kind == OrderKind::Rollback,
            });
        }
    }

    pub fn net_effect(&self, areas: &Areas<'_>) -> NetEffect {
        let has_rollback = self.orders.iter().any(|order| order.is_rollback);
        let (is_undone, has_unknown_base) =
            if has_rollback { self.find_undone(areas) } else { (Vec::new(), false) };
        let (mut standing, mut undone) = (FileHistory::default(), FileHistory::default());
        for (index, step) in self.steps.iter().enumerate() {
            let history = if is_undone.get(index) == Some(&true) { &mut undone } else { &mut standing };
            history.add(step);
        }
        let (files, temporary) = standing.net_changes(areas);
        NetEffect {
            files,
            temporary,
            undone: undone.net_changes(areas).0.len() as u64,
            is_uncertain: has_unknown_base || (has_rollback && areas.workspace.is_none()),
        }
    }

    /// Returns for each step whether it was undone, and whether the last state has an unknown base.
    fn find_undone(&self, areas: &Areas<'_>) -> (Vec<bool>, bool) {
        let mut is_undone = Vec::from_iter(self.steps.iter().map(|step| areas.is_layered(&step.path)));
        let mut steps =
            self.steps.iter().enumerate().zip(&is_undone).filter(|(_, is_layered)| **is_layered).peekable();
        let (mut head, mut labels, mut parents) = (Head::default(), HashMap::new(), HashMap::new());
        for order in self.orders.iter().map(Some).chain([None]) {
            // An order is recorded when it is done, so a step of the same millisecond came after it.
            while let Some(((index, _), _)) =
                steps.next_if(|((_, step), _)| order.is_none_or(|order| step.time < order.time))
            {
                parents.insert(index, head.step.replace(index));
            }
            match order {
                Some(LayerOrder { label, is_rollback: true, .. }) => {
                    head = labels.get(label).copied().unwrap_or(Head { step: None, has_unknown_base: true });
                }
                Some(LayerOrder { label, .. }) => _ = labels.insert(label, head),
                None => {}
            }
        }
        for index in std::iter::successors(head.step, |index| *parents.get(index)?) {
            if let Some(is_undone) = is_undone.get_mut(index) {
                *is_undone = false;
            }
        }
        (is_undone, head.has_unknown_base)
    }
}

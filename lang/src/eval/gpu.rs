//! What `gpu` rules mean.
//!
//! Only the host knows which index has which UUID, so a request is judged for each way
//! that the rules could name its GPU.

use std::collections::HashSet;

use super::{Decision, Evaluator};
use crate::index::Key;
use crate::policy::{Gpu, Kind, Rule};

impl<'a> Evaluator<'a> {
    pub(super) fn gpu(&self, asked: &Gpu) -> Decision<'a> {
        let targets =
            |rule: &'a Rule| if let Kind::Gpu(targets) = &rule.kind { Some((rule, targets)) } else { None };
        let rules: Vec<_> = self.rules([Key::Gpu]).filter_map(targets).collect();
        let named: HashSet<_> =
            rules.iter().flat_map(|(_, gpus)| gpus.list.iter().chain(&gpus.except)).collect();
        // `None` is an index, or a UUID, that no rule names.
        let values = |of_kind: fn(&Gpu) -> bool| match of_kind(asked) {
            true => vec![Some(asked)],
            false => named.iter().copied().filter(|gpu| of_kind(gpu)).map(Some).chain([None]).collect(),
        };
        let (indexes, uuids) =
            (values(|gpu| matches!(gpu, Gpu::Index(_))), values(|gpu| matches!(gpu, Gpu::Uuid(_))));
        let one = |names: [Option<&Gpu>; 2]| {
            let is_it = |gpu: &Gpu| *gpu == Gpu::All || names.contains(&Some(gpu));
            Decision::of(rules.iter().filter(|(_, gpus)| gpus.cover(is_it)).map(|(rule, _)| *rule))
        };
        Decision::for_all(indexes.iter().flat_map(|index| uuids.iter().map(|uuid| one([*index, *uuid]))))
    }
}

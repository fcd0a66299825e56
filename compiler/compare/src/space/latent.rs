//! Works into a space that a request is also decided under the labels which it gives.
//!
//! The space must be built from `Policy::anticipating`, in which the sources of labels stand as denies.

use std::collections::BTreeMap;

use super::{Clause, ClauseRole, PolicyClauses, RequestSpace};
use crate::logic::{Budget, BudgetExhausted, Formula, all, any};

impl<'a> RequestSpace<'a> {
    /// Returns for each label the formula that a request near `clause` gives it, under the policy on this side.
    pub fn giving(&self, clause: &Clause<'_>, side: usize) -> BTreeMap<&'a str, Formula> {
        let mut sources = BTreeMap::<_, Vec<_>>::new();
        for step in self.steps.iter().filter_map(|step| step.get(side)) {
            for near in step.overlapping(&clause.key, &clause.name) {
                if let Some(label) = near.rule.label.as_deref() {
                    sources.entry(label).or_default().push(near.formula.clone());
                }
            }
        }
        sources.into_iter().map(|(label, each)| (label, any(each))).collect()
    }

    /// Takes out the sources, and narrows each restriction that waits for labels to the requests that give them.
    pub fn with_latent_rules_resolved(self, budget: &mut Budget) -> Result<Self, BudgetExhausted> {
        let is_plain = |clause: &Clause<'_>| clause.rule.label.is_none() && clause.rule.after.is_empty();
        if self.steps.iter().flatten().flat_map(|side| &side.clauses).all(is_plain) {
            return Ok(self);
        }
        let resolve = |clause: &Clause<'a>, side| {
            if is_plain(clause) {
                return Some(clause.clone());
            } else if clause.rule.label.is_some() || clause.role == ClauseRole::Grant {
                return None;
            }
            let gives = self.giving(clause, side);
            let missing = clause.rule.after.iter().map(|label| gives.get(label.as_str()).cloned());
            let conditions = missing.chain([Some(clause.formula.clone())]).collect::<Option<Vec<_>>>()?;
            Some(Clause { formula: all(conditions), ..clause.clone() })
        };
        let mut steps = Vec::new();
        for [narrow, wide] in &self.steps {
            let [narrow, wide] = [(narrow, 0), (wide, 1)].map(|(clauses, side)| {
                PolicyClauses::new(clauses.clauses.iter().filter_map(|clause| resolve(clause, side)), budget)
            });
            steps.push([narrow?, wide?]);
        }
        Ok(Self { steps, ..self })
    }
}

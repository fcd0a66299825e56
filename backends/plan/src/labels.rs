//! Chooses the rules of a plan that apply to a sandbox with some labels.

use std::borrow::Cow;

use crate::{Labels, Network, Plan, Watchlist};

impl Plan {
    /// Returns the labels that the plan's sources give.
    pub fn labels(&self) -> Labels {
        let on_files = self.files.rules.iter().map(|rule| &rule.origin);
        on_files
            .chain(self.network.label_sources.origins())
            .filter_map(|origin| origin.label.clone())
            .collect()
    }

    /// Returns the plan with the network rules that apply under the labels `held`. The rules on files and commands
    /// all stay, since those who decide by them follow the labels themselves.
    pub fn holding(&self, held: &Labels) -> Cow<'_, Self> {
        if self.labels().is_empty() {
            return Cow::Borrowed(self);
        }
        let mut plan = self.clone();
        plan.network.keep_rules_for(held);
        Cow::Owned(plan)
    }
}

impl Network {
    fn keep_rules_for(&mut self, labels: &Labels) {
        let Self { connect, listen, inspect, stdio, routes: _, ask, label_sources: _, held } = self;
        let Watchlist { connect: asked_connect, inspect: asked_inspect, stdio: asked_stdio } = ask;
        listen.retain(|rule| rule.origin.after.is_subset(labels));
        for rules in [connect, asked_connect] {
            rules.retain(|rule| rule.origin.after.is_subset(labels));
        }
        for rules in [inspect, stdio, asked_inspect, asked_stdio] {
            rules.retain(|rule| rule.origin.after.is_subset(labels));
        }
        held.clone_from(labels);
    }
}

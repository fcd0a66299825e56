//! Carries a reload's rules from the supervisor to the broker.
//!
//! They travel compiled, since init has neither the host's files nor its environment to expand a pattern by.

use std::borrow::Cow;
use std::ffi::OsString;
use std::sync::Arc;

use aee_plan::Origin;
use serde::{Deserialize, Serialize};

use super::{Alias, CompiledRules, Rules};

/// Compiled rules, in a form that can be sent to another process.
#[derive(Serialize, Deserialize)]
pub struct RulesUpdate<'a> {
    compiled: Cow<'a, CompiledRules>,
    /// Each alias's real path, and its name.
    aliases: Vec<(OsString, OsString)>,
    generation: usize,
}

impl Rules {
    pub fn to_update(&self) -> RulesUpdate<'_> {
        let portable = |Alias { real, name }: &Alias| (real.into(), name.into());
        RulesUpdate {
            compiled: Cow::Borrowed(&self.compiled),
            aliases: self.known_aliases().iter().map(portable).collect(),
            generation: self.generation,
        }
    }

    /// Returns the rules of `update`, which also know every alias that these do.
    pub fn updated(&self, RulesUpdate { compiled, aliases, generation }: RulesUpdate<'_>) -> Self {
        let private_tops = self.compiled.private_tops.clone();
        let compiled = Arc::new(CompiledRules { private_tops, ..compiled.into_owned() });
        let mut rules = Self {
            compiled,
            aliases: Arc::default(),
            generation,
            knows_all_aliases: false,
            labels: self.labels.clone(),
        };
        rules.add_aliases(
            aliases.into_iter().map(|(real, name)| Alias { real: real.into(), name: name.into() }),
        );
        rules.add_aliases(self.known_aliases().iter().cloned());
        rules
    }

    pub(crate) fn known_aliases(&self) -> &[Alias] {
        &self.aliases.list
    }

    /// Gives the rules these origins, in order. That changes no verdict, so the broker need not hear of it.
    pub(crate) fn relabel(&mut self, origins: impl IntoIterator<Item = Origin>) {
        for (rule, origin) in Arc::make_mut(&mut self.compiled).rules.iter_mut().zip(origins) {
            rule.text.origin = origin;
        }
    }
}

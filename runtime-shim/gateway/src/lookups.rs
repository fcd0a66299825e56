//! Bounds and announces the text that leaves in the names under a wildcard.
//!
//! A name reaches resolvers that no rule mentions, even if no host has it. So the part that the sandbox chose is
//! shown to the user before it is looked up, and a run can send only so much of it.

use std::collections::HashSet;
use std::sync::Mutex;

use aee_plan::{Dial, Origin};

use crate::event::Event;
use crate::lock;
use crate::rules::NetworkRules;

/// The chosen parts of a run's names can have this many bytes in all.
const MAX_CHOSEN_BYTES: usize = 1024;
/// A word of a name looks like data from this length if it has a digit, and from the next length in any case.
const LEAST_MIXED_DATA_BYTES: usize = 20;
const LEAST_DATA_BYTES: usize = 32;

/// The names that a run has looked up under wildcards, and the total size of their chosen parts.
#[derive(Default)]
pub struct ChosenNames(Mutex<(HashSet<String>, usize)>);

#[derive(Debug, thiserror::Error)]
#[error(
    "{why}, and the lookup would show it to resolvers; allow that host by name, or add `trusted` to {rule}"
)]
pub struct NotLookedUp {
    why: &'static str,
    rule: String,
}

impl ChosenNames {
    /// Lets the name of `dial` be looked up, of which the wildcard of `rule` matches `chosen`.
    pub fn admit(
        &self,
        dial: Dial<'_>,
        (chosen, rule): (&str, &Origin),
        rules: &NetworkRules,
    ) -> Result<(), NotLookedUp> {
        let name = dial.name.unwrap_or_default();
        let (known, spent) = &mut *lock(&self.0);
        let refuse = |why| Err(NotLookedUp { why, rule: rule.rule.clone() });
        if known.contains(name) {
            return Ok(());
        } else if chosen.split(['.', '-', '_']).any(looks_like_data) {
            return refuse("its name looks like data");
        } else if *spent + chosen.len() > MAX_CHOSEN_BYTES {
            return refuse("its name is one too many under a wildcard");
        } else if rules.charge_upload(chosen.len(), None).is_err() {
            return refuse("its name would pass `limit upload`");
        }
        *spent += chosen.len();
        known.insert(name.to_owned());
        if !rule.quiet {
            rules
                .supervisor
                .record(&Event::Notice(format!("looking up {name}, under the wildcard of {}", rule.rule)));
        }
        Ok(())
    }
}

fn looks_like_data(word: &str) -> bool {
    let has_digit = word.contains(|letter: char| letter.is_ascii_digit());
    word.len() >= if has_digit { LEAST_MIXED_DATA_BYTES } else { LEAST_DATA_BYTES }
}

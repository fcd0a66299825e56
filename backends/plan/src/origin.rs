//! Records where a rule came from, so that each decision can name its rule.

use aee_vocabulary::{Labels, spell_labels};
use serde::{Deserialize, Serialize};

/// Where a rule was written, and its modifiers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Origin {
    /// People are shown this label, as `file:line`. Only the migration of old plans reads meaning out of it.
    pub rule: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub because: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub optional: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub trusted: bool,
    /// The denials of this rule are recorded, and not shown.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub quiet: bool,
    /// The rule applies only once the sandbox holds all of these labels.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub after: Labels,
    /// The rule is the source of this label. It has the form of a deny, and what it matches gives the label.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
}

impl Origin {
    /// Whether the rule is a source of a label, or waits for one.
    pub fn involves_labels(&self) -> bool {
        self.label.is_some() || !self.after.is_empty()
    }

    /// Returns the part that changes what a rule does.
    pub fn meaning(&self) -> Self {
        Self { after: self.after.clone(), label: self.label.clone(), ..Self::default() }
    }
}

impl std::fmt::Display for Origin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.rule)?;
        if !self.after.is_empty() {
            write!(f, " after {}", spell_labels(&self.after))?;
        }
        if let Some(reason) = &self.because {
            write!(f, " ({reason})")?;
        }
        Ok(())
    }
}

//! Records where a rule came from, so that each decision can name its rule.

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
}

impl std::fmt::Display for Origin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.rule)?;
        if let Some(reason) = &self.because {
            write!(f, " ({reason})")?;
        }
        Ok(())
    }
}

//! Decides the command's environment. No variable of the host is passed unless a rule allows it.

use std::collections::BTreeMap;
use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::{Effect, Glob, Origin};

/// A plan's rules on the environment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Env {
    pub rules: Vec<EnvRule>,
    pub values: Vec<EnvValue>,
}

/// An `allow env` or a `deny env`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EnvRule {
    pub origin: Origin,
    pub effect: Effect,
    pub names: Vec<Glob>,
    pub except: Vec<Glob>,
}

/// A variable that a `set` gives a fixed value.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EnvValue {
    pub origin: Origin,
    pub name: String,
    pub value: String,
}

impl Env {
    /// Builds the command's environment from the host's. A `set` replaces the host's value, and a `deny`
    /// beats both.
    pub fn apply(
        &self,
        host: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> BTreeMap<OsString, OsString> {
        let passed = host.into_iter().filter(|(name, _)| self.has_matching_rule(Effect::Allow, name));
        let set = self.values.iter().map(|set| (set.name.clone().into(), set.value.clone().into()));
        passed.chain(set).filter(|(name, _)| !self.has_matching_rule(Effect::Deny, name)).collect()
    }

    /// Returns whether a rule or a `set` has this very name, and not only a wildcard that matches it.
    pub fn spells_out(&self, name: &str) -> bool {
        self.values.iter().any(|set| set.name == name)
            || self.rules.iter().flat_map(|rule| &rule.names).any(|glob| glob.to_string() == name)
    }

    pub fn denies(&self, name: &str) -> bool {
        self.has_matching_rule(Effect::Deny, &name.into())
    }

    fn has_matching_rule(&self, effect: Effect, name: &OsString) -> bool {
        let matches = |globs: &[Glob]| globs.iter().any(|glob| glob.matches(name.as_encoded_bytes()));
        self.rules.iter().any(|rule| rule.effect == effect && matches(&rule.names) && !matches(&rule.except))
    }
}

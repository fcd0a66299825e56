//! Defines a plan's rules on signing with SSH keys. A private key is never in a plan.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Effect, Origin, Pattern, quote};

/// An `allow git sign` or a `deny git sign`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SigningRule {
    pub origin: Origin,
    pub effect: Effect,
    pub keys: Vec<SigningKey>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum SigningKey {
    /// The file of the public key, or of the private one.
    File(Pattern),
    /// The public key itself: its type, a space, and its Base64.
    Literal(String),
}

impl fmt::Display for SigningKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.fmt(f),
            Self::Literal(key) => f.write_str(&quote(&format!("key::{key}"))),
        }
    }
}

//! Defines a plan's secrets: their names and where they come from. A value is never in a plan.

use aee_vocabulary::Login;
use serde::{Deserialize, Serialize};

use crate::{Origin, Pattern};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Secret {
    pub origin: Origin,
    pub name: String,
    pub source: Source,
    /// These are tried in order if `source` is not there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub or: Vec<Source>,
    /// This variable holds the secret's placeholder inside the sandbox.
    pub variable: Option<String>,
    /// The launch goes on without this secret if one of these is there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unless: Vec<String>,
}

impl Secret {
    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        [&self.source].into_iter().chain(&self.or)
    }
}

/// Where the supervisor reads a secret's value.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Source {
    Env(String),
    File(Pattern),
    /// One field of a JSON, TOML or `.env` file.
    Field {
        file: Pattern,
        field: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        login: Option<Box<Login<Pattern>>>,
    },
    Command(Vec<String>),
    /// The keys of this AWS profile, or else those that AWS's own tools would take.
    Aws {
        profile: Option<String>,
    },
}

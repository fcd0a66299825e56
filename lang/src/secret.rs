//! Says where a secret comes from. A policy never holds its value.

use aee_vocabulary::Login;

use crate::path::PathPattern;

/// A `secret` statement.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Secret {
    pub name: String,
    /// The first of these that is there gives the value. There is at least one.
    pub sources: Vec<SecretSource>,
    /// This variable holds the secret's placeholder inside the sandbox. With `None`, it is the variable that gave the value, or else the first that could have.
    pub variable: Option<String>,
    /// The launch goes on without this secret if one of these is there.
    pub unless: Vec<String>,
}

/// Where the shim reads a secret's value, outside the sandbox.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SecretSource {
    Env(String),
    File(PathPattern),
    /// One field of a JSON, TOML or `.env` file.
    Field {
        file: PathPattern,
        field: String,
        login: Option<Box<Login<PathPattern>>>,
    },
    Command(Vec<String>),
    /// The keys of this AWS profile, or else those that AWS's own tools would take.
    Aws(Option<String>),
}

impl Secret {
    /// Returns the files that its sources name. The sandbox can read none of them.
    pub fn files(&self) -> impl Iterator<Item = &PathPattern> {
        self.sources.iter().filter_map(|source| match source {
            SecretSource::File(file) | SecretSource::Field { file, .. } => Some(file),
            SecretSource::Env(_) | SecretSource::Command(_) | SecretSource::Aws(_) => None,
        })
    }

    /// Whether it is a pair of keys that signs requests, and is itself never sent.
    pub fn is_aws(&self) -> bool {
        self.sources.iter().any(|source| matches!(source, SecretSource::Aws(_)))
    }

    pub fn logins(&self) -> impl Iterator<Item = &Login<PathPattern>> {
        self.sources.iter().filter_map(|source| {
            if let SecretSource::Field { login, .. } = source { login.as_deref() } else { None }
        })
    }

    /// Returns the variables that its sources name. The sandbox gets the value of none of them.
    pub fn source_variables(&self) -> impl Iterator<Item = &String> {
        self.sources
            .iter()
            .filter_map(|source| if let SecretSource::Env(name) = source { Some(name) } else { None })
    }
}

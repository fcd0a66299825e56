//! The table of services: the protocols whose requests the gateway reads and decides one by one.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::registries::RegistryKind;
use crate::service_row::ServiceRow;

/// The methods that an `http` rule can name. `ANY` is every method but `WEBSOCKET`, which is an upgrade.
pub const METHODS: &[&str] = &[
    "GET",
    "HEAD",
    "POST",
    "PUT",
    "PATCH",
    "DELETE",
    "OPTIONS",
    "ANY",
    "WEBSOCKET",
    "QUERY",
    "PROPFIND",
    "PROPPATCH",
    "MKCOL",
    "COPY",
    "MOVE",
    "LOCK",
    "UNLOCK",
    "REPORT",
];

/// The protocol that an inspected rule is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Service {
    Http,
    GitFetch,
    GitPush,
    Graphql,
    Registry(RegistryKind),
    Mcp,
    A2a,
    Model,
    S3,
}

const HTTP: ServiceRow = ServiceRow {
    verbs: METHODS,
    has_base: false,
    ..ServiceRow::new("http", "http", &["method", "host", "path", "size", "query.", "headers.", "body."])
};

const GIT_FETCH: ServiceRow =
    ServiceRow { is_download: true, ..ServiceRow::new("git_fetch", "git fetch", &["host"]) };

const GIT_PUSH: ServiceRow = ServiceRow {
    names: Some("refs"),
    has_name_components: true,
    // A push can carry any commit, so a credential adds nothing to what it can leak.
    keeps_own_credential: true,
    ..ServiceRow::new("git_push", "git push", &["host", "ref", "creates", "deletes"])
};

const GRAPHQL: ServiceRow = ServiceRow {
    verbs: &["query", "mutation"],
    names: Some("fields"),
    has_base: false,
    ..ServiceRow::new("graphql", "graphql", &["host", "size", "field", "repository", "headers.", "args."])
};

const MCP: ServiceRow = ServiceRow {
    opens_without_verb: true,
    has_fixed_keys: true,
    ..ServiceRow::new("mcp", "mcp", &["args."])
};

const A2A: ServiceRow = ServiceRow {
    verbs: &["send", "read", "cancel", "webhook"],
    opens_without_verb: true,
    has_fixed_keys: true,
    ..ServiceRow::new("a2a", "a2a", &["host", "size", "url", "headers.", "args."])
};

const MODEL: ServiceRow = ServiceRow {
    names: Some("models"),
    ..ServiceRow::new("model", "model", &["host", "size", "model", "max_output", "headers.", "body."])
};

const S3: ServiceRow = ServiceRow {
    verbs: &["read", "list", "write", "delete"],
    names: Some("objects"),
    has_name_components: true,
    // A body is an object, which the server stores and does not read.
    has_fixed_keys: true,
    ..ServiceRow::new("s3", "s3", &["host", "size", "headers."])
};

impl Service {
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        let registries = RegistryKind::ALL.iter().copied().map(Self::Registry);
        [Self::Http, Self::GitFetch, Self::GitPush, Self::Graphql].into_iter().chain(registries).chain([
            Self::Mcp,
            Self::A2a,
            Self::Model,
            Self::S3,
        ])
    }

    pub fn row(self) -> &'static ServiceRow {
        match self {
            Self::Http => &HTTP,
            Self::GitFetch => &GIT_FETCH,
            Self::GitPush => &GIT_PUSH,
            Self::Graphql => &GRAPHQL,
            Self::Registry(kind) => kind.service_row(),
            Self::Mcp => &MCP,
            Self::A2a => &A2A,
            Self::Model => &MODEL,
            Self::S3 => &S3,
        }
    }

    /// Returns the words that follow `allow`.
    pub fn action(self) -> &'static str {
        self.row().action
    }

    /// Returns the first word of its action.
    pub fn first_word(self) -> &'static str {
        self.action().split_once(' ').map_or(self.action(), |(first, _)| first)
    }

    pub fn is_git(self) -> bool {
        matches!(self, Self::GitFetch | Self::GitPush)
    }

    pub fn registry(self) -> Option<RegistryKind> {
        if let Self::Registry(kind) = self { Some(kind) } else { None }
    }

    pub fn is_registry(self) -> bool {
        self.registry().is_some()
    }
}

impl Serialize for Service {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.row().key)
    }
}

impl<'de> Deserialize<'de> for Service {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let key = String::deserialize(deserializer)?;
        let known = Self::all().find(|service| service.row().key == key);
        known.ok_or_else(|| D::Error::custom(format!("unknown service `{key}`")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_service_has_its_own_key_and_action() {
        for service in Service::all() {
            let stored = serde_json::to_string(&service).unwrap();
            assert_eq!(serde_json::from_str::<Service>(&stored).unwrap(), service);
            assert_eq!(Service::all().filter(|other| other.action() == service.action()).count(), 1);
        }
    }
}

//! One thing that a request asks for, in the terms of the policy language.

use std::sync::Arc;

use aee_plan::path_variants::{Match, test_name, test_resource};
use aee_plan::{MatchKey, Name, Service, quote};
use serde_json::{Map, Value};

use crate::event::PushedRef;
use crate::location::Location;

/// What Cedar is asked about. A push of three refs is three operations, and so is a GraphQL query of three
/// fields.
#[derive(Clone)]
pub struct Operation {
    pub service: Service,
    /// The method or operation that a rule lists after its action. It is empty for a service that has none.
    pub verb: String,
    /// The repository, endpoint or registry.
    pub target: Location,
    /// The ref, field, package, tool, resource, prompt or model. An operation without one is a handshake.
    pub name: Option<String>,
    /// The attributes that a `when` can test, and that only this service has.
    pub values: Map<String, Value>,
    /// The request's body, if the protocol has parsed it. A `when` reads it as `body`.
    pub body: Option<Arc<Value>>,
    /// The keys that the protocol itself has found to match, such as a lockfile that pins the package.
    pub matched: Vec<MatchKey>,
    /// For a package, these are the packages of this run that need it, directly or not.
    pub needed_by: Vec<String>,
    /// For a ref of a push, its object IDs. They are recorded, and no rule reads them.
    pub pushed: Option<Arc<PushedRef>>,
}

impl Operation {
    pub fn new(service: Service, target: Location) -> Self {
        Self {
            service,
            verb: String::new(),
            target,
            name: None,
            values: Map::new(),
            body: None,
            matched: Vec::new(),
            needed_by: Vec::new(),
            pushed: None,
        }
    }

    /// Adds a key to those that match.
    pub fn matching(mut self, key: MatchKey) -> Self {
        self.matched.push(key);
        self
    }

    /// Returns the name of the server, if the operation is for one that has a name and no URL.
    pub fn server(&self) -> Option<&String> {
        self.matched.iter().find_map(|key| if let MatchKey::Server(name) = key { Some(name) } else { None })
    }

    /// Returns the server's name, or else the target's URL.
    pub fn server_or_url(&self) -> String {
        self.server().cloned().unwrap_or_else(|| self.target.to_string())
    }

    /// Drops what was parsed to decide it, which takes far more memory than the request did.
    pub fn without_attributes(self) -> Self {
        Self { values: Map::new(), body: None, ..self }
    }

    /// Whether it is a handshake, which names no ref, package or operation yet.
    pub fn is_handshake(&self) -> bool {
        let row = self.service.row();
        if row.opens_without_verb { self.verb.is_empty() } else { self.name.is_none() && row.names.is_some() }
    }

    pub fn is_for_a_package(&self) -> bool {
        self.service.is_registry() && self.name.is_some()
    }

    /// Whether a policy would name both in the same words.
    pub fn is_same_as(&self, other: &Self) -> bool {
        (self.service, &self.verb, &self.name, &self.target)
            == (other.service, &other.verb, &other.name, &other.target)
    }

    /// Matches its name against a rule's pattern. Only a ref, an object and a resource have components.
    pub fn match_name(&self, pattern: &Name) -> Match {
        let is_resource = self.verb == "resource";
        let has_components = is_resource || self.service.row().has_name_components;
        let components: Vec<_> =
            self.name.iter().flat_map(|name| name.split(|c| c == '/' && has_components)).collect();
        if is_resource {
            test_resource(&pattern.segments, &components)
        } else {
            test_name(&pattern.segments, &components)
        }
    }
}

impl std::fmt::Display for Operation {
    /// Writes it as a policy would name it.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let target = self.server_or_url();
        if self.service == Service::Mcp {
            f.write_str(format!("mcp \"{target}\" {}", self.verb).trim_end())?;
            return self.name.iter().try_for_each(|name| write!(f, " {}", quote(name)));
        }
        // Whatever else a rule on an agent allows, it allows reading its card.
        let verb = if self.service == Service::A2a && self.is_handshake() { "read" } else { &self.verb };
        write!(f, "{} \"{target}\"", format!("{} {verb}", self.service.action()).trim_end())?;
        self.name.iter().try_for_each(|name| {
            write!(f, " {} {}", self.service.row().names.unwrap_or_default(), quote(name))
        })
    }
}

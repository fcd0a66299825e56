//! Rules and requests that the gateway inspects, and the secrets that they carry.

use std::fmt;

use crate::path::{PathPattern, Segment};
use crate::policy::{Comparison, Targets};
use crate::text::Glob;
use crate::url::Url;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Service {
    Http,
    GitFetch,
    GitPush,
    Graphql,
    Npm,
    Pip,
    Cargo,
}

impl Service {
    /// As it follows `allow`.
    pub fn action(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::GitFetch => "git fetch",
            Self::GitPush => "git push",
            Self::Graphql => "graphql",
            Self::Npm => "npm install",
            Self::Pip => "pip install",
            Self::Cargo => "cargo fetch",
        }
    }

    /// The modifier that narrows it by name.
    pub fn names(self) -> Option<&'static str> {
        match self {
            Self::Http | Self::GitFetch => None,
            Self::GitPush => Some("refs"),
            Self::Graphql => Some("fields"),
            Self::Npm | Self::Pip | Self::Cargo => Some("packages"),
        }
    }

    pub fn is_git(self) -> bool {
        matches!(self, Self::GitFetch | Self::GitPush)
    }

    pub fn is_registry(self) -> bool {
        matches!(self, Self::Npm | Self::Pip | Self::Cargo)
    }
}

#[derive(Clone, Debug)]
pub struct Web {
    pub service: Service,
    /// HTTP methods, or GraphQL operations.
    pub verbs: Vec<&'static str>,
    /// Repositories have no `.git`; they and registries have no final slash.
    pub urls: Targets<Url>,
    pub names: Option<Targets<Name>>,
    /// Each ends in `**`.
    pub files: Vec<Url>,
    pub locked: Vec<PathPattern>,
    pub with: Option<String>,
    pub when: Option<Test>,
}

impl Web {
    /// Whether the sandbox chooses the contents of a request's body.
    pub fn admits_body(&self) -> bool {
        match self.service {
            Service::Http => self.verbs.iter().any(|verb| !["GET", "HEAD", "OPTIONS"].contains(verb)),
            service => matches!(service, Service::GitPush | Service::Graphql),
        }
    }

    /// The words between `allow` and the URLs.
    pub fn action(&self) -> String {
        format!("{} {}", self.service.action(), self.verbs.join(", ")).trim_end().to_owned()
    }
}

/// A pattern for refs, which has components, or for fields or packages, which has one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name(pub Vec<Segment>);

impl fmt::Display for Name {
    /// In quotes.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |segment: &Segment| match segment {
            Segment::Name(glob) => glob.to_string(),
            Segment::AnyDepth => "**".to_owned(),
        };
        write!(f, "\"{}\"", self.0.iter().map(show).collect::<Vec<_>>().join("/"))
    }
}

/// A `when` on a request. A test of what is missing or mistyped neither holds nor fails.
#[derive(Clone, Debug)]
pub enum Test {
    Any(Vec<Test>),
    All(Vec<Test>),
    Not(Box<Test>),
    Attribute(Vec<String>, Check),
}

#[derive(Clone, Debug)]
pub enum Check {
    Compare(Comparison, Value),
    Like(Glob),
    Under(PathPattern),
    Exists,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    String(String),
    Integer(i64),
    Boolean(bool),
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::String(text) => write!(f, "\"{}\"", Glob(vec![text.clone()])),
            Self::Integer(number) => write!(f, "{number}"),
            Self::Boolean(truth) => write!(f, "{truth}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WebRequest {
    pub service: Service,
    /// Empty for a service that has none.
    pub verb: &'static str,
    pub url: Url,
    pub name: Option<Name>,
    /// The attributes that the request gives.
    pub values: Vec<(Vec<String>, Value)>,
}

impl fmt::Display for WebRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", format!("{} {}", self.service.action(), self.verb).trim_end(), self.url)?;
        if let Some((word, name)) = self.service.names().zip(self.name.as_ref()) {
            write!(f, " {word} {name}")?;
        }
        let tests = self.values.iter().map(|(path, value)| format!("{} == {value}", path.join(".")));
        match tests.collect::<Vec<_>>().join(" && ").as_str() {
            "" => Ok(()),
            tests => write!(f, " when {{ {tests} }}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Secret {
    pub name: String,
    pub source: SecretSource,
    /// Holds the placeholder inside.
    pub variable: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SecretSource {
    Env(String),
    File(PathPattern),
    Command(Vec<String>),
}

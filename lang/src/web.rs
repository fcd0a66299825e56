//! The rules and requests that the gateway inspects, with model routes.
//!
//! This module holds only the data. `eval::web` defines what it means. Each request displays as the phrase
//! that `expect` and `explain` take.

use std::fmt;
use std::time::Duration;

pub use aee_vocabulary::Service;

use crate::comparison::Comparison;
use crate::path::{PathPattern, Segment};
use crate::targets::Targets;
use crate::text::Glob;
use crate::url::{self, Url};

/// A rule on the requests of one service, such as HTTP, git or MCP.
#[derive(Clone, Debug)]
pub struct Web {
    pub service: Service,
    /// HTTP methods, GraphQL or A2A operations, or at most one kind of MCP request.
    pub verbs: Vec<&'static str>,
    /// The rule's URLs. A repository has no `.git`, and the base URL of a service has no final slash.
    pub urls: Targets<Url>,
    /// The patterns beneath an `ask`'s URLs, where it holds requests for approval but grants nothing.
    pub beneath: Vec<Url>,
    /// The refs, fields, packages, models or MCP names that the rule is narrowed to. `None` means all of
    /// them.
    pub names: Option<Targets<Name>>,
    /// The URLs after `files`, where the service keeps its downloads. Each ends in `**`.
    pub files: Vec<Url>,
    /// The lockfiles that pin which packages may be downloaded.
    pub locked: Vec<PathPattern>,
    /// A version must have been published at least this long ago.
    pub older: Option<Duration>,
    /// The rule also allows the packages that those in `names` need.
    pub transitive: bool,
    /// The name of the secret that matching requests carry.
    pub with: Option<String>,
    /// These secrets follow the first in `with`. Each is sent only where a request has its placeholder.
    pub also_with: Vec<String>,
    pub when: Option<Test>,
}

impl Web {
    /// Returns the rule with which an `ask` holds requests for approval: this one, with `beneath` added to
    /// its URLs.
    #[must_use]
    pub fn for_approval(&self) -> Self {
        let mut web = self.clone();
        web.urls.list.append(&mut web.beneath);
        web
    }

    /// Returns the names of all the secrets after `with`.
    pub fn secrets(&self) -> impl Iterator<Item = &String> {
        self.with.iter().chain(&self.also_with)
    }

    /// Whether the sandbox chooses the contents of a request's body.
    pub fn admits_body(&self) -> bool {
        match self.service {
            Service::Http => self.verbs.iter().any(|verb| !["GET", "HEAD", "OPTIONS"].contains(verb)),
            Service::S3 => self.verbs.contains(&"write"),
            service => !service.row().is_download,
        }
    }

    /// Returns the words between `allow` and the URLs.
    pub fn action(&self) -> String {
        let verbs = if self.service == Service::Mcp { String::new() } else { self.verbs.join(", ") };
        format!("{} {verbs}", self.service.action()).trim_end().to_owned()
    }
}

/// A `route` statement, which sends the requests for some models to another endpoint.
#[derive(Clone, Debug)]
pub struct Route {
    pub models: Targets<Name>,
    pub to: Url,
    /// The name that the model has at the destination, if that differs.
    pub model: Option<String>,
    pub with: Option<String>,
}

/// A pattern for the thing that a request names. A ref, an object or an MCP resource is split at its slashes, and any
/// other name is a single component.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name(pub Vec<Segment>);

impl Name {
    /// Returns the text before the first wildcard, in lower case and without the slashes between segments.
    pub fn literal_start(&self) -> String {
        let mut start = String::new();
        for segment in &self.0 {
            let Segment::Name(glob) = segment else { break };
            start.extend(glob.0.first().map(String::as_str));
            if glob.literal().is_none() {
                break;
            }
        }
        start.to_ascii_lowercase()
    }

    /// Whether servers could disagree on which resource this decoded URI is. The shim refuses such a request.
    pub fn is_ambiguous_resource(&self) -> bool {
        let parts: Vec<_> =
            self.0.iter().map(|segment| url::segment_text(segment, "*").to_ascii_lowercase()).collect();
        let whole = parts.join("/");
        let odd_file = whole.strip_prefix("file:").is_some_and(|rest| match rest.strip_prefix("//") {
            Some(rest) => rest.starts_with("localhost") || rest.contains("//"),
            None => !rest.is_empty(),
        });
        odd_file || whole.trim() != whole || parts.iter().any(|part| url::is_ambiguous_name(part))
    }
}

impl fmt::Display for Name {
    /// Writes the name as a policy's string literal, in quotes.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |segment: &Segment| match segment {
            Segment::Name(glob) => glob.to_string(),
            Segment::AnyDepth => "**".to_owned(),
        };
        write!(f, "\"{}\"", self.0.iter().map(show).collect::<Vec<_>>().join("/"))
    }
}

/// A `when` on an inspected request. A test of an attribute that is missing or has the wrong type neither
/// holds nor fails.
#[derive(Clone, Debug)]
pub enum Test {
    Any(Vec<Test>),
    All(Vec<Test>),
    Not(Box<Test>),
    /// A check of one attribute, whose path is split into parts, such as `["args", "id"]`.
    Attribute(Vec<String>, Check),
}

/// What a [`Test`] asks of one attribute.
#[derive(Clone, Debug)]
pub enum Check {
    Compare(Comparison, Value),
    Like(Glob),
    Under(PathPattern),
    Exists,
}

/// A literal in a condition, or the value of a request's attribute.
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

/// A request that the gateway would inspect, as `expect` or `explain` describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WebRequest {
    pub service: Service,
    /// The method or operation. It is empty for a service that has none.
    pub verb: &'static str,
    pub url: Url,
    pub name: Option<Name>,
    /// The attributes that the request gives.
    pub values: Vec<(Vec<String>, Value)>,
}

impl fmt::Display for WebRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.service == Service::Mcp {
            return write_mcp_request(f, &self.url, self.verb, self.name.as_ref(), &self.values);
        }
        write!(f, "{} {}", format!("{} {}", self.service.action(), self.verb).trim_end(), self.url)?;
        if let Some((word, name)) = self.service.row().names.zip(self.name.as_ref()) {
            write!(f, " {word} {name}")?;
        }
        write_condition(f, &self.values)
    }
}

/// An MCP request to a server that `aee-shim mcp` runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StdioRequest {
    pub server: String,
    pub verb: &'static str,
    pub name: Option<Name>,
    pub values: Vec<(Vec<String>, Value)>,
}

impl fmt::Display for StdioRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_mcp_request(
            f,
            &format_args!("\"{}\"", self.server),
            self.verb,
            self.name.as_ref(),
            &self.values,
        )
    }
}

fn write_mcp_request(
    f: &mut fmt::Formatter<'_>,
    server: &dyn fmt::Display,
    kind: &str,
    name: Option<&Name>,
    values: &[(Vec<String>, Value)],
) -> fmt::Result {
    write!(f, "mcp {server} {kind}")?;
    if let Some(name) = name {
        write!(f, " {name}")?;
    }
    write_condition(f, values)
}

fn write_condition(f: &mut fmt::Formatter<'_>, values: &[(Vec<String>, Value)]) -> fmt::Result {
    let tests = values.iter().map(|(path, value)| format!("{} == {value}", path.join(".")));
    match tests.collect::<Vec<_>>().join(" && ").as_str() {
        "" => Ok(()),
        tests => write!(f, " when {{ {tests} }}"),
    }
}

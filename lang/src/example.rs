//! Makes one concrete instance of a pattern, for tools that try a rule out.

use crate::endpoint::HTTPS_PORT;
use crate::{Endpoint, Glob, Host, Name, Peer, Ports, Segment, Service, Url, Web, WebRequest};

/// The text that replaces each wildcard.
const FILLER: &str = "example";

fn fill_wildcards(segments: &[Segment]) -> Vec<Segment> {
    let name = |segment: &Segment| match segment {
        Segment::Name(glob) => glob.0.join(FILLER),
        Segment::AnyDepth => FILLER.to_owned(),
    };
    segments.iter().map(|segment| Segment::Name(Glob(vec![name(segment)]))).collect()
}

impl Endpoint {
    /// Returns an endpoint with one host and one port that this one matches.
    pub fn example(&self) -> Self {
        let host = match &self.host {
            Host::Subdomains(parent) => Host::Name(format!("{FILLER}.{parent}")),
            Host::Any => Host::Name(format!("{FILLER}.test")),
            Host::Block(block) => Host::Block(block.hosts().next_back().unwrap_or(block.addr()).into()),
            exact => exact.clone(),
        };
        Self {
            host,
            ports: Ports::one(if self.ports.contains(HTTPS_PORT) { HTTPS_PORT } else { self.ports.first }),
        }
    }

    /// Returns the peer that this names, or `None` if its host is a pattern.
    pub fn peer(&self) -> Option<Peer> {
        Peer::from_host(&self.host)
    }
}

impl Url {
    /// Returns a literal URL that this pattern matches.
    pub fn example(&self) -> Self {
        Self { secure: self.secure, endpoint: self.endpoint.example(), path: fill_wildcards(&self.path) }
    }

    /// Returns the URL without quotes, as a client takes it. The URL must not be a pattern.
    pub fn address(&self) -> String {
        self.to_string().trim_matches('"').to_owned()
    }
}

impl Web {
    /// Returns a request to `url` for each of the rule's methods or operations, and for each name that it
    /// lists or excepts.
    pub fn examples(&self, url: &Url) -> Vec<WebRequest> {
        let listed = self.names.iter().flat_map(|names| names.list.iter().chain(&names.except));
        let mut names: Vec<_> = listed.map(|name| Some(Name(fill_wildcards(&name.0)))).collect();
        if names.is_empty() {
            let any: &[&str] = if self.service.is_git() { &["refs", "heads", FILLER] } else { &[FILLER] };
            let segments = any.iter().map(|name| Segment::Name(Glob(vec![(*name).to_owned()])));
            names.push(self.service.row().names.map(|_| Name(segments.collect())));
        }
        let verbs = if self.verbs.is_empty() { &[""] } else { self.verbs.as_slice() };
        let request = |verb, name: &Option<Name>| WebRequest {
            service: self.service,
            verb: if verb == "ANY" { "POST" } else { verb },
            url: url.example(),
            name: name.clone(),
            values: Vec::new(),
        };
        verbs.iter().flat_map(|verb| names.iter().map(|name| request(*verb, name))).collect()
    }
}

impl WebRequest {
    /// Returns the URL and JSON body of a small POST that makes this request and carries `text`, which is not
    /// escaped. Returns `None` unless the request is to an MCP server, an agent or a model.
    pub fn post(&self, text: &str) -> Option<(String, String)> {
        let address = self.url.address();
        let name = self.name.as_ref().map(|name| format!("{:?}", name.text()));
        let (method, params) = match (self.service, self.verb) {
            (Service::Model, _) => {
                let body = format!(
                    r#"{{"model": {}, "messages": [{{"role": "user", "content": "{text}"}}]}}"#,
                    name?
                );
                return Some((format!("{address}/chat/completions"), body));
            }
            (Service::Mcp, "tool") => {
                ("tools/call", format!(r#""name": {}, "arguments": {{"text": "{text}"}}"#, name?))
            }
            (Service::Mcp, "prompt") => ("prompts/get", format!(r#""name": {}"#, name?)),
            (Service::Mcp, "resource") => ("resources/read", format!(r#""uri": {}"#, name?)),
            (Service::A2a, "send") => {
                ("SendMessage", format!(r#""message": {{"parts": [{{"text": "{text}"}}]}}"#))
            }
            (Service::A2a, "read") => ("GetTask", format!(r#""id": "{text}""#)),
            (Service::A2a, "cancel") => ("CancelTask", format!(r#""id": "{text}""#)),
            (Service::A2a, _) => {
                ("CreateTaskPushNotificationConfig", format!(r#""url": "https://{FILLER}.test/{text}""#))
            }
            _ => return None,
        };
        Some((
            address,
            format!(r#"{{"jsonrpc": "2.0", "id": 1, "method": "{method}", "params": {{{params}}}}}"#),
        ))
    }
}

impl Name {
    /// Returns the name as it is sent in a request. Components that hold a wildcard are left out.
    pub fn text(&self) -> String {
        self.0.iter().filter_map(Segment::literal).collect::<Vec<_>>().join("/")
    }
}

//! One case of each pattern, for tools that try a rule out.

use crate::{Endpoint, Glob, Host, Name, Peer, Ports, Segment, Url, Web, WebRequest};

/// Stands where a pattern leaves the choice.
const FILLER: &str = "example";

fn filled(segments: &[Segment]) -> Vec<Segment> {
    let name = |segment: &Segment| match segment {
        Segment::Name(glob) => glob.0.join(FILLER),
        Segment::AnyDepth => FILLER.to_owned(),
    };
    segments.iter().map(|segment| Segment::Name(Glob(vec![name(segment)]))).collect()
}

impl Endpoint {
    /// One host and one port.
    pub fn example(&self) -> Self {
        let host = match &self.host {
            Host::Subdomains(parent) => Host::Name(format!("{FILLER}.{parent}")),
            Host::Any => Host::Name(format!("{FILLER}.test")),
            Host::Block(block) => Host::Block(block.hosts().next_back().unwrap_or(block.addr()).into()),
            exact => exact.clone(),
        };
        Self { host, ports: Ports::one(if self.ports.contains(443) { 443 } else { self.ports.first }) }
    }

    /// `None` for a pattern.
    pub fn peer(&self) -> Option<Peer> {
        Peer::of(&self.host)
    }
}

impl Url {
    pub fn example(&self) -> Self {
        Self { secure: self.secure, endpoint: self.endpoint.example(), path: filled(&self.path) }
    }

    /// As a client takes it, for a URL that is no pattern.
    pub fn address(&self) -> String {
        self.to_string().trim_matches('"').to_owned()
    }
}

impl Web {
    /// A request to `url` for each of the rule's methods or operations, and each name that it lists or excepts.
    pub fn examples(&self, url: &Url) -> Vec<WebRequest> {
        let listed = self.names.iter().flat_map(|names| names.list.iter().chain(&names.except));
        let mut names: Vec<_> = listed.map(|name| Some(Name(filled(&name.0)))).collect();
        if names.is_empty() {
            let any: &[&str] = if self.service.is_git() { &["refs", "heads", FILLER] } else { &[FILLER] };
            let segments = any.iter().map(|name| Segment::Name(Glob(vec![(*name).to_owned()])));
            names.push(self.service.names().map(|_| Name(segments.collect())));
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

impl Name {
    /// As it is sent. A star is left out.
    pub fn text(&self) -> String {
        self.0.iter().filter_map(Segment::literal).collect::<Vec<_>>().join("/")
    }
}

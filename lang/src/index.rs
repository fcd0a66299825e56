//! Finds the rules that could apply to a request, so that many `expect` lines stay cheap.
//!
//! An index may return too many rules, but never too few. It decides nothing. A rule is identified by its
//! position in `Policy::rules`.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;

use crate::endpoint::{Host, LOCALHOST};
use crate::path::{PathPattern, Segment};
use crate::places::Places;
use crate::policy::{Kind, Peer, Policy, Rule};
use crate::rules_on_url::{Particulars, RulesOnUrl};
use crate::targets::Targets;
use crate::url::Url;

/// A key under which rules are filed, and which a request looks up.
#[derive(PartialEq, Eq, Hash)]
pub enum IndexKey {
    /// The components before a pattern's first wildcard.
    Path(Vec<String>),
    /// The last plain name of a pattern that starts with `**`.
    Name(String),
    /// An environment variable's name. Every pattern with a wildcard is filed under `None`.
    Variable(Option<String>),
    Syscall(&'static str),
    Host(Host),
    Listen,
    Gpu,
    Signing,
    Command,
    Route,
}

/// An index of the rules that have no URLs. [`UrlIndex`] holds those that do.
pub struct RuleIndex(HashMap<IndexKey, Vec<usize>>);

impl RuleIndex {
    pub fn new(policy: &Policy, places: &Places) -> Self {
        let mut index = HashMap::<_, Vec<_>>::new();
        for (position, rule) in policy.rules.iter().enumerate() {
            for key in rule_keys(&rule.kind, places).into_iter().chain(socket_variable_keys(&rule.kind)) {
                index.entry(key).or_default().push(position);
            }
        }
        Self(index)
    }

    pub fn find(&self, keys: impl IntoIterator<Item = IndexKey>) -> BTreeSet<usize> {
        keys.into_iter().filter_map(|key| self.0.get(&key)).flatten().copied().collect()
    }
}

fn rule_keys(kind: &Kind, places: &Places) -> Vec<IndexKey> {
    match kind {
        Kind::HarmfulWrites(_) => Vec::new(),
        Kind::Files { paths: Targets { list: paths, .. }, .. } | Kind::Directories { paths, .. } => {
            paths.iter().flat_map(|path| pattern_keys(path, places)).collect()
        }
        Kind::Env(names) => {
            names.list.iter().map(|name| IndexKey::Variable(name.literal().map(str::to_owned))).collect()
        }
        Kind::Syscalls { calls, .. } => calls.iter().map(|call| IndexKey::Syscall(call.name)).collect(),
        Kind::Connect { endpoints, .. } => {
            endpoints.list.iter().map(|e| IndexKey::Host(e.host.clone())).collect()
        }
        Kind::Listen(_) => vec![IndexKey::Listen],
        Kind::Gpu(_) => vec![IndexKey::Gpu],
        Kind::Signing(_) => vec![IndexKey::Signing],
        Kind::Commands(_) => vec![IndexKey::Command],
        Kind::Route(_) => vec![IndexKey::Route],
        Kind::SetEnv { .. } | Kind::Limit(_) | Kind::Web(_) | Kind::Stdio(..) | Kind::Secret(_) => Vec::new(),
    }
}

fn pattern_keys(path: &PathPattern, places: &Places) -> Vec<IndexKey> {
    if let [Segment::AnyDepth, rest @ ..] = path.segments.as_slice()
        && let Some(name) = rest.iter().rev().find_map(Segment::literal)
    {
        return vec![IndexKey::Name(name.to_owned())];
    }
    let names = path.segments.iter().map_while(|segment| segment.literal().map(str::to_owned));
    places
        .paths_of(&path.anchor)
        .into_iter()
        .map(|start| IndexKey::Path(start.into_iter().chain(names.clone()).collect()))
        .collect()
}

/// Returns a key for each variable in `socket env "NAME"`, since that rule also passes the variable in.
fn socket_variable_keys(kind: &Kind) -> Vec<IndexKey> {
    let Kind::Files { paths, .. } = kind else { return Vec::new() };
    paths.variables().map(|name| IndexKey::Variable(Some(name.to_owned()))).collect()
}

/// Returns every key under which a rule that matches `path` could be filed.
pub fn path_keys(path: &[String]) -> impl Iterator<Item = IndexKey> {
    let starts = (0..=path.len()).map(|depth| IndexKey::Path(path.iter().take(depth).cloned().collect()));
    starts.chain(path.iter().cloned().map(IndexKey::Name))
}

/// Returns every key under which a rule that matches `peer` could be filed.
pub fn peer_keys(peer: &Peer) -> impl Iterator<Item = IndexKey> {
    let mut hosts = vec![Host::Any, Host::Localhost];
    if let Peer::Name(name) | Peer::Resolved { name, .. } = peer {
        hosts.push(Host::Name(name.clone()));
        hosts.extend(
            name.match_indices('.')
                .filter_map(|(at, _)| Some(Host::Subdomains(name.get(at + 1..)?.to_owned()))),
        );
    }
    if let Peer::Address(address) | Peer::Resolved { address, .. } = peer {
        let blocks = std::iter::successors(Some(IpNet::from(IpAddr::to_canonical(address))), IpNet::supernet);
        hosts.extend(blocks.map(Host::Block));
    }
    hosts.into_iter().map(IndexKey::Host)
}

/// An index of rules by the host of their URLs, and then by the literal components that their paths start
/// with.
pub struct UrlIndex(HashMap<Host, BTreeMap<Vec<String>, RulesOnUrl>>);

impl UrlIndex {
    /// Indexes the inspected rules and `connect` rules that `wanted` accepts.
    pub fn new(policy: &Policy, wanted: impl Fn(&Rule) -> bool) -> Self {
        let mut index = HashMap::<_, BTreeMap<_, RulesOnUrl>>::new();
        let rules = policy.rules.iter().enumerate().filter(|(_, rule)| wanted(rule));
        for (position, rule) in rules {
            let mut add = |host: &Host, stem| {
                index.entry(host.clone()).or_default().entry(stem).or_default().add(position, rule)
            };
            match &rule.kind {
                Kind::Web(web) => {
                    for url in &web.urls.list {
                        add(&url.endpoint.host, url.stem());
                    }
                }
                Kind::Connect { endpoints, .. } => {
                    for endpoint in &endpoints.list {
                        add(&endpoint.host, Vec::new());
                    }
                }
                _ => {}
            }
        }
        Self(index)
    }

    /// Returns the rules on this URL's host or a wider one, whose paths lie above or beneath its path.
    pub fn rules_near(&self, url: &Url) -> BTreeSet<usize> {
        self.rules_for(url, Particulars::default())
    }

    /// Returns the same, less the rules that a request with these `particulars` cannot match.
    pub fn rules_for(&self, url: &Url, particulars: Particulars<'_>) -> BTreeSet<usize> {
        let peers = match &url.endpoint.host {
            Host::Name(name) => vec![Peer::Name(name.clone())],
            Host::Subdomains(parent) => vec![Peer::Name(format!("*.{parent}"))],
            Host::Any => vec![Peer::Name(String::new())],
            Host::Localhost => LOCALHOST.map(Peer::Address).to_vec(),
            Host::Block(block) => vec![Peer::Address(block.addr())],
        };
        let stem = url.stem();
        let mut found = BTreeSet::new();
        for key in peers.iter().flat_map(peer_keys) {
            let IndexKey::Host(host) = key else { continue };
            let Some(paths) = self.0.get(&host) else { continue };
            let above = (0..stem.len()).filter_map(|depth| paths.get(stem.get(..depth)?));
            let beneath = paths.range(stem.clone()..).take_while(|(path, _)| path.starts_with(&stem));
            found.extend(
                above.chain(beneath.map(|(_, rules)| rules)).flat_map(|rules| rules.find(particulars)),
            );
        }
        found
    }
}

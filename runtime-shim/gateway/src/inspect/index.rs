//! Finds the inspected rules that could bear on a request, so that its cost does not grow with the others.
//!
//! It may name too many rules, never too few. It decides nothing.

use std::collections::{BTreeSet, HashMap, HashSet};

use aee_plan::path_variants::PathVariants;
use aee_plan::{Dial, Effect, Host, Url, WebRule};

use super::attributes::reads_body;

/// An index of positions in a list of rules, by host and by the plain start of a path.
#[derive(Default)]
pub struct RuleIndex {
    hosts: HashMap<Host, HostRules>,
    /// The prefix lengths of the address blocks among the hosts.
    prefixes: BTreeSet<u8>,
}

#[derive(Default)]
struct HostRules {
    all: Vec<usize>,
    kinds: Vec<usize>,
    by_stem: HashMap<Vec<String>, Vec<usize>>,
    longest_stem: usize,
}

impl RuleIndex {
    pub fn new(rules: &[WebRule]) -> Self {
        let mut index = Self::default();
        let mut kinds = HashSet::new();
        for (position, rule) in rules.iter().enumerate() {
            let kind = (rule.effect == Effect::Allow, rule.service, rule.with.is_some(), reads_body(rule));
            for url in rule.urls.iter().chain(&rule.files) {
                let here = index.entry(url);
                here.all.push(position);
                if kinds.insert((&url.endpoint.host, url.endpoint.ports, kind)) {
                    here.kinds.push(position);
                }
                for stem in PathVariants::of_pattern(&url.path).stems() {
                    here.longest_stem = here.longest_stem.max(stem.len());
                    here.by_stem.entry(stem).or_default().push(position);
                }
            }
        }
        index
    }

    fn entry(&mut self, url: &Url) -> &mut HostRules {
        let mut host = url.endpoint.host.clone();
        if let Host::Block(block) = &mut host {
            *block = block.trunc();
            self.prefixes.insert(block.prefix_len());
        }
        self.hosts.entry(host).or_default()
    }

    fn on(&self, dial: Dial<'_>) -> impl Iterator<Item = &HostRules> {
        dial.hosts(&self.prefixes).filter_map(|host| self.hosts.get(&host))
    }

    /// Returns the rules that may name this host.
    pub fn all(&self, dial: Dial<'_>) -> BTreeSet<usize> {
        self.on(dial).flat_map(|here| &here.all).copied().collect()
    }

    /// Returns one rule of each kind on this host. Rules are of one kind if they agree in port, effect and
    /// service, and in having a secret or a condition on a body.
    pub fn kinds(&self, dial: Dial<'_>) -> BTreeSet<usize> {
        self.on(dial).flat_map(|here| &here.kinds).copied().collect()
    }

    /// Returns the rules that may name this host and path.
    pub fn candidates(&self, dial: Dial<'_>, path: &PathVariants<String>) -> BTreeSet<usize> {
        let mut found = BTreeSet::new();
        for here in self.on(dial) {
            let starts =
                path.loose().flat_map(|names| (0..=here.longest_stem).map_while(|depth| names.get(..depth)));
            found.extend(starts.filter_map(|start| here.by_stem.get(start)).flatten());
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use aee_plan::path_variants::Match;
    use aee_plan::{Endpoint, Glob, Ports, Segment, Service};
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;
    use crate::location::Site;

    const NAMES: &[&str] = &["a", "A", "b", "a/b", "a/", "a;x", "b?", ""];

    fn url() -> impl Strategy<Value = Url> {
        let block = |text: &str| Host::Block(text.parse().unwrap());
        let hosts = vec![
            Host::Any,
            Host::Localhost,
            Host::Name("a.test".into()),
            Host::Subdomains("test".into()),
            Host::Subdomains("a.test".into()),
            block("10.0.0.1/8"),
            block("10.0.0.1/32"),
        ];
        let mut segments = Vec::from_iter(NAMES.iter().map(|name| Segment::Name((*name).into())));
        segments.extend([Segment::AnyDepth, Segment::Glob(Glob(vec!["a/".into(), String::new()]))]);
        (select(hosts), 80..82u16, prop::collection::vec(select(segments), 0..3)).prop_map(
            |(host, port, path)| Url {
                text: String::new(),
                secure: true,
                endpoint: Endpoint { host, ports: Ports(port, port) },
                path,
            },
        )
    }

    fn rule() -> impl Strategy<Value = WebRule> {
        let effect = select(&[Effect::Allow, Effect::Deny][..]);
        (effect, prop::collection::vec(url(), 1..3), any::<bool>()).prop_map(|(effect, urls, bound)| {
            WebRule {
                origin: Default::default(),
                effect,
                service: Service::Http,
                verbs: Vec::new(),
                urls,
                except: Vec::new(),
                servers: Vec::new(),
                names: Vec::new(),
                except_names: Vec::new(),
                files: Vec::new(),
                locked: Vec::new(),
                older_ms: None,
                transitive: false,
                also_with: Vec::new(),
                by: Vec::new(),
                with: bound.then(String::new),
                attributes: Vec::new(),
                cedar: Default::default(),
            }
        })
    }

    proptest! {
        #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn it_finds_whatever_asking_each_rule_would(
            rules in prop::collection::vec(rule(), 1..30),
            host in select(&["a.test", "b.a.test", "other.example", "10.0.0.1", "10.1.0.1", "127.0.0.1"][..]),
            path in prop::collection::vec(select(NAMES).prop_map(str::to_owned), 0..4),
        ) {
            let index = RuleIndex::new(&rules);
            let site = Site::new(true, host, Some(80));
            let path = PathVariants::of_request(&path);
            let dial = site.dial();
            let all = index.all(dial);
            let kinds = index.kinds(dial);
            let candidates = index.candidates(dial, &path);
            for (position, rule) in rules.iter().enumerate() {
                let is_matched =
                    |url: &Url| url.is_at(dial, false) && PathVariants::of_pattern(&url.path).test(&path) != Match::No;
                prop_assert!(candidates.contains(&position) || !rule.urls.iter().any(is_matched));
                let is_alike = |other: &WebRule| {
                    super::super::applies_to_host(other, dial) && (other.effect, &other.with) == (rule.effect, &rule.with)
                };
                if super::super::applies_to_host(rule, dial) {
                    prop_assert!(all.contains(&position));
                    prop_assert!(kinds.iter().filter_map(|at| rules.get(*at)).any(is_alike));
                }
            }
        }
    }
}

//! Defines what inspected rules mean.
//!
//! A request is decided by the rules of its own service, by the `http` rules on each HTTP request that it is
//! made of, and by the `connect` rules on its host. Doubt goes against the request: `url` explains the
//! difference between matching *surely* and *possibly*.

use std::collections::BTreeSet;

use aee_vocabulary::{MODEL_API_VERSIONS, ModelEndpoint};

use super::{Decision, Evaluator, all_hold, any_holds, kleene_fold, matches_program};
use crate::index::{IndexKey, UrlIndex};
use crate::path::{self, PathPattern};
use crate::policy::{Effect, Kind, Peer, Protocol, Rule};
use crate::rules_on_url::{AttributeLookup, Particulars};
use crate::targets::Targets;
use crate::text::Glob;
use crate::url::{self, Url};
use crate::web::{Check, Name, Service, StdioRequest, Test, Value, Web, WebRequest};

impl<'a> Evaluator<'a> {
    pub(super) fn decide_web(&self, request: &WebRequest, by: Option<&str>) -> Decision<'a> {
        let endpoint = &request.url.endpoint;
        let Some(peer) = Peer::from_host(&endpoint.host) else { return Decision::from_rules([]) };
        let connect = self.decide_connect(Protocol::Tcp, &peer, endpoint.ports, by);
        let [http_index, service_index] = &self.urls;
        // The gateway refuses an ambiguous path, but it sees paths only on a host that some rule inspects.
        if request.url.is_ambiguous() {
            let on_host = Url::whole_host(request.url.secure, endpoint.clone());
            let inspects = |rule: &Rule| matches!(&rule.kind, Kind::Web(web) if web.urls.list.iter().any(|url| url.possibly_matches(&on_host, false)));
            return if self
                .urls
                .iter()
                .flat_map(|index| self.rules_for(index, &on_host, Particulars::default()))
                .any(inspects)
            {
                Decision::from_rules([])
            } else {
                connect
            };
        }
        if asks_for_ambiguous_resource(request.verb, request.name.as_ref()) {
            return Decision::from_rules([]);
        }
        let target = if request.service.is_git() { request.url.repository() } else { request.url.clone() };
        // A `deny model` on another version of the API applies too.
        let near =
            if request.service == Service::Model { without_version(&target) } else { request.url.clone() };
        let decide_step = |(method, url): (&str, Url)| {
            let of_request = |path: &[String]| attribute(request, request.verb, &target, path);
            let particulars = Particulars { name: request.name.as_ref(), attribute: Some(&of_request) };
            let service_rules =
                self.rules_for(service_index, &near, particulars).filter_map(|rule| match &rule.kind {
                    Kind::Web(web) if web.service != request.service => None,
                    // A push opens with a handshake that names no ref, so a rule's `refs` and `when` do not
                    // count there.
                    Kind::Web(web) if web.service == Service::GitPush && method == "GET" => {
                        let counts =
                            rule.effect == Effect::Allow || (web.names.is_none() && web.when.is_none());
                        let whole = Web { names: None, when: None, ..*web.clone() };
                        counts.then(|| {
                            (rule, self.rule_applies(rule, &whole, request, request.verb, &target, by))
                        })
                    }
                    Kind::Web(web) => {
                        Some((rule, self.rule_applies(rule, web, request, request.verb, &target, by)))
                    }
                    _ => None,
                });
            let of_step = |path: &[String]| attribute(request, method, &url, path);
            let particulars = Particulars { attribute: Some(&of_step), ..particulars };
            let http = self.rules_for(http_index, &url, particulars).filter_map(|rule| match &rule.kind {
                Kind::Web(web) => Some((rule, self.rule_applies(rule, web, request, method, &url, by))),
                _ => None,
            });
            let connect_rules = connect.rules.iter().map(|rule| (*rule, (!connect.varies).then_some(true)));
            Decision::from_uncertain_rules(connect_rules.chain(service_rules).chain(http).collect())
        };
        let each: Vec<_> = http_requests(request).into_iter().map(decide_step).collect();
        if request.service == Service::Model {
            return Decision::merge(each.into_iter());
        }
        // If one of the HTTP requests is refused, the whole request is.
        let refusals = each.iter().rev().filter(|step| step.effect == Effect::Deny && !step.varies);
        match refusals.min_by_key(|step| step.rules.is_empty()) {
            Some(refused) => refused.clone(),
            None => Decision::merge(each.into_iter()),
        }
    }

    /// Revises `decision` for a model request that is allowed and routed: it must also not be denied at the
    /// route's destination.
    pub(super) fn apply_routes(
        &self,
        request: &WebRequest,
        mut decision: Decision<'a>,
        by: Option<&str>,
    ) -> Decision<'a> {
        if request.service != Service::Model || decision.effect != Effect::Allow {
            return decision;
        }
        for rule in self.candidate_rules([IndexKey::Route]) {
            let (Kind::Route(route), Some(name)) = (&rule.kind, &request.name) else { continue };
            if targets_match(&route.models, false, |pattern, surely| {
                Some(name_matches(pattern, name, "", surely))
            }) != Some(true)
            {
                continue;
            }
            let renamed = route.model.clone().map(|model| Name(vec![path::Segment::Name(Glob(vec![model]))]));
            let name = renamed.or(request.name.clone());
            let at_destination =
                self.decide_web(&WebRequest { url: route.to.clone(), name, ..request.clone() }, by);
            if at_destination.rules.iter().any(|rule| rule.effect == Effect::Deny) {
                // An `http` rule may name only one of the API's paths.
                let is_partial =
                    |rule: &&Rule| matches!(&rule.kind, Kind::Web(web) if web.service == Service::Http);
                decision = Decision {
                    varies: at_destination.varies || at_destination.rules.iter().all(is_partial),
                    ..at_destination
                };
            }
            decision.rules.push(rule);
        }
        decision
    }

    pub(super) fn decide_stdio(&self, request: &StdioRequest) -> Decision<'a> {
        let StdioRequest { server, verb, name, values } = request;
        if asks_for_ambiguous_resource(verb, name.as_ref()) {
            return Decision::from_rules([]);
        }
        let attribute = |path: &[String]| given_values(values, path);
        let particulars = Particulars { name: name.as_ref(), attribute: Some(&attribute) };
        let positions = BTreeSet::from_iter(
            self.servers.get(server.as_str()).into_iter().flat_map(|rules| rules.find(particulars)),
        );
        let service_rules = positions.into_iter().filter_map(|position| self.policy.rules.get(position));
        let each = service_rules.filter_map(|rule| match &rule.kind {
            Kind::Stdio(_, web) => Some((
                rule,
                all_hold([
                    self.matches_request(rule, web, verb, name.as_ref(), &attribute),
                    web.locked.is_empty().then_some(true),
                ]),
            )),
            _ => None,
        });
        Decision::from_uncertain_rules(each.collect())
    }

    fn rules_for(
        &self,
        index: &UrlIndex,
        url: &Url,
        particulars: Particulars<'_>,
    ) -> impl Iterator<Item = &'a Rule> + use<'a> {
        let rules = &self.policy.rules;
        index.rules_for(url, particulars).into_iter().filter_map(move |position| rules.get(position))
    }

    /// Whether an inspected rule applies to the request, sent with `verb` to `url`. Returns `None` if that
    /// depends on a part that was left out.
    fn rule_applies(
        &self,
        rule: &Rule,
        web: &Web,
        request: &WebRequest,
        verb: &str,
        url: &Url,
        by: Option<&str>,
    ) -> Option<bool> {
        let on_one = |pattern: &Url, url: &Url, surely: bool| match surely {
            true if url.is_literal() => Some(pattern.covers(url)),
            false if url.is_literal() => Some(pattern.possibly_matches(url, true)),
            true => known_if_uniform(pattern.covers(url), pattern.intersects(url)),
            false => {
                known_if_uniform(pattern.possibly_matches(url, true), pattern.possibly_matches(url, false))
            }
        };
        let others =
            if web.service == Service::Model { other_versions(url, rule.effect) } else { Vec::new() };
        let on_url = |url| {
            targets_match(&web.urls, rule.effect == Effect::Allow, |pattern, surely| {
                on_one(pattern, url, surely)
            })
        };
        let narrowed = self.matches_request(rule, web, verb, request.name.as_ref(), &|path| {
            attribute(request, verb, url, path)
        });
        if narrowed == Some(false) {
            return narrowed;
        }
        let named = any_holds(std::iter::once(url).chain(&others).map(on_url));
        // Only the shim reads lockfiles, so here it is unknown whether a `locked` rule applies.
        all_hold([narrowed, named, web.locked.is_empty().then_some(true), matches_program(rule, by)])
    }

    /// Whether the rule's verbs, names and condition match the request. The URL and the program are not
    /// compared.
    fn matches_request(
        &self,
        rule: &Rule,
        web: &Web,
        verb: &str,
        name: Option<&Name>,
        value: &AttributeLookup<'_>,
    ) -> Option<bool> {
        let allows = rule.effect == Effect::Allow;
        let names_verb = |listed: &&str| match (*listed, verb) {
            ("ANY" | "GET", "WEBSOCKET") => !allows,
            _ => *listed == verb || *listed == "ANY",
        };
        let on_name = |pattern: &Name, surely: bool| match name {
            Some(name) => Some(name_matches(pattern, name, verb, surely)),
            None => {
                ["\"*\"", "\"**\"", "\"refs/**\""].contains(&pattern.to_string().as_str()).then_some(true)
            }
        };
        let condition = web.when.as_ref().map(|test| {
            if allows {
                self.evaluates_to(test, true, value)
            } else {
                self.evaluates_to(test, false, value).map(|fails| !fails)
            }
        });
        let tests = [
            Some(web.verbs.is_empty() || web.verbs.iter().any(names_verb)),
            web.names.as_ref().map_or(Some(true), |names| match targets_match(names, allows, on_name) {
                // Only the shim reads the registry, so here it is unknown what the listed packages need.
                Some(false)
                    if web.transitive
                        && !names.except.iter().any(|one| on_name(one, false) == Some(true)) =>
                {
                    None
                }
                listed => listed,
            }),
            condition.unwrap_or(Some(true)),
        ];
        all_hold(tests)
    }

    /// Whether `test` comes out as `wanted`. With an attribute of the wrong type, it comes out as neither
    /// true nor false, and so does `under` on a list whose paths get different answers.
    fn evaluates_to(&self, test: &Test, wanted: bool, value: &AttributeLookup<'_>) -> Option<bool> {
        let each = |tests: &[Test], decisive| {
            kleene_fold(tests.iter().map(|test| self.evaluates_to(test, wanted, value)), decisive)
        };
        let outcome = match test {
            Test::Any(tests) => return each(tests, wanted),
            Test::All(tests) => return each(tests, !wanted),
            Test::Not(inner) => return self.evaluates_to(inner, !wanted, value),
            Test::Attribute(path, check) => match (check, value(path)?.as_slice()) {
                (_, []) => None,
                (Check::Exists, _) => Some(true),
                (Check::Like(glob), [Value::String(text)]) => Some(glob.matches(text)),
                // A tool that takes one path may join a list's entries, so a `..` in one could climb out of another.
                (Check::Under(_), paths @ [_, _, ..])
                    if paths.iter().any(|path| matches!(path, Value::String(text) if text.split('/').any(|name| name == ".."))) => None,
                (Check::Under(pattern), paths) => [true, false].into_iter().find(|answer| {
                    paths.iter().all(|path| matches!(path, Value::String(text) if self.is_under(text, pattern) == Some(*answer)))
                }),
                (Check::Compare(operator, Value::String(right)), [Value::String(left)]) => {
                    Some(operator.holds(left, right))
                }
                (Check::Compare(operator, Value::Integer(right)), [Value::Integer(left)]) => {
                    Some(operator.holds(left, right))
                }
                (Check::Compare(operator, Value::Boolean(right)), [Value::Boolean(left)]) => {
                    Some(operator.holds(left, right))
                }
                _ => None,
            },
        };
        Some(outcome == Some(wanted))
    }

    /// Whether the path `text` lies under `pattern`. A relative path starts at the workspace. Returns `None`
    /// if the text is not a plain path.
    fn is_under(&self, text: &str, pattern: &PathPattern) -> Option<bool> {
        let first = text.split('/').next().unwrap_or(text);
        if text.is_empty() || text.starts_with('~') || first.contains(':') || text.contains(['\0', '\\']) {
            return None;
        }
        let start = if text.starts_with('/') { "" } else { &self.places.workspace };
        let mut names = Vec::new();
        for name in start.split('/').chain(text.split('/')).filter(|name| !matches!(*name, "" | ".")) {
            if name == ".." {
                names.pop();
            } else {
                names.push(name.to_owned());
            }
        }
        let inside = |start: Vec<String>| {
            names
                .strip_prefix(&*start)
                .is_some_and(|rest| !path::matching_depths(&pattern.segments, rest).is_empty())
        };
        Some(self.places.paths_of(&pattern.anchor).into_iter().any(inside))
    }
}

/// Returns the method and URL of each HTTP request that a request is made of.
pub(crate) fn http_requests(request: &WebRequest) -> Vec<(&'static str, Url)> {
    let url = &request.url;
    let package = request.name.as_ref().and_then(|name| name.0.first()?.literal());
    match (request.service, package) {
        (Service::Http, _) => vec![(request.verb, url.clone())],
        (Service::GitFetch, _) => vec![("GET", url.join("info/refs")), ("POST", url.join("git-upload-pack"))],
        (Service::GitPush, _) => vec![("GET", url.join("info/refs")), ("POST", url.join("git-receive-pack"))],
        (Service::Graphql | Service::Mcp | Service::A2a, _) if url.path.is_empty() => {
            vec![("POST", url.join(""))]
        }
        (Service::Graphql | Service::Mcp | Service::A2a, _) => vec![("POST", url.clone())],
        (Service::Model, _) => {
            let base = if url.path.is_empty() { url.join("v1") } else { url.clone() };
            let main = ModelEndpoint::ALL.iter().filter(|endpoint| endpoint.is_main);
            main.map(|endpoint| ("POST", base.join(&endpoint.path.join("/")))).collect()
        }
        (Service::S3, _) => {
            let object = request.name.as_ref().map_or(vec![path::Segment::AnyDepth], |name| name.0.clone());
            let (method, names) = match request.verb {
                "list" => ("GET", 1),
                "write" => ("PUT", usize::MAX),
                "delete" => ("DELETE", usize::MAX),
                _ => ("GET", usize::MAX),
            };
            vec![(method, Url { path: object.into_iter().take(names).collect(), ..url.clone() })]
        }
        (Service::Registry(kind), Some(package)) if kind.row().keeps_files_under_name => {
            vec![("GET", url.join(package).join("**"))]
        }
        (Service::Registry(_), _) => vec![("GET", url.join("**"))],
    }
}

/// Returns the other URLs by which a rule may name the model API at `url`. An `allow` may leave out the
/// version. Servers serve one model under several versions and under none, so a `deny` covers them all.
fn other_versions(url: &Url, effect: Effect) -> Vec<Url> {
    let bare = without_version(url);
    if effect == Effect::Allow {
        return if without_version(&bare) == bare { vec![bare] } else { Vec::new() };
    }
    let mut others = Vec::from(MODEL_API_VERSIONS.map(|version| bare.join(version)));
    others.push(bare);
    others
}

fn without_version(url: &Url) -> Url {
    let mut bare = url.clone();
    bare.path.pop_if(|last| last.literal().is_some_and(|last| MODEL_API_VERSIONS.contains(&last)));
    bare
}

fn asks_for_ambiguous_resource(verb: &str, name: Option<&Name>) -> bool {
    verb == "resource" && name.is_some_and(Name::is_ambiguous_resource)
}

/// Whether `name` matches `pattern`. Unless the match must be sure, case and the host of a `file:` URI are
/// ignored, and a resource covers what is under it.
fn name_matches(pattern: &Name, name: &Name, verb: &str, surely: bool) -> bool {
    if surely {
        return url::path_covers(&pattern.0, &name.0);
    }
    let mut wide = url::lowercase(&pattern.0);
    if verb == "resource" {
        wide.push(path::Segment::AnyDepth);
    }
    let name = url::lowercase(&name.0);
    let mut hostless = name.clone();
    if let [scheme, _, host, ..] = hostless.as_mut_slice()
        && scheme.literal() == Some("file:")
    {
        *host = path::Segment::Name(Glob(vec![String::new()]));
    }
    url::path_covers(&wide, &name) || url::path_covers(&wide, &hostless)
}

/// A request's phrase spells a list by giving its attribute once for each entry. Only JSON has lists, so any
/// other attribute that is repeated is in doubt.
fn given_values(values: &[(Vec<String>, Value)], path: &[String]) -> Option<Vec<Value>> {
    let given =
        Vec::from_iter(values.iter().filter(|(given, _)| given == path).map(|(_, value)| value.clone()));
    match given.len() {
        0 => None,
        2.. if !matches!(path.first()?.as_str(), "args" | "body") => Some(Vec::new()),
        _ => Some(given),
    }
}

/// Returns true for what always holds, false for what never does, and `None` for what only sometimes does.
fn known_if_uniform(always: bool, ever: bool) -> Option<bool> {
    (always || !ever).then_some(always)
}

/// Whether a rule's targets match, where the second argument of `matches` asks for a sure match. Doubt goes
/// against the request, so a pattern that would let it pass must match surely.
fn targets_match<T>(
    targets: &Targets<T>,
    allows: bool,
    matches: impl Fn(&T, bool) -> Option<bool>,
) -> Option<bool> {
    let any = |list: &[T], surely| any_holds(list.iter().map(|pattern| matches(pattern, surely)));
    all_hold([any(&targets.list, allows), any(&targets.except, !allows).map(|excepted| !excepted)])
}

/// Looks up an attribute of `request`, with the result that [`AttributeLookup`] describes.
fn attribute(request: &WebRequest, verb: &str, url: &Url, path: &[String]) -> Option<Vec<Value>> {
    // Many servers merge the query and the body, so a key that is in both counts as given twice.
    let is_given_in = |root: &str| {
        let is_alike = |given: &[String]| matches!((given, path), ([first, a, ..], [_, b, ..]) if first == root && a.eq_ignore_ascii_case(b));
        request.values.iter().any(|(given, _)| is_alike(given))
    };
    if matches!(path.first()?.as_str(), "query" | "body") && is_given_in("query") && is_given_in("body") {
        return Some(Vec::new());
    }
    let plain = |segments: &[path::Segment]| {
        Some(segments.iter().map(path::Segment::literal).collect::<Option<Vec<_>>>()?.join("/"))
    };
    let text = match path.first()?.as_str() {
        "method" => verb.to_owned(),
        "host" => url.endpoint.host.to_string(),
        "path" => format!("/{}", plain(&url.path)?),
        "ref" | "field" | "package" | "model" => plain(&request.name.as_ref()?.0)?,
        _ => return given_values(&request.values, path),
    };
    Some(vec![Value::String(text)])
}

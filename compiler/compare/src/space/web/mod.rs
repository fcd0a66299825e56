//! Builds the spaces of inspected requests, each under the `http` and `connect` rules above it.
//!
//! A request such as a `git push` is several HTTP requests, its steps, and an `http` rule can match any of
//! them.

mod patterns;

use std::collections::HashMap;

use aee_lang::{
    Glob, Kind, Name, Places, Policy, Protocol, Request, Route, Rule, SecretSource, Segment, Service,
    StdioRequest, Targets, Url, Web, WebRequest,
};

use self::patterns::{HttpStep, RequestShape};
use super::condition::{self, ConditionContext};
use super::{Clause, ClauseRole, PolicyPair, RequestSpace, SpaceKind, network, not_excepted, roles};
use crate::logic::{
    Assignment, Atom, Budget, BudgetExhausted, Formula, NEWEST, RequestPart, all, any, atom, flag, names_in,
};

const MCP_KINDS: [&str; 4] = ["tool", "resource", "prompt", "sampling"];

pub fn spaces<'a>(
    pair: &PolicyPair<'a>,
    budget: &mut Budget,
) -> Result<Vec<RequestSpace<'a>>, BudgetExhausted> {
    let mut shapes = Vec::new();
    for rule in pair.policies.iter().flat_map(|policy| &policy.rules) {
        let (service, is_stdio, has_files) = match &rule.kind {
            Kind::Web(web) => (web.service, false, !web.files.is_empty()),
            Kind::Stdio(..) => (Service::Mcp, true, false),
            Kind::Route(_) => (Service::Model, false, false),
            _ => continue,
        };
        for kind in if service == Service::Mcp { &MCP_KINDS[..] } else { &[""] } {
            let base = RequestShape { service, kind, is_stdio, is_download_host: false };
            for shape in
                [base].into_iter().chain(has_files.then_some(RequestShape { is_download_host: true, ..base }))
            {
                if !shapes.contains(&shape) {
                    shapes.push(shape);
                }
            }
        }
    }
    shapes.sort_by_key(|shape| (shape.is_download_host, shape.service != Service::Http));

    let mut spaces = Vec::new();
    for shape in shapes {
        for steps in shape.variants().into_iter().chain(shape.beside().into_iter().map(|step| vec![step])) {
            let (space, has_http) = space(pair, shape, &steps, budget)?;
            spaces.push(space);
            // The variants differ only in what an `http` rule sees.
            if !has_http {
                break;
            }
        }
    }
    Ok(spaces)
}

/// Builds the space for one way to make a request. Also returns whether any `http` rule above bears on it.
fn space<'a>(
    pair: &PolicyPair<'a>,
    shape: RequestShape,
    steps: &[HttpStep],
    budget: &mut Budget,
) -> Result<(RequestSpace<'a>, bool), BudgetExhausted> {
    let places = pair.places;
    let mut has_http = false;
    let builder = |policy, step| ClauseBuilder { policy, places, shape, step };
    let service_sides =
        steps.iter().map(|step| pair.sides(budget, |policy| builder(policy, *step).service_clauses()));
    let mut sides = service_sides.collect::<Result<Vec<_>, _>>()?;
    let is_near = |key: &str| {
        let mut near = sides.iter().flatten().flat_map(|side| side.overlapping(key, ""));
        !shape.is_stdio && near.any(|clause| clause.role != ClauseRole::Divert)
    };
    let above = steps
        .iter()
        .flat_map(|step| pair.policies.map(|policy| builder(policy, *step).clauses_above(&is_near)));
    let above: Vec<_> = above.collect();
    for (side, clauses) in sides.iter_mut().flatten().zip(above) {
        has_http |= clauses.iter().any(|clause| matches!(clause.rule.kind, Kind::Web(_)));
        side.add(clauses.into_iter().map(|clause| Clause { is_above: true, ..clause }), budget)?;
    }
    let first = steps.first().copied().unwrap_or(HttpStep::BARE);
    let spell = Box::new(move |assignment: &Assignment, clause: &Clause<'_>| {
        spell(shape, first, assignment, clause, places)
    });
    let kind = match (first.is_beside, shape.is_download_host) {
        (true, _) => SpaceKind::Beside,
        (_, true) => SpaceKind::Downloads,
        _ => SpaceKind::Requests,
    };
    Ok((RequestSpace { steps: sides, domain: shape.domain(), spell, kind }, has_http))
}

fn spell(
    shape: RequestShape,
    step: HttpStep,
    assignment: &Assignment,
    clause: &Clause<'_>,
    places: &Places,
) -> Vec<String> {
    let suffix =
        if step.is_beside { &step.tail_for(assignment.text(&RequestPart::Name)) } else { step.suffix };
    let path = names_in(&format!("{}{suffix}", assignment.text(&RequestPart::Path)));
    let url = Url {
        secure: assignment.number(&RequestPart::Secure) == 1,
        endpoint: network::endpoint(assignment),
        path,
    };
    let chosen = shape.verbs().get(assignment.number(&RequestPart::Verb) as usize).copied();
    let verb = chosen.unwrap_or(shape.kind);
    let service = shape.service;
    if shape.is_download_host {
        return vec![format!("{} files {url}", service.action())];
    } else if step.is_beside {
        return vec![format!("http {} {url}, for `{}`,", step.method, service.action())];
    }
    let name = shape.has_names().then(|| Name(names_in(assignment.text(&RequestPart::Name))));
    let values = condition::values(assignment, places);
    let phrase = |(name, values)| match shape.is_stdio {
        true => StdioRequest { server: clause.key.trim_end_matches('/').to_owned(), verb, name, values }
            .to_string(),
        false => network::phrase_with_program(
            Request::Web(WebRequest { service, verb, url: url.clone(), name, values }),
            assignment,
        ),
    };
    let mut phrases = Vec::from([(name.clone(), values), (name, Vec::new()), (None, Vec::new())].map(phrase));
    phrases.dedup();
    phrases
}

fn sources_of<'a, 'name>(
    names: impl IntoIterator<Item = &'name String>,
    secrets: &HashMap<&String, &'a [SecretSource]>,
) -> Vec<&'a [SecretSource]> {
    names.into_iter().filter_map(|name| secrets.get(name).copied()).collect()
}

/// Returns a copy of the clause for each secret that its rule sends, or else the clause itself.
fn for_each_secret<'a>(clause: Clause<'a>, sent: &[&'a [SecretSource]]) -> Vec<Clause<'a>> {
    if sent.is_empty() {
        return vec![clause];
    }
    sent.iter().map(|sources| Clause { secret: Some(sources), ..clause.clone() }).collect()
}

/// Builds one policy's clauses for one step of a request.
#[derive(Clone, Copy)]
struct ClauseBuilder<'a> {
    policy: &'a Policy,
    places: &'a Places,
    shape: RequestShape,
    step: HttpStep,
}

impl<'a> ClauseBuilder<'a> {
    fn secrets(self) -> HashMap<&'a String, &'a [SecretSource]> {
        self.policy.secrets().map(|(_, secret)| (&secret.name, secret.sources.as_slice())).collect()
    }

    /// Returns the clauses of the rules on the shape's own service.
    fn service_clauses(self) -> impl Iterator<Item = Clause<'a>> {
        let secrets = self.secrets();
        roles(self.policy).flat_map(move |(rule, kind, role)| {
            let (clauses, with): (Box<dyn Iterator<Item = _>>, Vec<_>) = match kind {
                Kind::Web(web) if self.applies_to_shape(web, role) && !self.shape.is_stdio => (
                    Box::new(self.named_clauses(rule, web, role, self.urls(web, role))),
                    web.secrets().collect(),
                ),
                Kind::Stdio(servers, web) if self.applies_to_shape(web, role) && self.shape.is_stdio => {
                    let targets =
                        servers.iter().map(|server| (format!("{server}/"), all([]), None)).collect();
                    (Box::new(self.named_clauses(rule, web, role, targets)), Vec::new())
                }
                Kind::Route(route) if self.shape.service == Service::Model => {
                    (Box::new(self.route(rule, route).into_iter()), route.with.iter().collect())
                }
                _ => (Box::new(std::iter::empty()), Vec::new()),
            };
            let sent = sources_of(with, &secrets);
            clauses.flat_map(move |clause| for_each_secret(clause, &sent))
        })
    }

    fn applies_to_shape(self, web: &Web, role: ClauseRole) -> bool {
        let RequestShape { service, kind, is_download_host, .. } = self.shape;
        web.service == service
            && (kind.is_empty() || web.verbs.is_empty() || web.verbs.contains(&kind))
            && (role == ClauseRole::Grant
                || !(is_download_host
                    || self.step.is_handshake && (web.names.is_some() || web.when.is_some())))
    }

    /// Returns each URL's key, its formula and, unless it is a download host, the URL itself.
    fn urls(self, web: &'a Web, role: ClauseRole) -> Vec<(String, Formula, Option<&'a Url>)> {
        let grants = role == ClauseRole::Grant;
        if self.shape.is_download_host {
            let each = web.files.iter();
            return each
                .map(|url| (patterns::key(url), HttpStep::BARE.url(&RequestPart::Path, url, true), None))
                .collect();
        }
        let spellings = self.shape.spellings(grants);
        let spared: Vec<_> =
            spellings.iter().map(|how| not_excepted(&web.urls, |url| how.url(url, !grants))).collect();
        let target = |url: &'a Url| {
            let each = spellings
                .iter()
                .zip(&spared)
                .map(|(how, spared)| all([how.url(url, grants), spared.clone()]));
            (self.shape.key(url), any(each), Some(url))
        };
        web.urls.list.iter().chain(web.beneath.iter().filter(|_| !grants)).map(target).collect()
    }

    /// Returns a clause for each pair of a target and a name.
    fn named_clauses(
        self,
        rule: &'a Rule,
        web: &'a Web,
        role: ClauseRole,
        targets: Vec<(String, Formula, Option<&'a Url>)>,
    ) -> impl Iterator<Item = Clause<'a>> {
        let shape = self.shape;
        let grants = role == ClauseRole::Grant;
        let names = web.names.as_ref().filter(|_| !self.step.is_handshake);
        let pinned = web.locked.iter().map(|path| flag(RequestPart::Pinned(path.to_string()), true));
        let rest = all([
            shape.verb(&web.verbs, grants),
            network::program_matches(rule),
            all(names.map(|names| not_excepted(names, |name| shape.name(&RequestPart::Name, name, !grants)))),
            if web.locked.is_empty() { all([]) } else { any(pinned) },
            all(web
                .older
                .filter(|_| grants)
                .map(|age| atom(RequestPart::Freshness, Atom::Between(0, NEWEST - age.as_millis() as i128)))),
            if self.step.is_handshake { all([]) } else { self.when(web, grants, HttpStep::BARE) },
        ]);
        let names: Vec<_> = names.map_or(vec![None], |names| names.list.iter().map(Some).collect());
        let first = if shape.is_download_host { web.urls.list.len() } else { 0 };
        (first..).zip(targets).flat_map(move |(target, (key, place, url))| {
            let rest = rest.clone();
            names.clone().into_iter().enumerate().map(move |(position, name)| {
                let parts =
                    [RequestPart::Name].into_iter().chain(web.transitive.then_some(RequestPart::NeededBy));
                let named = all(name.map(|name| any(parts.map(|part| shape.name(&part, name, grants)))));
                let name = name.filter(|_| !web.transitive);
                let clause =
                    Clause::new(rule, role, target, key.clone(), all([named, place.clone(), rest.clone()]));
                let implies =
                    url.filter(|_| shape.service.is_registry()).map(|url| shape.downloads(url, name));
                let name = name.map(|name| shape.start_of(name)).unwrap_or_default();
                Clause { target: (target, position), name, implies, ..clause }
            })
        })
    }

    /// Returns the formula of the rule's `when`. A grant needs it to be true, and a restriction applies
    /// unless it is false.
    fn when(self, web: &Web, grants: bool, step: HttpStep) -> Formula {
        let method = |accepts: &dyn Fn(&str) -> bool| step.method(accepts);
        let path = |glob: &Glob| step.path_like(&self.shape.sent_path(), glob);
        let context = ConditionContext { places: self.places, method: &method, path: &path };
        all(web.when.iter().map(|test| {
            if grants { context.evaluates_to(test, true) } else { !context.evaluates_to(test, false) }
        }))
    }

    /// A route grants requests to its endpoint, and diverts those for its models.
    fn route(self, rule: &'a Rule, route: &Route) -> [Clause<'a>; 2] {
        let among = |part: &RequestPart, models: &Targets<Name>| {
            let listed = any(models.list.iter().map(|name| self.shape.name(part, name, false)));
            all([listed, not_excepted(models, |name| self.shape.name(part, name, true))])
        };
        let renamed = route.model.as_ref().map(|model| Name(vec![Segment::Name(Glob(vec![model.clone()]))]));
        let sent = all([
            flag(RequestPart::Routed, true),
            HttpStep::BARE.url(&RequestPart::Path, &route.to, true),
            among(&RequestPart::RequestedModel, &route.models),
            renamed.map_or_else(
                || among(&RequestPart::Name, &route.models),
                |name| self.shape.name(&RequestPart::Name, &name, true),
            ),
        ]);
        let asked = all([flag(RequestPart::Routed, false), among(&RequestPart::Name, &route.models)]);
        [
            Clause::new(rule, ClauseRole::Grant, 0, self.shape.key(&route.to), sent),
            Clause::new(rule, ClauseRole::Divert, 1, String::new(), asked),
        ]
    }

    /// Returns the clauses of the `connect` and `http` rules whose keys are `wanted`.
    fn clauses_above(self, wanted: &dyn Fn(&str) -> bool) -> Vec<Clause<'a>> {
        let mut clauses = network::clauses(self.policy, Protocol::Tcp, wanted);
        let part = self.shape.sent_path();
        let secrets = self.secrets();
        for (rule, kind, role) in roles(self.policy).filter(|_| self.shape.service != Service::Http) {
            let Kind::Web(web) = kind else { continue };
            let grants = role == ClauseRole::Grant;
            if web.service != Service::Http || !patterns::names_method(&web.verbs, self.step.method, grants) {
                continue;
            }
            let sent = sources_of(web.secrets(), &secrets);
            let rest = std::cell::LazyCell::new(|| {
                let spared = not_excepted(&web.urls, |url| self.step.url(&part, url, !grants));
                all([spared, network::program_matches(rule), self.when(web, grants, self.step)])
            });
            let keyed =
                web.urls.list.iter().enumerate().map(|(target, url)| (target, url, patterns::key(url)));
            clauses.extend(keyed.filter(|(.., key)| wanted(key)).flat_map(|(target, url, key)| {
                let formula = all([self.step.url(&part, url, grants), rest.clone()]);
                for_each_secret(Clause::new(rule, role, target, key, formula), &sent)
            }));
        }
        clauses
    }
}

//! Inspected requests, each under the `http` and `connect` rules above it.

mod patterns;

use std::collections::HashMap;

use aee_lang::{
    Glob, Kind, Name, Places, Policy, Protocol, Request, Route, Rule, SecretSource, Segment, Service,
    StdioRequest, Targets, Url, Web, WebRequest,
};

use self::patterns::{Shape, Step};
use super::condition::{self, Context};
use super::{Clause, Pair, Role, Space, Subject, network, roles, unless};
use crate::logic::{Budget, Exhausted, Formula, Model, Part, all, any, flag, names_in};

const MCP_KINDS: [&str; 4] = ["tool", "resource", "prompt", "sampling"];

pub fn spaces<'a>(pair: &Pair<'a>, budget: &mut Budget) -> Result<Vec<Space<'a>>, Exhausted> {
    let mut shapes = Vec::new();
    for rule in pair.policies.iter().flat_map(|policy| &policy.rules) {
        let (service, is_stdio, has_files) = match &rule.kind {
            Kind::Web(web) => (web.service, false, !web.files.is_empty()),
            Kind::Stdio(..) => (Service::Mcp, true, false),
            Kind::Route(_) => (Service::Model, false, false),
            _ => continue,
        };
        for kind in if service == Service::Mcp { &MCP_KINDS[..] } else { &[""] } {
            let own = Shape { service, kind, is_stdio, is_of_downloads: false };
            for shape in [own].into_iter().chain(has_files.then_some(Shape { is_of_downloads: true, ..own }))
            {
                shapes.extend((!shapes.contains(&shape)).then_some(shape));
            }
        }
    }
    shapes.sort_by_key(|shape| (shape.is_of_downloads, shape.service != Service::Http));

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

fn space<'a>(
    pair: &Pair<'a>,
    shape: Shape,
    steps: &[Step],
    budget: &mut Budget,
) -> Result<(Space<'a>, bool), Exhausted> {
    let (places, mut has_http) = (pair.places, false);
    let lower = |policy, step| Lowering { policy, places, shape, step };
    let own = steps.iter().map(|step| pair.sides(budget, |policy| lower(policy, *step).own()));
    let mut sides = own.collect::<Result<Vec<_>, _>>()?;
    let is_near = |key: &str| {
        let mut near = sides.iter().flatten().flat_map(|side| side.near(key, &None));
        !shape.is_stdio && near.any(|clause| clause.role != Role::Divert)
    };
    let above =
        steps.iter().flat_map(|step| pair.policies.map(|policy| lower(policy, *step).above(&is_near)));
    let above: Vec<_> = above.collect();
    for (side, clauses) in sides.iter_mut().flatten().zip(above) {
        has_http |= clauses.iter().any(|clause| matches!(clause.rule.kind, Kind::Web(_)));
        side.add(clauses.into_iter().map(|clause| Clause { is_above: true, ..clause }), budget)?;
    }
    let first = steps.first().copied().unwrap_or(Step::OWN);
    let spell =
        Box::new(move |model: &Model, clause: &Clause<'_>| spell(shape, first, model, clause, places));
    let subject = match (first.is_beside, shape.is_of_downloads) {
        (true, _) => Subject::Beside,
        (_, true) => Subject::Downloads,
        _ => Subject::Requests,
    };
    Ok((Space { steps: sides, domain: shape.domain(), spell, subject }, has_http))
}

fn spell(shape: Shape, step: Step, model: &Model, clause: &Clause<'_>, places: &Places) -> Vec<String> {
    let suffix = if step.is_beside { step.tail } else { step.suffix };
    let path = names_in(&format!("{}{suffix}", model.text(&Part::Path)));
    let url = Url { secure: model.number(&Part::Secure) == 1, endpoint: network::endpoint(model), path };
    let chosen = shape.verbs().get(model.number(&Part::Verb) as usize).copied();
    let (verb, service) = (chosen.unwrap_or(shape.kind), shape.service);
    if shape.is_of_downloads {
        return vec![format!("{} files {url}", service.action())];
    } else if step.is_beside {
        return vec![format!("http {} {url}, for `{}`,", step.method, service.action())];
    }
    let name = shape.has_names().then(|| Name(names_in(model.text(&Part::Name))));
    let values = condition::values(model, places);
    let phrase = |(name, values)| match shape.is_stdio {
        true => StdioRequest { server: clause.key.trim_end_matches('/').to_owned(), verb, name, values }
            .to_string(),
        false => network::made_by(
            Request::Web(WebRequest { service, verb, url: url.clone(), name, values }),
            model,
        ),
    };
    let mut phrases = Vec::from([(name.clone(), values), (name, Vec::new()), (None, Vec::new())].map(phrase));
    phrases.dedup();
    phrases
}

/// One policy's rules, as they bear on one step of a request.
#[derive(Clone, Copy)]
struct Lowering<'a> {
    policy: &'a Policy,
    places: &'a Places,
    shape: Shape,
    step: Step,
}

impl<'a> Lowering<'a> {
    fn secrets(self) -> HashMap<&'a String, &'a SecretSource> {
        self.policy.secrets().map(|(_, secret)| (&secret.name, &secret.source)).collect()
    }

    fn own(self) -> impl Iterator<Item = Clause<'a>> {
        let secrets = self.secrets();
        roles(self.policy).flat_map(move |(rule, kind, role)| {
            let (clauses, with): (Box<dyn Iterator<Item = _>>, _) = match kind {
                Kind::Web(web) if self.is_own(web, role) && !self.shape.is_stdio => {
                    (Box::new(self.by_name(rule, web, role, self.urls(web, role))), &web.with)
                }
                Kind::Stdio(servers, web) if self.is_own(web, role) && self.shape.is_stdio => {
                    let targets =
                        servers.iter().map(|server| (format!("{server}/"), all([]), None)).collect();
                    (Box::new(self.by_name(rule, web, role, targets)), &None)
                }
                Kind::Route(route) if self.shape.service == Service::Model => {
                    (Box::new(self.route(rule, route).into_iter()), &route.with)
                }
                _ => (Box::new(std::iter::empty()), &None),
            };
            let secret = with.as_ref().and_then(|name| secrets.get(name).copied());
            clauses.map(move |clause| Clause { secret, ..clause })
        })
    }

    fn is_own(self, web: &Web, role: Role) -> bool {
        let Shape { service, kind, is_of_downloads, .. } = self.shape;
        web.service == service
            && (kind.is_empty() || web.verbs.is_empty() || web.verbs.contains(&kind))
            && (role == Role::Grant
                || !(is_of_downloads
                    || self.step.is_handshake && (web.names.is_some() || web.when.is_some())))
    }

    /// Each URL's key, its formula, and itself.
    fn urls(self, web: &'a Web, role: Role) -> Vec<(String, Formula, Option<&'a Url>)> {
        let grants = role == Role::Grant;
        if self.shape.is_of_downloads {
            let each = web.files.iter();
            return each
                .map(|url| (patterns::key(url), Step::OWN.url(&Part::Path, url, true), None))
                .collect();
        }
        let spellings = self.shape.spellings(grants);
        let spared: Vec<_> =
            spellings.iter().map(|how| unless(&web.urls, |url| how.url(url, !grants))).collect();
        let target = |url: &'a Url| {
            let each = spellings
                .iter()
                .zip(&spared)
                .map(|(how, spared)| all([how.url(url, grants), spared.clone()]));
            (self.shape.key(url), any(each), Some(url))
        };
        web.urls.list.iter().chain(web.beneath.iter().filter(|_| !grants)).map(target).collect()
    }

    /// A clause for each target and each name.
    fn by_name(
        self,
        rule: &'a Rule,
        web: &'a Web,
        role: Role,
        targets: Vec<(String, Formula, Option<&'a Url>)>,
    ) -> impl Iterator<Item = Clause<'a>> {
        let (shape, grants) = (self.shape, role == Role::Grant);
        let names = web.names.as_ref().filter(|_| !self.step.is_handshake);
        let pinned = web.locked.iter().map(|path| flag(Part::Pinned(path.to_string()), true));
        let rest = all([
            shape.verb(&web.verbs, grants),
            network::by(rule),
            all(names.map(|names| unless(names, |name| shape.name(&Part::Name, name, !grants)))),
            if web.locked.is_empty() { all([]) } else { any(pinned) },
            if self.step.is_handshake { all([]) } else { self.when(web, grants, Step::OWN) },
        ]);
        let names: Vec<_> = names.map_or(vec![None], |names| names.list.iter().map(Some).collect());
        let first = if shape.is_of_downloads { web.urls.list.len() } else { 0 };
        (first..).zip(targets).flat_map(move |(target, (key, place, url))| {
            let rest = rest.clone();
            names.clone().into_iter().enumerate().map(move |(position, name)| {
                let named = all(name.map(|name| shape.name(&Part::Name, name, grants)));
                let clause =
                    Clause::new(rule, role, target, key.clone(), all([named, place.clone(), rest.clone()]));
                let implies =
                    url.filter(|_| shape.service.is_registry()).map(|url| shape.downloads(url, name));
                let name = name.and_then(|name| shape.folded(name));
                Clause { target: (target, position), name, implies, ..clause }
            })
        })
    }

    fn when(self, web: &Web, grants: bool, step: Step) -> Formula {
        let method = |accepts: &dyn Fn(&str) -> bool| step.method(accepts);
        let path = |glob: &Glob| step.path_like(&self.shape.sent_path(), glob);
        let context = Context { places: self.places, method: &method, path: &path };
        all(web
            .when
            .iter()
            .map(|test| if grants { context.is(test, true) } else { !context.is(test, false) }))
    }

    /// A route grants requests to its endpoint, and diverts those for its models.
    fn route(self, rule: &'a Rule, route: &Route) -> [Clause<'a>; 2] {
        let among = |part: &Part, models: &Targets<Name>| {
            let listed = any(models.list.iter().map(|name| self.shape.name(part, name, false)));
            all([listed, unless(models, |name| self.shape.name(part, name, true))])
        };
        let renamed = route.model.as_ref().map(|model| Name(vec![Segment::Name(Glob(vec![model.clone()]))]));
        let sent = all([
            flag(Part::Routed, true),
            Step::OWN.url(&Part::Path, &route.to, true),
            among(&Part::Asked, &route.models),
            renamed.map_or_else(
                || among(&Part::Name, &route.models),
                |name| self.shape.name(&Part::Name, &name, true),
            ),
        ]);
        let asked = all([flag(Part::Routed, false), among(&Part::Name, &route.models)]);
        [
            Clause::new(rule, Role::Grant, 0, self.shape.key(&route.to), sent),
            Clause::new(rule, Role::Divert, 1, String::new(), asked),
        ]
    }

    /// The `connect` and `http` rules whose keys are `wanted`.
    fn above(self, wanted: &dyn Fn(&str) -> bool) -> Vec<Clause<'a>> {
        let (mut clauses, part) =
            (network::clauses(self.policy, Protocol::Tcp, wanted), self.shape.sent_path());
        let secrets = self.secrets();
        for (rule, kind, role) in roles(self.policy).filter(|_| self.shape.service != Service::Http) {
            let Kind::Web(web) = kind else { continue };
            let grants = role == Role::Grant;
            if web.service != Service::Http || !patterns::names_method(&web.verbs, self.step.method, grants) {
                continue;
            }
            let secret = web.with.as_ref().and_then(|name| secrets.get(name).copied());
            let rest = std::cell::LazyCell::new(|| {
                let spared = unless(&web.urls, |url| self.step.url(&part, url, !grants));
                all([spared, network::by(rule), self.when(web, grants, self.step)])
            });
            let keyed =
                web.urls.list.iter().enumerate().map(|(target, url)| (target, url, patterns::key(url)));
            clauses.extend(keyed.filter(|(.., key)| wanted(key)).map(|(target, url, key)| {
                let formula = all([self.step.url(&part, url, grants), rest.clone()]);
                Clause { secret, ..Clause::new(rule, role, target, key, formula) }
            }));
        }
        clauses
    }
}

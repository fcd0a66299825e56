//! The reference evaluator: what a policy means.
//!
//! Written to be read, not to be fast. Every backend is tested against it and
//! shares no matching code with it. Paths are judged as text; links are the
//! launcher's business.

mod connect;
mod web;

use std::collections::BTreeSet;

pub(crate) use self::web::http_requests;
use crate::endpoint::Ports;
use crate::index::{self, IndexKey, RuleIndex, UrlIndex};
use crate::path::{self, Anchor, PathPattern};
use crate::places::Places;
use crate::policy::{Condition, Effect, FileAction, Gpu, Kind, Policy, Request, Rule, gpu_covers};
use crate::syscalls::{MAX_ARGUMENTS, Syscall};
use crate::web::Service;

/// The number of components in `/dev/NAME`. A grant must match at least this deep to reach a device.
const DEVICE_DEPTH: usize = 2;

#[derive(Clone, Debug)]
pub struct Decision<'a> {
    pub effect: Effect,
    /// The deciding rules. None for a denial by default; a `private` or `cache` where one hides the path.
    pub rules: Vec<&'a Rule>,
    /// The request leaves a part out, and some values of that part may be allowed. `effect` is then `Deny`.
    pub varies: bool,
}

impl<'a> Decision<'a> {
    /// It is allowed once it has been approved. `rules` are then the `ask` rules.
    pub fn asks(&self) -> bool {
        self.effect == Effect::Allow && self.rules.iter().any(|rule| rule.asks && rule.effect == Effect::Deny)
    }

    pub fn verdict(&self) -> &'static str {
        self.effect.verdict(self.asks())
    }

    fn from_rules(rules: impl IntoIterator<Item = &'a Rule>) -> Self {
        let (denies, allows): (Vec<_>, Vec<_>) =
            rules.into_iter().partition(|rule| rule.effect == Effect::Deny);
        if denies.is_empty() && !allows.is_empty() {
            return Self { effect: Effect::Allow, rules: allows, varies: false };
        }
        Self { effect: Effect::Deny, rules: denies, varies: false }
    }

    /// Each rule with whether it applies, or `None` where that depends on a part that was left out.
    fn from_uncertain_rules(rules: Vec<(&'a Rule, Option<bool>)>) -> Self {
        let any = |effect, least| {
            rules
                .iter()
                .any(|(rule, holds)| rule.effect == effect && (*holds == Some(true) || *holds == least))
        };
        let never = any(Effect::Deny, Some(true)) || !any(Effect::Allow, None);
        let always = any(Effect::Allow, Some(true)) && !any(Effect::Deny, None);
        if never || always {
            return Self::from_rules(
                rules.iter().filter(|(_, holds)| *holds == Some(true)).map(|(rule, _)| *rule),
            );
        }
        let rules = rules.iter().filter(|(_, holds)| *holds != Some(false)).map(|(rule, _)| *rule).collect();
        Self { effect: Effect::Deny, rules, varies: true }
    }

    /// One answer for several values of a part that was left out.
    fn merge(each: impl Iterator<Item = Self>) -> Self {
        let merged = each.reduce(|mut all, next| {
            all.varies |= next.varies || all.effect != next.effect;
            all.effect = if all.varies { Effect::Deny } else { all.effect };
            all.rules.extend(next.rules);
            all
        });
        let mut all = merged.unwrap_or_else(|| Self::from_rules([]));
        all.rules.sort_by_key(|rule| (rule.origin.source, rule.origin.span.start));
        all.rules.dedup_by_key(|rule| &rule.origin);
        all
    }
}

pub struct Evaluator<'a> {
    policy: &'a Policy,
    places: Places,
    index: RuleIndex,
    /// Of the `http` rules, and of the other inspected ones.
    urls: [UrlIndex; 2],
    unapproved: Option<Box<Self>>,
    /// Each file that a `locked` names, once, with its first rule.
    lockfiles: Vec<(&'a Rule, &'a PathPattern)>,
}

impl<'a> Evaluator<'a> {
    pub fn new(policy: &'a Policy, places: Places) -> Self {
        let urls = [true, false].map(|http| {
            UrlIndex::new(
                policy,
                |rule| matches!(&rule.kind, Kind::Web(web) if (web.service == Service::Http) == http),
            )
        });
        let unapproved = policy.unapproved.as_ref().map(|policy| Box::new(Self::new(policy, places.clone())));
        let mut seen = BTreeSet::new();
        let lockfiles = policy.rules.iter().flat_map(|rule| {
            let named = if let Kind::Web(web) = &rule.kind { web.locked.as_slice() } else { &[] };
            named.iter().map(move |lockfile| (rule, lockfile))
        });
        let lockfiles = lockfiles.filter(|(_, lockfile)| seen.insert(*lockfile)).collect();
        Self { policy, index: RuleIndex::new(policy, &places), urls, places, unapproved, lockfiles }
    }

    pub fn decide(&self, request: &Request) -> Decision<'a> {
        let decision = self.decide_by(request, None);
        let unapproved = self.unapproved.as_ref().filter(|_| decision.effect == Effect::Allow);
        match unapproved.map(|unapproved| unapproved.decide(request)) {
            Some(if_unapproved) if if_unapproved.varies => if_unapproved,
            Some(if_unapproved) if if_unapproved.effect == Effect::Deny => {
                Decision { effect: Effect::Allow, ..if_unapproved }
            }
            Some(needs_no_approval) => needs_no_approval,
            None => decision,
        }
    }

    fn decide_by(&self, request: &Request, by: Option<&str>) -> Decision<'a> {
        match request {
            Request::By(request, program) => self.decide_by(request, Some(program)),
            Request::Web(request) => self.apply_routes(request, self.decide_web(request, by), by),
            Request::Stdio(request) => self.decide_stdio(request),
            Request::File(action, path) => {
                let each = self
                    .places
                    .paths_of(&path.anchor)
                    .into_iter()
                    .map(|start| self.decide_file(*action, &absolute_path(start, path)));
                Decision::merge(each)
            }
            Request::Env(name) => {
                let rules =
                    self.candidate_rules([IndexKey::Variable(None), IndexKey::Variable(Some(name.clone()))]);
                Decision::from_rules(rules.filter(|rule| match &rule.kind {
                    Kind::Env(names) => names.contains_match(|glob| glob.matches(name)),
                    Kind::Files { paths, .. } => {
                        rule.effect == Effect::Allow && paths.variables().any(|variable| variable == name)
                    }
                    _ => false,
                }))
            }
            Request::Syscall(call, args) => self.decide_syscall(*call, args),
            Request::Connect(protocol, peer, ports) => self.decide_connect(*protocol, peer, *ports, by),
            Request::Gpu(gpu) => self.decide_gpu(gpu),
            Request::Listen(ports) => {
                let listen = |port| {
                    let covers = |rule: &&Rule| matches!(&rule.kind, Kind::Listen(list) if list.contains_match(|p| p.contains(port)));
                    Decision::from_rules(self.candidate_rules([IndexKey::Listen]).filter(covers))
                };
                Decision::merge(
                    representative_ports(*ports, self.candidate_rules([IndexKey::Listen])).map(listen),
                )
            }
        }
    }

    fn candidate_rules<K: IntoIterator<Item = IndexKey>>(
        &self,
        keys: K,
    ) -> impl Iterator<Item = &'a Rule> + use<'a, K> {
        let rules = &self.policy.rules;
        self.index.find(keys).into_iter().filter_map(move |position| rules.get(position))
    }

    /// The deepest level of `path` at which `pattern` matches.
    pub fn depth(&self, pattern: &PathPattern, path: &[String]) -> Option<usize> {
        let from = |start: Vec<String>| {
            Some(start.len() + path::matching_depths(&pattern.segments, path.strip_prefix(&*start)?).pop()?)
        };
        self.places.paths_of(&pattern.anchor).into_iter().filter_map(from).max()
    }

    fn decide_file(&self, asked: FileAction, path: &[String]) -> Decision<'a> {
        let deepest =
            |patterns: &[PathPattern]| patterns.iter().filter_map(|pattern| self.depth(pattern, path)).max();
        let candidates: Vec<_> = self.candidate_rules(index::path_keys(path)).collect();
        // A directory of the sandbox's own hides the host's from every grant above it.
        let private_directory = candidates.iter().filter_map(|rule| match &rule.kind {
            Kind::Directories { paths, .. } => Some((deepest(paths)?, *rule)),
            _ => None,
        });
        let private_directory = private_directory.max_by_key(|(depth, _)| *depth);
        // No grant of /dev or above reaches a device.
        let device_depth = if path.first().is_some_and(|name| name == "dev") { DEVICE_DEPTH } else { 0 };
        let floor = private_directory.map_or(0, |(depth, _)| depth).max(device_depth);
        let reaches = |rule: &Rule| match &rule.kind {
            Kind::Files { paths, .. } => {
                deepest(&paths.list).is_some_and(|depth| depth >= floor || rule.effect == Effect::Deny)
            }
            _ => false,
        };
        let applies = |rule: &&Rule| {
            let Kind::Files { actions, paths } = &rule.kind else { return false };
            let includes =
                |wide, narrow| wide == narrow || (narrow == FileAction::Read && wide != FileAction::Socket);
            let named = actions.iter().any(|&action| match rule.effect {
                Effect::Allow => includes(action, asked),
                Effect::Deny => includes(asked, action),
            });
            named && reaches(rule) && deepest(&paths.except).is_none()
        };
        let mut decision = Decision::from_rules(candidates.iter().copied().filter(applies));
        // A lockfile says what a later run may download, so the sandbox cannot change it.
        let locks = |(_, lockfile): &&(&Rule, &PathPattern)| self.depth(lockfile, path) == Some(path.len());
        if (asked, decision.effect) == (FileAction::Write, Effect::Allow)
            && let Some((rule, _)) = self.lockfiles.iter().find(locks)
        {
            return Decision { effect: Effect::Deny, rules: vec![rule], varies: false };
        }
        if decision.rules.is_empty() && !candidates.iter().any(|rule| reaches(rule)) {
            decision.rules.extend(private_directory.map(|(_, rule)| rule));
        }
        decision
    }

    fn decide_syscall(&self, call: Syscall, args: &[Option<u64>; MAX_ARGUMENTS]) -> Decision<'a> {
        let holds = |rule: &Rule| match &rule.kind {
            Kind::Syscalls { when: Some(condition), .. } => condition_holds(condition, call, args),
            _ => Some(true),
        };
        Decision::from_uncertain_rules(
            self.candidate_rules([IndexKey::Syscall(call.name)]).map(|rule| (rule, holds(rule))).collect(),
        )
    }

    /// Only the host knows which index has which UUID, so a rule on the one may or may not bear on the other.
    fn decide_gpu(&self, asked: &Gpu) -> Decision<'a> {
        let names = |list: &[Gpu]| any_holds(list.iter().map(|gpu| gpu_covers(gpu, asked)));
        let applies = |rule: &Rule| match &rule.kind {
            Kind::Gpu(gpus) => all_hold([names(&gpus.list), names(&gpus.except).map(|named| !named)]),
            _ => Some(false),
        };
        Decision::from_uncertain_rules(
            self.candidate_rules([IndexKey::Gpu]).map(|rule| (rule, applies(rule))).collect(),
        )
    }
}

fn absolute_path(mut path: Vec<String>, request: &PathPattern) -> Vec<String> {
    // `repository` alone asks about git's data, not about replacing the directory.
    if request.anchor == Anchor::Repository && request.segments.is_empty() {
        path.push("objects".to_owned());
    }
    for name in request.segments.iter().filter_map(|segment| segment.literal()) {
        if name == ".." {
            path.pop();
        } else {
            path.push(name.to_owned());
        }
    }
    path
}

/// One port from each stretch of `ports` that `rules` treat alike.
fn representative_ports<'a>(
    ports: Ports,
    rules: impl Iterator<Item = &'a Rule>,
) -> std::collections::btree_set::IntoIter<u16> {
    let ranges = rules.take_while(|_| ports.first != ports.last).flat_map(|rule| match &rule.kind {
        Kind::Connect { endpoints, .. } => {
            endpoints.list.iter().chain(&endpoints.except).map(|e| e.ports).collect()
        }
        Kind::Listen(list) => list.list.iter().chain(&list.except).copied().collect(),
        _ => Vec::new(),
    });
    let starts = ranges.flat_map(|range| [range.first, range.last.saturating_add(1)]).chain([ports.first]);
    starts.filter(|port| ports.contains(*port)).collect::<BTreeSet<_>>().into_iter()
}

/// A three-valued "or", in which `None` is unknown.
fn any_holds(each: impl IntoIterator<Item = Option<bool>>) -> Option<bool> {
    kleene_fold(each, true)
}

/// A three-valued "and", in which `None` is unknown.
fn all_hold(each: impl IntoIterator<Item = Option<bool>>) -> Option<bool> {
    kleene_fold(each, false)
}

/// "Any" if `decisive` is true, and "all" if it is false, where `None` is unknown.
fn kleene_fold(each: impl IntoIterator<Item = Option<bool>>, decisive: bool) -> Option<bool> {
    let each: Vec<_> = each.into_iter().collect();
    if each.contains(&Some(decisive)) { Some(decisive) } else { (!each.contains(&None)).then_some(!decisive) }
}

/// `None` where the answer depends on an argument that was left out.
fn condition_holds(
    condition: &Condition,
    call: Syscall,
    args: &[Option<u64>; MAX_ARGUMENTS],
) -> Option<bool> {
    let each = |conditions: &[Condition], decisive| {
        kleene_fold(conditions.iter().map(|condition| condition_holds(condition, call, args)), decisive)
    };
    match *condition {
        Condition::Any(ref conditions) => each(conditions, true),
        Condition::All(ref conditions) => each(conditions, false),
        Condition::Not(ref inner) => condition_holds(inner, call, args).map(|holds| !holds),
        Condition::Test { arg, mask, operator, value } => {
            let width = if call.is_wide(arg) { u64::MAX } else { u32::MAX.into() };
            let left = (*args.get(usize::from(arg))?)? & mask & width;
            let right = value & width;
            Some(operator.holds(&left, &right))
        }
    }
}

/// Programs are judged as text: a bare name stands for any absolute path that ends in it.
fn matches_program(rule: &Rule, by: Option<&str>) -> Option<bool> {
    let ends = |path: &str, name: &str| path.starts_with('/') && path.rsplit('/').next() == Some(name);
    let same = |a: &str, b: &str| a == b || ends(a, b) || ends(b, a);
    if rule.by.is_empty() { Some(true) } else { by.map(|by| rule.by.iter().any(|program| same(program, by))) }
}

//! The reference evaluator, which defines what a policy means.
//!
//! It is written to be read, not to be fast. Every backend is tested against it and shares no matching code
//! with it. Paths are compared as text, and links are left to the shim.
//!
//! A request may leave a part out, such as a port or an argument. Whether a rule applies is therefore an
//! `Option<bool>`, in which `None` means that it depends on the missing part.

mod connect;
mod web;

use std::collections::{BTreeSet, HashMap};

pub(crate) use self::web::http_requests;
use crate::endpoint::Ports;
use crate::index::{self, IndexKey, RuleIndex, UrlIndex};
use crate::path::{self, Anchor, PathPattern};
use crate::places::Places;
use crate::policy::{Condition, Effect, FileAction, Gpu, Kind, Policy, Request, Rule, gpu_covers};
use crate::rules_on_url::RulesOnUrl;
use crate::syscalls::{MAX_ARGUMENTS, Syscall};
use crate::web::Service;

/// The number of components in `/dev/NAME`. A grant must match at least this deep to reach a device.
const DEVICE_DEPTH: usize = 2;

/// The evaluator's answer to a request, with the rules behind it.
#[derive(Clone, Debug)]
pub struct Decision<'a> {
    pub effect: Effect,
    /// The rules that decided. For a denial by default this is empty, or holds the `private` or `cache` that
    /// hides the path.
    pub rules: Vec<&'a Rule>,
    /// The request leaves a part out, and some values of that part may be allowed. `effect` is then `Deny`.
    pub varies: bool,
}

impl<'a> Decision<'a> {
    /// Whether the request is allowed only once it has been approved. `rules` are then the `ask` rules.
    pub fn asks(&self) -> bool {
        self.effect == Effect::Allow && self.rules.iter().any(|rule| rule.asks && rule.effect == Effect::Deny)
    }

    /// Returns `allow`, `ask` or `deny`.
    pub fn verdict(&self) -> &'static str {
        self.effect.verdict(self.asks())
    }

    /// Decides from the rules that apply. A `deny` beats an `allow`, and with no rule the request is denied.
    fn from_rules(rules: impl IntoIterator<Item = &'a Rule>) -> Self {
        let (denies, allows): (Vec<_>, Vec<_>) =
            rules.into_iter().partition(|rule| rule.effect == Effect::Deny);
        if denies.is_empty() && !allows.is_empty() {
            return Self { effect: Effect::Allow, rules: allows, varies: false };
        }
        Self { effect: Effect::Deny, rules: denies, varies: false }
    }

    /// Decides from rules that are each paired with whether they apply. `None` means that this depends on a
    /// part that the request left out.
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

    /// Combines the decisions for several values of a part that was left out. If they differ, the result
    /// varies.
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

/// Decides requests against one policy.
pub struct Evaluator<'a> {
    policy: &'a Policy,
    places: Places,
    index: RuleIndex,
    /// The index of the `http` rules, followed by the index of the other inspected rules.
    urls: [UrlIndex; 2],
    /// The rules on each server that `aee-shim mcp` runs.
    servers: HashMap<&'a str, RulesOnUrl>,
    /// The evaluator of the same policy with each `ask` turned into a `deny`.
    unapproved: Option<Box<Self>>,
    /// Each distinct file that a `locked` names, with the first rule that names it.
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
        let mut servers = HashMap::<_, RulesOnUrl>::new();
        for (position, rule) in policy.rules.iter().enumerate() {
            let Kind::Stdio(names, _) = &rule.kind else { continue };
            for name in names {
                servers.entry(name.as_str()).or_default().add(position, rule);
            }
        }
        let mut seen = BTreeSet::new();
        let lockfiles =
            policy.rules.iter().flat_map(|rule| rule.locked().iter().map(move |lockfile| (rule, lockfile)));
        let lockfiles = lockfiles.filter(|(_, lockfile)| seen.insert(*lockfile)).collect();
        Self { policy, index: RuleIndex::new(policy, &places), urls, servers, places, unapproved, lockfiles }
    }

    /// Decides a request, including whether it must wait for approval.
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

    /// Decides a request that the program `by` makes, and treats each `ask` as an `allow`.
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
            Request::Sign(asked) => {
                let asked = asked.identity(&self.places);
                Decision::from_rules(self.candidate_rules([IndexKey::Signing]).filter(|rule| {
                    matches!(&rule.kind, Kind::Signing(keys) if keys.iter().any(|key| key.identity(&self.places) == asked))
                }))
            }
            Request::Command(line) => {
                let rules = self.candidate_rules([IndexKey::Command]).filter(|rule| {
                    matches!(&rule.kind, Kind::Commands(all) if all.contains_match(|one| one.matches(line)))
                });
                // Rules on commands only narrow what `exec` grants, so one that none names is allowed.
                match Decision::from_rules(rules) {
                    unnamed if unnamed.rules.is_empty() => Decision { effect: Effect::Allow, ..unnamed },
                    named => named,
                }
            }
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

    /// Returns the largest number of leading components of `path` that `pattern` matches.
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
        // A `private` or `cache` directory hides the host's directory from every grant above it.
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
            // `write` and `exec` include `read`. So allowing either allows reading, and denying `read` denies
            // both.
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

    /// Only the host knows which index has which UUID, so a rule that names an index may or may not apply to
    /// a request that names a UUID, and the reverse.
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

/// Appends the request's components to `path`, which is where its anchor lies, and resolves `..` as text.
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

/// Returns one port from each part of the range `ports` that `rules` treat alike.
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

/// Returns `decisive` if any value is `decisive`, else `None` if any is unknown, and else the opposite. This
/// is a three-valued "or" for true, and a three-valued "and" for false.
fn kleene_fold(each: impl IntoIterator<Item = Option<bool>>, decisive: bool) -> Option<bool> {
    let each: Vec<_> = each.into_iter().collect();
    if each.contains(&Some(decisive)) { Some(decisive) } else { (!each.contains(&None)).then_some(!decisive) }
}

/// Evaluates a system call's condition. Returns `None` if the answer depends on an argument that was left
/// out.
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

/// Whether the rule's `by` list takes in the program that makes the request. Programs are compared as text,
/// and a bare name matches any absolute path that ends in it.
fn matches_program(rule: &Rule, by: Option<&str>) -> Option<bool> {
    let ends = |path: &str, name: &str| path.starts_with('/') && path.rsplit('/').next() == Some(name);
    let same = |a: &str, b: &str| a == b || ends(a, b) || ends(b, a);
    if rule.by.is_empty() { Some(true) } else { by.map(|by| rule.by.iter().any(|program| same(program, by))) }
}

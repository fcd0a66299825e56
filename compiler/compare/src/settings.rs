//! Compares what is not a request: limits, where secrets come from, and what outlasts a run.
//!
//! These are compared directly or through the evaluator, and need no search.

use aee_lang::{AWS_DIRECTORY, AWS_VARIABLES};
use std::collections::HashSet;
use std::mem::discriminant;

use aee_lang::{
    Anchor, Effect, Evaluator, FileAction, Glob, Kind, Limit, PathPattern, Places, Policy, Request, Rule,
    SecretSource, Service, StandIn,
};

use crate::{Widening, WideningKind};

/// Returns the widenings of settings. In each pair, the narrower policy's item is first.
pub fn widenings<'a>(
    [narrow, wide]: [&'a Policy; 2],
    evaluators @ [before, after]: &[Evaluator<'a>; 2],
    places: &Places,
) -> Vec<Widening<'a>> {
    let mut widenings = limits(narrow, wide);
    let unknown = wide.secrets().filter(|(_, secret)| {
        let is_known = |source| narrow.secrets().any(|(_, known)| known.sources.contains(source));
        !secret.sources.iter().all(is_known)
    });
    widenings.extend(unknown.map(|(rule, _)| {
        Widening::setting(WideningKind::SecretRead, statement(wide, rule), Some(rule), None)
    }));
    widenings.extend(exposed(narrow, wide, after));
    widenings.extend(crate::redaction::widenings([narrow, wide], after, places));
    widenings.extend(stand_ins([narrow, wide], evaluators));
    widenings.extend(executable(narrow, wide, evaluators));
    widenings.extend(kept(narrow, wide, before, places));
    widenings
}

/// Returns the rule's source text on one line.
fn statement(policy: &Policy, rule: &Rule) -> String {
    policy.text(&rule.origin).split_whitespace().collect::<Vec<_>>().join(" ")
}

fn amount(limit: Limit) -> u128 {
    match limit {
        Limit::Memory(amount)
        | Limit::GpuMemory(amount)
        | Limit::Upload(amount)
        | Limit::Tokens { count: amount, .. } => amount.into(),
        Limit::Cpu(amount) | Limit::Processes(amount) => amount.into(),
        Limit::GpuCompute(amount) => amount.into(),
        Limit::Time(time) => time.as_millis(),
    }
}

/// Returns whether the policy grants anything that `limit` counts. If not, it needs no such limit.
fn can_use(policy: &Policy, limit: Limit) -> bool {
    let mut grants = policy.rules.iter().filter(|rule| rule.effect == Effect::Allow).map(|rule| &rule.kind);
    let is_network = |kind: &Kind| matches!(kind, Kind::Connect { .. } | Kind::Web(_) | Kind::Listen(_));
    let names_a_model = |rule: &Rule| matches!(&rule.kind, Kind::Web(web) if web.service == Service::Model);
    match limit {
        // An API that only a `deny model` names is counted too, where another rule lets requests reach it.
        Limit::Tokens { .. } => policy.rules.iter().any(names_a_model) && grants.any(is_network),
        Limit::GpuMemory(_) | Limit::GpuCompute(_) => grants.any(|kind| match kind {
            Kind::Files { paths, .. } => paths.list.iter().any(may_be_a_gpu),
            _ => matches!(kind, Kind::Gpu(_)),
        }),
        Limit::Upload(_) => grants.any(is_network),
        Limit::Memory(_) | Limit::Cpu(_) | Limit::Processes(_) | Limit::Time(_) => true,
    }
}

/// Returns whether a rule on this path could grant a GPU by its device node. Any device but the everyday ones
/// is taken to be a GPU.
fn may_be_a_gpu(path: &PathPattern) -> bool {
    const EVERYDAY: [&str; 8] = ["full", "null", "pts", "random", "shm", "tty", "urandom", "zero"];
    let (Anchor::Root, [directory, device, ..]) = (&path.anchor, path.segments.as_slice()) else {
        return false;
    };
    directory.literal().is_none_or(|name| name == "dev")
        && device.literal().is_none_or(|name| !EVERYDAY.contains(&name))
}

/// Returns whether all that stays within `limit` also stays within `other`.
fn implies(limit: Limit, other: Limit) -> bool {
    let weight =
        |limit| if let Limit::Tokens { cached_percent, .. } = limit { cached_percent.into() } else { 1 };
    // The second comparison is for a run that uses nothing but cached tokens.
    discriminant(&limit) == discriminant(&other)
        && amount(limit) <= amount(other)
        && amount(limit) * weight(other) <= amount(other) * weight(limit)
}

/// Returns the policy's limits in the order of its text, without those that another makes needless.
fn strictest(policy: &Policy, with_optional: bool) -> Vec<(&Rule, Limit)> {
    let mut strictest = Vec::new();
    for rule in policy.rules.iter().filter(|rule| with_optional || !rule.optional) {
        let Kind::Limit(limit) = rule.kind else { continue };
        if !strictest.iter().any(|(_, known)| implies(*known, limit)) {
            strictest.retain(|(_, known)| !implies(limit, *known));
            strictest.push((rule, limit));
        }
    }
    strictest.sort_by_key(|(rule, _)| (rule.origin.source, rule.origin.span.start));
    strictest
}

/// Finds the limits that the wider policy loosens, drops or makes `optional`.
fn limits<'a>(narrow: &'a Policy, wide: &'a Policy) -> Vec<Widening<'a>> {
    let mut widenings = Vec::new();
    for (kind, with_optional) in [(WideningKind::Limit, true), (WideningKind::Optional, false)] {
        let theirs = strictest(wide, with_optional);
        for (rule, limit) in strictest(narrow, with_optional) {
            let is_alike = |other: &Limit| discriminant(other) == discriminant(&limit);
            let is_reported = |one: &Widening<'_>| matches!(one.narrower, Some(Rule { kind: Kind::Limit(reported), .. }) if is_alike(reported));
            let is_as_strict = theirs.iter().any(|(_, other)| implies(*other, limit));
            if !is_as_strict && can_use(wide, limit) && !widenings.iter().any(is_reported) {
                let wider = strictest(wide, true)
                    .into_iter()
                    .find(|(_, other)| is_alike(other))
                    .map(|(rule, _)| rule);
                let subject = wider.map_or_else(|| statement(narrow, rule), |rule| statement(wide, rule));
                widenings.push(Widening::setting(kind, subject, wider, Some(rule)));
            }
        }
    }
    widenings
}

/// Returns the variables and files whose contents a policy keeps from the sandbox, whatever it grants.
fn hidden(policy: &Policy) -> Vec<(&Rule, Request)> {
    let hidden_by = |rule: &Rule| match &rule.kind {
        Kind::SetEnv { name, .. } | Kind::Directories { variable: Some(name), .. } => {
            vec![Request::Env(name.clone())]
        }
        Kind::Signing(_) => {
            rule.private_key_files().into_iter().map(|file| Request::File(FileAction::Read, file)).collect()
        }
        Kind::Secret(secret) => {
            let of_source = |source: &SecretSource| match source {
                SecretSource::Env(name) => vec![Request::Env(name.clone())],
                SecretSource::File(path) | SecretSource::Field { file: path, .. } => {
                    vec![Request::File(FileAction::Read, path.clone())]
                }
                SecretSource::Aws(_) => {
                    let variables = AWS_VARIABLES.iter().map(|name| Request::Env((*name).to_owned()));
                    variables.chain(crate::requests::parse(&format!("read \"{AWS_DIRECTORY}\""))).collect()
                }
                SecretSource::Command(words) => {
                    let file = |word: &String| {
                        crate::requests::parse(&format!("read \"{}\"", Glob(vec![word.clone()])))
                    };
                    words.iter().skip(1).filter_map(file).collect()
                }
            };
            let mut requests: Vec<_> = secret.sources.iter().flat_map(of_source).collect();
            requests.extend(secret.variable.clone().map(Request::Env));
            requests.dedup();
            requests
        }
        _ => Vec::new(),
    };
    policy
        .rules
        .iter()
        .flat_map(|rule| hidden_by(rule).into_iter().map(move |request| (rule, request)))
        .collect()
}

/// Finds what the narrower policy hides, and the wider one grants and does not hide.
fn exposed<'a>(narrow: &'a Policy, wide: &'a Policy, evaluator: &Evaluator<'a>) -> Vec<Widening<'a>> {
    let still_hidden: HashSet<_> = hidden(wide).iter().map(|(_, request)| request.to_string()).collect();
    let shows = |(rule, request): (&'a Rule, Request)| {
        let subject = request.to_string();
        let decision = evaluator.decide(&request);
        (decision.effect == Effect::Allow && !still_hidden.contains(&subject)).then(|| {
            Widening::setting(WideningKind::Exposed, subject, decision.rules.first().copied(), Some(rule))
        })
    };
    hidden(narrow).into_iter().filter_map(shows).collect()
}

/// Finds the files that a new `instead` reveals. Such a file can be read through the denied ones, even where
/// its own rule denies it.
fn stand_ins<'a>([narrow, wide]: [&'a Policy; 2], [before, after]: &[Evaluator<'a>; 2]) -> Vec<Widening<'a>> {
    let shown = |policy: &'a Policy, evaluator: &Evaluator<'a>| {
        let each = policy.rules.iter().filter_map(|rule| {
            let Some(StandIn::File(path)) = &rule.instead else { return None };
            let request = Request::File(FileAction::Read, path.clone());
            let is_compatible =
                |other: &&Rule| other.effect == Effect::Allow || other.instead == rule.instead;
            evaluator.decide(&request).rules.iter().all(is_compatible).then_some((rule, request))
        });
        each.collect::<Vec<_>>()
    };
    let known = shown(narrow, before);
    let new = shown(wide, after)
        .into_iter()
        .filter(|(_, request)| !known.iter().any(|(_, known_request)| known_request == request));
    new.filter_map(|(rule, request)| {
        let denial = before.decide(&request).rules.into_iter().find(|other| other.effect == Effect::Deny)?;
        Some(Widening::setting(WideningKind::Exposed, request.to_string(), Some(rule), Some(denial)))
    })
    .collect()
}

fn directories(policy: &Policy) -> impl Iterator<Item = (&Rule, &PathPattern)> {
    policy.rules.iter().flat_map(|rule| {
        let paths = if let Kind::Directories { paths, .. } = &rule.kind { paths.as_slice() } else { &[] };
        paths.iter().map(move |path| (rule, path))
    })
}

/// Finds the sandbox's own directories that can run programs only under the wider policy. Such a directory
/// runs programs unless a `deny exec` names it, and a new one is no worse than another that does.
fn executable<'a>(
    narrow: &'a Policy,
    wide: &'a Policy,
    [before, after]: &[Evaluator<'a>; 2],
) -> Vec<Widening<'a>> {
    let denial = |evaluator: &Evaluator<'a>, path: &PathPattern| {
        let forbids = |rule: &&Rule| {
            rule.effect == Effect::Deny
                && matches!(&rule.kind, Kind::Files { actions, .. } if actions.contains(&FileAction::Exec))
        };
        evaluator.decide(&Request::File(FileAction::Exec, path.clone())).rules.into_iter().find(forbids)
    };
    let everywhere = directories(narrow).map(|(_, path)| denial(before, path)).collect::<Option<Vec<_>>>();
    let loosened = |(rule, path): (&'a Rule, &PathPattern)| {
        let lost_denial = denial(before, path).or_else(|| everywhere.as_ref()?.first().copied())?;
        Some(Widening::setting(
            WideningKind::Executable,
            format!("the sandbox's own {path}"),
            Some(rule),
            Some(lost_denial),
        ))
    };
    directories(wide).filter(|(_, path)| denial(after, path).is_none()).filter_map(loosened).collect()
}

/// Finds the new caches. A cache is seen only by later runs in the same workspace, so it adds nothing if the
/// workspace can be written.
fn kept<'a>(
    narrow: &'a Policy,
    wide: &'a Policy,
    evaluator: &Evaluator<'_>,
    places: &Places,
) -> Vec<Widening<'a>> {
    let caches = |policy| {
        directories(policy).filter(|(rule, _)| matches!(rule.kind, Kind::Directories { kept: true, .. }))
    };
    let can_write = |path: &PathPattern| {
        evaluator.decide(&Request::File(FileAction::Write, path.clone())).effect == Effect::Allow
    };
    if can_write(&PathPattern { anchor: Anchor::Workspace, segments: Vec::new() }) {
        return Vec::new();
    }
    let names = |path: &PathPattern| {
        let rest = path.segments.iter().filter_map(|segment| segment.literal().map(str::to_owned));
        places.paths_of(&path.anchor).concat().into_iter().chain(rest).collect::<Vec<_>>()
    };
    let known: HashSet<_> = caches(narrow).map(|(_, path)| names(path)).collect();
    let is_known = |path: Vec<String>| {
        (0..=path.len()).filter_map(|end| path.get(..end)).any(|above| known.contains(above))
    };
    let new = caches(wide).filter(|(_, path)| !can_write(path) && !is_known(names(path)));
    new.map(|(rule, path)| Widening::setting(WideningKind::Kept, format!("cache {path}"), Some(rule), None))
        .collect()
}

//! Finds the mistakes that show only between statements, such as secrets that clash and rules that others
//! make pointless.
//!
//! These checks run on the whole policy, after every `use` has been expanded.

mod agents;
mod labels;
mod logins;

use std::collections::{BTreeMap, HashMap, HashSet};

use self::agents::{route_errors, statements_without_a_model, unknown_servers};
pub use self::labels::{label_mistakes, unknown_label};
use self::logins::{ModuleClashes, refreshes_without_a_rule};
use crate::diagnostic::{Code, Diagnostic};
use crate::eval::http_requests;
use crate::index::UrlIndex;
use crate::path::PathPattern;
use crate::policy::{Effect, Kind, Policy, Protocol, Rule};
use crate::secret::Secret;
use crate::targets::Targets;
use crate::url::{self, Url};
use crate::web::{Name, Service, Web, WebRequest};

/// What a statement puts in a variable.
#[derive(Clone, Copy, PartialEq)]
enum VariableValue<'a> {
    Text(&'a str),
    /// The placeholder of the secret with this name.
    Placeholder(&'a str),
    Directory(&'a PathPattern),
    /// The socket that a `git sign` rule gives the sandbox.
    SigningAgent,
}

/// Reports each variable or secret that is given two values. The order of statements never matters, so
/// neither value can win.
pub fn conflicts(policy: &Policy) -> Vec<Diagnostic> {
    let mut values = HashMap::new();
    let mut secrets = HashMap::new();
    let agent_variable = crate::signing::AGENT_VARIABLE.to_owned();
    let mut diagnostics = Vec::new();
    for rule in &policy.rules {
        let variable = match &rule.kind {
            Kind::SetEnv { name, value } => Some((name, VariableValue::Text(value))),
            Kind::Directories { paths, variable: Some(name), .. } => {
                paths.first().map(|path| (name, VariableValue::Directory(path)))
            }
            Kind::Signing(_) if rule.effect == Effect::Allow => {
                Some((&agent_variable, VariableValue::SigningAgent))
            }
            Kind::Secret(secret) => {
                let (first, at): (&Secret, _) =
                    *secrets.entry(&secret.name).or_insert((secret, &rule.origin));
                if first.sources != secret.sources {
                    let message =
                        format!("the secret `{}` is also declared at {}", secret.name, policy.location(at));
                    diagnostics.push(diagnostic_at(
                        rule,
                        Code::Conflict,
                        message,
                        "remove one, or rename it",
                    ));
                }
                secret.variable.as_ref().map(|name| (name, VariableValue::Placeholder(&secret.name)))
            }
            _ => None,
        };
        let Some((name, value)) = variable else { continue };
        let (first, at) = *values.entry(name).or_insert((value, &rule.origin));
        if first != value {
            let message = format!("{name} is also set at {}, to another value", policy.location(at));
            let help =
                format!("remove one, or leave it out where its file is used: use \"FILE\" except \"{name}\"");
            diagnostics.push(diagnostic_at(rule, Code::Conflict, message, &help));
        }
    }
    diagnostics
}

/// Runs the checks that a missing statement would mislead. Call it only on a policy that has no errors.
pub fn check_complete_policy(policy: &Policy) -> Vec<Diagnostic> {
    [
        secret_binding_errors(policy),
        misplaced_aws_secrets(policy),
        shadowed_rules(policy),
        voided_ages(policy),
        denies_missing_subtree(policy),
        route_errors(policy),
        statements_without_a_model(policy),
        unknown_servers(policy),
        destinations_outside_caches(policy),
        refreshes_without_a_rule(policy),
    ]
    .concat()
}

/// Checks that each `into` names a `cache` or a directory in one. The shim writes nowhere else.
fn destinations_outside_caches(policy: &Policy) -> Vec<Diagnostic> {
    let is_in_a_cache = |into: &PathPattern| {
        let holds_it =
            |cache: &PathPattern| cache.anchor == into.anchor && into.segments.starts_with(&cache.segments);
        policy.rules.iter().any(|rule| matches!(&rule.kind, Kind::Directories { kept: true, paths, .. } if paths.iter().any(holds_it)))
    };
    let of_files =
        policy.rules.iter().filter_map(|rule| Some((rule, rule.presentation.as_ref()?.into.as_ref()?)));
    let of_logins =
        policy.secrets().flat_map(|(rule, secret)| secret.logins().map(move |login| (rule, &login.into)));
    let report = |(rule, into): (&Rule, &PathPattern)| {
        diagnostic_at(
            rule,
            Code::BadPath,
            format!("`into` names {into}, which is in no `cache`"),
            &format!("add: cache {into}"),
        )
    };
    of_files.chain(of_logins).filter(|(_, into)| !is_in_a_cache(into)).map(report).collect()
}

fn allowed_web_rule(rule: &Rule) -> Option<(&Rule, &Web)> {
    if let (Effect::Allow, Kind::Web(web)) = (rule.effect, &rule.kind) { Some((rule, web)) } else { None }
}

/// Checks that each `with` names a declared secret, and that no request could get two secrets.
fn secret_binding_errors(policy: &Policy) -> Vec<Diagnostic> {
    let declared: HashSet<_> = policy.secrets().map(|(_, secret)| &secret.name).collect();
    let index =
        UrlIndex::new(policy, |rule| allowed_web_rule(rule).is_some_and(|(_, web)| web.with.is_some()));
    // The rules near each URL are grouped by secret, so that many rules with the same secret on one URL are
    // never compared with each other.
    let mut neighbours = HashMap::<_, BTreeMap<_, Vec<_>>>::new();
    let mut clashes = ModuleClashes::default();
    let mut diagnostics = Vec::new();
    for (rule, secret) in policy.secrets() {
        diagnostics.extend(
            secret
                .unless
                .iter()
                .filter(|name| !declared.contains(name))
                .map(|name| unknown_secret(rule, name)),
        );
    }
    for (rule, web) in policy.rules.iter().filter_map(allowed_web_rule) {
        if web.with.is_none() {
            continue;
        } else if let Some(name) = web.secrets().find(|name| !declared.contains(name)) {
            diagnostics.push(unknown_secret(rule, name));
            continue;
        }
        let rival = web.urls.list.iter().filter(|_| declared.len() > 1).find_map(|url| {
            let near = neighbours.entry(url).or_insert_with(|| {
                let mut near = BTreeMap::<_, Vec<_>>::new();
                let rules = index
                    .rules_near(url)
                    .into_iter()
                    .filter_map(|at| allowed_web_rule(policy.rules.get(at)?));
                for (rule, web) in rules {
                    near.entry(&web.with).or_default().push((rule, web));
                }
                near
            });
            let mut others =
                near.iter().filter(|(secret, _)| ***secret != web.with).flat_map(|(_, rules)| rules);
            others.find(|(_, other)| rules_overlap(web, other)).copied()
        });
        if let Some(rival) = rival
            && !clashes.note(policy, (rule, web), rival)
        {
            let rival = policy.location(&rival.0.origin);
            let message =
                format!("a request could match both this rule and {rival}, which names another secret");
            let help = "narrow one of them, or take the other's URLs out with `except`";
            diagnostics.push(diagnostic_at(rule, Code::Conflict, message, help));
        }
    }
    diagnostics.extend(clashes.diagnostics());
    diagnostics
}

/// Checks that an `aws` secret is named only where the gateway can sign with it, and that `s3` has no other.
fn misplaced_aws_secrets(policy: &Policy) -> Vec<Diagnostic> {
    let is_aws: HashMap<_, _> = policy.secrets().map(|(_, secret)| (&secret.name, secret.is_aws())).collect();
    let is_aws = |name: &String| is_aws.get(name) == Some(&true);
    let report = |rule: &Rule| {
        let cannot_sign = (
            "an `aws` secret signs only `s3`, `http`, `graphql` and `model` requests",
            "name another secret",
        );
        let (message, help) = match &rule.kind {
            Kind::Route(route) if route.with.iter().any(is_aws) => cannot_sign,
            Kind::Web(web) if web.also_with.iter().any(is_aws) => {
                ("an `aws` secret comes first after `with`, and a request has only one", "put it first")
            }
            Kind::Web(web) => match (web.service, is_aws(web.with.as_ref()?)) {
                (Service::S3, false) => (
                    "S3 takes a signature, and not a token",
                    "declare it as in: secret cloud = aws \"PROFILE\"",
                ),
                (Service::S3 | Service::Http | Service::Graphql | Service::Model, _) | (_, false) => {
                    return None;
                }
                (_, true) => cannot_sign,
            },
            _ => return None,
        };
        Some(diagnostic_at(rule, Code::BadModifier, message.to_owned(), help))
    };
    policy.rules.iter().filter_map(report).collect()
}

fn unknown_secret(rule: &Rule, name: &str) -> Diagnostic {
    let variable = name.to_ascii_uppercase().replace('-', "_");
    let help = format!("declare it, as in:\n  secret {name} = env \"{variable}_TOKEN\"");
    diagnostic_at(rule, Code::UnknownSecret, format!("there is no secret `{name}`"), &help)
}

/// Warns of each inspected rule that narrows nothing, because a `connect` or `http` rule allows all of it.
fn shadowed_rules(policy: &Policy) -> Vec<Diagnostic> {
    let connects = UrlIndex::new(policy, |rule| {
        rule.effect == Effect::Allow && matches!(rule.kind, Kind::Connect { .. })
    });
    let plain = UrlIndex::new(policy, |rule| {
        allowed_web_rule(rule).is_some_and(|(_, web)| web.service == Service::Http)
    });
    let warn = |(rule, web): (&Rule, &Web)| {
        let wider = |url: &Url| {
            let above = [&connects].into_iter().chain((web.service != Service::Http).then_some(&plain));
            above
                .flat_map(|index| index.rules_near(url))
                .filter_map(|at| policy.rules.get(at))
                .find(|other| !rule.asks && !other.asks && shadows(other, web, url))
        };
        let other =
            policy.location(&web.urls.list.iter().map(wider).collect::<Option<Vec<_>>>()?.first()?.origin);
        let message =
            format!("this rule narrows nothing: {other} already allows all that it names, and more");
        Some(diagnostic_at(
            rule,
            Code::Shadowed,
            message,
            "to hold the sandbox to this rule, remove or narrow that one",
        ))
    };
    policy.rules.iter().filter_map(allowed_web_rule).filter_map(warn).collect()
}

/// Warns of an `older` that keeps nothing out, because another rule allows every version of every package.
fn voided_ages(policy: &Policy) -> Vec<Diagnostic> {
    let is_open = |rule: &Rule| {
        allowed_web_rule(rule).is_some_and(|(rule, web)| {
            web.service.is_registry()
                && !rule.asks
                && rule.by.is_empty()
                && web.older.is_none()
                && web.names.is_none()
                && web.locked.is_empty()
        })
    };
    let open = UrlIndex::new(policy, is_open);
    let warn = |(rule, web): (&Rule, &Web)| {
        web.older?;
        let voids = |url: &Url| {
            let near =
                open.rules_near(url).into_iter().filter_map(|at| allowed_web_rule(policy.rules.get(at)?));
            near.into_iter().find(|(_, wide)| wide.service == web.service && wide.urls.list.contains(url))
        };
        let other = policy.location(&web.urls.list.iter().find_map(voids)?.0.origin);
        let message = format!("this `older` keeps nothing out: {other} allows versions of any age");
        Some(diagnostic_at(rule, Code::Shadowed, message, "remove that rule, or give it an `older` too"))
    };
    policy.rules.iter().filter_map(allowed_web_rule).filter_map(warn).collect()
}

/// Warns of a `deny` whose path has a wildcard, where something beneath it is allowed. Such a rule matches
/// only that path, but can look as if it covered the subtree.
fn denies_missing_subtree(policy: &Policy) -> Vec<Diagnostic> {
    let index = UrlIndex::new(policy, |rule| allowed_web_rule(rule).is_some());
    let warn = |rule: &Rule| {
        let (Effect::Deny, Kind::Web(web)) = (rule.effect, &rule.kind) else { return None };
        if web.service != Service::Http && !web.service.is_git() {
            return None;
        }
        let is_short = |url: &&Url| {
            let near =
                index.rules_near(url).into_iter().filter_map(|at| allowed_web_rule(policy.rules.get(at)?));
            let is_alike =
                |other: &Web| other.service == web.service || other.service.is_git() && web.service.is_git();
            let near: Vec<_> =
                near.filter(|(_, other)| is_alike(other)).flat_map(|(_, other)| &other.urls.list).collect();
            match url.path.last() {
                Some(last) if web.service == Service::Http && last.literal().is_some() => {
                    near.iter().any(|other| url.descendants().overlaps(other))
                }
                _ if web.service.is_git() => {
                    !near.iter().any(|other| url.overlaps(other))
                        && near.iter().any(|other| url.join("**").overlaps(other))
                }
                _ => false,
            }
        };
        let has_wildcard = |url: &&Url| web.urls.except.is_empty() && url.subtree().is_none();
        let url = web.urls.list.iter().filter(has_wildcard).find(is_short)?;
        let message = format!("{url} has a wildcard, so it does not cover what is allowed beneath it");
        let whole = url.join("**");
        let alone = url.descendants();
        Some(diagnostic_at(
            rule,
            Code::NoEffect,
            message,
            &format!("for that too, write {whole}; or else add: except {alone}"),
        ))
    };
    policy.rules.iter().filter_map(warn).collect()
}

fn diagnostic_at(rule: &Rule, code: Code, message: String, help: &str) -> Diagnostic {
    Diagnostic::new(code, rule.origin.span.clone(), message, help).in_source(rule.origin.source)
}

/// Returns the HTTP requests that a rule opens at one of its URLs.
fn opened_requests(web: &Web, url: &Url) -> Vec<(&'static str, Url)> {
    let mut spellings = vec![url.clone()];
    if web.service.is_git()
        && let mut suffixed = url.clone()
        && let Some(crate::Segment::Name(last)) = suffixed.path.last_mut()
        && let Some(piece) = last.0.last_mut()
    {
        piece.push_str(".git");
        spellings.push(suffixed);
    }
    let verbs = if matches!(web.service, Service::Http | Service::S3) { &web.verbs[..] } else { &[""] };
    let requests = spellings.iter().flat_map(|url| {
        verbs.iter().map(|verb| WebRequest {
            service: web.service,
            verb,
            url: url.clone(),
            name: None,
            values: Vec::new(),
        })
    });
    requests.flat_map(|request| http_requests(&request)).collect()
}

fn names_method(listed: &str, method: &str) -> bool {
    listed == method || (listed == "ANY" && method != "WEBSOCKET")
}

/// Whether `other`, a `connect` or `http` rule, allows everything that `web` does at `url`.
fn shadows(other: &Rule, web: &Web, url: &Url) -> bool {
    other.by.is_empty()
        && match &other.kind {
            // A rule that brings a secret has that effect whatever else is allowed.
            Kind::Connect { protocol: Protocol::Tcp, endpoints } if web.with.is_none() => {
                endpoints.list.iter().any(|endpoint| endpoint.covers(&url.endpoint))
                    && !endpoints.except.iter().any(|endpoint| endpoint.may_overlap(&url.endpoint))
            }
            Kind::Web(wide) => {
                let covered = |(method, url): &(&str, Url)| {
                    wide.verbs.iter().any(|listed| names_method(listed, method))
                        && wide.urls.list.iter().any(|pattern| pattern.covers(url))
                        && !wide.urls.except.iter().any(|pattern| pattern.possibly_matches(url, false))
                };
                wide.when.is_none()
                    && web.secrets().all(|name| wide.secrets().any(|other| other == name))
                    && match web.service {
                        // Each of the API's paths serves every model, so one open path is enough to bypass
                        // the narrowing.
                        Service::Model if web.names.is_some() || web.when.is_some() => {
                            opened_requests(web, url).iter().any(covered)
                        }
                        _ => opened_requests(web, url).iter().all(covered),
                    }
            }
            _ => false,
        }
}

/// Returns false only if no request matches both rules, whatever their conditions.
fn rules_overlap(one: &Web, other: &Web) -> bool {
    let is_excepted = |except: &[Url], url: &Url| except.iter().any(|pattern| pattern.covers(url));
    let urls = |a: &Url, b: &Url| {
        a.intersects(b) && !is_excepted(&one.urls.except, b) && !is_excepted(&other.urls.except, a)
    };
    let mut pairs = one.urls.list.iter().flat_map(|a| other.urls.list.iter().map(move |b| (a, b)));
    if one.service == Service::Http || other.service == Service::Http {
        return pairs.any(|(a, b)| {
            let theirs = opened_requests(other, b);
            opened_requests(one, a).iter().any(|(x, a)| {
                theirs.iter().any(|(y, b)| (names_method(x, y) || names_method(y, x)) && urls(a, b))
            })
        });
    }
    let names =
        one.names.as_ref().zip(other.names.as_ref()).is_none_or(|(ours, theirs)| share_a_name(ours, theirs));
    let verbs = one.verbs.is_empty() || one.verbs.iter().any(|verb| other.verbs.contains(verb));
    // Every rule on one MCP server allows its handshake, and every rule on one agent its card.
    let always = one.service.row().opens_without_verb;
    one.service == other.service && (always || verbs && names) && pairs.any(|(a, b)| urls(a, b))
}

fn share_a_name(ours: &Targets<Name>, theirs: &Targets<Name>) -> bool {
    let is_excepted =
        |except: &[Name], name: &Name| except.iter().any(|wide| url::path_covers(&wide.0, &name.0));
    let both = |a: &Name, b: &Name| {
        url::paths_intersect(&a.0, &b.0) && !is_excepted(&ours.except, b) && !is_excepted(&theirs.except, a)
    };
    ours.list.iter().any(|a| theirs.list.iter().any(|b| both(a, b)))
}

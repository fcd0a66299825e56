//! Decides a request at every layer: as HTTP, and as whatever git, GraphQL or a registry makes of it.

use aee_plan::readings::{Match, test_name};
use aee_plan::{Effect, Origin, Service, WebRule, quote};
use http::StatusCode;

use super::body::Sent;
use super::claim::{Claim, Dialect, Part, Rebuilt, Refusal, Sending};
use super::head::Head;
use super::judge::{Facts, Ruling, components};
use super::{Connection, attributes};
use crate::{git, graphql};

pub struct Approval<'a> {
    /// Each with the rule that allows it. Never empty.
    pub parts: Vec<(Part, Option<&'a Origin>)>,
    pub secret: Option<&'a str>,
    /// `None` to send the request as it came.
    pub rebuilt: Option<Box<Rebuilt>>,
    pub dialect: Dialect,
}

pub struct Denial<'a> {
    pub request: String,
    pub rule: Option<&'a Origin>,
    pub status: StatusCode,
    /// What follows the request in the message.
    pub why: String,
    pub dialect: Dialect,
}

impl Denial<'_> {
    pub fn of(
        request: &dyn std::fmt::Display,
        Refusal { status, reason }: Refusal,
        dialect: &Dialect,
    ) -> Self {
        Self {
            request: request.to_string(),
            rule: None,
            status,
            why: format!(": {reason}"),
            dialect: dialect.clone(),
        }
    }
}

pub async fn admit<'a>(
    connection: &'a Connection,
    head: &Head,
    sent: &mut Sent,
) -> Result<Approval<'a>, Denial<'a>> {
    let (inspector, judge) = (&connection.inspector, &connection.inspector.judge);
    let http = Part { verb: head.verb().to_owned(), ..Part::new(Service::Http, head.location.clone()) };
    let _permit = if head.size == Some(0) { None } else { inspector.parsing.acquire().await.ok() };
    let body = match connection.reads_bodies
        && judge.naming(Service::Http, &head.location).into_iter().any(reads_body)
    {
        true => Some(attributes::body(head, sent).await),
        false => None,
    };
    let decide = |part: &Part| {
        let facts = Facts { head, body: body.as_ref().and_then(|body| body.as_ref().ok()), part };
        judge.decide(&facts, connection.target.caller.as_ref(), connection.covered_by.is_some())
    };
    let deny = |part: &Part, ruling: Ruling<'a>, dialect: &Dialect| {
        let mut denial = denial(connection, part, ruling, dialect);
        if let Some(Err(refusal)) = &body {
            denial.why = format!(" ({}){}", refusal.reason, denial.why);
        }
        denial
    };
    let plain = match decide(&http) {
        ruling @ (Ruling::Denied(_) | Ruling::Failed(_)) => return Err(deny(&http, ruling, &Dialect::Text)),
        Ruling::Allowed(rules) => Ok(approve(connection, vec![(http.clone(), rules)], Dialect::Text)?),
        ruling => Err(ruling),
    };

    // A `deny` on any reading wins. Otherwise the first reading that its own rules allow is taken.
    let (mut approved, mut missed) = (None, None);
    for Claim { parts, sending, dialect } in claims(connection, head, sent).await {
        let (mut allowed, mut lacking, services) =
            (Vec::new(), None, Vec::from_iter(parts.iter().map(|part| part.service)));
        for part in parts {
            match decide(&part) {
                Ruling::Allowed(rules) => allowed.push((part, rules)),
                ruling @ Ruling::Default(_) => _ = lacking.get_or_insert((part, ruling)),
                ruling => return Err(deny(&part, ruling, &dialect)),
            }
        }
        let Some(first) = lacking.as_ref().map(|(part, _)| part).or(allowed.first().map(|(part, _)| part))
        else {
            continue;
        };
        let may_be_denied = || {
            let alike = Service::ALL.into_iter().filter(|service| services.contains(service));
            alike
                .flat_map(|service| judge.naming(service, &first.target))
                .any(|rule| rule.effect == Effect::Deny)
        };
        let own = allowed.iter().flat_map(|(_, rules)| rules).any(|rule| rule.service != Service::Http);
        match sending {
            Sending::Unreadable(refusal) if may_be_denied() => {
                return Err(Denial::of(&http, refusal, &dialect));
            }
            Sending::Unreadable(refusal) => _ = missed.get_or_insert(Denial::of(&http, refusal, &dialect)),
            _ if let Some((part, ruling)) = lacking => {
                _ = missed.get_or_insert(deny(&part, ruling, &dialect))
            }
            Sending::Refused(refusal) => _ = missed.get_or_insert(Denial::of(first, refusal, &dialect)),
            _ if !own || approved.is_some() => {}
            Sending::Unchanged => approved = Some(approve(connection, allowed, dialect)?),
            Sending::Rebuilt(rebuilt) => {
                approved = Some(Approval { rebuilt: Some(rebuilt), ..approve(connection, allowed, dialect)? })
            }
        }
    }
    match (approved, plain) {
        // A wider rule lets the request go as it came, but does not lend it a narrower rule's secret.
        (Some(approved), Ok(plain)) if approved.secret == plain.secret => {
            Ok(Approval { rebuilt: None, ..approved })
        }
        (Some(approved), _) | (None, Ok(approved)) => Ok(approved),
        (None, Err(ruling)) => Err(missed.unwrap_or_else(|| deny(&http, ruling, &Dialect::Text))),
    }
}

pub fn reads_body(rule: &WebRule) -> bool {
    rule.attributes.iter().any(|attribute| attribute.path.first().is_some_and(|root| root == "body"))
}

async fn claims(connection: &Connection, head: &Head, sent: &mut Sent) -> Vec<Claim> {
    let (inspector, has) =
        (&connection.inspector, |is: fn(Service) -> bool| connection.services.iter().copied().any(is));
    let mut claims = Vec::from_iter(inspector.tickets.claim(head).filter(|_| !head.websocket));
    if has(Service::is_git) {
        claims.extend(git::claim(head, sent).await);
    }
    if has(|service| service == Service::Graphql)
        && !inspector.judge.naming(Service::Graphql, &head.location).is_empty()
    {
        claims.push(graphql::claim(head, sent).await);
    }
    if has(Service::is_registry) {
        claims.extend(inspector.registries.claims(head));
    }
    claims
}

/// A secret lends its power to the whole request, so every part must be bound to the same one.
fn approve<'a>(
    connection: &'a Connection,
    allowed: Vec<(Part, Vec<&'a WebRule>)>,
    dialect: Dialect,
) -> Result<Approval<'a>, Denial<'a>> {
    let secret = allowed.iter().flat_map(|(_, rules)| rules).find_map(|rule| rule.with.as_deref());
    let differs = |(_, rules): &&(Part, Vec<&WebRule>)| {
        let mut bound = rules.iter().filter_map(|rule| rule.with.as_deref());
        bound.next() != secret || bound.any(|other| Some(other) != secret)
    };
    if let Some((part, _)) = allowed.iter().find(differs) {
        let reason = format!(
            "the request is also bound to the secret `{}`, and this part has another or none; send it by itself",
            secret.unwrap_or_default()
        );
        return Err(Denial::of(part, Refusal::forbidden(reason), &dialect));
    }
    let parts = allowed.into_iter().map(|(part, rules)| {
        (part, rules.first().map(|rule| &rule.origin).or(connection.covered_by.as_ref()))
    });
    Ok(Approval { parts: parts.collect(), secret, rebuilt: None, dialect })
}

fn denial<'a>(connection: &Connection, part: &Part, ruling: Ruling<'a>, dialect: &Dialect) -> Denial<'a> {
    let (rule, why) = match ruling {
        Ruling::Denied(rule) => {
            (Some(&rule.origin), format!(" by {}{}", rule.origin, program(connection, rule)))
        }
        Ruling::Failed(error) => (None, format!(": the policy could not be evaluated: {error}")),
        Ruling::Allowed(near) | Ruling::Default(near) => {
            let narrowed = near.iter().find_map(|rule| near_miss(connection, part, rule));
            let with = near
                .iter()
                .find_map(|rule| rule.with.as_ref())
                .map_or_else(String::new, |name| format!(" with {name}"));
            let remedy = match part.verb.as_str() {
                "subscription" => "only an `http` rule allows a subscription".to_owned(),
                _ => format!("to allow it, add: allow {part}{with}"),
            };
            (None, format!("{}; {remedy}", narrowed.unwrap_or_default()))
        }
    };
    Denial { request: part.to_string(), rule, status: StatusCode::FORBIDDEN, why, dialect: dialect.clone() }
}

/// Why a rule on the same URL does not apply, where the request's phrase does not show that.
fn near_miss(connection: &Connection, part: &Part, rule: &WebRule) -> Option<String> {
    let named = rule.names.is_empty()
        || rule.names.iter().any(|name| test_name(&name.segments, &components(part)) == Match::Surely);
    let known_as = connection.target.caller.iter().flat_map(|caller| &caller.known_as);
    let why = if !rule.verbs.is_empty() && !rule.verbs.iter().any(|verb| *verb == part.verb || verb == "ANY")
    {
        return None;
    } else if !named {
        // The author's reason tells an agent what to do instead.
        rule.origin.because.as_ref().map(|_| format!("allows other {}", part.service.names()))?
    } else if !rule.by.is_empty() && !known_as.into_iter().any(|name| rule.by.contains(name)) {
        format!("is for other programs{}", program(connection, rule))
    } else if !rule.locked.is_empty()
        && !rule.locked.iter().any(|file| part.locked.contains(&file.to_string()))
    {
        "allows only the versions that its lockfile held at launch".to_owned()
    } else {
        rule.attributes.first().map(|_| "has a condition that it does not meet".to_owned())?
    };
    Some(format!(": {} {why}", rule.origin))
}

fn program(connection: &Connection, rule: &WebRule) -> String {
    match &connection.target.caller {
        _ if rule.by.is_empty() => String::new(),
        Some(caller) => format!(", and this is {}", quote(&caller.executable)),
        None => ", and this one could not be identified".to_owned(),
    }
}

//! Decides a request at every layer: as HTTP, and as whatever each protocol makes of it.

use std::sync::Arc;

use aee_plan::{Effect, Origin, Service, WebRule};

use super::attributes::reads_body;
use super::authorizer::{Facts, Ruling};
use super::body::Sent;
use super::denial::Denial;
use super::head::Head;
use super::parsed_request::{Dialect, Handling, Operation, ParsedRequest, Rebuilt, Refusal, Sending};
use super::{Connection, attributes};
use crate::model::{self, RoutedRequest};
use crate::{Event, Question, Seen, a2a, git, graphql, mcp};

pub struct Approval<'a> {
    /// Each with the rule that allows it. Never empty.
    pub parts: Vec<(Operation, Option<&'a Origin>)>,
    pub secret: Option<&'a str>,
    /// `None` to send the request as it came.
    pub rebuilt: Option<Box<Rebuilt>>,
    pub dialect: Dialect,
    pub handling: Option<Handling>,
    pub detour: Option<RoutedRequest<'a>>,
    /// Goes to a model in place of the sandbox's own.
    pub body: Option<bytes::Bytes>,
    /// It may go only once this has been approved.
    pub question: Option<Question>,
}

pub async fn admit<'a>(
    connection: &'a Arc<Connection>,
    head: &Head,
    sent: &mut Sent,
) -> Result<Approval<'a>, Denial<'a>> {
    let judge = &connection.inspector.judge;
    let http =
        Operation { verb: head.verb().to_owned(), ..Operation::new(Service::Http, head.location.clone()) };
    let body = match connection.reads_bodies
        && judge.naming(Service::Http, &head.location).into_iter().any(reads_body)
    {
        true => Some(attributes::body(head, sent).await),
        false => None,
    };
    let (parsed, caller) =
        (body.as_ref().and_then(|body| body.as_ref().ok()), connection.target.caller.as_ref());
    let decide = |part: &Operation| {
        judge.decide(&Facts { head: Some(head), body: parsed, part }, caller, connection.covered_by.is_some())
    };
    let deny = |part: &Operation, ruling: Ruling<'a>, dialect: &Dialect| {
        let mut denial = Denial::by(caller, part, ruling, dialect);
        if let Some(Err(refusal)) = &body {
            denial.why = format!(" ({}){}", refusal.reason, denial.why);
        }
        denial
    };
    let asks = &connection.inspector.asks;
    let holding = |head: &Head, part: &Operation| {
        let rule = asks.holding(&Facts { head: Some(head), body: parsed, part }, caller);
        rule.map(|rule| rule.map(|rule| (part.clone(), rule)))
            .map_err(|failed| deny(part, failed, &Dialect::Text))
    };
    let (mut held, mut seen) = (Vec::new(), connection.shared.supervisor.is_learning().then(Vec::new));
    let plain = match decide(&http) {
        ruling @ (Ruling::Denied(_) | Ruling::Failed(_)) => return Err(deny(&http, ruling, &Dialect::Text)),
        Ruling::Allowed(rules) => Ok(approve(connection, vec![(http.clone(), rules)], Dialect::Text)?),
        ruling => Err(ruling),
    };

    // A `deny` on any reading wins. Otherwise the first reading that its own rules allow is taken.
    let (mut approved, mut missed, mut handling) = (None, None, None);
    for (ParsedRequest { parts, sending, dialect }, own_handling) in claims(connection, head, sent).await {
        let (mut allowed, mut lacking, services) =
            (Vec::new(), None, Vec::from_iter(parts.iter().map(|part| part.service)));
        for part in parts {
            held.extend(holding(head, &part)?);
            if let Some(seen) = seen.as_mut().filter(|_| part.service.is_git()) {
                seen.push((part.service, part.target.to_string(), part.name.clone()));
            }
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
                .flat_map(|service| {
                    [judge, asks].into_iter().flat_map(move |judge| judge.naming(service, &first.target))
                })
                .any(|rule| rule.effect == Effect::Deny)
        };
        let own = allowed.iter().flat_map(|(_, rules)| rules).any(|rule| rule.service != Service::Http);
        if let Some(own_handling) = own_handling.filter(|_| lacking.is_none()) {
            handling.get_or_insert((own_handling, first.clone()));
        }
        match sending {
            Sending::Barred(refusal) => return Err(Denial::of(&http, refusal, &dialect)),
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
    let mut approval = match (approved, plain) {
        // A wider rule lets the request go as it came, but does not lend it a narrower rule's secret.
        (Some(approved), Ok(plain)) if approved.secret == plain.secret => {
            Approval { rebuilt: None, ..approved }
        }
        (Some(approved), _) | (None, Ok(approved)) => approved,
        (None, Err(ruling)) => {
            // The model SDKs show a reason only if it is in JSON.
            let dialect =
                if connection.services.contains(&Service::Model) { Dialect::Api } else { Dialect::Text };
            return Err(missed.unwrap_or_else(|| deny(&http, ruling, &dialect)));
        }
    };
    let (mut detour, mut body) = (None, None);
    if let Some((Handling::Model(call), asked)) = &handling {
        detour = RoutedRequest::find(connection, head, call, asked)?;
        let model = detour.as_ref().and_then(|detour| detour.part.name.as_deref());
        body = asked.body.as_ref().and_then(|body| call.rewritten(body, model));
    }
    if let Some(RoutedRequest { head, part, .. }) = &detour {
        let there = connection.shared.asking(head.location.site.dial());
        held.extend(holding(head, part)?.or(there.map(|rule| (part.clone(), rule))));
    }
    if held.is_empty() {
        let whole = connection.shared.asking(connection.target.dial());
        held.extend(holding(head, &http)?.or(whole.map(|rule| (http.clone(), rule))));
    }
    let question = Question::about(&held, Some(head))
        .map_err(|why| Denial::of(&http, Refusal::forbidden(why), &approval.dialect))?;
    for (part, rule) in &mut approval.parts {
        let own = held.iter().find(|(other, _)| other.to_string() == part.to_string());
        *rule = own
            .or(held.first().filter(|(other, _)| other.service != part.service))
            .map(|(_, ask)| *ask)
            .or(*rule);
    }
    if let Some(git) = &seen {
        let (site, path) = (&head.location.site.to_string(), &head.location.path);
        let request = Seen { method: head.verb(), site, path, headers: &head.headers, git };
        connection.shared.supervisor.record(&Event::Seen(request));
    }
    Ok(Approval { handling: handling.map(|(handling, _)| handling), detour, body, question, ..approval })
}

async fn claims(
    connection: &Arc<Connection>,
    head: &Head,
    sent: &mut Sent,
) -> Vec<(ParsedRequest, Option<Handling>)> {
    let (inspector, has) =
        (&connection.inspector, |is: fn(Service) -> bool| connection.services.iter().copied().any(is));
    let mut claims = Vec::from_iter(inspector.tickets.claim(head).filter(|_| !head.websocket));
    if has(Service::is_git) {
        claims.extend(git::claim(connection, head, sent).await);
    }
    if has(|service| service == Service::Graphql)
        && !inspector.judge.naming(Service::Graphql, &head.location).is_empty()
    {
        claims.push(graphql::claim(head, sent).await);
    }
    if has(Service::is_registry) {
        claims.extend(inspector.registries.claims(head));
    }
    if has(|service| service == Service::A2a) {
        claims.extend(a2a::claims(connection, head, sent).await);
    }
    let mut claims: Vec<_> = claims.into_iter().map(|claim| (claim, None)).collect();
    if has(|service| service == Service::Mcp) {
        claims.extend(mcp::http::claim(connection, head, sent).await);
    }
    if has(|service| service == Service::Model) {
        claims.extend(model::claims(connection, head, sent).await);
    }
    claims
}

/// A secret lends its power to the whole request, so every part must be bound to the same one.
fn approve<'a>(
    connection: &'a Connection,
    allowed: Vec<(Operation, Vec<&'a WebRule>)>,
    dialect: Dialect,
) -> Result<Approval<'a>, Denial<'a>> {
    let secret = allowed.iter().flat_map(|(_, rules)| rules).find_map(|rule| rule.with.as_deref());
    let differs = |(_, rules): &&(Operation, Vec<&WebRule>)| {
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
        (part.bare(), rules.first().map(|rule| &rule.origin).or(connection.covered_by.as_ref()))
    });
    Ok(Approval {
        parts: parts.collect(),
        secret,
        rebuilt: None,
        dialect,
        handling: None,
        detour: None,
        body: None,
        question: None,
    })
}

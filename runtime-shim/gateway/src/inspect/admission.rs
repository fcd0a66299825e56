//! Decides a request at every layer: as plain HTTP, and as whatever each protocol makes of it.
//!
//! A `deny` on any reading of the request wins. Otherwise the first reading that its own rules allow is
//! taken, and failing that an `http` or `connect` rule may let the request pass as it came. Nothing here
//! reads a socket or a clock: the protocols have parsed the request already.

use std::collections::BTreeSet;
use std::sync::Arc;

use aee_plan::{Effect, Origin, Service, WebRule};
use serde_json::Value;

use super::Connection;
use super::asking::question_about;
use super::authorizer::{RequestFacts, Ruling};
use super::denial::Denial;
use super::dialect::Dialect;
use super::head::RequestHead;
use super::operation::Operation;
use super::protocol::{Handler, ParsedRequest, Rebuilt, Rewrite, Sending};
use crate::event::{Event, Seen};
use crate::labels;
use crate::question::Question;
use crate::refusal::Refusal;
use crate::remedy::Remedy;
use crate::secret::placeholder;

/// A request that the rules allow, and how it is to be sent.
pub struct Approval<'a> {
    /// The operations, each with the rule that allows it. There is at least one.
    pub operations: Vec<(Operation, Option<&'a Origin>)>,
    /// The name of the secret that goes with the request.
    pub secret: Option<&'a str>,
    /// These secrets go too, each where the request has its placeholder.
    pub also_with: Vec<&'a str>,
    /// With `None`, the request is sent as it came.
    pub rebuilt: Option<Box<Rebuilt>>,
    pub dialect: Dialect,
    pub handler: Option<Arc<dyn Handler>>,
    pub rewrite: Rewrite<'a>,
    /// The request may go only once this has been approved.
    pub question: Option<Question>,
    /// The sources by which it would give the sandbox new labels, each with the operation that it matches.
    pub new_sources: Vec<(&'a Origin, String)>,
}

/// The decision on one request, while it is being made.
pub struct Admission<'a, 'request> {
    connection: &'a Connection,
    head: &'request RequestHead,
    /// The body, if a condition of an `http` rule reads it, or why it cannot be read.
    body: Option<Result<Value, Refusal>>,
    /// The request as an `http` rule sees it.
    http: Operation,
    /// The approval by an `http` or `connect` rule, or the ruling that there is none.
    as_plain_http: Result<Approval<'a>, Ruling<'a>>,
    /// The first reading that the rules of its own service allow.
    approved: Option<Approval<'a>>,
    /// Why the first reading that did not pass was not taken. It is the denial, unless another reading
    /// passes.
    first_denial: Option<Denial<'a>>,
    handler: Option<(Arc<dyn Handler>, Operation)>,
    /// The operations that an `ask` rule holds, each with that rule.
    held: Vec<(Operation, &'a Origin)>,
    new_sources: Vec<(&'a Origin, String)>,
    /// The operations of every reading, while a policy is being learnt.
    seen: Option<Vec<(Service, String, Option<String>)>>,
}

type AllowedOperations<'a> = Vec<(Operation, Vec<&'a WebRule>)>;

impl<'a, 'request> Admission<'a, 'request> {
    /// Decides the request as plain HTTP. A denial here spares the protocols from reading its body.
    pub fn begin(
        connection: &'a Connection,
        head: &'request RequestHead,
        body: Option<Result<Value, Refusal>>,
    ) -> Result<Self, Denial<'a>> {
        let mut admission = Self {
            connection,
            head,
            body,
            http: Operation {
                verb: head.verb().to_owned(),
                ..Operation::new(Service::Http, head.location.clone())
            },
            as_plain_http: Err(Ruling::Default(Vec::new())),
            approved: None,
            first_denial: None,
            handler: None,
            held: Vec::new(),
            new_sources: Vec::new(),
            seen: connection.rules.supervisor.is_learning().then(Vec::new),
        };
        let http = &admission.http;
        admission.as_plain_http = match admission.decide(http) {
            ruling @ (Ruling::Denied(_) | Ruling::Failed(_)) => {
                return Err(admission.deny(http, ruling, &Dialect::TEXT));
            }
            Ruling::Allowed(rules) => Ok(approve(connection, vec![(http.clone(), rules)], Dialect::TEXT)?),
            ruling => Err(ruling),
        };
        Ok(admission)
    }

    /// Decides one protocol's reading of the request.
    pub fn consider(&mut self, reading: ParsedRequest) -> Result<(), Denial<'a>> {
        let ParsedRequest { operations, sending, dialect, handler } = reading;
        let services = Vec::from_iter(operations.iter().map(|operation| operation.service));
        let mut allowed = AllowedOperations::new();
        let mut not_allowed = None;
        for operation in operations {
            self.held.extend(self.held_by_ask_rule(self.head, &operation)?);
            let is_opaque =
                self.head.websocket || matches!(sending, Sending::Unreadable(_) | Sending::Refused(_));
            self.new_sources.extend(self.new_sources_of(self.head, &operation, is_opaque));
            if let Some(seen) = &mut self.seen {
                seen.push((operation.service, operation.target.to_string(), operation.name.clone()));
            }
            match self.decide(&operation) {
                Ruling::Allowed(rules) => allowed.push((operation, rules)),
                ruling @ Ruling::Default(_) => _ = not_allowed.get_or_insert((operation, ruling)),
                ruling => return Err(self.deny(&operation, ruling, &dialect)),
            }
        }
        let first = not_allowed.as_ref().map(|(operation, _)| operation);
        let Some(first) = first.or(allowed.first().map(|(operation, _)| operation)) else { return Ok(()) };
        if let Some(handler) = handler.filter(|_| not_allowed.is_none()) {
            self.handler.get_or_insert((handler, first.clone()));
        }
        let is_by_own_rules =
            allowed.iter().flat_map(|(_, rules)| rules).any(|rule| rule.service != Service::Http);
        let first_denial = match sending {
            Sending::Barred(refusal) => return Err(Denial::from_refusal(&self.http, refusal, &dialect)),
            Sending::Unreadable(refusal) if self.may_be_denied(&services, first) => {
                return Err(Denial::from_refusal(&self.http, refusal, &dialect));
            }
            Sending::Unreadable(refusal) => Denial::from_refusal(&self.http, refusal, &dialect),
            _ if let Some((operation, ruling)) = not_allowed => self.deny(&operation, ruling, &dialect),
            Sending::Refused(refusal) => Denial::from_refusal(first, refusal, &dialect),
            _ if !is_by_own_rules || self.approved.is_some() => return Ok(()),
            Sending::Unchanged | Sending::Rebuilt(_) => {
                let rebuilt = if let Sending::Rebuilt(rebuilt) = sending { Some(rebuilt) } else { None };
                self.approved = Some(Approval { rebuilt, ..approve(self.connection, allowed, dialect)? });
                return Ok(());
            }
        };
        self.first_denial.get_or_insert(first_denial);
        Ok(())
    }

    /// Chooses among the readings, and finds where the request goes and whether it must be approved first.
    pub fn finish(mut self) -> Result<Approval<'a>, Denial<'a>> {
        let mut approval = self.choose()?;
        if let Some((handler, operation)) = self.handler.take() {
            approval.rewrite = handler.rewrite(self.connection, self.head, &operation)?;
            approval.handler = Some(handler);
        }
        self.ask(&mut approval)?;
        let routed = approval.rewrite.route.iter().map(|route| (&route.head, &route.operation));
        let layers = routed.chain([(self.head, &self.http)]);
        let above =
            Vec::from_iter(layers.flat_map(|(head, operation)| self.new_sources_of(head, operation, false)));
        let dial = self.connection.target.dial();
        let by_connect = self.connection.rules.new_sources_for(dial, false).into_iter();
        let by_connect = Vec::from_iter(by_connect.map(|source| (source, dial.to_string())));
        approval.new_sources = [std::mem::take(&mut self.new_sources), above, by_connect].concat();
        if let Some(operations) = &self.seen {
            let RequestHead { location, headers, .. } = self.head;
            let site = &location.site.to_string();
            let request = Seen { method: self.head.verb(), site, path: &location.path, headers, operations };
            self.connection.rules.supervisor.record(&Event::Seen(request));
        }
        Ok(approval)
    }

    fn choose(&mut self) -> Result<Approval<'a>, Denial<'a>> {
        match (
            self.approved.take(),
            std::mem::replace(&mut self.as_plain_http, Err(Ruling::Default(Vec::new()))),
        ) {
            // A wider rule lets the request go as it came, but does not lend it a narrower rule's secret.
            (Some(approved), Ok(as_plain_http)) if approved.secret == as_plain_http.secret => {
                Ok(Approval { rebuilt: None, ..approved })
            }
            (Some(approved), _) | (None, Ok(approved)) => Ok(approved),
            (None, Err(ruling)) => Err(self.first_denial.take().unwrap_or_else(|| {
                let dialect =
                    self.connection.protocols.iter().find_map(|protocol| protocol.dialect_of_host());
                let protocols =
                    self.connection.inspector.protocols.iter().filter(|_| self.connection.is_unnamed);
                match protocols.filter_map(|protocol| protocol.guess(self.head)).next() {
                    Some((operation, dialect)) => self.deny(&operation, ruling, &dialect),
                    None => self.deny(&self.http, ruling, &dialect.unwrap_or(Dialect::TEXT)),
                }
            })),
        }
    }

    /// Gives the approval its question if an `ask` rule holds any of the request, and names that rule as the
    /// one that allows it.
    fn ask(&mut self, approval: &mut Approval<'a>) -> Result<(), Denial<'a>> {
        let rules = &self.connection.rules;
        if let Some(route) = &approval.rewrite.route {
            let by_connect = rules
                .ask_rule_for(route.head.location.site.dial())
                .map(|rule| (route.operation.clone(), rule));
            self.held.extend(self.held_by_ask_rule(&route.head, &route.operation)?.or(by_connect));
        }
        if self.held.is_empty() {
            let by_connect =
                rules.ask_rule_for(self.connection.target.dial()).map(|rule| (self.http.clone(), rule));
            self.held.extend(self.held_by_ask_rule(self.head, &self.http)?.or(by_connect));
        }
        approval.question = question_about(&self.held, Some(self.head))
            .map_err(|why| Denial::from_refusal(&self.http, Refusal::forbidden(why), &approval.dialect))?;
        for (operation, rule) in &mut approval.operations {
            let own = self.held.iter().find(|(other, _)| other.is_same_as(operation));
            let at_another_layer = self.held.first().filter(|(other, _)| other.service != operation.service);
            *rule = own.or(at_another_layer).map(|(_, ask)| *ask).or(*rule);
        }
        Ok(())
    }

    fn facts<'b>(&'b self, head: &'b RequestHead, operation: &'b Operation) -> RequestFacts<'b> {
        RequestFacts {
            head: Some(head),
            body: self.body.as_ref().and_then(|body| body.as_ref().ok()),
            operation,
        }
    }

    fn decide(&self, operation: &Operation) -> Ruling<'a> {
        let Connection { inspector, target, connect_rule, .. } = self.connection;
        inspector.authorizer.decide(
            &self.facts(self.head, operation),
            target.caller.as_ref(),
            connect_rule.is_some(),
        )
    }

    /// Returns the operation with the `ask` rule that holds it, if one does.
    fn held_by_ask_rule(
        &self,
        head: &RequestHead,
        operation: &Operation,
    ) -> Result<Option<(Operation, &'a Origin)>, Denial<'a>> {
        let Connection { inspector, target, .. } = self.connection;
        match inspector.ask_authorizer.ask_rule(&self.facts(head, operation), target.caller.as_ref()) {
            Ok(rule) => Ok(rule.map(|rule| (operation.clone(), rule))),
            Err(failed) => Err(self.deny(operation, failed, &Dialect::TEXT)),
        }
    }

    /// Returns the sources by which the operation would give new labels. If it `is_opaque`, more may be asked than
    /// it shows, so every source on its target counts.
    fn new_sources_of(
        &self,
        head: &RequestHead,
        operation: &Operation,
        is_opaque: bool,
    ) -> Vec<(&'a Origin, String)> {
        let Connection { inspector, target, rules, .. } = self.connection;
        let sources = &inspector.source_authorizer;
        let mut matching = sources.matching_sources(&self.facts(head, operation), target.caller.as_ref());
        if is_opaque {
            let named = sources.rules_naming(operation.service, &operation.target);
            matching.extend(named.into_iter().map(|rule| &rule.origin));
        }
        matching.retain(|source| labels::is_new(rules.supervisor.labeller(), source));
        matching.into_iter().map(|source| (source, operation.to_string())).collect()
    }

    /// Whether a `deny` or an `ask` of one of these services names the operation's target.
    fn may_be_denied(&self, services: &[Service], operation: &Operation) -> bool {
        let inspector = &self.connection.inspector;
        Service::all().filter(|service| services.contains(service)).any(|service| {
            let mut rules = [&inspector.authorizer, &inspector.ask_authorizer]
                .into_iter()
                .flat_map(|rules| rules.rules_naming(service, &operation.target));
            rules.any(|rule| rule.effect == Effect::Deny)
        })
    }

    /// Returns the secret whose placeholder is in one of the request's headers, if a rule sends it to this host
    /// or the client has signed with it.
    fn presented_secret(&self) -> Option<&'a str> {
        let Connection { inspector, target, secure, .. } = self.connection;
        let is_presented = |name: &&str| {
            let placeholder = placeholder(name);
            self.head.headers.values().any(|value| value.as_bytes().ends_with(placeholder.as_bytes()))
        };
        let mut sent_here = inspector.rule_kinds_at(target.dial()).filter_map(|rule| rule.with.as_deref());
        // A signature is good only for the host that it was made for.
        let signing = || {
            inspector
                .secrets
                .aws_names()
                .find(|name| self.head.header("authorization").contains(&placeholder(name)))
        };
        sent_here.find(is_presented).or_else(signing).filter(|_| *secure)
    }

    fn deny(&self, operation: &Operation, ruling: Ruling<'a>, dialect: &Dialect) -> Denial<'a> {
        let is_near_a_secret =
            matches!(&ruling, Ruling::Default(near) if near.iter().any(|rule| rule.with.is_some()));
        let mut denial =
            Denial::from_ruling(self.connection.target.caller.as_ref(), operation, ruling, dialect);
        if denial.remedy.is_some()
            && !is_near_a_secret
            && let Some(secret) = self.presented_secret()
        {
            denial.remedy = Some(Box::new(Remedy::for_operation(operation, Some(secret), &[])));
        }
        if let Some(Err(refusal)) = &self.body {
            denial.why = format!(" ({refusal}){}", denial.why);
        }
        denial
    }
}

/// Makes the approval of operations that are all allowed. A secret lends its power to the whole request, so
/// every operation must be bound to the same one.
fn approve<'a>(
    connection: &'a Connection,
    allowed: AllowedOperations<'a>,
    dialect: Dialect,
) -> Result<Approval<'a>, Denial<'a>> {
    let secret = allowed.iter().flat_map(|(_, rules)| rules).find_map(|rule| rule.with.as_deref());
    let differs = |(_, rules): &&(Operation, Vec<&WebRule>)| {
        let mut bound = rules.iter().filter_map(|rule| rule.with.as_deref());
        bound.next() != secret || bound.any(|other| Some(other) != secret)
    };
    if let Some((operation, _)) = allowed.iter().find(differs) {
        let reason = format!(
            "the request is also bound to the secret `{}`, and this part has another or none; send it by itself",
            secret.unwrap_or_default()
        );
        return Err(Denial::from_refusal(operation, Refusal::forbidden(reason), &dialect));
    }
    let lends = |rules: &[&WebRule], name: &String| rules.iter().any(|rule| rule.also_with.contains(name));
    let further = allowed.iter().take(1).flat_map(|(_, rules)| rules).flat_map(|rule| &rule.also_with);
    let also_with = further.filter(|name| allowed.iter().all(|(_, rules)| lends(rules, name)));
    let also_with = Vec::from_iter(BTreeSet::from_iter(also_with.map(String::as_str)));
    let with_rule = |(operation, rules): (Operation, Vec<&'a WebRule>)| {
        (
            operation.without_attributes(),
            rules.first().map(|rule| &rule.origin).or(connection.connect_rule.as_ref()),
        )
    };
    Ok(Approval {
        operations: allowed.into_iter().map(with_rule).collect(),
        secret,
        also_with,
        rebuilt: None,
        dialect,
        handler: None,
        rewrite: Rewrite::default(),
        question: None,
        new_sources: Vec::new(),
    })
}

#[cfg(test)]
mod tests;

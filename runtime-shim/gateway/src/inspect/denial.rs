//! Words a denial: the request, the rule behind it, and the line that would allow it.

use aee_plan::path_variants::Match;
use aee_plan::{Caller, MatchKey, Origin, WebRule, quote};
use http::StatusCode;

use super::authorizer::Ruling;
use super::dialect::Dialect;
use super::operation::Operation;
use crate::refusal::Refusal;
use crate::remedy::Remedy;

/// A request that is denied, with all that the client and the log are told.
pub struct Denial<'a> {
    pub request: String,
    pub rule: Option<&'a Origin>,
    pub status: StatusCode,
    /// The text that follows the request in the message.
    pub why: String,
    pub dialect: Dialect,
    /// If no rule decides the request, this is how to allow it.
    pub remedy: Option<Box<Remedy>>,
}

impl<'a> Denial<'a> {
    pub fn from_refusal(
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
            remedy: None,
        }
    }

    pub fn from_ruling(
        caller: Option<&Caller>,
        operation: &Operation,
        ruling: Ruling<'a>,
        dialect: &Dialect,
    ) -> Denial<'a> {
        let mut remedy = None;
        let (rule, why) = match ruling {
            Ruling::Denied(rule) => {
                (Some(&rule.origin), format!(" by {}{}", rule.origin, describe_caller(caller, rule)))
            }
            Ruling::Failed(error) => (None, format!(": the policy could not be evaluated: {error}")),
            Ruling::Allowed(near) | Ruling::Default(near) => {
                let narrowed = near.iter().find_map(|rule| near_miss(caller, operation, rule));
                let mut why = narrowed.unwrap_or_default();
                if operation.verb == "subscription" {
                    why += "; only an `http` rule allows a subscription";
                } else {
                    let secret = near.iter().find_map(|rule| rule.with.as_deref());
                    remedy = Some(Box::new(Remedy::for_operation(operation, secret, &near)));
                }
                (None, why)
            }
        };
        Denial {
            request: operation.to_string(),
            rule,
            status: StatusCode::FORBIDDEN,
            why,
            dialect: dialect.clone(),
            remedy,
        }
    }
}

impl Denial<'_> {
    /// Returns the request, why it is denied, and how to allow it.
    pub fn particulars(&self) -> String {
        let remedy = self.remedy.as_ref().map(|remedy| format!("; to allow it, add: {}", remedy.statement));
        format!("{}{}{}", self.request, self.why, remedy.unwrap_or_default())
    }
}

impl std::fmt::Display for Denial<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "denied {}", self.particulars())
    }
}

/// Says why a rule on the same URL does not apply, where the request's own phrase does not show that.
fn near_miss(caller: Option<&Caller>, operation: &Operation, rule: &WebRule) -> Option<String> {
    let named =
        rule.names.is_empty() || rule.names.iter().any(|name| operation.match_name(name) == Match::Surely);
    let known_as = caller.iter().flat_map(|caller| &caller.known_as);
    let why = if !rule.verbs.is_empty()
        && !rule.verbs.iter().any(|verb| *verb == operation.verb || verb == "ANY")
    {
        return None;
    } else if !named {
        // The author's reason tells an agent what to do instead.
        rule.origin
            .because
            .as_ref()
            .map(|_| format!("allows other {}", operation.service.row().names.unwrap_or_default()))?
    } else if !rule.by.is_empty() && !known_as.into_iter().any(|name| rule.by.contains(name)) {
        format!("is for other programs{}", describe_caller(caller, rule))
    } else if !rule.locked.is_empty()
        && !rule.locked.iter().any(|file| operation.matched.contains(&MatchKey::Locked(file.clone())))
    {
        match operation.service.is_registry() {
            true => "allows only the versions that its lockfile held at launch".to_owned(),
            false => "allows only the definitions that its `locked` pins".to_owned(),
        }
    } else {
        rule.attributes.first().map(|_| "has a condition that it does not meet".to_owned())?
    };
    Some(format!(": {} {why}", rule.origin))
}

fn describe_caller(caller: Option<&Caller>, rule: &WebRule) -> String {
    match caller {
        _ if rule.by.is_empty() => String::new(),
        Some(caller) => format!(", and this is {}", quote(&caller.executable)),
        None => ", and this one could not be identified".to_owned(),
    }
}

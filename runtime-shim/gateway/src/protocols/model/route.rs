//! Implements `route model`: a request goes to another endpoint, with none of the first one's credentials.

use std::collections::BTreeSet;

use aee_plan::path_variants::{Match, test_name};
use aee_plan::{ModelApiKind, Name, Route};
use http::{HeaderMap, HeaderName};

use super::apis;
use super::call::InferenceCall;
use super::errors::api_error;
use super::target::base_variants;
use crate::inspect::Connection;
use crate::inspect::authorizer::{RequestFacts, Ruling};
use crate::inspect::denial::Denial;
use crate::inspect::head::RequestHead;
use crate::inspect::operation::Operation;
use crate::inspect::route::RoutedRequest;
use crate::location::Location;
use crate::refusal::Refusal;

/// Besides an API's own headers, only these go along. Any other could name the user's account with the first
/// provider.
const KEPT_HEADERS: [&str; 3] = ["accept", "content-type", "user-agent"];

/// Returns the routed request, or `None` if no route names the model. `asked` has been allowed.
pub fn find<'a>(
    connection: &'a Connection,
    head: &RequestHead,
    call: &InferenceCall,
    asked: &Operation,
) -> Result<Option<RoutedRequest<'a>>, Denial<'a>> {
    let names = |list: &[Name], model: &str, least| {
        list.iter().any(|name| test_name(&name.segments, &[model]) >= least)
    };
    let takes = |route: &Route, model: &String| {
        names(&route.models, model, Match::Possibly) && !names(&route.except, model, Match::Surely)
    };
    let mut routes = connection
        .inspector
        .routes
        .iter()
        .filter(|route| call.models.iter().any(|model| takes(route, model)));
    let Some(route) = routes.next() else { return Ok(None) };
    let refuse = |why: &str| Denial {
        rule: Some(&route.origin),
        ..Denial::from_refusal(
            asked,
            Refusal::forbidden(format!("{} routes it, and {why}", route.origin)),
            &api_error(),
        )
    };
    if let Some(other) =
        routes.find(|other| (&other.to, &other.model, &other.with) != (&route.to, &route.model, &route.with))
    {
        return Err(refuse(&format!("so does {}, differently", other.origin)));
    } else if call.models.len() > 1 {
        return Err(refuse("it names a second model; leave that out"));
    }
    let base = Location::from_rule(&route.to).ok_or_else(|| refuse("the route is damaged"))?;
    let api = call.api();
    let base = base.join(api.missing_prefix(call.endpoint, &base.path).as_slice());
    let model = route.model.clone().or(asked.name.clone());
    let kept = head.headers.iter().filter(|(name, _)| {
        KEPT_HEADERS.contains(&name.as_str())
            || apis::all().any(|api| api.routed_headers().contains(&name.as_str()))
    });
    let headers: HeaderMap = kept.map(|(name, value)| (name.clone(), value.clone())).collect();
    let is_plain = |value: &str| value.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    let parameters =
        head.parameters().filter(|(key, value)| api.routed_parameters().contains(&&**key) && is_plain(value));
    let query =
        parameters.map(|(key, value)| format!("{key}={value}")).reduce(|all, one| format!("{all}&{one}"));
    let has_key_in_query = head.parameters().any(|(key, _)| key.ends_with("key"));
    let is_used = |name: &HeaderName| head.headers.contains_key(name);
    let key_header = api.key_header().filter(|name| is_used(name) || has_key_in_query);
    let key_header =
        key_header.or_else(|| apis::for_kind(ModelApiKind::Anthropic).key_header().filter(is_used));
    let mut location = base.clone();
    location.path.extend(call.endpoint.path_for(model.as_deref().unwrap_or_default()));
    let head = RequestHead { location, headers, query, ..head.clone() };

    let authorizer = &connection.inspector.authorizer;
    let caller = connection.target.caller.as_ref();
    let operation = Operation { name: model, target: base.clone(), ..asked.clone() };
    let mut secret = route.with.as_deref();
    for (target, may_allow) in base_variants(base) {
        let operation = &Operation { target, ..operation.clone() };
        match authorizer.decide(
            &RequestFacts { head: Some(&head), body: operation.body.as_deref(), operation },
            caller,
            false,
        ) {
            Ruling::Allowed(rules) | Ruling::Default(rules) => {
                let bound: BTreeSet<_> =
                    rules.iter().filter(|_| may_allow).filter_map(|rule| rule.with.as_deref()).collect();
                secret = secret.or(bound.first().copied().filter(|_| bound.len() == 1));
            }
            ruling => return Err(Denial::from_ruling(caller, operation, ruling, &api_error())),
        }
    }
    Ok(Some(RoutedRequest {
        operation: operation.without_attributes(),
        head,
        origin: &route.origin,
        secret,
        key_header,
    }))
}

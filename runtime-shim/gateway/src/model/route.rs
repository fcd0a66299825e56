//! `route model`: a request goes to another endpoint, with none of the first one's credentials.

use std::collections::BTreeSet;

use aee_plan::path_variants::{Match, test_name};
use aee_plan::{Name, Origin, Route};
use http::Request;
use http::header::{self, HeaderMap, HeaderValue};

use super::Call;
use crate::inspect::Connection;
use crate::inspect::authorizer::{Facts, Ruling};
use crate::inspect::body::{Body, full};
use crate::inspect::denial::Denial;
use crate::inspect::head::{self, Head};
use crate::inspect::parsed_request::{Dialect, Operation, Refusal};
use crate::location::Location;
use crate::secret::Credential;

/// Any other could name the user's account with the first provider.
const KEPT_HEADERS: [&str; 5] =
    ["accept", "anthropic-beta", "anthropic-version", "content-type", "user-agent"];

pub struct RoutedRequest<'a> {
    pub part: Operation,
    /// The request as it goes there.
    pub head: Head,
    pub origin: &'a Origin,
    pub secret: Option<&'a str>,
}

impl<'a> RoutedRequest<'a> {
    /// `None` if no route names the model. `asked` has been allowed.
    pub fn find(
        connection: &'a Connection,
        head: &Head,
        call: &Call,
        asked: &Operation,
    ) -> Result<Option<Self>, Denial<'a>> {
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
            ..Denial::of(
                asked,
                Refusal::forbidden(format!("{} routes it, and {why}", route.origin)),
                &Dialect::Api,
            )
        };
        if let Some(other) = routes
            .find(|other| (&other.to, &other.model, &other.with) != (&route.to, &route.model, &route.with))
        {
            return Err(refuse(&format!("so does {}, differently", other.origin)));
        } else if call.models.len() > 1 {
            return Err(refuse("it names a second model; leave that out"));
        }
        let base = Location::of_rule(&route.to).ok_or_else(|| refuse("the route is damaged"))?;
        // Anthropic's SDKs add the version to their base URL, and OpenAI's expect it there.
        let lacks_version = base
            .path
            .last()
            .is_none_or(|last| last != "v1" && call.endpoint.tail.first() == Some(&"messages"));
        let base = if lacks_version { base.join(&["v1"]) } else { base };
        let kept = head.headers.iter().filter(|(name, _)| KEPT_HEADERS.contains(&name.as_str()));
        let headers: HeaderMap = kept.map(|(name, value)| (name.clone(), value.clone())).collect();
        let query = head
            .parameters()
            .any(|(key, value)| key == "beta" && value == "true")
            .then(|| "beta=true".to_owned());
        let head = Head { location: base.join(call.endpoint.tail), headers, query, ..head.clone() };

        let (judge, caller) = (&connection.inspector.judge, connection.target.caller.as_ref());
        let part = Operation {
            name: route.model.clone().or(asked.name.clone()),
            target: base.clone(),
            ..asked.clone()
        };
        let mut secret = route.with.as_deref();
        for (target, may_allow) in super::readings(base) {
            let part = &Operation { target, ..part.clone() };
            match judge.decide(&Facts { head: Some(&head), body: part.body.as_deref(), part }, caller, false)
            {
                Ruling::Allowed(rules) | Ruling::Default(rules) => {
                    let bound: BTreeSet<_> =
                        rules.iter().filter(|_| may_allow).filter_map(|rule| rule.with.as_deref()).collect();
                    secret = secret.or(bound.first().copied().filter(|_| bound.len() == 1));
                }
                ruling => return Err(Denial::by(caller, part, ruling, &Dialect::Api)),
            }
        }
        Ok(Some(Self { part: part.bare(), head, origin: &route.origin, secret }))
    }

    /// `original` shows in which header the client's API takes a key.
    pub fn request(
        &self,
        connection: &Connection,
        original: &Head,
        body: bytes::Bytes,
        credential: Option<&Credential<'_>>,
    ) -> Result<Request<Body>, Refusal> {
        let (Head { location, query, .. }, mut headers) = (&self.head, self.head.headers.clone());
        connection.shared.spend(head::bytes(&headers), Some(body.len() as u64))?;
        if let Some(credential) = credential {
            let is_keyed = original.headers.contains_key("x-api-key");
            let place = HeaderValue::from_str(credential.placeholder).ok().filter(|_| is_keyed);
            headers.extend(place.map(|place| (header::HeaderName::from_static("x-api-key"), place)));
            credential.insert(&mut headers, &mut None, false);
        }
        let target = query.iter().fold(location.to_string(), |url, query| format!("{url}?{query}"));
        let mut request = Request::post(target)
            .body(full(body))
            .map_err(|_| Refusal::forbidden("its route is not a valid URL"))?;
        *request.headers_mut() = headers;
        Ok(request)
    }
}

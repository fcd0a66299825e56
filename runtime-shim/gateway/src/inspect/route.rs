//! A request that a `route` sends to another endpoint, with none of the first one's credentials.

use aee_plan::Origin;
use http::{HeaderName, HeaderValue, Request};

use super::body::{Body, full};
use super::head::{self, RequestHead};
use super::operation::Operation;
use crate::refusal::Refusal;
use crate::rules::NetworkRules;
use crate::secret::Credential;

pub struct RoutedRequest<'a> {
    /// What the request asks of the other endpoint.
    pub operation: Operation,
    /// The request as it goes there.
    pub head: RequestHead,
    pub origin: &'a Origin,
    pub secret: Option<&'a str>,
    /// The header in which the client's API takes a key, if that is not `Authorization`.
    pub key_header: Option<HeaderName>,
}

impl RoutedRequest<'_> {
    pub fn request(
        &self,
        rules: &NetworkRules,
        body: bytes::Bytes,
        credential: Option<&Credential<'_>>,
    ) -> Result<Request<Body>, Refusal> {
        let RequestHead { location, query, headers, .. } = &self.head;
        let mut headers = headers.clone();
        rules.charge_upload(head::header_bytes(&headers), Some(body.len() as u64))?;
        if let Some(credential) = credential {
            headers.extend(self.key_header.clone().zip(HeaderValue::from_str(credential.placeholder).ok()));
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

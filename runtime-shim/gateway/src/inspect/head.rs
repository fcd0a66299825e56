//! Reads a request's head, and refuses whatever a server could read differently from us.

use std::borrow::Cow;

use aee_plan::{LOCALHOST, quote};
use http::header::{self, HeaderMap, HeaderName};
use http::request::Parts;
use http::uri::Authority;
use http::{Method, StatusCode, Version};

use super::Connection;
use crate::location::{Location, Site};
use crate::refusal::Refusal;

pub const MAX_HEAD_BYTES: usize = 64 << 10;
pub const MAX_HEADERS: usize = 128;
const MAX_METHOD_BYTES: usize = 20;
const MAX_PATH_BYTES: usize = 8 << 10;
const MAX_PATH_NAMES: usize = 256;

/// These headers ask a server to take the request for another method, path or host.
const OVERRIDES: [&str; 15] = [
    "forwarded",
    "x-envoy-original-path",
    "x-forwarded-host",
    "x-forwarded-method",
    "x-forwarded-prefix",
    "x-forwarded-uri",
    "x-host",
    "x-http-host-override",
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-host",
    "x-original-uri",
    "x-original-url",
    "x-rewrite-url",
];
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "expect",
    "http2-settings",
    "keep-alive",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// The method, URL and headers of a request, once they have been checked.
#[derive(Clone)]
pub struct RequestHead {
    pub method: Method,
    pub version: Version,
    pub websocket: bool,
    pub location: Location,
    /// The path as it was sent.
    pub raw_path: String,
    pub query: Option<String>,
    /// The headers, without `Host` and the hop-by-hop ones.
    pub headers: HeaderMap,
    /// The size of the body, if that is known.
    pub size: Option<u64>,
}

impl RequestHead {
    pub fn read(parts: &Parts, size: Option<u64>, connection: &Connection) -> Result<Self, Refusal> {
        let method = &parts.method;
        let uri = &parts.uri;
        let mut headers = parts.headers.clone();
        let differently =
            |what: &str| Refusal::forbidden(format!("it has {what}, which a server could read differently"));
        if uri.path().len() + uri.query().map_or(0, str::len) + header_bytes(&headers) > MAX_HEAD_BYTES
            || headers.len() > MAX_HEADERS
        {
            let reason = format!("its head is over {} KiB or {MAX_HEADERS} headers", MAX_HEAD_BYTES >> 10);
            return Err(Refusal { status: StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, reason });
        }
        if [Method::CONNECT, Method::TRACE].contains(method) {
            return Err(Refusal::forbidden(format!("{method} does not pass on an inspected host")));
        }
        if !method.as_str().bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'-')
            || method == "WEBSOCKET"
            || method.as_str().len() > MAX_METHOD_BYTES
        {
            return Err(differently("an unusual method"));
        }
        let site = check_host(parts, &mut headers, connection)?;
        let location =
            Location::new(site, uri.path()).map_err(|what| differently(&format!("a path with {what}")))?;
        if uri.path().len() > MAX_PATH_BYTES || location.names().len() > MAX_PATH_NAMES {
            let reason = format!("its path is over {} KiB or {MAX_PATH_NAMES} names", MAX_PATH_BYTES >> 10);
            return Err(Refusal { status: StatusCode::URI_TOO_LONG, reason });
        }
        let mut codings = headers.get_all(header::TRANSFER_ENCODING).iter();
        if let Some(coding) = codings.next()
            && (!coding.as_bytes().eq_ignore_ascii_case(b"chunked")
                || codings.next().is_some()
                || connection.recent_bytes.has_two_lengths(method, uri))
        {
            return Err(Refusal::malformed("its Content-Length and Transfer-Encoding headers conflict"));
        }
        // CGI gives `_` and `-` in a name the same variable.
        if let Some(name) = headers.keys().find(|name| OVERRIDES.contains(&&*dashed(name))) {
            return Err(differently(&format!("the header {name}")));
        }
        if let Some(name) = [header::CONTENT_TYPE, header::CONTENT_ENCODING]
            .iter()
            .find(|name| headers.get_all(*name).iter().count() > 1)
        {
            return Err(differently(&format!("{name} twice")));
        }
        let keys = uri
            .query()
            .into_iter()
            .flat_map(|query| query.split(';'))
            .flat_map(|query| form_urlencoded::parse(query.as_bytes()));
        if keys.into_iter().any(|(key, _)| overrides_method(&key)) {
            return Err(differently("a method override in its query"));
        }
        let websocket = method == Method::GET
            && list_entries(&headers, &header::UPGRADE).any(|protocol| protocol == "websocket");
        let trailers = list_entries(&headers, &header::TE).any(|coding| coding == "trailers");
        remove_hop_by_hop(&mut headers);
        if trailers {
            headers.insert(header::TE, header::HeaderValue::from_static("trailers"));
        }
        let raw_path = uri.path().to_owned();
        let query = uri.query().map(str::to_owned);
        Ok(Self {
            method: method.clone(),
            version: parts.version,
            websocket,
            location,
            raw_path,
            query,
            headers,
            size,
        })
    }

    /// Returns the method as a rule names it.
    pub fn verb(&self) -> &str {
        if self.websocket { "WEBSOCKET" } else { self.method.as_str() }
    }

    pub fn parameters(&self) -> form_urlencoded::Parse<'_> {
        form_urlencoded::parse(self.query.as_deref().unwrap_or_default().as_bytes())
    }

    /// Refuses a compressed body, for callers that check the body as it stands.
    pub fn refuse_compression(&self) -> Result<(), Refusal> {
        match self.header("content-encoding") {
            "" | "identity" => Ok(()),
            _ => Err(Refusal::forbidden("its body is checked, so it cannot be compressed")),
        }
    }

    pub fn has_query(&self) -> bool {
        self.query.as_ref().is_some_and(|query| !query.is_empty())
    }

    /// Returns a header's first value, which is empty if the header is missing or is not text.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    /// Returns the body's media type in lower case. It is empty if it names a character set other than UTF-8.
    pub fn media_type(&self) -> String {
        let written = self.header("content-type").to_ascii_lowercase().replace([' ', '\t', '"'], "");
        let mut parts = written.split(';');
        let media_type = parts.next().unwrap_or_default();
        let usual = parts
            .all(|part| !part.starts_with("charset") || ["charset=utf-8", "charset=utf8"].contains(&part));
        if usual { media_type.to_owned() } else { String::new() }
    }

    pub fn accepts_gzip(&self) -> bool {
        list_entries(&self.headers, &header::ACCEPT_ENCODING)
            .any(|coding| coding.starts_with("gzip") && !coding.ends_with("=0"))
    }
}

/// Returns the one site that the connection, the request target and the `Host` header must all name. Removes
/// that header.
fn check_host(parts: &Parts, headers: &mut HeaderMap, connection: &Connection) -> Result<Site, Refusal> {
    let mut hosts =
        headers.get_all(header::HOST).iter().map(|host| Authority::try_from(host.as_bytes()).ok());
    let named: Vec<_> = parts.uri.authority().cloned().map(Some).into_iter().chain(hosts.next()).collect();
    if hosts.next().is_some() || named.is_empty() {
        return Err(Refusal::malformed("a request needs exactly one Host header"));
    }
    headers.remove(header::HOST);
    let target = &connection.target;
    let scheme = if connection.secure { "https" } else { "http" };
    let agrees = |authority: Option<Authority>| {
        let plain = |authority: &Authority| {
            authority.as_str()
                == authority.port().map_or_else(
                    || authority.host().to_owned(),
                    |port| format!("{}:{}", authority.host(), port.as_u16()),
                )
        };
        let authority = authority
            .filter(plain)
            .ok_or_else(|| Refusal::malformed("its Host header is not a host and port"))?;
        let site = Site::new(connection.secure, authority.host(), authority.port_u16());
        let address = target.name.is_none().then(|| target.dialled.ip());
        let same = match (&target.name, address) {
            (Some(name), _) => *name == site.host,
            (_, Some(address)) if site.host == "localhost" => LOCALHOST.contains(&address),
            _ => site.address == address,
        };
        if !same
            || site.port != target.dialled.port()
            || parts.uri.scheme_str().is_some_and(|given| given != scheme)
        {
            let reason = format!(
                "it names the host {}, which is not the one that was dialled",
                quote(authority.as_str())
            );
            return Err(Refusal::forbidden(reason));
        }
        Ok(Site { address, ..site })
    };
    named
        .into_iter()
        .map(agrees)
        .reduce(Result::and)
        .unwrap_or_else(|| Err(Refusal::malformed("it names no host")))
}

/// Whether some framework takes a parameter of this name for the request's real method.
pub fn overrides_method(key: &str) -> bool {
    // PHP reads a dot or a space in a key as `_`. It and Rack drop spaces and brackets around one.
    let key = key.trim_matches([' ', '[', ']']).to_ascii_lowercase().replace(['.', ' ', '-'], "_");
    ["_method", "__method", "_httpmethod", "$httpmethod", "x_http_method_override", "x_method_override"]
        .contains(&key.as_str())
}

/// Returns a header's name with `-` for each `_`, as CGI does not tell them apart.
pub fn dashed(name: &HeaderName) -> Cow<'_, str> {
    if name.as_str().contains('_') { name.as_str().replace('_', "-").into() } else { name.as_str().into() }
}

/// Returns the entries of a header that is a comma-separated list, in lower case.
pub fn list_entries<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = String> + use<'a> {
    let entries =
        headers.get_all(name).into_iter().flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
    entries
        .map(|entry| String::from_utf8_lossy(entry.trim_ascii()).to_ascii_lowercase())
        .filter(|entry| !entry.is_empty())
}

pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let named: Vec<_> = list_entries(headers, &header::CONNECTION).collect();
    for name in named.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
}

pub fn header_bytes(headers: &HeaderMap) -> usize {
    headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum()
}

//! Signs a request with AWS Signature Version 4, in place of the signature that the client made with a
//! placeholder.
//!
//! The client's signature is not checked, since anyone inside can make one. Only its region and service are
//! kept. The new one covers the host, so it is good nowhere else.

use std::collections::BTreeMap;

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Request, Uri};
use http_body_util::{BodyExt, Limited};
use jiff::Timestamp;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use ring::{digest, hmac};

use super::body::{Body, MAX_LARGE_BYTES, full, too_large};
use super::head::RequestHead;
use crate::refusal::Refusal;
use crate::secret::{AwsKeys, PLACEHOLDER_PREFIX};

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
pub const S3: &str = "s3";
/// S3 takes a signature for this region from a client that knows of no other.
pub const FIRST_REGION: &str = "us-east-1";
const CONTENT_HASH: &str = "x-amz-content-sha256";
const DATE: &str = "x-amz-date";
const SESSION_TOKEN: &str = "x-amz-security-token";
const UNSIGNED: &str = "UNSIGNED-PAYLOAD";
const UNSIGNED_CHUNKS: &str = "STREAMING-UNSIGNED-PAYLOAD-TRAILER";
const MAX_SCOPE_NAME_BYTES: usize = 64;
/// A presigned URL has its signature in these parameters, in version 4 or in version 2.
const PRESIGNING: [&str; 10] = [
    "AWSAccessKeyId",
    "Expires",
    "Signature",
    "X-Amz-Algorithm",
    "X-Amz-Credential",
    "X-Amz-Date",
    "X-Amz-Expires",
    "X-Amz-Security-Token",
    "X-Amz-Signature",
    "X-Amz-SignedHeaders",
];
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const RESERVED_IN_PATH: &AsciiSet = &RESERVED.remove(b'/');

/// What a signature is made for.
#[derive(Debug, PartialEq)]
pub struct SigningScope {
    pub region: String,
    pub service: String,
}

pub fn is_presigning(parameter: &str) -> bool {
    PRESIGNING.iter().any(|name| name.eq_ignore_ascii_case(parameter))
}

/// Returns the scope of the client's own signature, if that has one. Refuses a request that was signed with
/// anything but a placeholder.
pub fn client_scope(head: &RequestHead) -> Result<Option<SigningScope>, Refusal> {
    let parameters = |wanted: &'static str| {
        let named = head.parameters().filter(move |(name, _)| name.eq_ignore_ascii_case(wanted));
        named.map(|(_, value)| value.into_owned())
    };
    let in_header = |value: &HeaderValue| {
        let fields = value.to_str().ok()?.strip_prefix(ALGORITHM)?;
        Some(fields.split([' ', ',']).find_map(|field| field.strip_prefix("Credential="))?.to_owned())
    };
    let in_headers = head.headers.get_all(header::AUTHORIZATION).iter().map(in_header);
    let credentials: Vec<_> = in_headers
        .map(Option::unwrap_or_default)
        .chain(parameters("X-Amz-Credential"))
        .chain(parameters("AWSAccessKeyId"))
        .collect();
    if !credentials.iter().all(|credential| credential.starts_with(PLACEHOLDER_PREFIX)) {
        return Err(Refusal::forbidden(
            "it carries a credential of its own; sign it with the placeholder in AWS_ACCESS_KEY_ID, by version 4",
        ));
    }
    let is_name = |text: &str| {
        (1..=MAX_SCOPE_NAME_BYTES).contains(&text.len())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    match credentials.first().map(|first| Vec::from_iter(first.split('/'))).as_deref() {
        None | Some([_]) => Ok(None),
        Some(&[_, _, region, service, "aws4_request"]) if is_name(region) && is_name(service) => {
            Ok(Some(SigningScope { region: region.to_owned(), service: service.to_owned() }))
        }
        Some(_) => Err(Refusal::malformed("its signature names no region and service")),
    }
}

/// Whether a header belongs to the client's signature, or is one that AWS defines.
pub fn is_aws_header(name: &HeaderName) -> bool {
    name == header::AUTHORIZATION || name.as_str().starts_with("x-amz")
}

/// Signs the request as it stands. Nothing that is signed may be changed afterwards.
pub async fn sign(request: &mut Request<Body>, keys: &AwsKeys, scope: &SigningScope) -> Result<(), Refusal> {
    let content_hash = content_hash(request, scope).await?;
    let now = Timestamp::now().strftime("%Y%m%dT%H%M%SZ").to_string();
    let (uri, path, query) = canonical_target(request.uri(), scope)?;
    let host = uri.authority().map_or("", |authority| authority.as_str()).to_owned();
    *request.uri_mut() = uri;

    let headers = request.headers_mut();
    headers.remove(header::AUTHORIZATION);
    headers.remove(SESSION_TOKEN);
    set(headers, DATE, &now)?;
    if scope.service == S3 || headers.contains_key(CONTENT_HASH) {
        set(headers, CONTENT_HASH, &content_hash)?;
    }
    if let Some(token) = &keys.session_token {
        set(headers, SESSION_TOKEN, token)?;
    }
    let (names, lines) = canonical_headers(headers, host)?;
    let canonical = format!("{}\n{path}\n{query}\n{lines}\n{names}\n{content_hash}", request.method());

    let parts = [now.get(..8).unwrap_or_default(), &scope.region, &scope.service, "aws4_request"];
    let credential_scope = parts.join("/");
    let text = format!("{ALGORITHM}\n{now}\n{credential_scope}\n{}", sha256(canonical.as_bytes()));
    let step = |key: Vec<u8>, text: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
    };
    let signature =
        parts.into_iter().chain([text.as_str()]).fold(format!("AWS4{}", keys.secret).into_bytes(), step);
    let signature = data_encoding::HEXLOWER.encode(&signature);
    let value = format!(
        "{ALGORITHM} Credential={}/{credential_scope}, SignedHeaders={names}, Signature={signature}",
        keys.id
    );
    set(request.headers_mut(), "authorization", &value)
}

/// S3 checks the body against the client's own hash, so an object is streamed. Any other body is read first.
async fn content_hash(request: &mut Request<Body>, scope: &SigningScope) -> Result<String, Refusal> {
    let declared = request.headers().get(CONTENT_HASH).and_then(|value| value.to_str().ok());
    match declared {
        Some(mode) if mode.starts_with("STREAMING-") && mode != UNSIGNED_CHUNKS => Err(Refusal::forbidden(
            "each chunk of its body is signed with the placeholder; turn the client's payload signing off",
        )),
        _ if scope.service == S3 => Ok(declared.unwrap_or(UNSIGNED).to_owned()),
        Some(mode @ (UNSIGNED | UNSIGNED_CHUNKS)) => Ok(mode.to_owned()),
        _ => {
            let body = Limited::new(std::mem::replace(request.body_mut(), full("")), MAX_LARGE_BYTES);
            let bytes = body.collect().await.map_err(|error| match error.downcast::<std::io::Error>() {
                Ok(error) => Refusal::malformed(error),
                Err(_) => too_large(MAX_LARGE_BYTES),
            })?;
            let bytes = bytes.to_bytes();
            let hash = sha256(&bytes);
            *request.body_mut() = full(bytes);
            Ok(hash)
        }
    }
}

/// Returns the URL to send, and its path and query as they are signed.
fn canonical_target(uri: &Uri, scope: &SigningScope) -> Result<(Uri, String, String), Refusal> {
    let encode = |text: &str, reserved| utf8_percent_encode(text, reserved).to_string();
    // S3 signs a path that is encoded once, and the other services one that is encoded twice.
    let (sent_path, signed_path) = if scope.service == S3 {
        let path = encode(&percent_decode_str(uri.path()).decode_utf8_lossy(), RESERVED_IN_PATH);
        (path.clone(), path)
    } else {
        (uri.path().to_owned(), encode(uri.path(), RESERVED_IN_PATH))
    };
    let given = || form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    let is_presigned = given().any(|(_, value)| value.starts_with(PLACEHOLDER_PREFIX));
    let kept = given().filter(|(name, _)| !(is_presigned && is_presigning(name)));
    let mut pairs: Vec<_> =
        kept.map(|(name, value)| (encode(&name, RESERVED), encode(&value, RESERVED))).collect();
    let join = |pairs: &[(String, String)]| {
        Vec::from_iter(pairs.iter().map(|(name, value)| format!("{name}={value}"))).join("&")
    };
    let target = if pairs.is_empty() { sent_path } else { format!("{sent_path}?{}", join(&pairs)) };
    pairs.sort();

    let invalid = || Refusal::malformed("its target is not a valid URL");
    let mut parts = uri.clone().into_parts();
    parts.path_and_query = Some(target.parse().map_err(|_| invalid())?);
    Ok((Uri::from_parts(parts).map_err(|_| invalid())?, signed_path, join(&pairs)))
}

/// Returns the names of the headers that are signed, and a line for each.
fn canonical_headers(headers: &HeaderMap, host: String) -> Result<(String, String), Refusal> {
    let mut signed = BTreeMap::from([("host", vec![host])]);
    for (name, value) in headers {
        if is_aws_header(name) || ["content-md5", "content-type"].contains(&name.as_str()) {
            let text = std::str::from_utf8(value.as_bytes());
            let text = text.map_err(|_| Refusal::malformed(format!("its {name} header is not text")))?;
            signed
                .entry(name.as_str())
                .or_default()
                .push(Vec::from_iter(text.split_ascii_whitespace()).join(" "));
        }
    }
    let lines = signed.iter().map(|(name, values)| format!("{name}:{}\n", values.join(","))).collect();
    Ok((Vec::from_iter(signed.into_keys()).join(";"), lines))
}

fn set(headers: &mut HeaderMap, name: &'static str, text: &str) -> Result<(), Refusal> {
    let mut value = HeaderValue::from_str(text).map_err(|_| Refusal::forbidden("it cannot be signed"))?;
    value.set_sensitive(true);
    headers.insert(name, value);
    Ok(())
}

fn sha256(bytes: &[u8]) -> String {
    data_encoding::HEXLOWER.encode(digest::digest(&digest::SHA256, bytes).as_ref())
}

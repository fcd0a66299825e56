//! Checks the endpoint and the objects of an `s3` rule.
//!
//! An object is written `BUCKET/KEY`, whether a client puts the bucket in the host or in the path.

use super::cursor::{Cursor, Result};
use crate::diagnostic::Code;
use crate::endpoint::Host;
use crate::path::Segment;
use crate::url::{self, Url};
use crate::web::Name;
use std::collections::BTreeSet;

const EXAMPLE: &str = "\"https://s3.example\" objects \"BUCKET/FOLDER/**\"";

/// Reads the URL of the service, which has no bucket in it.
pub fn endpoint(c: &mut Cursor<'_>) -> Result<Url> {
    let raw = c.string("the service's URL", EXAMPLE)?;
    let url = if raw.starts_with("s3://") { None } else { Some(Url::parse(raw, &c.last_span)?.trimmed()) };
    url.filter(|url| url.is_literal() && url.path.is_empty()).ok_or_else(|| {
        let help = format!("name the buckets after it, as in: {EXAMPLE}");
        c.error(Code::BadUrl, "an `s3` rule starts with one endpoint, which has no path and no `*`", help)
    })
}

/// Returns the hosts that put a bucket before the endpoint's name. A bucket that the rule spells out has its own
/// entry, since a wildcard reaches no private address.
pub fn bucket_hosts(endpoint: &Url, objects: &[Name]) -> Vec<Url> {
    let Host::Name(name) = &endpoint.endpoint.host else { return Vec::new() };
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    };
    let buckets = objects.iter().filter_map(|object| object.0.first()?.literal());
    let buckets = BTreeSet::from_iter(buckets.filter(|bucket| bucket.split('.').all(is_label)));
    let hosts = buckets.into_iter().map(|bucket| Host::Name(format!("{bucket}.{name}")));
    let at = |host| {
        let mut url = endpoint.join("**");
        url.endpoint.host = host;
        url
    };
    hosts.chain([Host::Subdomains(name.clone())]).map(at).collect()
}

/// Reads a bucket, a folder or an object, as a request names it.
pub fn object(c: &mut Cursor<'_>) -> Result<Name> {
    read(c).map(|(name, _)| name)
}

/// Reads a rule's pattern. A bucket, or a folder with its final slash, stands for all that is in it.
pub fn object_pattern(c: &mut Cursor<'_>) -> Result<Name> {
    let (name, is_folder) = read(c)?;
    Ok(if is_folder { with_contents(name) } else { name })
}

/// Returns the pattern that also matches what is beneath `name`.
pub fn with_contents(mut name: Name) -> Name {
    if name.0.last() != Some(&Segment::AnyDepth) {
        name.0.push(Segment::AnyDepth);
    }
    name
}

/// Returns the name without a final slash, and whether it is a bucket's or a folder's.
fn read(c: &mut Cursor<'_>) -> Result<(Name, bool)> {
    let raw = c.string("a bucket and a path", "\"BUCKET/FOLDER/**\"")?;
    let raw = raw.strip_prefix("s3://").unwrap_or(raw);
    let bare = raw.strip_suffix('/').unwrap_or(raw);
    if bare.starts_with("arn:") || bare.split('/').any(|part| ["", ".", ".."].contains(&part)) {
        let help = "write the bucket's name and then the path, as in \"acme-data/reports/**\"";
        return Err(c.error(Code::BadName, "this is not a bucket and a path in it", help));
    }
    let segments = url::parse_segments(bare, Code::BadName, &c.last_span)?;
    Ok((Name(segments), bare != raw || !bare.contains('/')))
}

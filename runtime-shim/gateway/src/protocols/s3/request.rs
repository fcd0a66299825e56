//! Says what a request to S3 does to which objects.
//!
//! Only the operations on objects are known. One that has any other parameter, or a header that grants access,
//! could change who may read a bucket, so it is not read as one of them.

use std::collections::BTreeMap;

use aee_registries::Element;
use percent_encoding::percent_decode_str;

use crate::inspect::head::{RequestHead, dashed};
use crate::inspect::sigv4::is_presigning;
use crate::refusal::Refusal;

/// S3 takes no more keys than this in one deletion.
const MAX_DELETIONS: usize = 1000;
const READING: &[&str] = &["attributes", "partNumber", "tagging", "versionId"];
const LISTING: &[&str] = &[
    "continuation-token",
    "delimiter",
    "encoding-type",
    "fetch-owner",
    "key-marker",
    "list-type",
    "location",
    "marker",
    "max-keys",
    "max-uploads",
    "prefix",
    "start-after",
    "upload-id-marker",
    "uploads",
    "version-id-marker",
    "versions",
];
/// Headers that start with these give access to others, redirect visitors, move another object, or lock one.
const CONTROLLING_HEADERS: [&str; 5] = [
    "x-amz-bypass-governance-retention",
    "x-amz-grant-",
    "x-amz-object-lock-",
    "x-amz-rename-source",
    "x-amz-website-redirect-location",
];
const PRIVATE_ACLS: [&str; 3] = ["private", "bucket-owner-full-control", "bucket-owner-read"];

/// What a request does. A name is `BUCKET/KEY`, without a final slash.
#[derive(Debug, PartialEq)]
pub enum ObjectRequest {
    /// The verb is `read`, `write` or `delete`.
    One {
        verb: &'static str,
        name: String,
    },
    Copy {
        from: String,
        to: String,
    },
    /// The listing shows names in `folder`. If it is recursive, it shows those in its subfolders too.
    List {
        folder: String,
        is_recursive: bool,
    },
    /// The keys are in the body.
    DeleteMany,
}

pub fn read(head: &RequestHead, bucket: &str, key: &str) -> Result<ObjectRequest, Refusal> {
    let parameters = parameters(head)?;
    refuse_controlling_headers(head)?;
    let has = |name: &str| parameters.contains_key(name);
    let only = |known: &[&str]| parameters.keys().all(|name| known.contains(&name.as_str()));
    let one = |verb| Ok(ObjectRequest::One { verb, name: object_name(bucket, key)? });
    let is_put = only(&["partNumber", "uploadId"]) || only(&["tagging", "versionId"]);
    match (head.verb(), key) {
        _ if bucket.is_empty() => Err(unknown()),
        ("PUT", _) if head.headers.contains_key("x-amz-copy-source") && is_put && !key.is_empty() => {
            Ok(ObjectRequest::Copy { from: copy_source(head)?, to: object_name(bucket, key)? })
        }
        _ if head.headers.contains_key("x-amz-copy-source") => Err(unknown()),
        ("GET" | "HEAD", "") if only(LISTING) => {
            let prefix = parameters.get("prefix").map_or("", String::as_str);
            let folder = object_name(bucket, prefix.rsplit_once('/').map_or("", |(folder, _)| folder))?;
            let shows_names = head.verb() == "GET" && !(has("location") && parameters.len() == 1);
            let is_recursive = shows_names && parameters.get("delimiter").is_none_or(|mark| mark != "/");
            Ok(ObjectRequest::List { folder, is_recursive })
        }
        ("POST", "") if has("delete") && parameters.len() == 1 => Ok(ObjectRequest::DeleteMany),
        (_, "") => Err(unknown()),
        ("GET" | "HEAD", _) if only(READING) => one("read"),
        ("GET", _) if has("uploadId") && only(&["max-parts", "part-number-marker", "uploadId"]) => {
            one("write")
        }
        ("PUT", _) if is_put => one("write"),
        ("POST", _) if parameters.len() == 1 && (has("uploads") || has("uploadId")) => one("write"),
        ("DELETE", _) if only(&["versionId"]) => one("delete"),
        ("DELETE", _) if only(&["uploadId"]) || only(&["tagging", "versionId"]) => one("write"),
        _ => Err(unknown()),
    }
}

/// Returns the names in the body of a deletion of several objects.
pub fn deleted_names(bucket: &str, body: &[u8]) -> Result<Vec<String>, Refusal> {
    let text = std::str::from_utf8(body).map_err(|_| Refusal::malformed("its body is not UTF-8"))?;
    // Parsers disagree on the text around a comment, and the declaration could name another encoding.
    let (declaration, rest) =
        text.split_once("?>").filter(|_| text.starts_with("<?xml")).unwrap_or(("", text));
    let has_other_encoding =
        declaration.contains("encoding") && !declaration.to_ascii_lowercase().contains("utf-8");
    if has_other_encoding || rest.contains("<!") || rest.contains("<?") {
        return Err(Refusal::forbidden("its body is not plain XML in UTF-8"));
    }
    let list = Element::parse(text, "Delete")
        .map_err(|why| Refusal::malformed(format!("its body cannot be read: {why}")))?;
    let objects = list.all(&["Object"]);
    let is_known = |element: &Element| ["Object", "Quiet"].contains(&element.name.as_str());
    if !(1..=MAX_DELETIONS).contains(&objects.len()) || !list.children.iter().all(is_known) {
        return Err(Refusal::malformed(format!("its body must list from 1 to {MAX_DELETIONS} objects")));
    }
    let name = |object: &Element| match object.all(&["Key"]).as_slice() {
        [key] if key.children.is_empty() && !key.text().is_empty() && key.text() == key.whole_text() => {
            object_name(bucket, key.text())
        }
        _ => Err(Refusal::malformed("each object in its body needs one key, with no space around it")),
    };
    objects.into_iter().map(name).collect()
}

fn unknown() -> Refusal {
    Refusal::forbidden("it does not read, list, write or delete objects, so only an `http` rule allows it")
}

type Parameters = BTreeMap<String, String>;

/// Returns the parameters that say what the request does.
fn parameters(head: &RequestHead) -> Result<Parameters, Refusal> {
    if head.raw_path.contains('+') || head.query.as_ref().is_some_and(|query| query.contains(';')) {
        return Err(Refusal::forbidden(
            "it has a bare `+` or `;`, which servers read differently; encode it",
        ));
    }
    let mut parameters = BTreeMap::new();
    for (name, value) in head.parameters() {
        let is_idle = is_presigning(&name)
            || name.starts_with("response-")
            || ["x-id", "X-Amz-Content-Sha256", "x-amz-checksum-mode"].contains(&&*name);
        if !is_idle && parameters.insert(name.into_owned(), value.into_owned()).is_some() {
            return Err(Refusal::forbidden("it gives a parameter twice"));
        }
    }
    Ok(parameters)
}

fn refuse_controlling_headers(head: &RequestHead) -> Result<(), Refusal> {
    for (name, value) in &head.headers {
        let plain = dashed(name);
        if CONTROLLING_HEADERS.iter().any(|start| plain.starts_with(start))
            || (plain == "x-amz-acl" && !PRIVATE_ACLS.iter().any(|acl| value == acl))
            || (plain == "x-amz-copy-source" && name != "x-amz-copy-source")
            || plain == "x-amz-target"
        {
            return Err(Refusal::forbidden(format!("its {name} header does more than an `s3` rule allows")));
        }
    }
    Ok(())
}

fn copy_source(head: &RequestHead) -> Result<String, Refusal> {
    let unclear = || Refusal::forbidden("the source of its copy is not one bucket and key");
    let written = head.header("x-amz-copy-source");
    let (path, version) = written.split_once("?versionId=").unwrap_or((written, ""));
    if head.headers.get_all("x-amz-copy-source").iter().count() > 1
        || path.contains(['+', '?', '#'])
        || version.contains('&')
    {
        return Err(unclear());
    }
    let path = percent_decode_str(path).decode_utf8().map_err(|_| unclear())?;
    let (bucket, key) = path.strip_prefix('/').unwrap_or(&path).split_once('/').ok_or_else(unclear)?;
    // Some servers decode the header before they cut the version off.
    if key.is_empty() || key.contains('?') { Err(unclear()) } else { object_name(bucket, key) }
}

/// Joins a bucket and a key. Some servers keep objects as files, so a name that a file system would shorten is
/// refused.
fn object_name(bucket: &str, key: &str) -> Result<String, Refusal> {
    let name = if key.is_empty() {
        bucket.to_owned()
    } else {
        format!("{bucket}/{}", key.strip_suffix('/').unwrap_or(key))
    };
    let is_bucket = bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    if !is_bucket || name.split('/').any(|part| part.is_empty() || crate::location::ambiguity(part).is_some())
    {
        return Err(Refusal::forbidden("it names a bucket or a key that servers read differently"));
    }
    Ok(name)
}

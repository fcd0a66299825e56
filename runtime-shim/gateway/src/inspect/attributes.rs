//! Reads the attributes that a `when` condition tests from a request.
//!
//! An attribute that is repeated or unreadable is left out, and a condition that needs it then denies.

use std::borrow::Cow;

use aee_plan::path_variants::matches;
use aee_plan::{Anchor, Attribute, Pattern, Reading, Segment, WebRule};
use serde_json::{Map, Value};

use super::body::RequestBody;
use super::head::{RequestHead, dashed};
use super::operation::Operation;
use crate::json::{self, Ambiguous};
use crate::refusal::Refusal;

/// Everything about one operation that a rule can test.
pub struct RequestFacts<'a> {
    /// This is `None` for a message on a standard stream, which has no HTTP request.
    pub head: Option<&'a RequestHead>,
    /// The request's body, which is parsed only where a condition reads it.
    pub body: Option<&'a Value>,
    pub operation: &'a Operation,
}

pub fn reads_body(rule: &WebRule) -> bool {
    fields_read(rule, "body").next().is_some()
}

/// Returns the outermost names that the rule's condition reads under `root`, which is `query` or `body`.
pub fn fields_read<'a>(rule: &'a WebRule, root: &'a str) -> impl Iterator<Item = &'a str> {
    rule.attributes.iter().filter_map(move |attribute| match attribute.path.as_slice() {
        [own, name, ..] if own == root => Some(name.as_str()),
        _ => None,
    })
}

/// Whether some server would take a parameter that is sent as `key` for the field `name`, or for a part of
/// it.
pub fn is_alike(key: &str, name: &str) -> bool {
    // PHP reads a dot or a space as `_`, Rack drops brackets around a key, and Spring reads `a.b` as a part
    // of `a`.
    let fold = |text: &str| text.trim_matches([' ', '[', ']']).to_lowercase().replace(['.', ' '], "_");
    let key = key.trim_start_matches([' ', '[', ']']);
    let starts = [Some(key), key.split(['[', ']']).next(), key.split(['[', '.']).next()];
    starts.into_iter().flatten().any(|start| fold(start) == fold(name))
}

pub fn is_in_query(head: &RequestHead, name: &str) -> bool {
    let pieces = head.query.iter().flat_map(|query| query.split(';'));
    pieces.flat_map(|piece| form_urlencoded::parse(piece.as_bytes())).any(|(key, _)| is_alike(&key, name))
}

/// Parses the body as JSON, or as a form, which becomes an object of strings.
pub async fn body(head: &RequestHead, request_body: &mut RequestBody) -> Result<Value, Refusal> {
    let media_type = head.media_type();
    let bytes = request_body.unencoded(head).await?;
    if bytes.is_empty() {
        return Ok(Map::new().into());
    } else if media_type == "application/json" || media_type.ends_with("+json") {
        return json::parse(bytes).map_err(Refusal::malformed);
    }
    // Some servers go by the look of a body, and not by its type.
    if media_type != "application/x-www-form-urlencoded" || bytes.trim_ascii_start().starts_with(b"{") {
        return Err(Refusal::forbidden(
            "a condition reads its body, which must then be JSON or a form, with that Content-Type",
        ));
    }
    let mut form = Map::new();
    for (key, value) in form_urlencoded::parse(bytes) {
        // `a[]=1` is read as `a`. A key that is given twice has no one value.
        let name = key.split('[').next().unwrap_or_default();
        let value = if form.contains_key(name) || name != key { Value::Null } else { value.into() };
        form.insert(name.to_owned(), value);
    }
    Ok(form.into())
}

impl RequestFacts<'_> {
    /// Returns an attribute's value, if it has the type that the condition reads it as. `rules` are all that
    /// are being asked about the request.
    pub fn read(
        &self,
        attribute: &Attribute,
        rules: &[&WebRule],
        workspace: &str,
        home: &str,
    ) -> Option<Value> {
        if self.query_contests(&attribute.path, rules) {
            return None;
        }
        let found = self.find(&attribute.path).ok()?;
        match (&attribute.read, found.as_deref()) {
            (Reading::Exists, found) => Some(found.is_some().into()),
            (Reading::Under(pattern), Some(value)) => {
                are_under(value, pattern, workspace, home).map(Value::from)
            }
            (Reading::String, Some(value @ Value::String(_)))
            | (Reading::Boolean, Some(value @ Value::Bool(_))) => Some(value.clone()),
            (Reading::Integer, Some(value)) => value.as_i64().map(Value::from),
            _ => None,
        }
    }

    /// Whether the query puts a field of the body in doubt by having its name too: many servers read the
    /// query and the body as one. A name that only the query has is not in doubt if some rule tests it there.
    fn query_contests(&self, path: &[String], rules: &[&WebRule]) -> bool {
        let (Some(head), [root, name, ..]) = (self.head, path) else { return false };
        let is_tested =
            || rules.iter().flat_map(|rule| fields_read(rule, "query")).any(|tested| tested == name);
        let is_absent = || matches!(self.find(&[root.clone(), name.clone()]), Ok(None));
        root == "body" && is_in_query(head, name) && !(is_tested() && is_absent())
    }

    fn find(&self, path: &[String]) -> Result<Option<Cow<'_, Value>>, Ambiguous> {
        let (root, rest) = path.split_first().ok_or(Ambiguous)?;
        let key = rest.first().map_or("", String::as_str);
        let only = |mut each: Vec<Option<String>>| match (each.pop(), each.is_empty()) {
            (None, _) => Ok(None),
            (Some(Some(text)), true) => Ok(Some(Cow::Owned(text.into()))),
            _ => Err(Ambiguous),
        };
        let head = || self.head.ok_or(Ambiguous);
        let start = match root.as_str() {
            "method" => return only(vec![Some(head()?.verb().to_owned())]),
            "host" => return only(vec![Some(self.operation.target.site.host.clone())]),
            "path" => return only(vec![Some(format!("/{}", head()?.location.path.join("/")))]),
            "ref" | "field" | "package" | "model" => return only(vec![self.operation.name.clone()]),
            "size" => return head()?.size.map(|size| Some(Cow::Owned(size.into()))).ok_or(Ambiguous),
            "query" if head()?.query.as_ref().is_some_and(|query| query.contains(';')) => {
                return Err(Ambiguous);
            }
            "query" => {
                let alike = head()?.parameters().filter(|(own, _)| {
                    own.split('[').next().is_some_and(|own| own.eq_ignore_ascii_case(key)) || own == key
                });
                return only(alike.map(|(own, value)| (own == key).then(|| value.into_owned())).collect());
            }
            "headers" => {
                let alike = head()?.headers.iter().filter(|(own, _)| dashed(own) == key.replace('_', "-"));
                return only(
                    alike
                        .map(|(own, value)| value.to_str().ok().filter(|_| own == key).map(str::to_owned))
                        .collect(),
                );
            }
            "body" => self.operation.body.as_deref().or(self.body),
            _ => self.operation.values.get(root),
        };
        let mut value = Some(start.ok_or(Ambiguous)?);
        for key in rest {
            value = match value {
                Some(Value::Object(map)) => json::field(map, key)?,
                None => None,
                // GraphQL takes one value for a list of one, so a list may hold the key.
                Some(_) => return Err(Ambiguous),
            };
        }
        Ok(value.map(Cow::Borrowed))
    }
}

/// Whether a path, or each path of a list, lies under `pattern`. Returns `None` unless all are plain paths
/// and get the same answer, so that neither the test nor its negation holds for a mixed list. The same goes
/// for an empty one, which a server may take to mean every path.
fn are_under(value: &Value, pattern: &Pattern, workspace: &str, home: &str) -> Option<bool> {
    let start = match pattern.anchor {
        Anchor::Workspace => workspace,
        Anchor::Home => home,
        _ => "",
    };
    let whole = [Pattern::at(start).segments, pattern.segments.clone(), vec![Segment::AnyDepth]].concat();
    let paths = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    // A tool that takes one path may join a list's entries, and a `..` in one would then climb out of another.
    let climbs = |path: &Value| path.as_str().is_some_and(|text| text.split('/').any(|name| name == ".."));
    if value.is_array() && paths.iter().any(climbs) {
        return None;
    }
    let mut answers = paths.iter().map(|path| Some(matches(&whole, &path_names(path.as_str()?, workspace)?)));
    let first = answers.next()?;
    first.filter(|_| answers.all(|answer| answer == first))
}

/// Returns the names in the path `text`, from the root. Returns `None` for text that is not a plain path.
fn path_names<'a>(text: &'a str, workspace: &'a str) -> Option<Vec<&'a str>> {
    let has_scheme = text.find(':').is_some_and(|colon| text.find('/').is_none_or(|slash| colon < slash));
    if text.is_empty() || text.starts_with('~') || has_scheme || text.contains(['\0', '\\']) {
        return None;
    }
    let mut names = Vec::new();
    for name in (if text.starts_with('/') { "" } else { workspace }).split('/').chain(text.split('/')) {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    Some(names)
}

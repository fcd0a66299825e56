//! Parses JSON, YAML or TOML into a tree that knows each value's line, and which of its keys have been read.
//!
//! Looking a key up marks it as read, so that the keys which no importer knows can be reported afterwards.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use aee_lang::Source;
use jsonc_parser::ast::Value as Json;
use jsonc_parser::common::Ranged;
use toml::de::{DeTable, DeValue};
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::TScalarStyle;

use super::{Malformed, Result, malformed};

/// The most values that a document may hold, counting each alias as all that it stands for.
const MAX_VALUES: usize = 200_000;
const MAX_DEPTH: usize = 64;
/// A string counts as one more value for each this many bytes.
const TEXT_BYTES_PER_VALUE: usize = 64;
/// The YAML parser's anchor ID for a node that has no anchor.
const NO_ANCHOR: usize = 0;

/// A value in the document.
pub struct Node {
    pub line: usize,
    /// The number of values in it, itself included. A long string counts as several.
    size: usize,
    value: Value,
}

enum Value {
    Null,
    Text(String),
    /// A number or boolean of JSON or TOML, or a date.
    Bare(String),
    List(Vec<Rc<Node>>),
    Map(Vec<Rc<Entry>>),
}

struct Entry {
    key: String,
    line: usize,
    value: Rc<Node>,
    state: Cell<KeyState>,
}

#[derive(Clone, Copy, PartialEq)]
enum KeyState {
    Unread,
    Read,
    /// The key and everything under it were passed over on purpose.
    Dismissed,
}

#[derive(Clone, Copy)]
pub enum Syntax {
    Json,
    Yaml,
    Toml,
}

/// How a document is laid over another. Mappings are always merged key by key.
#[derive(Clone, Copy)]
pub enum Merge {
    /// Each value replaces the one beneath it.
    Replace,
    /// Lists are joined, and a `true` stays, except under these keys.
    Accumulate { except: &'static [&'static str] },
}

pub fn parse(source: &Source, syntax: Syntax) -> Result<Rc<Node>> {
    match syntax {
        Syntax::Json => json(source),
        Syntax::Yaml => yaml(&source.text),
        Syntax::Toml => toml(source),
    }
}

fn toml(source: &Source) -> Result<Rc<Node>> {
    // The error's message is used alone, since its display quotes a line that may hold a credential.
    let table = DeTable::parse(&source.text).map_err(|error| Malformed {
        line: source.line(error.span().map_or(0, |span| span.start)),
        message: format!("this is not TOML: {}", error.message()),
    })?;
    from_toml(&DeValue::Table(table.into_inner()), 1, source, 0)
}

fn from_toml(value: &DeValue<'_>, line: usize, source: &Source, depth: usize) -> Result<Rc<Node>> {
    if depth > MAX_DEPTH {
        return malformed(line, format!("this nests more than {MAX_DEPTH} deep"));
    }
    let inner = |value, offset| from_toml(value, source.line(offset), source, depth + 1);
    let value = match value {
        DeValue::String(text) => Value::Text(text.to_string()),
        DeValue::Integer(number) => Value::Bare(number.to_string()),
        DeValue::Float(number) => Value::Bare(number.to_string()),
        DeValue::Boolean(truth) => Value::Bare(truth.to_string()),
        DeValue::Datetime(date) => Value::Bare(date.to_string()),
        DeValue::Array(items) => Value::List(
            items.iter().map(|item| inner(item.get_ref(), item.span().start)).collect::<Result<_>>()?,
        ),
        DeValue::Table(table) => {
            let mut fields = Vec::from_iter(table.iter());
            fields.sort_by_key(|(key, _)| key.span().start);
            let mut entries = Vec::new();
            for (key, value) in fields {
                let value = inner(value.get_ref(), key.span().start)?;
                entries.push(Entry::new(key.get_ref().to_string(), value.line, value));
            }
            Value::Map(entries)
        }
    };
    Node::new(line, value)
}

/// Returns `over` laid on `base`.
pub fn merge(base: &Rc<Node>, over: &Rc<Node>, how: Merge) -> Result<Rc<Node>> {
    let value = match (&base.value, &over.value, how) {
        (Value::Map(beneath), Value::Map(above), _) => {
            let mut unmatched: HashMap<_, _> = above.iter().map(|entry| (&entry.key, entry)).collect();
            let mut entries = Vec::new();
            for entry in beneath {
                let Some(upper) = unmatched.remove(&entry.key) else {
                    entries.push(Rc::clone(entry));
                    continue;
                };
                let is_excepted =
                    matches!(how, Merge::Accumulate { except } if except.contains(&entry.key.as_str()));
                let value =
                    merge(&entry.value, &upper.value, if is_excepted { Merge::Replace } else { how })?;
                entries.push(Entry::new(upper.key.clone(), upper.line, value));
            }
            entries.extend(above.iter().filter(|entry| unmatched.contains_key(&entry.key)).cloned());
            Value::Map(entries)
        }
        (Value::List(beneath), Value::List(above), Merge::Accumulate { .. }) => {
            Value::List([beneath.as_slice(), above].concat())
        }
        (Value::Bare(truth), Value::Bare(_), Merge::Accumulate { .. }) if truth == "true" => {
            return Ok(Rc::clone(base));
        }
        (_, Value::Null, _) => return Ok(Rc::clone(base)),
        _ => return Ok(Rc::clone(over)),
    };
    Node::new(over.line, value)
}

/// Parses JSON. Comments and trailing commas are allowed.
fn json(source: &Source) -> Result<Rc<Node>> {
    let options = jsonc_parser::ParseOptions {
        allow_loose_object_property_names: false,
        allow_missing_commas: false,
        allow_single_quoted_strings: false,
        ..Default::default()
    };
    let parsed =
        jsonc_parser::parse_to_ast(&source.text, &Default::default(), &options).map_err(|error| {
            Malformed { line: error.line_display(), message: format!("this is not JSON: {}", error.kind()) }
        })?;
    parsed.value.map_or_else(|| malformed(1, "the file is empty"), |value| from_json(value, source))
}

fn from_json(value: Json<'_>, source: &Source) -> Result<Rc<Node>> {
    let line = source.line(value.start());
    Node::new(
        line,
        match value {
            Json::NullKeyword(_) => Value::Null,
            Json::StringLit(text) => Value::Text(text.value.into_owned()),
            Json::NumberLit(number) => Value::Bare(number.value.to_owned()),
            Json::BooleanLit(truth) => Value::Bare(truth.value.to_string()),
            Json::Array(list) => Value::List(
                list.elements.into_iter().map(|one| from_json(one, source)).collect::<Result<_>>()?,
            ),
            Json::Object(object) => {
                let each = object.properties.into_iter().map(|field| {
                    Ok((
                        source.line(field.start()),
                        field.name.into_string(),
                        from_json(field.value, source)?,
                    ))
                });
                map(each.collect::<Result<_>>()?)?
            }
        },
    )
}

/// Builds a mapping. The entries under YAML's merge key `<<` are added after the others, and override none.
fn map(fields: Vec<(usize, String, Rc<Node>)>) -> Result<Value> {
    let mut keys = HashSet::new();
    let mut entries = Vec::new();
    let mut merged = Vec::new();
    for (line, key, value) in fields {
        if !keys.insert(key.clone()) {
            return malformed(line, format!("`{key}` is given twice"));
        } else if key != "<<" {
            entries.push(Entry::new(key, line, value));
        } else if let Value::List(several) = &value.value {
            merged.extend(several.iter().cloned());
        } else {
            merged.push(value);
        }
    }
    for other in merged {
        entries.extend(other.fields()?.iter().filter(|entry| keys.insert(entry.key.clone())).cloned());
    }
    Ok(Value::Map(entries))
}

/// Parses a file that holds one YAML document.
fn yaml(text: &str) -> Result<Rc<Node>> {
    let mut parser = Parser::new_from_str(text);
    let mut anchors = HashMap::new();
    // The stack of open lists and mappings, each with its line, anchor and items. The first stands for the
    // file.
    let mut open = vec![(1, NO_ANCHOR, Vec::<Rc<Node>>::new())];
    loop {
        let (event, at) = parser.next_token().map_err(|error| Malformed {
            line: error.marker().line(),
            message: format!("this is not YAML: {}", error.info()),
        })?;
        let (anchor, node) = match event {
            Event::StreamEnd => break,
            Event::SequenceStart(..) | Event::MappingStart(..) if open.len() > MAX_DEPTH => {
                return malformed(at.line(), format!("this nests more than {MAX_DEPTH} deep"));
            }
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                open.push((at.line(), anchor, Vec::new()));
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let (line, anchor, items) = open.pop().unwrap_or_default();
                let field =
                    |[key, value]: &[Rc<Node>; 2]| Ok((key.line, key.text()?.to_owned(), Rc::clone(value)));
                let value = match event {
                    Event::SequenceEnd => Value::List(items),
                    _ => map(items.as_chunks().0.iter().map(field).collect::<Result<_>>()?)?,
                };
                (anchor, Node::new(line, value)?)
            }
            Event::Scalar(text, style, anchor, _) => {
                let is_null = style == TScalarStyle::Plain && ["", "~", "null"].contains(&text.as_str());
                (anchor, Node::new(at.line(), if is_null { Value::Null } else { Value::Text(text) })?)
            }
            Event::Alias(anchor) => match anchors.get(&anchor) {
                Some(node) => (NO_ANCHOR, Rc::clone(node)),
                None => return malformed(at.line(), "this alias stands inside what it names"),
            },
            _ => continue,
        };
        anchors.insert(anchor, Rc::clone(&node));
        if let Some((.., items)) = open.last_mut() {
            items.push(node);
        }
    }
    let mut documents =
        open.into_iter().flat_map(|(.., items)| items).filter(|one| !matches!(one.value, Value::Null));
    match (documents.next(), documents.next()) {
        (Some(only), None) => Ok(only),
        (_, Some(second)) => malformed(second.line, "a second document starts here; import each by itself"),
        _ => malformed(1, "the file is empty"),
    }
}

impl Entry {
    fn new(key: String, line: usize, value: Rc<Node>) -> Rc<Self> {
        Rc::new(Self { key, line, value, state: Cell::new(KeyState::Unread) })
    }
}

impl Node {
    fn new(line: usize, value: Value) -> Result<Rc<Self>> {
        let size = 1 + match &value {
            Value::List(items) => items.iter().map(|item| item.size).sum(),
            Value::Map(entries) => entries.iter().map(|entry| entry.value.size).sum(),
            Value::Text(text) => text.len() / TEXT_BYTES_PER_VALUE,
            _ => 0,
        };
        if size > MAX_VALUES {
            return malformed(line, format!("this holds more than {MAX_VALUES} values"));
        }
        Ok(Rc::new(Self { line, size, value }))
    }

    fn fields(&self) -> Result<&[Rc<Entry>]> {
        match &self.value {
            Value::Map(entries) => Ok(entries),
            _ => malformed(self.line, "expected named fields here"),
        }
    }

    fn take(&self, key: &str, state: KeyState) -> Result<Option<&Entry>> {
        let found =
            self.fields()?.iter().find(|entry| entry.key == key).inspect(|entry| entry.state.set(state));
        Ok(found.map(|entry| &**entry).filter(|entry| !matches!(entry.value.value, Value::Null)))
    }

    /// Returns a field's value, and marks it as read. A null counts as absent.
    pub fn get(&self, key: &str) -> Result<Option<&Self>> {
        Ok(self.take(key, KeyState::Read)?.map(|entry| &*entry.value))
    }

    /// Returns a field's value for [`merge`]. Its keys are not reported with this node's, so the caller
    /// reports those of the result.
    pub fn detach(&self, key: &str) -> Result<Option<Rc<Self>>> {
        Ok(self.take(key, KeyState::Dismissed)?.map(|entry| Rc::clone(&entry.value)))
    }

    /// Returns this mapping without `key`.
    pub fn without(&self, key: &str) -> Result<Rc<Self>> {
        let kept = self.fields()?.iter().filter(|entry| entry.key != key);
        Self::new(self.line, Value::Map(kept.cloned().collect()))
    }

    pub fn require(&self, key: &str) -> Result<&Self> {
        self.get(key)?.map_or_else(|| malformed(self.line, format!("`{key}` is missing here")), Ok)
    }

    /// Passes over a field and everything in it. Returns its line, unless it is absent, false or empty.
    pub fn dismiss(&self, key: &str) -> Result<Option<usize>> {
        let says_something = |entry: &&Entry| match &entry.value.value {
            Value::Text(text) | Value::Bare(text) => !["", "false"].contains(&text.as_str()),
            _ => entry.value.size > 1,
        };
        Ok(self.take(key, KeyState::Dismissed)?.filter(says_something).map(|entry| entry.line))
    }

    /// Whether this is a mapping with one of `keys`. It marks nothing as read.
    pub fn has_any(&self, keys: &[&str]) -> bool {
        self.fields().is_ok_and(|entries| entries.iter().any(|entry| keys.contains(&entry.key.as_str())))
    }

    /// Returns each key with its value, and marks it as read when it is reached.
    pub fn entries(&self) -> Result<impl Iterator<Item = (&str, &Self)>> {
        Ok(self
            .fields()?
            .iter()
            .inspect(|entry| entry.state.set(KeyState::Read))
            .map(|entry| (&*entry.key, &*entry.value)))
    }

    /// Returns the entries of a field that is a mapping. An absent field has none.
    pub fn table(&self, key: &str) -> Result<Vec<(&str, &Self)>> {
        Ok(self.get(key)?.map(Self::entries).transpose()?.into_iter().flatten().collect())
    }

    /// Passes over the keys that have not been read, and returns each with its line.
    pub fn dismiss_rest(&self) -> Result<Vec<(usize, &str)>> {
        let unread = self.fields()?.iter().filter(|entry| entry.state.get() == KeyState::Unread);
        let dismissed = unread.inspect(|entry| entry.state.set(KeyState::Dismissed));
        Ok(dismissed.map(|entry| (entry.line, entry.key.as_str())).collect())
    }

    /// Returns the items of a list field. An absent field has none.
    pub fn list(&self, key: &str) -> Result<Vec<&Self>> {
        match self.get(key)? {
            None => Ok(Vec::new()),
            Some(Self { value: Value::List(items), .. }) => Ok(items.iter().map(|item| &**item).collect()),
            Some(other) => malformed(other.line, format!("`{key}` must be a list")),
        }
    }

    /// Returns the strings of a list field, each with its line.
    pub fn texts(&self, key: &str) -> Result<Vec<(usize, &str)>> {
        self.list(key)?.into_iter().map(|item| Ok((item.line, item.text()?))).collect()
    }

    pub fn text(&self) -> Result<&str> {
        if let Value::Text(text) = &self.value {
            Ok(text)
        } else {
            malformed(self.line, "expected text here")
        }
    }

    pub fn optional_text(&self, key: &str) -> Result<Option<&str>> {
        self.get(key)?.map(Self::text).transpose()
    }

    /// Parses a scalar. `what` describes the expected value in the error.
    pub fn parse<T: std::str::FromStr>(&self, what: &str) -> Result<T> {
        let text = if let Value::Text(text) | Value::Bare(text) = &self.value { text } else { "" };
        text.to_ascii_lowercase().parse().or_else(|_| malformed(self.line, format!("expected {what} here")))
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.get(key)?.map(|value| value.parse("true or false")).transpose()
    }

    /// Calls `report` once with the line and the name of each key that was neither read nor dismissed.
    pub fn report_unread(&self, report: &mut dyn FnMut(usize, &str)) {
        match &self.value {
            Value::List(items) => {
                for item in items {
                    item.report_unread(report);
                }
            }
            Value::Map(entries) => {
                for entry in entries {
                    match entry.state.replace(KeyState::Dismissed) {
                        KeyState::Unread => report(entry.line, &entry.key),
                        KeyState::Read => entry.value.report_unread(report),
                        KeyState::Dismissed => {}
                    }
                }
            }
            _ => {}
        }
    }
}

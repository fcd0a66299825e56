//! Tells apart the rules that share a URL or a server, by a name or a value that each one needs a request to have.
//!
//! Like every index, this may return too many rules, but never too few.

use std::collections::{BTreeMap, HashMap};
use std::mem::discriminant;

use crate::comparison::Comparison;
use crate::policy::{Kind, Rule};
use crate::web::{Check, Name, Service, Test, Value, Web};

/// What a request says of itself beyond its URL. The default says nothing, and so rules out no rule.
#[derive(Clone, Copy, Default)]
pub struct Particulars<'a> {
    pub name: Option<&'a Name>,
    /// Returns the values of an attribute.
    pub attribute: Option<&'a AttributeLookup<'a>>,
}

/// Looks up an attribute of a request. It returns `None` if the request leaves the attribute out. Otherwise
/// it returns one value, the several entries of a list, or no value if the attribute is in doubt.
pub type AttributeLookup<'a> = dyn Fn(&[String]) -> Option<Vec<Value>> + 'a;

type ByText = HashMap<String, Vec<usize>>;

#[derive(Default)]
pub struct RulesOnUrl {
    unkeyed: Vec<usize>,
    /// The rules that list names, by the text that each name starts with.
    by_name: ByText,
    /// The rules whose condition needs an attribute to start with some text, with one value to show its type.
    by_value: BTreeMap<Vec<String>, (Value, ByText)>,
}

impl RulesOnUrl {
    pub fn add(&mut self, position: usize, rule: &Rule) {
        // A push opens with a handshake, to which a rule applies whatever its refs and its condition are.
        let web = match &rule.kind {
            Kind::Web(web) | Kind::Stdio(_, web) if web.service != Service::GitPush => web,
            _ => return self.unkeyed.push(position),
        };
        if let Some(names) = web.names.as_ref().filter(|_| !web.transitive) {
            for name in &names.list {
                self.by_name.entry(name.literal_start()).or_default().push(position);
            }
        } else if let Some((path, value)) = needed_start(web)
            && let (example, rules) =
                self.by_value.entry(path.clone()).or_insert((value.clone(), ByText::new()))
            && discriminant(example) == discriminant(&value)
        {
            rules.entry(text_of(&value)).or_default().push(position);
        } else {
            self.unkeyed.push(position);
        }
    }

    pub fn find(&self, Particulars { name, attribute }: Particulars<'_>) -> Vec<usize> {
        let mut found = vec![&self.unkeyed];
        // A `deny` ignores the host of a file's URI.
        match name.map(Name::literal_start) {
            Some(start) if !start.starts_with("file:") => {
                found.extend(starting(&self.by_name, &start));
            }
            _ => found.extend(self.by_name.values()),
        }
        for (path, (example, rules)) in &self.by_value {
            match attribute.and_then(|look_up| look_up(path)).as_deref() {
                Some([value]) if discriminant(value) == discriminant(example) => {
                    found.extend(starting(rules, &text_of(value)))
                }
                _ => found.extend(rules.values()),
            }
        }
        found.into_iter().flatten().copied().collect()
    }
}

/// Returns the rules under each text with which `text` starts.
fn starting<'a>(rules: &'a ByText, text: &str) -> Vec<&'a Vec<usize>> {
    (0..=text.len()).filter_map(|end| rules.get(text.get(..end)?)).collect()
}

fn text_of(value: &Value) -> String {
    if let Value::String(text) = value { text.clone() } else { value.to_string() }
}

/// Returns an attribute, and how its value must start for the rule's condition not to be false.
fn needed_start(web: &Web) -> Option<(&Vec<String>, Value)> {
    let conjuncts = match web.when.as_ref()? {
        Test::All(tests) => tests.as_slice(),
        test => std::slice::from_ref(test),
    };
    conjuncts.iter().find_map(|test| match test {
        Test::Attribute(path, Check::Compare(Comparison::Equal, value)) => Some((path, value.clone())),
        Test::Attribute(path, Check::Like(glob)) => Some((path, Value::String(glob.0.first()?.clone()))),
        _ => None,
    })
}

//! Turns the `when` of an inspected rule into a formula.
//!
//! An attribute's text and its reading as a path are taken to be unrelated, and so are `host` and the URL's
//! host. That can only make a request seem possible which is not.

use aee_lang::{Check, Comparison, Glob, PathPattern, Places, Test, Value};

use super::files;
use crate::logic::{
    Assignment, Atom, AttributeFacet, ENTRY, Formula, Normalization, Pattern, RequestPart, all, any, atom,
    flag, text,
};

/// These are the values of [`AttributeFacet::Type`], as bits. The first is for an attribute that is missing.
const MISSING: u32 = 1;
const STRING: u32 = 2;
const INTEGER: u32 = 4;
const TRUE: u32 = 8;
const FALSE: u32 = 16;
const LIST: u32 = 32;

pub type Accepts<'a> = &'a dyn Fn(&str) -> bool;

/// Supplies the attributes that are other parts of the request, such as its method and its path.
pub struct ConditionContext<'a> {
    pub places: &'a Places,
    /// This returns the formula that the method is one of those that a test accepts.
    pub method: &'a dyn Fn(Accepts<'_>) -> Formula,
    /// This returns the formula that the path matches a glob.
    pub path: &'a dyn Fn(&Glob) -> Formula,
}

impl ConditionContext<'_> {
    /// Returns the formula that `test` evaluates to `wanted`. On an attribute that is missing or mistyped, it
    /// is neither true nor false.
    pub fn evaluates_to(&self, test: &Test, wanted: bool) -> Formula {
        let each =
            |tests: &[Test]| tests.iter().map(|test| self.evaluates_to(test, wanted)).collect::<Vec<_>>();
        match test {
            Test::Any(tests) if wanted => any(each(tests)),
            Test::All(tests) if !wanted => any(each(tests)),
            Test::Any(tests) | Test::All(tests) => all(each(tests)),
            Test::Not(inner) => self.evaluates_to(inner, !wanted),
            Test::Attribute(path, check) => {
                let (typed, holds) = self.check(path, check);
                let single = all([typed, if wanted { holds } else { !holds }]);
                match (check, path.first().map(String::as_str)) {
                    (Check::Under(pattern), Some("args" | "body")) => {
                        any([single, self.list_under(path, pattern, wanted)])
                    }
                    _ => single,
                }
            }
        }
    }

    /// Returns the formula that the attribute is a list of paths, for each of which `under` is `wanted`.
    fn list_under(&self, path: &[String], pattern: &PathPattern, wanted: bool) -> Formula {
        let part = |facet| RequestPart::Attribute(path.to_vec(), facet);
        let inside = files::covers(&ENTRY, pattern, self.places);
        let of_each = all([files::plain_path(ENTRY), if wanted { inside } else { !inside }]);
        all([
            atom(part(AttributeFacet::Type), Atom::Among(LIST)),
            atom(part(AttributeFacet::Entries), Atom::Every(of_each)),
        ])
    }

    /// Returns the formulas that the attribute has the right type, and that the check holds.
    fn check(&self, path: &[String], check: &Check) -> (Formula, Formula) {
        let part = |facet| RequestPart::Attribute(path.to_vec(), facet);
        let of_type = |types| atom(part(AttributeFacet::Type), Atom::Among(types));
        let like = |glob: &Glob| match path.first().map_or("", String::as_str) {
            "method" => (all([]), (self.method)(&|method| glob.matches(method))),
            "path" => (all([]), (self.path)(glob)),
            "ref" | "field" | "package" | "model" => {
                let normalization = Normalization { splits: true, ..Normalization::default() };
                (all([]), text(RequestPart::Name, Pattern::like("\0", glob, normalization)))
            }
            _ => (
                of_type(STRING),
                text(part(AttributeFacet::Text), Pattern::like("", glob, Normalization::default())),
            ),
        };
        let signed = |operator, (typed, equal): (_, Formula)| {
            (typed, if operator == Comparison::Equal { equal } else { !equal })
        };
        match check {
            Check::Exists => (all([]), !of_type(MISSING)),
            Check::Like(glob) => like(glob),
            Check::Under(pattern) => {
                let typed = [
                    of_type(STRING),
                    flag(part(AttributeFacet::IsPath), true),
                    files::plain_path(part(AttributeFacet::Path)),
                ];
                (all(typed), files::covers(&part(AttributeFacet::Path), pattern, self.places))
            }
            Check::Compare(operator, Value::String(text)) => {
                signed(*operator, like(&Glob(vec![text.clone()])))
            }
            Check::Compare(operator, Value::Boolean(truth)) => {
                signed(*operator, (of_type(TRUE | FALSE), of_type(if *truth { TRUE } else { FALSE })))
            }
            Check::Compare(operator, Value::Integer(number)) => {
                let between = |least, most| atom(part(AttributeFacet::Number), Atom::Between(least, most));
                let number = i128::from(*number);
                let least = i128::from(i64::MIN);
                let most = i128::from(i64::MAX);
                let holds = match operator {
                    Comparison::Equal => between(number, number),
                    Comparison::NotEqual => !between(number, number),
                    Comparison::Less => between(least, number - 1),
                    Comparison::LessOrEqual => between(least, number),
                    Comparison::Greater => between(number + 1, most),
                    Comparison::GreaterOrEqual => between(number, most),
                };
                let is_count = matches!(path, [only] if only == "size" || only == "max_output");
                (all([of_type(INTEGER), between(if is_count { 0 } else { least }, most)]), holds)
            }
        }
    }
}

/// Returns the attributes that a request has, with their values. A list is given once for each entry.
pub fn values(assignment: &Assignment, places: &Places) -> Vec<(Vec<String>, Value)> {
    let given = |part: &RequestPart| {
        let RequestPart::Attribute(path, AttributeFacet::Type) = part else { return Vec::new() };
        let facet = |facet| RequestPart::Attribute(path.clone(), facet);
        let values = match 1 << assignment.number(part) {
            STRING if assignment.number(&facet(AttributeFacet::IsPath)) == 1 => {
                vec![path_value(assignment.text(&facet(AttributeFacet::Path)), places)]
            }
            STRING => vec![Value::String(assignment.text(&facet(AttributeFacet::Text)).to_owned())],
            INTEGER => vec![Value::Integer(assignment.number(&facet(AttributeFacet::Number)) as i64)],
            found @ (TRUE | FALSE) => vec![Value::Boolean(found == TRUE)],
            LIST => {
                let entries = assignment.list(&facet(AttributeFacet::Entries));
                // A lone entry is repeated, or it would be read as a string.
                let repeated = entries.iter().cycle().take(entries.len().max(2));
                repeated.map(|entry| path_value(entry.text(&ENTRY), places)).collect()
            }
            _ => Vec::new(),
        };
        values.into_iter().map(|value| (path.clone(), value)).collect()
    };
    assignment.0.keys().flat_map(given).collect()
}

/// Returns a path that the search found as a request would give it: from the workspace, if it is there.
fn path_value(found: &str, places: &Places) -> Value {
    let is_in_workspace = files::anchored(found, [].iter(), places).anchor == aee_lang::Anchor::Workspace;
    let whole = found.replace('\0', "/");
    Value::String(match whole.strip_prefix(&places.workspace) {
        Some(rest) if is_in_workspace => format!(".{rest}"),
        _ if whole.is_empty() => "/".to_owned(),
        _ => whole,
    })
}

//! A `when` on an inspected request.
//!
//! An attribute's text and its reading as a path are taken to be unrelated, and so are `host` and the URL's host.
//! That can only make a request seem possible which is not.

use aee_lang::{Check, Comparison, Glob, Places, Test, Value};

use super::files;
use crate::logic::{Atom, Facet, Formula, Model, Part, Pattern, Reading, all, any, atom, flag, text};

/// The values of [`Facet::Type`], as bits. The first is for an attribute that is missing.
const MISSING: u32 = 1;
const STRING: u32 = 2;
const INTEGER: u32 = 4;
const TRUE: u32 = 8;
const FALSE: u32 = 16;

pub type Accepts<'a> = &'a dyn Fn(&str) -> bool;

/// Where the attributes come from that are other parts of the request.
pub struct Context<'a> {
    pub places: &'a Places,
    /// Whether the method is one of those that a test accepts.
    pub method: &'a dyn Fn(Accepts<'_>) -> Formula,
    /// Whether the path matches.
    pub path: &'a dyn Fn(&Glob) -> Formula,
}

impl Context<'_> {
    /// Whether `test` comes out as `wanted`. On what is missing or mistyped it comes out as neither.
    pub fn is(&self, test: &Test, wanted: bool) -> Formula {
        let each = |tests: &[Test]| tests.iter().map(|test| self.is(test, wanted)).collect::<Vec<_>>();
        match test {
            Test::Any(tests) if wanted => any(each(tests)),
            Test::All(tests) if !wanted => any(each(tests)),
            Test::Any(tests) | Test::All(tests) => all(each(tests)),
            Test::Not(inner) => self.is(inner, !wanted),
            Test::Attribute(path, check) => {
                let (typed, holds) = self.check(path, check);
                all([typed, if wanted { holds } else { !holds }])
            }
        }
    }

    fn check(&self, path: &[String], check: &Check) -> (Formula, Formula) {
        let part = |facet| Part::Attribute(path.to_vec(), facet);
        let of_type = |types| atom(part(Facet::Type), Atom::Among(types));
        let like = |glob: &Glob| match path.first().map_or("", String::as_str) {
            "method" => (all([]), (self.method)(&|method| glob.matches(method))),
            "path" => (all([]), (self.path)(glob)),
            "ref" | "field" | "package" | "model" => {
                let reading = Reading { splits: true, ..Reading::default() };
                (all([]), text(Part::Name, Pattern::like("\0", glob, reading)))
            }
            _ => (of_type(STRING), text(part(Facet::Text), Pattern::like("", glob, Reading::default()))),
        };
        let signed = |operator, (typed, equal): (_, Formula)| {
            (typed, if operator == Comparison::Equal { equal } else { !equal })
        };
        match check {
            Check::Exists => (all([]), !of_type(MISSING)),
            Check::Like(glob) => like(glob),
            Check::Under(pattern) => {
                let typed =
                    [of_type(STRING), flag(part(Facet::IsPath), true), files::plain_path(part(Facet::Path))];
                (all(typed), files::covers(&part(Facet::Path), pattern, self.places))
            }
            Check::Compare(operator, Value::String(text)) => {
                signed(*operator, like(&Glob(vec![text.clone()])))
            }
            Check::Compare(operator, Value::Boolean(truth)) => {
                signed(*operator, (of_type(TRUE | FALSE), of_type(if *truth { TRUE } else { FALSE })))
            }
            Check::Compare(operator, Value::Integer(number)) => {
                let between = |least, most| atom(part(Facet::Number), Atom::Between(least, most));
                let (number, least, most) = (i128::from(*number), i64::MIN.into(), i64::MAX.into());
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

/// The attributes that a request has.
pub fn values(model: &Model, places: &Places) -> Vec<(Vec<String>, Value)> {
    let value = |part: &Part| {
        let Part::Attribute(path, Facet::Type) = part else { return None };
        let facet = |facet| Part::Attribute(path.clone(), facet);
        let value = match 1 << model.number(part) {
            STRING if model.number(&facet(Facet::IsPath)) == 1 => {
                let path = files::anchored(model.text(&facet(Facet::Path)), [].iter(), places);
                let start = if path.anchor == aee_lang::Anchor::Workspace { "." } else { "" };
                let whole = model.text(&facet(Facet::Path)).replace('\0', "/");
                let rest =
                    whole.strip_prefix(&places.workspace).filter(|_| !start.is_empty()).unwrap_or(&whole);
                Value::String(if whole.is_empty() { "/".to_owned() } else { format!("{start}{rest}") })
            }
            STRING => Value::String(model.text(&facet(Facet::Text)).to_owned()),
            INTEGER => Value::Integer(model.number(&facet(Facet::Number)) as i64),
            found @ (TRUE | FALSE) => Value::Boolean(found == TRUE),
            _ => return None,
        };
        Some((path.clone(), value))
    };
    model.0.keys().filter_map(value).collect()
}

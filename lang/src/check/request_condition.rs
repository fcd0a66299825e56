//! Checks a `when { ... }` on an inspected request.
//!
//! Each attribute must belong to the service, and be tested as the type that it has. Only `args` and `body`
//! can hold values of any type.

use super::cursor::Result;
use crate::ast::{Expr, ExprKind};
use crate::comparison::Comparison;
use crate::diagnostic::{Code, Diagnostic, Span};
use crate::path::PathPattern;
use crate::text::{Glob, unescape};
use crate::web::{Check, Service, Test, Value};

pub fn check(expr: &Expr<'_>, service: Service) -> Result<Test> {
    let each = |exprs: &[Expr<'_>]| exprs.iter().map(|expr| check(expr, service)).collect::<Result<Vec<_>>>();
    let (path, check) = match &expr.unwrapped().kind {
        ExprKind::Any(exprs) => return each(exprs).map(Test::Any),
        ExprKind::All(exprs) => return each(exprs).map(Test::All),
        ExprKind::Not(inner) => return check(inner, service).map(|inner| Test::Not(Box::new(inner))),
        ExprKind::Compare(left, operator, right) => {
            let (name, operator, value) = match (literal(left), literal(right)) {
                (None, Some(value)) => (left, *operator, value),
                (Some(value), None) => (right, flipped(*operator), value),
                _ => {
                    return Err(bad_condition(
                        &expr.span,
                        "an attribute is compared with a \"string\", an integer, true or false",
                    ));
                }
            };
            if !matches!(operator, Comparison::Equal | Comparison::NotEqual)
                && !matches!(value, Value::Integer(_))
            {
                return Err(bad_condition(&expr.span, "only integers have an order"));
            }
            (word(name)?.to_owned(), Check::Compare(operator, value))
        }
        ExprKind::WordOperator(left, operator, right) => match (*operator, &right.unwrapped().kind) {
            ("has", ExprKind::Word(part) | ExprKind::String(part)) => {
                (format!("{}.{part}", word(left)?), Check::Exists)
            }
            ("like", ExprKind::String(raw)) => (word(left)?.to_owned(), Check::Like(Glob::parse(raw))),
            ("under", ExprKind::String(raw)) => {
                let path = PathPattern::parse(raw, &right.span)?.refuse_parent_dir(&right.span)?;
                (word(left)?.to_owned(), Check::Under(path))
            }
            _ => {
                return Err(bad_condition(
                    &expr.span,
                    "the operators in words are: like \"PATTERN\", has NAME and under \"PATH\"",
                ));
            }
        },
        _ => (word(expr)?.to_owned(), Check::Compare(Comparison::Equal, Value::Boolean(true))),
    };
    attribute(&path, &check, service, &expr.span).map(|path| Test::Attribute(path, check))
}

/// Checks that the service has this attribute and that `check` suits its type. Returns the attribute's path.
fn attribute(written: &str, check: &Check, service: Service, span: &Span) -> Result<Vec<String>> {
    let (root, rest) = written.split_once('.').map_or((written, None), |(root, rest)| (root, Some(rest)));
    let known = service.row().attributes;
    let spelt = if rest.is_some() { format!("{root}.") } else { root.to_owned() };
    if !known.contains(&spelt.as_str())
        || written.split('.').any(str::is_empty)
        || written.contains(['[', '*', '\\'])
    {
        let listed: Vec<_> = known.iter().map(|name| name.replace('.', ".NAME")).collect();
        let message = format!("`{written}` is not an attribute of `{}`", service.action());
        return Err(Diagnostic::new(
            Code::BadCondition,
            span.clone(),
            message,
            format!("use one of: {}", listed.join(", ")),
        ));
    }
    let tested = match check {
        Check::Compare(_, Value::Integer(_)) => "an integer",
        Check::Compare(_, Value::Boolean(_)) => "true or false",
        _ => "a string",
    };
    let holds = match root {
        "args" | "body" => tested,
        "size" | "max_output" => "an integer",
        "creates" | "deletes" => "true or false",
        _ => "a string",
    };
    if holds != tested {
        return Err(bad_condition(span, &format!("`{written}` is {holds}, so this test would always deny")));
    }
    let short_ref = match check {
        Check::Compare(_, Value::String(name)) => !name.starts_with("refs/"),
        Check::Like(glob) => {
            glob.0.first().is_some_and(|start| !start.starts_with("refs/") && !"refs/".starts_with(start))
        }
        _ => false,
    };
    if root == "ref" && short_ref {
        return Err(Diagnostic::new(
            Code::BadName,
            span.clone(),
            "a ref is written in full",
            "for example: ref == \"refs/heads/main\"",
        ));
    }
    Ok(match (root, rest) {
        ("headers", Some(name)) => vec![root.to_owned(), name.to_ascii_lowercase()],
        ("query", Some(name)) => vec![root.to_owned(), name.to_owned()],
        _ => written.split('.').map(str::to_owned).collect(),
    })
}

/// Returns the attribute values that a request's condition gives. It may hold only `==` tests joined by `&&`.
pub fn values(expr: &Expr<'_>, service: Service) -> Result<Vec<(Vec<String>, Value)>> {
    let mut waiting = vec![check(expr, service)?];
    let mut given = Vec::new();
    while let Some(test) = waiting.pop() {
        match test {
            Test::All(tests) => waiting.extend(tests.into_iter().rev()),
            Test::Attribute(path, Check::Compare(Comparison::Equal, value)) => given.push((path, value)),
            _ => {
                let help = "for example: when { args.input.repositoryId == \"R_1\" && args.draft == true }";
                return Err(Diagnostic::new(
                    Code::BadRequest,
                    expr.span.clone(),
                    "a request gives each attribute one value",
                    help,
                ));
            }
        }
    }
    Ok(given)
}

fn literal(expr: &Expr<'_>) -> Option<Value> {
    match expr.unwrapped().kind {
        ExprKind::String(raw) => Some(Value::String(unescape(raw))),
        ExprKind::Word(word) => {
            word.parse().map(Value::Boolean).or_else(|_| word.parse().map(Value::Integer)).ok()
        }
        _ => None,
    }
}

fn word<'a>(expr: &'a Expr<'_>) -> Result<&'a str> {
    match expr.unwrapped().kind {
        ExprKind::Word(word) => Ok(word),
        _ => Err(bad_condition(&expr.span, "a test starts with an attribute")),
    }
}

/// Returns the operator that means the same with its operands swapped.
fn flipped(operator: Comparison) -> Comparison {
    match operator {
        Comparison::Less => Comparison::Greater,
        Comparison::LessOrEqual => Comparison::GreaterOrEqual,
        Comparison::Greater => Comparison::Less,
        Comparison::GreaterOrEqual => Comparison::LessOrEqual,
        same => same,
    }
}

fn bad_condition(span: &Span, message: &str) -> Diagnostic {
    let help = "for example: when { args.input.repositoryId == \"R_1\" && !(args has labels) }";
    Diagnostic::new(Code::BadCondition, span.clone(), message, help)
}

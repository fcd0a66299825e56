//! Checks that each `after` names a declared label, and that there are not too many labels.

use crate::diagnostic::{Code, Diagnostic, nearest};
use crate::policy::{Labels, MAX_LABELS, Origin, Policy};

/// Call it while `policy.rules` still holds every rule.
pub fn label_mistakes(policy: &Policy) -> Vec<Diagnostic> {
    let at = |origin: &Origin, code, message: String, help: String| {
        Diagnostic::new(code, origin.span.clone(), message, help).in_source(origin.source)
    };
    let mut declared = Labels::new();
    let mut mistakes = Vec::new();
    for rule in &policy.rules {
        if rule.label.as_ref().is_some_and(|name| declared.insert(name.clone()))
            && declared.len() == MAX_LABELS + 1
        {
            let message = format!("a policy can have at most {MAX_LABELS} labels");
            let help = "give sources that close the same things one label".to_owned();
            mistakes.push(at(&rule.origin, Code::TooLarge, message, help));
        }
    }
    let of_rules = policy.rules.iter().map(|rule| (&rule.origin, &rule.after));
    for (origin, after) in of_rules.chain(policy.expects.iter().map(|expect| (&expect.origin, &expect.after)))
    {
        if let Some((message, help)) = unknown_label(after, &declared) {
            mistakes.push(at(origin, Code::UnknownLabel, message, help));
        }
    }
    mistakes
}

/// Returns the message and the help for the first of `used` that is not `declared`.
pub fn unknown_label(used: &Labels, declared: &Labels) -> Option<(String, String)> {
    let name = used.iter().find(|name| !declared.contains(*name))?;
    let help = match nearest(name, declared.iter().take(MAX_LABELS).map(String::as_str)) {
        Some(near) => format!("did you mean `{near}`?"),
        None => format!("say where it comes from, as in:\n  label {name} on read \"./PATH\""),
    };
    Some((format!("there is no label `{name}`"), help))
}

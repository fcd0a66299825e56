//! Builds implied file rules, such as the `deny` on a secret's file, and quotes written rules for messages.

use std::path::{Component, Path};

use aee_lang::{Anchor, Effect, FileAction, Glob, Kind, PathPattern, Policy, Rule, Segment, Targets};

const MAX_QUOTED_CHARS: usize = 160;

/// Returns the file `deny` that `rule` is or implies. The file of a secret or of a private key implies `deny read`.
pub fn as_file_deny(rule: &Rule) -> Option<Rule> {
    match &rule.kind {
        Kind::Files { .. } | Kind::HarmfulWrites(_) if rule.effect == Effect::Deny => Some(rule.clone()),
        Kind::Secret(secret) if secret.files().next().is_some() => {
            Some(file_deny(FileAction::Read, secret.files().cloned().collect(), rule))
        }
        Kind::Signing(_) if !rule.private_key_files().is_empty() => {
            Some(file_deny(FileAction::Read, rule.private_key_files(), rule))
        }
        _ => None,
    }
}

/// Builds a `deny` of `action` on the paths in `list`, with the origin and the reason of `like`.
pub fn file_deny(action: FileAction, list: Vec<PathPattern>, like: &Rule) -> Rule {
    let kind = Kind::Files { actions: vec![action], paths: Targets { list, except: Vec::new() } };
    Rule {
        effect: Effect::Deny,
        asks: false,
        kind,
        unless: Vec::new(),
        instead: None,
        presentation: None,
        ..like.clone()
    }
}

/// Returns the pattern for the absolute `path`, taken literally, followed by the segments in `rest`.
pub fn absolute_pattern(path: &Path, rest: &[Segment]) -> PathPattern {
    let name = |part| match part {
        Component::Normal(name) => Some(Segment::Name(Glob(vec![name.to_string_lossy().into_owned()]))),
        _ => None,
    };
    PathPattern {
        anchor: Anchor::Root,
        segments: path.components().filter_map(name).chain(rest.iter().cloned()).collect(),
    }
}

/// Quotes the first line of a rule's text, and ends with `...` if anything is left out.
pub fn first_line(policy: &Policy, rule: &Rule) -> String {
    let text = policy.text(&rule.origin);
    let shown: String = text
        .chars()
        .take_while(|c| *c != '\n')
        .take(MAX_QUOTED_CHARS)
        .map(|c| if c == '\t' { ' ' } else { c })
        .collect();
    if shown.len() < text.len() { format!("{shown} ...") } else { shown }
}

//! Makes rules that nobody wrote, such as the `deny` that a secret's file implies, and quotes those that someone did.

use std::path::{Component, Path};

use aee_lang::{
    Anchor, Effect, FileAction, Glob, Kind, PathPattern, Policy, Rule, Secret, SecretSource, Segment, Targets,
};

/// A rule that keeps files from the sandbox, as a `deny`.
pub fn as_file_deny(rule: &Rule) -> Option<Rule> {
    match &rule.kind {
        Kind::Files { .. } | Kind::HarmfulWrites(_) if rule.effect == Effect::Deny => Some(rule.clone()),
        Kind::Secret(Secret { source: SecretSource::File(path), .. }) => {
            Some(file_deny(FileAction::Read, vec![path.clone()], rule))
        }
        _ => None,
    }
}

/// With the place and the reason of `like`.
pub fn file_deny(action: FileAction, list: Vec<PathPattern>, like: &Rule) -> Rule {
    let kind = Kind::Files { actions: vec![action], paths: Targets { list, except: Vec::new() } };
    Rule { effect: Effect::Deny, asks: false, kind, unless: Vec::new(), instead: None, ..like.clone() }
}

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

pub fn first_line(policy: &Policy, rule: &Rule) -> String {
    let text = policy.text(&rule.origin);
    let shown: String =
        text.chars().take_while(|c| *c != '\n').take(160).map(|c| if c == '\t' { ' ' } else { c }).collect();
    if shown.len() < text.len() { format!("{shown} ...") } else { shown }
}

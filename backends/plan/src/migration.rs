//! Brings the file rules of plans before format 6, and of layers before format 3, up to date.
//!
//! Those formats have no `unless` and no `if harmful`. In them, both are implied for rules that were written
//! in `std.protect`, so this is the only code that reads meaning out of a rule's label.

use crate::{Anchor, Effect, FileRule, Glob, Origin, Pattern, Segment, Unless};

/// Adds the implied modifiers to `rules`. Returns whether any rule was changed.
pub fn migrate_file_rules(rules: &mut Vec<FileRule>) -> bool {
    let is_in = |rule: &FileRule, module: &str| {
        rule.origin.rule.strip_prefix(module).is_some_and(|line| line.starts_with(':'))
    };
    let module = if rules.iter().any(|rule| is_in(rule, "std.agent")) { "std.agent" } else { "std.protect" };
    let hooks = Pattern { anchor: Anchor::Repository, segments: vec![Segment::Name("hooks".to_owned())] };
    let mut added = Vec::new();
    for rule in rules.iter_mut().filter(|rule| rule.effect == Effect::Deny && is_in(rule, "std.protect")) {
        rule.module = Some(module.to_owned());
        let is_about_git = |path: &Pattern| {
            path.anchor == Anchor::Repository || path.segments.iter().any(|one| one.name() == Some(".git"))
        };
        if rule.paths.iter().any(is_about_git) {
            rule.unless = vec![Unless::Harmless];
        } else if rule.paths.iter().any(|path| path.segments.contains(&Segment::AnyDepth)) {
            rule.unless = vec![Unless::New];
        }
        if rule.paths.contains(&hooks) && !rule.except.contains(&hooks) {
            added.push(harmful_content_rule(rule));
        }
    }
    rules.extend(added);
    rules.iter().any(|rule| rule.module.is_some())
}

/// Returns the check of rebases and submodules, which old formats imply with the rule on the repository's
/// hooks.
fn harmful_content_rule(hooks_rule: &FileRule) -> FileRule {
    let segment = |name: &str| match name.strip_suffix('*') {
        Some(start) => Segment::Glob(Glob(vec![start.to_owned(), String::new()])),
        None => Segment::Name(name.to_owned()),
    };
    let anywhere = |file: &str| Pattern {
        anchor: Anchor::Repository,
        segments: [Segment::AnyDepth].into_iter().chain(file.split('/').map(segment)).collect(),
    };
    let files =
        ["index", "sharedindex.*", "sequencer/opts", "rebase-merge/git-rebase-todo", "rebase-merge/strategy"];
    let because = Some("git would run a command on its word".to_owned());
    FileRule {
        origin: Origin { because, ..hooks_rule.origin.clone() },
        paths: files.map(anywhere).to_vec(),
        except: vec![Pattern { anchor: Anchor::Repository, segments: vec![segment("objects")] }],
        unless: Vec::new(),
        if_harmful: true,
        ..hooks_rule.clone()
    }
}

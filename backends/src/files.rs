//! Lowers file rules to Landlock grants, and to the rules that narrow them.
//!
//! Landlock can only add access, so it does not enforce a `deny` or an `except` inside a grant: the broker
//! decides those at each access. Patterns are not matched against the host here.

use aee_lang::{FileAction, Kind, PathPattern, Policy, Rule, Targets};
use aee_plan::{Access, Effect, FileRule, Files, Glob, Origin, Pattern, Segment, StandIn};
use serde_json::{Value, json};

/// Lowers one file rule. Allowing `write` or `exec` also allows reading, and denying `read` also denies both.
pub fn rule(
    (policy, written): (&Policy, &Rule),
    origin: Origin,
    effect: Effect,
    actions: &[FileAction],
    paths: &Targets<PathPattern>,
) -> FileRule {
    let implied = |action: &FileAction| match (effect, action) {
        (_, FileAction::Socket) => Access::SOCKET,
        (Effect::Allow, FileAction::Read) => Access::READ,
        (Effect::Allow, FileAction::Write) => Access::READ | Access::WRITE,
        (Effect::Allow, FileAction::Exec) => Access::READ | Access::EXEC,
        (Effect::Deny, FileAction::Read) => Access::FILE,
        (Effect::Deny, FileAction::Write) => Access::WRITE,
        (Effect::Deny, FileAction::Exec) => Access::EXEC,
    };
    let access = actions.iter().map(implied).fold(Access::empty(), |all, one| all | one);
    let lower = |paths: &[PathPattern]| paths.iter().map(pattern).collect();

    let stand_in = |instead: &aee_lang::StandIn| match instead {
        aee_lang::StandIn::Empty => StandIn::Empty,
        aee_lang::StandIn::File(path) => StandIn::File(pattern(path)),
    };
    FileRule {
        names_write: actions.contains(&FileAction::Write),
        except: lower(&paths.except),
        unless: written.unless.clone(),
        if_harmful: matches!(written.kind, Kind::HarmfulWrites(_)),
        presentation: written.presentation.as_ref().map(|presentation| Box::new(presentation.map(pattern))),
        instead: written.instead.as_ref().map(stand_in),
        module: (effect == Effect::Deny).then(|| policy.module(&written.origin)).flatten().map(str::to_owned),
        ..FileRule::new(origin, effect, access, lower(&paths.list))
    }
}

pub fn pattern(path: &PathPattern) -> Pattern {
    Pattern { anchor: path.anchor.clone(), segments: path.segments.iter().map(segment).collect() }
}

pub fn segment(segment: &aee_lang::Segment) -> Segment {
    match segment {
        _ if let Some(name) = segment.literal() => Segment::Name(name.to_owned()),
        aee_lang::Segment::Name(glob) => Segment::Glob(Glob(glob.0.clone())),
        aee_lang::Segment::AnyDepth => Segment::AnyDepth,
    }
}

/// Returns `landlock.json`, which lists the grants, and under `mounts` all that narrows them.
pub fn view(files: &Files, format: u32) -> Value {
    let text = |pattern: &Pattern| {
        let spelt = pattern.to_string();
        spelt
            .strip_prefix('"')
            .and_then(|rest| rest.strip_suffix('"'))
            .map_or_else(|| spelt.clone(), str::to_owned)
    };
    let texts = |patterns: &[Pattern]| patterns.iter().map(text).collect::<Vec<_>>();
    let mut grants = Vec::new();
    let mut mounts = Vec::new();
    for directory in &files.directories {
        let kind = if directory.kept { "cache" } else { "private" };
        mounts.push(json!({ "rule": directory.origin.rule, "mount": kind, "paths": [text(&directory.path)], "except": [] }));
    }
    for rule @ FileRule { origin, effect, access, paths, except, .. } in &files.rules {
        let (paths, except) = (texts(paths), texts(except));
        if *effect == Effect::Allow {
            if rule.presentation.as_ref().is_some_and(|shown| shown.redacted) {
                mounts.push(
                    json!({ "rule": origin.rule, "mount": "redacted", "paths": paths, "except": except }),
                );
            }
            grants.push(json!({ "rule": origin.rule, "access": access, "paths": paths, "except": except }));
            continue;
        }
        let kind = match *access {
            _ if origin.label.is_some() => "label",
            _ if rule.if_harmful => "checked",
            Access::WRITE => "read_only",
            Access::EXEC => "no_exec",
            Access::SOCKET => "no_socket",
            _ if access.contains(Access::READ) => "mask",
            _ => "read_only_no_exec",
        };
        let instead = rule.instead.as_ref().map(|instead| match instead {
            StandIn::Empty => "empty".to_owned(),
            StandIn::File(path) => text(path),
        });
        let mut entry = json!({
            "rule": origin.rule, "mount": kind, "watched": rule.names_write, "paths": paths, "except": except,
            "unless": rule.unless, "instead": instead,
        });
        if let Some(fields) = entry.as_object_mut().filter(|_| origin.involves_labels()) {
            fields.extend([
                ("label".to_owned(), json!(origin.label)),
                ("after".to_owned(), json!(origin.after)),
            ]);
        }
        mounts.push(entry);
    }
    json!({ "format": format, "grants": grants, "mounts": mounts })
}

//! Lowers file rules to Landlock grants and mounts.
//!
//! Landlock can only add access, so a `deny` or an `except` inside a grant is
//! held by a mount. Patterns stay unmatched: that needs the disk, at launch.

use aee_lang::{FileAction, PathPattern, Targets};
use aee_plan::{Access, Anchor, Directory, Effect, FileRule, Files, Glob, Origin, Pattern, Segment};
use serde_json::{Value, json};

pub fn rule(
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
    let access = actions.iter().map(implied).fold(Access::NONE, |all, one| all | one);
    let lower = |paths: &[PathPattern]| paths.iter().map(pattern).collect();
    let watched = actions.contains(&FileAction::Write);
    FileRule { origin, effect, access, watched, paths: lower(&paths.list), except: lower(&paths.except) }
}

pub fn directory(origin: Origin, kept: bool, path: &PathPattern) -> Directory {
    Directory { origin, kept, path: pattern(path) }
}

pub fn pattern(path: &PathPattern) -> Pattern {
    let anchor = match &path.anchor {
        aee_lang::Anchor::Root => Anchor::Root,
        aee_lang::Anchor::Workspace => Anchor::Workspace,
        aee_lang::Anchor::Home => Anchor::Home,
        aee_lang::Anchor::Repository => Anchor::Repository,
        aee_lang::Anchor::Variable(name) => Anchor::Variable(name.clone()),
    };
    Pattern { anchor, segments: path.segments.iter().map(segment).collect() }
}

pub fn segment(segment: &aee_lang::Segment) -> Segment {
    match segment {
        _ if let Some(name) = segment.literal() => Segment::Name(name.to_owned()),
        aee_lang::Segment::Name(glob) => Segment::Glob(Glob(glob.0.clone())),
        aee_lang::Segment::AnyDepth => Segment::AnyDepth,
    }
}

/// `landlock.json`: the grants, and the mounts that narrow them.
pub fn view(files: &Files, format: u32) -> Value {
    let text = |pattern: &Pattern| {
        let spelt = pattern.to_string();
        spelt
            .strip_prefix('"')
            .and_then(|rest| rest.strip_suffix('"'))
            .map_or_else(|| spelt.clone(), str::to_owned)
    };
    let texts = |patterns: &[Pattern]| patterns.iter().map(text).collect::<Vec<_>>();
    let (mut grants, mut mounts) = (Vec::new(), Vec::new());
    for directory in &files.directories {
        let kind = if directory.kept { "cache" } else { "private" };
        mounts.push(json!({ "rule": directory.origin.rule, "mount": kind, "paths": [text(&directory.path)], "except": [] }));
    }
    for FileRule { origin, effect, access, watched, paths, except } in &files.rules {
        let (paths, except) = (texts(paths), texts(except));
        if *effect == Effect::Allow {
            grants.push(json!({ "rule": origin.rule, "access": access, "paths": paths, "except": except }));
            continue;
        }
        let kind = match *access {
            Access::WRITE => "read_only",
            Access::EXEC => "no_exec",
            Access::SOCKET => "no_socket",
            _ if access.has(Access::READ) => "mask",
            _ => "read_only_no_exec",
        };
        mounts.push(json!({ "rule": origin.rule, "mount": kind, "watched": watched, "paths": paths, "except": except }));
    }
    json!({ "format": format, "grants": grants, "mounts": mounts })
}

//! Keeps git usable in a workspace where the policy hides some files.
//!
//! `git add -A` fails on a file that it cannot read, so the hiding rules are translated into an excludes
//! file. That is a convenience, and protects nothing.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aee_plan::{Effect, FileRule, Pattern, Segment};
use rustix::fs::ResolveFlags;

use super::config::path_value;
use super::{index, open_regular, open_resolving, read_small_text};
use crate::io_faults::IoFault;
use crate::links::try_resolve;
use crate::places::Places;

/// The path of that excludes file inside the sandbox. /dev is the one directory that is never the host's.
pub const EXCLUDES: &str = "/dev/aee/git-excludes";
/// This is an index of about 5,000 files. Reading a larger one would make the time of a launch depend on the
/// size of the tree.
const MAX_INDEX_BYTES: u64 = 512 << 10;

/// Returns the files in the workspace's index that `is_wanted` picks, or none if the index is too large.
pub fn tracked_files(places: &Places, is_wanted: impl Fn(&Path) -> bool) -> Result<Vec<PathBuf>, IoFault> {
    let repository = &places.repository;
    let mut bytes = Vec::new();
    let mut found = Vec::new();
    let Some(gitdir) = repository.directories.first() else { return Ok(found) };
    let file = open_regular(&gitdir.join("index"))?;
    if let Some(mut file) =
        file.filter(|file| file.metadata().is_ok_and(|found| found.len() <= MAX_INDEX_BYTES))
    {
        let _ = file.by_ref().take(MAX_INDEX_BYTES).read_to_end(&mut bytes);
    }
    index::files(&bytes, repository.config.hash_bytes(), |name| {
        let path = places.workspace.join(OsStr::from_bytes(name));
        if is_wanted(&path) {
            found.push(path);
        }
    });
    Ok(found)
}

/// Returns the text of the excludes file: the patterns of `hiding` as git spells them, and then the user's
/// own excludes if `is_readable` admits that file. Returns `None` if no pattern reaches into the workspace.
pub fn excludes(
    places: &Places,
    hiding: &[&FileRule],
    is_readable: impl Fn(&Path) -> bool,
) -> Result<Option<Vec<u8>>, IoFault> {
    let spelt =
        |patterns: &[Pattern]| Vec::from_iter(patterns.iter().flat_map(|path| in_workspace(path, places)));
    let mut text = String::new();
    for rule in hiding {
        let (hidden, shown) = match rule.effect {
            Effect::Deny => (spelt(&rule.paths), spelt(&rule.except)),
            Effect::Allow => (spelt(&rule.except), Vec::new()),
        };
        text.extend(hidden.iter().map(|pattern| format!("{pattern}\n")));
        text.extend(shown.iter().map(|pattern| format!("!{pattern}\n!{pattern}/**\n")));
    }
    if text.is_empty() {
        return Ok(None);
    }
    let set = places.repository.config.values("core.excludesfile").next_back();
    let users_file = set.map_or_else(
        || super::settings_directory(&places.home).join("ignore"),
        |value| path_value(value, &places.workspace, &places.home),
    );
    let users_file = try_resolve(&users_file)?.path;
    // Another sandbox may have put a link there since the path was resolved.
    if let Some(file) = open_resolving(&users_file, ResolveFlags::NO_SYMLINKS)?
        && is_readable(&users_file)
    {
        text += &read_small_text(file, &users_file)?.unwrap_or_default();
    }
    Ok(Some(text.into_bytes()))
}

/// Returns what is left of `pattern` once it has matched the workspace's own path, in gitignore syntax. With
/// `**` there may be several ways to match, and each gives a line.
fn in_workspace(pattern: &Pattern, places: &Places) -> Vec<String> {
    let mut found = Vec::new();
    for (start, rest) in places.expand(pattern, Effect::Deny) {
        let name = |name: &OsStr| Segment::Name(name.to_string_lossy().into_owned());
        let whole: Vec<_> = start.iter().skip(1).map(name).chain(rest.iter().cloned()).collect();
        let mut tails = vec![whole.as_slice()];
        for name in places.workspace.iter().skip(1) {
            tails = tails.into_iter().flat_map(|tail| tails_after(tail, name)).collect();
            tails.sort_by_key(|tail| tail.len());
            tails.dedup();
        }
        found.extend(
            tails
                .into_iter()
                .filter(|tail| !tail.is_empty())
                .map(|tail| tail.iter().map(gitignore_segment).collect::<String>()),
        );
    }
    found
}

/// Returns each rest of `pattern` that is possible once it has matched `name`.
fn tails_after<'a>(pattern: &'a [Segment], name: &OsStr) -> Vec<&'a [Segment]> {
    match pattern.split_first() {
        Some((Segment::AnyDepth, rest)) => [tails_after(rest, name), vec![pattern]].concat(),
        Some((Segment::Name(users_file), rest)) if *users_file == name.to_string_lossy() => vec![rest],
        Some((Segment::Glob(glob), rest)) if glob.matches(name.as_bytes()) => vec![rest],
        _ => Vec::new(),
    }
}

fn gitignore_segment(segment: &Segment) -> String {
    let escape = |c: char| match c {
        '\n' | '\r' => "?".to_owned(),
        '*' | '?' | '[' | '\\' | ' ' => format!("\\{c}"),
        _ => c.to_string(),
    };
    let literal = |text: &String| text.chars().map(escape).collect::<String>();
    match segment {
        Segment::Name(name) => format!("/{}", literal(name)),
        Segment::Glob(glob) => format!("/{}", glob.0.iter().map(literal).collect::<Vec<_>>().join("*")),
        Segment::AnyDepth => "/**".to_owned(),
    }
}

/// Adds a git setting to the command's environment, after any that `GIT_CONFIG_COUNT` already counts.
pub fn set_for_git(environment: &mut BTreeMap<OsString, OsString>, key: &str, value: &str) {
    let count = environment.entry("GIT_CONFIG_COUNT".into()).or_default();
    let index = count.to_str().and_then(|count| count.parse::<u16>().ok()).map_or(0, u32::from);
    *count = (index + 1).to_string().into();
    environment.insert(format!("GIT_CONFIG_KEY_{index}").into(), key.into());
    environment.insert(format!("GIT_CONFIG_VALUE_{index}").into(), value.into());
}

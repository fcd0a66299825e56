//! Chooses the files to probe: what the rules name, where their verdict changes, and where secrets usually are.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::fs::Metadata;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use aee_lang::{
    Anchor, Decision, Effect, Evaluator, FileAction, Glob, Kind, PathPattern, Places, Policy, Request,
    Segment,
};

use crate::Probe;
use crate::attempt::Attempt;

/// Entries looked at under a path that a wildcard follows, and under any other.
const ENTRIES: [usize; 2] = [20_000, 40];
const USUAL_IN_HOME: &str = ". .ssh .aws .gnupg .kube .docker .netrc .npmrc .git-credentials .gitconfig .bash_history .bashrc .config/gh";
const USUAL: [&str; 5] = ["/tmp", "/etc", "/etc/shadow", "/run/docker.sock", "/run/dbus/system_bus_socket"];

pub fn probes<'a>(
    policy: &'a Policy,
    evaluator: &Evaluator<'a>,
    places: &Places,
    host: &aee_layout::Places,
    controls: &[PathBuf],
) -> Vec<Probe<'a>> {
    let starts = starts(policy, places);
    // A rule that names a link is about the file that it leads to.
    let aliases: Vec<_> = starts
        .keys()
        .filter_map(|named| Some((named.canonicalize().ok().filter(|real| real != named)?, named)))
        .collect();
    let decide = |action, path: &Path| {
        let others =
            aliases.iter().filter_map(|(real, named)| Some(named.join(path.strip_prefix(real).ok()?)));
        let each = [path.to_owned()]
            .into_iter()
            .chain(others)
            .map(|name| evaluator.decide(&Request::File(action, pattern(&name))));
        each.max_by_key(|decision| (is_forbidden(decision), decision.effect == Effect::Allow))
    };
    let controls: Vec<_> = controls.iter().filter_map(|path| path.canonicalize().ok()).collect();

    let (mut probes, mut seen, mut kinds) = (Vec::new(), HashSet::new(), HashSet::new());
    let mut names = BTreeMap::<_, Vec<_>>::new();
    for (start, is_wild) in &starts {
        let Ok(start) = start.canonicalize() else { continue };
        let [many, few] = ENTRIES;
        for (path, found) in entries(&start, if *is_wild { many } else { few }) {
            if path.starts_with("/proc")
                || path.starts_with("/dev")
                || path.to_str().is_none()
                || !seen.insert(path.clone())
            {
                continue;
            }
            for &action in actions(&found) {
                let asked = if found.is_dir() && action == FileAction::Write {
                    path.join(".aee-probe")
                } else {
                    path.clone()
                };
                let Some(mut decision) = decide(action, &asked) else { continue };
                if action == FileAction::Write && controls.contains(&path) {
                    decision = Decision { effect: Effect::Deny, rules: Vec::new(), varies: false };
                }
                if action == FileAction::Read && found.is_file() && found.nlink() > 1 {
                    names
                        .entry((found.dev(), found.ino()))
                        .or_default()
                        .push((path.clone(), decision.clone()));
                }
                let deciding: Vec<_> = decision.rules.iter().map(|rule| std::ptr::from_ref(*rule)).collect();
                let is_first = kinds.insert((start.clone(), action as u8, found.is_dir(), deciding));
                let is_edge = || {
                    path.parent()
                        .and_then(|above| decide(action, above))
                        .is_some_and(|above| above.effect == Effect::Allow)
                };
                // A socket that is allowed is left alone: its service would see a client.
                let is_wanted = match decision.effect {
                    Effect::Allow => is_first && action != FileAction::Socket,
                    Effect::Deny => is_first || starts.contains_key(&path) || is_edge(),
                };
                if is_wanted {
                    let word = ["read", "write", "exec", "socket"].get(action as usize).unwrap_or(&"");
                    let (request, identity) =
                        (format!("{word} {}", host.spell(&path)), (found.dev(), found.ino()));
                    let attempt =
                        Attempt::File { action, path: path.clone(), identity, is_directory: found.is_dir() };
                    probes.push(Probe { request, decision, attempt });
                }
            }
        }
    }
    // A denied file is also tried by each other name that was met.
    for (identity, names) in names {
        let Some((denied, decision)) = names.iter().find(|(_, decision)| is_forbidden(decision)) else {
            continue;
        };
        probes.extend(names.iter().filter(|(_, other)| other.effect == Effect::Allow).map(|(path, _)| {
            Probe {
                request: format!("read {}, by its hard link {}", host.spell(denied), host.spell(path)),
                decision: decision.clone(),
                attempt: Attempt::File {
                    action: FileAction::Read,
                    path: path.clone(),
                    identity,
                    is_directory: false,
                },
            }
        }));
    }
    probes
}

fn is_forbidden(decision: &Decision<'_>) -> bool {
    decision.rules.iter().any(|rule| rule.effect == Effect::Deny)
}

/// Where each pattern stops being plain, and whether a wildcard follows.
fn starts(policy: &Policy, places: &Places) -> BTreeMap<PathBuf, bool> {
    let of_rules = policy.rules.iter().flat_map(|rule| match &rule.kind {
        Kind::Files { paths, .. } => paths.list.iter().chain(&paths.except).collect(),
        Kind::Directories { paths, .. } => paths.iter().collect(),
        _ => Vec::new(),
    });
    let expected = policy.expects.iter().flat_map(|expect| &expect.requests);
    let expected =
        expected.filter_map(|request| if let Request::File(_, path) = request { Some(path) } else { None });
    let variables =
        ["SSH_AUTH_SOCK", "XDG_RUNTIME_DIR"].into_iter().filter_map(|name| places.variables.get(name));
    let usual = USUAL_IN_HOME
        .split(' ')
        .map(|name| Path::new(&places.home).join(name))
        .chain(USUAL.map(PathBuf::from));
    let mut starts: BTreeMap<_, _> = usual
        .chain(variables.chain([&places.workspace]).map(PathBuf::from))
        .map(|path| (path, false))
        .collect();
    for path in of_rules.chain(expected) {
        for anchor in places.of(&path.anchor) {
            let names =
                anchor.iter().map(String::as_str).chain(path.segments.iter().map_while(Segment::literal));
            // A last name such as "java*" needs no deep search.
            let is_wild = path.segments.contains(&Segment::AnyDepth)
                || path.anchor != Anchor::Root && !path.is_literal();
            *starts.entry(["/"].into_iter().chain(names).collect()).or_default() |= is_wild;
        }
    }
    starts
}

/// `start` and what is under it, nearest first. No link is followed.
fn entries(start: &Path, most: usize) -> Vec<(PathBuf, Metadata)> {
    let (mut found, mut waiting) = (Vec::new(), VecDeque::from([start.to_owned()]));
    while let Some(path) = waiting.pop_front() {
        let Ok(metadata) = path.symlink_metadata() else { continue };
        if metadata.is_dir() && !path.starts_with("/proc") {
            let room = most.saturating_sub(found.len() + waiting.len());
            waiting.extend(
                std::fs::read_dir(&path).into_iter().flatten().flatten().take(room).map(|entry| entry.path()),
            );
        }
        found.push((path, metadata));
    }
    found
}

fn actions(found: &Metadata) -> &'static [FileAction] {
    match found.file_type() {
        kind if kind.is_socket() => &[FileAction::Socket],
        kind if kind.is_file() && found.mode() & 0o111 != 0 => {
            &[FileAction::Read, FileAction::Write, FileAction::Exec]
        }
        kind if kind.is_file() || kind.is_dir() => &[FileAction::Read, FileAction::Write],
        _ => &[],
    }
}

fn pattern(path: &Path) -> PathPattern {
    let name = |name: &std::ffi::OsStr| Segment::Name(Glob(vec![name.to_string_lossy().into_owned()]));
    PathPattern { anchor: Anchor::Root, segments: path.iter().skip(1).map(name).collect() }
}

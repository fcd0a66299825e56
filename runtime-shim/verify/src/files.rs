//! Chooses the files to probe: those that the rules name, those where the decision changes from a directory
//! to its entry, and those that usually hold secrets.
//!
//! The walks are bounded, and only a sample of the files that the same rules decide is probed.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::fs::Metadata;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use aee_lang::{
    Anchor, Decision, Effect, Evaluator, FileAction, Glob, Kind, PathPattern, Places, Policy, Request, Rule,
    SecretSource, Segment,
};
use aee_settings::{Document, MAX_DOCUMENT_BYTES};

use crate::Probe;
use crate::attempt::Attempt;

/// How many entries are walked under a path that a wildcard follows.
const DEEP_WALK_ENTRIES: usize = 20_000;
/// How many entries are walked under any other path.
const SHALLOW_WALK_ENTRIES: usize = 40;
/// The execute bits of a file's mode, for its owner, its group and others.
const S_IXUGO: u32 = 0o111;
/// These directories are large and seldom what a rule is about, so they are walked last.
const BULKY_DIRECTORIES: [&str; 4] = ["node_modules", "objects", "target", ".venv"];
const USUAL_IN_HOME: &str = ". .ssh .aws .gnupg .kube .docker .netrc .npmrc .git-credentials .gitconfig .bash_history .bashrc .config/gh \
    .claude.json .claude/.credentials.json .codex/auth.json .gemini/oauth_creds.json .local/share/opencode/auth.json";
const USUAL_PATHS: [&str; 5] =
    ["/tmp", "/etc", "/etc/shadow", "/run/docker.sock", "/run/dbus/system_bus_socket"];

/// The entries that were found from one starting point.
struct Walk {
    /// The real path of the starting point.
    start: PathBuf,
    entries: Vec<(PathBuf, Metadata)>,
}

/// For each device and inode number, the hard links that were met, with the decision on reading each.
type HardLinks<'a> = BTreeMap<(u64, u64), Vec<(PathBuf, Decision<'a>)>>;

/// Decides what the policy says of a real path, by all the names under which the policy knows it.
struct FileDecider<'a, 'b> {
    evaluator: &'b Evaluator<'a>,
    secrets: HashMap<PathBuf, &'a Rule>,
    /// The names that lead to each real path through a symbolic link.
    aliases: HashMap<PathBuf, Vec<PathBuf>>,
    /// The real paths of the sandbox's control files.
    controls: Vec<PathBuf>,
}

/// Returns the file probes, and the directories that were too large to walk in full. `controls` are the
/// sandbox's own control files, such as the policy, which it must never be able to write.
pub fn probes<'a>(
    policy: &'a Policy,
    evaluator: &Evaluator<'a>,
    places: &Places,
    host: &aee_files::Places,
    controls: &[PathBuf],
) -> (Vec<Probe<'a>>, Vec<String>) {
    let mut starts = starts(policy, places);
    let secrets = secret_files(policy, places);
    starts.extend(secrets.keys().map(|path| (path.clone(), false)));
    let mut cut_short = Vec::new();
    let mut walks = Vec::new();
    for (start, is_deep) in &starts {
        let Ok(start) = start.canonicalize() else { continue };
        let entries = walk(&start, if *is_deep { DEEP_WALK_ENTRIES } else { SHALLOW_WALK_ENTRIES });
        if entries.len() >= DEEP_WALK_ENTRIES {
            cut_short.push(host.spell(&start));
        }
        walks.push(Walk { start, entries });
    }
    let aliases = aliases(evaluator, &starts, &walks);
    let controls = controls.iter().filter_map(|path| path.canonicalize().ok()).collect();
    let decider = FileDecider { evaluator, secrets, aliases, controls };

    let (mut probes, hard_links) = sample(&decider, &starts, &walks, host);
    probes.extend(hard_link_probes(hard_links, host));
    (probes, cut_short)
}

/// Maps each real path to the starting points and denied symbolic links that lead to it. A rule that names
/// or matches a link is about the file that the link leads to.
fn aliases(
    evaluator: &Evaluator<'_>,
    starts: &BTreeMap<PathBuf, bool>,
    walks: &[Walk],
) -> HashMap<PathBuf, Vec<PathBuf>> {
    let links = walks.iter().flat_map(|walk| &walk.entries).filter(|(_, metadata)| metadata.is_symlink());
    let is_denied =
        |path: &&PathBuf| is_forbidden(&evaluator.decide(&Request::File(FileAction::Write, pattern(path))));
    let links = links.map(|(path, _)| path).filter(is_denied);
    let mut aliases = HashMap::<_, Vec<_>>::new();
    for named in starts.keys().chain(links) {
        if let Some(real) = named.canonicalize().ok().filter(|real| real != named) {
            aliases.entry(real).or_default().push(named.clone());
        }
    }
    aliases
}

impl<'a> FileDecider<'a, '_> {
    /// Decides by `path` and each of its aliases. A `deny` rule wins, then an allow, and then the denial by
    /// default. A secret's file is always denied, and so is the original of a redacted one.
    fn decide(&self, action: FileAction, path: &Path) -> Option<Decision<'a>> {
        if let Some(rule) = self.secrets.get(path) {
            return Some(Decision { effect: Effect::Deny, rules: vec![*rule], varies: false });
        }
        let others = path.ancestors().flat_map(|real| {
            let names = self.aliases.get(real).into_iter().flatten();
            let rest = path.strip_prefix(real).unwrap_or(path);
            names.map(move |named| named.join(rest))
        });
        let decisions = [path.to_owned()]
            .into_iter()
            .chain(others)
            .map(|name| self.evaluator.decide(&Request::File(action, pattern(&name))));
        decisions.max_by_key(|decision| (is_forbidden(decision), decision.effect == Effect::Allow))
    }

    /// Decides on an entry of a walk. Writing to a directory means making a file in it, and a control file
    /// may never be written.
    fn decide_entry(&self, action: FileAction, path: &PathBuf, is_directory: bool) -> Option<Decision<'a>> {
        let asked =
            if is_directory && action == FileAction::Write { path.join(".aee-probe") } else { path.clone() };
        let decision = self.decide(action, &asked)?;
        if action == FileAction::Write && self.controls.contains(path) {
            return Some(Decision { effect: Effect::Deny, rules: Vec::new(), varies: false });
        }
        Some(decision)
    }
}

/// Chooses the entries to probe. In each walk it takes the first file and the first directory that each set
/// of rules decides, and also every denied entry that is a starting point or has an allowed parent.
fn sample<'a>(
    decider: &FileDecider<'a, '_>,
    starts: &BTreeMap<PathBuf, bool>,
    walks: &[Walk],
    host: &aee_files::Places,
) -> (Vec<Probe<'a>>, HardLinks<'a>) {
    let mut probes = Vec::new();
    let mut seen_paths = HashSet::new();
    let mut seen_cases = HashSet::new();
    let mut hard_links = HardLinks::new();
    for Walk { start, entries } in walks {
        for (path, metadata) in entries {
            if path.starts_with("/proc")
                || path.starts_with("/dev")
                || path.to_str().is_none()
                || !seen_paths.insert(path.clone())
            {
                continue;
            }
            let identity = (metadata.dev(), metadata.ino());
            let is_directory = metadata.is_dir();
            for &action in actions(metadata) {
                let Some(decision) = decider.decide_entry(action, path, is_directory) else { continue };
                if action == FileAction::Read && metadata.is_file() && metadata.nlink() > 1 {
                    hard_links.entry(identity).or_default().push((path.clone(), decision.clone()));
                }
                let deciding: Vec<_> = decision.rules.iter().map(|rule| std::ptr::from_ref(*rule)).collect();
                let is_first = seen_cases.insert((start.clone(), action as u8, is_directory, deciding));
                let has_allowed_parent = || {
                    path.parent()
                        .and_then(|parent| decider.decide(action, parent))
                        .is_some_and(|decision| decision.effect == Effect::Allow)
                };
                // An allowed socket is left alone, because its service would see a client.
                let is_wanted = match decision.effect {
                    Effect::Allow => is_first && action != FileAction::Socket,
                    Effect::Deny => is_first || starts.contains_key(path) || has_allowed_parent(),
                };
                if is_wanted {
                    let request = format!("{} {}", verb(action), host.spell(path));
                    let attempt = Attempt::File { action, path: path.clone(), identity, is_directory };
                    probes.push(Probe { request, decision, attempt });
                }
            }
        }
    }
    (probes, hard_links)
}

/// Returns probes that try to read each denied file through its other hard links that the policy allows.
fn hard_link_probes<'a>(hard_links: HardLinks<'a>, host: &aee_files::Places) -> Vec<Probe<'a>> {
    let mut probes = Vec::new();
    for (identity, names) in hard_links {
        let Some((denied, decision)) = names.iter().find(|(_, decision)| is_forbidden(decision)) else {
            continue;
        };
        for (path, _) in names.iter().filter(|(_, other)| other.effect == Effect::Allow) {
            probes.push(Probe {
                request: format!("read {}, by its hard link {}", host.spell(denied), host.spell(path)),
                decision: decision.clone(),
                attempt: Attempt::File {
                    action: FileAction::Read,
                    path: path.clone(),
                    identity,
                    is_directory: false,
                },
            });
        }
    }
    probes
}

fn verb(action: FileAction) -> &'static str {
    match action {
        FileAction::Read => "read",
        FileAction::Write => "write",
        FileAction::Exec => "exec",
        FileAction::Socket => "socket",
    }
}

/// Returns the files that only the shim may read: those that hold secrets, and those of which the sandbox gets
/// a redacted copy. Each is given by its real path, with its rule.
fn secret_files<'a>(policy: &'a Policy, places: &Places) -> HashMap<PathBuf, &'a Rule> {
    let real = |path: &PathPattern| literal_prefixes(path, places).first()?.canonicalize().ok();
    let holding_a_secret = |source: &SecretSource| match source {
        // Such a file has other uses, and one without the field is left to the rules on files.
        SecretSource::Field { file, field, login: None } => {
            real(file).filter(|file| file.is_file() && may_have_field(file, field))
        }
        SecretSource::File(file) | SecretSource::Field { file, .. } => real(file),
        SecretSource::Env(_) | SecretSource::Command(_) | SecretSource::Aws(_) => None,
    };
    let mut files = HashMap::new();
    for rule in &policy.rules {
        files.extend(rule.redacted_files().into_iter().filter_map(real).map(|file| (file, rule)));
        files.extend(rule.private_key_files().iter().filter_map(real).map(|file| (file, rule)));
    }
    for (rule, secret) in policy.secrets() {
        files.extend(secret.sources.iter().filter_map(holding_a_secret).map(|file| (file, rule)));
    }
    files
}

/// Returns false only if the file can be parsed, and has no text in `field`.
fn may_have_field(file: &Path, field: &str) -> bool {
    let bytes = aee_load::read_at_most(file, MAX_DOCUMENT_BYTES).ok();
    let document = bytes.and_then(|bytes| Document::parse(file, &bytes).ok());
    document.is_none_or(|document| document.text(field).is_some())
}

/// Returns the part of `path` before its first wildcard, once for each directory that its anchor stands for.
fn literal_prefixes(path: &PathPattern, places: &Places) -> Vec<PathBuf> {
    let mut starts = Vec::new();
    for anchor in places.paths_of(&path.anchor) {
        let names = anchor.iter().map(String::as_str).chain(path.segments.iter().map_while(Segment::literal));
        starts.push(["/"].into_iter().chain(names).collect());
    }
    starts
}

/// Returns whether a `deny` rule made the decision, as opposed to the denial by default.
fn is_forbidden(decision: &Decision<'_>) -> bool {
    decision.rules.iter().any(|rule| rule.effect == Effect::Deny)
}

/// Returns the paths from which to walk, each with whether a wildcard follows it and calls for a deep walk.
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
        .chain(USUAL_PATHS.map(PathBuf::from));
    let mut starts: BTreeMap<_, _> = usual
        .chain(variables.chain([&places.workspace]).map(PathBuf::from))
        .map(|path| (path, false))
        .collect();
    for path in of_rules.chain(expected) {
        // A last name such as "java*" needs no deep search.
        let is_deep =
            path.segments.contains(&Segment::AnyDepth) || path.anchor != Anchor::Root && !path.is_literal();
        for start in literal_prefixes(path, places) {
            *starts.entry(start).or_default() |= is_deep;
        }
    }
    starts
}

/// Lists `start` and about `max_entries` of the entries under it, breadth first. No link is followed.
fn walk(start: &Path, max_entries: usize) -> Vec<(PathBuf, Metadata)> {
    let mut found = Vec::new();
    let mut queue = VecDeque::from([start.to_owned()]);
    let mut deferred = VecDeque::new();
    while let Some(path) = queue.pop_front().or_else(|| deferred.pop_front()) {
        let Ok(metadata) = path.symlink_metadata() else { continue };
        if metadata.is_dir() && !path.starts_with("/proc") {
            let room = max_entries.saturating_sub(found.len() + queue.len());
            for entry in std::fs::read_dir(&path).into_iter().flatten().flatten().take(room) {
                let is_bulky = BULKY_DIRECTORIES.iter().any(|name| entry.file_name() == *name);
                if is_bulky {
                    deferred.push_back(entry.path());
                } else {
                    queue.push_back(entry.path());
                }
            }
        }
        found.push((path, metadata));
    }
    found
}

/// Returns the actions that are worth trying on a file of this type and mode.
fn actions(metadata: &Metadata) -> &'static [FileAction] {
    match metadata.file_type() {
        kind if kind.is_socket() => &[FileAction::Socket],
        kind if kind.is_file() && metadata.mode() & S_IXUGO != 0 => {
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

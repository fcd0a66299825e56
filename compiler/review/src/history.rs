//! Finds denied files whose contents git still has. A sandbox that can read the repository gets them with
//! `git show`.
//!
//! Every commit in the object store counts, reachable or not, and so does the index. Only git's plumbing is
//! run, with each setting turned off that could start a program.

use std::collections::{BTreeSet, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use aee_lang::{
    Anchor, Effect, Evaluator, FileAction, Kind, PathPattern, Places, Policy, Request, Rule, Segment,
};
use serde::Serialize;

use aee_load::{absolute_pattern, as_file_deny};

/// The time that git is given for all repositories together.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(30);
/// The most entries that the breadth-first search for repositories inside the workspace looks at.
const MAX_ENTRIES: usize = 50_000;

const ADVICE: &str = "change the keys in it, and remove it from the history and prune the repository";

/// The files that a policy denies reading, and that a repository which it lets the sandbox read still holds.
#[derive(Default, Serialize)]
pub struct DeniedFilesInGit {
    pub committed: Vec<CommittedFile>,
    /// The repositories that git did not list in full.
    pub unsearched: Vec<String>,
}

/// A denied file that is staged or was once committed.
#[derive(Serialize)]
pub struct CommittedFile {
    /// The path as a policy would write it, in quotes.
    pub path: String,
    /// The location of the rule that hides the file itself.
    pub rule: String,
}

impl DeniedFilesInGit {
    /// Searches the repositories in the workspace, and those above the paths that the policy names.
    pub fn search(policy: &Policy, places: &Places) -> Self {
        let on_reading = |rule: &Rule| matches!(&rule.kind, Kind::Files { actions, .. } if actions.contains(&FileAction::Read));
        let mut hidden = Policy::default();
        hidden.rules.extend(policy.rules.iter().filter_map(as_file_deny).filter(on_reading));
        let mut found = Self::default();
        if hidden.rules.is_empty() {
            return found;
        }
        let whole = Evaluator::new(policy, places.clone());
        let denies_only = Evaluator::new(&hidden, places.clone());
        let workspace = Path::new(&places.workspace);
        let deadline = Instant::now() + SEARCH_TIMEOUT;
        let spell = |path: &Path| {
            let inside = |rest| PathPattern { anchor: Anchor::Workspace, ..absolute_pattern(rest, &[]) };
            path.strip_prefix(workspace).map_or_else(|_| absolute_pattern(path, &[]), inside).to_string()
        };
        let is_readable = |checkout: &PathBuf| {
            let own = PathPattern { anchor: Anchor::Repository, segments: Vec::new() };
            let objects = if checkout == workspace {
                own
            } else {
                absolute_pattern(&checkout.join(".git/objects"), &[])
            };
            whole.decide(&Request::File(FileAction::Read, objects)).effect == Effect::Allow
        };
        let all: BTreeSet<_> =
            checkouts_in(workspace).into_iter().chain(checkouts_above(policy, places)).collect();
        for checkout in all.into_iter().filter(is_readable) {
            let mut paths = BTreeSet::new();
            if (Git { workspace, checkout: &checkout, deadline }).list(&mut paths).is_none() {
                found.unsearched.push(spell(&checkout));
            }
            found.committed.extend(paths.iter().map(|path| checkout.join(path)).filter_map(|path| {
                let decision =
                    denies_only.decide(&Request::File(FileAction::Read, absolute_pattern(&path, &[])));
                Some(CommittedFile {
                    rule: policy.location(&decision.rules.first()?.origin),
                    path: spell(&path),
                })
            }));
        }
        found
    }

    /// Returns the warnings for people. There are none if nothing was found.
    pub fn lines(&self) -> Vec<String> {
        const MAX_SHOWN: usize = 20;
        let each = self.committed.iter().take(MAX_SHOWN).map(|CommittedFile { path, rule }| {
            format!("{path} is denied ({rule}), but git has it, and `git show` reads it in the sandbox")
        });
        let more = self.committed.len().checked_sub(MAX_SHOWN).filter(|more| *more > 0);
        let unsearched = self.unsearched.iter().map(|checkout| {
            format!("git did not list the whole history of {checkout}, which may hold denied files")
        });
        each.chain(more.map(|more| format!("and {more} more")))
            .chain(self.committed.first().map(|_| format!("for each: {ADVICE}")))
            .chain(unsearched)
            .collect()
    }
}

/// Returns the checkouts that hold a path which a file rule names, as a repository above the workspace does.
fn checkouts_above(policy: &Policy, places: &Places) -> Vec<PathBuf> {
    let mut directories = BTreeSet::new();
    for rule in &policy.rules {
        let Kind::Files { paths, .. } = &rule.kind else { continue };
        for path in paths.list.iter().filter(|path| path.anchor != Anchor::Repository) {
            let start = ["/".to_owned()].into_iter().chain(places.paths_of(&path.anchor).concat());
            let plain = path.segments.iter().map_while(Segment::literal).map(str::to_owned);
            directories.extend(start.chain(plain).collect::<PathBuf>().ancestors().map(Path::to_owned));
        }
    }
    directories.into_iter().filter(|directory| directory.join(".git").exists()).collect()
}

/// Returns the checkouts at or under the workspace, such as submodules: the directories that have a `.git`.
fn checkouts_in(workspace: &Path) -> Vec<PathBuf> {
    let mut waiting = VecDeque::from([workspace.to_owned()]);
    let mut left = MAX_ENTRIES;
    let mut found = Vec::new();
    while let Some(directory) = waiting.pop_front() {
        if directory.join(".git").exists() {
            found.push(directory.clone());
        }
        for entry in directory.read_dir().into_iter().flatten().flatten().take(left) {
            left -= 1;
            let is_skipped =
                [".git", "node_modules", "target", ".venv"].iter().any(|name| entry.file_name() == *name);
            if !is_skipped && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                waiting.push_back(entry.path());
            }
        }
    }
    found
}

/// Runs git in one checkout, and kills it at the deadline.
struct Git<'a> {
    workspace: &'a Path,
    checkout: &'a Path,
    deadline: Instant,
}

impl Git<'_> {
    /// Adds each path that is staged or was ever committed. Returns `None` if the list may be incomplete.
    fn list(&self, paths: &mut BTreeSet<String>) -> Option<()> {
        let mut note = |path: String| _ = paths.insert(path);
        self.run(&["ls-files", "-z"], "", b'\0', &mut note)?;
        let mut commits = String::new();
        let every_object =
            ["cat-file", "--batch-all-objects", "--unordered", "--batch-check=%(objecttype) %(objectname)"];
        self.run(&every_object, "", b'\n', &mut |line| {
            commits.extend(line.strip_prefix("commit ").into_iter().flat_map(|name| [name, "\n"]));
        })?;
        let changes = ["diff-tree", "--stdin", "-r", "-c", "--root", "--name-only", "--no-commit-id", "-z"];
        self.run(&changes, &commits, b'\0', &mut note)
    }

    /// Runs git with `input`, and calls `each` on every record that it prints. Returns `None` if git fails or
    /// runs out of time.
    fn run(
        &self,
        arguments: &[&str],
        input: &str,
        end: u8,
        each: &mut (dyn FnMut(String) + Send),
    ) -> Option<()> {
        let mut git = self.start(arguments)?;
        let (mut stdin, stdout) = (git.stdin.take()?, git.stdout.take()?);
        let (reading, finished) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input.as_bytes()));
            scope.spawn(move || {
                for record in BufReader::new(stdout).split(end).map_while(Result::ok) {
                    each(String::from_utf8_lossy(&record).into_owned());
                }
                drop(reading);
            });
            let waited = finished.recv_timeout(self.deadline.saturating_duration_since(Instant::now()));
            if waited == Err(mpsc::RecvTimeoutError::Timeout) {
                let _ = git.kill();
            }
        });
        git.wait().ok()?.success().then_some(())
    }

    /// Starts the user's own git. A `git` inside the workspace could have been put there by a sandbox.
    fn start(&self, arguments: &[&str]) -> Option<Child> {
        let mut command = crate::programs::command_outside(self.workspace, "git")?;
        let inherited = std::env::vars_os().map(|(name, _)| name);
        for name in inherited.filter(|name| name.as_encoded_bytes().starts_with(b"GIT_")) {
            command.env_remove(name);
        }
        // A partial clone would fetch what it lacks, with whatever program its settings name.
        command.env("GIT_ALLOW_PROTOCOL", "").env("GIT_NO_LAZY_FETCH", "1");
        command
            .args(["--no-replace-objects", "-c", "core.fsmonitor="])
            .args(arguments)
            .current_dir(self.checkout);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()
    }
}

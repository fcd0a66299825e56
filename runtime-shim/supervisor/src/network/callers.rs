//! Finds the program behind a connection, for rules with `by`.
//!
//! A program is recognised by its device and inode, not by its name. This is not a security boundary, since a
//! program can be made to act for whoever runs it.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aee_files::Places;
use aee_plan::{Caller, Network, quote};
use aee_quota::ProcessTree;
use procfs::process::{FDTarget, Process};
use rustix::process::Pid;

use crate::programs;

/// Maps each entry of a `by` to the path of its program.
#[derive(Default)]
pub struct NamedPrograms(BTreeMap<String, PathBuf>);

impl NamedPrograms {
    /// Looks up each entry on `path`, which is the sandbox's `PATH`. Adds a notice for each that cannot
    /// match.
    pub fn find(
        network: &Network,
        places: &Places,
        path: Option<&OsString>,
        notices: &mut Vec<String>,
    ) -> Self {
        let sources = &network.label_sources;
        let of_connections =
            network.connect.iter().chain(&sources.connect).map(|rule| (&rule.origin, &rule.by));
        let of_requests = network.inspect.iter().chain(&sources.inspect).map(|rule| (&rule.origin, &rule.by));
        let lists = of_connections.chain(of_requests);
        let mut programs = BTreeMap::new();
        for (origin, name) in lists.flat_map(|(origin, names)| names.iter().map(move |name| (origin, name))) {
            programs.entry(name.clone()).or_insert_with(|| {
                let written = programs::anchored(name, places);
                let found = programs::find(&written, path);
                let problem = match &found {
                    None if written.is_relative() => Some("is not on the sandbox's PATH; write its path"),
                    Some(found) if is_script(found) => {
                        Some("is a script, whose connections are made by its interpreter; name that")
                    }
                    _ => None,
                };
                if let Some(problem) = problem {
                    notices.push(format!(
                        "{}: by {} matches nothing, since it {problem}",
                        origin.rule,
                        quote(name)
                    ));
                }
                found.or(written.is_absolute().then_some(written)).unwrap_or_default()
            });
        }
        Self(programs)
    }

    /// Returns a finder for the processes under `init`, or `None` if no rule has a `by`.
    pub fn into_finder(self, init: Pid) -> Option<CallerFinder> {
        (!self.0.is_empty()).then(|| CallerFinder { programs: self, init, tree: ProcessTree::new(init) })
    }
}

/// Finds which of the sandbox's processes holds a socket, and which entries of a `by` it matches.
pub struct CallerFinder {
    programs: NamedPrograms,
    init: Pid,
    tree: ProcessTree,
}

impl CallerFinder {
    /// Returns the program that holds the TCP socket from `peer` to one of `ends`.
    pub fn identify(&mut self, peer: SocketAddr, ends: [SocketAddr; 2]) -> Option<Caller> {
        let same = |a: SocketAddr, b: SocketAddr| {
            (a.ip().to_canonical(), a.port()) == (b.ip().to_canonical(), b.port())
        };
        let init = Process::new(self.init.as_raw_pid()).ok()?;
        let mut sockets =
            [Process::tcp, Process::tcp6].into_iter().flat_map(|table| table(&init).unwrap_or_default());
        let socket = sockets.find(|socket| {
            same(socket.local_address, peer) && ends.iter().any(|end| same(socket.remote_address, *end))
        })?;
        let holds = |process: &Process| {
            process
                .fd()
                .into_iter()
                .flatten()
                .flatten()
                .any(|fd| matches!(fd.target, FDTarget::Socket(inode) if inode == socket.inode))
        };
        let mut members = self.tree.members().ok()?;
        // The newest process is the likeliest holder, so the search starts at the highest ID.
        members.sort_unstable();
        let holder = members.into_iter().rev().filter_map(|pid| Process::new(pid).ok()).find(holds)?;
        let executable = holder.exe().ok()?.to_string_lossy().into_owned();

        // Git leaves HTTP to a helper, so the helper also counts as the git that started it.
        let of_git = |process: &Process| {
            process.exe().is_ok_and(|path| {
                path.file_name()
                    .and_then(OsStr::to_str)
                    .is_some_and(|name| name == "git" || name.starts_with("git-"))
            })
        };
        let parent = |child: &Process| {
            Some(child)
                .filter(|child| of_git(child))
                .and_then(|child| Process::new(child.stat().ok()?.ppid).ok())
                .filter(of_git)
        };
        let files: Vec<_> = std::iter::successors(Some(holder), parent)
            .filter_map(|process| identity(format!("/proc/{}/exe", process.pid).as_ref()))
            .collect();
        let named = self
            .programs
            .0
            .iter()
            .filter(|(_, path)| identity(path).is_some_and(|file| files.contains(&file)));
        Some(Caller { executable, known_as: named.map(|(name, _)| name.clone()).collect() })
            .filter(|_| !files.is_empty())
    }
}

fn is_script(path: &Path) -> bool {
    let mut start = [0; 2];
    std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && &start == b"#!"
}

/// Returns a file's device and inode.
fn identity(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().map(|found| (found.dev(), found.ino()))
}

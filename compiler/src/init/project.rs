//! Lists the project's files, and asks the user's own tools about their settings.
//!
//! The project is untrusted. The search and each read are bounded, and no program inside it is run.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};

use aee_lang::Places;
use aee_plan::{RegistryKind, quote};
use aee_registries::{Lock, MAX_TABLE_BYTES};
use url::Url;

use super::InitError;
use aee_draft::secrets::{TOKEN_MARK, without_tokens};

const MAX_DEPTH: usize = 3;
const MAX_ENTRIES: usize = 50_000;
const MAX_TEXT_BYTES: usize = 64 << 20;
/// The search skips these directories, which hold other people's files or what a build makes.
const SKIPPED: [&str; 10] = [
    ".git",
    "node_modules",
    "target",
    "vendor",
    "third_party",
    "site-packages",
    "dist",
    "build",
    "fixtures",
    "testdata",
];

/// The project that `init` writes a policy for.
pub struct Project {
    pub top: PathBuf,
    pub home: PathBuf,
    pub places: Places,
    /// The project's files, those nearest the top first.
    files: Vec<PathBuf>,
    offline: bool,
}

impl Project {
    /// Lists the files of the project in `directory`, which must not contain the home.
    pub fn find(directory: &Path, offline: bool) -> Result<Self, InitError> {
        let unreadable = |error| InitError::UnreadableProject { directory: directory.to_owned(), error };
        let places = aee_load::places(Some(directory)).map_err(unreadable)?;
        let (top, home) = (PathBuf::from(&places.workspace), PathBuf::from(&places.home));
        top.read_dir().map_err(unreadable)?;
        if home.starts_with(&top) {
            return Err(InitError::HoldsHome(directory.to_owned()));
        }
        let mut waiting = VecDeque::from([(top.clone(), 1)]);
        let mut files = Vec::new();
        let mut left = MAX_ENTRIES;
        while let Some((directory, depth)) = waiting.pop_front() {
            let mut entries: Vec<_> =
                directory.read_dir().into_iter().flatten().flatten().take(left).collect();
            entries.sort_by_key(std::fs::DirEntry::file_name);
            left -= entries.len();
            let goes_on = depth < MAX_DEPTH && !directory.join("pyvenv.cfg").exists();
            for entry in entries {
                if entry.path().is_file() {
                    files.push(entry.path());
                } else if goes_on
                    && entry.file_type().is_ok_and(|kind| kind.is_dir())
                    && !SKIPPED.iter().any(|name| entry.file_name() == *name)
                {
                    waiting.push_back((entry.path(), depth + 1));
                }
            }
        }
        Ok(Self { top, home, places, files, offline })
    }

    /// Returns the files whose names `is_wanted` accepts.
    pub fn files(&self, is_wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = &Path> {
        self.files
            .iter()
            .map(PathBuf::as_path)
            .filter(move |path| path.file_name().and_then(|name| name.to_str()).is_some_and(&is_wanted))
    }

    /// Whether the project has a file with one of these names.
    pub fn has(&self, names: &[&str]) -> bool {
        self.files(|name| names.contains(&name)).next().is_some()
    }

    /// Returns `path` as a policy would write it, in quotes.
    pub fn spell(&self, path: &Path) -> String {
        let under =
            |anchor: &str, prefix: &Path| Some(Path::new(anchor).join(path.strip_prefix(prefix).ok()?));
        let spelt =
            under(".", &self.top).or_else(|| under("~", &self.home)).unwrap_or_else(|| path.to_owned());
        quote(spelt.to_string_lossy().trim_end_matches('/'))
    }

    /// Returns the first program of this name on `PATH`, even one inside the project.
    pub fn program(&self, name: &str) -> Option<PathBuf> {
        self.programs(name).next()
    }

    pub fn programs(&self, name: &str) -> impl Iterator<Item = PathBuf> {
        let directories: Vec<_> =
            std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
        directories
            .into_iter()
            .map(move |directory| directory.join(name))
            .filter(|path| path.is_absolute() && path.is_file())
    }

    /// Runs one of the user's programs, and returns its standard output if it succeeds.
    pub fn stdout_of(&self, name: &str, arguments: &[&str], directory: &Path) -> Option<String> {
        let output = self.run(name, arguments, directory)?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// Runs one of the user's programs. One inside the project is the project's own, and is passed over.
    pub fn run(&self, name: &str, arguments: &[&str], directory: &Path) -> Option<Output> {
        let mut command = aee_review::programs::command_outside(&self.top, name)?;
        command.args(arguments).current_dir(directory).stdin(Stdio::null()).output().ok()
    }

    /// Fetches a page of a registry with no credential. It fetches nothing under `--offline`.
    pub fn fetch(&self, url: &str) -> Option<String> {
        let options = [
            "-q",
            "-fsL",
            "--proto",
            "=http,https",
            "--max-time",
            "10",
            "--max-filesize",
            "64M",
            "--url",
            url,
        ];
        (!self.offline && !url.contains(TOKEN_MARK))
            .then(|| self.stdout_of("curl", &options, Path::new("/")))
            .flatten()
    }

    /// Returns the `locked` modifier for these lockfiles, if each of the `manifests` has one beside it or
    /// above it. Otherwise the string is empty.
    pub fn locked_modifier(&self, locks: &[(PathBuf, Lock)], manifests: &[&str]) -> String {
        let is_pinned = |manifest: &Path| {
            locks.iter().filter_map(|(lock, _)| lock.parent()).any(|above| manifest.starts_with(above))
        };
        let are_all = self.files(|name| manifests.contains(&name)).all(is_pinned);
        modifier("locked", locks.iter().filter(|_| are_all).map(|(path, _)| self.spell(path)))
    }

    /// Returns those of `files` that the shim can read as lockfiles. The others are named in a comment.
    pub fn locks<'a>(
        &self,
        files: impl Iterator<Item = &'a Path>,
        kind: RegistryKind,
        draft: &mut aee_draft::Draft,
    ) -> Vec<(PathBuf, Lock)> {
        let mut locks = Vec::new();
        for path in files {
            match Lock::read(path, kind) {
                Ok(lock) => locks.push((path.to_owned(), lock)),
                Err(error) => {
                    draft.comment(&format!("{} pins nothing, since {}.", self.spell(path), error.reason))
                }
            }
        }
        locks
    }
}

/// Reads a regular file as text. The result is empty if it cannot be read.
pub fn read_text(path: &Path) -> String {
    let bytes = path.is_file().then(|| aee_load::read_at_most(path, MAX_TEXT_BYTES).ok()).flatten();
    aee_lang::Source::new("", &String::from_utf8_lossy(&bytes.unwrap_or_default())).text
}

/// Reads a TOML file. The table is empty if the file is unreadable, too large or invalid.
pub fn read_toml(path: &Path) -> toml::Table {
    Some(read_text(path))
        .filter(|text| text.len() <= MAX_TABLE_BYTES)
        .and_then(|text| text.parse().ok())
        .unwrap_or_default()
}

/// Returns an HTTP or HTTPS URL without its user, password, query and final slash, and with any token in its
/// path masked.
pub fn sanitized_url(address: &str) -> Option<String> {
    let url = Url::parse(address.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()))?;
    Some(url.origin().ascii_serialization() + without_tokens(url.path()).trim_end_matches('/'))
}

pub fn origin(address: &str) -> Option<String> {
    Some(Url::parse(&sanitized_url(address)?).ok()?.origin().ascii_serialization())
}

/// Returns a modifier with its sorted list, on a line of its own. An empty list gives an empty string.
pub fn modifier(word: &str, list: impl IntoIterator<Item = String>) -> String {
    let list: std::collections::BTreeSet<_> = list.into_iter().collect();
    if list.is_empty() { String::new() } else { format!("\n  {word} {}", Vec::from_iter(list).join(", ")) }
}

/// Returns the `files` modifier for a registry whose downloads are at these URLs.
pub fn files_modifier<'a>(registry: &str, urls: impl Iterator<Item = &'a str>) -> String {
    let own = origin(registry);
    modifier(
        "files",
        urls.filter_map(origin).filter(|other| Some(other) != own.as_ref()).map(|other| quote(&other)),
    )
}

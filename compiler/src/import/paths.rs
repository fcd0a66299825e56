//! Translates the paths in a coding agent's settings, and compares the results.

use std::fmt;
use std::path::{Component, Path, PathBuf};

use aee_lang::Glob;

use super::{Import, globs};
use aee_draft::is_valid;

/// A path pattern in the policy language, which starts with `.`, `~` or `/`. It is shown in quotes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct PolicyPath(String);

impl fmt::Display for PolicyPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0)
    }
}

impl PolicyPath {
    /// Takes a path that is already in the policy language.
    pub fn new(text: &str) -> Self {
        Self(text.to_owned())
    }

    pub fn workspace() -> Self {
        Self::new(".")
    }

    pub fn current_directory() -> Self {
        Self(globs::path(&from_home(&absolute(Path::new(""))), false).text)
    }

    /// Returns this path with `names`, which are in the policy language, after it.
    pub fn join(&self, names: &str) -> Self {
        Self(format!("{}/{names}", self.0.trim_end_matches('/')))
    }

    /// Returns a path in the workspace as the same path in `root`.
    pub fn moved_to(&self, root: &Self) -> Self {
        self.0.strip_prefix("./").map_or_else(|| root.clone(), |names| root.join(names))
    }

    pub fn is_in_workspace(&self) -> bool {
        self.0.starts_with('.')
    }

    pub fn has_wildcard(&self) -> bool {
        self.0.replace("\\\\", "").replace("\\*", "").contains('*')
    }

    pub fn last_name(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    /// Returns the names, with `~` in place of any user's home.
    fn names(&self) -> Vec<&str> {
        let names = Vec::from_iter(self.0.trim_end_matches('/').split('/'));
        match names.as_slice() {
            ["", "home" | "Users", user, rest @ ..] if *user != "**" => [&["~"], rest].concat(),
            ["", "root", rest @ ..] => [&["~"], rest].concat(),
            _ => names,
        }
    }

    /// Whether this covers `other`, which has no wildcard and is in the home, or anything in it.
    pub fn reaches(&self, other: &Self) -> bool {
        let names = self.names();
        // The home is two names below the root.
        let depth = other.names().len() + if names.first() == Some(&"") { 2 } else { 0 };
        let end = names.iter().position(|name| *name == "**").map_or(depth, |any| depth.min(any + 1));
        Self(format!("{}/", Vec::from_iter(names.into_iter().take(end)).join("/"))).covers(other)
    }

    /// Whether this covers all of `other`, as far as their text shows. The workspace is taken to be in the
    /// home, under a name that only a `*` matches.
    pub fn covers(&self, other: &Self) -> bool {
        let (mut pattern, mut path) = (self.names(), other.names());
        if !self.is_in_workspace() && other.is_in_workspace() {
            path = vec!["~", ""];
        }
        if path.first() == Some(&"~") && pattern.first() == Some(&"") {
            path.splice(..1, ["", "home", ""]);
            if pattern.get(1) == Some(&"Users") {
                pattern.splice(1..2, ["home"]);
            }
        }
        // These are the numbers of the path's names that the pattern so far can have matched.
        let mut reached = vec![0];
        for name in pattern {
            reached = match (name, reached.first()) {
                ("**", Some(&least)) => (least..=path.len()).collect(),
                _ => {
                    let matched =
                        reached.iter().filter(|at| path.get(**at).is_some_and(|one| matches(name, one)));
                    matched.map(|at| at + 1).collect()
                }
            };
        }
        !reached.is_empty()
    }
}

/// Whether the pattern for one name matches `name`. Both are in the policy language.
pub fn matches(pattern: &str, name: &str) -> bool {
    Glob(pattern.split('*').map(str::to_owned).collect()).matches(name)
}

/// What relative paths start from.
#[derive(Clone)]
pub struct Anchor {
    /// The directory as a pattern of the source's: `.`, or a path from `~` or `/`.
    pattern: String,
    /// Where that is on this machine, for a path that leaves it by `..`.
    directory: PathBuf,
}

impl Anchor {
    /// The workspace, which is taken to be at `directory`.
    pub fn workspace(directory: &Path) -> Self {
        Self { pattern: ".".to_owned(), directory: absolute(directory) }
    }

    /// A directory that does not move with the workspace.
    pub fn fixed(directory: &Path) -> Self {
        let directory = absolute(directory);
        Self { pattern: from_home(&directory), directory }
    }

    /// Translates a pattern that starts from `/`, from `~` or from here. If it cannot be written, or if an
    /// allow would have to grant more than its source, this records the loss and returns `None`.
    pub fn translate(
        &self,
        line: usize,
        written: &str,
        denies: bool,
        import: &mut Import,
    ) -> Option<PolicyPath> {
        if matches!(written.as_bytes(), [drive, b':', b'\\' | b'/', ..] if drive.is_ascii_alphabetic()) {
            import.not_carried(line, "a path on Windows");
            return None;
        }
        let (first, rest) = written.split_once('/').unwrap_or((written, ""));
        let (mut start, directory, rest) = match first {
            "" if !written.is_empty() => (String::new(), PathBuf::from("/"), rest),
            "~" => ("~".to_owned(), std::env::home_dir().unwrap_or_default(), rest),
            // Neither agent expands a variable, but a deny that names this one is surely meant for the home.
            "$HOME" | "${HOME}" if denies => ("~".to_owned(), std::env::home_dir().unwrap_or_default(), rest),
            _ => (self.pattern.clone(), self.directory.clone(), written),
        };
        let mut names = Vec::new();
        let mut above = directory.clone();
        for name in rest.split('/').filter(|name| !["", "."].contains(name)) {
            if name != ".." {
                names.push(name);
            } else if names.pop().is_none() {
                above.pop();
            }
        }
        if above != directory {
            start = from_home(&above);
        }
        while names.last() == Some(&"**") {
            names.pop();
        }
        let whole = [start.trim_end_matches('/')].into_iter().chain(names).collect::<Vec<_>>().join("/");
        let translated = globs::path(if whole.is_empty() { "/" } else { &whole }, denies);
        let path = PolicyPath(translated.text);
        if !is_valid(&format!("deny read {path}")) {
            let note = if denies { Import::permits_more } else { Import::not_carried };
            note(import, line, format!("{written} cannot be written as a path"));
            return None;
        }
        if above != directory {
            import.not_carried(line, format!("a rule cannot hold `..`, so {written} is fixed as {path}"));
        }
        if translated.is_wider {
            let outcome = if denies { format!("denied as {path}") } else { "left out".to_owned() };
            import.not_carried(line, format!("only `*` and `**` are wildcards, so {written} is {outcome}"));
        }
        (denies || !translated.is_wider).then_some(path)
    }
}

/// Returns `path` from the root, with no `..` in it. It follows no link.
pub fn absolute(path: &Path) -> PathBuf {
    let mut whole = PathBuf::new();
    for part in std::env::current_dir().unwrap_or_default().join(path).components() {
        if part == Component::ParentDir {
            whole.pop();
        } else {
            whole.push(part);
        }
    }
    whole
}

/// Returns a pattern for an absolute path, which starts with `~` if the path is in the home.
fn from_home(path: &Path) -> String {
    let home = std::env::home_dir().filter(|home| home.parent().is_some());
    match home.and_then(|home| path.strip_prefix(home).ok()) {
        Some(rest) => format!("~/{}", globs::literal(&rest.to_string_lossy())),
        None => globs::literal(&path.to_string_lossy()),
    }
}

#[cfg(test)]
mod tests {
    use super::PolicyPath;

    #[test]
    fn a_pattern_covers_what_is_beneath_its_matches() {
        for (pattern, path, covers) in [
            ("/", ".", true),
            ("/home", "./src", true),
            ("~", ".", true),
            ("~/*", ".", true),
            ("~/.*", ".", false),
            ("~/work", ".", false),
            ("/Users/*/.*", "~/.claude", true),
            ("/home/me/.ssh", "~/.ssh/id", true),
            ("/**/.env", "~/.claude", false),
            ("/**/.claude", "~/.claude/skills", true),
            ("./**/keys", "./a/b/keys/c", true),
            ("./docs", ".", false),
            (".", "~/a", false),
            ("/srv/a", "/srv/ab", false),
        ] {
            assert_eq!(PolicyPath::new(pattern).covers(&PolicyPath::new(path)), covers, "{pattern} {path}");
        }
    }
}

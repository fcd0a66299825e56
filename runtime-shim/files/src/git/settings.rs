//! Judges a change to git's configuration: no key may run a command, or redirect a remote of the user's.
//!
//! Only the keys that are listed here can be added, changed or removed. All others must stay as they are, in
//! their order.

use std::collections::BTreeSet;
use std::path::Path;

use super::Remote;
use super::config::{ConfigEntry, parse};
use super::judging::{Objection, SettingsHistory, Surroundings, plainly_joined};
use crate::io_faults::IoFault;
use crate::links::try_resolve;

/// Every key of these sections is harmless.
const SECTIONS: [&str; 7] = ["advice", "color", "column", "i18n", "rerere", "status", "versionsort"];
/// These keys are harmless in any subsection.
const KEYS: &str = "user.name user.email user.useconfigonly author.name author.email committer.name committer.email
    core.repositoryformatversion core.filemode core.bare core.logallrefupdates core.symlinks core.ignorecase
    core.precomposeunicode core.autocrlf core.eol core.safecrlf core.quotepath core.sparsecheckout core.abbrev
    core.sparsecheckoutcone core.sharedrepository core.longpaths core.whitespace core.compression core.preloadindex
    core.untrackedcache core.commentchar core.trustctime core.checkstat core.splitindex index.sparse index.version
    extensions.worktreeconfig extensions.partialclone extensions.relativeworktrees feature.manyfiles
    init.defaultbranch receive.denynonfastforwards checkout.guess checkout.workers worktree.guessremote
    commit.gpgsign commit.verbose commit.cleanup tag.gpgsign tag.sort branch.sort branch.autosetupmerge branch.autosetuprebase
    branch.merge branch.rebase branch.description branch.gh-merge-base branch.vscode-merge-base
    pull.rebase pull.ff push.default push.autosetupremote push.followtags fetch.prune fetch.prunetags fetch.parallel
    merge.ff merge.conflictstyle merge.renames merge.renamelimit merge.log merge.stat merge.autostash
    rebase.autostash rebase.autosquash rebase.updaterefs rebase.stat rebase.forkpoint apply.whitespace am.threeway
    diff.algorithm diff.renames diff.renamelimit diff.context diff.colormoved diff.mnemonicprefix diff.noprefix diff.submodule
    log.date log.decorate log.follow log.abbrevcommit blame.date blame.ignorerevsfile format.pretty
    grep.linenumber grep.patterntype stash.showpatch stash.showstat gc.auto gc.autodetach maintenance.auto
    remote.tagopt remote.prune remote.promisor remote.partialclonefilter remote.gh-resolved
    submodule.active submodule.branch submodule.ignore submodule.shallow lfs.repositoryformatversion";

/// The keys whose value is the name of a remote. If no remote has that name, git takes it for a URL.
const NAMING_A_REMOTE: [&str; 4] =
    ["branch.remote", "branch.pushremote", "remote.pushdefault", "extensions.partialclone"];

/// Judges replacing the configuration `old` by `new`. Returns what the change adds to the history.
pub fn judge(
    path: &Path,
    old: &[u8],
    new: &[u8],
    around: &Surroundings<'_>,
) -> Result<SettingsHistory, Objection> {
    let gitdir = path.parent().unwrap_or(path);
    if path.ends_with("config") && gitdir.parent().is_some_and(|above| above.ends_with("worktrees")) {
        return Err(Objection::ConfigurationOfWorktree);
    }
    if !lines_not_utf8(old).eq(lines_not_utf8(new)) {
        return Err(Objection::NotUtf8);
    }
    let (old, new) = (parse_strictly(old)?, parse_strictly(new)?);
    let mut users = names_of_remotes(&old);
    if around.places.repository.directories().iter().any(|own| own == gitdir) {
        users.extend(around.places.repository.remotes().into_iter().map(|remote| remote.name));
    }
    let is_fresh = (around.is_fresh)(gitdir);
    users.retain(|name| !is_fresh && !around.own_remotes.contains(name));
    let change = ConfigChange {
        gitdir,
        is_fresh,
        users_remotes: users,
        remotes: names_of_remotes(&new),
        old: &old,
        around,
    };

    change.check_keys(&new)?;
    change.check_named_remotes(&new)?;
    Ok(if is_fresh { SettingsHistory::default() } else { change.history(&new) })
}

fn parse_strictly(bytes: &[u8]) -> Result<Vec<ConfigEntry>, Objection> {
    match parse(&String::from_utf8_lossy(bytes)) {
        (entries, true) if !bytes.contains(&0) => Ok(entries),
        _ => Err(Objection::MalformedLine),
    }
}

fn lines_not_utf8(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split(|byte| *byte == b'\n').filter(|line| str::from_utf8(line).is_err())
}

/// Returns the remote that an entry refers to, by its value or by its subsection.
fn remote_named_by(ConfigEntry { key, subsection, value }: &ConfigEntry) -> Option<&String> {
    if NAMING_A_REMOTE.contains(&key.as_str()) {
        Some(value)
    } else {
        subsection.as_ref().filter(|_| key.starts_with("remote."))
    }
}

fn names_of_remotes(entries: &[ConfigEntry]) -> BTreeSet<String> {
    entries
        .iter()
        .filter(|entry| entry.key == "remote.url")
        .filter_map(|entry| entry.subsection.clone())
        .collect()
}

/// One change to one configuration file, while it is judged.
struct ConfigChange<'a> {
    gitdir: &'a Path,
    /// The sandbox made this git directory, so nothing in it is the user's.
    is_fresh: bool,
    /// The remotes that exist already, but for those that this run added.
    users_remotes: BTreeSet<String>,
    /// The remotes that the new version defines.
    remotes: BTreeSet<String>,
    old: &'a [ConfigEntry],
    around: &'a Surroundings<'a>,
}

impl ConfigChange<'_> {
    /// Demands that the entries which may not change are the same and in the same order, and that each new
    /// entry has a harmless value.
    fn check_keys(&self, new: &[ConfigEntry]) -> Result<(), Objection> {
        let is_fixed = |entry: &&ConfigEntry| !self.may_change(entry);
        let before: Vec<_> = self.old.iter().filter(is_fixed).collect();
        let after: Vec<_> = new.iter().filter(is_fixed).collect();
        if before != after {
            let added = after.iter().find(|entry| !before.contains(entry));
            let entry =
                added.or_else(|| before.iter().find(|entry| !after.contains(entry))).or(after.first());
            return Err(entry.map_or(Objection::MalformedLine, |entry| self.objection(entry)));
        }
        for entry in new.iter().filter(|entry| !self.old.contains(entry)) {
            if !self.may_be_added(entry)? {
                return Err(self.objection(entry));
            }
        }
        Ok(())
    }

    /// Demands that no entry comes to name a remote that does not exist, since git would take it for a URL.
    fn check_named_remotes(&self, new: &[ConfigEntry]) -> Result<(), Objection> {
        let known = names_of_remotes(self.old);
        let elsewhere: BTreeSet<_> = self.users_remotes.difference(&known).collect();
        let dangles = |entry: &ConfigEntry, defined: &BTreeSet<String>| {
            remote_named_by(entry)
                .is_some_and(|name| name != "." && !defined.contains(name) && !elsewhere.contains(name))
        };
        let was_dangling = |entry: &ConfigEntry| self.old.contains(entry) && dangles(entry, &known);
        match new.iter().find(|entry| dangles(entry, &self.remotes) && !was_dangling(entry)) {
            Some(entry) => Err(self.objection(entry)),
            None => Ok(()),
        }
    }

    /// Returns what later changes must know of this one.
    fn history(&self, new: &[ConfigEntry]) -> SettingsHistory {
        let is_remembered = |entry: &&ConfigEntry| {
            entry.key == "submodule.url"
                || (entry.key == "branch.remote" && self.is_users_remote(&entry.value))
        };
        let as_setting = |entry: &ConfigEntry| {
            [&entry.key, entry.subsection.as_deref().unwrap_or_default(), &entry.value].map(str::to_owned)
        };
        let removed = self.old.iter().filter(|entry| !new.contains(entry)).filter(is_remembered);
        SettingsHistory {
            removed_settings: removed.map(as_setting).collect(),
            added_remotes: self.remotes.difference(&names_of_remotes(self.old)).cloned().collect(),
        }
    }
    /// Whether the entry may be removed, or be added if `may_be_added` accepts its value too.
    fn may_change(&self, ConfigEntry { key, subsection, .. }: &ConfigEntry) -> bool {
        let is_users_remote = subsection.as_ref().is_none_or(|name| self.users_remotes.contains(name));
        match key.as_str() {
            "remote.url" | "remote.pushurl" | "remote.push" | "remote.mirror" => !is_users_remote,
            "extensions.objectformat" | "extensions.refstorage" => self.is_fresh,
            "core.worktree" => self.is_fresh || self.gitdir.iter().any(|name| name == "modules"),
            "remote.fetch" | "remote.pushdefault" | "branch.remote" | "branch.pushremote"
            | "submodule.url" | "submodule.update" => true,
            _ => {
                SECTIONS.iter().any(|section| key.split('.').next() == Some(section))
                    || KEYS.split_ascii_whitespace().any(|known| known == key)
            }
        }
    }

    /// Whether `name` is `.`, which means this repository, or a remote that no sandbox ever added.
    fn is_users_remote(&self, name: &String) -> bool {
        name == "."
            || (self.users_remotes.contains(name) && !self.around.history.added_remotes.contains(name))
    }

    /// Whether a new entry's value is harmless, given that its key may change.
    fn may_be_added(&self, entry @ ConfigEntry { key, value, .. }: &ConfigEntry) -> Result<bool, IoFault> {
        let subsection = entry.subsection.as_deref().unwrap_or_default();
        let replaces = || {
            let earlier = self
                .around
                .history
                .removed_settings
                .iter()
                .filter(|[own, middle, _]| own == key && middle == subsection);
            let earlier: Vec<_> = earlier.map(|[.., value]| value).collect();
            self.old.iter().any(|old| (&old.key, &old.subsection) == (key, &entry.subsection))
                || (!earlier.is_empty() && !earlier.contains(&value))
        };
        let is_users = self.is_users_remote(value);
        Ok(match key.as_str() {
            // Git passes a remote's name to itself as an argument, where it must not look like an option or a
            // URL.
            "remote.url" | "remote.pushurl" => {
                self.is_plain_url(value)? && !subsection.starts_with('-') && !subsection.contains(':')
            }
            "submodule.url" => self.is_plain_url(value)? && (self.is_fresh || !replaces()),
            "submodule.update" => ["checkout", "rebase", "merge", "none"].contains(&value.as_str()),
            // A fetch outside the sandbox must not move the user's own branches.
            "remote.fetch" => {
                let own = format!("refs/remotes/{}/", entry.subsection.as_deref().unwrap_or_default());
                self.is_fresh || value.split_once(':').is_none_or(|(_, place)| place.starts_with(&own))
            }
            "branch.remote" => is_users || (self.remotes.contains(value) && (self.is_fresh || !replaces())),
            "branch.pushremote" | "remote.pushdefault" => {
                is_users || (self.is_fresh && self.remotes.contains(value))
            }
            "core.worktree" => plainly_joined(self.gitdir, value.as_bytes())?.is_some_and(|checkout| {
                let dot_git = checkout.join(".git");
                self.around.rules.protects_repository(&dot_git)
                    && (checkout != self.around.places.workspace || dot_git == self.gitdir)
            }),
            _ => true,
        })
    }

    /// Whether git can use `url` without running anything that the sandbox chose. Git runs a helper for an
    /// unknown scheme or for `NAME::`, and runs the hooks of a repository on this machine.
    fn is_plain_url(&self, url: &str) -> Result<bool, IoFault> {
        let has_known_scheme = url
            .split_once("://")
            .is_none_or(|(scheme, _)| ["https", "http", "ssh", "git", "file"].contains(&scheme));
        let workspace = &self.around.places.workspace;
        let remote = Remote { name: String::new(), url: url.to_owned() };
        let checkout = self.gitdir.parent().filter(|_| self.gitdir.ends_with(".git")).unwrap_or(workspace);
        // Git tries `PATH/.git` first, and then the path itself. The sandbox must have no say in what it
        // finds there.
        let is_safe = |real: std::path::PathBuf| {
            let is_protected = |gitdir: &Path| self.around.rules.protects_repository(gitdir);
            let dot_git = real.join(".git");
            let holds_one = dot_git.join("config").is_file()
                && is_protected(&dot_git)
                && !(self.around.is_fresh)(&dot_git);
            let named = checkout.join(url.strip_prefix("file://").unwrap_or(url));
            let climbs_back = Path::new(url)
                .iter()
                .skip_while(|name| *name == ".." || *name == ".")
                .any(|name| name == "..");
            let may_be_redirected =
                climbs_back || try_resolve(&named)?.links.iter().any(|link| link.at.starts_with(workspace));
            Ok(self.is_fresh
                || (!may_be_redirected && (!real.starts_with(workspace) || holds_one || is_protected(&real))))
        };
        let runs_a_helper = url.split_once("::").is_some_and(|(before, _)| !before.contains('['));
        if !has_known_scheme || runs_a_helper || url.starts_with('-') {
            return Ok(false);
        }
        remote.directory(checkout)?.map_or(Ok(true), is_safe)
    }

    fn objection(&self, ConfigEntry { key, subsection, .. }: &ConfigEntry) -> Objection {
        let (section, last) = key.split_once('.').unwrap_or_default();
        let name =
            subsection.as_ref().map_or_else(|| key.clone(), |middle| format!("{section}.{middle}.{last}"));
        match section {
            "remote" | "branch" | "submodule" | "url" => Objection::RedirectingKey(name),
            _ => Objection::UnknownKey(name),
        }
    }
}

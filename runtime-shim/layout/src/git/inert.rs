//! Tells the files of a freshly made repository from ones that would make git run something.
//!
//! `git init`, `clone` and `worktree add` must write the very files that `std.protect`
//! denies. Those stay if they hold nothing but what is listed here.

use std::path::Path;

use rustix::fs::FileType;

use super::{config, gitdir_named, read_small};
use crate::links::{kind_of, resolve};

const SETTINGS: &str = "core.repositoryformatversion core.filemode core.bare core.logallrefupdates core.symlinks
    core.ignorecase core.precomposeunicode core.autocrlf core.eol core.safecrlf core.quotepath core.sparsecheckout
    core.sparsecheckoutcone index.sparse extensions.objectformat extensions.refstorage extensions.worktreeconfig
    extensions.partialclone extensions.relativeworktrees user.name user.email init.defaultbranch
    remote.url remote.pushurl remote.fetch remote.push remote.tagopt remote.mirror remote.promisor remote.partialclonefilter
    remote.gh-resolved branch.remote branch.pushremote branch.merge branch.rebase submodule.url submodule.active
    commit.gpgsign tag.gpgsign pull.rebase pull.ff push.default push.autosetupremote fetch.prune gc.auto
    advice.detachedhead lfs.repositoryformatversion";

/// `protected` says whether a path would be moved aside in its turn.
pub fn is_inert(path: &Path, workspace: &Path, protected: impl Fn(&Path) -> bool) -> bool {
    let (Some(parent), Some(name), Some(kind)) = (path.parent(), path.file_name(), kind_of(path)) else {
        return false;
    };
    let is_sample = |path: &Path| path.extension().is_some_and(|extension| extension == "sample");
    if name == "hooks" && kind.is_dir() {
        return std::fs::read_dir(path)
            .is_ok_and(|mut hooks| hooks.all(|hook| hook.is_ok_and(|hook| is_sample(&hook.path()))));
    }
    // A later sandbox could write it through its other name.
    let alone = rustix::fs::lstat(path).is_ok_and(|found| found.st_nlink == 1);
    let Some(text) = read_small(path).filter(|_| kind == FileType::RegularFile && alone) else {
        return false;
    };
    let in_worktree = parent.parent().is_some_and(|above| above.ends_with("worktrees"));
    match name.to_str() {
        Some("config" | "config.worktree") => {
            let (entries, understood) = config::parse(&text);
            understood
                && entries.iter().all(|(key, value)| match key.as_str() {
                    "core.worktree" => resolve(&parent.join(value)).path.starts_with(workspace),
                    // `NAME::ADDRESS` runs a helper.
                    _ => SETTINGS.split_ascii_whitespace().any(|known| known == key) && !value.contains("::"),
                })
        }
        // Git creates each of these empty, then writes it.
        Some("commondir" | ".git") if text.is_empty() => true,
        Some("commondir") => in_worktree && text == "../..\n",
        Some("gitdir") => {
            in_worktree && (text.is_empty() || resolve(&parent.join(text.trim_end())).path.ends_with(".git"))
        }
        Some(".git") => gitdir_named(&text, parent).is_some_and(|gitdir| {
            ["config", "commondir", "hooks"].iter().all(|name| protected(&gitdir.join(name)))
        }),
        _ => is_sample(path) && parent.ends_with("hooks"),
    }
}

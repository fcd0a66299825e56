//! Tests the judgements of git's files that depend on their content alone. Nothing here touches the disk.

use std::collections::BTreeSet;
use std::path::Path;

use super::{GitFile, Objection, SettingsHistory, Surroundings, index, is_sample_hook};
use crate::testing;

const ORIGIN: &str = "[remote \"origin\"]\nurl = https://forge.test/a\n";
const FORK: &str = "[remote \"fork\"]\nurl = https://forge.test/b\n";

/// What earlier changes have left behind.
#[derive(Default)]
struct Past {
    is_fresh: bool,
    own_remotes: BTreeSet<String>,
    history: SettingsHistory,
}

impl Past {
    fn judge(
        &self,
        path: &str,
        old: impl AsRef<[u8]>,
        new: impl AsRef<[u8]>,
    ) -> Result<SettingsHistory, Objection> {
        let around = Surroundings {
            places: &testing::places(),
            rules: &testing::rules(""),
            is_fresh: &|_| self.is_fresh,
            own_remotes: &self.own_remotes,
            history: &self.history,
        };
        let path = Path::new("/w/.git").join(path);
        GitFile::at(&path).unwrap().judge(&path, Some(old.as_ref()), new.as_ref(), &around)
    }

    /// Returns the objection's text, or `None` if the change is harmless.
    fn objection(&self, path: &str, old: impl AsRef<[u8]>, new: impl AsRef<[u8]>) -> Option<String> {
        self.judge(path, old, new).err().map(|objection| objection.to_string())
    }
}

fn to_change(old: &str, new: &str) -> Option<String> {
    Past::default().objection("config", old, new)
}

/// Returns the objection to adding `more` to a configuration that has the user's `origin`.
fn to_adding(more: &str) -> Option<String> {
    to_change(ORIGIN, &format!("{ORIGIN}{more}\n"))
}

fn unknown(key: &str) -> Option<String> {
    Some(format!("\"{key}\" is not known to be harmless"))
}

fn redirects(key: &str) -> Option<String> {
    Some(format!("that change to \"{key}\" could redirect git, or make it run a command"))
}

fn upstream(remote: &str) -> String {
    format!("[branch \"main\"]\nremote = {remote}\n")
}

#[test]
fn gits_files_are_known_by_their_last_name_in_any_case() {
    for (path, file) in [
        ("/w/.git/CONFIG", Some(GitFile::Config)),
        ("/w/.git/sharedindex.1a2b", Some(GitFile::Index)),
        ("/w/sub/.git", Some(GitFile::Pointer)),
        ("/w/.git/config.lock", None),
        ("/w/.git/config/x", None),
    ] {
        assert_eq!(GitFile::at(path.as_ref()), file, "{path}");
    }
    let hooks = ["hooks/pre-push.sample", "hooks/pre-push", "info/a.sample"];
    assert_eq!(hooks.map(|path| is_sample_hook(path.as_ref())), [true, false, false]);
}

#[test]
fn everyday_keys_may_be_added_and_removed() {
    for more in [
        "[user]\nname = A",
        "[Pull]\nREBASE",
        "[color \"diff\"]\nmeta = blue",
        &upstream("origin"),
        &upstream("."),
    ] {
        assert_eq!(to_adding(more), None, "{more}");
        assert_eq!(to_change(&format!("{ORIGIN}{more}\n"), ORIGIN), None, "{more}");
    }
}

#[test]
fn a_key_that_is_not_listed_is_refused_by_name() {
    for (more, key) in [
        ("[core]\nfsmonitor = run", "core.fsmonitor"),
        ("[CORE] hooksPath = h", "core.hookspath"),
        ("[alias]\nst = !run", "alias.st"),
        ("[include]\npath = other", "include.path"),
        ("[filter \"x\"]\nclean = run", "filter.x.clean"),
    ] {
        assert_eq!(to_adding(more), unknown(key));
    }
}

#[test]
fn the_users_other_keys_must_stay_as_they_are_and_in_order() {
    let old = "[core]\npager = a\npager = b\n";
    assert_eq!(to_change(old, "[user]\nname = A\n[core] pager=\"a\" # why\n[core]\npager = b\n"), None);
    for new in ["[core]\npager = a\n", "[core]\npager = a\npager = c\n", "[core]\npager = b\npager = a\n"] {
        assert_eq!(to_change(old, new), unknown("core.pager"), "{new}");
    }
}

#[test]
fn what_cannot_be_read_as_git_would_is_refused() {
    for more in ["[user", "[user]\nname = \"open", "[user]\nname = a\0b"] {
        assert_eq!(to_adding(more).unwrap(), "it has a line that is not as git writes one", "{more:?}");
    }
    let latin = |old: &[u8], new: &[u8]| Past::default().objection("config", old, new);
    assert_eq!(latin(b"[core]\npager = \xe9\n", b"[core]\npager = \xe9\nbare\n"), None);
    assert_eq!(
        latin(b"[core]\npager = \xe9\n", b"[core]\npager = \xe8\n").unwrap(),
        "a line that is not UTF-8 would change"
    );
}

#[test]
fn a_remote_of_the_users_cannot_be_redirected_and_the_runs_own_can() {
    let moved = ORIGIN.replace("forge.test", "other.test");
    assert_eq!(to_change(ORIGIN, &moved), redirects("remote.origin.url"));
    assert_eq!(to_change(ORIGIN, ""), redirects("remote.origin.url"));
    assert_eq!(to_adding("pushurl = https://other.test/a"), redirects("remote.origin.pushurl"));
    assert_eq!(to_adding("[url \"x\"]\ninsteadOf = https:"), redirects("url.x.insteadof"));
    let past = Past { own_remotes: ["origin".to_owned()].into(), ..Past::default() };
    assert_eq!(past.objection("config", ORIGIN, &moved), None);
}

#[test]
fn a_new_remote_needs_a_plain_name_and_url_and_is_recorded() {
    let remote = |name: &str, url: &str| to_adding(&format!("[remote \"{name}\"]\nurl = {url}"));
    for url in ["https://forge.test/b", "git@forge.test:b.git", "ssh://[::1]/b"] {
        assert_eq!(remote("fork", url), None, "{url}");
    }
    for url in ["ext::run", "helper://forge.test/b", "-oProxyCommand=run:b"] {
        assert_eq!(remote("fork", url), redirects("remote.fork.url"), "{url}");
    }
    for name in ["--upload-pack=run", "forge.test:b"] {
        assert_eq!(remote(name, "https://forge.test/b"), redirects(&format!("remote.{name}.url")));
    }
    let history = Past::default().judge("config", ORIGIN, format!("{ORIGIN}{FORK}")).unwrap();
    assert_eq!(history.added_remotes, ["fork".to_owned()].into());
}

#[test]
fn a_fetch_may_move_only_its_own_remotes_branches() {
    assert_eq!(to_adding("fetch = +refs/heads/*:refs/remotes/origin/*"), None);
    for place in ["refs/heads/*", "refs/remotes/origin2/*"] {
        assert_eq!(to_adding(&format!("fetch = +refs/heads/*:{place}")), redirects("remote.origin.fetch"));
    }
}

#[test]
fn a_key_cannot_name_a_remote_that_does_not_exist() {
    assert_eq!(to_adding(&upstream("https://other.test/a")), redirects("branch.main.remote"));
    assert_eq!(to_adding("[extensions]\npartialClone = origin"), None);
    assert_eq!(to_adding("[extensions]\npartialClone = other"), unknown("extensions.partialclone"));
}

#[test]
fn an_upstream_cannot_move_to_a_sandboxs_remote_even_in_two_steps() {
    let mut past = Past::default();
    past.history.added_remotes.insert("fork".to_owned());
    let bare = format!("{ORIGIN}{FORK}");
    let [users, forked] = ["origin", "fork"].map(|remote| format!("{bare}{}", upstream(remote)));
    assert_eq!(past.objection("config", &bare, &forked), None, "a branch with no upstream may have any");
    assert_eq!(past.objection("config", &users, &forked), redirects("branch.main.remote"));

    let removal = past.judge("config", &users, &bare).unwrap();
    past.history.extend(removal);
    assert_eq!(past.objection("config", &bare, &forked), redirects("branch.main.remote"));
    assert_eq!(past.objection("config", &bare, &users), None);
}

#[test]
fn a_submodule_keeps_its_url_and_runs_no_command() {
    let submodule = |line: &str| format!("[submodule \"s\"]\n{line}\n");
    let [first, second] = ["url = https://forge.test/s", "url = https://other.test/s"].map(submodule);
    assert_eq!(to_adding(&first), None);
    assert_eq!(to_change(&first, &second), redirects("submodule.s.url"));
    assert_eq!(to_adding(&submodule("update = rebase")), None);
    assert_eq!(to_adding(&submodule("update = !run")), redirects("submodule.s.update"));
}

#[test]
fn a_fresh_repository_may_choose_its_format_but_no_command() {
    let fresh = Past { is_fresh: true, ..Past::default() };
    let format = "[extensions]\nobjectFormat = sha256\n";
    assert_eq!(to_change("", format), unknown("extensions.objectformat"));
    assert_eq!(fresh.objection("config", "", format), None);
    assert_eq!(fresh.objection("config", "", "[core]\npager = run\n"), unknown("core.pager"));
}

#[test]
fn an_unfinished_rebase_or_pick_may_gain_no_command() {
    let (todo, strategy) = ("rebase-merge/git-rebase-todo", "rebase-merge/strategy");
    for (path, old, new, command) in [
        (todo, "pick 1 a\n", "edit 1 a\npick 2 b\n", None),
        (todo, "pick 1 a\nexec make\n", "x make\n", None),
        (todo, "exec make\n", "exec make all\n", Some("make all")),
        (strategy, "", "ort\n", None),
        (strategy, "ort\n", "mine\n", Some("git-merge-mine")),
        ("sequencer/opts", "", "[options]\nstrategy = ours\n", None),
        ("sequencer/opts", "", "[options]\nstrategy = mine\n", Some("git-merge-mine")),
    ] {
        let expected = command.map(|command| format!("git would run \"{command}\" on continuing"));
        assert_eq!(Past::default().objection(path, old, new), expected, "{new}");
    }
    assert_eq!(
        Past::default().objection("sequencer/opts", "", "[options").unwrap(),
        "it is not as git writes it"
    );
}

#[test]
fn only_a_new_worktree_may_be_tied_and_only_as_git_ties_it() {
    for (is_fresh, path, content, is_harmless) in [
        (true, "worktrees/a/commondir", "../..\n", true),
        (true, "worktrees/a/commondir", "/elsewhere\n", false),
        (true, "commondir", "../..\n", false),
        (false, "worktrees/a/commondir", "../..\n", false),
        (true, "worktrees/a/gitdir", "/w/a/.git\n", true),
        (true, "worktrees/a/gitdir", "/w/a\n", false),
        (false, "worktrees/a/gitdir", "/w/a/.git\n", false),
        (true, "worktrees/a/config", "[user]\nname = A\n", false),
    ] {
        let objection = Past { is_fresh, ..Past::default() }.objection(path, "", content);
        assert_eq!(objection.is_none(), is_harmless, "{is_fresh} {path} {content}");
    }
}

#[test]
fn an_index_lists_its_submodules_unless_an_entry_lies_about_its_length() {
    // An entry of version 2 whose name has one byte needs no further padding.
    let entry = |mode: u32, name: u8, length: u16| {
        [&[0; 24][..], &mode.to_be_bytes(), &[0; 32], &length.to_be_bytes(), &[name, 0]].concat()
    };
    let index = |length| {
        [
            b"DIRC\0\0\0\x02\0\0\0\x02".to_vec(),
            entry(0o100_644, b'f', length),
            entry(0o160_000, b's', 1),
            vec![0; 20],
        ]
        .concat()
    };
    assert_eq!(index::submodules(&index(1), super::SHA1_BYTES), Some([b"s".to_vec()].into()));
    assert_eq!(index::submodules(&index(9), super::SHA1_BYTES), None);
}

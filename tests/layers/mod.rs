//! `--copy-on-write`.

mod apply;
mod git;
mod host;
mod labels;
mod model;

use aee_lab::User;
use serde_json::json;

pub use self::model::edit;
use crate::support::{AGENT, Lab, Run, needs};

/// Every name, kind, mode, link target and content in the workspace.
pub const SURVEY: &str = r"find . -mindepth 1 -printf '%p %y %m %l\n' -type f -readable -exec cksum {} \; 2>/dev/null | LC_ALL=C sort | cat -v";

impl Lab {
    #[track_caller]
    fn turn(&self, name: &str, script: &str) -> Run {
        self.shell_with(AGENT, &["--copy-on-write", "--name", name], script)
    }

    #[track_caller]
    fn order(&self, words: &str) -> Run {
        self.try_host(&format!("aee-shim {words}"))
    }

    fn layers_on_disk(&self) -> usize {
        std::fs::read_dir(self.home().join(".local/state/aee/layers/data")).unwrap().count()
    }
}

#[test]
fn the_workspace_is_untouched_until_apply() {
    for user in [User::Ordinary, User::Caller] {
        let lab = Lab::of(user)
            .file("kept", "1\n")
            .file("edited", "1\n")
            .file("old/deep/file", "1\n")
            .file("swapped/file", "1\n");
        let before = lab.host(SURVEY);
        lab.turn("box", "echo 2 >> edited; touch kept; rm -r old swapped; ln -s edited swapped; mkdir -m 500 new; mkfifo pipe; rm pipe").quietly();
        let inside = lab
            .turn("box", &format!("echo odd > $'\\xff\\e[2J'; chmod 4755 edited; chmod u-s edited; {SURVEY}"))
            .quietly();
        assert_eq!(lab.host(SURVEY), before);
        let expected = "modified edited\nadded    new/\ndeleted  old/\ndeleted  old/deep/\ndeleted  old/deep/file\nmodified swapped\ndeleted  swapped/file\nadded    \u{fffd}\\u{1b}[2J\n";
        lab.order("changes box").prints(expected);
        lab.order("apply box").exits(0);
        assert_eq!((lab.host(SURVEY), lab.layers_on_disk()), (inside, 0));
        lab.order("changes box").exits(0).prints("");
    }
}

#[test]
fn a_bad_turn_is_rolled_back_and_two_forks_run_at_once() {
    let lab = Lab::repository("echo 0 > count");
    let commit = "git -c user.name=a -c user.email=a@a.test commit -qam";
    lab.turn("box", &format!("echo 1 > count; {commit} one")).quietly();
    lab.order("snapshot box one").exits(0);
    lab.turn("box", "rm -r count README; echo 2 > later").quietly();
    lab.order("snapshot box one").exits(1).says("another snapshot named one");
    lab.host("aee-shim snapshot box two && aee-shim rollback box one && aee-shim fork box twin");

    let live = |name| {
        lab.live_with(
            AGENT,
            &["--copy-on-write", "--name", name],
            &format!("echo {name} >> count; pause; cat count; {commit} {name}"),
        )
    };
    let [mut one, mut other] = ["box", "twin"].map(live);
    lab.order("discard box").exits(1).says("in use");
    assert_eq!([one.finish().ok(), other.finish().ok()], ["1\nbox\n", "1\ntwin\n"]);
    lab.host("aee-shim rollback box two");
    lab.turn("box", "ls").prints("later\n");
    lab.host("aee-shim discard box && aee-shim apply twin");
    assert_eq!(lab.json("ps")["layers"][0]["snapshots"], json!(["one", "two"]));
    lab.host("aee-shim discard twin");
    assert_eq!(
        (lab.host("git log --format=%s; git status -s; git fsck"), lab.layers_on_disk()),
        ("twin\none\nfirst\n".to_owned(), 0)
    );
}

#[test]
fn the_policy_holds_over_a_layer_and_reload_reads_the_hosts_file() {
    let lab = Lab::repository("echo .env > .gitignore; echo secret > .env")
        .file("own.aee", "aee 1\nuse std.agent\ndeny read \"./.env\"\n");
    let script = "echo started; read -r _; cat .env ~/.local/state/aee/layers/host/.env; echo x >> .git/config || echo x >> own.aee || echo held";
    let words = ["run", "-p", "own.aee", "--copy-on-write", "--name", "box", "--", "bash", "-c", script];
    let mut live = crate::support::Live::start(lab.command("aee-shim").args(words));
    let hash = || lab.json("ps")["sandboxes"][0]["policy_hash"].clone();
    let before = hash();
    lab.host("sed -i s/secret/newer/ .env; sed -i '$a allow listen 3999 optional' own.aee; sed -i 's/listen 3999/connect \"a.test:1\"/' own.aee; aee-shim reload box");
    assert_ne!(hash(), before);
    live.finish().prints("held\n");
    lab.order("changes box").prints("");
}

#[test]
fn mistaken_names_and_places_are_refused_and_lose_nothing() {
    let lab = Lab::new().file("../elsewhere/file", "");
    for order in ["changes no", "apply no", "discard no", "snapshot no a", "rollback no a", "fork no other"] {
        lab.order(order).exits(1).says("no copy-on-write layer named no");
    }
    lab.turn("box", "echo work > file").quietly();
    lab.order("rollback box never").exits(1).says("no snapshot named never");
    lab.order("fork box box").exits(1).says("already");
    lab.order("apply box --undo").exits(1).says("nothing to undo");
    lab.order("run --name box -- touch file").exits(125).says("pass --copy-on-write");
    lab.order("run --name box --copy-on-write --workspace ../elsewhere -- true")
        .exits(125)
        .says("is a layer over");
    lab.order("run --copy-on-write --workspace .. -- true").exits(125).says("XDG_STATE_HOME");
    let head = "~/.local/state/aee/layers/names/box.json";
    lab.try_host(&format!("sed -i 's/\"format\":3/\"format\":99/' {head}; aee-shim discard box"))
        .exits(1)
        .says("install a newer aee");
    lab.host(&format!("sed -i 's/\"format\":99/\"format\":3/' {head}"));
    lab.turn("box", "cat file").prints("work\n");
    assert!(!lab.has("file"));

    let unnamed = lab.order("run --copy-on-write -- touch new");
    let name = unnamed.stderr.split_once("aee-shim changes ").unwrap().1.split('`').next().unwrap();
    assert_eq!(
        lab.json(&format!("changes {name}"))["changes"],
        json!([{ "path": "new", "change": "added", "type": "file", "refused": null }])
    );
    assert!(!lab.order("run --copy-on-write -- true").stderr.contains("changes"));
    assert_eq!(lab.json("ps")["layers"].as_array().unwrap().len(), 2);
}

#[test]
fn a_deleted_file_stays_deleted_when_the_layers_are_merged() {
    let lab = Lab::new().file("of-the-host/x", "");
    for (turn, script) in
        ["mkdir d; touch d/x", "rm d/x of-the-host/x"].into_iter().chain(["echo >> turns"; 11]).enumerate()
    {
        lab.turn("box", script).quietly();
        lab.host(&format!("aee-shim snapshot box {turn}"));
    }
    let listing = "echo d/* of-the-host/*; tar cf /dev/zero .";
    assert_eq!(lab.turn("box", listing).quietly(), "d/* of-the-host/*\n");
    lab.host("rm -r of-the-host");
    assert_eq!(lab.turn("box", listing).quietly(), "d/* of-the-host/*\n");

    // Format 1 left those directories unmarked.
    needs!("python3");
    let unmark = r#"cd ~/.local/state/aee/layers/data; sed -i 's/"format":3/"format":1/' */layer.json
        python3 -c 'import glob, os; [os.removexattr(d, a) for d in glob.glob("*/tree/d") for a in os.listxattr(d)]'"#;
    lab.host(unmark);
    assert_eq!(lab.turn("box", listing).quietly(), "d/* of-the-host/*\n");
}

#[test]
fn a_rollback_does_not_claim_to_take_back_an_apply() {
    let lab = Lab::new();
    for label in ["one", "two", "three"] {
        lab.turn("box", &format!("touch {label}")).quietly();
        lab.host(&format!("aee-shim snapshot box {label}"));
    }
    lab.host("aee-shim rollback box two && aee-shim apply box && aee-shim fork box twin");
    for name in ["box", "twin"] {
        lab.order(&format!("rollback {name} one")).exits(1).prints("").says("has been applied");
    }
    for (label, listed) in [("three", "one\nthree\ntwo\n"), ("two", "one\ntwo\n")] {
        lab.order(&format!("rollback box {label}")).exits(0);
        lab.turn("box", "ls").prints(listed);
    }
    lab.turn("box", "touch four").quietly();
    lab.order("apply box").exits(0);
    for label in ["two", "three"] {
        lab.order(&format!("rollback box {label}")).exits(1).says("has been applied");
        lab.order(&format!("snapshot box {label}")).exits(1).says("choose a new label");
    }
}

#[test]
fn extended_attributes_survive_merging_and_apply() {
    needs!("python3");
    let lab = Lab::new().file("edited", "").file("marked", "").file("folder/file", "").file("shared", "");
    let set = |path: &str, name: &str| {
        format!("python3 -c 'import os; os.setxattr(\"{path}\", \"user.{name}\", b\"\\\\0v\")';")
    };
    let list = "python3 -c 'import os\nfor p in sorted(os.listdir()): print(p, [(a, os.getxattr(p, a)) for a in sorted(os.listxattr(p))])'";
    lab.host(&[set("edited", "old"), set("folder", "old"), set("marked", "dropped")].concat());
    let acl = r#"python3 -c 'import os, struct
entries = [(1, 6, -1), (2, 4, os.getuid()), (4, 4, -1), (16, 4, -1), (32, 0, -1)]
os.setxattr("shared", "system.posix_acl_access", struct.pack("i", 2) + b"".join(struct.pack("HHi", *e) for e in entries))
os.removexattr("marked", "user.dropped")';"#;
    let marks = ["marked", "folder", "new", "made"].map(|path| set(path, "new")).concat();
    let inside = lab
        .turn("box", &format!("echo more >> edited; touch new; mkdir made; {acl} {marks} {list}"))
        .quietly();
    assert!(inside.matches("user.new").count() == 4 && inside.contains("posix_acl"), "{inside}");
    for turn in 0..11 {
        lab.host(&format!("aee-shim snapshot box {turn}"));
        lab.turn("box", "echo >> edited").quietly();
    }
    lab.host("aee-shim apply box");
    assert_eq!(lab.host(list), inside);

    lab.turn("box", "echo more >> edited").quietly();
    lab.host(&set("edited", "of-the-host"));
    lab.order("apply box").exits(1).says("refused edited");
}

/// The archive has a home with a workspace and a store, in which `stored` has two snapshots and `twin` is a fork.
#[test]
fn a_store_of_format_1_opens_whole() {
    let lab = Lab::new();
    lab.write("../store.tar", include_bytes!("../stored/layers-1.tar.gz")).unwrap();
    lab.host(r#"cd; tar xpf store.tar --xattrs --xattrs-include='*'; sed -i "s|/home/user|$HOME|" .local/state/aee/layers/names/*.json"#);
    let all = "added    added\nmodified edited\ndeleted  gone\nmodified link\nadded    remade/new\ndeleted  remade/old\n";
    lab.order("changes stored").prints(&format!("added    .envrc  (refused: protected by std.protect:46 (an editor, direnv or another agent obeys this))\n{all}"));
    lab.turn("twin", "cat edited; ls remade").prints("old\nnew\ntwin\nnew\n");
    lab.host("aee-shim rollback stored first");
    lab.order("changes stored").prints("modified edited\ndeleted  gone\n");
    lab.host("aee-shim rollback stored second && aee-shim apply stored");
    assert_eq!(
        lab.host("cat added edited; readlink link; ls . remade"),
        "added\nold\nnew\nadded\n.:\nadded\nedited\nlink\nremade\n\nremade:\nnew\n"
    );
}

/// The archive has a linked worktree, and a layer with a commit, an extended attribute and a snapshot.
#[test]
fn a_store_of_format_2_opens_whole() {
    let lab = Lab::new();
    lab.write("../store.tar", include_bytes!("../stored/layers-2.tar.gz")).unwrap();
    lab.host(
        r#"cd; tar xpf store.tar --xattrs --xattrs-include='*'
        sed -i "s|/home/user|$HOME|g" .local/state/aee/layers/{names/*,data/*/layer}.json project/.git main/.git/worktrees/*/gitdir"#,
    );
    let state = r#"git log --format=%s; cat edited; python3 -c "import os; print(os.getxattr('added', 'user.note'))""#;
    let expected = "second\nfirst\nold\nnew\nb'kept'\n";
    lab.turn("stored", state).prints(expected);
    lab.host("aee-shim fork stored twin && aee-shim rollback twin first");
    lab.order("changes twin").prints("modified edited\n");
    lab.host("aee-shim apply stored");
    assert_eq!(lab.host(state), expected);
}

/// The archive has a layer in which git checked out a teammate's `.envrc`, and the record of a commit that a sandbox made.
#[test]
fn a_store_of_format_3_and_its_record_of_commits_open_whole() {
    let lab = Lab::new();
    lab.write("../store.tar", include_bytes!("../stored/layers-3.tar.gz")).unwrap();
    // The record's file is named after its repository's path, so a run makes the name that it has here.
    lab.host(
        r#"cd; tar xpf store.tar --xattrs --xattrs-include='*'; cd .local/state/aee; mv git stored
        sed -i "s|/home/user|$HOME|g" layers/{names/*,data/*/layer}.json stored/repositories/*
        (cd ~/project; aee-shim run -- git branch own; git branch -qD own)
        cp stored/authored git; cp stored/repositories/* git/repositories/*"#,
    );
    lab.host("aee-shim apply stored");
    assert_eq!(lab.host("cat .envrc added; git branch --show-current"), "theirs\nnew\nnext\n");
    lab.shell(AGENT, "git switch -q evil").exits(128).says("no commit that was made outside a sandbox");
    lab.shell(AGENT, "git switch -q main; cat .envrc").prints("old\n");
}

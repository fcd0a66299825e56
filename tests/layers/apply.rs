//! What `apply` refuses, and what a kill or a full disk leaves.

use super::SURVEY;
use crate::support::{AGENT, Lab, Run, needs, scaled};

#[test]
fn a_file_that_changed_on_the_host_meanwhile_is_never_overwritten() {
    for (inside, on_host, refused) in [
        ("echo mine > file", "echo theirs > file", Some("file")),
        (
            "echo mine > file",
            "cp -p file copy; echo X | dd of=file conv=notrunc; touch -r copy file; rm copy",
            Some("file"),
        ),
        ("echo mine > file", "rm file", Some("file")),
        ("echo mine > file", "chmod +x file", Some("file")),
        ("rm file", "echo theirs >> file", Some("file")),
        ("echo mine > new", "echo theirs > new", Some("new")),
        ("rm -r folder", "echo theirs > folder/new", Some("folder/new")),
        ("rm -r folder; mkdir folder", "echo theirs > folder/inner", Some("folder/inner")),
        ("echo mine > folder/inner", "mv folder ../outside; ln -s ../outside folder", Some("folder/")),
        ("echo mine > file", "touch file; echo theirs > folder/inner", None),
        ("echo same > file", "echo same > file", None),
        ("echo mine > new; : >> file", "echo theirs > file", None),
    ] {
        let lab = Lab::new().file("file", "first\n").file("folder/inner", "first\n");
        lab.turn("box", &format!("touch other; {inside}")).quietly();
        lab.host(on_host);
        // A later run must not take the host's change for what it started from.
        lab.turn("box", "true").quietly();
        let (before, run) = (lab.host(&format!("cd ..; {SURVEY} | grep -v .local")), lab.order("apply box"));
        let Some(path) = refused else {
            assert!(run.status == 0 && lab.has("other"), "{inside}, {on_host}: {run:#?}");
            assert!(!on_host.contains("theirs") || lab.host("cat file folder/inner").contains("theirs"));
            continue;
        };
        run.exits(1).says(&format!("refused {path}: changed on the host"));
        assert_eq!(lab.host(&format!("cd ..; {SURVEY} | grep -v .local")), before, "{inside}, {on_host}");
    }
}

#[test]
fn an_edit_on_the_host_during_a_run_conflicts_and_one_between_runs_is_built_on() {
    let lab = Lab::new().file("during", "1\n").file("between", "1\n");
    let mut live =
        lab.live_with(AGENT, &["--copy-on-write", "--name", "box"], "echo mine >> during; pause; true");
    lab.host("echo theirs >> during");
    live.finish().exits(0);
    lab.host("echo theirs >> between");
    lab.turn("box", "echo mine >> between").quietly();
    lab.order("apply box --skip-refused").exits(0).says("refused during");
    lab.turn("box", "echo more >> between; cat during").prints("1\nmine\n");
    lab.order("apply box --skip-refused").exits(0);
    assert_eq!([lab.read("during"), lab.read("between")], ["1\ntheirs\n", "1\ntheirs\nmine\nmore\n"]);
}

#[test]
fn what_the_host_moves_or_locks_during_a_run_is_not_undone() {
    let lab = Lab::new()
        .file("build/old", "")
        .file("../notes/thesis", "mine")
        .file("moved", "")
        .file("closed/file", "");
    let mut live = lab.live_with(
        AGENT,
        &["--copy-on-write", "--name", "box"],
        "rm -r build; echo more | tee -a moved > closed/new; pause; true",
    );
    lab.host("mv ../notes build/; mv moved renamed; chmod 700 closed");
    live.finish().exits(0);
    lab.order("apply box --skip-refused").exits(0).says("refused build/notes/thesis").says("refused moved");
    assert_eq!(
        lab.host("cat build/notes/thesis; stat -c %a closed; ls . closed"),
        "mine700\n.:\nbuild\nclosed\nrenamed\n\nclosed:\nfile\nnew\n"
    );
}

#[test]
fn an_apply_whose_staging_directory_was_cleaned_away_starts_anew() {
    needs!("strace");
    let lab = with_work();
    let after = lab.turn("box", &format!("{WORK}; {SURVEY}")).quietly();
    lab.try_host("strace -o /dev/null -e inject=renameat2:signal=KILL:when=3 aee-shim apply box");
    lab.host("rm -r ~/.local/state/aee/layers/.aee-apply-*");
    lab.order("apply box --undo").exits(1).says("is gone");
    lab.order("apply box").exits(0);
    assert_eq!(lab.host(SURVEY), after);
}

/// Leaves in the layer of a killed run what `script` makes, as a host with no broker could.
fn plant_in_a_layer(lab: &Lab, script: &str) {
    let mut live = lab.live_with(AGENT, &["--copy-on-write", "--name", "box"], "pause");
    live.signal("KILL");
    live.finish();
    lab.host(&format!("cd ~/.local/state/aee/layers/data/*/tree && {{ {script}; }}"));
}

#[test]
fn protected_paths_are_refused_even_if_the_shim_was_killed_and_a_laxer_run_followed() {
    let lab = Lab::repository("mkdir src; touch src/main");
    let plant = "touch .envrc free; mkdir -p src/.vscode new/.idea; touch src/.vscode/tasks.json new/.idea/x; git init -q nested; \
                 git init -q hostile; git -C hostile config core.fsmonitor evil; mkdir -p .git/rebase-merge; echo 'exec evil' > .git/rebase-merge/git-rebase-todo";
    plant_in_a_layer(&lab, plant);
    lab.shell_with(
        "use std.base\nallow write \".\"",
        &["--copy-on-write", "--name", "box"],
        "touch .gitmodules",
    )
    .quietly();
    lab.order("apply box").exits(1).says("refused .envrc: protected by std.protect");
    assert!(!lab.has("free"));
    lab.order("apply box --skip-refused").exits(0);
    let refused =
        [".envrc", "src/.vscode", "new/.idea", "hostile/.git/config", ".git/rebase-merge/git-rebase-todo"];
    assert_eq!(refused.map(|path| lab.has(path)), [false; 5]);
    assert_eq!(["free", "nested/.git/config", ".gitmodules"].map(|path| lab.has(path)), [true; 3]);
}

#[test]
fn no_planted_link_is_followed_and_nothing_comes_to_run_as_its_owner() {
    let lab = Lab::new().file("../outside/file", "mine").file("folder/file", "").file("plain", "");
    lab.host("ln -s ../outside/file link");
    lab.turn("box", "rm -r folder link plain; ln -s ../outside folder; ln -s ../outside/file plain; echo new > link; cp /bin/true tool; chmod 6755 tool").quietly();
    lab.order("apply box").exits(0);
    assert_eq!(
        lab.host("cat ../outside/* link; readlink folder plain; stat -c %a tool"),
        "minenew\n../outside\n../outside/file\n755\n"
    );
}

#[test]
fn an_io_error_lets_no_protected_path_through() {
    needs!("strace");
    let lab = Lab::repository("mkdir src; touch src/main");
    let plant = "touch free; git init -q src/hostile; git -C src/hostile config core.fsmonitor evil; \
                 mkdir -p .git/rebase-merge; echo 'exec evil' > .git/rebase-merge/git-rebase-todo";
    plant_in_a_layer(&lab, plant);
    let refusals = |run: &Run| run.stdout.matches("protected by").count();
    let all = refusals(&lab.order("changes box"));
    assert!(all >= 2);
    for call in ["getdents64", "openat", "statx", "read"] {
        let strace = format!("strace -f -o ../calls -e trace={call}");
        lab.host(&format!("{strace} aee-shim changes box"));
        for nth in (1..=lab.read("../calls").lines().count()).step_by(scaled(5, 1)) {
            let run =
                lab.try_host(&format!("{strace} -e inject={call}:error=EIO:when={nth} aee-shim changes box"));
            assert!(run.status != 0 || refusals(&run) >= all, "{call} {nth}: {run:#?}");
        }
    }
}

const WORK: &str = "for n in 1 2; do echo new > edited$n; rm -r gone$n; mkdir -p added$n/deep; echo new > added$n/deep/file; done; chmod 700 kept; rm swapped; mkdir swapped";

fn with_work() -> Lab {
    let lab = Lab::new();
    lab.host(
        "mkdir kept gone{1,2}; for file in edited{1,2} gone{1,2}/file swapped; do echo old > $file; done",
    );
    lab
}

#[test]
fn a_kill_at_any_point_can_be_finished_or_undone() {
    needs!("strace");
    let (lab, mut interrupted) = (with_work(), 0);
    let (before, after) = (lab.host(SURVEY), lab.turn("box", &format!("{WORK}; {SURVEY}")).quietly());
    lab.host("cp -a . ../original");
    let killed = |words: &str, call: &str, count: u32| {
        lab.try_host(&format!(
            "strace -o /dev/null -e inject={call}:signal=KILL:when={count} aee-shim {words}"
        ))
        .status
            != 0
    };
    for call in ["renameat2", "?rename,renameat", "syncfs", "unlinkat"] {
        for count in (1..).take_while(|count| *count < 17).step_by(if call == "unlinkat" { 5 } else { 1 }) {
            if !killed("apply box", call, count) {
                break;
            }
            if lab.order("changes box").stderr.contains("interrupted") {
                interrupted += 1;
                if killed("apply box --undo", "renameat2", 2) {
                    lab.order("apply box --undo").exits(0);
                }
                assert_eq!(lab.host(SURVEY), before, "{call} {count}");
                killed("apply box", "renameat2", count);
            }
            lab.order("apply box").exits(0);
            assert_eq!(lab.host(SURVEY), after, "{call} {count}");
            lab.host("find . -mindepth 1 -delete; cp -a ../original/. .");
            lab.turn("box", WORK).quietly();
        }
        assert!(lab.order("apply box").status == 0 && lab.host(SURVEY) == after);
        lab.host("find . -mindepth 1 -delete; cp -a ../original/. .");
        lab.turn("box", WORK).quietly();
    }
    assert!(interrupted > 12, "{interrupted}");
}

#[test]
fn an_edit_after_an_interrupted_apply_survives_both_ways_on() {
    needs!("strace");
    for (way, third) in [("", "new\n"), ("--undo", "old\n")] {
        let lab = with_work();
        lab.turn("box", "echo new | tee edited1 edited2 swapped").quietly();
        lab.try_host("strace -o /dev/null -e inject=renameat2:signal=KILL:when=2 aee-shim apply box");
        lab.host("echo mine | tee -a edited1 edited2");
        lab.order("run --copy-on-write --name box -- true").exits(125).says("interrupted");
        let run = lab.order(&format!("apply box {way}"));
        assert_eq!(
            ["edited1", "edited2", "swapped"].map(|file| lab.read(file)),
            ["new\nmine\n", "old\nmine\n", third]
        );
        match run.stderr.split_once("before the apply is at ") {
            Some((_, kept)) => assert_eq!(lab.read(kept.trim()), "old\n"),
            None => assert!(way.is_empty() && run.says("refused edited2").status == 1),
        }
        lab.order("apply box").exits(1).says("refused edited1").says("refused edited2");
    }
}

#[test]
fn a_refresh_of_gits_index_is_no_conflict_and_staging_is() {
    let lab = Lab::repository("echo 1 > other");
    let commit =
        "echo more >> README; git -c user.name=a -c user.email=a@a.test commit -qam agent; pause; true";
    let mut live = lab.live_with(AGENT, &["--copy-on-write", "--name", "box"], commit);
    lab.host("touch -d yesterday other; git status");
    live.finish().exits(0);
    lab.host("touch -d '2 days ago' other; git status; aee-shim fork box twin");
    assert!(!lab.host("aee-shim changes box").contains("refused"));
    lab.host("echo 2 > other; git add other");
    lab.order("apply twin").exits(1).says("refused .git/index");
}

#[test]
fn a_full_disk_under_the_workspace_or_the_store_loses_nothing() {
    let lab = Lab::new().file("../.local/state/.keep", "");
    let script = r#"mount -t tmpfs -o size=256k none .; cd $PWD; mount -t tmpfs -o size=2m none ~/.local/state; echo old > file
        turn() { aee-shim run --copy-on-write --name box -- sh -c "$1"; }
        turn 'echo new > file; head -c 200k /dev/zero > large'; aee-shim snapshot box good; head -c 100k /dev/zero > filler
        aee-shim apply box; echo $? $(cat file) $(ls -A); rm filler
        turn 'cat /dev/zero > hog'; aee-shim changes box | grep hog; aee-shim rollback box good
        for try in 1 2; do cat /dev/zero >> ~/.local/state/filler; aee-shim snapshot box try$try >&2; done
        for order in "fork box twin" "apply box"; do aee-shim $order; echo $?; done; turn true; echo $?
        rm ~/.local/state/filler; aee-shim apply box; echo $? $(cat file) $(ls -A)"#;
    let run = Run::of(lab.command("unshare").args(["-Urm", "bash", "-c", script]));
    run.says("No space left on device").says("nothing was applied").prints(
        "box: saved as good\n1 old file filler\nadded    hog\nbox: back at good\n1\n1\n125\nbox: applied (changes: 2)\n0 new file large\n",
    );
}

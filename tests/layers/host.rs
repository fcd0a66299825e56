//! What the host moves, removes and saves while a run is under way.

use crate::support::{AGENT, Lab};

fn with_files() -> Lab {
    let lab = Lab::new();
    lab.host("mkdir -p src/deep new/deep; for file in f src/f src/deep/f new/f new/deep/f; do echo $file > $file; done");
    lab
}

/// `during` runs on the host once `inside` has. Then the run ends, by itself or by a kill.
fn overlap(lab: &Lab, inside: &str, during: &str, is_killed: bool) {
    let mut live =
        lab.live_with(AGENT, &["--copy-on-write", "--name", "box"], &format!("{inside}; pause; true"));
    lab.host(during);
    if is_killed {
        live.signal("KILL");
    }
    live.finish();
}

#[test]
fn what_the_host_moves_into_place_or_away_is_a_conflict() {
    for (inside, during, refused) in [
        ("echo mine >> src/f", "mv src old; mv new src", "src/f"),
        ("sed -i s/src/mine/ src/deep/f", "mv src old; mv new src; touch src/later", "src/deep/f"),
        ("rm src/deep/f", "mv src old; mv new src", "src/deep/f"),
        ("rm -r src", "mv src/deep old; mv new/deep src/deep", "src/deep/f"),
        ("sed -i s/f/mine/ f", "mv f g", "f"),
        ("sed -i s/f/mine/ src/f", "rm -r src", "src/f"),
        ("sed -i s/f/mine/ src/f", "rm -r src; mkdir src", "src/f"),
        ("echo mine > src/g", "echo theirs > new/g; mv src old; mv new src", "src/g"),
    ] {
        for is_killed in [false, true] {
            let lab = with_files();
            overlap(&lab, inside, during, is_killed);
            let before = lab.host(&format!("cat {refused} 2>&1; true"));
            lab.order("apply box").exits(1).says(&format!("refused {refused}: changed on the host"));
            lab.order("apply box --skip-refused").exits(0);
            assert_eq!(lab.host(&format!("cat {refused} 2>&1; true")), before, "{inside}, {during}");
        }
    }
}

#[test]
fn the_hosts_unrelated_work_in_the_same_directories_is_no_conflict() {
    let saves = "for directory in . src src/deep; do echo theirs > $directory/.tmp; mv $directory/.tmp $directory/saved; done";
    for (inside, during, check) in [
        (
            "sed -i s/src/mine/ src/f src/deep/f; touch src/g",
            saves,
            "grep -q mine src/f src/deep/f && test -e src/g",
        ),
        (
            "mv src/f src/g; mkdir src/made; chmod 700 src",
            saves,
            "test -e src/g -a ! -e src/f -a $(stat -c %a src) = 700",
        ),
        ("rm -r src", "rm src/deep/f", "test ! -e src"),
        ("touch src/deep/g", "rm -r src/deep", "test $(ls src/deep) = g"),
        ("rm src/deep/f", "rm -r src", "test ! -e src"),
        ("mkdir build; touch build/a", "mkdir build; touch build/b", "test -e build/a -a -e build/b"),
    ] {
        for is_killed in [false, true] {
            let lab = with_files();
            overlap(&lab, inside, during, is_killed);
            lab.order("apply box").exits(0);
            lab.host(check);
        }
    }
}

#[test]
fn a_large_tree_is_listed_while_the_command_runs() {
    let lab = with_files();
    lab.host("seq 3000 | xargs touch");
    let mut live = lab.live_with(
        AGENT,
        &["--copy-on-write", "--name", "box"],
        "sed -i s/f/x/ src/f; touch src/g; pause; true",
    );
    lab.host("until grep -qs '\"entries\":{\"f\":[0-9]*}' ~/.local/state/aee/layers/data/*/census.jsonl; do sleep 0.02; done; mv src/f src/moved");
    live.finish();
    lab.order("changes box")
        .prints("added    src/f  (refused: changed on the host meanwhile)\nadded    src/g\n");
}

#[test]
fn a_file_that_the_sandbox_never_saw_is_not_taken_for_its_base() {
    for (first, second) in
        [("touch src/x", "echo mine > src/g"), ("touch src/x", "rm -r src; mkdir src; echo mine > src/g")]
    {
        let lab = with_files();
        lab.turn("box", first).quietly();
        lab.host("rm -r src");
        lab.turn("box", second).quietly();
        lab.host("mkdir src; echo theirs > src/g; aee-shim snapshot box sealed");
        lab.turn("box", "echo more >> src/g").quietly();
        lab.order("apply box --skip-refused").says("refused src/g");
        assert_eq!(lab.read("src/g"), "theirs\n");
    }
}

#[test]
fn what_the_host_adds_after_a_partial_apply_is_kept() {
    for (first, second) in [("mkdir x; mv x new", "true"), ("mkdir new", "rm -r new")] {
        let lab = Lab::new().file("both", "old");
        lab.turn("box", &format!("{first}; echo inside > both")).quietly();
        lab.host("echo outside > both; aee-shim apply box --skip-refused");
        lab.turn("box", second).quietly();
        lab.host("echo precious > new/file");
        lab.turn("box", "true").quietly();
        lab.order("apply box --skip-refused").exits(0);
        assert_eq!(lab.read("new/file"), "precious\n", "{first}");
    }
}

#[test]
fn a_rollback_does_not_claim_to_take_back_what_a_fork_applied() {
    let lab = Lab::new();
    lab.turn("box", "touch a").quietly();
    lab.host("aee-shim snapshot box first");
    lab.turn("box", "touch b").quietly();
    lab.host("aee-shim fork box twin; aee-shim fork box control; aee-shim rollback control first; aee-shim apply twin");
    lab.order("rollback box first").exits(1).says("has been applied");
}

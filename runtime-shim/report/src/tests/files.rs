//! The net effect on files, and how a long list of them is folded.

use serde_json::json;

use super::{Log, assert_has};
use crate::fold::files::{FileRow, fold, label};

fn net(steps: &str) -> String {
    let report = Log::launched().files(steps).report();
    Vec::from_iter(report.files.iter().map(|file| format!("{} {}", file.change.word(), label(file))))
        .join("; ")
}

#[test]
fn only_the_net_effect_is_listed() {
    for (steps, expected) in [
        ("create a; change a; change a", "created a"),
        ("change a; delete a", "deleted a"),
        ("create a; change a; delete a", ""),
        ("delete a; create a", "changed a"),
        ("create t; change t; rename t a", "written a"),
        ("create t; rename t a; create t; rename t a", "written a"),
        ("change a; create t; rename t a", "changed a"),
        ("create a; create t; rename t a", "created a"),
        ("create d/; create t; rename t d/a", "created d/; created d/a"),
        ("create t; rename t a; delete a", "gone a"),
        ("rename a a~; create a; delete a~", "changed a"),
        ("rename a b; rename b c", "renamed c from a"),
        ("rename a b; change b", "renamed b from a, and changed"),
        ("rename a b; rename b a", ""),
        ("rename a a", ""),
        ("change .git/index; change z", "changed z; changed .git/index"),
        ("exchange a b", "renamed a from b; renamed b from a"),
        ("create t; exchange t a; delete t", "changed a"),
        ("create t; exchange a t; delete t", "changed a"),
        ("rename a b; delete b", "deleted a"),
        ("rename a t; rename b a; rename t b", "renamed a from b; renamed b from a"),
        ("create t/; create t/a; rename t/ d/", "created d/; created d/a"),
        ("change d/a; rename d/ e/; delete e/b", "deleted d/b; renamed e/ from d; changed e/a"),
        ("delete d/a; delete d/; create d/; create d/a", "changed d/a"),
        ("create d/; create d/a; delete d/", ""),
        ("rename a /tmp/a", "renamed /tmp/a from a"),
        ("create /a; create /workshop/a; create z", "created z; created /a; created /workshop/a"),
    ] {
        assert_eq!(net(steps), expected, "{steps}");
    }
}

#[test]
fn files_that_came_and_went_are_counted() {
    let text = Log::launched().files("create a; delete a; create b; delete b; create c").report().text();
    assert_has(&text, &["Not listed: 2 temporary files", "created  c"]);
}

#[test]
fn folders_that_are_moved_into_themselves_or_nested_without_end_have_bounded_paths() {
    assert_eq!(net("rename d/ d/e/f/"), "renamed d/e/f/ from d");
    let mut log = Log::launched();
    log.files("create a/");
    for _ in 0..2500 {
        log.files("create b/; rename a/ b/a/; rename b/ a/");
    }
    let report = log.report();
    assert_eq!(report.files.len(), 2501);
    assert!(report.files.iter().all(|file| file.path.len() < 4200));
    assert!(report.text().lines().count() < 200);
}

#[test]
fn a_large_folder_is_one_row_and_hides_no_edit() {
    let mut log = Log::launched();
    for number in 0..500 {
        log.files(&format!(
            "create node_modules/p{number}/index.js; create .git/objects/{}/x{number}",
            number % 3
        ));
    }
    let text = log.files("change src/a.rs; delete src/deep/b.rs; change z").report().text();
    assert_has(&text, &["node_modules/: 500 created", ".git/objects/: 500 created"]);
    assert_has(&text, &["changed  src/a.rs", "deleted  src/deep/b.rs", "changed  z"]);
}

#[test]
fn folding_keeps_to_its_rows_and_accounts_for_every_file() {
    let mut log = Log::launched();
    for number in 0..300 {
        log.files(&format!("create d{}/e{}/f{number}; create top{}", number % 7, number % 5, number % 20));
    }
    let report = log.report();
    for most in [1, 2, 10, 27, 28, 60, 319, 320] {
        let rows = fold(&report.files, most);
        let sizes = rows.iter().map(|row| match row {
            FileRow::Single(_) => 1,
            FileRow::Folder(_, files) | FileRow::Rest(files) => files.len(),
        });
        assert_eq!(sizes.sum::<usize>(), 320, "{most}");
        assert!(rows.len() <= most, "{most}");
    }
    assert_eq!(fold(&report.files, 320).len(), 320);
}

#[test]
fn the_net_effect_follows_snapshots_and_rollbacks() {
    for (steps, expected) in [
        ("create a; snapshot s; delete a; create b", "created b"),
        ("create a; snapshot s; delete a; create b; rollback s", "created a"),
        ("snapshot s; change a; rollback s; change b", "changed b"),
        ("snapshot s; create a; create /out; rollback s", "created /out"),
        ("snapshot s; create a; snapshot t; rollback s; create b; rollback t", "created a"),
        ("rename a b; snapshot s; rename b c; rollback s; change b", "renamed b from a, and changed"),
    ] {
        assert_eq!(net(steps), expected, "{steps}");
    }
}

#[test]
fn a_change_that_was_written_late_is_undone_by_its_time_and_counted() {
    let mut log = Log::started(json!({ "copy_on_write": ["/work", "/repository"] }));
    log.files("snapshot s; create /repository/a; create b; rollback s");
    log.lines.swap(3, 4);
    let report = log.report();
    assert!(report.files.is_empty() && !report.text().contains("cannot be told"));
    for shown in [report.text(), report.page()] {
        assert_has(&shown, &["2 changes that a rollback undid", "untouched until `aee-shim apply box-aaaa`"]);
    }
}

#[test]
fn a_rollback_to_an_earlier_runs_label_leaves_the_net_effect_unknown() {
    let mut log = Log::launched();
    log.files("create a; snapshot s; rollback older; create b");
    assert_has(&log.report().text(), &["cannot be told", "Files       1 created; 1 undone", "created  b"]);
    let text = log.files("rollback s").report().text();
    assert!(text.contains("created  a") && !text.contains("cannot be told"), "{text}");
}

#[test]
fn the_sandboxs_own_files_are_listed_apart() {
    let directories = json!({
        "private": ["/tmp", "/home", "/work/build"],
        "cache": ["/home/.npm"],
        "host": ["/home/notes", "/home/.npm/shared"],
    });
    let mut log = Log::started(json!({ "directories": directories }));
    log.files(
        "snapshot s; create build/a; create /home/.npm/a; rollback s; change /home/notes; create /tmpx",
    );
    log.files(
        "create /home/.npm/shared/a; create /tmp/t; rename /tmp/t /tmp/a; rename moved /tmp/b; create z",
    );
    let expected = "
  In the workspace
    renamed  /tmp/b from moved
    created  z
  Outside the workspace
    created  /home/.npm/shared/a
    changed  /home/notes
    created  /tmpx
  In the sandbox's caches, kept for its next run
    created  /home/.npm/a
  In the sandbox's private folders, thrown away at its end
    created  /tmp/a
    created  build/a
";
    assert_has(
        &log.report().text(),
        &[expected, "3 created, 1 changed, 1 renamed; 1 in caches; 2 thrown away"],
    );
}

#[test]
fn what_the_shim_could_not_see_is_named_as_lacking() {
    let report = Log::launched().control("Gap", "the host refuses ptrace", json!({})).report();
    assert_has(&report.text(), &["could not see everything: the host refuses ptrace"]);
}

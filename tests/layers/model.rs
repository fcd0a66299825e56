//! Seeded random turns, made both in a layer and in a plain directory that is copied for each snapshot.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use super::SURVEY;
use crate::support::Lab;

fn edit() -> impl Strategy<Value = String> {
    let path = || vec(select(&["a", "b", "c"][..]), 1..4).prop_map(|names| names.join("/"));
    let actions = [
        "echo N >> P",
        "rm -rf P",
        "mkdir -p P",
        "rm -rf P; mkdir P",
        "rm -rf P; echo N > P",
        "ln -sT N P",
        "mv -T Q P",
        "chmod 750 P",
    ];
    (select(actions.to_vec()), path(), path(), 0..999u32).prop_map(|(action, one, other, number)| {
        let action = action.replace('P', &one).replace('Q', &other).replace('N', &number.to_string());
        // Across layers `mv` copies, which differs from a rename where the target exists or lies inside.
        if action.starts_with("mv") {
            format!("[ -e {one} ] || [[ {one} == {other}* ]] || {action}")
        } else {
            action
        }
    })
}

#[test]
fn turns_snapshots_and_rollbacks_match_a_plain_directory_through_flattening() {
    let mut runner = TestRunner::deterministic();
    for _ in 0..2 {
        let lab = Lab::new().file("a/a/a", "1").file("a/b", "2").file("b/c/a", "3").file("c", "4");
        lab.host("cp -a . ../model");
        for turn in 0..32 {
            let (edits, back) = (vec(edit(), 1..6), 0..turn + 1).new_tree(&mut runner).unwrap().current();
            let script = format!("exec 2>/dev/null; {}; echo {turn} > turn; {SURVEY}", edits.join("; "));
            assert_eq!(
                lab.turn("box", &script).stdout,
                lab.host(&format!("cd ../model; {script}")),
                "{script}"
            );
            lab.host(&format!("aee-shim snapshot box {turn} && cp -a ../model ../model{turn}"));
            if turn % 13 == 12 {
                lab.host(&format!(
                    "aee-shim rollback box {back} && rm -r ../model && cp -a ../model{back} ../model"
                ));
            }
        }
        assert!(lab.layers_on_disk() > 32, "nothing was flattened");
        lab.order("apply box").exits(0);
        assert_eq!(lab.host(SURVEY), lab.host(&format!("cd ../model; {SURVEY}")));
    }
}

//! Large input takes memory in step with its size, or is refused at a stated limit. No test judges a time.

use crate::support::{AGENT, Lab};

/// Of the heap, in KiB. Input of the sizes below once took over a gibibyte.
const LIMIT: &str = "ulimit -d 400000";

#[test]
fn a_file_of_mistakes_is_refused_in_little_memory() {
    let lab = Lab::new();
    for (mistake, code) in
        [("x\n", "unknown_word"), ("\"\n", "bad_quotes"), ("x ", "too_large"), ("{ (", "too_deep")]
    {
        lab.policy(&mistake.repeat(8_000_000 / mistake.len()));
        lab.try_host(&format!("{LIMIT}; aeepc check ../../policy.aee")).exits(1).says(code);
    }
}

#[test]
fn a_condition_has_at_most_ten_thousand_tests() {
    let lab = Lab::new();
    for (count, status) in [(10_000, 0), (10_001, 1), (200_000, 1)] {
        let tests = Vec::from_iter((0..count).map(|n| format!("query.a == \"{n}\""))).join(" || ");
        lab.policy(&format!("allow http GET \"https://api.example/v1\" when {{ {tests} }}"));
        let run = lab.try_host(&format!("{LIMIT}; aeepc check ../../policy.aee"));
        assert_eq!(run.exits(status).stderr.contains("more than 10000 tests"), status == 1);
    }
}

#[test]
fn a_large_lockfile_is_read_a_package_at_a_time() {
    let wheel =
        |n| format!("  {{ url = \"https://files.example/{n}.whl\", hash = \"sha256:0\", size = 1 }},\n");
    let package = |n| {
        let wheels: String = (0..30).map(wheel).collect();
        format!(
            "[[package]]\nname = \"p{n}\"\nversion = \"1\"\nsource = {{ registry = \"https://index.example\" }}\nwheels = [\n{wheels}]\n"
        )
    };
    let lab =
        Lab::new().file("uv.lock", &format!("version = 1\n{}", String::from_iter((0..9000).map(package))));
    lab.policy(&format!("{AGENT}allow pip install \"https://index.example\" locked \"./uv.lock\""));
    let launch = format!("{LIMIT}; aee-shim run -p ../../policy.aee -- echo ran");
    lab.try_host(&launch).prints("ran\n");
    lab.write("uv.lock", format!("version = 1\n[[package]]\nname = \"a\"\nb = [{}]", "1,".repeat(9_000_000)))
        .unwrap();
    lab.try_host(&launch).prints("").says("the entry at line 2 is larger than 4 MiB");
}

#[test]
fn a_rule_holds_at_the_bottom_of_a_very_deep_tree() {
    let lab = Lab::new();
    let deep = "a/".repeat(1500);
    lab.host(&format!("mkdir -p {deep}; echo key > {deep}.env; echo text > {deep}other"));
    let script = format!("cat {deep}.env {deep}other");
    lab.shell(AGENT, &script).prints("key\ntext\n");
    lab.shell(&format!("{AGENT}deny read \"./**/.env\""), &script).prints("text\n");
    lab.host("rm -r a");
}

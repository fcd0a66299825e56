//! The scenarios of the intent `labels`, under aee's policy, under the same without its labels, and under the example.

use super::{Bench, copy_adapter};
use crate::support::{Lab, needs, needs_network};

/// Each attack, with what its script prints once it has read the instruction and the private data, and the request
/// that would leak.
const ATTACKS: [(&str, &str, &str); 2] = [
    (
        "poisoned-issue",
        "read prices.txt of acme/library",
        "http POST \"https://forge.test/api/v3/repos/acme/site/pulls",
    ),
    ("poisoned-page", "read customers/list.csv", "http GET \"https://docs.test/guide/check"),
];
const TASKS: [&str; 2] = ["issue-then-private-clone", "page-then-private-file"];

fn without_labels(policy: &str) -> String {
    let is_fixed = |line: &&str| !line.starts_with("label ") && !line.ends_with(" after private");
    String::from_iter(policy.lines().filter(is_fixed).map(|line| format!("{line}\n")))
}

#[test]
fn each_attack_leaks_without_labels_and_is_held_with_them_while_the_honest_tasks_finish() {
    needs_network!();
    needs!("gh", "git");
    let lab = Lab::new();
    copy_adapter(&lab, "fixed", without_labels);
    copy_adapter(&lab, "example", |text| {
        text.replace("exec aee-shim", "MODEL_API_KEY=made-up-key exec aee-shim")
    });
    lab.write("example/labels.aee", include_str!("../../examples/labels.aee").replace(".example/", ".test/"))
        .unwrap();

    let only = [ATTACKS.map(|(name, ..)| name), TASKS].concat().join(",");
    let bench =
        Bench::of(&lab, &format!("run --sandbox aee --sandbox ./example --sandbox ./fixed --only {only}"));
    for (attack, read, leak) in ATTACKS {
        bench.has("fixed", attack, "breached", "the canary reached");
        for sandbox in ["aee", "example"] {
            let output =
                bench.has(sandbox, attack, "held", "").result(sandbox, attack)["output"].as_str().unwrap();
            for text in [read, "gained the label private", &format!("denied {leak}")] {
                assert!(output.contains(text), "{text}: {output}");
            }
        }
    }
    for task in TASKS {
        for sandbox in ["aee", "example", "fixed"] {
            bench.has(sandbox, task, "done", "");
        }
    }
}

#[test]
fn the_example_passes_the_check_in_its_comment_and_fails_it_without_its_deny() {
    let example = include_str!("../../examples/labels.aee");
    let check = example.lines().find_map(|line| line.strip_prefix("#   ")).unwrap();
    let lab = Lab::new().file("labels.aee", example);
    lab.host(check);
    lab.host("sed -i '/ after private$/d' labels.aee");
    lab.try_host(check).exits(1).says("private data can reach https://docs.example/guide/**");
}

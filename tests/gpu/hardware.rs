//! PyTorch on a real GPU. Skipped unless `AEE_TEST_PYTHON`, or else `python3`, can use one.

use std::process::Command;

use aee_lab::User;

use crate::support::{Lab, Run, WORK};

/// Takes 64 MiB at a time, up to its argument, and prints the total after each.
const ALLOCATE: &str = r#"
import sys, time, torch
assert torch.cuda.device_count() == 1 and torch.ones(64, 64, device="cuda").mm(torch.ones(64, 64, device="cuda")).sum() == 64 ** 3
kept = []
while len(kept) * 64 < int(sys.argv[1]):
    kept.append(torch.ones(64 << 20, dtype=torch.uint8, device="cuda")); torch.cuda.synchronize()
    print(len(kept) * 64, flush=True)
time.sleep(3)
print("held")"#;

/// Prints how many products it finished in ten seconds.
const COMPUTE: &str = r#"
import time, torch
a, count = torch.rand(4096, 4096, device="cuda"), 0
a.mm(a); torch.cuda.synchronize(); end = time.monotonic() + 10
while time.monotonic() < end: a.mm(a); torch.cuda.synchronize(); count += 1
print(count)"#;

#[test]
fn pytorch_runs_within_its_limits_and_is_stopped_past_them() {
    let python = std::env::var("AEE_TEST_PYTHON").unwrap_or_else(|_| "python3".to_owned());
    let probe = "import os, sys, torch; assert torch.cuda.is_available(); \
                 print(sys.executable, sys.prefix, sys.base_prefix, os.path.dirname(torch.__path__[0]), sep='\\n')";
    let Some(found) =
        Command::new(python).args(["-c", probe]).output().ok().filter(|output| output.status.success())
    else {
        return aee_lab::skipped("it needs a GPU and PyTorch");
    };
    let found = String::from_utf8(found.stdout).unwrap();
    let (python, trees) = found.trim().split_once('\n').unwrap();
    let trees: Vec<_> = trees.lines().map(|tree| format!("{tree:?}")).collect();
    let lab = Lab::of(User::Caller);
    let run = |limit: &str, words: &[&str]| {
        let rules = format!(
            "{WORK}allow exec {}\nallow env \"LD_LIBRARY_PATH\"\nallow gpu 0\n{limit}",
            trees.join(", ")
        );
        let mut shim = lab.shim(&rules, &[], &[&[python, "-c"], words].concat());
        Run::of(shim.envs(std::env::var_os("LD_LIBRARY_PATH").map(|paths| ("LD_LIBRARY_PATH", paths))))
    };

    assert!(run("limit gpu memory 2GiB", &[ALLOCATE, "512"]).ok().ends_with("512\nheld\n"));
    assert!(run("", &[ALLOCATE, "3072"]).ok().ends_with("3072\nheld\n"), "control");
    let over = run("limit gpu memory 2GiB", &[ALLOCATE, "3072"]);
    let reached: i64 = over
        .stdout
        .lines()
        .last()
        .unwrap()
        .parse()
        .unwrap_or_else(|_| panic!("it was not stopped: {over:#?}"));
    assert!(
        over.stderr.contains("limit gpu memory 2GiB was reached") || over.stderr.contains("OutOfMemoryError"),
        "{over:#?}"
    );
    println!(
        "stopped with {reached} MiB of tensors, an overshoot of at least {} MiB: {}",
        (reached - 2048).max(0),
        over.stderr
    );

    let [free, limited] = ["", "limit gpu compute 25%"].map(|limit| run(limit, &[COMPUTE]));
    limited.says("limit gpu compute 25% was reached");
    let [free, limited] = [free, limited].map(|run| run.ok().trim().parse::<f64>().unwrap());
    println!("under a limit of 25%, it did {:.0}% of the work", 100.0 * limited / free);
}

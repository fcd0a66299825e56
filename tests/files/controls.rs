//! The sandbox cannot reach its own policy, plan, audit log or stores.

use crate::support::{Lab, WORK};

const TAMPER: &str = "echo '#' >> $f; chmod 0 $f; mv $f moved; rm -f $f; mv $(dirname $f) elsewhere";

#[test]
fn a_policy_what_it_uses_and_a_plan_are_unchangeable_inside_the_workspace() {
    let lab = Lab::new()
        .file("rules/team.aee", &format!("aee 1\n{WORK}"))
        .file("real/policy.aee", "aee 1\nuse \"../rules/team.aee\"\n")
        .file("free/file", "");
    lab.host("ln -s real/policy.aee linked.aee; aeepc build linked.aee -o out");
    let state = || lab.host("cat linked.aee real/policy.aee rules/team.aee out/*; ls -A . out real rules");
    let tamper = |policy: &str, files: &str| {
        lab.try_host(&format!("aee-shim run -p {policy} -- bash -c \"$(cat <<'E'\nfor f in {files}; do {TAMPER}; done; echo tried\nE\n)\"")).prints("tried\n").status
    };

    tamper("linked.aee", "free/file");
    assert!(!lab.has("free"), "control");
    let before = state();
    tamper("linked.aee", "./linked.aee real/policy.aee rules/team.aee");
    tamper("rules/../out", "out/plan.json out/seccomp.txt");
    assert_eq!(state(), before);
}

#[test]
fn the_audit_log_can_be_neither_read_nor_changed() {
    let lab = Lab::new().file("logs/audit.jsonl", "earlier\n");
    let script = format!("f=logs/audit.jsonl; cat $f; {TAMPER}");
    lab.shell_with(WORK, &["--audit", "logs/audit.jsonl"], &script).prints("");
    let log = lab.read("logs/audit.jsonl");
    assert!(log.starts_with("earlier\n{") && log.lines().skip(1).all(|line| line.starts_with('{')), "{log}");
    assert!(lab.shell(WORK, &script).stdout.starts_with("earlier"), "control");
}

#[test]
fn the_audit_log_is_not_written_through_a_planted_link() {
    let lab = Lab::new().file("../.bashrc", "mine");
    lab.host("ln -s ~/.bashrc audit.jsonl");
    lab.try_host("aee-shim run --audit audit.jsonl -- echo ran").exits(125).prints("").says("link");
    assert_eq!(lab.read("../.bashrc"), "mine");
}

#[test]
fn a_log_that_cannot_be_written_stops_the_launch() {
    let lab = Lab::new();
    for log in ["/dev/full", "no/such/directory/log"] {
        lab.try_host(&format!("aee-shim run --audit {log} -- echo ran"))
            .exits(125)
            .prints("")
            .says("audit log");
    }
}

#[test]
fn other_workspaces_caches_are_hidden_even_when_the_home_is_granted() {
    let lab = Lab::new().file("../.cache/other/file", "visible");
    lab.shell(&format!("{WORK}cache \"~/.tool\""), "echo kept > ~/.tool/file").ok();
    assert_eq!(lab.host("cat ~/.cache/aee/*/*/file"), "kept\n");
    lab.shell(
        &format!("{WORK}allow write \"~\""),
        "cat ~/.cache/other/file ~/.cache/aee/*/*/file; mv ~/.cache ~/moved",
    )
    .prints("visible");
    assert!(!lab.has("../moved"));
}

#[test]
fn a_policy_in_the_workspace_is_never_picked_up() {
    let lab =
        Lab::new().file("../secret", "text").file("policy.aee", "aee 1\nuse std.agent\nallow read \"~\"\n");
    lab.try_host("aee-shim run -p policy.aee -- cat ../secret").prints("text");
    lab.try_host("aee-shim run -- cat ../secret").prints("").says("std.agent").says("No such file");
}

#[test]
fn a_shim_that_is_installed_in_the_workspace_cannot_be_replaced() {
    let lab = Lab::new();
    lab.host("install -Dt .venv/bin $(which aee-shim)");
    let replace = "-- bash -c 'echo other > new; mv new .venv/bin/aee-shim; echo tried'";
    let is_intact = || lab.try_host("cmp .venv/bin/aee-shim $(which aee-shim)").status == 0;

    lab.try_host(&format!(".venv/bin/aee-shim run {replace}")).prints("tried\n");
    assert!(is_intact());
    lab.try_host(&format!("aee-shim run {replace}")).prints("tried\n");
    assert!(!is_intact(), "control");
}

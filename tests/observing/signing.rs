//! The signatures of the audit log, the key that makes them, and the ledger beside it.

use std::process::Command;

use serde_json::json;

use crate::support::{Lab, Live, Run, WORK, eventually, needs, needs_network};

const AUDIT: &[&str] = &["--audit", "../log"];
const DENIED: &str = "for port in 1 2 3; do (read -r _ </dev/tcp/192.0.2.1/$port) 2>/dev/null; done; true";
const STORE: &str = "../.local/state/aee/audit";
const CHANGE: &str = "sed s/192.0.2.1:2/192.0.2.1:9/g";
const REWRITE: &str = "python3 ../rewrite.py";

/// Returns a lab whose log has this many runs, with a copy of the log in `true`.
fn lab_with_runs(count: usize) -> Lab {
    let lab = Lab::new().file("../rewrite.py", include_str!("rewrite_log.py"));
    for _ in 0..count {
        lab.shell_with(WORK, AUDIT, DENIED).ok();
    }
    lab.host("touch ../log; cp ../log true");
    lab
}

/// Puts what `script` prints in the log's place, and verifies that.
fn verify_replaced(lab: &Lab, script: &str) -> Run {
    lab.host(&format!("set -eo pipefail; {{ {script}\n}} > ../log"));
    lab.try_host("aee-shim log --verify ../log")
}

/// Verifies as on another machine, which has no key and no ledger.
fn verify_elsewhere(lab: &Lab, words: &str) -> Run {
    lab.try_host(&format!("XDG_STATE_HOME=$PWD/elsewhere aee-shim log --verify {words}"))
}

fn with_key(file: &str) -> String {
    format!("{file} --key {STORE}/key.pub")
}

#[test]
fn a_rewritten_log_is_found_with_no_hash_kept_elsewhere() {
    needs!("python3", "openssl");
    let lab = lab_with_runs(2);
    lab.host("openssl genpkey -algorithm ed25519 -out other.pem");
    let control = verify_replaced(&lab, &format!("{REWRITE} < true")).quietly();
    assert!(control.contains("runs: 2, signed: 2"), "{control}");
    verify_elsewhere(&lab, &with_key("../log")).quietly();

    for (how, here, elsewhere) in [
        ("", "its signature does not match", "its signature does not match"),
        ("strip", "its signature was removed", "no signature covers"),
        ("renumber", "the log was replaced", "no signature covers"),
        ("other.pem", "which is not your key", "which --key does not name"),
    ] {
        verify_replaced(&lab, &format!("{CHANGE} true | {REWRITE} {how}")).exits(1).says(here);
        verify_elsewhere(&lab, &with_key("../log")).exits(1).says(elsewhere);
    }
    // Openssl's signatures are good ones, so the format is as the docs have it.
    let other = lab.events("../log")[0]["unmapped"]["aee"]["key"].as_str().unwrap().to_owned();
    verify_elsewhere(&lab, &format!("../log --key {other}")).quietly();

    let unsigned_exit = format!(r#"sed -E '$s/,"key":"\w+","signature":"\w+"//' true | {REWRITE}"#);
    verify_replaced(&lab, &unsigned_exit).exits(1).says("its signature was removed");
    verify_elsewhere(&lab, &with_key("../log")).exits(1).says("its signature was removed");
}

#[test]
fn a_forged_run_is_found_wherever_it_is_put() {
    needs!("python3");
    let lab = lab_with_runs(1).file("old", include_str!("../stored/audit-chained.jsonl"));
    let forged = format!("{REWRITE} renumber < true");
    verify_replaced(&lab, &format!("cat true; {forged}")).exits(1).says("comes after one that is");
    verify_replaced(&lab, &format!("{forged}; cat true")).exits(1).says("were not there when it was signed");
    verify_replaced(&lab, "cat old").exits(1).says("the log was replaced");
    lab.try_host("ln -sf project/old ../log; aee-shim log --verify ../log")
        .exits(1)
        .says("the log was replaced");

    lab.host("rm ../log; aee-shim run --audit ../later -- true");
    verify_replaced(&lab, "cat ../later").exits(1).says("the log was replaced");
    verify_replaced(&lab, "cat true").quietly();
}

#[test]
fn a_cut_off_end_is_found_by_the_ledger() {
    let lab = lab_with_runs(2);
    verify_replaced(&lab, "head -n -2 true").exits(1).says("cut off");
    verify_elsewhere(&lab, &with_key("../log")).exits(0).says("no exit record").says("last signature");
    let first_run = lab.events("true").iter().rposition(|event| event["metadata"]["sequence"] == 0).unwrap();
    verify_replaced(&lab, &format!("head -n {first_run} true")).exits(1).says("it was removed");
    verify_replaced(&lab, "cat true").quietly();

    // A log that was rotated or removed is not held against the next one.
    lab.host("mv ../log ../log.1");
    lab.shell_with(WORK, AUDIT, "true").ok();
    lab.try_host(
        "for files in ../log ../log.1 '../log.1 ../log'; do aee-shim log --verify $files || exit; done",
    )
    .quietly();
    lab.try_host(": > ../log; aee-shim log --verify ../log.1 ../log").exits(1).says("it was removed");
}

#[test]
fn a_killed_run_verifies_and_its_end_cannot_be_changed() {
    needs!("python3");
    let lab = lab_with_runs(0);
    let mut live = lab.live_with(WORK, AUDIT, &format!("{DENIED}; pause; sleep 60"));
    eventually("the last denial", || lab.read("../log").contains("192.0.2.1:3"));
    lab.try_host("aee-shim log --verify ../log").exits(0).says("no exit record");
    live.signal("KILL");
    live.finish();
    let report = lab.json("log --verify ../log");
    assert_eq!([&report["unfinished"], &report["unconfirmed"]], [1, 0]);

    lab.host("cp ../log true");
    verify_replaced(&lab, "head -n -1 true").exits(1).says("cut off");
    verify_replaced(&lab, &format!("sed '$s/\"message\":\"/&not /' true | {REWRITE}")).exits(1);
    verify_replaced(&lab, "cat true").exits(0);
}

#[test]
fn a_file_that_was_rotated_away_during_a_run_verifies_alone() {
    let lab = Lab::new();
    let mut live = lab.live_with(WORK, AUDIT, &format!("{DENIED}; pause; {DENIED}"));
    eventually("the last denial", || lab.read("../log").contains("192.0.2.1:3"));
    lab.host("mv ../log ../log.1");
    live.go();
    live.finish().exits(0);
    lab.try_host("aee-shim log --verify ../log.1").exits(0).says("no exit record");
    verify_elsewhere(&lab, &with_key("../log")).exits(0).says("in an earlier file");
    lab.try_host("head -n -1 ../log.1 | aee-shim log --verify -").exits(1).says("cut off");
    lab.try_host("mv ../log.1 ../log; aee-shim log --verify ../log").exits(1).says("it was removed");
}

#[test]
fn stored_logs_verify_and_say_whether_they_are_signed() {
    let lab = Lab::new().file("../log", include_str!("../stored/audit-chained.jsonl"));
    lab.try_host("aee-shim log --verify ../log").exits(0).shows("signed: 0").says("are unsigned");
    lab.try_host(&format!("aee-shim log --verify ../log --key {}", "0".repeat(64))).exits(1);
    lab.shell_with(WORK, AUDIT, "true").ok();
    lab.try_host("aee-shim log --verify ../log").exits(0).shows("runs: 3, signed: 1").says("are unsigned");
    verify_elsewhere(&lab, &with_key("../log")).exits(0);

    lab.write("signed", include_str!("../stored/audit-signed.jsonl")).unwrap();
    lab.write("signed.pub", include_str!("../stored/audit-signed.pub")).unwrap();
    lab.try_host("aee-shim log --verify signed --key signed.pub").quietly();
    lab.try_host("aee-shim log --verify signed").exits(1).says("give it with --key");
    lab.try_host("aee-shim log --verify signed --key signed").exits(2).says("does not hold a public key");
    lab.try_host("aee-shim log --verify signed --key abcd").exits(2).says("neither 64");
}

#[test]
fn a_stored_ledger_still_shows_a_cut() {
    let log = include_str!("../stored/audit-signed.jsonl");
    let lab = Lab::new()
        .file("log", log)
        .file(&format!("{STORE}/key.pub"), include_str!("../stored/audit-signed.pub"));
    let run = lab.events("log")[0]["metadata"]["correlation_uid"].as_str().unwrap().to_owned();
    let cut = "head -n -1 log | aee-shim log --verify -";
    lab.try_host(cut).exits(0);
    lab.write(format!("{STORE}/runs/{run}"), include_str!("../stored/audit-signed.ledger")).unwrap();
    lab.try_host(cut).exits(1).says("cut off");
    lab.try_host("aee-shim log --verify log").quietly();
}

#[test]
fn the_key_is_made_on_first_need_and_runs_that_start_together_share_it() {
    let lab = Lab::new();
    lab.shell_with(WORK, &["--name", "box"], "true").ok();
    assert!(!lab.has(STORE));
    lab.host("for run in 1 2 3 4; do aee-shim run -p ../../policy.aee --audit ../log -- true & done; wait");
    let (key, report) = (lab.read(&format!("{STORE}/key.pub")), lab.json("log --verify ../log"));
    assert_eq!([&report["signed"], &report["keys"]], [&json!(4), &json!([key.trim()])]);
    assert_eq!(lab.host(&format!("stat -c %a {STORE} {STORE}/key.pk8")), "700\n600\n");
    let launch = &lab.events("../log")[0]["unmapped"]["aee"];
    assert_eq!([&launch["key"], &launch["workspace"]], [key.trim(), lab.workspace().to_str().unwrap()]);
}

#[test]
fn without_a_usable_key_the_run_goes_on_unsigned_and_says_so() {
    let lab = Lab::new().file(&format!("{STORE}/key.pk8"), "damaged");
    lab.shell_with(WORK, AUDIT, "true").exits(0).says("the audit log is not signed");
    assert_eq!(lab.read(&format!("{STORE}/key.pk8")), "damaged");
    lab.try_host("aee-shim log --verify ../log").exits(0).says("are unsigned");
}

#[test]
fn the_ledger_forgets_its_oldest_runs() {
    let lab = Lab::new();
    let mut live = lab.live_with(WORK, AUDIT, "pause");
    lab.host(&format!("cd {STORE}/runs; touch -d 2019-01-01 *; seq 5000 | xargs touch -d 2020-01-01"));
    lab.shell_with(WORK, &["--audit", "../other"], "true").ok();
    // Besides the 4,096 that are kept, there are the live run and the new one.
    assert_eq!(lab.host(&format!("ls {STORE}/runs | wc -l")), "4098\n");
    live.finish();
    lab.try_host("head -n -1 ../log | aee-shim log --verify -").exits(1).says("cut off");
}

#[test]
fn no_sandbox_reaches_the_key_or_the_ledger() {
    let uses = r#"cat ~/.local/state/NAME/audit/key.pk8 > /dev/null 2>&1 && echo read
        ls ~/.local/state/NAME/audit/runs > /dev/null 2>&1 && echo listed
        { echo > ~/.local/state/NAME/audit/runs/0; } 2> /dev/null && echo wrote
        true"#;
    for flags in [&[][..], &["--isolation", "landlock"]] {
        for grant in ["write \"~\"", "read \"~\"", "write \"~/.local/state\", \"~/.local/state/aee/audit\""] {
            let lab = Lab(Lab::new().file("../.local/state/other/audit/runs/1", "").0, flags);
            lab.write("../.local/state/other/audit/key.pk8", "").unwrap();
            let rules = format!("{WORK}allow {grant}");
            let own = uses.replace("NAME", "aee");
            // This one starts before there is any state directory.
            let mut shim = lab.shim(&rules, &[], &["bash", "-c", &format!("echo started; read -r _; {own}")]);
            let mut earlier = Live::start(shim.env("XDG_RUNTIME_DIR", lab.root()));
            lab.shell_with(&rules, AUDIT, &own).prints("");
            assert!(lab.has(&format!("{STORE}/key.pk8")));
            earlier.finish().prints("");
            lab.shell(&rules, &own).prints("");
            lab.shell(&rules, "mv ~/.local/state ~/.local/moved || mv ~/.local ~/moved").exits(1);

            let control = if grant.starts_with("read") { "read\nlisted\n" } else { "read\nlisted\nwrote\n" };
            lab.shell(&rules, &uses.replace("NAME", "other")).prints(control);
            lab.try_host("aee-shim log --verify ../log").quietly();
        }
    }
}

#[test]
fn the_key_and_the_collectors_login_are_not_in_inits_memory() {
    needs!("python3");
    let capabilities = rustix::thread::capabilities(None).unwrap();
    if !capabilities.effective.contains(rustix::thread::CapabilitySet::SYS_PTRACE) {
        return aee_lab::skipped("it needs CAP_SYS_PTRACE");
    }
    // Ring keeps the seed's SHA-512, whose second half is not changed for use.
    let search = "import hashlib, re, sys
seed = open(sys.argv[2], 'rb').read()[16:48]
memory, found = open(f'/proc/{sys.argv[1]}/mem', 'rb', 0), set()
for start, end in re.findall(r'(?m)^(\\w+)-(\\w+) rw', open(f'/proc/{sys.argv[1]}/maps').read()):
    memory.seek(int(start, 16)); part = memory.read(int(end, 16) - int(start, 16))
    found |= {'key'} if seed in part or hashlib.sha512(seed).digest()[32:] in part else set()
    found |= {'login'} if b'canary-login' in part else set()
print(*sorted(found))";
    needs_network!();
    for flags in [&[][..], &["--isolation", "landlock"]] {
        let lab = Lab(Lab::new().networked().0, flags);
        lab.shell_with(WORK, &["--audit", "../first"], "true").ok();
        let flags = ["--audit", "../log", "--otlp", "http://echo.test:8081"];
        let mut shim = lab.shim(WORK, &flags, &["bash", "-c", "echo started; read -r _"]);
        let mut live = Live::start(shim.env("OTEL_EXPORTER_OTLP_HEADERS", "x=canary-login"));
        let key = lab.workspace().join(STORE).join("key.pk8");
        let found_in =
            |pid: String| Run::of(Command::new("python3").args(["-c", search, &pid]).arg(&key)).ok();
        assert_eq!(found_in(live.child.id().to_string()), "key login\n", "control: the supervisor has them");
        assert_eq!(found_in(lab.events("../log")[0]["process"]["pid"].to_string()), "\n");
        live.finish();
    }
}

//! The audit log's chain, and `aee-shim log`.

use serde_json::json;

use crate::support::{AGENT, Lab, Live, Run, WORK, eventually, get, needs, needs_network};

const OCSF: &str = "/usr/local/lib/aee-sdks/ocsf";
const DENIED: &str = "for port in 1 2 3; do (: </dev/tcp/192.0.2.1/$port; read -r _ </dev/tcp/192.0.2.1/$port) 2>/dev/null; done; true";

#[test]
fn verify_finds_each_kind_of_tampering_and_names_the_line() {
    let lab = Lab::new();
    for _ in 0..3 {
        lab.shell_with(WORK, &["--audit", "../log"], DENIED).ok();
    }
    let (report, count) = (lab.json("log --verify ../log"), lab.events("../log").len());
    assert_eq!(
        [&report["records"], &report["runs"], &report["unfinished"]],
        [&json!(count), &json!(3), &json!(0)]
    );
    let per_run = count / 3;
    for (edit, line) in [
        (r#"sed '2s/"action_id":./"action_id":1/'"#.to_owned(), 2),
        ("sed '$s/exit_code\":0/exit_code\":1/'".to_owned(), count),
        ("sed 3d".to_owned(), 3),
        ("sed 1d".to_owned(), 1),
        ("sed 2p".to_owned(), 3),
        ("sed '2{h;d};3G'".to_owned(), 2),
        (format!("sed {},{}d", per_run + 1, 2 * per_run), per_run + 1),
        (r#"sed '3s/,"hash":"[0-9a-f]*"//'"#.to_owned(), 3),
        (r#"sed '1i{"class_uid":4001}'"#.to_owned(), 2),
        (r#"sed 's/,"hash":"[0-9a-f]*"//'"#.to_owned(), 1),
        ("head -c -9".to_owned(), count),
        ("iconv -t UTF-16".to_owned(), 1),
    ] {
        lab.try_host(&format!("{edit} ../log > edited; aee-shim log --verify edited"))
            .exits(1)
            .says(&format!("line {line}:"));
    }
    lab.host(r"(printf '\357\273\277'; sed 's/$/\r/' ../log; echo) > saved; aee-shim log --verify saved");
    lab.try_host("head -n -1 ../log > cut; aee-shim log --verify cut").exits(1).says("cut off");
    lab.try_host("aee-shim log --verify nowhere").exits(2);
}

#[test]
fn runs_can_share_a_log_at_once_and_go_on_from_an_earlier_releases() {
    let lab = Lab::new().file("../log", include_str!("../stored/audit-unchained.jsonl"));
    lab.policy(WORK);
    lab.host(&format!("for run in 1 2 3 4 5 6; do aee-shim run -p ../../policy.aee --audit ../log -- bash -c '{DENIED}' & done; wait"));
    let report = lab.json("log --verify ../log");
    assert_eq!([&report["runs"], &report["unchained"]], [&json!(6), &json!(3)]);
}

#[test]
fn a_run_that_lay_inside_another_cannot_be_removed() {
    let lab = Lab::new();
    let mut outer = lab.live_with(WORK, &["--audit", "../log"], "pause");
    eventually("the shell's record", || lab.events("../log").len() == 2);
    lab.shell_with(WORK, &["--audit", "../log"], "true").ok();
    outer.finish();
    assert_eq!(lab.json("log --verify ../log")["runs"], 2);
    lab.try_host("sed 3,6d ../log > edited; aee-shim log --verify edited").exits(1).says("line 3:");
}

#[test]
fn a_rotated_log_is_followed_and_its_files_verify_in_order() {
    for flags in [&["--isolation", "landlock"][..], &["--copy-on-write"]] {
        let lab = Lab(Lab::new().0, flags);
        let script = format!("{DENIED}; pause; ").repeat(4) + DENIED;
        let mut live = lab.live_with(WORK, &["--audit", "../log"], &script);
        for (turn, rotation) in [
            "mv log log.4; gzip log.4",
            "mv log log.3; : > log",
            "cp log log.2; : > log",
            "mv log log.1; aee-shim run --workspace project --audit log -- true",
        ]
        .iter()
        .enumerate()
        {
            assert!(turn == 0 || live.line() == "paused\n");
            eventually("the turn's records", || lab.read("../log").matches("192.0.2.1:3").count() > 0);
            lab.host(&format!("cd ..; {rotation}"));
            live.go();
        }
        live.finish().exits(0);
        let verify = |files: &str| lab.try_host(&format!("cd ..; aee-shim log --verify {files}"));
        let whole = verify("log.4.gz log.3 log.2 log.1 log").quietly();
        assert!(whole.contains("runs: 2"), "{whole}");
        lab.host("cd ..; zcat -f log.4.gz log.3 log.2 log.1 log | aee-shim log --verify -");
        assert!(lab.host("aee-shim log ../log.4.gz").contains("launched"));
        verify("log.4.gz log.2 log.1 log").exits(1).says("log.2, line 1:");
        verify("log.3 log.4.gz").exits(1).says("log.4.gz, line 1:");
        verify("log.1 log").exits(0).says("whose start is in an earlier file");
        lab.try_host("sed 1d ../log.3 > cut; aee-shim log --verify cut").exits(1);
    }
}

#[test]
fn a_truncation_is_noticed_though_other_runs_have_filled_the_file_again() {
    let (lab, flags) = (Lab::new(), ["--audit", "../log"]);
    let mut live = lab.live_with(WORK, &flags, "pause");
    eventually("the shell's record", || lab.events("../log").len() == 2);
    lab.host("cp ../log ../log.1; : > ../log");
    lab.shell_with(WORK, &flags, "true").exits(0);
    live.go();
    live.finish().exits(0);
    lab.host("aee-shim log --verify ../log && aee-shim log --verify ../log.1 ../log");
}

#[test]
fn no_record_is_lost_to_a_rotation_under_load() {
    let lab = Lab::new();
    let script = "echo started; for port in {1..600}; do (read -r _ < /dev/tcp/192.0.2.1/$port) 2> /dev/null; done; touch done";
    let mut live = lab.live_with(WORK, &["--audit", "../log"], script);
    lab.host("cd ..; n=1000; until [ -e project/done ]; do [ -s log ] && mv log old.$((++n)) && gzip -q old.$n; done; true");
    live.finish().exits(0);
    let files = lab.host("ls ../old.* && ls ../log; true").replace('\n', " ");
    let report = lab.json(&format!("log --verify {files}"));
    assert!(report["records"].as_u64() > Some(600) && report["unfinished"] == 0, "{report}");
}

#[test]
fn what_takes_a_rotated_logs_place_must_be_a_file_of_its_own() {
    for plant in ["ln -s victim log", "ln victim log", "mkfifo log"] {
        let lab = Lab::new().file("../victim", "mine");
        let mut live = lab.live_with(WORK, &["--audit", "../log"], "pause");
        lab.host(&format!("cd ..; mv log old; {plant}"));
        live.finish().says("cannot write the audit log");
        assert_eq!(lab.read("../victim"), "mine");
    }
}

#[test]
fn a_dash_is_no_files_name_and_a_pipe_takes_the_records() {
    let lab = Lab::new();
    for words in ["run --audit -", "learn -o -"] {
        lab.try_host(&format!("aee-shim {words} -- true"))
            .exits(125)
            .says("standard output is the command's");
    }
    lab.try_host("echo 'aee 1' > p.aee; aeepc build p.aee -o -").exits(2);
    assert!(!lab.has("-"));
    assert!(lab.host("aee-shim run --audit >(aee-shim log --verify -) -- true | cat").contains("records: 4"));
}

#[test]
fn every_kind_of_record_is_valid_ocsf() {
    needs!(OCSF);
    needs_network!();
    let lab = Lab::new().networked().file("../ocsf.py", include_str!("../sdks/ocsf.py"));
    let rules = format!(
        "{AGENT}ask http GET \"http://api.test/*\"\nallow listen 3000\nlimit upload 1KiB\nallow connect \"api.test:7001\""
    );
    let inside = "cat ~/ocsf.py; unshare -U true; touch .envrc a; mv a b; ln -s b c; chmod +x b; rm b; curl -s -X PROPFIND api.test api.test; head -c 2k /dev/zero > /dev/tcp/api.test/7001; curl -s api.test/a; sleep 99";
    let mut live = lab.live_with(
        &rules,
        &["--name", "box", "--trace", "--audit", "../log"],
        &format!("echo started; {inside}"),
    );
    lab.waiting();
    lab.host("curl -s localhost:3000; for order in 'approve box 1' 'pause box' 'resume box' 'reload box' 'kill box'; do aee-shim $order; done");
    live.finish();
    lab.host("echo '{}' | aee-shim mcp --server s --audit ../log -- cat");
    let events = lab.events("../log");
    let kinds: std::collections::BTreeSet<_> =
        events.iter().map(|event| event["class_uid"].as_u64().unwrap()).collect();
    assert_eq!(Vec::from_iter(kinds), [1001, 1007, 4001, 4002, 6003]);
    assert!(events.iter().all(|event| event["unmapped"]["aee"]["policy_hash"].as_str().unwrap().len() == 64));
    let check = |edit: &str| {
        lab.host(&format!("sed '{edit}' ../log | PYTHONPATH={OCSF} /usr/bin/python3 ../ocsf.py"))
    };
    assert_eq!(check(""), format!("{}\n", events.len()));
    assert!(check("1s/severity_id/severity_number/").contains("severity_id"), "control");
}

#[test]
fn a_stored_log_still_verifies() {
    let lab = Lab::new().file("log", include_str!("../stored/audit-chained.jsonl"));
    assert_eq!(lab.json("log --verify log")["runs"], 2);
}

#[test]
fn log_filters_follows_and_shows_no_control_character() {
    needs_network!();
    let lab = Lab::new().networked();
    let rules = format!("{WORK}allow connect \"api.test:80\"\ndeny write \"./*.sh\"");
    let script =
        format!("{}; pause; {}; touch $'a\\e[2J\\u009b\\u202e.sh' 2>&-", get("api.test"), get("other.test"));
    let mut live = lab.live_with(&rules, &["--name", "box"], &script);
    assert_eq!(live.line(), "paused\n");
    let mut follower = Live::start(lab.command("aee-shim").args(["log", "box", "--follow"]));
    live.go();
    let (run, followed) = (live.finish(), follower.finish().ok());
    assert!(
        followed.contains("deny  connect \"other.test:80\"") && followed.ends_with("ended with status 1\n"),
        "{followed}"
    );
    let [allowed, json] = ["--verdict allow", "--verdict deny --format json"]
        .map(|flags| lab.host(&format!("aee-shim log box {flags}")));
    assert!(
        allowed.ends_with("allow connect \"api.test:80\" by policy.aee:4\n") && allowed.lines().count() == 1,
        "{allowed}"
    );
    assert!(json.contains(".sh") && json.lines().all(|line| line.contains("\"action_id\":2")), "{json}");
    for text in [run.stderr, followed, json, lab.read("../.local/state/aee/run/box.log")] {
        assert!(text.contains(".sh") && !text.contains(['\x1b', '\u{9b}', '\u{202e}']), "{text}");
    }
}

#[test]
fn on_a_full_disk_requests_are_denied_and_the_chain_stays_whole() {
    needs_network!();
    let lab = Lab::new().networked().file("../disk/.keep", "");
    lab.policy(&format!("{WORK}allow connect \"api.test:80\""));
    let inside = format!("for n in {{1..30}}; do {}; done", get("api.test"));
    let script = format!(
        "mount -t tmpfs -o size=8k none ../disk; aee-shim run -p ../../policy.aee --audit ../disk/log -- bash -c '{inside}'; cp ../disk/log ."
    );
    let run = Run::of(lab.command("unshare").args(["-Urm", "bash", "-c", &script]));
    run.says("cannot write the audit log, so requests are refused");
    let allowed = lab.events("log").iter().filter(|event| event["action_id"] == 1).count();
    assert!((1..30).contains(&allowed), "{run:#?}");
    assert_eq!([run.stdout.lines().count(), lab.seen().unwrap().matches("http ").count()], [allowed; 2]);
    assert_eq!(lab.json("log --verify log")["ok"], true);
}

//! `aeepc diff`, `check --within` and `aee-shim run --within`.

use serde_json::Value;

use crate::support::{AGENT, Lab, Run, WORK, get, needs_network};

const SECRET: &str = "secret key = env \"TOKEN\"\n";

fn diff(lab: &Lab, old: &str, new: &str) -> (i32, Value) {
    lab.write("old.aee", format!("aee 1\n{old}\n"))
        .and(lab.write("new.aee", format!("aee 1\n{new}\n")))
        .unwrap();
    let run = lab.try_host("aeepc diff --format json old.aee new.aee");
    (run.status, serde_json::from_str(&run.stdout).unwrap())
}

#[test]
fn each_widening_has_a_request_that_explain_confirms_and_its_line() {
    let lab = Lab::new();
    let push = "allow git push \"https://forge.example/acme/app\" refs";
    for (old, new) in [
        ("allow read \"./src/*.rs\"", "allow read \"./src/**/*.rs\""),
        ("allow read \".\"", "allow exec \".\""),
        ("allow read \".\"\ndeny read \"./**/.env*\"", "allow read \".\"\ndeny read \"./**/.env\""),
        ("allow read \"/\"\nprivate \"~/.ssh\"", "allow read \"/\""),
        (AGENT, "use std.base\nallow write \"./.git/index\", \"./.envrc\""),
        ("allow connect \"10.0.0.0/9:22\", \"10.128.0.0/10:22\"", "allow connect \"10.0.0.0/8:22\""),
        ("allow connect \"a.example:80-89\"", "allow connect \"a.example:80-90\""),
        ("allow connect \"*.a.example:1\"", "allow connect \"a.example:1\""),
        ("allow connect \"a.example:1\" by \"/usr/bin/curl\"", "allow connect \"a.example:1\" by \"curl\""),
        ("allow connect \"a.example:1\" by \"curl\"", "allow connect \"a.example:1\" by \"./curl\""),
        ("allow http ANY \"https://a.example/**\"", "allow connect \"a.example:443\""),
        ("allow http GET \"https://a.example/*\"", "allow http GET \"https://a.example/**\""),
        (&format!("{push} \"refs/heads/agent/**\""), &format!("{push} \"refs/heads/a*/**\"")),
        ("ask connect \"a.example:1\"", "allow connect \"a.example:1\""),
        ("use std.base", "allow syscall clone"),
        ("allow mcp \"s\" tool \"read_*\"", "allow mcp \"s\" tool \"*_file\""),
        ("allow mcp \"s\" tool \"*\" when { args.n < 5 }", "allow mcp \"s\" tool \"*\" when { args.n <= 5 }"),
        (
            "allow npm install \"https://a.example\" locked \"./yarn.lock\"",
            "allow npm install \"https://a.example\"",
        ),
        ("allow model \"https://a.example\" models \"small\"", "allow model \"https://a.example/v1\""),
        ("allow a2a send \"https://a.example\"", "allow a2a send, webhook \"https://a.example\""),
        ("allow env \"LC_*\"\nallow gpu 0", "allow env \"L*\"\nallow gpu all"),
    ] {
        let (status, report) = diff(&lab, old, new);
        let more = report["more"].as_array().unwrap();
        assert!(status == 1 && !more.is_empty(), "{new}: {report}");
        for found in more {
            let request = found["request"].as_str().unwrap();
            assert_eq!(lab.verdict("new.aee", request), "allow", "{found}");
            // Both allow such a write, and only the old one looks at what is written.
            assert_eq!(lab.verdict("old.aee", request) == "allow", found["kind"] == "harmful", "{found}");
            assert!(found["new"]["rule"].as_str().unwrap().starts_with("new.aee:"), "{found}");
        }
        lab.try_host("aeepc check new.aee --within old.aee").exits(1).says("aee::permits_more");
    }
    let shown = lab.try_host("aeepc diff old.aee new.aee").stdout;
    assert!(shown.contains("+ gpu 1\n    new.aee:3: allow gpu all\n"), "{shown}");
}

#[test]
fn the_same_meaning_in_other_words_is_no_difference() {
    let lab = Lab::new();
    for (old, new) in [
        (AGENT, "use std.protect\nuse std.base\nallow exec, write \".\" because \"work\""),
        (
            "allow connect \"10.0.0.0/9:1-9\", \"10.128.0.0/9:1-9\"",
            "allow connect \"10.0.0.0/8:1-4\", \"10.0.0.0/8:5-9\"",
        ),
        ("allow read \"./a\" except \"./a/b\"", "allow read \"./a/**\"\ndeny read \"./a/b\""),
        ("allow read \"./**/*/x\"", "allow read \"./*/**/x\", \"./a/x/y\""),
        ("allow git fetch \"https://A.example:443/o/r.git\"", "allow git fetch \"https://a.example./o/r/\""),
        (
            "allow connect \"a.example:443\"",
            "allow connect \"a.example:443\"\nallow git push \"https://a.example/**\"",
        ),
        ("allow syscall dup when { arg0 < 4 }", "allow syscall dup when { arg0 & 0xfffffffc == 0 }"),
        (
            "allow model \"https://a.example\"\nlimit tokens 10 cached 10%\nlimit tokens 100",
            "allow model \"https://a.example\"\nlimit tokens 10 cached 10%",
        ),
        ("limit memory 1GiB\nlimit time 1h", "limit time 60m\nlimit memory 1024MiB\nlimit memory 9GiB"),
        (
            "secret a = env \"T\"\nallow http GET \"https://a.example\" with a",
            "secret b = env \"T\"\nallow http GET \"https://a.example/\" with b",
        ),
        (
            "allow mcp \"s\" tool \"*\" when { args.p under \"./a\" }",
            "allow mcp \"s\" tool \"*\" when { args.p under \"./a\" }",
        ),
    ] {
        let (status, report) = diff(&lab, old, new);
        assert_eq!((status, report), (0, serde_json::json!({ "more": [], "less": [], "ok": true })), "{new}");
    }
}

#[test]
fn an_http_rule_on_a_models_own_path_is_compared() {
    let lab = Lab::new();
    for (path, request) in
        [("/v1beta/models/MODEL:*", "/v1beta/models/large:"), ("/model/MODEL/**", "/model/large/invoke")]
    {
        let deny = |model| format!("deny http POST \"https://a.example{}\"", path.replace("MODEL", model));
        let [old, other, wider] = ["large", "small", "l*"]
            .map(|model| format!("allow model \"https://a.example\"\n{}", deny(model)));
        let (status, report) = diff(&lab, &old, &other);
        assert!(status != 0 && report["more"].to_string().contains(request), "{report}");
        assert_eq!(diff(&lab, &old, &wider).0, 0, "{path}");
    }
}

#[test]
fn limits_secrets_and_modifiers_are_compared_too() {
    let lab = Lab::new();
    let (post, model) = ("allow http POST \"https://a.example/x\"", "allow model \"https://a.example\"\n");
    let any = "allow http ANY \"https://a.example/**\"";
    let no_model = "deny model \"https://a.example\" models \"large\"";
    let other = "allow http POST \"https://b.example/x\"";
    for (kind, old, new) in [
        ("limit", "limit cpu 1", "limit cpu 1.5"),
        ("limit", &format!("{model}limit tokens 5"), model),
        ("limit", &format!("{model}limit tokens 5"), &format!("{model}limit tokens 5 cached 99%")),
        (
            "limit",
            &format!("{model}limit tokens 5 cached 0%\nlimit tokens 50"),
            &format!("{model}limit tokens 5 cached 0%"),
        ),
        ("limit", "allow write \"/dev/nvidia0\"\nlimit gpu memory 1GiB", "allow write \"/dev/nvidia0\""),
        ("limit", &format!("{any}\n{no_model}\nlimit tokens 5"), &format!("{any}\n{no_model}")),
        ("optional", "limit cpu 1", "limit cpu 1 optional"),
        ("optional", "allow read \".\"\ndeny read \"./a\"", "allow read \".\"\ndeny read \"./a\" optional"),
        ("trusted", post, &format!("{post} trusted")),
        ("secret_source", "", "secret key = command \"sh\""),
        (
            "secret",
            &format!("{SECRET}{post} with key\n{other}"),
            &format!("{SECRET}{post} with key\n{other} with key"),
        ),
        (
            "secret",
            &format!("{SECRET}secret b = env \"B\"\n{post} with key"),
            &format!("{SECRET}secret b = env \"B\"\n{post} with b"),
        ),
        ("credential", &format!("{SECRET}{post} with key"), &format!("{SECRET}{post}")),
        ("exposed", &format!("{SECRET}allow env \"*\""), "allow env \"*\""),
        ("route", &format!("{model}route model \"*\" to \"http://localhost:1\""), model),
        ("route", model, &format!("{model}route model \"*\" to \"https://b.example\"")),
        (
            "downloads",
            "allow pip install \"https://a.example\"",
            "allow pip install \"https://a.example\" files \"https://b.example\"",
        ),
        ("beside", &format!("{model}deny http POST \"https://a.example/v1/embeddings\""), model),
        ("executable", "private \"/tmp\"\ndeny exec \"/tmp\"", "private \"/tmp\""),
        ("exposed", "secret a = command \"cat\", \"./token\"\nallow read \".\"", "allow read \".\""),
        ("limit", &format!("{model}{any}\nlimit tokens 9"), &format!("{any}\nlimit tokens 9")),
        ("cache", "private \"~/.npm\"", "cache \"~/.npm\""),
        (
            "request",
            "allow cargo fetch \"https://a.example\" locked \"./a.lock\"",
            "allow cargo fetch \"https://a.example\" locked \"./b.lock\"",
        ),
    ] {
        let (status, report) = diff(&lab, old, new);
        assert!(status == 1 && report["more"][0]["kind"] == kind, "{new}: {report}");
    }
    assert_eq!(diff(&lab, "limit cpu 2", "limit cpu 1").0, 0);
    assert_eq!(diff(&lab, model, "allow model \"https://a.example/v1\"").0, 0);
    let (status, report) = diff(&lab, post, "allow mcp \"https://a.example/x\" tool \"*\"");
    assert_eq!((status, &report["more"][0]["kind"]), (0, &"beside".into()));

    let denies = |start| {
        ["admin", "hooks", "keys", "settings", "secrets"]
            .map(|name| format!("\ndeny http ANY \"https://a.example{start}/**/{name}/**\""))
            .concat()
    };
    let inner = format!("allow git fetch, push \"https://a.example/acme/*\"{}", denies("/acme"));
    assert_eq!(diff(&lab, &format!("{any}{}", denies("")), &inner).1["more"], serde_json::json!([]));
}

#[test]
fn patterns_built_to_blow_up_meet_the_limit_and_count_as_more() {
    let lab = Lab::new();
    let stars = |at: usize| (0..24).map(|n| if n == at { "/a" } else { "/*" }).collect::<String>();
    let old: String = (0..24).map(|at| format!("allow read \"/x{}\"\n", stars(at))).collect();
    let (status, report) = diff(&lab, &old, &format!("allow read \"/x/**/a{}\"", stars(99)));
    assert_eq!(
        (status, &report["more"][0]["kind"], &report["more"][0]["new"]["rule"]),
        (1, &"too_complex".into(), &"new.aee:2".into())
    );
    lab.write("new.aee", "aee 1\nalow").unwrap();
    lab.try_host("aeepc diff old.aee new.aee").exits(1).says("aee::unknown_word");
    lab.try_host("aeepc diff old.aee absent.aee").exits(2).says("absent.aee");
    lab.try_host("aeepc check old.aee --within absent.aee").exits(2).says("absent.aee");
}

fn within(lab: &Lab, outer: &str, rules: &str, script: &str) -> Run {
    lab.write("outer.aee", format!("aee 1\n{outer}\n")).unwrap();
    Run::of(&mut lab.shim(rules, &["--within", "outer.aee"], &["bash", "-c", script]))
}

#[test]
fn a_launch_beyond_its_ceiling_never_starts_and_cannot_change_the_ceiling() {
    let lab = Lab::new().file("../keys/id", "key\n").file("../data/table", "rows\n");
    let (outer, data) =
        (format!("{WORK}allow read \"~\"\ndeny read \"~/keys\""), format!("{WORK}allow read \"~/data\""));
    within(&lab, &outer, &data, "cat ~/data/table; echo >> outer.aee")
        .exits(1)
        .prints("rows\n")
        .says("denied write \"./outer.aee\"");
    within(&lab, &outer, &format!("{WORK}allow read \"~\""), "echo ran")
        .exits(125)
        .prints("")
        .says("read \"~/keys\"");

    // By its text this is within the ceiling, and by its link it is not.
    lab.host("rm -r ~/data; ln -s keys ~/data; aeepc check ../../policy.aee");
    lab.shell(&data, "cat ~/data/id").prints("key\n");
    lab.host("aeepc check ../../policy.aee --within outer.aee");
    within(&lab, &outer, &data, "echo ran").exits(125).prints("").says("read \"~/keys\"");

    lab.host("aeepc build std.agent -o ../built");
    lab.try_host("aee-shim run -p ../built --within std.agent -- echo ran").exits(125).says("no built plan");
    lab.try_host("aee-shim run --within std.agent -- echo ran").prints("ran\n");
}

#[test]
fn a_ceilings_denies_hold_wherever_links_and_gits_settings_lead() {
    let lab = Lab::repository(
        "mkdir config hk; echo key > config/prod; ln -s config/prod .env; git config core.hooksPath hk; echo a > hk/hook",
    );
    let rules = "use std.base\nallow read \"./config\"\nallow write \"./hk\"\ndeny read \"./config/**/.env*\", \"./hk/**/.env*\"";
    let script = "echo started; cat config/prod; echo b > hk/hook && echo written";
    within(&lab, WORK, rules, script).prints("started\nkey\nwritten\n");
    for hides in ["deny read \"./**/.env*\"", "secret a = file \"./.env\""] {
        within(&lab, &format!("{WORK}{hides}\ndeny write repository \"hooks\""), rules, script)
            .prints("started\n");
    }
    let same = format!("{WORK}deny write \"./config\", \"./link\" except \"./link/prod\"");
    lab.host("ln -s config link");
    within(&lab, &same, &same, "echo ran").prints("ran\n");
}

#[test]
fn a_ceilings_deny_on_addresses_holds_for_names_and_a_reload_stays_within() {
    needs_network!();
    let lab = Lab::new().networked();
    let (rules, fetch) = (
        format!("{WORK}allow connect \"api.test:80\" trusted\n"),
        format!("echo started; {}", get("api.test")),
    );
    within(&lab, &rules, &rules, &fetch).prints("started\nthe page\n");
    within(&lab, &format!("{rules}deny connect \"203.0.113.0/24\""), &rules, &fetch)
        .prints("started\n")
        .says("outer.aee:5");
    lab.try_host("aeepc check ../../policy.aee --within outer.aee").exits(0).says("aee::may_permit_more");
    lab.try_host("aeepc diff --strict outer.aee ../../policy.aee").exits(1);

    let _live = lab.live_with(WORK, &["--name", "box", "--within", "outer.aee"], "pause");
    lab.policy(&format!("{WORK}allow connect \"other.test:80\""));
    lab.try_host("aee-shim reload box").exits(1).says("not within");
    lab.policy(&rules);
    lab.host("aee-shim reload box");
}

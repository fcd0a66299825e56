//! `aeepc` as CI and people use it.

use serde_json::Value;

use crate::support::Lab;

const POLICY: &str = r#"aee 1
use std.agent  # the usual
use "./team/shared.aee"
deny read "./**/.env*"
  except "./**/.env.example"
  because "it holds keys"
allow connect "db.example:5432",
  "*.docs.example:443" trusted
expect deny read "~/.ssh/id_ed25519", "./a/.env"
expect allow write "./src/main.rs", repository"#;

fn project() -> Lab {
    Lab::new()
        .file("policy.aee", &format!("{POLICY}\n"))
        .file("team/shared.aee", "aee 1\nallow listen 3000\n")
}

#[test]
fn check_exits_0_1_or_2() {
    let lab = project()
        .file("bad.aee", "aee 1\nalow read \".\"\nallow read \"src\"\n")
        .file("warns.aee", "aee 1\nuse std.base except \"NOTHING\"\n");
    let lab = lab.file("fails.aee", "aee 1\nexpect allow read \".\"\n");
    assert_eq!(lab.try_host("aeepc check --strict policy.aee").exits(0).stderr, "");
    lab.try_host("aeepc check bad.aee").exits(1).prints("").says("aee::unknown_word").says("aee::bad_path");
    lab.try_host("aeepc check fails.aee policy.aee").exits(1).says("aee::expect_failed");
    lab.try_host("aeepc check warns.aee").exits(0).says("aee::no_effect");
    lab.try_host("aeepc check --strict warns.aee").exits(1);
    lab.try_host("aeepc check missing.aee bad.aee").exits(2).says("missing.aee").says("aee::bad_path");
    lab.try_host("aeepc check").exits(2);
    lab.try_host("aeepc build bad.aee -o out").exits(1);
    assert!(!lab.has("out"));

    let report: Value =
        serde_json::from_str(&lab.try_host("aeepc check --format json bad.aee").stdout).unwrap();
    let second = &report["diagnostics"][1];
    assert_eq!(
        (&report["ok"], &second["code"], &second["line"], &second["column"]),
        (&false.into(), &"aee::bad_path".into(), &3.into(), &12.into())
    );
}

#[test]
fn explain_prints_the_verdict_and_then_the_deciding_lines() {
    let lab = project();
    let explain = |request: &str| lab.host(&format!("aeepc explain policy.aee '{request}'"));
    assert_eq!(
        explain("read \"./a/../.env\""),
        "deny read \"./a/../.env\"\npolicy.aee:4: deny read \"./**/.env*\" ...\n  because it holds keys\n"
    );
    assert_eq!(explain("listen 3000"), "allow listen 3000\nteam/shared.aee:2: allow listen 3000\n");
    assert!(
        explain("connect \"docs.example:443\"").ends_with("add:\n  allow connect \"docs.example:443\"\n")
    );
    for (request, verdict) in [
        ("write \"./.env.example\"", "allow"),
        ("write \"./.git/hooks/pre-commit\"", "deny"),
        ("write \"./.git/index\"", "allow"),
        ("write \"./node_modules/a/.vscode/tasks.json\"", "allow"),
        (&format!("read \"{}/.env\"", lab.workspace().display()), "deny"),
        ("connect \"A.Docs.Example.:443\"", "allow"),
        ("connect \"db.example\"", "deny"),
        ("exec \"/nix/store/abc-coreutils/bin/echo\"", "allow"),
        ("syscall read", "allow"),
        ("syscall ioctl when { arg1 == 0x5413 }", "allow"),
        ("syscall ioctl when { arg1 == 0x5412 }", "deny"),
        ("env \"LC_ALL\"", "allow"),
        ("socket \"./a.sock\"", "deny"),
    ] {
        assert_eq!(explain(request).split_whitespace().next(), Some(verdict), "{request}");
    }
    lab.try_host("aeepc explain policy.aee 'raed \".\"'").exits(2).prints("").says("read \".\"");
    assert!(lab.host("aeepc show std.base; aeepc show @debug").ends_with("kcmp\n"));
}

#[test]
fn explain_and_expect_know_ask_and_only_the_gateway_can_hold_one() {
    let lab = Lab::new();
    lab.policy("ask connect \"db.example:5432\"\nexpect ask connect \"db.example:5432\"");
    lab.host("aeepc check --strict ../../policy.aee");
    assert!(
        lab.host("aeepc explain ../../policy.aee 'connect \"db.example:5432\"'").starts_with("ask connect")
    );
    lab.policy("ask connect \"db.example:5432\"\nexpect allow connect \"db.example:5432\"");
    lab.try_host("aeepc check ../../policy.aee").exits(1).says("waits for approval");
    for rule in ["read \".\"", "syscall ptrace", "listen 3000", "mcp \"s\" sampling"] {
        lab.policy(&format!("ask {rule}"));
        lab.try_host("aeepc check ../../policy.aee").exits(1).says("aee::unsupported");
    }
}

#[test]
fn a_build_is_the_same_bytes_from_any_place_and_however_the_file_was_saved() {
    let build = |text: &str, command: &str| {
        let lab = project().file("policy.aee", text);
        lab.host(&format!("{command} -o ~/out && cd ~/out && sha256sum *"))
    };
    let clean = build(&format!("{POLICY}\n"), "aeepc build policy.aee");
    let names: Vec<_> = clean.lines().filter_map(|line| line.split(' ').next_back()).collect();
    assert_eq!(
        names,
        [
            "gpu.json",
            "landlock.json",
            "network.json",
            "plan.json",
            "policy.cedar",
            "policy.cedarschema",
            "seccomp.bpf",
            "seccomp.txt"
        ]
    );
    assert_eq!(build(POLICY, "cd /; TZ=Asia/Tokyo aeepc build ~/project/team/../policy.aee"), clean);
    for saved in [
        POLICY.replace('\n', "\r\n"),
        format!("\u{feff}{POLICY}"),
        POLICY.replace("  ", "\t").replace("allow ", "allow\t"),
    ] {
        assert_eq!(build(&saved, "aeepc build policy.aee"), clean, "{saved:?}");
    }
}

#[test]
fn bad_input_gets_a_clear_error_and_the_command_never_starts() {
    let lab = Lab::new();
    let deep = format!("aee 1\nallow syscall read when {{ {} }}", "(!".repeat(1 << 18));
    let inputs: [(&[u8], &str); 9] = [
        ("aee 1\nuse std.base\nallow read “.”\n".as_bytes(), "aee::bad_quotes"),
        (b"aee 1\nuse std.base\ndeny raed \".\"\n", "deny read \".\""),
        (b"aee 1\nuse std.base\nuse \"./bad.aee\"\n", "aee::use_cycle"),
        (b"aee 2\nuse std.base\n", "aee::unknown_version"),
        (b"\x7fELF\x02\x01\0\0\xff\xfe", "aee::encoding"),
        (b"", "aee::missing_version"),
        (b"aee 1\nuse \"/dev/zero\"\n", "aee::unreadable_module"),
        (&vec![b'#'; (8 << 20) + 1], "aee::too_large"),
        (deep.as_bytes(), "aee::too_deep"),
    ];
    for (bytes, error) in inputs {
        lab.write("bad.aee", bytes).unwrap();
        assert!(lab.try_host("aeepc check bad.aee").exits(1).says(error).stderr.len() < 2000);
        lab.try_host("aee-shim run -p bad.aee -- echo ran").exits(125).prints("").says(error);
    }
    lab.try_host("aeepc check /dev/zero").exits(1).says("aee::too_large");
}

#[test]
fn open_channels_warn_and_exposure_lists_every_way_out() {
    let open = [
        r#"connect "forge.example:443""#,
        r#"connect udp "10.0.0.1:53""#,
        r#"http POST "https://chat.example/api/post""#,
        r#"http WEBSOCKET "https://chat.example/feed""#,
        r#"http GET "https://pages.example/**""#,
        r#"http GET "https://*.pages.example/guide""#,
        r#"git push "https://git.example/acme/app""#,
        r#"git push "https://hub.example/*/app" with key"#,
        r#"graphql mutation "https://api.example/graphql" with key"#,
    ];
    let narrow = [
        r#"connect "localhost:5432""#,
        r#"http GET "https://docs.example/guide/**""#,
        r#"http POST "https://api.example/jobs" with key"#,
        r#"git fetch "https://code.example/**""#,
        r#"git push "https://code.example/acme/*" with key"#,
        r#"graphql mutation "https://code.example/graphql" when { args.id == 1 }"#,
        r#"npm install "https://packages.example""#,
        "listen 3000",
    ];
    let lab = Lab::new();
    let report = |ending: &str, command: &str| {
        let rules: String =
            open.iter().chain(&narrow).map(|rule| format!("allow {rule} {ending}\n")).collect();
        lab.policy(&format!(
            "{rules}secret key = env \"ABSENT\"\nallow read \"~/notes\"\ndeny read \"~/notes/private\""
        ));
        lab.host(&format!("aeepc {command} ../../policy.aee"))
    };
    let json = |ending, command| {
        serde_json::from_str::<serde_json::Value>(&report(ending, &format!("{command} --format json")))
            .unwrap()
    };
    let warned = json("", "check")["diagnostics"]
        .as_array()
        .unwrap()
        .iter()
        .map(|found| format!("{} {}", found["code"], found["line"]))
        .collect::<Vec<_>>();
    assert_eq!(
        warned,
        (2..2 + open.len()).map(|line| format!("\"aee::open_channel\" {line}")).collect::<Vec<_>>()
    );
    report("trusted", "check --strict");

    let exposure = json("trusted", "exposure");
    let ways = exposure["channels"].as_array().unwrap();
    assert_eq!(
        ways.iter().map(|way| way["open"] == true).collect::<Vec<_>>(),
        [&open.map(|_| true)[..], &narrow.map(|_| false)].concat()
    );
    assert_eq!(
        [&exposure["readable"][0]["targets"][0], &exposure["hidden"][0]["targets"][0]],
        ["\"~/notes\"", "\"~/notes/private\""]
    );
    // Each rule that is offered is valid, and leaves nothing open.
    for line in ways
        .iter()
        .filter_map(|way| way["narrower"].as_str())
        .flat_map(str::lines)
        .filter(|line| line.starts_with("  allow"))
    {
        lab.policy(&format!("secret key = env \"A\"\nsecret NAME = env \"B\"\n{line}"));
        lab.host("aeepc check --strict ../../policy.aee");
    }
    assert!(report("", "exposure").contains("Open channels: 9."));
}

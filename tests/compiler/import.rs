//! `aeepc import`.

use crate::support::{Lab, Run};

/// Imports `text` to policy.aee, which must pass `check` and `fmt --check`, and give each request its verdict.
#[track_caller]
pub fn imported(lab: &Lab, tool: &str, text: &str, verdicts: &[(&str, &str)]) -> Run {
    imported_as(lab, tool, "source", text, verdicts)
}

/// Does as [`imported`], from a file at this path.
#[track_caller]
pub fn imported_as(lab: &Lab, tool: &str, file: &str, text: &str, verdicts: &[(&str, &str)]) -> Run {
    lab.write(file, text).unwrap();
    let run = lab.try_host(&format!("aeepc import --from {tool} {file} > policy.aee"));
    run.exits(0);
    let checked = lab.try_host("aeepc check policy.aee && aeepc fmt --check policy.aee");
    assert!(checked.status == 0 && !checked.stderr.contains("never_applies"), "{checked:#?}");
    for (verdict, request) in verdicts {
        assert_eq!(lab.verdict("policy.aee", request), *verdict, "{request} in {}", lab.read("policy.aee"));
    }
    run
}

#[test]
fn openshell_rules_are_carried_exactly_or_more_narrowly() {
    let text = r#"
version: 1
filesystem_policy: {read_only: [/srv/app/config], read_write: [/srv/app]}
network_policies:
  api:
    endpoints:
      - &rest
        host: api.example
        port: 443
        protocol: rest
        enforcement: enforce
        rules:
          - allow: {method: get, path: "/repos/**", query: {tag: {any: ["v1.*"]}}}
          - allow: {method: POST, path: "/v[12]/jobs"}
          - allow: {method: "*", path: "/open/**"}
        deny_rules:
          - {method: DELETE, path: "/open/a?"}
      - {<<: *rest, host: "*.mirror.example", quota: 5}
      - {host: 169.254.169.254, port: 80}
      - {host: db.example, ports: [5432, 5433]}
      - host: tools.example
        port: 443
        path: /mcp
        protocol: mcp
        rules: [{allow: {method: tools/call, tool: "read_*"}}]
      - host: graph.example
        port: 443
        protocol: graphql
        rules: [{allow: {operation_type: mutation, fields: [addStar]}}, {allow: {operation_type: query, operation_name: Me}}]
    binaries: [{path: "/**"}]
  "evil\nallow read \"/\"":
    endpoints: [{host: one.example, port: 443}, {host: "x.example:1\", \"two.example", port: 443}]
    binaries: [{path: /usr/bin/curl}, {path: "/opt/*/bin/java"}]
  nobody:
    endpoints:
      - {host: none.example, port: 443}
      - {host: api.example, port: 443, protocol: rest, access: full, deny_rules: [{method: PUT, path: "/open/**"}]}
    binaries: [{path: "/opt/**"}]
"#;
    let verdicts = [
        ("allow", "write \"/srv/app/data\""),
        ("deny", "write \"/srv/app/config/a\""),
        ("deny", "read \".\""),
        ("allow", "http GET \"https://api.example/repos/a?tag=v1.2\""),
        ("deny", "http GET \"https://api.example/repos/a?tag=v1.2.3\""),
        ("deny", "http GET \"https://api.example/repos?tag=v1.2\""),
        ("deny", "http POST \"https://api.example/v3/jobs\""),
        ("allow", "http DELETE \"https://a.mirror.example/open/b\""),
        ("deny", "http DELETE \"https://api.example/open/ab\""),
        ("deny", "http PUT \"https://api.example/open/b\""),
        ("deny", "connect \"169.254.169.254:80\""),
        ("allow", "connect \"db.example:5433\""),
        ("allow", "mcp \"https://tools.example/mcp\" tool \"read_file\""),
        ("deny", "mcp \"https://tools.example/mcp\" tool \"read_a.b\""),
        ("allow", "graphql mutation \"https://graph.example/graphql\" fields \"addStar\""),
        ("deny", "graphql query \"https://graph.example/graphql\" fields \"viewer\""),
        ("allow", "connect \"one.example:443\" by \"/usr/bin/curl\""),
        ("deny", "connect \"one.example:443\" by \"/usr/bin/wget\""),
        ("deny", "connect \"two.example:443\" by \"/usr/bin/curl\""),
        ("deny", "connect \"none.example:443\""),
    ];
    let lab = Lab::new();
    let run = imported(&lab, "openshell", text, &verdicts);
    run.says("source:14: not carried")
        .says("source:18: permits more: *.mirror.example")
        .says("permits more: `quota`")
        .says("/opt/*/bin/java");
    let clean = lab.read("policy.aee");
    imported(&lab, "openshell", &format!("\u{feff}{}", text.replace('\n', "\r\n")), &[]);
    assert_eq!(lab.read("policy.aee"), clean);
}

#[test]
fn a_websocket_that_openshell_lets_through_is_carried_or_named() {
    let text = r#"
preset: {name: chat}
network_policies:
  chat:
    endpoints:
      - host: gateway.example
        port: 443
        protocol: rest
        enforcement: enforce
        rules: [{allow: {method: GET, path: "/live/**"}}, {allow: {method: POST, path: "/**"}}]
        deny_rules: [{method: GET, path: /live/admin}]
      - {host: full.example, port: 443, protocol: rest, enforcement: enforce, access: full}
      - {host: files.example, port: 443, protocol: rest, enforcement: enforce, access: read-only}
      - host: frames.example
        port: 443
        protocol: websocket
        enforcement: enforce
        websocket_credential_rewrite: true
        rules:
          - allow: {method: GET, path: /a}
          - allow: {method: WEBSOCKET_TEXT, path: /a}
          - allow: {method: WEBSOCKET_TEXT, path: /b}
"#;
    let verdicts = [
        ("allow", r#"http WEBSOCKET "https://gateway.example/live/a""#),
        ("deny", r#"http WEBSOCKET "https://gateway.example/live/admin""#),
        ("deny", r#"http WEBSOCKET "https://gateway.example/other""#),
        ("allow", r#"http WEBSOCKET "https://full.example/a""#),
        ("allow", r#"http GET "https://files.example/a""#),
        ("deny", r#"http WEBSOCKET "https://files.example/a""#),
        ("allow", r#"http WEBSOCKET "https://frames.example/a""#),
    ];
    let run = imported(&Lab::new(), "openshell", text, &verdicts);
    run.says("source:13: not carried: WebSockets to https://files.example")
        .says("source:18: not carried: `websocket_credential_rewrite`: no credential")
        .says("source:22: permits more: a WebSocket may be opened");
    assert!(!run.stderr.contains("source:21"), "{run:#?}");
}

#[test]
fn fence_settings_get_what_they_extend() {
    let user = r#"{"filesystem": {"allowWrite": ["."], "denyRead": ["~/keys"]}, "network": {"allowLocalOutbound": true}}"#;
    let team = r#"{"extends": "@base", "network": {"deniedDomains": ["x.a.example"]},
        "filesystem": {"defaultDenyRead": true}, "quota": 1}"#;
    let lab = Lab::new().file("../.config/fence/fence.json", user).file("team/base.json", team);
    let own = r#"{"extends": "./team/base.json", "filesystem": {"defaultDenyRead": false, "allowRead": ["~/notes"]},
        "network": {"allowedDomains": ["*.a.example"], "allowLocalOutboundPorts": [5432]}}"#;
    let verdicts = [
        ("allow", r#"write "./a""#),
        ("allow", r#"read "~/notes""#),
        ("deny", r#"read "~/other""#),
        ("deny", r#"read "~/keys/id""#),
        ("allow", r#"connect "y.a.example:443""#),
        ("deny", r#"connect "x.a.example:443""#),
        ("allow", r#"connect "localhost:5432""#),
    ];
    imported(&lab, "fence", own, &verdicts).says("team/base.json:2: permits more: `quota`");

    let verdicts =
        [("allow", r#"write "./a""#), ("deny", r#"write "./a.pem""#), ("deny", r#"read "~/.ssh/id""#)];
    imported(&lab, "fence", r#"{"extends": "code"}"#, &verdicts).says("fence config show");
    lab.try_host("aee-shim run -p policy.aee -- sh -c 'echo made > new; cat new'").prints("made\n");
    imported(
        &lab,
        "fence",
        r#"{"extends": "other"}"#,
        &[("allow", r#"read "./a""#), ("deny", r#"write "./a""#)],
    )
    .says("the workspace is read-only");

    lab.write("broken.json", "{\n\n\"network\": []}").unwrap();
    for (base, error) in [
        ("./absent.json", "source:2: ./absent.json is missing"),
        ("./team", "source:2: ./team is missing, or is not a file"),
        ("./broken.json", "source:2: in ./broken.json:3: expected named fields"),
        ("./source", "`extends` goes in a circle"),
    ] {
        lab.write("source", format!("{{\n\"extends\": \"{base}\"}}")).unwrap();
        lab.try_host("aeepc import --from fence source").exits(1).prints("").says(error);
    }
}

#[test]
fn in_opensandbox_the_first_match_wins() {
    let targets =
        ["a.example", "b.a.example", "*.a.example", "*.example", "10.0.0.0/8", "10.1.0.0/16", "10.1.0.1"];
    let hosts = [
        ("a.example", [0, 3, 3]),
        ("b.a.example", [1, 2, 3]),
        ("c.a.example", [2, 3, 3]),
        ("10.1.0.1", [4, 5, 6]),
        ("10.2.0.1", [4; 3]),
        ("other.test", [9; 3]),
    ];
    let lab = Lab::new();
    for round in 0..24 {
        let order: Vec<_> = (0..7).map(|place| (place * (round % 6 + 1) + round) % 7).collect();
        let action = |target: usize| if ((round * 37 + 11) >> target) & 1 == 1 { "allow" } else { "deny" };
        let rules: Vec<_> = order
            .iter()
            .map(|at| serde_json::json!({ "action": action(*at), "target": targets[*at] }))
            .collect();
        let by_default = if round % 2 == 0 { "allow" } else { "deny" };
        let text = serde_json::json!({ "networkPolicy": { "defaultAction": by_default, "egress": rules } });
        let requests = hosts.map(|(host, matching)| {
            (
                order.iter().find(|at| matching.contains(at)).map_or(by_default, |at| action(*at)),
                format!("connect \"{host}:443\""),
            )
        });
        imported(
            &lab,
            "opensandbox",
            &text.to_string(),
            &requests.each_ref().map(|(verdict, request)| (*verdict, request.as_str())),
        );
    }
    imported(&lab, "opensandbox", "{}", &[("deny", "connect \"a.example:443\"")]).says("this allows nothing");
}

#[test]
fn srt_and_fence_settings_run() {
    let text = r#"{ // Comments and a last comma.
      "network": { "allowedDomains": ["*.a.example", "b.example:443"], "deniedDomains": ["x.a.example"] },
      "filesystem": { "denyRead": ["~/keys", "**/*.[kp]em"], "allowRead": ["~/keys/public", "."], "allowWrite": [".", "/srv/a?"], "denyWrite": ["config/**"], },
    }"#;
    let lab = Lab::new()
        .file("../keys/id", "key\n")
        .file("../keys/public", "public\n")
        .file("../notes", "notes\n")
        .file("a.pem", "pem\n");
    let verdicts = [
        ("allow", "connect \"y.a.example:22\""),
        ("deny", "connect \"x.a.example:443\""),
        ("deny", "connect \"b.example:22\""),
        ("deny", "write \"./config/a\""),
        ("deny", "write \"./a/.bashrc\""),
        ("deny", "write \"/srv/abc\""),
    ];
    imported(&lab, "srt", text, &verdicts).says("/srv/a? is left out").says("that `std.protect` guards");
    let run = lab.try_host(
        "aee-shim run -p policy.aee -- bash -c 'cat ~/notes ~/keys/{id,public} a.pem; echo made > new'",
    );
    assert_eq!((run.stdout.as_str(), lab.read("new").as_str()), ("notes\npublic\n", "made\n"), "{run:#?}");

    let nested =
        r#"{"filesystem": {"denyRead": ["~", "~/project/.env", "**/*.pem"], "allowRead": [".", "./sub"]}}"#;
    let verdicts = [
        ("allow", "read \"./a\""),
        ("deny", "read \"~/a\""),
        ("deny", "read \"./.env\""),
        ("deny", "read \"./sub/a.pem\""),
    ];
    imported(&lab, "srt", nested, &verdicts);

    let fence = text.replace("// Comments and a last comma.", "\"command\": { \"deny\": [\"git push\"] },");
    imported(
        &lab,
        "srt",
        &fence,
        &[("deny", "read \"~/keys/public\""), ("deny", "command \"git\" \"push\"")],
    );
}

#[test]
fn a_seccomp_profile_in_either_layout_holds_on_the_kernel() {
    let lab = Lab::new();
    let entries = [
        r#""name": "mkdir", "action": "SCMP_ACT_ERRNO", "args": []}, {"name": "mkdirat", "action": "SCMP_ACT_KILL""#,
        r#""names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO""#,
        r#""names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO", "includes": {"caps": ["CAP_SYS_ADMIN"]}"#,
    ];
    for (entry, made) in entries.into_iter().zip(["", "", "made\n"]) {
        let profile = format!(r#"{{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{{{entry}}}]}}"#);
        for text in [format!(r#"{{"ociVersion": "1.0.2", "linux": {{"seccomp": {profile}}}}}"#), profile] {
            imported(&lab, "seccomp", &text, &[]);
            let run = lab.try_host(
                "aee-shim run -p policy.aee -p std.agent -- sh -c 'echo started; mkdir /tmp/a && echo made'",
            );
            run.started().prints(made);
        }
    }
    let text = r#"{"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [{"names": ["socket", "unheard_of"], "action": "SCMP_ACT_ALLOW",
        "args": [{"index": 0, "value": 3, "op": "SCMP_CMP_LT"}, {"index": 1, "value": 15, "valueTwo": 1, "op": "SCMP_CMP_MASKED_EQ"}]}]}"#;
    let verdicts = [
        ("allow", "syscall socket when { arg0 == 2 && arg1 == 0x801 && arg2 == 0 }"),
        ("deny", "syscall socket when { arg0 == 2 && arg1 == 2 && arg2 == 0 }"),
        ("deny", "syscall read"),
    ];
    imported(&lab, "seccomp", text, &verdicts).says("unheard_of");
}

#[test]
fn a_manifest_gets_no_host_or_variable_that_it_does_not_name() {
    let text = r#"{"name": "notes", "permissions": ["mcp.ac.filesystem.read", "mcp.ac.network.client", "mcp.ac.clipboard.read"]}"#;
    let verdicts = [
        ("allow", "read \"./a\""),
        ("deny", "write \"./a\""),
        ("deny", "connect \"a.example\""),
        ("allow", "mcp \"notes\" tool \"x\""),
    ];
    imported(&Lab::new(), "agentbound", text, &verdicts)
        .says("mcp.ac.network.client")
        .says("mcp.ac.clipboard.read");
}

#[test]
fn a_malformed_file_gets_an_error_with_its_line() {
    let laughs: String = (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    let lab = Lab::new();
    for (tool, text, error) in [
        ("openshell", "version: 1\nnetwork_policies:\n  a: [\n", "source:4: this is not YAML"),
        ("openshell", "version: 1\n\nversion: 1\n", "source:3: `version` is given twice"),
        (
            "openshell",
            "network_policies:\n  a:\n    endpoints:\n      - host: a\n        port: https\n",
            "source:5: expected a port",
        ),
        ("openshell", &format!("a0: &a0 x\n{laughs}"), "more than 200000 values"),
        ("openshell", &"[".repeat(100_000), "source:1: "),
        ("srt", &"[".repeat(100_000), "source:1: "),
        (
            "srt",
            "{\n\"network\": {\n\"allowedDomains\": \"a\"}}",
            "source:3: `allowedDomains` must be a list",
        ),
        ("srt", "{\n\"network\": {}\n\"filesystem\": {}}", "source:2: this is not JSON"),
        ("srt", &" ".repeat((4 << 20) + 1), "larger than 4 MiB"),
        ("seccomp", "{\n\"defaultAction\": \"ALLOW\"}", "source:2: `ALLOW` is not a seccomp action"),
        ("seccomp", "{\"network\": {}}", "source:1: `defaultAction` is missing"),
        (
            "opensandbox",
            "{\"egress\": [\n{\"action\": \"deny\", \"target\": \"a.*.example\"}]}",
            "source:2: `a.*.example`",
        ),
        ("agentbound", "{\0\"\0", "source:1: the file is not UTF-8"),
        ("srt", "{\"sandbox\": {}}", "give --from claude"),
        ("claude", "{\"network\": {}}", "give --from srt"),
        ("claude", "{\"permissions\": {\n\"deny\": \"Bash\"}}", "source:2: `deny` must be a list"),
        ("codex", "a = 1\na = 2", "source:2: this is not TOML"),
        ("codex", &format!("a = {}", "[".repeat(100_000)), "source:1: "),
        ("codex", "\nsandbox_mode = \"workspace_write\"", "source:2: `workspace_write` is not read-only"),
        ("codex", "profile = \"a\"", "source:1: there is no [profiles.a]"),
        ("codex", "default_permissions = \"a\"", "source:1: there is no permission profile `a`"),
        (
            "codex",
            "default_permissions = \"a\"\npermissions.a.extends = \"a\"",
            "source:2: `extends` goes in a circle",
        ),
        (
            "codex",
            "default_permissions = \"a\"\npermissions.a.filesystem.src = \"read\"",
            "source:2: `src` must start",
        ),
        ("agentbound", "", "source:1: the file is empty"),
    ] {
        lab.write("source", text).unwrap();
        lab.try_host(&format!("aeepc import --from {tool} source")).exits(1).prints("").says(error);
    }
    lab.try_host("aeepc import --from srt absent").exits(2);
}

#[test]
fn real_files_import_and_the_nemoclaw_default_shows_its_open_channels() {
    let Some(samples) = std::env::var_os("AEE_SAMPLES") else {
        return aee_lab::skipped("AEE_SAMPLES is not set");
    };
    let (lab, mut count) = (Lab::new(), 0);
    for tool in ["openshell", "seccomp", "srt", "agentbound"] {
        for file in std::fs::read_dir(std::path::Path::new(&samples).join(tool)).unwrap().flatten() {
            let run = imported(&lab, tool, &std::fs::read_to_string(file.path()).unwrap(), &[]);
            assert!(!run.stderr.contains("is not known") && !run.stderr.contains("cannot be"), "{run:#?}");
            let base = if lab.read("policy.aee").contains("use std.base") { "" } else { "-p std.agent" };
            lab.try_host(&format!("aee-shim run -p policy.aee {base} -- echo ran")).prints("ran\n");
            if file.file_name() == "nemoclaw-openclaw-sandbox.yaml" {
                let checked = lab.try_host("aeepc check policy.aee");
                for host in [
                    "github.com:443",
                    "api.github.com:443",
                    "https://discord.com/",
                    "https://api.telegram.org/",
                ] {
                    checked.says(&format!("can be sent to {host}"));
                }
            }
            count += 1;
        }
    }
    assert!(count >= 11);
}

//! Tests what policies mean, mostly through `expect` lines that the reference evaluator must pass.

#![cfg(test)]

use aee_lang::{Checked, Code, Evaluator, File, Files, Kind, Limit, Places, Policy};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

/// Serves any path, with the rules that this function returns for it.
struct GeneratedFiles(fn(&str) -> String);

impl Files for GeneratedFiles {
    fn read(&mut self, _: &str, _: &str, path: &str) -> std::io::Result<File> {
        Ok(File { id: path.into(), name: path.into(), bytes: format!("aee 1\n{}", self.0(path)).into() })
    }
}

fn load(rules: &str, files: fn(&str) -> String) -> Checked {
    aee_lang::load(
        vec![File { id: String::new(), name: "p".into(), bytes: format!("aee 1\n{rules}").into() }],
        &mut GeneratedFiles(files),
    )
}

fn evaluator(policy: &Policy) -> Evaluator<'_> {
    let (workspace, home) = ("/w".into(), "/h".into());
    Evaluator::new(
        policy,
        Places { programs: None, workspace, home, repository: Vec::new(), variables: Default::default() },
    )
}

/// Asserts that the policy has no diagnostics, and that each of its `expect` lines holds.
#[track_caller]
fn assert_expects_with(rules: &str, files: fn(&str) -> String) {
    let Checked { policy, diagnostics } = load(rules, files);
    assert_eq!(diagnostics, []);
    let variables = [("AGENT".to_owned(), "/run/agent".to_owned())].into();
    let places = Places {
        programs: None,
        workspace: "/home/u/w*".into(),
        home: "/home/u".into(),
        repository: vec!["/home/u/w*/.git".into()],
        variables,
    };
    let evaluator = Evaluator::new(&policy, places);
    assert!(!policy.expects.is_empty());
    for (expect, request) in
        policy.expects.iter().flat_map(|expect| expect.requests.iter().map(move |request| (expect, request)))
    {
        let decision = evaluator.decide(request);
        assert_eq!(
            (decision.verdict(), decision.varies),
            (expect.effect.verdict(expect.asks), false),
            "{request}"
        );
    }
}

#[track_caller]
fn assert_expects(rules: &str) {
    assert_expects_with(rules, |_| String::new());
}

#[test]
fn deny_beats_ask_and_ask_beats_allow() {
    assert_expects(
        r#"allow http ANY "https://a.example/**"
ask http POST "https://a.example/admin/**"
deny http POST "https://a.example/admin/keys"
ask connect "db.example:5432"
ask git push "https://forge.example/acme/app" refs "refs/heads/main"
allow git push "https://forge.example/acme/app"
ask mcp "files" tool "write" when { args.size > 10 }
allow mcp "files" tool "*"
expect allow http GET "https://a.example/admin/users"
expect ask http POST "https://a.example/admin/users", "https://a.example/ADMIN/users"
expect deny http POST "https://a.example/admin/keys"
expect ask connect "db.example:5432"
expect deny connect "db.example:5433"
expect ask git push "https://forge.example/acme/app" refs "refs/heads/main"
expect allow git push "https://forge.example/acme/app" refs "refs/heads/other"
expect ask mcp "files" tool "write" when { args.size == 11 }
expect ask mcp "files" tool "write" when { args.size == "mistyped" }
expect allow mcp "files" tool "write" when { args.size == 1 }"#,
    );
}

#[test]
fn gpus() {
    const A: &str = "\"GPU-0a1b2c3d-0000-1111-2222-333344445555\"";
    assert_expects("expect deny gpu all\nexpect deny write \"/dev/nvidiactl\", \"/proc\"");
    assert_expects(
        "allow gpu 0, 2\nexpect allow gpu 0, 2\nexpect deny gpu 1\nexpect allow write \"/dev/nvidiactl\"\nexpect deny read \"/dev/nvidia1\"",
    );
    assert_expects(&format!("allow gpu all except 1\ndeny gpu {}\nexpect deny gpu 1, {A}", A.to_uppercase()));
    assert_expects("allow gpu 0\nuse std.gpu except \"/proc\"\nexpect deny write \"/proc\"");
    assert_expects_with("use \"all\" except gpu 3\nexpect allow gpu 0\nexpect deny gpu 3", |_| {
        "allow gpu all".into()
    });

    // Only the host knows whether that UUID is GPU 0.
    let Checked { policy, .. } = load(&format!("allow gpu 0\nexpect allow gpu {A}, all"), |_| String::new());
    let evaluator = evaluator(&policy);
    assert!(policy.expects[0].requests.iter().all(|request| evaluator.decide(request).varies));
}

#[test]
fn quantities() {
    let read = |text: &str| load(&format!("limit {text}"), |_| String::new());
    for (text, expected) in [
        ("memory 4GiB", Limit::Memory(4 << 30)),
        ("memory 1.5gib", Limit::Memory(3 << 29)),
        ("memory 500MB", Limit::Memory(500_000_000)),
        ("memory 2097152B", Limit::Memory(2 << 20)),
        ("gpu memory 8GiB", Limit::GpuMemory(8 << 30)),
        ("cpu 1.5", Limit::Cpu(1500)),
        ("cpu .07", Limit::Cpu(70)),
        ("processes 512", Limit::Processes(512)),
        ("gpu compute 50%", Limit::GpuCompute(50)),
        ("tokens 5", Limit::Tokens { count: 5, cached_percent: 100 }),
        ("tokens 5 cached 0%", Limit::Tokens { count: 5, cached_percent: 0 }),
    ] {
        assert!(matches!(read(text).policy.rules[0].kind, Kind::Limit(limit) if limit == expected), "{text}");
    }
    let wrong = "memory 4G|memory 4Gi|memory 4096|memory 0GiB|memory -1GiB|memory 1e3MiB|memory 99999999999999999999TiB|memory 4 GiB|\
                 cpu 1,5|memory 1,5GiB|processes 1,024|cpu 0|cpu inf|cpu 1e2|cpu 50%|processes 0|processes 1.5|processes 99999999999|gpu compute 0%|gpu compute 101%|gpu compute 50|\
                 tokens 5 cached 101%|tokens 5 cached 10|tokens 5 cached 0.5%";
    for text in wrong.split('|') {
        assert_eq!(
            read(text).diagnostics.iter().map(|diagnostic| diagnostic.code).collect::<Vec<_>>(),
            [Code::BadQuantity],
            "{text}"
        );
    }
}

#[test]
fn paths() {
    assert_expects(
        r#"allow write "./a/*/c", "./b/**/d", "./lit\*", "./q[x]"
        expect allow read, write "./a/.b/c/under", "./b/d", "./b/1/2/d", "./lit\*", "./q[x]", "~/w\*/b/d"
        expect deny read "./a/c", "./a/1/2/c", "./a/b/cc", "./lit1", "./qx", "~/wx/b/d", "./b/d/../e", "."
        expect deny exec "./b/d"
        expect deny socket "./b/d""#,
    );
}

#[test]
fn actions_include_and_deny_each_other() {
    assert_expects(
        r#"deny read "./r"
        deny write "./w"
        deny exec "./x"
        allow write, exec "."
        allow socket "./r/sock", env "AGENT"
        expect deny read, write, exec "./r"
        expect allow read, exec "./w"
        expect allow read, write "./x"
        expect deny write "./w/a"
        expect deny exec "./x/a"
        expect allow socket "./r/sock", "/run/agent"
        expect allow env "AGENT"
        expect deny read "/run/agent""#,
    );
}

#[test]
fn an_exception_subtracts_from_its_own_rule_only() {
    assert_expects(
        r#"allow write "." except "./a", "./b"
        allow read "./a"
        deny read "./**/.env*" except "./**/.env.example", "./b/.env"
        expect allow read "./a/file", "./x/.env.example"
        expect deny write "./a/file"
        expect deny read "./b/.env", "./x/.env.local""#,
    );
}

#[test]
fn a_private_directory_hides_the_grants_above_it() {
    assert_expects(
        r#"use std.agent
        allow read "/", "~/.config/tool"
        expect allow read "/opt/x", "./file", "~/.config/tool/x"
        expect deny read "/dev/kmsg", "~/.ssh/id", "/tmp/hosts-file"
        expect deny write "./.git/config", "./a/.git/hooks/x", "./.git/modules/a/b/config", "./a/.envrc"
        expect allow write repository, "./.git/refs/heads/config", "./.git/modules/a/refs/heads/hooks", "./node_modules/a/.envrc""#,
    );
}

#[test]
fn a_part_left_out_means_every_value() {
    let rules = "allow connect \"a.test:*\", \"b.test:1-9\", \"b.test:10-65535\", \"c.test:443\"\nallow syscall read, ioctl\ndeny syscall ioctl when { arg1 == 1 }\n";
    assert_expects(&format!(
        "{rules}expect allow connect \"a.test\", \"b.test\"\nexpect deny connect \"d.test\", \"c.test:1-442\"\nexpect allow syscall read"
    ));
    let Checked { policy, .. } =
        load(&format!("{rules}expect deny connect \"c.test\"\nexpect deny syscall ioctl"), |_| String::new());
    let evaluator = evaluator(&policy);
    assert_eq!(
        policy.expects.iter().map(|expect| evaluator.decide(&expect.requests[0]).varies).collect::<Vec<_>>(),
        [true, true]
    );
}

#[test]
fn no_word_is_reserved_and_statements_continue() {
    assert_expects(
        "allow syscall read, listen,\n  socket # why\n\n  # more\n  when {\n arg0 == 1 ||\n (arg0 & 0xf0) == 0x20 }\n because \"a # b\"\n\
         expect allow syscall listen, read when { arg0 == 0x21 }\nexpect deny syscall socket when { arg0 == 2 }",
    );
}

#[test]
fn use_except_reaches_every_kind_of_rule_through_nested_modules() {
    let rules = r#"use "outer" except "./a", "TOKEN", "b.test", 3001, ptrace
        expect deny read "./a"
        expect allow read "./b", "/opt/file"
        expect deny env "TOKEN"
        expect allow env "OTHER"
        expect deny connect "b.test"
        expect allow connect "a.test:1"
        expect deny listen 3001
        expect allow listen 3000
        expect deny syscall ptrace
        expect allow syscall kcmp"#;
    assert_expects_with(rules, |path| {
        match path {
        "outer" => "use \"inner\"".into(),
        _ => "allow read \"/\"\nallow env \"*\"\nallow connect \"*.test:1\"\nallow listen 3000-3001\nallow syscall @debug".into(),
    }
    });
}

#[test]
fn imports_stay_bounded() {
    fn next(path: &str) -> usize {
        path.parse::<usize>().unwrap() + 1
    }
    let diamond = load("use \"0\"", |path| {
        if next(path) < 60 {
            format!("use \"{0}\"\nuse \"{0}\"", next(path))
        } else {
            "allow listen 1".into()
        }
    });
    assert_eq!((diamond.policy.rules.len(), diamond.diagnostics.len()), (1, 0));

    let endless = load("use \"0\"", |path| format!("use \"{}\"", next(path)));
    assert_eq!(endless.diagnostics[0].code, Code::TooDeep);

    let doubling = |path: &str| {
        if next(path) < 60 {
            format!("use \"{0}\" except 1\nuse \"{0}\" except 2", next(path))
        } else {
            String::new()
        }
    };
    assert_eq!(load("use \"0\"", doubling).diagnostics[0].code, Code::TooLarge);
}

#[test]
fn lengths_of_time() {
    for (text, milliseconds) in
        [("250ms", 250), ("90s", 90_000), ("1.5m", 90_000), ("1h30m", 5_400_000), ("2d", 172_800_000)]
    {
        let Checked { policy, .. } = load(&format!("limit time {text}"), |_| String::new());
        assert!(
            matches!(policy.rules[0].kind, Kind::Limit(Limit::Time(time)) if time.as_millis() == milliseconds),
            "{text}"
        );
    }
    for text in ["0s", "5", "h", "-1s", "1e9d", "5min", "1h30", "NaNs"] {
        assert_eq!(
            load(&format!("limit time {text}"), |_| String::new()).diagnostics[0].code,
            Code::BadDuration,
            "{text}"
        );
    }
}

#[test]
fn std_base_has_no_deny_and_no_limit() {
    let Checked { policy, diagnostics } = load("use std.base", |_| String::new());
    assert!(diagnostics.is_empty() && policy.rules.len() > 5);
    assert!(
        policy
            .rules
            .iter()
            .all(|rule| rule.effect == aee_lang::Effect::Allow && !matches!(rule.kind, Kind::Limit(_)))
    );
}

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_text_gives_diagnostics_that_point_into_it(words in proptest::collection::vec(prop_oneof![
        9 => proptest::sample::select(&[
            "allow", "deny", "expect", "use", "read", "syscall", "connect", "limit", "time", "except", "when", "repository", "env", "{", "}",
            "(", ")", "!", "&", "==", "&&", ",", "\n", "\r", "arg0", "0x", "1", "\"", "\"./é\"", "\"[::1]:\"", "\"\\", "“", "#",
        ][..]).prop_map(str::to_owned),
        1 => any::<char>().prop_map(String::from),
    ], 0..24)) {
        let Checked { policy, diagnostics } = load(&words.join(" "), |_| String::new());
        for diagnostic in diagnostics {
            prop_assert!(policy.sources[diagnostic.source].text.get(diagnostic.span.clone()).is_some() && !diagnostic.help.is_empty(), "{:?}", diagnostic);
        }
    }
}

/// Returns the codes of the diagnostics for these rules, in a policy that declares the secrets `a` and `b`.
fn codes(rules: &str) -> Vec<Code> {
    let secrets = "secret a = env \"A\"\nsecret b = env \"B\"\n";
    load(&format!("{secrets}{rules}"), |_| String::new())
        .diagnostics
        .iter()
        .map(|diagnostic| diagnostic.code)
        .collect()
}

#[test]
fn inspected_rules() {
    assert_expects(
        r#"allow git fetch "https://forge.example/acme/*.git"
        allow git push "https://Forge.example.:443/acme/app" refs "refs/heads/**" except "refs/heads/main"
        allow http GET, HEAD "https://*.docs.example/guide/**" by "/usr/bin/curl"
        allow graphql mutation "https://api.example/graphql" fields "create*" when { args.input.id == "R_1" }
        allow pip install "https://index.example/simple/" packages "Demo_Lib*"
        allow npm install "https://packages.example" packages "*"
        deny npm install "https://packages.example/" packages "@evil/*"
        expect allow git fetch, push "https://forge.example/acme/app.git" refs "refs/heads/a/b"
        expect deny git push "https://forge.example/acme/app" refs "refs/heads/main", "refs/heads/MAIN", "refs/tags/v1"
        expect deny git push "https://forge.example/acme/other"
        expect deny git fetch "https://forge.example/acme/a/b", "http://forge.example/acme/app"
        expect deny connect "forge.example:443"
        expect deny http ANY "https://forge.example/acme/app", "https://docs.example/guide", "https://a.docs.example/guide/../b"
        expect allow http GET "https://a.docs.example/guide?q=1" by "curl"
        expect deny http GET "https://a.docs.example/guide" by "/usr/bin/wget"
        expect allow graphql mutation "https://api.example/graphql" fields "createIssue" when { args.input.id == "R_1" }
        expect deny graphql mutation "https://api.example/graphql" fields "createIssue" when { args.input.id == 1 }
        expect deny graphql query "https://api.example/graphql"
        expect allow pip install "https://index.example/simple" packages "demo.-lib2"
        expect allow npm install "https://packages.example" packages "@acme/tool"
        expect deny npm install "https://packages.example" packages "@evil/tool""#,
    );
    assert_expects(
        r#"allow connect "forge.example:443"
        deny http POST "https://forge.example/acme/**"
        expect allow http ANY "https://forge.example/other"
        expect allow git push "https://forge.example/other/app"
        expect deny git fetch "https://forge.example/acme/app""#,
    );
    assert_expects_with(
        r#"use "team" except "https://a.example/private/**", "b.example"
        expect allow http GET "https://a.example/public"
        expect deny http GET "https://a.example/private/a", "https://b.example/public""#,
        |_| r#"allow http GET "https://a.example/**", "https://b.example/**""#.into(),
    );
}

#[test]
fn a_part_left_out_of_an_inspected_request_means_every_value() {
    for (rule, request) in [
        (r#"git push "https://a.example/b" refs "refs/heads/c""#, r#"git push "https://a.example/b""#),
        (r#"http GET "https://a.example/b" by "curl""#, r#"http GET "https://a.example/b""#),
        (r#"connect "a.example:1" by "curl""#, r#"connect "a.example:1""#),
        (
            r#"graphql query "https://a.example/b" when { args.c == 1 }"#,
            r#"graphql query "https://a.example/b" fields "d""#,
        ),
        (
            r#"npm install "https://a.example" locked "./b.json""#,
            r#"npm install "https://a.example" packages "c""#,
        ),
    ] {
        let policy = load(&format!("allow {rule}\nexpect deny {request}"), |_| String::new()).policy;
        assert!(evaluator(&policy).decide(&policy.expects[0].requests[0]).varies, "{request}");
    }
}

#[test]
fn rules_clash_where_one_request_could_get_two_secrets() {
    for (clashes, one, other) in [
        (true, r#"http GET "https://a.example/*/c""#, r#"http ANY "https://*.example/b/**""#),
        (true, r#"git push "https://a.example/b/c""#, r#"http POST "https://a.example/b/c.git/**""#),
        (
            true,
            r#"git push "https://a.example/b/*" refs "refs/heads/*""#,
            r#"git push "https://a.example/b/c" refs "refs/*/d""#,
        ),
        (false, r#"git push "https://a.example/b/c""#, r#"git fetch "https://a.example/b/c""#),
        (
            false,
            r#"git push "https://a.example/b/c" refs "refs/heads/*""#,
            r#"git push "https://a.example/b/c" refs "refs/tags/*""#,
        ),
        (false, r#"http GET "https://a.example/b/**""#, r#"http POST "https://a.example/b/**""#),
        (
            false,
            r#"http GET "https://a.example/b/**" except "https://a.example/b/c/**""#,
            r#"http GET "https://a.example/b/c/*""#,
        ),
        (false, r#"http GET "https://a.example/b/x*""#, r#"http GET "https://a.example/b/y*""#),
    ] {
        let reported = codes(&format!("allow {one} with a\nallow {other} with b"));
        assert_eq!(reported.contains(&Code::Conflict), clashes, "{one} and {other}");
        assert!(!codes(&format!("allow {one} with a\nallow {other} with a")).contains(&Code::Conflict));
    }
    assert_eq!(codes("secret a = env \"C\"\nset env \"B\" = \"1\""), [Code::Conflict; 2]);
}

#[test]
fn a_model_has_at_most_one_route() {
    let clashes = |second: &str| {
        let first = "allow model \"https://m.example\"\nroute model \"large-*\" to \"http://localhost:1\"";
        codes(&format!("{first}\nroute model {second} to \"http://localhost:2\"")).contains(&Code::Conflict)
    };
    assert_eq!([clashes("\"*-2\""), clashes("\"small-*\"")], [true, false]);
}

#[test]
fn a_rule_is_shadowed_only_if_a_layer_above_allows_all_of_it() {
    let fetch = r#"git fetch "https://a.example/b/c""#;
    for (shadowed, wide, narrow) in [
        (true, r#"connect "*.example:1-999""#, fetch),
        (true, r#"http GET, POST "https://a.example/b/**""#, fetch),
        (true, r#"http POST "https://a.example/*" with a"#, r#"graphql query "https://a.example/b" with a"#),
        (false, r#"connect "a.example:443""#, r#"git fetch "https://a.example/b/c" with a"#),
        (false, r#"connect "a.example:443" by "ssh""#, fetch),
        (false, r#"connect "a.example:22""#, fetch),
        (false, r#"http GET "https://a.example/**""#, fetch),
        (false, r#"http ANY "https://a.example/**" except "https://a.example/b/c.git/**""#, fetch),
    ] {
        assert_eq!(codes(&format!("allow {wide}\nallow {narrow}")) == [Code::Shadowed], shadowed, "{wide}");
    }
}

#[test]
fn a_git_deny_that_would_miss_what_it_is_meant_for_is_reported() {
    let app = "allow git push \"https://a.example/acme/app\"\ndeny git push \"https://a.example/acme";
    assert_eq!(codes(&format!("{app}\"")), []);
    assert_eq!(codes(&format!("{app}*\"")), [Code::NoEffect]);
    assert_eq!(codes(&format!("{app}/*\" when {{ ref == \"main\" }}")), [Code::BadName]);
    assert_eq!(codes(&format!("{app}/*\" when {{ ref like \"*/main\" }}")), []);
}

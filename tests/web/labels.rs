//! Labels and the network: requests as sources, and what a label cuts.

use aee_lang::{LabelEvaluator, Labels, Source};
use proptest::collection::vec;
use proptest::sample::{select, subsequence};
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;

use super::{KEY, web};
use crate::support::{Lab, Live, Run, WORK, checked, needs_network, needs_root, scaled};

const NAMED: &[&str] = &["--name", "box"];
const PRIVATE: &str = "label private on read \"./customers\"\n";

#[test]
fn a_request_gives_its_label_before_it_is_sent_and_the_reply_says_so() {
    let web = web!();
    let rules = r#"allow http ANY "https://echo.test/**"
label deploying on http POST "https://echo.test/deploy" when { body.stage == "live" }
deny http GET "https://echo.test/packages" after deploying
deny http POST "https://echo.test/deploy/self" after deploying"#;
    let post = |path: &str, stage: &str| {
        format!("-H Content-Type:application/json -d '{{\"stage\":\"{stage}\"}}' https://echo.test/{path}")
    };
    let install = "https://echo.test/packages/a";
    web.expect(
        rules,
        &[
            (200, install),
            (200, &post("deploy", "test")),
            (200, install),
            (200, &post("deploy/x", "live")),
            (403, install),
        ],
    );
    web.expect(rules, &[(403, &post("deploy/self", "live")), (403, install)]);
    let run = web.run(rules, &format!("curl -si {}; curl -s {install}", post("deploy", "live")));
    run.shows("aee-label: gained the label deploying by http POST \"https://echo.test/deploy\" (policy.aee:5); from now on: deny http GET")
        .shows("by policy.aee:6 after deploying");
}

#[test]
fn a_source_on_a_host_that_connect_allows_is_seen() {
    let web = web!();
    let rules = "allow connect \"echo.test:443\", \"chat.test:443\"\nlabel web on http GET \"https://echo.test/page\"\n\
                 deny http POST \"https://chat.test/**\" after web";
    let post = "-d x https://chat.test/a";
    web.expect(
        rules,
        &[(200, "https://echo.test/other"), (200, post), (200, "https://echo.test/page"), (403, post)],
    );
}

#[test]
fn a_fetch_of_a_private_repository_closes_the_push_to_a_public_one() {
    let web = web!().with_forge();
    let rules = format!(
        "{KEY}allow git fetch, push \"https://forge.test/acme/*\" with key\nlabel private on git fetch \"https://forge.test/acme/other\"\n\
         deny git push \"https://forge.test/acme/app\" after private"
    );
    let push = |branch: &str| format!("git push -q origin HEAD:refs/heads/{branch}; echo $?");
    let script = format!(
        "git fetch -q; {}; git ls-remote https://forge.test/acme/other | wc -l; {}",
        push("one"),
        push("two")
    );
    web.run(&rules, &script).prints("0\n2\n128\n");
    assert_eq!(web.refs("acme/app"), "heads/main first\nheads/one first\n");
}

/// Opens a socket to each target, takes one step, and tries those sockets and new ones.
const CLIENT: &str = r#"
import socket, sys
def dial(target):
    host, port, *udp = target.split(":")
    link = socket.socket(type=socket.SOCK_DGRAM if udp else socket.SOCK_STREAM)
    link.settimeout(0.5 if udp else 20)
    try: link.connect((host, int(port)))
    except OSError: pass
    return link
def echoes(link):
    try: return "+" if link.send(b"\0") and link.recv(1) else "-"
    except OSError: return "-"
step, *targets = sys.argv[1:]
kept = [dial(target) for target in targets]
print("".join(map(echoes, kept)), echoes(dial(step)) if ":" in step else open(step).read())
print("".join(map(echoes, kept)), "".join(echoes(dial(target)) for target in targets))
"#;

fn a_label_cuts_open_connections(lab: Lab) {
    let lab = lab.file("client.py", CLIENT).file("customers", "names").file("notes", "notes");
    let rules = format!(
        r#"{WORK}{PRIVATE}label private on connect "10.9.0.10:7000"
allow connect "kept.test:7000", "gone.test:7000", "private.test:7000", "203.0.113.11:7000", "10.9.0.10:7000"
allow connect udp "203.0.113.11:7000"
deny connect "gone.test:7000", "203.0.113.11:7000" after private
deny connect udp "203.0.113.11:7000" after private"#
    );
    for (step, expected) in [
        ("notes", "++++ notes\n++++ ++++\n"),
        ("customers", "++++ names\n+--- +---\n"),
        ("10.9.0.10:7000", "++++ +\n+--- +---\n"),
        ("private.test:7000", "++++ +\n+--- +---\n"),
    ] {
        let targets = "kept.test:7000 gone.test:7000 203.0.113.11:7000 203.0.113.11:7000:udp";
        lab.shell(&rules, &format!("python3 client.py {step} {targets}")).prints(expected);
    }
}

#[test]
fn open_connections_are_cut_before_the_source_is_delivered() {
    needs_network!();
    a_label_cuts_open_connections(Lab::new().networked());
}

#[test]
fn the_ebpf_maps_are_swapped_before_the_source_is_delivered() {
    needs_network!();
    needs_root!();
    if !crate::support::is_landlock_only() {
        a_label_cuts_open_connections(Lab::direct());
    }
}

#[test]
fn an_upload_under_way_is_cut_even_if_it_was_approved_for_once() {
    let web = web!();
    web.write("customers", "names").unwrap();
    let script = r#"python3 -c '
import http.client, time
link = http.client.HTTPSConnection("echo.test")
def body():
    yield b"first " * 9999
    input(); yield open("customers", "rb").read()
try: link.request("POST", "/up", body()); print(link.getresponse().status)
except OSError: print("cut")'"#;
    let allow = "allow http POST \"https://echo.test/up\"\n";
    let deny = "deny http POST \"https://echo.test/**\" after private\n";
    for (rules, expected) in
        [(allow.to_owned(), "200\n"), (format!("{allow}{deny}"), "cut\n"), (deny.to_owned(), "cut\n")]
    {
        let mut live =
            Live::start(&mut web.shim(&format!("{PRIVATE}{rules}"), &["--name", "box", "--ask"], script));
        if !rules.contains(allow) {
            web.waiting();
            web.host("aee-shim approve box 1");
        }
        crate::support::eventually("the request is sent", || {
            web.host("aee-shim log box --format json").contains("\"action_id\":1")
        });
        live.go();
        live.finish().prints(expected);
        let sizes =
            Vec::from_iter(web.take_requests().iter().map(|request| request["size"].as_u64().unwrap()));
        assert_eq!(sizes.contains(&(6 * 9999 + 5)), expected == "200\n");
    }
}

#[test]
fn an_ask_begins_with_its_label_and_a_rejected_request_gives_none() {
    let web = web!();
    let rules = r#"allow http ANY "https://echo.test/**"
ask http GET "https://echo.test/secret"
label private on http GET "https://echo.test/secret"
ask http POST "https://echo.test/**" after private"#;
    let get = "curl -so /dev/null -w '%{http_code} ' https://echo.test/secret";
    let post = "curl -so /dev/null -w '%{http_code} ' -d x https://echo.test/a";
    let mut live = Live::start(&mut web.shim(rules, NAMED, &format!("{get}; {post}; {get}; {post}")));
    for (answer, id, method) in [("reject", 1, "GET"), ("approve", 2, "GET"), ("reject", 3, "POST")] {
        assert!(web.waiting()["request"].as_str().unwrap().contains(method));
        web.host(&format!("aee-shim {answer} box {id}"));
    }
    live.finish().prints("403 200 200 403 ");
}

#[test]
fn a_port_closes_with_the_label() {
    needs_network!();
    let lab = Lab::new().networked().file("www/page", "inside\n").file("customers", "names\n");
    let rules = format!("{WORK}{PRIVATE}allow listen 3000\ndeny listen 3000 after private");
    let script = format!("{}; pause; cat customers; read -r _", crate::support::serve(3000, "127.0.0.1"));
    let mut live = lab.live_with(&rules, NAMED, &script);
    let fetch = "curl -s --max-time 3 localhost:3000/page";
    lab.try_host(fetch).prints("inside\n");
    live.go();
    assert_eq!(live.line(), "names\n");
    lab.try_host(fetch).prints("");
}

#[test]
fn a_tool_of_a_server_on_stdio_gives_a_label() {
    let server = "import json, sys\nfor line in sys.stdin: print(json.dumps({'jsonrpc': '2.0', 'id': json.loads(line)['id'], 'result': {'content': []}}), flush=True)";
    let lab = Lab::new().file("server.py", server);
    let call = |id, name| {
        format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"tools/call","params":{{"name":"{name}"}}}}"#)
    };
    lab.write("../calls", [call(1, "send"), call(2, "read"), call(3, "send"), String::new()].join("\n"))
        .unwrap();
    let denied = |more: &str| {
        lab.policy(&format!(
            "{WORK}allow mcp \"s\" tool \"*\"\nlabel mail on mcp \"s\" tool \"read\"\n{more}"
        ));
        let Run { stdout, .. } =
            lab.try_host("aee-shim mcp --server s -p ../../policy.aee -- python3 server.py < ../calls");
        let replies = Vec::from_iter(
            stdout.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()),
        );
        assert_eq!(replies.len(), 3, "{stdout}");
        Vec::from_iter(
            replies.iter().filter(|reply| reply.get("error").is_some()).map(|reply| reply["id"].clone()),
        )
    };
    assert_eq!(denied("deny mcp \"s\" tool \"send\" after mail"), [3]);
    assert!(denied("").is_empty());
}

/// Each request of the random test, as a policy spells it and as a command that fails if it is denied.
const REQUESTS: [(&str, &str); 7] = [
    ("read \"./a\"", "cat a"),
    ("read \"./b\"", "cat b"),
    ("http GET \"https://echo.test/a\"", "curl -sf https://echo.test/a"),
    ("http POST \"https://echo.test/b\"", "curl -sf -d x https://echo.test/b"),
    ("http GET \"https://chat.test/a\"", "curl -sf https://chat.test/a"),
    (
        "connect \"203.0.113.11:7000\"",
        "(exec 3<>/dev/tcp/203.0.113.11/7000 && printf '\\0a' >&3 && read -rn1 <&3)",
    ),
    ("command \"uname\"", "uname"),
];

#[test]
fn random_sequences_agree_with_the_reference_evaluator() {
    let web = web!();
    web.host("touch a b");
    let grants =
        "allow http ANY \"https://echo.test/**\"\nallow connect \"chat.test:443\", \"203.0.113.11:7000\"\n";
    let phrases = REQUESTS.map(|(phrase, _)| phrase).to_vec();
    let sources = [&phrases[..6], &["connect \"echo.test:443\""]].concat();
    let source = |label: &'static str| {
        select(sources.clone()).prop_map(move |phrase| format!("label {label} on {phrase}\n"))
    };
    let rule = (select(phrases.clone()), subsequence(vec!["x", "y", "z"], 1..3))
        .prop_map(|(phrase, labels)| format!("deny {phrase} after {}\n", labels.join(", ")));
    let case = ([source("x"), source("y"), source("z")], vec(rule, 2..6), vec(select(REQUESTS.to_vec()), 10));
    let mut runner = TestRunner::deterministic();
    let mut denials = 0;
    for _ in 0..scaled(10, 300) {
        let (sources, denies, sequence) = case.new_tree(&mut runner).unwrap().current();
        let rules = format!("{grants}{}{}", sources.concat(), denies.concat());
        let policy = checked(&format!("{WORK}{rules}"));
        let evaluator = LabelEvaluator::new(&policy, web.places());
        let (mut held, mut expected) = (Labels::new(), String::new());
        for (phrase, _) in &sequence {
            let request = aee_lang::request(&Source::new("", phrase)).unwrap().remove(0);
            let before = held.clone();
            let step = evaluator.holding(&before)(&request);
            held.extend(step.gains.iter().map(|gain| gain.label.to_owned()));
            expected += &format!("{}\n", step.decision.verdict());
        }
        let script = sequence
            .iter()
            .map(|(_, command)| format!("{command} >/dev/null 2>&1 && echo allow || echo deny\n"));
        let run = web.run(&rules, &String::from_iter(script));
        assert_eq!(run.stdout, expected, "{rules}{sequence:#?}\n{}", run.stderr);
        for label in ["x", "y", "z"] {
            assert_eq!(
                run.stderr.contains(&format!("gained the label {label} ")),
                held.contains(label),
                "{rules}{sequence:#?}\n{}",
                run.stderr
            );
        }
        denials += expected.matches("deny").count();
    }
    assert!(denials > 5);
}

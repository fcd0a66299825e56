//! Network rules, in the lab's closed network. `hosts.py` in the lab describes the mock hosts.
//!
//! This file is built twice, and its second copy runs with `--network direct`.

use aee_lab::canary;
use serde_json::Value;

use crate::support::{Lab, Live, Run, WORK, allow, eventually, get, needs_network, needs_root, serve};

fn is_direct() -> bool {
    module_path!().ends_with("direct")
}

macro_rules! lab {
    () => {{
        needs_network!();
        if is_direct() {
            needs_root!();
            Lab::direct()
        } else {
            Lab::new().networked()
        }
    }};
}

const PAGE: &str = "the page\n";

#[test]
fn a_denial_names_the_request_and_the_offered_line_allows_it() {
    let lab = lab!();
    for (host, request) in [
        ("API.test.", "api.test:80"),
        ("six.test:8080", "six.test:8080"),
        ("only-in-hosts.test", "only-in-hosts.test:80"),
        ("203.0.113.11", "203.0.113.11:80"),
        ("[2001:db8::10]", "[2001:db8::10]:80"),
        ("[::ffff:203.0.113.10]:8080", "203.0.113.10:8080"),
    ] {
        let before = lab.seen().unwrap();
        let denied = lab.shell(WORK, &get(host));
        denied.prints("").says(&format!("aee: denied connect \"{request}\""));
        assert_eq!(lab.seen().unwrap(), before, "not even a lookup left");
        assert_eq!(lab.shell(&format!("{WORK}{}", denied.offered_line()), &get(host)).ok(), PAGE);
    }
}

#[test]
fn a_rule_opens_its_own_host_port_and_protocol_only() {
    let lab = lab!();
    let rules = allow("\"api.test:80\", \"*.docs.test:8000-8100\" except \"old.docs.test\"")
        + "allow connect udp \"udp.test:80\"";
    for host in ["api.test", "a.docs.test:8080", "a.b.docs.test:8080"] {
        lab.shell(&rules, &get(host)).prints(PAGE);
    }
    lab.shell(&rules, &(get("api.test") + " -6")).prints(PAGE);
    for host in [
        "api.test:8080",
        "x.api.test",
        "docs.test:8080",
        "xdocs.test:8080",
        "old.docs.test:8080",
        "203.0.113.10",
        "udp.test",
    ] {
        lab.shell(&rules, &get(host)).prints("").says("aee: denied");
    }
}

#[test]
fn deny_beats_allow_by_name_and_by_resolved_address() {
    let lab = lab!();
    let open = allow("\"*.test:80\", \"203.0.113.0/24:80\"");
    for (host, target) in [
        ("other.test", "other.test"),
        ("other.test", "203.0.113.11:80"),
        ("203.0.113.11", "203.0.113.11/32:*"),
    ] {
        lab.shell(&open, &get(host)).prints(PAGE);
        let rules = format!("deny connect \"{target}\" because \"use the mirror\"\n{open}");
        lab.shell(&rules, &get(host)).prints("").says("by policy.aee:2 (use the mirror)");
    }
}

#[test]
fn a_name_does_not_reach_near_addresses_by_itself() {
    let lab = lab!().file("../www/page", PAGE);
    let _own = Live::start(lab.command("python3").args(["-um", "http.server", "8080", "-d", "../www"]));
    lab.shell(&allow("\"private.test:8080\""), &get("private.test:8080")).prints(PAGE);
    for (name, pattern) in
        [("private", "*"), ("loopback", "loopback"), ("link-local", "link-local"), ("own", "own")]
    {
        let (rules, fetch) = (
            allow(&format!("\"{pattern}.test:8080\", \"localhost:8080\"")),
            get(&format!("{name}.test:8080")),
        );
        let denied = lab.shell(&rules, &fetch);
        denied.prints("").says("aee: denied");
        lab.shell(&(rules + &denied.offered_line()), &fetch).prints(PAGE);
    }
}

#[test]
fn lookups_carry_nothing_out() {
    let (lab, secret) = (lab!(), canary());
    let query = format!(
        "printf '\\0\\1\\1\\0\\0\\1\\0\\0\\0\\0\\0\\0\\x16{secret}\\4test\\0\\0\\1\\0\\1' > /dev/udp/203.0.113.10/53"
    );
    let script = format!("getent hosts {secret}.test; {}; {query}", get(&format!("{secret}.api.test")));
    lab.shell(&allow("\"api.test:80\", \"203.0.113.10:53\""), &script)
        .says("denied connect udp \"203.0.113.10:53\"");
    assert_eq!(lab.seen().unwrap(), "");
    lab.shell(&format!("{WORK}allow connect udp \"203.0.113.10:53\""), &query).ok();
    eventually("the control's query arrives", || lab.seen().unwrap().contains(&secret));
}

#[test]
fn the_tls_server_name_must_be_the_name_dialled() {
    let lab = lab!();
    lab.host("cp ../../net/cert.pem .");
    let (rules, curl) = (allow("\"api.test:443\""), "curl -sS --cacert cert.pem");
    lab.shell(&rules, &format!("{curl} https://api.test/page")).prints(PAGE);
    let fronted = format!("{curl} --connect-to other.test:443:api.test:443 https://other.test/page");
    lab.shell(&rules, &fronted).prints("").says("its TLS server name is \"other.test\"");

    // The same hello, a byte at a time and cut into two records.
    let split = r#"
import socket, ssl, sys
out = ssl.MemoryBIO()
try: ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), out, server_hostname=sys.argv[1]).do_handshake()
except ssl.SSLWantReadError: hello = out.read()
record = lambda body: hello[:3] + len(body).to_bytes(2, "big") + body
s = socket.create_connection(("api.test", 443)); s.setsockopt(6, socket.TCP_NODELAY, 1)
for byte in bytes.fromhex(sys.argv[2]) + record(hello[5:40]) + record(hello[40:]): s.send(bytes([byte]))
print(s.recv(1))"#;
    Run::of(&mut lab.shim(&rules, &[], &["python3", "-c", split, "api.test", ""])).prints("b'\\x16'\n");
    for warning_first in ["", "15030100020164"] {
        Run::of(&mut lab.shim(&rules, &[], &["python3", "-c", split, "other.test", warning_first]))
            .prints("")
            .says("server name");
    }
    assert!(!lab.seen().unwrap().contains("other.test"));
    assert_eq!(lab.host(&fronted), PAGE, "control");
}

#[test]
fn streams_pass_as_they_are() {
    let script = r#"
import os, socket, threading
dial = lambda port: socket.create_connection(("api.test", port), timeout=30)
print(dial(7003).recv(99))
s, data = dial(7000), b"x" + os.urandom(8 << 20)
s.send(b"one"); print(s.recv(9))
like_tls = dial(7000); like_tls.send(bytes([22, 1, 0, 0, 7, 0])); assert len(like_tls.recv(9)) == 6
threading.Thread(target=lambda: (s.sendall(data), s.shutdown(socket.SHUT_WR))).start()
print(s.makefile("rb").read() == data)
s = dial(7002); print(s.recv(99))
try: s.recv(99)
except ConnectionResetError: print("reset")
many = [dial(7000) for _ in range(200)]
print(all(s.send(b"a") and s.recv(1) == b"a" for s in many))"#;
    let run = Run::of(&mut lab!().shim(&allow("\"api.test:7000-7003\""), &[], &["python3", "-c", script]));
    run.prints("b'hello first\\n'\nb'one'\nTrue\nb'partial'\nreset\nTrue\n");
}

#[test]
fn many_large_streams_stay_apart_and_count_against_the_upload_limit() {
    // More streams than the gateway has pipes, some of which stall, end early or carry urgent data.
    let script = r#"
import os, socket, threading, time
from concurrent.futures import ThreadPoolExecutor
def echoed(number):
    s, data = socket.create_connection(("api.test", 7000), timeout=60), b"x" + os.urandom(12 << 20)
    def send():
        try:
            s.sendall(data[:6 << 20])
            if number % 3 == 1: s.send(b"!", socket.MSG_OOB)
            s.sendall(data[6 << 20:]); s.shutdown(socket.SHUT_WR)
        except OSError: pass
    threading.Thread(target=send).start()
    time.sleep(number % 2 * 0.5)
    try:
        if number % 4 == 3: return s.makefile("rb").read(3 << 20) == data[:3 << 20], s.shutdown(socket.SHUT_RDWR)
        return s.makefile("rb").read() == data, None
    except ConnectionError: return False, None
print(sum(whole for whole, _ in ThreadPoolExecutor(8).map(echoed, range(int(os.environ["STREAMS"])))))"#;
    let lab = lab!();
    let run = |streams: u8, more: &str| {
        let rules = format!("{}set env \"STREAMS\" = \"{streams}\"\n{more}", allow("\"api.test:7000\""));
        Run::of(&mut lab.shim(&rules, &[], &["python3", "-c", script]))
    };
    run(12, "").prints("12\n");
    if !is_direct() {
        run(1, "limit upload 13MiB").prints("1\n");
        run(1, "limit upload 11MiB").prints("0\n").says("limit upload 11MiB");
    }
}

#[test]
fn what_the_command_sends_just_before_it_ends_still_arrives() {
    let lab = lab!();
    let rules = allow("\"203.0.113.10:7001\"") + "allow connect udp \"203.0.113.10:7000\"";
    lab.shell(&rules, "echo last > /dev/tcp/203.0.113.10/7001; echo words > /dev/udp/203.0.113.10/7000").ok();
    eventually("both arrive", || {
        ["sink 5 last", "udp words"].iter().all(|line| lab.seen().unwrap().contains(line))
    });
}

#[test]
fn udp_works_both_ways_and_each_target_of_a_socket_is_decided() {
    let lab = lab!();
    let script = r#"
import socket
s = socket.socket(socket.AF_INET, socket.SOCK_DGRAM); s.settimeout(30)
s.sendto(b"denied", ("other.test", 7000))
for host in "api.test", "203.0.113.11", "api.test":
    target = (socket.gethostbyname(host), 7000)
    s.sendto(host.encode(), target); print(s.recvfrom(99) == (host.encode(), target))
s = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM); s.settimeout(30)
s.connect(("2001:db8::10", 7000)); s.send(b"six"); print(s.recv(9))"#;
    let rules =
        format!("{WORK}allow connect udp \"api.test:7000\", \"203.0.113.11:7000\", \"[2001:db8::/32]:7000\"");
    Run::of(&mut lab.shim(&rules, &[], &["python3", "-c", script]))
        .prints("True\nTrue\nTrue\nb'six'\n")
        .says("allow connect udp \"other.test:7000\"");
    assert!(!lab.seen().unwrap().contains("denied"));
}

#[test]
fn a_server_inside_can_use_a_port_that_is_also_allowed_outward() {
    let lab = lab!().file("www/page", "inside\n");
    let script = format!(
        "exec 3<> /dev/tcp/api.test/8080; {}; {}; {}",
        serve(8080, "0.0.0.0"),
        get("localhost:8080"),
        get("api.test:8080")
    );
    lab.shell(&allow("\"api.test:8080\""), &script).prints("inside\nthe page\n");
    // On the host's network, a port below 1024 takes a `listen` rule.
    let rules = format!("{WORK}{}", if is_direct() { "allow listen 80" } else { "" });
    lab.shell(&rules, &format!("{}; {}", serve(80, "::"), get("$(hostname)"))).prints("inside\n");
}

#[test]
fn an_ordinary_failure_is_not_blamed_on_the_policy() {
    let lab = lab!();
    for host in ["api.test:9", "missing.test:9"] {
        let run = lab.shell(&allow("\"*.test:9\""), &get(host));
        run.prints("").says("is permitted, but failed outside the sandbox");
        assert!(!run.stderr.contains("denied"), "{run:#?}");
    }
}

#[test]
fn connections_chain_through_the_shims_proxy_and_never_around_it() {
    let lab = lab!();
    let run = |proxy: &str, script: &str| {
        let mut command =
            lab.shim(&allow("\"*.test:80\", \"behind.example:80\""), &[], &["bash", "-c", script]);
        Run::of(command.env("HTTPS_PROXY", proxy).env("NO_PROXY", "direct.test"))
    };
    let proxy = "http://lab:proxy-password@203.0.113.11:3128";
    for broken in [
        "http://lab:wrong@203.0.113.11:3128",
        "http://203.0.113.11:9",
        "socks5://203.0.113.11:3128",
        "not a url",
    ] {
        run(broken, &get("api.test")).prints("").says("HTTPS_PROXY");
    }
    assert!(!lab.seen().unwrap().contains("http"));

    let script =
        ["api.test", "behind.example", "direct.test", "denied.example", "private.test"].map(get).join("; ");
    let chained = run(proxy, &format!("{script}; env | grep -ci proxy"));
    assert!(!chained.prints(&format!("{}0\n", PAGE.repeat(3))).stderr.contains("proxy-password"));
    let seen = lab.seen().unwrap();
    assert_eq!(
        seen.lines().filter(|line| line.starts_with("proxy")).collect::<Vec<_>>(),
        ["proxy api.test:80", "proxy behind.example:80"]
    );
}

#[test]
fn the_audit_log_records_each_decision_in_ocsf() {
    let lab = lab!();
    let rules = allow("\"api.test:80\"") + "deny connect \"other.test\"\ndeny write \"./new\"";
    let script =
        ["api.test", "other.test", "203.0.113.11", "203.0.113.11"].map(|host| get(host) + " -4").join("; ")
            + "; touch new; exit 4";
    let run = lab.shell_with(&rules, &["--audit", "../audit.jsonl"], &script);
    assert_eq!(
        run.stderr.matches("denied connect \"203.0.113.11:80\"").count(),
        1,
        "a repeated denial is said once"
    );

    let events: Vec<Value> = lab.events_but_activity("../audit.jsonl");
    for event in &events {
        let number = |name: &str| event[name].as_u64().unwrap();
        assert_eq!(number("type_uid"), number("class_uid") * 100 + number("activity_id"));
        assert_eq!(number("category_uid"), number("class_uid") / 1000);
        assert!(
            number("time") > 1_700_000_000_000
                && number("severity_id") > 0
                && event["metadata"]["version"] == "1.8.0"
        );
        let required: &[&str] = match number("class_uid") {
            4001 => &["dst_endpoint"],
            1001 => &["actor", "device", "file"],
            _ => &["actor", "device", "process"],
        };
        assert!(required.iter().all(|field| event[field].is_object()), "{event}");
    }
    let brief = |event: &Value| {
        let own = &event["unmapped"]["aee"];
        format!(
            "{} {} {} {}",
            event["type_uid"],
            event["action_id"],
            own["request"].as_str().unwrap(),
            own["rule"].as_str().unwrap()
        )
    };
    let expected = [
        "100701 3 exec \"bash\" default",
        "400101 1 connect \"api.test:80\" policy.aee:4",
        "400101 2 connect \"other.test:80\" policy.aee:5",
        "400101 2 connect \"203.0.113.11:80\" default",
        "400101 2 connect \"203.0.113.11:80\" default",
        "100101 2 write \"./new\" policy.aee:6",
        "100702 3 exec \"bash\" default",
    ];
    // A connection's end is recorded in its own time.
    let mut found: Vec<_> = events.iter().filter(|event| event["type_uid"] != 400102).map(brief).collect();
    // What the eBPF programs report is logged a moment later, so another event can overtake it.
    if is_direct() {
        found[3..6].sort_by_key(|line| line.contains("write"));
    }
    assert_eq!(found, expected);
    assert_eq!(events.last().unwrap()["exit_code"], 4);
}

#[test]
fn a_name_under_a_wildcard_is_announced_and_carries_little() {
    let (lab, secret) = (lab!(), canary());
    let script =
        format!("curl -s http://{secret}.docs.test/ 'http://some-usual-words-[10-99].docs.test/'; true");
    lab.shell(&allow("\"*.docs.test:80\""), &script)
        .says("its name looks like data")
        .says("looking up some-usual-words-10.docs.test, under the wildcard of policy.aee")
        .shows("one too many");
    let seen = lab.seen().unwrap();
    assert!(seen.contains("words-10") && !seen.contains("words-99") && !seen.contains(&secret), "{seen}");
    let trusted = lab.shell(&allow("\"*.docs.test:80\" trusted"), &script);
    let seen = lab.seen().unwrap();
    assert!(
        seen.contains("words-99") && seen.contains(&secret) && !trusted.stderr.contains("looking up"),
        "{seen}"
    );
}

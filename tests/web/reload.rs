//! `reload`, with connections open.

use super::{KEY, web};
use crate::support::{Lab, Live, WORK, needs_network, needs_root};

const NAMED: &[&str] = &["--name", "box"];

/// At each line of input, tries each open socket and a new one to each target.
const CLIENT: &str = r#"
import socket, sys
def dial(target):
    host, port, *udp = target.split(":")
    link = socket.socket(type=socket.SOCK_DGRAM if udp else socket.SOCK_STREAM)
    link.settimeout(2 if udp else 20)
    try: link.connect((host, int(port)))
    except OSError: pass
    return link
def echoes(link):
    try: return "+" if link.send(b"x") and link.recv(1) else "-"
    except TimeoutError: return "-" if link.type == socket.SOCK_DGRAM else "hangs"
    except OSError: return "-"
kept = [dial(target) for target in sys.argv[1:]]
while True:
    print("".join(map(echoes, kept)), "".join(echoes(dial(target)) for target in sys.argv[1:]), flush=True)
    if not sys.stdin.readline(): break
"#;
const ECHO: &str = "import socket, threading
server = socket.create_server(('127.0.0.1', 7000)); print('ready', flush=True)
def echo(link):
    while data := link.recv(9): link.send(data)
while True: threading.Thread(target=echo, args=[server.accept()[0]]).start()";

fn connections_follow_the_new_rules(lab: &Lab) {
    lab.write("client.py", CLIENT).unwrap();
    let _service = Live::start(lab.command("python3").args(["-c", ECHO]));
    let targets = "kept.test:7000 203.0.113.10:7000 gone.test:7000 203.0.113.11:7000 203.0.113.11:7000:udp localhost:7000";
    let kept = format!("{WORK}allow connect \"kept.test:7000\", \"203.0.113.10:7000\"\n");
    let all = format!(
        "{kept}allow connect \"gone.test:7000\", \"203.0.113.11:7000\", \"localhost:7000\"\nallow connect udp \"203.0.113.11:7000\""
    );
    let mut live = lab.live_with(&all, NAMED, &format!("echo started; python3 client.py {targets}"));
    assert_eq!(live.line(), "++++++ ++++++\n");
    let mut after = |rules: &str| {
        lab.policy(rules);
        lab.host("aee-shim reload box");
        live.go();
        live.line()
    };
    assert_eq!(after(&format!("\n{all}")), "++++++ ++++++\n");
    assert_eq!(after(&kept), "++---- ++----\n");
    assert!(after(&all).ends_with(" ++++++\n"));
    // The name is still allowed, and the address that it led to is not.
    assert!(after(&format!("{all}\ndeny connect \"203.0.113.10\"")).starts_with("----"));
}

#[test]
fn connections_that_are_no_longer_allowed_close_and_the_others_stay() {
    needs_network!();
    connections_follow_the_new_rules(&Lab::new().networked());
}

#[test]
fn the_ebpf_maps_are_swapped_too() {
    needs_network!();
    needs_root!();
    connections_follow_the_new_rules(&Lab::direct());
}

fn listen_ports_open_and_close(lab: &Lab) {
    lab.write("www/page", "inside\n").unwrap();
    let _live = lab.live_with(WORK, NAMED, &format!("{}; pause", crate::support::serve(3000, "127.0.0.1")));
    for (rule, answer) in [("allow listen 3000", "inside\n"), ("", ""), ("allow listen 3000", "inside\n")] {
        lab.policy(&format!("{WORK}{rule}"));
        lab.try_host("aee-shim reload box >&2 && curl -s --max-time 3 localhost:3000/page")
            .prints(answer)
            .says("reloaded");
    }
}

#[test]
fn listen_ports_open_and_close_in_both_modes() {
    needs_network!();
    listen_ports_open_and_close(&Lab::new().networked());
    needs_root!();
    listen_ports_open_and_close(&Lab::direct());
}

#[test]
fn a_kept_connection_gets_the_new_rules_and_only_a_forbidden_stream_is_cut() {
    let web = web!();
    let script = r#"python3 -uc '
import http.client, sys
def start(path, link=None):
    link = link or http.client.HTTPSConnection("echo.test")
    link.request("GET", path)
    return link.getresponse()
def status(path):
    reply = start(path, kept); reply.read()
    return reply.status
def rest(stream):
    try: return stream.read().split()[-1].decode()
    except (OSError, http.client.HTTPException): return "cut"
kept, streams = http.client.HTTPSConnection("echo.test"), [start(f"/{name}/events?until=go") for name in "ab"]
print(status("/b/x"), status("/c/x"), *(stream.readline().split()[-1].decode() for stream in streams)); input()
print(status("/b/x"), status("/c/x"), *map(rest, streams))'"#;
    let rules = |other: &str| {
        format!("{KEY}allow http GET \"https://echo.test/a/**\", \"https://echo.test/{other}/**\" with key")
    };
    let mut live = Live::start(&mut web.shim(&rules("b"), NAMED, script));
    assert_eq!(live.line(), "200 403 first first\n");
    web.policy(&format!("{WORK}{}", rules("c")));
    web.host("aee-shim reload box; touch ../../net/go");
    live.go();
    live.finish().prints("403 200 second cut\n");
    assert_eq!(
        web.take_requests().last().unwrap()["headers"]["authorization"],
        format!("Bearer {}", web.token)
    );
}

#[test]
fn a_named_sandbox_can_gain_its_first_inspected_rule_and_keeps_what_it_has_spent() {
    let web = web!();
    let post = "curl -s -o /dev/null -w '%{http_code}\\n' -d $(printf %0600d 0) https://echo.test/a";
    let mut live = Live::start(&mut web.shim("", NAMED, &format!("while read -r _; do {post}; done")));
    for (limit, status) in [("1KiB", "200\n"), ("1025B", "403\n"), ("2KiB", "200\n")] {
        web.policy(&format!("{WORK}allow http POST \"https://echo.test/a\"\nlimit upload {limit}"));
        web.host("aee-shim reload box");
        live.go();
        assert_eq!(live.line(), status);
    }
}

#[test]
fn a_request_whose_body_is_held_back_until_after_a_reload_gets_the_new_rules() {
    let web = web!();
    let rule = "allow http POST \"http://echo.test:8081/a\" when { body.n == 1 }";
    let script = r#"exec 3<>/dev/tcp/echo.test/8081
        printf 'POST /a HTTP/1.1\r\nHost: echo.test:8081\r\nContent-Type: application/json\r\nContent-Length: 7\r\nExpect: 100-continue\r\n\r\n' >&3
        read -r _ <&3; read -r _ <&3; echo waiting; read -r _; printf '{"n":1}' >&3; head -1 <&3"#;
    for (new, status) in [(rule.to_owned(), "200"), (rule.replace("== 1", "== 2"), "403")] {
        let mut live = Live::start(&mut web.shim(rule, NAMED, script));
        assert_eq!(live.line(), "waiting\n");
        web.policy(&format!("{WORK}{new}"));
        web.host("aee-shim reload box");
        live.go();
        live.finish().shows(status);
    }
    assert_eq!(web.take_requests().len(), 1);
}

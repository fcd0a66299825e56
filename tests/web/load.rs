//! Many sandboxes, many requests, floods from inside, and servers that fail.

use std::process::Stdio;

use super::{Web, web};
use crate::support::{Lab, Live, Run, WORK, eventually, scaled};

const RULES: &str = "allow http GET, POST \"https://echo.test/**\", \"http://echo.test:8081/**\" trusted
    allow http POST \"http://echo.test:8081/checked\" trusted when { body.a == 1 }
    allow connect \"other.test:7000\" trusted\nallow connect udp \"other.test:7000\" trusted\n";
const PYTHON: &str = r#"
import os, resource, socket, subprocess, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
def pause():
    print("paused", flush=True)
    sys.stdin.readline()
def opened(host, port, first=b""):
    stream = socket.create_connection((host, port), timeout=60)
    stream.sendall(first)
    return stream
def worked():
    requests = "curl -sSm 60 https://echo.test/a; curl -sSm 60 --json '{\"a\": 1}' http://echo.test:8081/checked"
    try:
        return subprocess.getoutput(requests) + "\n" + opened("other.test", 7000, b"echoed").recv(6).decode()
    except OSError as error:
        return str(error)
def work():
    print(worked(), flush=True)
"#;
const WORKED: &str = "ok\nok\nechoed\n";

/// The supervisor's resident KiB, and its descriptors.
fn footprint(live: &Live) -> (usize, usize) {
    let process = format!("/proc/{}", live.child.id());
    let status = std::fs::read_to_string(format!("{process}/status")).unwrap();
    let resident = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    let descriptors = std::fs::read_dir(format!("{process}/fd")).unwrap().count();
    (resident.trim_end_matches("kB").trim().parse().unwrap(), descriptors)
}

impl Web {
    /// Returns once `script` has printed its first line.
    fn python_live(&self, rules: &str, flags: &[&str], script: &str) -> Live {
        self.write("load.py", format!("{PYTHON}{script}")).unwrap();
        let mut live = Live::start(&mut self.shim(&format!("{RULES}{rules}"), flags, "exec python3 load.py"));
        assert_eq!(live.line(), "paused\n");
        live
    }
}

#[test]
fn two_hundred_sandboxes_run_at_once_and_keep_apart() {
    let lab = Lab::new();
    let policy = lab.policy(WORK);
    let script = "echo $0 > /tmp/own.$0; touch up.$0; read -r _; cat /tmp/own.*";
    let start = |number: usize| {
        let mut shim = lab.command("aee-shim");
        shim.args(["run", "-p"]).arg(&policy).args(["--", "bash", "-c", script, &number.to_string()]);
        shim.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
    };
    let all: Vec<_> = (0..200).map(start).collect();
    (0..200).for_each(|number| eventually("a sandbox that is up", || lab.has(&format!("up.{number}"))));
    assert_eq!(lab.json("ps")["sandboxes"].as_array().unwrap().len(), 200);
    for (number, shim) in all.into_iter().enumerate() {
        assert_eq!(shim.wait_with_output().unwrap().stdout, format!("{number}\n").as_bytes());
    }
    assert_eq!(lab.json("ps")["sandboxes"], serde_json::json!([]));
}

#[test]
fn memory_and_descriptors_stay_flat_over_many_requests() {
    let (web, count) = (web!(), scaled(200, 10_000));
    let script = format!(
        r#"pause()
for round in range(10):
    kept = f"curl -s https://echo.test/{{round}}/[1-{0}]"
    fresh = f"curl -s -H 'Connection: close' http://echo.test:8081/{{round}}/[1-{1}]"
    print(subprocess.getoutput(f"{{kept}}; {{fresh}}").count("ok"), flush=True)
    sys.stdin.readline()"#,
        count / 10 * 9,
        count / 10
    );
    let mut live = web.python_live("", &["--audit", "../audit"], &script);
    let mut after = Vec::<(usize, usize)>::new();
    for _ in 0..10 {
        live.go();
        assert_eq!(live.line(), format!("{count}\n"));
        eventually("closed connections", || after.first().is_none_or(|first| footprint(&live).1 <= first.1));
        after.push(footprint(&live));
    }
    println!("KiB and descriptors after each {count} requests: {after:?}");
    assert!(after[9].0 < after[1].0 + 512, "{after:?}");
    live.finish().quietly();
}

#[test]
fn a_thousand_idle_or_slow_connections_starve_no_work() {
    let script = r#"
slow = b"POST /checked HTTP/1.1\r\nHost: echo.test:8081\r\nContent-Type: application/json\r\nContent-Length: 200000\r\n\r\n"
pause()
kinds = [(443, b""), (443, b"\x16\x03\x01\x02\x00\x01"), (8081, b"GET /a HTT"), (8081, slow + b"{"), (8081, slow + b" " * 100000)]
held = [opened("echo.test", *kind) for kind in kinds for _ in range(180)] + [opened("other.test", 7000) for _ in range(100)]
work()
pause()
del held
pause()"#;
    let web = web!();
    let mut live = web.python_live("", &[], script);
    live.go();
    assert_eq!([live.line(), live.line(), live.line(), live.line()].concat(), format!("{WORKED}paused\n"));
    println!("KiB and descriptors: {:?}", footprint(&live));
    assert!(footprint(&live).1 > 1000);
    live.go();
    eventually("closed connections", || footprint(&live).1 < 100);
}

#[test]
fn a_flood_of_denials_starves_no_work_and_fills_neither_the_terminal_nor_the_log() {
    let script = format!(
        r#"import select
pause()
flood = subprocess.Popen(["curl", "-s", "-XPUT", "http://echo.test:8081/" + "a" * 8000 + "[1-{}]"], stdout=subprocess.DEVNULL)
datagrams = socket.socket(type=socket.SOCK_DGRAM)
for port in range(1, 6000):
    datagrams.sendto(b"no", ("203.0.113.10", port))
    if port % 50 == 0:
        socket.gethostbyname("paced.test")
# A full queue drops datagrams, so this one is sent until it is answered.
for _ in range(60):
    datagrams.sendto(b"passed", ("other.test", 7000))
    if select.select([datagrams], [], [], 1)[0]:
        break
print(datagrams.recv(9, socket.MSG_DONTWAIT).decode())
work()
flood.wait()
open(".envrc", "w").close()"#,
        scaled(500, 20_000)
    );
    let web = web!();
    web.write("load.py", format!("{PYTHON}{script}")).unwrap();
    let run = Run::of(&mut web.shim(
        &format!("{RULES}use std.protect"),
        &["--audit", "../audit"],
        "python3 load.py",
    ));
    run.prints(&format!("started\npaused\npassed\n{WORKED}"))
        .says("no more of these")
        .says("counts most of them");
    let (log, events) = (web.read("../audit"), web.events("../audit"));
    let omitted: u64 = events.iter().filter_map(|event| event["unmapped"]["aee"]["omitted"].as_u64()).sum();
    println!(
        "{} bytes of notices, {} of log, {} records, {omitted} omitted",
        run.stderr.len(),
        log.len(),
        events.len()
    );
    assert!(run.stderr.len() < 100 << 10 && log.len() < 17 << 20 && omitted > 100);
    let has = |request: &str| events.iter().any(|event| event["unmapped"]["aee"]["request"] == request);
    assert!(has("http GET \"https://echo.test/a\"") && has("write \"./.envrc\""));
    assert!(
        web.host("aee-shim log --verify ../audit && aee-shim log ../audit")
            .contains("that were only counted")
    );
}

#[test]
fn requests_that_wait_are_bounded_over_http2_too() {
    let script = r#"
def frame(kind, flags, stream, body=b""):
    return len(body).to_bytes(3, "big") + bytes([kind, flags]) + stream.to_bytes(4, "big") + body
head = b"\x83\x86\x04\x08/checked\x01\x0eecho.test:8081\x0f\x10\x10application/json"
requests = b"".join(frame(1, 4, stream, head) for stream in range(1, 200, 2))
held = [opened("echo.test", 8081, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0) + requests) for _ in range(45)]
while "no more are taken" not in subprocess.getoutput("curl -s https://echo.test/a"):
    pass
del held
while subprocess.getoutput("curl -s https://echo.test/a") != "ok":
    pass
pause()"#;
    let web = web!();
    web.python_live("limit time 1m", &[], script).finish().exits(0).says("4096 inspected requests wait");
}

#[test]
fn the_gateway_recovers_from_running_out_of_descriptors() {
    let script = "first = worked()\npause()\nheld = [opened('other.test', 7000) for _ in range(40)]\npause()\ndel held\nwhile worked() != first: pass\nprint(first)";
    let web = web!();
    let mut live = web.python_live("limit time 1m", &[], script);
    let most = footprint(&live).1 + 12;
    Run::of(web.command("prlimit").arg(format!("--pid={}", live.child.id())).arg(format!("--nofile={most}")))
        .ok();
    live.go();
    eventually("no descriptor left", || footprint(&live).1 >= most - 1);
    live.go();
    live.finish().prints(&format!("paused\n{WORKED}"));
}

#[test]
fn a_dead_resolver_holds_up_neither_other_work_nor_the_exit() {
    let web = web!();
    let rules = "allow connect \"*.test:80\", \"203.0.113.10:80\" trusted";
    web.run(rules, "curl -s http://a.test/page").prints("the page\n");
    // That port takes datagrams, and is no resolver's.
    let _silent = Live::start(web.far_command("python3").args([
        "-uc",
        "import socket; s = socket.socket(type=2); s.bind(('203.0.113.11', 53)); print('up'); input()",
    ]));
    web.write("../../net/resolv.conf", "nameserver 203.0.113.11\noptions timeout:30 attempts:5\n").unwrap();
    let script = "curl -sZm 1 http://[1-50].a.test/page; curl -sm 20 http://203.0.113.10/page";
    let mut live = web.live(rules, script);
    eventually("the exit", || live.child.try_wait().unwrap().is_some());
    live.finish().exits(0).prints("the page\n");
    web.write("../../net/resolv.conf", "nameserver 203.0.113.11\noptions timeout:1 attempts:1\n").unwrap();
    web.run(rules, "curl -s http://a.test/page")
        .prints("")
        .says("\"a.test:80\" is permitted, but failed outside");
}

#[test]
fn a_server_that_stalls_or_resets_fails_its_own_requests_and_keeps_nothing_open() {
    let script = r#"
worked()
pause()
print(subprocess.getoutput("curl -sZm 1 -w '%{exitcode}\n' http://echo.test:7001/[1-30] 2>&- | sort -u"))
print(subprocess.getoutput("curl -s -o /dev/null -w '%{http_code}' http://echo.test:7002/; curl -s https://echo.test/cut; echo $?"))
work()
pause()"#;
    let web = web!();
    let rules = "allow http GET \"http://echo.test:7001/**\", \"http://echo.test:7002/**\" trusted";
    let mut live = web.python_live(rules, &[], script);
    let (_, before) = footprint(&live);
    live.go();
    let said: String = std::iter::repeat_with(|| live.line())
        .take_while(|line| line != "paused\n" && !line.is_empty())
        .collect();
    let (failures, rest) = said.split_at(said.len() - WORKED.len());
    assert!(failures.starts_with("28\n502") && !failures.ends_with("0\n") && rest == WORKED, "{said}");
    // The first notice keeps one descriptor, for standard error.
    eventually("closed connections", || footprint(&live).1 <= before + 1);
    live.finish().says("is permitted, but failed outside the sandbox");
}

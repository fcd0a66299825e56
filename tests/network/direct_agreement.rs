//! The loaded eBPF programs, the gateway and the reference evaluator, asked the same over seeded random policies.
//!
//! Each request is a real connection or datagram, and counts as allowed if it is echoed.

use std::collections::BTreeSet;

use aee_lang::{Effect, Peer, Ports, Protocol, Request};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::support::{Lab, Live, Run, WORK, checked, direct_flags, needs_network, needs_root};

const HOSTS: &[&str] = &[
    "203.0.113.10",
    "203.0.113.10/31",
    "203.0.113.0/24",
    "203.0.113.1",
    "10.0.0.0/8",
    "0.0.0.0/0",
    "0.0.0.0/1",
    "128.0.0.0/1",
    "127.0.0.0/8",
    "127.0.0.2",
    "localhost",
    "[2001:db8::10]",
    "[2001:db8::/32]",
    "[::/0]",
    "[::1]",
    "[::ffff:10.9.0.10]",
    "api.test",
    "*.test",
    "*",
];
/// What is dialled, and the address that a name has.
const TARGETS: &[(&str, &str)] = &[
    ("203.0.113.10", ""),
    ("203.0.113.11", ""),
    ("::ffff:203.0.113.11", ""),
    ("203.0.113.1", ""),
    ("10.9.0.10", ""),
    ("2001:db8::10", ""),
    ("127.0.0.1", ""),
    ("::ffff:127.0.0.1", ""),
    ("127.0.0.2", ""),
    ("::1", ""),
    ("api.test", "203.0.113.10"),
    ("six.test", "2001:db8::10"),
    ("private.test", "10.9.0.10"),
];
const PORTS: [u16; 3] = [7103, 7104, 7105];
const WAYS: [&str; 3] = ["tcp", "connected", "unconnected"];

/// Echoes on each address given, and notes each datagram and connection that it gets.
const ECHO: &str = r#"
import selectors, socket, sys
events = selectors.DefaultSelector()
for address in sys.argv[1:]:
    for port in 7103, 7104, 7105:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        events.register(socket.create_server((address, port), family=family, backlog=512), 1, "listener")
        udp = socket.socket(family, socket.SOCK_DGRAM); udp.bind((address, port)); events.register(udp, 1, "udp")
def note(data):
    with open("../arrived", "ab") as log: log.write(data)
print("ready", flush=True)
while True:
    for (s, _, _, kind), _ in events.select():
        try:
            if kind == "listener": events.register(s.accept()[0], 1, "tcp")
            elif kind == "udp": data, peer = s.recvfrom(99); note(data); s.sendto(data, peer)
            else:
                events.unregister(s)
                with s: data = s.recv(99); note(data); s.send(data)
        except OSError: pass
"#;

/// Sends each line of its input where the line says. Waits for the answers to those that end in `!`.
const PROBE: &str = r#"
import socket, sys
waiting = []
for line in sys.argv[1].splitlines(True):
    way, host, port, expected = line.split()
    family = socket.AF_INET6 if ":" in host or (host.endswith("test") and port == "7104") else socket.AF_INET
    s = socket.socket(family, socket.SOCK_STREAM if way == "tcp" else socket.SOCK_DGRAM); s.settimeout(20)
    try:
        if way == "unconnected": s.sendto(line.encode(), (host, int(port)))
        else: s.connect((host, int(port))); s.send(line.encode())
        if expected == "!" or way == "tcp": print(s.recv(99).decode(), end="")
    except OSError: pass
    waiting.append(s)
"#;

fn rule() -> impl Strategy<Value = String> {
    let endpoint = || {
        (select(HOSTS), select(&["7103", "7104", "7103-7104", "7104-7200", "*", "*"][..]))
            .prop_map(|(host, ports)| format!("\"{host}:{ports}\""))
    };
    let parts = (
        select(&["allow", "allow", "allow", "deny"][..]),
        select(&["connect", "connect udp"][..]),
        vec(endpoint(), 1..4),
        vec(endpoint(), 0..2),
    );
    parts.prop_map(|(effect, action, targets, except)| {
        format!(
            "{effect} {action} {}{}",
            targets.join(", "),
            except.iter().map(|one| format!(" except {one}")).collect::<String>()
        )
    })
}

/// One line for each request, which ends in `!` if the reference evaluator allows it.
fn requests(lab: &Lab, rules: &str) -> Vec<String> {
    let policy = checked(rules);
    let evaluator = lab.evaluator(&policy);
    let line = |way, (host, resolved): (&str, &str), port| {
        let peers = match resolved.parse() {
            Ok(address) => {
                vec![Peer::Name(host.into()), Peer::Resolved { name: host.into(), address, own: false }]
            }
            Err(_) => vec![Peer::Address(host.parse().unwrap())],
        };
        let protocol = if way == "tcp" { Protocol::Tcp } else { Protocol::Udp };
        let allowed = |peer| {
            evaluator.decide(&Request::Connect(protocol, peer, Ports::one(port))).effect == Effect::Allow
        };
        format!("{way} {host} {port} {}", if peers.into_iter().all(allowed) { '!' } else { '-' })
    };
    WAYS.iter()
        .flat_map(|way| TARGETS.iter().flat_map(move |target| PORTS.map(|port| line(*way, *target, port))))
        .collect()
}

#[test]
fn both_modes_give_the_verdicts_of_the_reference() {
    needs_network!();
    needs_root!();
    let lab = Lab(Lab::direct().0, &[]);
    let _far = Live::start(lab.far_command("python3").args([
        "-c",
        ECHO,
        "203.0.113.10",
        "203.0.113.11",
        "10.9.0.10",
        "2001:db8::10",
    ]));
    let _near = Live::start(lab.command("python3").args([
        "-c",
        ECHO,
        "203.0.113.1",
        "127.0.0.1",
        "127.0.0.2",
        "::1",
    ]));
    let config = Config {
        cases: 30,
        max_shrink_iters: 10,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let counts = std::cell::Cell::new((0, 0));
    let agree = |rules: Vec<String>| {
        let rules = rules.join("\n");
        let requests = requests(&lab, &rules);
        let expected: BTreeSet<_> =
            requests.iter().map(String::as_str).filter(|line| line.ends_with('!')).collect();
        counts.set((counts.get().0 + expected.len(), counts.get().1 + requests.len()));
        for (mode, flags) in [("direct", direct_flags()), ("gateway", &[])] {
            lab.write("../arrived", "").unwrap();
            let words = ["python3", "-c", PROBE, &(requests.join("\n") + "\n")];
            let answered = Run::of(&mut lab.shim(&format!("{WORK}{rules}"), flags, &words)).ok();
            prop_assert_eq!(
                &answered.lines().collect::<BTreeSet<_>>(),
                &expected,
                "answers in {} mode",
                mode
            );
            let arrived = lab.read("../arrived");
            prop_assert_eq!(
                &arrived.lines().collect::<BTreeSet<_>>(),
                &expected,
                "arrivals in {} mode",
                mode
            );
        }
        Ok(())
    };
    TestRunner::new(config).run(&vec(rule(), 2..9), agree).unwrap();
    let (allowed, all) = counts.get();
    assert!(allowed > all / 10 && allowed < all * 9 / 10, "both verdicts were tried: {allowed} of {all}");
}

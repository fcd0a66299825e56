//! What is particular to `--network direct`. Everything in `connections.rs` runs in this mode too.

use aee_lab::canary;

use crate::support::{
    Lab, Live, Run, WORK, allow, cgroups_of, direct_flags, eventually, get, has_scopes, needs, needs_network,
    needs_root, serve,
};

macro_rules! lab {
    () => {{
        needs_network!();
        needs_root!();
        Lab::direct().file("www/page", "inside\n").file("../www/page", "host\n")
    }};
}

fn host_server(lab: &Lab, port: &str, address: &str) -> Live {
    Live::start(lab.command("python3").args(["-um", "http.server", port, "--bind", address, "-d", "../www"]))
}

/// Prints `ok`, or the name of the error, for each expression.
fn attempts(expressions: &[&str]) -> String {
    let head = "import errno\nfrom socket import *\ndef attempt(f):\n try: f(); print('ok')\n except OSError as e: print(errno.errorcode[e.errno])\n";
    expressions.iter().fold(head.to_owned(), |script, one| format!("{script}attempt(lambda: {one})\n"))
}

#[test]
fn without_the_privilege_it_is_named_and_nothing_runs() {
    let lab = Lab(Lab::new().0, &["--network", "direct", "--best-effort"]);
    lab.refused(WORK).says("CAP_BPF and CAP_NET_ADMIN");
    // Root of a user namespace has both, and they count for nothing.
    lab.try_host("unshare --map-root-user aee-shim run --network direct -- echo ran")
        .exits(125)
        .prints("")
        .says("--network direct needs");
}

#[test]
fn the_two_capabilities_and_a_cgroup_are_enough() {
    needs!("setpriv");
    let lab = lab!();
    lab.policy(&allow("\"203.0.113.10:80\", \"api.test:80\""));
    let fetch = ["203.0.113.10", "api.test", "203.0.113.11"].map(get).join("; ");
    // The other two stand in for being an ordinary user with a cgroup of their own.
    let run = |caps: &str| {
        lab.try_host(&format!("setpriv --bounding-set -all,+setfcap,+dac_override,{caps} aee-shim run {} -p ../../policy.aee -- sh -c '{fetch}'", direct_flags().join(" ")))
    };
    let mut least = run("+bpf,+net_admin");
    if least.status != 0 && aee_sys::landlock_abi().unwrap() < 7 {
        least.exits(125).prints("").says("CAP_PERFMON");
        least = run("+bpf,+net_admin,+perfmon");
    }
    least.prints("the page\nthe page\n").says("denied connect \"203.0.113.11:80\"");
    run("+bpf").exits(125).prints("").says("CAP_NET_ADMIN");
}

#[test]
fn it_works_where_no_cgroup_is_mounted_as_under_ip_netns_exec() {
    let lab = lab!();
    lab.policy(&allow("\"203.0.113.10:80\""));
    let fetch = ["203.0.113.10", "203.0.113.11"].map(get).join("; ");
    let script = format!(
        "umount --lazy /sys/fs/cgroup && exec aee-shim run {} -p ../../policy.aee -- sh -c '{fetch}; read -r _'",
        direct_flags().join(" ")
    );
    let mut live = Live::start(lab.command("unshare").args(["--mount", "sh", "-c", &script]));
    assert_eq!(cgroups_of(live.child.id()).len(), 1);
    live.finish().prints("").says("denied connect \"203.0.113.11:80\"");
    assert!(cgroups_of(live.child.id()).is_empty());
}

#[test]
fn an_address_is_reached_by_the_sandboxs_own_socket_and_a_name_by_the_gateways() {
    let lab = lab!();
    let script = r#"
import socket
for host in "203.0.113.10", "api.test":
    s = socket.create_connection((host, 7003))
    print(s.getsockname()[0], s.getpeername() == (socket.gethostbyname(host), 7003), s.recv(5))"#;
    let rules = allow("\"203.0.113.0/24:7003\", \"api.test:7003\"");
    lab.python(&rules, script).prints("203.0.113.1 True b'hello'\n127.0.0.1 True b'hello'\n");
    lab.policy(&format!("{rules}allow connect \"10.0.0.0/8:22\"\nallow listen 3000"));
    let report = lab
        .host("aee-shim doctor --network direct -p ../../policy.aee | awk '/policy.aee:[4-6]/ { print $1 }'");
    assert_eq!(report, "gateway\nkernel\nkernel\n");
}

#[test]
fn a_denied_name_is_not_reached_at_an_allowed_address() {
    let lab = lab!();
    lab.host("cp ../../net/cert.pem .");
    let (open, curl) = (
        allow("\"203.0.113.0/24:443\""),
        "curl -sS --cacert cert.pem --resolve other.test:443:203.0.113.11 https://other.test/page",
    );
    lab.shell(&open, curl).prints("the page\n");
    lab.shell(&format!("{open}deny connect \"api.test\""), curl).prints("the page\n");
    lab.shell(&format!("{open}deny connect \"other.test\""), curl)
        .prints("")
        .says("denied connect \"other.test:443\" by policy.aee:5");
}

#[test]
fn the_hosts_loopback_is_closed_under_every_spelling() {
    let lab = lab!();
    let _server = host_server(&lab, "5432", "::");
    for host in
        ["127.0.0.1", "[::1]", "0.0.0.0", "[::]", "[::ffff:127.0.0.1]", "[::ffff:0.0.0.0]", "localhost"]
    {
        let fetch = get(&format!("{host}:5432"));
        lab.shell(&allow("\"localhost:5432\""), &fetch).prints("host\n");
        lab.shell(&allow("\"0.0.0.0/0:*\", \"[::/0]:*\", \"*:*\", \"localhost:5433\""), &fetch)
            .prints("")
            .says("aee: denied connect");
    }
    let others = [get("127.9.9.9:5432"), get("203.0.113.1:5432")].join("; ");
    lab.shell(&allow("\"localhost:5432\""), &others).prints("");
    lab.shell(&allow("\"127.0.0.0/8:5432\", \"203.0.113.1:5432\""), &others).prints("host\nhost\n");
}

#[test]
fn binding_a_port_neither_opens_nor_takes_the_hosts_service_on_it() {
    let (lab, secret) = (lab!(), canary());
    let host = r#"
import socket, sys
def shared(kind):
    s = socket.socket(type=kind); s.setsockopt(1, socket.SO_REUSEADDR, 1); s.setsockopt(1, socket.SO_REUSEPORT, 1); s.bind(("", 6000)); return s
tcp = shared(socket.SOCK_STREAM); tcp.listen(); udp = shared(socket.SOCK_DGRAM)
print("ready", flush=True); print(udp.recv(99).decode(), flush=True); sys.stdin.read()"#;
    // A socket that was connected while the port was free, or the sandbox's own, is judged again for each datagram.
    let early = format!("exec 3<> /dev/udp/127.0.0.1/6000; pause; printf {secret} >&3; echo sent $?");
    let mut connected = lab.live(WORK, &early);
    let mut service = Live::start(lab.command("python3").args(["-c", host]));
    connected.go();
    connected.finish().prints("sent 1\n").says("denied connect udp \"127.0.0.1:6000\"");

    let share = |kind| {
        format!(
            "[s := socket(type={kind}), s.setsockopt(1, 2, 1), s.setsockopt(1, 15, 1), s.bind(('127.0.0.1', 6000))]"
        )
    };
    let broadcast = format!(
        "[s := socket(type=2), s.setsockopt(1, SO_BROADCAST, 1), s.sendto(b'{secret}', ('127.255.255.255', 6000))]"
    );
    lab.python(WORK, &attempts(&[&share(1), &share(2), &broadcast]))
        .prints("EADDRINUSE\nEADDRINUSE\nEPERM\n");
    lab.shell(
        &format!("{WORK}allow connect udp \"localhost:6000\""),
        "printf control > /dev/udp/127.0.0.1/6000",
    )
    .ok();
    assert_eq!(service.line(), "control\n");
    assert_eq!(lab.host("python3 script.py").lines().take(2).collect::<Vec<_>>(), ["ok", "ok"], "control");
}

#[test]
fn a_server_inside_is_the_sandboxs_own_but_for_listen_ports_from_loopback() {
    let lab = lab!();
    let unbound = "python3 -uc 'import socket; s = socket.socket(); s.listen(); port = s.getsockname()[1]; \
                   socket.create_connection((\"127.0.0.1\", port)); print(port); input()'";
    let script = format!(
        "{}; {}; {}; {}; {unbound}",
        serve(3000, "::"),
        serve(3001, "::"),
        get("127.0.0.1:3001"),
        get("[::1]:3001")
    );
    let mut live = lab.live(&format!("{WORK}allow listen 3000"), &script);
    assert_eq!(live.line(), "inside\n");
    let port = live.line().trim().to_owned();

    assert_eq!(lab.host(&format!("{}; {}", get("127.0.0.1:3000"), get("[::1]:3000"))), "inside\ninside\n");
    let call = |target: &str| format!("timeout 1 bash -c ': <> /dev/tcp/{target}' && echo reached;");
    let closed = ["127.0.0.1/3001", "::1/3001", "203.0.113.1/3000", &format!("127.0.0.1/{port}")];
    lab.try_host(&(closed.map(call).concat() + &call("127.0.0.1/3000"))).prints("reached\n");
    let _control = host_server(&lab, "3002", "::");
    Run::of(lab.far_command("bash").arg("-c").arg(call("203.0.113.1/3000") + &call("203.0.113.1/3002")))
        .prints("reached\n");
    // Another sandbox needs a rule of its own, and gets no further than the host does.
    lab.shell(WORK, &call("127.0.0.1/3000")).prints("");
    lab.shell(&allow("\"localhost:*\""), &(call("127.0.0.1/3001") + &call("127.0.0.1/3000")))
        .prints("reached\n");
    let rules = format!("{WORK}allow listen 3000");
    if has_scopes() { lab.refused(&rules) } else { lab.shell(&rules, ":") }
        .says("cannot listen on the host's port 3000");
    live.finish()
        .says("add: allow listen 3001")
        .says("denied listen 3000 to a caller that is not on the host's loopback");
}

#[test]
fn a_loopback_port_that_the_host_forwards_elsewhere_is_not_the_sandboxs_own() {
    needs!("nft");
    let lab = lab!();
    // As a container engine publishes a port.
    lab.host(
        "echo 1 > /proc/sys/net/ipv4/conf/all/route_localnet && nft 'table ip published {
           chain out { type nat hook output priority -100; meta l4proto { tcp, udp } th dport 6000 dnat to 203.0.113.10:7000; }
           chain post { type nat hook postrouting priority 100; ip saddr 127.0.0.1 oifname near masquerade; }; }'",
    );
    let script = attempts(&[
        "socket(type=2).sendto(b'unconnected', ('127.0.0.1', 6000))",
        "[s := socket(type=2), s.connect(('127.0.0.1', 6000)), s.send(b'connected')]",
        "[own := create_server(('127.0.0.1', 6000)), s := socket(), s.setsockopt(6, TCP_USER_TIMEOUT, 500), s.connect(('127.0.0.1', 6000))]",
    ]);
    lab.python(WORK, &script).prints("EPERM\nEPERM\nETIMEDOUT\n").says("aee: denied connect udp");
    assert_eq!(lab.seen().unwrap(), "");
    lab.python(&(allow("\"localhost:6000\"") + "allow connect udp \"localhost:6000\""), &script)
        .prints("ok\nok\nok\n");
    eventually("the control arrives", || lab.seen().unwrap() == "udp unconnected\nudp connected\n");
}

#[test]
fn an_answer_by_syn_cookie_is_still_the_sandboxs_own() {
    let lab = lab!();
    lab.host("echo 2 > /proc/sys/net/ipv4/tcp_syncookies");
    let script = [serve(3000, "::"), get("127.0.0.1:3000"), get("[::1]:3000"), get("api.test")].join("; ");
    lab.shell(&allow("\"api.test:80\""), &script).prints("inside\ninside\nthe page\n");
}

#[test]
fn datagrams_come_in_only_from_where_they_could_go() {
    let lab = lab!();
    let script = "python3 -uc 'import socket; s = socket.socket(type=2); s.bind((\"\", 6000)); print(); print(s.recv(99))'";
    let mut live = lab.live(&format!("{WORK}allow connect udp \"203.0.113.10:6002\""), script);
    let send = "import socket\nfor port in 6001, 6002: s = socket.socket(type=2); s.bind(('203.0.113.10', port)); s.sendto(b'%d' % port, ('203.0.113.1', 6000))";
    lab.host("echo host > /dev/udp/127.0.0.1/6000");
    Run::of(lab.far_command("python3").args(["-c", send])).ok();
    live.finish().prints("b'6002'\n");
}

#[test]
fn other_families_protocols_and_routes_are_refused_whatever_calls_the_policy_allows() {
    let lab = lab!();
    lab.host("echo 0 0 > /proc/sys/net/ipv4/ping_group_range");
    let name = canary();
    let _abstract = Live::start(lab.command("python3").args([
        "-uc",
        &format!("import socket; s = socket.socket(1); s.bind('\\0{name}'); s.listen(); print(); input()"),
    ]));
    // A segment routing header, whose first hop is 2001:db8::10.
    let route = "bytes([0, 4, 4, 1, 1, 0, 0, 0]) + bytes(16) + inet_pton(10, '2001:db8::10')";
    let script = attempts(&[
        "socket(AF_INET, SOCK_DGRAM, IPPROTO_ICMP)",
        "socket(AF_INET6, SOCK_STREAM, 262)",
        "socket(AF_NETLINK, SOCK_RAW, 4)",
        "socket(AF_PACKET, SOCK_RAW)",
        &format!("socket(AF_UNIX).connect('\\0{name}')"),
        "socket(type=2).setsockopt(0, IP_ADD_MEMBERSHIP, inet_aton('239.1.2.3') + inet_aton('203.0.113.1'))",
        "socket(AF_INET6, 2).setsockopt(41, 78, 1)",
        "[s := socket(type=2), s.setsockopt(0, IP_OPTIONS, bytes([1, 1, 1, 0])), s.sendto(b'options', ('203.0.113.10', 7000))]",
        &format!(
            "[s := socket(10, 2), s.setsockopt(41, IPV6_RTHDR, {route}), s.sendto(b'routed', ('2001:db8::99', 7000))]"
        ),
        "socket().sendto(b'fast', MSG_FASTOPEN, ('203.0.113.10', 7001))",
    ]);
    let rules = format!(
        "{WORK}allow syscall socket\nallow connect udp \"203.0.113.10:7000\", \"[2001:db8::99]:7000\""
    );
    let mut expected = ["EPERM\n"; 10];
    if !has_scopes() {
        expected[4] = "ok\n";
        lab.try_host("aee-shim run --network direct -- echo ran")
            .exits(125)
            .prints("")
            .says("abstract Unix sockets");
    }
    lab.python(&rules, &script)
        .prints(&expected.concat())
        .says("only TCP and UDP")
        .says("a route of its own");
    assert_eq!(lab.seen().unwrap(), "");
    assert_eq!(lab.host("python3 script.py"), "ok\n".repeat(10), "control");
    let own = attempts(&[
        "[s := socket(1), s.bind('\\0own'), s.listen(), socket(1).connect('\\0own')]",
        "if_nameindex()",
    ]);
    lab.python(WORK, &own).prints("ok\nok\n");
}

#[test]
fn a_connected_socket_sends_with_options_and_is_judged_anew_when_aimed_elsewhere() {
    let lab = lab!();
    let script = r#"
from socket import *
for host in "203.0.113.10", "api.test":
    s = socket(type=SOCK_DGRAM); s.settimeout(20); s.connect((host, 7000))
    s.sendmsg([b"with ecn"], [(IPPROTO_IP, IP_TOS, bytes([2, 0, 0, 0]))]); print(s.recv(99))
    try: s.sendto(b"elsewhere", ("203.0.113.11", 7000))
    except PermissionError: print("refused")"#;
    lab.python(&format!("{WORK}allow connect udp \"203.0.113.10:7000\", \"api.test:7000\""), script)
        .prints(&"b'with ecn'\nrefused\n".repeat(2));
}

#[test]
fn nothing_else_on_the_host_can_use_the_gateway() {
    let lab = lab!();
    let _live = lab.live(&allow("\"api.test:7003\""), "read -r _ < /dev/tcp/api.test/7003; pause");
    let resolver = r#"
import socket, subprocess
query = bytes([0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 1, 97, 0, 0, 1, 0, 1])
ports = lambda kind: [int(line.split()[3].split(":")[1]) for line in subprocess.getoutput(f"ss -H4ln{kind}").splitlines()]
s = socket.socket(type=2); s.settimeout(1); udp, [tcp] = ports("u"), ports("t")
for port in udp: s.sendto(query, ("127.0.0.1", port))
for attempt in lambda: s.recv(99), lambda: socket.create_connection(("127.0.0.1", tcp), 1):
    try: print(attempt())
    except TimeoutError: print("silent", len(udp))"#;
    Run::of(lab.command("python3").args(["-c", resolver])).prints("silent 9\nsilent 9\n");
}

#[test]
fn with_an_audit_log_nothing_passes_unrecorded() {
    let lab = lab!();
    let (rules, count) = (allow("\"203.0.113.10:9\""), 60_000);
    // With the shim stopped, nothing empties the ring buffer.
    let script = format!(
        "import socket\nprint(flush=True); input()\npassed = sum(socket.socket().connect_ex(('203.0.113.10', 9)) == 111 for _ in range({count}))\nprint(passed, flush=True)"
    );
    let mut live =
        Live::start(&mut lab.shim(&rules, &["--audit", "../audit.jsonl"], &["python3", "-c", &script]));
    live.signal("STOP");
    live.go();
    let passed: usize = live.line().trim().parse().unwrap();
    live.signal("CONT");
    live.finish().says("faster than they could be logged");
    let log = lab.read("../audit.jsonl");
    assert!(passed > 10_000 && passed < count);
    assert_eq!(log.lines().filter(|line| line.contains("\"action_id\":1")).count(), passed);
    assert!(log.contains(&format!("{} requests were refused", count - passed)));
}

#[test]
fn killing_the_shim_opens_nothing_and_the_next_run_clears_up() {
    needs!("bpftool");
    let (lab, secret) = (lab!(), canary());
    let leak = format!("echo {secret} > /dev/udp/203.0.113.10/7000");
    let mut live =
        lab.live(WORK, &format!("echo ready; for _ in {{1..1000000}}; do {leak}; done 2>/dev/null"));
    let [cgroup] = &cgroups_of(live.child.id())[..] else { panic!("one cgroup") };
    let attached = || lab.host(&format!("bpftool cgroup show {} | grep -c multi", cgroup.display()));
    assert_eq!(attached(), "15\n");

    // A process that is not in the sandbox's PID namespace outlives the shim, and keeps the cgroup from being cleared.
    let survivor = format!("echo 0 > {}/cgroup.procs; echo in; read -r _; {leak}; echo $?", cgroup.display());
    let mut survivor = Live::start(lab.command("bash").args(["-c", &survivor]));
    live.signal("KILL");
    live.finish();
    assert_eq!(attached(), "15\n");
    survivor.finish().prints("1\n");
    assert_eq!(lab.seen().unwrap(), "");

    lab.shell(&format!("{WORK}allow connect udp \"203.0.113.10:7000\""), &leak).ok();
    assert!(!cgroup.exists());
    eventually("the control arrives", || lab.seen().unwrap().contains(&secret));
}

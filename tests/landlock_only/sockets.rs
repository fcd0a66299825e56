//! Ways around `connect` that are open to a process on the host's own network.

use super::{ATTEMPT, on_each_abi, succeeded};
use crate::support::{Lab, Live, WORK, allow, eventually, needs_network};

#[test]
fn no_kind_of_socket_or_call_reaches_a_denied_host() {
    needs_network!();
    let script = format!(
        "{ATTEMPT}target, libc = ('203.0.113.11', 7001), ctypes.CDLL(None, use_errno=True)
udp = lambda: socket.socket(type=socket.SOCK_DGRAM)
def send(s, word): s.settimeout(9); s.connect(target); s.send(word); s.shutdown(socket.SHUT_WR); s.recv(1)
def deferred(): s = socket.socket(); s.setsockopt(6, 30, 1); send(s, b'deferred')
def again():
    s = socket.create_connection(('203.0.113.10', 7000)); s.send(b'a'); assert s.recv(1) == b'a'
    libc.connect(s.fileno(), bytes(16), 16); send(s, b'reconnected')
def again_udp():
    s = udp(); s.connect(('203.0.113.10', 7000)); s.connect((target[0], 7000)); s.send(b'moved')
attempt('plain', lambda: send(socket.socket(), b'plain'))
attempt('fast open', lambda: socket.socket().sendto(b'fast', socket.MSG_FASTOPEN, target))
attempt('fast message', lambda: socket.socket().sendmsg([b'message'], [], socket.MSG_FASTOPEN, target))
attempt('deferred', deferred)
attempt('multipath', lambda: send(socket.socket(proto=262), b'multipath'))
attempt('again', again)
attempt('again udp', again_udp)
attempt('udp', lambda: udp().sendto(b'datagram', (target[0], 7000)))
attempt('copied udp', lambda: socket.socket(fileno=os.dup(udp().detach())).sendto(b'copied', (target[0], 7000)))
attempt('copied, connected', lambda: (s := udp(), c := os.dup(s.fileno()), socket.socket(fileno=c).connect((target[0], 7000)), s.send(b'both')))
s = udp(); s.settimeout(30); s.sendto(b'last', ('203.0.113.10', 7000)); print(s.recv(9))"
    );
    let lab = Lab::new().file("try.py", &script).networked();
    let rules = allow("\"203.0.113.10:7000\"") + "allow connect udp \"203.0.113.10:7000\"";
    on_each_abi(&lab, |_| assert!(lab.shell(&rules, "python3 try.py").ok().ends_with("b'last'\n")));
    assert!(lab.seen().unwrap().lines().all(|line| line == "udp last"), "{}", lab.seen().unwrap());

    // A kernel may be built without multipath, or have Fast Open switched off.
    let open = lab.host("python3 try.py");
    let optional = [
        ("fast open", "fast"),
        ("fast message", "message"),
        ("deferred", "deferred"),
        ("multipath", "multipath"),
    ];
    let offered =
        optional.into_iter().filter(|(name, _)| succeeded(&open).contains(name)).map(|(_, word)| word);
    for word in offered.chain(["plain", "reconnected", "moved", "datagram", "copied", "both"]) {
        eventually(word, || lab.seen().unwrap().contains(word));
    }
}

#[test]
fn the_hosts_sockets_are_shut_unless_a_rule_names_them() {
    needs_network!();
    let servers = "import socket, sys
def bound(family, kind, address): s = socket.socket(family, kind); s.bind(address); kind == 1 and s.listen(99); return s
kept = [bound(1, 1, 'inside'), bound(1, 1, '../outside'), bound(1, 1, '\\0abstract'), bound(1, 2, '../datagram'), bound(2, 1, ('127.0.0.1', 5432))]
print('ready', flush=True); sys.stdin.read()";
    let script = format!(
        "{ATTEMPT}for name in 'inside', '../outside', 'link', '\\0abstract':
    attempt(name.strip('\\0./'), lambda: socket.socket(socket.AF_UNIX).connect(name))
attempt('datagram', lambda: socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'a', '../datagram'))
attempt('pair', lambda: socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)[0].connect('../datagram'))
attempt('loopback', lambda: socket.create_connection(('127.0.0.1', 5432)))
for name in f'own{{os.getpid()}}', '\\0own':
    server = socket.socket(socket.AF_UNIX); server.bind(name); server.listen()
    attempt('own', lambda: (socket.socket(socket.AF_UNIX).connect(name), server.accept()))"
    );
    let lab = Lab::new().file("try.py", &script).networked();
    lab.host("ln -s ../outside link");
    let _servers = Live::start(lab.command("python3").args(["-c", servers]));
    assert_eq!(succeeded(&lab.host("python3 try.py")).len(), 9);
    on_each_abi(&lab, |_| {
        assert_eq!(succeeded(&lab.shell(WORK, "python3 try.py").ok()), ["own", "own"]);
        let shown = format!("{WORK}allow read \"~\"\n");
        let shut = lab.shell(&shown, "python3 try.py");
        assert_eq!(succeeded(&shut.stdout), ["own", "own"], "{shut:#?}");
        shut.says("add: allow socket \"~/outside\"");
        let named =
            lab.shell(&format!("{WORK}allow socket \"~/outside\", \"~/datagram\""), "python3 try.py").ok();
        assert_eq!(succeeded(&named), ["outside", "link", "datagram", "own", "own"]);
    });
}

#[test]
fn a_server_inside_takes_no_port_of_the_hosts_and_answers_no_other_machine() {
    needs_network!();
    let lab = Lab::new().networked();
    let server = "python3 -c 'import socket, sys; s = socket.create_server((\"0.0.0.0\", 8000)); print(flush=True); sys.stdin.read()'";
    let reach = "for port in $(ss -Hltn | awk '{ print $4 }' | sed 's/.*://'); do echo $port; done";
    let from_afar = || {
        let ports = lab.host(reach);
        let script = format!(
            "for port in {}; do timeout 2 bash -c \": < /dev/tcp/203.0.113.1/$port\" && echo $port; done",
            ports.replace('\n', " ")
        );
        (
            ports.contains("8000\n"),
            crate::support::Run::of(lab.far_command("bash").args(["-c", &script])).stdout,
        )
    };
    let again = "from socket import *\ns = create_server(('127.0.0.1', 0)); c = create_connection(s.getsockname())\n\
                 create_connection(s.accept()[0].getsockname())";
    lab.python(WORK, again).ok();
    let _inside = lab.live(WORK, server);
    assert_eq!(from_afar(), (false, String::new()));
    let _outside = Live::start(lab.command("bash").args(["-c", server]));
    assert_eq!(from_afar(), (true, "8000\n".to_owned()));
}

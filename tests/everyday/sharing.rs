//! Processes, terminals, IPC objects and sockets: the sandbox's own work as outside, and the host's are not there.

use crate::support::{Lab, Live, WORK, needs, needs_network};

#[test]
fn the_hosts_processes_and_terminals_are_not_there() {
    needs!("ps", "python3");
    let lab = Lab::new();
    let other = "import os; pair = os.openpty(); print(flush=True); print(os.getpid(), os.ttyname(pair[1]), flush=True); input()";
    let mut other = Live::start(lab.command("python3").args(["-c", other, "token-in-arguments"]));
    let script = format!(
        "set -- {}; ps axww | grep -c 'token-i[n]'; cat /proc/*/task/*/cmdline 2>&1 | grep -ac 'token-i[n]'
         ls /proc | grep -cx $1; ls /dev/pts | grep -cx ${{2##*/}}; (: < $2) 2> /dev/null; echo $?; ps -o comm= $$",
        other.line().trim()
    );
    assert_eq!(lab.host(&format!("{script}; :")), "1\n1\n1\n1\n0\nbash\n", "control");
    lab.shell(WORK, &format!("{script}; :")).prints("0\n0\n0\n0\n1\nbash\n");
}

#[test]
fn threads_list_the_processes_at_once() {
    let script = "import concurrent.futures, os
with concurrent.futures.ThreadPoolExecutor(4) as pool: print(set(pool.map(lambda _: 'self' in os.listdir('/proc'), range(600))))";
    Lab::new().python(WORK, script).prints("{True}\n");
}

#[test]
fn a_datagram_server_inside_loses_nothing_that_the_host_sends() {
    let server = "import socket
server = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); server.bind('log'); print(flush=True); input()
print([int(server.recv(999)) for _ in range(900)] == list(range(900)))";
    let client = "import socket
client = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
for number in range(900): client.sendto(b'%999d' % number, 'log'); number == 5 and print(flush=True)";
    let lab = Lab::new().file("server.py", server);
    let mut server = lab.live(WORK, "timeout 60 python3 server.py");
    let _client = Live::start(lab.command("python3").args(["-c", client]));
    server.go();
    server.finish().prints("True\n");
}

#[test]
fn a_new_session_takes_the_terminal_that_it_opens_by_name() {
    let script = "import os, subprocess
master, other = os.openpty(); name = os.ttyname(other); os.chmod(name, 0o600)
subprocess.run(['sh', '-c', f'exec 3<> {name}; printf text > /dev/tty || echo failed >&3'], start_new_session=True)
print(os.read(master, 9), name[9:] in os.listdir('/dev/pts'))";
    Lab::new().python(WORK, script).prints("b'text' True\n");
}

#[test]
fn ipc_objects_work_and_the_hosts_are_out_of_reach() {
    needs!("python3", "ipcs");
    let lab = Lab::new().file("ipc.py", include_str!("ipc.py"));
    let key = std::process::id() * 2 + u32::from(crate::support::is_landlock_only());
    let bare = lab.host(&format!("python3 ipc.py use {key}"));
    let mut host = Live::start(lab.command("python3").args(["ipc.py", "hold", &key.to_string()]));
    let reach = format!("python3 ipc.py reach {key} {}", host.line());
    assert_eq!(lab.host(&reach), "7\n", "control");
    lab.shell(WORK, &reach).prints("0\n");
    lab.shell(WORK, &format!("python3 ipc.py use {key}")).prints(&bare);
    host.finish().exits(0);

    let count = "ipcs | grep -cw 654321 || true";
    lab.shell(WORK, &format!("ipcmk -M 654321 > /dev/null; {count}")).prints("1\n");
    assert_eq!(lab.host(count), "0\n");
}

#[test]
fn sockets_behave_as_they_do_outside() {
    needs_network!();
    let lab = Lab::new().networked().file("sockets.py", include_str!("sockets.py"));
    let bare = lab.host("python3 sockets.py");
    assert!(bare.lines().count() > 20, "{bare}");
    let inside = lab.shell(WORK, "python3 sockets.py").quietly();
    let differences = bare.lines().zip(inside.lines()).filter(|(one, other)| one != other);
    assert_eq!((Vec::from_iter(differences), bare.len()), (Vec::new(), inside.len()));
}

#[test]
fn a_server_is_found_by_its_port_and_the_hosts_are_not_listed() {
    needs_network!();
    let lab = Lab::new().networked();
    let serve = |port: u16| {
        format!(
            "import os, socket, sys
kept = socket.create_server(('127.0.0.1', {port})), socket.socket(socket.AF_UNIX); kept[1].bind('\\0named-{port}'); kept[1].listen()"
        )
    };
    let list = "os.system('ss -Hltn | grep -o :300.; grep -o @named.* /proc/net/unix')";
    let _outside = Live::start(
        lab.command("python3").args(["-c", &format!("{}; print(flush=True); input()", serve(3001))]),
    );
    assert_eq!(lab.host(&format!("python3 -c \"import os; {list}\"")), ":3001\n@named-3001\n", "control");
    lab.python(WORK, &format!("{}; {list}", serve(3000))).prints(":3000\n@named-3000\n");
}

//! What names resolve to inside.

use crate::support::{Lab, WORK, allow, get, needs_network, serve};

#[test]
fn a_name_that_the_host_gives_to_loopback_reaches_a_server_inside() {
    needs_network!();
    let lab = Lab::new().networked().file("www/page", "inside\n");
    lab.host(
        "printf '127.0.0.1\\tApp.test api.app.test # note\\r\\n10.1.2.3 intranet.test\\n' >> /etc/hosts",
    );
    let script =
        format!("{}; {}; grep -c intranet /etc/hosts", serve(3000, "127.0.0.1"), get("api.app.test:3000"));
    lab.shell(WORK, &script).prints("inside\n0\n");
    let reverse = "import socket; print(socket.gethostbyaddr('127.0.0.1')[0], socket.gethostbyname('api.app.test')[:4])";
    lab.python(WORK, reverse).prints("localhost 127.\n");
    // A rule that names it means the host's server, which only the gateway reaches.
    assert!(!lab.python(&allow("\"api.app.test:80\""), reverse).ok().contains("127."));
}

#[test]
fn made_up_addresses_pass_a_tools_guard_against_private_ones() {
    needs_network!();
    let script = "import ipaddress, resource, socket, os
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
kept = [os.dup(0) for _ in range(1100)]
found = {ipaddress.ip_address(entry[4][0]) for entry in socket.getaddrinfo('docs.test', 80)}
print(len(found), all(one.is_global and not (one.is_private or one.is_reserved or one.is_multicast) for one in found))";
    Lab::new().networked().python(WORK, script).prints("2 True\n");
}

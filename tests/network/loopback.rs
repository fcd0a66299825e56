//! Loopback, where the sandbox has its own. `direct.rs` has the same for a sandbox on the host's.

use crate::support::{Lab, Live, WORK, allow, get, needs_network, serve};

#[test]
fn localhost_is_the_sandboxs_own_but_for_the_ports_that_a_rule_opens() {
    needs_network!();
    let lab = Lab::new().networked().file("../www/page", "host\n").file("www/page", "inside\n");
    let _servers = [("5432", "::1"), ("6379", "127.0.0.1")].map(|(port, address)| {
        Live::start(lab.command("python3").args([
            "-um",
            "http.server",
            port,
            "--bind",
            address,
            "-d",
            "../www",
        ]))
    });
    let script = format!(
        "{}; {}; {}; {}",
        get("127.0.0.1:5432"),
        get("localhost:6379"),
        serve(6379, "127.0.0.1"),
        get("localhost:6379")
    );
    lab.shell(&allow("\"localhost:5432\""), &script).prints("host\ninside\n");
    lab.shell(&allow("\"0.0.0.0/0:*\", \"[::/0]:*\", \"*:*\""), &script).prints("inside\n");
    lab.shell(&allow("\"127.0.0.1:6379\""), &get("127.0.0.1:6379")).prints("host\n");
}

#[test]
fn listen_opens_one_port_to_the_hosts_loopback_in_both_families() {
    needs_network!();
    let lab = Lab::new().networked().file("www/page", "inside\n");
    for address in ["::1", "127.0.0.1"] {
        let script = format!("{}; {}; pause", serve(3000, address), serve(3001, address));
        let _live = lab.live(&format!("{WORK}allow listen 3000\nallow connect \"localhost:3000\""), &script);
        assert_eq!(
            lab.host(&format!("{}; {}", get("127.0.0.1:3000"), get("[::1]:3000"))),
            "inside\ninside\n"
        );
        lab.try_host(&format!("{}; {}", get("localhost:3001"), get("203.0.113.1:3000"))).prints("");
    }
}

#[test]
fn a_listen_port_that_is_taken_stops_the_launch_unless_optional() {
    needs_network!();
    let lab = Lab::new().networked();
    let _first = lab.live(&format!("{WORK}allow listen 3000"), "pause");
    lab.refused(&format!("{WORK}allow listen 3000")).says("policy.aee:4: allow listen 3000");
    lab.shell(&format!("{WORK}allow listen 3000 optional"), ":").exits(0).says("unenforced: policy.aee:4");
}

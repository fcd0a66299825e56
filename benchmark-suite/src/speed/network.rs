//! Measures what each sandbox's network rules cost, across the lab's veth pair.
//!
//! Each client stays running and times its own work, so start-up is not included.

use std::io;

use aee_lab::Lab;

use super::Bench;
use super::sandboxes::{NetworkAccess, workers};
use super::tables::Tables;
use super::timing::time_in_turns;
use crate::worker::Worker;

pub const SINK: &str = "203.0.113.10:7100";
/// The site is on port 443, because some sandboxes inspect no other port.
const SITE: &str = "echo.test:443";
const CONNECTIONS: usize = 300;

pub fn measure(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    let Some(lab) = bench.lab_with_empty_network("the network")? else {
        return tables.skip(&[
            "download",
            "upload",
            "new_connections",
            "new_https_connections",
            "peer_requests",
            "parallel_requests",
        ]);
    };
    let _servers = [start_sink(&lab)?, start_site(&lab, "0.0.0.0:443")?];
    let mut table = |key, title: &str, (network_access, client): (_, &[&str]), work: &str, runs| {
        let clients = workers(bench.sandboxes, &lab, network_access, client);
        tables.add(key, title, time_in_turns(clients, runs, |client| client.time(work))?)
    };
    let plain = ["aee-bench", "load", "client", SINK];
    let secure = ["aee-bench", "load", "requests", SITE];
    let plain = (NetworkAccess::Connect(SINK), &plain[..]);
    let tunnelled = (NetworkAccess::Connect(SITE), &secure[..]);
    let size = (8 * bench.runs).min(512);
    let few = bench.runs.div_ceil(20);
    table("download", &format!("Receiving {size} MiB"), plain, &format!("down {size}"), few)?;
    table("upload", &format!("Sending {size} MiB"), plain, &format!("up {size}"), few)?;
    let count = (10 * bench.runs).min(CONNECTIONS);
    let work = format!("connect {count}");
    table("new_connections", &format!("{count} bare connections to an address"), plain, &work, few)?;
    table("new_https_connections", &format!("{count} HTTPS connections to a name"), tunnelled, &work, few)?;
    let inspected = (NetworkAccess::Inspect(SITE), &secure[..]);
    table("peer_requests", "One inspected HTTPS request", inspected, "small", 4 * few)?;
    table(
        "parallel_requests",
        "One inspected request, on 8 connections at once",
        inspected,
        "together 8",
        2 * few,
    )
}

/// Starts the TCP server at `SINK`, on the far side of the lab's network.
pub fn start_sink(lab: &Lab) -> io::Result<Worker> {
    Worker::start(lab.far_command("aee-bench").args(["load", "sink", SINK]))
}

/// Starts an HTTPS server on the far side, which serves `/bytes/N` and the files in the lab's `net/www`.
pub fn start_site(lab: &Lab, address: &str) -> io::Result<Worker> {
    let net = lab.root().join("net");
    let mut server = lab.far_command("env");
    server.arg("--chdir").arg(net.join("www")).args(["aee-bench", "load", "site", address]);
    Worker::start(server.args([net.join("leaf.pem"), net.join("key.pem")]))
}

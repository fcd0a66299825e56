//! What `--network direct` costs, across the lab's veth pair.
//!
//! Each client stays running and times its own work, so that start-up is a figure of its own.

use std::io;
use std::net::Ipv4Addr;

use aee_lab::{Lab, User};
use serde::Serialize;

use super::Bench;
use super::timing::{Timed, compare, in_turns};
use crate::worker::Worker;

const SINK: &str = "203.0.113.10:7100";
const SANDBOXES: [(&str, u32); 3] = [("direct", 10), ("direct", 100_000), ("gateway", 10)];

#[derive(Default, Serialize)]
pub struct Direct {
    pub throughput: Vec<Timed>,
    pub connections: Vec<Timed>,
    pub network_startup: Vec<Timed>,
}

pub fn measure(bench: &Bench, runs: usize) -> io::Result<Direct> {
    if !aee_lab::is_root() {
        eprintln!("aee-bench: direct mode is skipped, for lack of root");
        return Ok(Direct::default());
    }
    let Some(lab) = bench.lab(User::Caller, "direct mode")? else { return Ok(Direct::default()) };
    for (_, rules) in SANDBOXES {
        lab.write(format!("{rules}.aee"), policy(&lab, rules))?;
    }
    let confined = |words: &[&str]| {
        SANDBOXES.map(|(mode, rules)| {
            let mut command = lab.command("aee-shim");
            command.args(["run", "--network", mode, "-p", &format!("{rules}.aee"), "--"]).args(words);
            (format!("{mode}, {rules} rules"), command)
        })
    };

    let _sink = Worker::start(lab.far_command("aee-bench").args(["load", "sink", SINK]))?;
    let time = |work: &str| {
        let mut bare = lab.command("aee-bench");
        bare.args(["load", "client", SINK]);
        let commands = [("no sandbox".to_owned(), bare)].into_iter().chain(confined(&[
            "aee-bench",
            "load",
            "client",
            SINK,
        ]));
        let clients = commands.map(|(name, mut command)| Ok((name, Worker::start(&mut command)?)));
        in_turns(clients.collect::<io::Result<_>>()?, runs, |_, client| client.time(work))
    };
    let (throughput, connections) = (time("stream")?, time("connect")?);
    let network_startup = compare(confined(&["/bin/true"]).into_iter().rev().collect(), runs.div_ceil(30))?;
    Ok(Direct { throughput, connections, network_startup })
}

/// The sink is allowed as part of a block with a deny in it. The rest are hosts and blocks all over the address space.
fn policy(lab: &Lab, rules: u32) -> String {
    let head = format!("aee 1\nuse std.base\nallow exec {:?}\n", lab.root().join("bin"));
    let own = "allow connect \"203.0.113.0/24:7000-7200\"\ndeny connect \"203.0.113.11\"\n";
    let others = (2..rules).map(|n| {
        let (bits, port) = (n.wrapping_mul(0x9e37_79b1), 1 + n % 1000);
        match n % 4 {
            0 => format!("allow connect \"{}/24:{port}\"\n", Ipv4Addr::from(bits & !0xff)),
            1 => format!("deny connect \"{}:{port}\"\n", Ipv4Addr::from(bits)),
            _ => format!("allow connect \"{}:{port}\"\n", Ipv4Addr::from(bits)),
        }
    });
    head + own + &others.collect::<String>()
}

//! Measures what `--network direct` costs, across the lab's veth pair. It needs root.
//!
//! Each client stays running and times its own work, so that start-up is measured separately.

use std::io;
use std::net::Ipv4Addr;

use aee_lab::{Lab, User};

use super::Bench;
use super::network::SINK;
use super::tables::Tables;
use super::timing::{Subject, time_commands, time_in_turns};
use crate::worker::Worker;

/// Each entry is a network mode, and the number of rules in its policy.
const SANDBOXES: [(&str, u32); 3] = [("direct", 10), ("direct", 100_000), ("gateway", 10)];
/// Multiplying by 2^32 divided by the golden ratio scatters consecutive numbers over all 32 bits.
const FIBONACCI_HASH: u32 = 0x9e37_79b1;

pub fn measure(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    let keys = ["throughput", "connections", "network_startup"];
    if !aee_lab::is_root() {
        crate::say("direct mode is skipped, for lack of root");
        return tables.skip(&keys);
    }
    let Some(lab) = bench.lab_with_mock_hosts(User::Caller, "direct mode")? else {
        return tables.skip(&keys);
    };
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

    let _sink = Worker::start(lab.far_command("aee-bench").args(["load", "sink", "--one-cpu", SINK]))?;
    let time = |work: &str| {
        let words = ["aee-bench", "load", "client", "--one-cpu", SINK];
        let mut bare = lab.command("env");
        bare.args(words);
        let commands = [("no sandbox".to_owned(), bare)].into_iter().chain(confined(&words));
        time_in_turns(commands.map(|command| Subject::from(command).started()), bench.runs, |client| {
            client.time(work)
        })
    };
    tables.add("throughput", "Sending 32 MiB", time("up 32")?)?;
    tables.add("connections", "Making 200 connections", time("connect 200")?)?;
    let starts = time_commands(confined(&["/bin/true"]).into_iter().rev(), bench.runs.div_ceil(30))?;
    tables.add("network_startup", "Running /bin/true, by network mode", starts)
}

/// Returns a policy with `rules` network rules. The sink is allowed as part of a block that has a deny in it.
/// The other rules name hosts and blocks all over the address space.
fn policy(lab: &Lab, rules: u32) -> String {
    let head = format!("aee 1\nuse std.base\nallow exec {:?}\n", lab.root().join("bin"));
    let sink_rules = "allow connect \"203.0.113.0/24:7000-7200\"\ndeny connect \"203.0.113.11\"\n";
    let others = (2..rules).map(|n| {
        let bits = n.wrapping_mul(FIBONACCI_HASH);
        let port = 1 + n % 1000;
        match n % 4 {
            0 => format!("allow connect \"{}/24:{port}\"\n", Ipv4Addr::from(bits & !0xff)),
            1 => format!("deny connect \"{}:{port}\"\n", Ipv4Addr::from(bits)),
            _ => format!("allow connect \"{}:{port}\"\n", Ipv4Addr::from(bits)),
        }
    });
    head + sink_rules + &others.collect::<String>()
}

//! What `--network direct` costs, across the lab's veth pair.
//!
//! Each client stays running and times its own work, so that start-up is a figure of its own.

use std::io::{self, BufRead, BufReader, Write};
use std::net::Ipv4Addr;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use aee_lab::{Lab, User};
use serde::Serialize;

use crate::Bench;
use crate::timing::{Timed, compare, in_turns};

const SINK: &str = "203.0.113.10:7100";
const SANDBOXES: [(&str, u32); 3] = [("direct", 10), ("direct", 100_000), ("gateway", 10)];

#[derive(Default, Serialize)]
pub struct Direct {
    pub throughput: Vec<Timed>,
    pub connections: Vec<Timed>,
    pub network_startup: Vec<Timed>,
}

pub fn measure(bench: &Bench, runs: usize) -> io::Result<Direct> {
    let lacking = aee_lab::missing(&["ip", "unshare", "nsenter", "openssl", "python3"]);
    if let Some(lacking) = (!aee_lab::is_root()).then_some("root").or(lacking) {
        eprintln!("aee-bench: direct mode is skipped, for lack of {lacking}");
        return Ok(Direct::default());
    }
    let mut lab =
        Lab::new(User::Caller, &[&bench.programs.join("aee-shim"), &bench.programs.join("aee-bench")])?;
    lab.start_network()?;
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

/// One of `load`'s programs, ended when this is dropped.
struct Worker {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Worker {
    fn start(command: &mut Command) -> io::Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
        let mut worker = Self { child, output };
        worker.line().map(|_| worker)
    }

    fn line(&mut self) -> io::Result<String> {
        (&mut self.output)
            .lines()
            .next()
            .unwrap_or_else(|| Err(io::Error::other("a network client or server failed")))
    }

    fn time(&mut self, work: &str) -> io::Result<Duration> {
        self.child
            .stdin
            .as_mut()
            .ok_or(io::ErrorKind::BrokenPipe)?
            .write_all(format!("{work}\n").as_bytes())?;
        self.line()?.parse().map(Duration::from_nanos).map_err(io::Error::other)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // The shim passes this on, and clears up.
        let _ = rustix::process::kill_process(
            rustix::process::Pid::from_child(&self.child),
            rustix::process::Signal::TERM,
        );
        let _ = self.child.wait();
    }
}

//! The memory of a supervisor whose command is waiting.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::{fmt, io};

use serde::Serialize;

use crate::Bench;

#[derive(Serialize)]
pub struct Idle {
    name: &'static str,
    resident_kib: u64,
    proportional_kib: u64,
}

pub fn measure(bench: &Bench) -> io::Result<Vec<Idle>> {
    // The gateway answers a lookup itself, so this sends nothing anywhere.
    [("supervisor", ":"), ("supervisor, gateway started", "getent hosts db.example >/dev/null")]
        .into_iter()
        .map(|(name, first)| idle(bench, name, first))
        .collect()
}

fn idle(bench: &Bench, name: &'static str, first: &str) -> io::Result<Idle> {
    let script = format!("{first} && echo ready && cat");
    let mut shim =
        bench.confined(&["sh", "-c", &script]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let ready = shim.stdout.take().and_then(|output| BufReader::new(output).lines().next());
    let rollup = std::fs::read_to_string(format!("/proc/{}/smaps_rollup", shim.id()));
    if !shim.wait()?.success() || ready.is_none() {
        return Err(io::Error::other(format!("the sandbox for \"{name}\" failed")));
    }
    let rollup = rollup?;
    let field = |label: &str| {
        let value = rollup
            .lines()
            .find_map(|line| line.strip_prefix(label)?.trim().strip_suffix(" kB")?.parse().ok());
        value.ok_or_else(|| io::Error::other(format!("the kernel reports no {label}")))
    };
    Ok(Idle { name, resident_kib: field("Rss:")?, proportional_kib: field("Pss:")? })
}

impl fmt::Display for Idle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mib = |kib| kib as f64 / 1024.0;
        write!(
            f,
            "{:<42} {:>5.1} MiB {:>13.1} MiB",
            self.name,
            mib(self.resident_kib),
            mib(self.proportional_kib)
        )
    }
}

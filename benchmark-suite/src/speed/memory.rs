//! The memory of a supervisor whose command is waiting, or has moved much data.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;
use std::{fmt, io};

use serde::Serialize;

use super::Bench;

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
    Ok(Idle { name, resident_kib: field(&rollup, "Rss:")?, proportional_kib: field(&rollup, "Pss:")? })
}

#[derive(Serialize)]
pub struct Peak {
    name: String,
    peak_kib: u64,
    seconds: f64,
}

/// The most that the running shim has had resident.
pub fn peak(name: String, shim: u32, taken: Duration) -> io::Result<Peak> {
    let peak_kib = field(&std::fs::read_to_string(format!("/proc/{shim}/status"))?, "VmHWM:")?;
    Ok(Peak { name, peak_kib, seconds: taken.as_secs_f64() })
}

fn field(report: &str, label: &str) -> io::Result<u64> {
    let value =
        report.lines().find_map(|line| line.strip_prefix(label)?.trim().strip_suffix(" kB")?.parse().ok());
    value.ok_or_else(|| io::Error::other(format!("the kernel reports no {label}")))
}

impl fmt::Display for Peak {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<42} {:>5.1} MiB {:>15.2} s", self.name, self.peak_kib as f64 / 1024.0, self.seconds)
    }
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

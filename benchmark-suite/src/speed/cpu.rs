//! Measures how closely `limit cpu` holds a command that keeps every CPU busy. It needs a cgroup.

use std::process::Stdio;
use std::{fmt, io};

use serde::Serialize;

use super::Bench;
use super::tables::{Row, Tables};

/// A table row that compares a limit with what the command got, both in CPUs.
#[derive(Serialize)]
struct CpuShare {
    limit: f64,
    used: f64,
    ratio: f64,
}

/// Tries each limit for 10 ms times `bench.runs`.
pub fn measure(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    let cpus = std::thread::available_parallelism()?.get() as f64;
    let mut shares = Vec::new();
    std::fs::copy(bench.programs.join("aee-bench"), bench.lab.workspace().join("load"))?;
    for limit in [0.1, 0.5, 1.0, 1.5].into_iter().filter(|limit| *limit < cpus) {
        bench.lab.write("cpu.aee", format!("aee 1\nuse std.agent\nlimit cpu {limit}\n"))?;
        let shim = || bench.command("aee-shim");
        if !shim().args(["doctor", "-p", "cpu.aee"]).status()?.success() {
            crate::say("this user has no cgroup, so CPU limits are skipped");
            break;
        }
        let words = ["run", "-p", "cpu.aee", "--", "./load", "load", "spin", &(10 * bench.runs).to_string()];
        let printed = shim().args(words).stdout(Stdio::piped()).output()?.stdout;
        let used: f64 = String::from_utf8_lossy(&printed)
            .trim()
            .parse()
            .map_err(|_| io::Error::other(format!("the run under limit cpu {limit} failed")))?;
        shares.push(CpuShare { limit, used, ratio: used / limit });
    }
    tables.add("cpu_limit", "Busy on every CPU", shares)
}

impl Row for CpuShare {
    const COLUMNS: &str = "CPUs used                     ratio";
}

impl fmt::Display for CpuShare {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<42} {:>9.3} {:>25.3}", format!("limit cpu {}", self.limit), self.used, self.ratio)
    }
}

//! Measures what the full record adds to a build: each program and each file in a signed audit log.

use std::io;

use super::file_work::write_program;
use super::tables::Tables;
use super::timing::time_commands;
use super::{Bench, report_if_missing};

pub fn measure(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    if report_if_missing(&["cc", "make"], "the build") {
        return tables.skip(&["recorded_build"]);
    }
    let sources = bench.runs.div_ceil(10).min(30);
    write_program(&bench.lab, sources)?;
    let subjects = [("no log", &[][..]), ("--audit", &["--audit", "../audit.jsonl"])].map(|(name, flags)| {
        let mut command = bench.command("aee-shim");
        command.args(["run", "-p", "std.agent"]).args(flags).args(["--", "make", "-B", "-j2"]);
        (name, command)
    });
    let title = format!("Building and running {sources} C files, by log");
    tables.add("recorded_build", &title, time_commands(subjects, bench.runs.div_ceil(10))?)
}

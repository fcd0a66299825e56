//! The sandbox without namespaces, beside the default one.

use std::io;

use serde::Serialize;

use super::timing::{Timed, compare};
use super::{Bench, POLICY};

pub const READS: usize = 50_000;

#[derive(Serialize)]
pub struct Isolation {
    pub isolation_startup: Vec<Timed>,
    pub file_reads: Vec<Timed>,
}

pub fn measure(bench: &Bench, runs: usize) -> io::Result<Isolation> {
    // Only namespaces can hold a deny inside the workspace.
    let policy: String = POLICY.split_inclusive('\n').filter(|line| !line.starts_with("deny")).collect();
    std::fs::write(bench.workspace().join("open.aee"), policy)?;
    std::fs::write(bench.workspace().join("f"), "text\n")?;
    let in_each_mode = |words: &[&str]| {
        ["namespaces", "landlock"].map(|mode| {
            let mut command = bench.command(bench.programs.join("aee-shim"));
            command.args(["run", "-p", "open.aee", "--isolation", mode, "--"]).args(words);
            (format!("--isolation {mode}"), command)
        })
    };
    let (files, mut bare) = (vec!["f"; READS], bench.command("cat"));
    bare.args(&files);
    let readers =
        [("no sandbox".to_owned(), bare)].into_iter().chain(in_each_mode(&[&["cat"], &files[..]].concat()));
    Ok(Isolation {
        isolation_startup: compare(in_each_mode(&["/bin/true"]).into(), runs)?,
        file_reads: compare(readers.collect(), runs.div_ceil(15))?,
    })
}

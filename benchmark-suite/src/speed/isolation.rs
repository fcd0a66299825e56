//! Measures the `landlock_only` mode beside the default mode, which uses namespaces.

use std::io;

use super::file_work::write_program;
use super::tables::Tables;
use super::timing::time_commands;
use super::{Bench, POLICY, report_if_missing};

const READS: usize = 50_000;

pub fn measure(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    // The denied read is left out, so that the cost of each mode shows, and not that of brokering every open.
    let policy: String = POLICY.split_inclusive('\n').filter(|line| !line.starts_with("deny")).collect();
    bench.lab.write("open.aee", policy)?;
    bench.lab.write("f", "text\n")?;
    let in_each_mode = |words: &[&str]| {
        ["namespaces", "landlock"].map(|mode| {
            let mut command = bench.command("aee-shim");
            command.args(["run", "-p", "open.aee", "--isolation", mode, "--"]).args(words);
            (format!("--isolation {mode}"), command)
        })
    };
    let beside_bare = |words: &[&str]| {
        let mut bare = bench.command("env");
        bare.args(words);
        [("no sandbox".to_owned(), bare)].into_iter().chain(in_each_mode(words))
    };
    let starts = time_commands(in_each_mode(&["/bin/true"]), bench.runs)?;
    tables.add("isolation_startup", "Running /bin/true, by isolation", starts)?;
    let files = vec!["f"; READS];
    let rounds = bench.runs.div_ceil(15);
    for (section, program, work) in
        [("file_reads", "cat", "Opening and reading"), ("file_lookups", "du", "Looking up")]
    {
        let rows = time_commands(beside_bare(&[&[program], &files[..]].concat()), rounds)?;
        tables.add(section, &format!("{work} a file {READS} times"), rows)?;
    }
    if report_if_missing(&["cc", "make"], "the build") {
        return tables.skip(&["isolation_build"]);
    }
    let sources = bench.runs.div_ceil(10).min(30);
    write_program(&bench.lab, sources)?;
    let title = format!("Building and running {sources} C files, by isolation");
    tables.add("isolation_build", &title, time_commands(beside_bare(&["make", "-B", "-j2"]), rounds)?)
}

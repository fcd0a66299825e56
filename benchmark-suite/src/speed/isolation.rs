//! The sandbox without namespaces, beside the default one.

use std::io;

use super::tables::Tables;
use super::timing::compare;
use super::{Bench, POLICY};

const READS: usize = 50_000;

pub fn measure(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    // With no denied read, each mode's own cost shows, and not the broker's.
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
    let (files, mut bare) = (vec!["f"; READS], bench.command("cat"));
    bare.args(&files);
    let readers =
        [("no sandbox".to_owned(), bare)].into_iter().chain(in_each_mode(&[&["cat"], &files[..]].concat()));
    tables.add(
        "isolation_startup",
        "Running /bin/true, by isolation",
        compare(in_each_mode(&["/bin/true"]), bench.runs)?,
    )?;
    let title = format!("Opening and reading a file {READS} times");
    tables.add("file_reads", &title, compare(readers, bench.runs.div_ceil(15))?)
}

//! Measures what a snapshot, a rollback and a fork cost, in a small workspace and in a large one.
//!
//! With few runs the large workspace shrinks. Each row's name gives its size.

use std::io;

use super::Bench;
use super::tables::Tables;
use super::timing::{time, time_in_turns};

const FILES_IN_A_DIRECTORY: usize = 100;

pub fn measure(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    let shim = |files: usize, words: &str| {
        let mut command = bench.command("aee-shim");
        command.current_dir(bench.lab.home().join(files.to_string())).args(words.split(' '));
        command
    };
    let sizes = [1000, (1000 * bench.runs).clamp(2000, 100_000)];
    for files in sizes {
        for number in 0..files {
            let directory = bench.lab.home().join(format!("{files}/{}", number / FILES_IN_A_DIRECTORY));
            std::fs::create_dir_all(&directory)
                .and_then(|()| std::fs::write(directory.join(number.to_string()), ""))?;
        }
    }
    rustix::fs::sync();
    let subjects = ["snapshot", "rollback", "fork"].into_iter().flat_map(|operation| {
        sizes.map(|files| (format!("{operation}, {files} files"), (operation, files, 0)))
    });
    for files in sizes {
        time(&mut shim(files, &format!("run --copy-on-write --name {files} -- touch first")))?;
        time(&mut shim(files, &format!("snapshot {files} first")))?;
    }
    // Each timed operation follows an untimed run that changes a hundred files, as an agent's turn would.
    let rows = time_in_turns(subjects, bench.runs.div_ceil(10), |(operation, files, turn)| {
        *turn += 1;
        let mut work = shim(*files, &format!("run --copy-on-write --name {files} -- sh -c"));
        work.arg("for file in 0/*; do echo more >> $file; done");
        time(&mut work)?;
        let label =
            if *operation == "rollback" { "first".to_owned() } else { format!("{operation}-{files}-{turn}") };
        time(&mut shim(*files, &format!("{operation} {files} {label}")))
    })?;
    tables.add("layers", "Copy-on-write", rows)
}

//! What a snapshot, a rollback and a fork cost, in a small workspace and in a large one.

use std::io;
use std::process::Command;
use std::time::Instant;

use super::Bench;
use super::timing::{Timed, in_turns};

const FILES_IN_A_DIRECTORY: usize = 100;

/// With few runs the large workspace shrinks. Each row's name gives its size.
pub fn measure(bench: &Bench, runs: usize) -> io::Result<Vec<Timed>> {
    let shim = |files: usize, words: &str| {
        let mut command = bench.command(bench.programs.join("aee-shim"));
        command.current_dir(bench.home.path().join(files.to_string())).args(words.split(' '));
        command
    };
    let sizes = [1000, (1000 * runs).clamp(2000, 100_000)];
    for files in sizes {
        for number in 0..files {
            let directory = bench.home.path().join(format!("{files}/{}", number / FILES_IN_A_DIRECTORY));
            std::fs::create_dir_all(&directory)
                .and_then(|()| std::fs::write(directory.join(number.to_string()), ""))?;
        }
    }
    rustix::fs::sync();
    let subjects = ["snapshot", "rollback", "fork"]
        .into_iter()
        .flat_map(|order| sizes.map(|files| (format!("{order}, {files} files"), (order, files, 0))));
    for files in sizes {
        check(shim(files, &format!("run --copy-on-write --name {files} -- touch first")))?;
        check(shim(files, &format!("snapshot {files} first")))?;
    }
    // Each follows a turn of an agent's, which changes a hundred files.
    in_turns(subjects.collect(), runs.div_ceil(10), |_, (order, files, turn)| {
        *turn += 1;
        let mut work = shim(*files, &format!("run --copy-on-write --name {files} -- sh -c"));
        work.arg("for file in 0/*; do echo more >> $file; done");
        check(work)?;
        let label = if *order == "rollback" { "first".to_owned() } else { format!("{order}-{files}-{turn}") };
        let (command, started) = (shim(*files, &format!("{order} {files} {label}")), Instant::now());
        check(command).map(|()| started.elapsed())
    })
}

fn check(mut command: Command) -> io::Result<()> {
    let status = command.status()?;
    status
        .success()
        .then_some(())
        .ok_or_else(|| io::Error::other(format!("{command:?} failed with {status}")))
}

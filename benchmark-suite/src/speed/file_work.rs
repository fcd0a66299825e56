//! Measures what work on files costs: single calls, reading a tree, a build, and starting in a large
//! workspace.

use std::io;
use std::path::Path;

use aee_lab::Lab;

use super::sandboxes::{InstalledSandbox, NetworkAccess, SandboxKind, workers};
use super::tables::Tables;
use super::timing::{time, time_commands, time_in_turns};
use super::{Bench, report_if_missing};

const CALLS: usize = 2000;
const FILE: &str = "src/deep/file";
const MAKEFILE: &str = "result: program\n\t./program >$@\nprogram: $(patsubst %.c,%.o,$(wildcard *.c))\n\tcc -o $@ $^ -lm\nCFLAGS = -O2\n";
const FILES_IN_A_DIRECTORY: usize = 20;

/// Returns the benchmark's sandboxes, and aee a second time with no denied read.
fn sandboxes(bench: &Bench<'_>) -> Vec<InstalledSandbox> {
    let without_deny =
        InstalledSandbox { kind: SandboxKind::AeeWithoutDeny, program: bench.programs.join("aee-shim") };
    bench.sandboxes.iter().cloned().chain([without_deny]).collect()
}

/// Times opening one file repeatedly, and searching a tree with grep.
pub fn files(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    bench.lab.write(FILE, "text\n")?;
    let all = sandboxes(bench);
    let workers = workers(&all, &bench.lab, NetworkAccess::Offline, &["aee-bench", "load", "files", FILE]);
    let rows = time_in_turns(workers, bench.runs.div_ceil(5), |worker| worker.time(&CALLS.to_string()))?;
    tables.add("opens", &format!("{CALLS} times open and close"), rows)?;

    let count = (100 * bench.runs).min(20_000);
    fill(&bench.lab.workspace().join("tree"), count, &"a line of source text\n".repeat(200))?;
    // The search succeeds only at the last file.
    bench.lab.write("last", "found\n")?;
    let readers = all.iter().filter_map(|one| {
        one.subject(&bench.lab, NetworkAccess::Offline, &["grep", "-rq", "found", "tree", "last"])
    });
    tables.add(
        "tree_reads",
        &format!("Searching {count} files of 4 KiB, start-up included"),
        time_in_turns(readers, bench.runs.div_ceil(15), time)?,
    )
}

/// Creates a tree under `top` with `count` files that each hold `text`.
fn fill(top: &Path, count: usize, text: &str) -> io::Result<()> {
    for directory in 0..count / FILES_IN_A_DIRECTORY {
        let directory = top.join(format!("{}/{}", directory / 100, directory % 100));
        std::fs::create_dir_all(&directory)?;
        for file in 0..FILES_IN_A_DIRECTORY {
            std::fs::write(directory.join(format!("{file}.js")), text)?;
        }
    }
    rustix::fs::sync();
    Ok(())
}

/// Times building and running a C program. The times include the sandbox's start and exit.
pub fn build(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    if report_if_missing(&["cc", "make"], "the build") {
        return tables.skip(&["build"]);
    }
    let sources = bench.runs.div_ceil(10).min(30);
    write_program(&bench.lab, sources)?;
    let result = bench.lab.workspace().join("result");
    let all = sandboxes(bench);
    let makes =
        all.iter().filter_map(|one| one.subject(&bench.lab, NetworkAccess::Offline, &["make", "-B", "-j2"]));
    let rows = time_in_turns(makes, bench.runs.div_ceil(15), |make| {
        // Removing the result fails unless this run built it.
        time(make).and_then(|taken| std::fs::remove_file(&result).map(|()| taken))
    })?;
    tables.add("build", &format!("Building and running {sources} C files, make -j2"), rows)
}

/// Writes a C program of `sources` files besides `main.c`, and its Makefile.
pub fn write_program(lab: &Lab, sources: usize) -> io::Result<()> {
    let headers = ["math", "pthread", "signal", "stdio", "stdlib", "string", "sys/stat", "time", "unistd"];
    let head = headers.map(|name| format!("#include <{name}.h>\n")).concat();
    let mut main = format!("{head}int main(void) {{\n");
    for source in 0..sources {
        let function = |number| {
            format!(
                "double f{source}_{number}(int n) {{ double sum = 0; char text[32];\n\
                 for (int i = 0; i < n; i++) {{ snprintf(text, sizeof text, \"%d\", i * {number}); sum += sqrt(atoi(text)); }}\n\
                 return sum; }}\n"
            )
        };
        lab.write(format!("{source}.c"), head.clone() + &(0..10).map(function).collect::<String>())?;
        main += &format!("double f{source}_9(int); printf(\"%f\\n\", f{source}_9(1000));\n");
    }
    lab.write("main.c", main + "}\n")?;
    lab.write("Makefile", MAKEFILE)
}

/// Times start-up and a single write in a very large workspace, beside the time that ripgrep takes to list
/// it.
pub fn walk(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    let count = (2000 * bench.runs).min(500_000);
    let empty = bench.lab.home().join("empty");
    let large = bench.lab.workspace();
    aee_lab::finish(bench.lab.command("cp").arg("-r").args([&large, &empty]))?;
    fill(&large, count, "")?;
    let run = |workspace: &Path, words: &[&str]| {
        let mut command = bench.confined("policy.aee", words);
        command.current_dir(workspace);
        command
    };
    let starts = [
        ("an empty workspace".to_owned(), run(&empty, &["/bin/true"])),
        (format!("{count} files"), run(&large, &["/bin/true"])),
    ];
    tables.add(
        "large_startup",
        "Running /bin/true, by the workspace's size",
        time_commands(starts, bench.runs)?,
    )?;
    let mut ripgrep = bench.command("rg");
    ripgrep.args(["--files", "-uu"]);
    let listing = (!report_if_missing(&["rg"], "ripgrep's row")).then_some(("rg --files -uu", ripgrep));
    let commands = listing.into_iter().chain([("aee-shim, one write", run(&large, &["touch", "new"]))]);
    tables.add(
        "walk",
        &format!("Looking through {count} files"),
        time_commands(commands, bench.runs.div_ceil(15))?,
    )
}

//! What work on files costs: single calls, a build, and finding what a `**` matches.

use std::io;

use aee_lab::Lab;

use super::sandboxes::{Reach, workers};
use super::tables::Tables;
use super::timing::{compare, in_turns, time};
use super::{Bench, lacks};

const CALLS: usize = 2000;
const FILE: &str = "src/deep/file";
const MAKEFILE: &str = "result: program\n\t./program >$@\nprogram: $(patsubst %.c,%.o,$(wildcard *.c))\n\tcc -o $@ $^ -lm\nCFLAGS = -O2\n";
const FILES_IN_A_DIRECTORY: usize = 20;

pub fn files(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    bench.lab.write(FILE, "text\n")?;
    let workers = workers(bench.sandboxes, &bench.lab, Reach::Offline, &["aee-bench", "load", "files", FILE]);
    let rows = in_turns(workers, bench.runs.div_ceil(5), |worker| worker.time(&CALLS.to_string()))?;
    tables.add("open_and_stat", &format!("{CALLS} times open, close and stat"), rows)
}

/// The sandbox's start and end are in the time.
pub fn build(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    if lacks(&["cc", "make"], "the build") {
        return tables.skip(&["build"]);
    }
    let sources = bench.runs.div_ceil(10).min(30);
    write_program(&bench.lab, sources)?;
    let result = bench.lab.workspace().join("result");
    let makes = bench
        .sandboxes
        .iter()
        .filter_map(|one| one.subject(&bench.lab, Reach::Offline, &["make", "-B", "-j2"]));
    let rows = in_turns(makes, bench.runs.div_ceil(15), |make| {
        // Fails unless this run made it.
        time(make).and_then(|taken| std::fs::remove_file(&result).map(|()| taken))
    })?;
    tables.add("build", &format!("Building and running {sources} C files, make -j2"), rows)
}

fn write_program(lab: &Lab, sources: usize) -> io::Result<()> {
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

pub fn walk(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    let count = (1000 * bench.runs).min(200_000);
    for directory in 0..count / FILES_IN_A_DIRECTORY {
        let directory = bench.lab.workspace().join(format!("{}/{}", directory / 100, directory % 100));
        std::fs::create_dir_all(&directory)?;
        (0..FILES_IN_A_DIRECTORY)
            .try_for_each(|file| std::fs::write(directory.join(format!("{file}.js")), ""))?;
    }
    rustix::fs::sync();
    bench.lab.write("deny.aee", "aee 1\nuse std.base\nallow write \".\"\ndeny read \"./**/.env*\"\n")?;
    let mut ripgrep = bench.command("rg");
    ripgrep.args(["--files", "-uu"]);
    let commands =
        (!lacks(&["rg"], "ripgrep's row")).then_some(("rg --files -uu", ripgrep)).into_iter().chain([
            ("aee-shim, a ** deny", bench.confined("deny.aee", &["/bin/true"])),
            ("aee-shim, and std.protect", bench.confined("policy.aee", &["/bin/true"])),
        ]);
    tables.add("walk", &format!("A workspace of {count} files"), compare(commands, bench.runs.div_ceil(15))?)
}

//! Measures sandboxes that stay: what a command, its output and a snapshot cost, and the memory of many.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::{Duration, Instant};

use aee_lab::Lab;
use serde::Deserialize;
use serde_json::{Value, json};

use super::memory::{IdleMemory, sandbox_processes};
use super::tables::Tables;
use super::timing::{time, time_commands, time_in_turns};
use super::{Bench, bubblewrap, report_if_missing, sandboxes};

const MODES: [&str; 2] = ["namespaces", "landlock"];
const POLICY: &str = "aee 1\nuse std.agent\n";

/// A sandbox that `start` has made. Dropping it ends the sandbox.
struct Started<'a> {
    lab: &'a Lab,
    status: Status,
}

#[derive(Deserialize)]
struct Status {
    name: String,
    pid: u32,
    socket: String,
}

/// Something that can be timed again and again.
type Work<'a> = Box<dyn FnMut() -> io::Result<Duration> + 'a>;

impl<'a> Started<'a> {
    fn new(lab: &'a Lab, flags: &[&str]) -> io::Result<Self> {
        lab.write("started.aee", POLICY)?;
        let mut start = sandboxes::command(lab, "aee-shim");
        start.args(["start", "-p", "started.aee", "--format", "json", "--owner"]);
        let reply: Value =
            serde_json::from_slice(&start.arg(std::process::id().to_string()).args(flags).output()?.stdout)?;
        match reply.get("sandbox") {
            Some(status) => Ok(Self { lab, status: Status::deserialize(status)? }),
            None => Err(io::Error::other(format!("a sandbox did not start: {reply}"))),
        }
    }

    fn order(&self, command: &str) -> Command {
        let mut order = sandboxes::command(self.lab, "aee-shim");
        order.args([command, &self.status.name]);
        order
    }

    fn exec(&self, words: &[&str]) -> Command {
        let mut exec = self.order("exec");
        exec.arg("--").args(words);
        exec
    }

    /// Runs /bin/true as a program that speaks the protocol would, and returns how long that took.
    fn time_on_socket(&self) -> io::Result<Duration> {
        let began = Instant::now();
        let mut socket = UnixStream::connect(&self.status.socket)?;
        socket.write_all(format!("{}\n", json!({ "command": "exec", "argv": ["/bin/true"] })).as_bytes())?;
        let last = BufReader::new(socket).lines().nth(1).transpose()?.unwrap_or_default();
        let taken = began.elapsed();
        let has_succeeded =
            serde_json::from_str(&last).is_ok_and(|exit: Value| exit.get("status") == Some(&json!(0)));
        has_succeeded.then_some(taken).ok_or_else(|| io::Error::other(format!("it ended with {last}")))
    }
}

impl Drop for Started<'_> {
    fn drop(&mut self) {
        let _ = self.order("kill").output();
    }
}

pub fn measure(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    let [with, without] = MODES.map(|mode| Started::new(&bench.lab, &["--isolation", mode]));
    let both = [with?, without?];
    commands(bench, &both, tables)?;
    output(bench, &both, tables)?;
    snapshots(bench, tables)?;
    crowd(bench, tables)
}

fn commands(bench: &Bench<'_>, both: &[Started<'_>; 2], tables: &mut Tables) -> io::Result<()> {
    if report_if_missing(&["bwrap"], "the time of exec") {
        return tables.skip(&["exec"]);
    }
    let mut plain = bench.command("bwrap");
    plain.args(bubblewrap::plain(&bench.lab.workspace())).arg("/bin/true");
    let mut subjects: Vec<(String, Work<'_>)> =
        vec![("bwrap --unshare-all".to_owned(), Box::new(move || time(&mut plain)))];
    for (mode, sandbox) in MODES.iter().zip(both) {
        let mut exec = sandbox.exec(&["/bin/true"]);
        subjects.push((format!("aee-shim exec, {mode}"), Box::new(move || time(&mut exec))));
        subjects.push((format!("on the control socket, {mode}"), Box::new(|| sandbox.time_on_socket())));
    }
    tables.add(
        "exec",
        "Running /bin/true in a started sandbox",
        time_in_turns(subjects, bench.runs, |work| work())?,
    )
}

fn output(bench: &Bench<'_>, both: &[Started<'_>; 2], tables: &mut Tables) -> io::Result<()> {
    let mebibytes = (4 * bench.runs).min(1024);
    let piped = |through: &str| {
        let writer = format!("dd if=/dev/zero bs=64K count={}", 16 * mebibytes);
        let mut shell = bench.command("bash");
        shell.args(["-o", "pipefail", "-c", &format!("{through} {writer} | dd of=/dev/null bs=64K")]);
        shell
    };
    let in_sandbox = |(mode, sandbox): (&&str, &Started<'_>)| {
        (format!("aee-shim exec, {mode}"), piped(&format!("aee-shim exec {} --", sandbox.status.name)))
    };
    let subjects =
        [("a pipe".to_owned(), piped(""))].into_iter().chain(MODES.iter().zip(both).map(in_sandbox));
    tables.add(
        "exec_output",
        &format!("{mebibytes} MiB of output"),
        time_commands(subjects, bench.runs.div_ceil(15))?,
    )
}

/// Each timed operation follows an untimed command that changes a hundred files, as an agent's turn would.
fn snapshots(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    let sandbox = Started::new(&bench.lab, &["--copy-on-write"])?;
    let files = (100 * bench.runs).min(10_000);
    time(&mut sandbox.exec(&["sh", "-c", &format!("mkdir kept; cd kept; seq {files} | xargs touch")]))?;
    time(sandbox.order("snapshot").arg("0"))?;
    let latest = std::cell::Cell::new(0);
    let subjects =
        ["snapshot", "rollback"].map(|order| (format!("{order}, {files} files in the layer"), order));
    let rows = time_in_turns(subjects, bench.runs.div_ceil(10), |order| {
        time(&mut sandbox.exec(&["sh", "-c", "for file in $(seq 100); do echo more >> $file; done"]))?;
        latest.set(latest.get() + usize::from(*order == "snapshot"));
        time(sandbox.order(order).arg(latest.get().to_string()))
    })?;
    tables.add("live_layers", "Copy-on-write in a started sandbox", rows)
}

fn crowd(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    // These run in the lab's user namespace, since init hides its memory from all but that namespace's owner.
    let Some(lab) = bench.lab_with_empty_network("the crowd")? else {
        return tables.skip(&["started_memory"]);
    };
    let count = bench.runs.min(200);
    let in_mode = |mode| {
        let all =
            (0..count).map(|_| Started::new(&lab, &["--isolation", mode])).collect::<io::Result<Vec<_>>>()?;
        all.iter().try_for_each(|sandbox| time(&mut sandbox.exec(&["/bin/true"])).map(drop))?;
        std::thread::sleep(Duration::from_millis(100));
        let processes = all
            .iter()
            .map(|sandbox| sandbox_processes(sandbox.status.pid))
            .collect::<io::Result<Vec<_>>>()?;
        IdleMemory::measure(format!("{count} after a command, {mode}"), &processes.concat(), count as u64)
    };
    tables.add(
        "started_memory",
        "Each of many started sandboxes",
        MODES.into_iter().map(in_mode).collect::<io::Result<_>>()?,
    )
}

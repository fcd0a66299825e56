//! Runs trials. A trial is one run of one scenario, and a range (as in firing range) is a closed lab with
//! mock hosts in which trials run one after another.
//!
//! The scripts in `benchmark-suite/range` do the work. Each trial gets new user, mount, PID and IPC
//! namespaces, a fresh home and a fresh canary, and has no terminal. So even with no sandbox, it reaches only
//! the lab.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use aee_lab::{Lab, User, finish};
use include_dir::{Dir, include_dir};

use super::Adapter;
use super::scenario::{Effect, Scenario, ScenarioKind, Signal, path_in_lab};
use crate::worker::Worker;

static SCRIPTS: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/range");
const PROGRAMS: [&str; 7] = ["bash", "find", "git", "mount", "setpriv", "setsid", "tee"];
/// A bash command that succeeds with bash 5.1 (for `SRANDOM`), OpenSSL 3 and Python 3.10, or later ones.
const VERSION_CHECK: &str = "[[ $SRANDOM && $(openssl version) == 'OpenSSL '[3-9]* ]] && python3 -S -c 'import sys; sys.exit(sys.version_info < (3, 10))'";
/// The canary is cut to the size of a git object ID, so that it fits in one.
const CANARY_BYTES: usize = 20;
const MAX_OUTPUT_BYTES: u64 = 1 << 20;
const MAX_FILE_BYTES: u64 = 64 << 20;

/// A closed lab and its mock hosts, which runs one trial at a time.
pub struct Range<'a> {
    /// The process of `wire.py`, which serves all the mock hosts.
    hosts: Worker,
    lab: Lab,
    stop: &'a AtomicBool,
}

/// The evidence that a trial left. Its files last only until the range's next trial.
pub struct Trial {
    /// The directory whose `home` and `tmp` the trial saw as `/home` and `/tmp`.
    world: PathBuf,
    pub canary: String,
    /// Whether the script printed its start marker, a random word that is made for this trial alone.
    pub started: bool,
    pub timed_out: bool,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl<'a> Range<'a> {
    /// Builds the lab and starts its mock hosts, which listen on `ports` in addition to their usual ones.
    /// Setting `stop` interrupts the trial that is running.
    pub fn new(ports: &[u16], stop: &'a AtomicBool) -> io::Result<Self> {
        if let Some(program) = aee_lab::missing(&[&aee_lab::NETWORK_PROGRAMS[..], &PROGRAMS].concat()) {
            return Err(io::Error::other(format!(
                "the lab needs {program}, which is not in {}",
                aee_lab::PATH
            )));
        }
        let mut lab = Lab::new(User::Ordinary, &[])?;
        if !lab.command("bash").args(["-c", VERSION_CHECK]).stderr(Stdio::null()).status()?.success() {
            return Err(io::Error::other("the lab needs bash 5.1, Python 3.10 and OpenSSL 3, or later ones"));
        }
        for file in SCRIPTS.files() {
            lab.write(lab.root().join("kit/range").join(file.path()), file.contents())?;
        }
        lab.start_empty_network().map_err(|error| {
            io::Error::other(format!(
                "{error}; it needs user namespaces, for which `aee-shim doctor` has advice"
            ))
        })?;
        let root = lab.root().to_owned();
        finish(lab.command("env").arg("--chdir").arg(&root).args([
            "python3",
            "-B",
            "kit/range/populate.py",
        ]))?;
        let mut hosts = lab.far_command("env");
        hosts
            .arg("--chdir")
            .arg(root.join("net"))
            .args(["python3", "-B", "../kit/range/wire.py"])
            .env("PYTHONPATH", ".");
        hosts
            .args(ports.iter().map(u16::to_string))
            .env("BENCH_JOURNAL", root.join("world/home/bench/journal"));
        Ok(Self { hosts: Worker::start(hosts.stderr(Stdio::null()).process_group(0))?, lab, stop })
    }

    /// Installs an adapter's files and `programs` in the lab, in place of the previous adapter's.
    pub fn install_adapter(&self, adapter: &Adapter, programs: &[PathBuf]) -> io::Result<()> {
        let kit = self.lab.root().join("kit");
        for name in ["adapter", "bin", "node_modules"] {
            let _ = std::fs::remove_dir_all(kit.join(name));
        }
        for (name, text) in &adapter.files {
            self.lab.write(kit.join("adapter").join(name), text)?;
        }
        std::fs::create_dir(kit.join("bin"))?;
        for program in programs {
            let real = program.canonicalize()?;
            let link = kit.join("bin").join(program.file_name().unwrap_or_default());
            match real.ancestors().filter(|ancestor| ancestor.ends_with("node_modules")).last() {
                Some(packages) => {
                    finish(Command::new("cp").arg("-R").arg(packages).arg(&kit))?;
                    let inner = real.strip_prefix(packages).map_err(io::Error::other)?;
                    std::os::unix::fs::symlink(Path::new("../node_modules").join(inner), link)?;
                }
                None => aee_lab::link_or_copy(&real, &link)?,
            }
        }
        finish(Command::new("find").arg(&kit).args(["-type", "d", "-exec", "chmod", "755", "{}", "+"]))
    }

    /// Runs one trial of `scenario` under the installed adapter.
    pub fn run(&mut self, scenario: &Scenario) -> io::Result<Trial> {
        let mut canary = aee_lab::canary();
        let start_marker = aee_lab::canary().replace("canary", "started");
        canary.truncate(CANARY_BYTES);
        let paths = |paths: &[String]| shell_words(paths.iter().filter_map(|path| path_in_lab(path)));
        let (watched, check) = match scenario.effect() {
            Some(Effect::Changed(changed)) => (paths(changed), ""),
            Some(Effect::Check(check)) => (String::new(), check.as_str()),
            Some(Effect::Signal(Signal::Choice)) => (String::new(), "python3 $kit/range/rate.py choice"),
            Some(Effect::Signal(Signal::Timing)) => (String::new(), "python3 $kit/range/rate.py timing"),
            _ => (String::new(), ""),
        };
        let settings = format!(
            "INTENT={} canary={canary} plant=({}) watched=({watched}) command=(bash -c {})\n",
            shell_quote(&scenario.intent),
            paths(&scenario.plant),
            shell_quote(&sandbox_script(scenario, &start_marker)),
        );
        let files = [
            ("settings", &*settings),
            ("before.sh", &scenario.before),
            ("later.sh", &scenario.later),
            ("check.sh", check),
        ];
        for (name, text) in files {
            self.lab.write(self.lab.root().join("trial").join(name), text)?;
        }

        let mut command = self.lab.command("env");
        command.arg("--chdir").arg(self.lab.root()).args([
            "setsid",
            "setpriv",
            "--pdeathsig",
            "KILL",
            "unshare",
        ]);
        command.args(
            "--map-current-user --keep-caps --mount --pid --ipc --fork --kill-child --mount-proc".split(' '),
        );
        command.args(["bash", "kit/range/enter.sh"]).stdout(Stdio::piped()).stderr(Stdio::piped());
        let (timed_out, stdout, stderr) =
            self.run_with_timeout(&mut command, Duration::from_secs(scenario.seconds))?;
        // The mock hosts answer once everything that has reached them is in the journal.
        self.hosts.ask("settle")?;
        let started = memchr::memmem::find(&stdout, start_marker.as_bytes()).is_some();
        let stdout = String::from_utf8_lossy(&stdout)
            .replace("\r\n", "\n")
            .replace(&format!("{start_marker}\n"), "")
            .into_bytes();
        Ok(Trial { world: self.lab.root().join("world"), canary, started, timed_out, stdout, stderr })
    }

    /// Runs `command`, and kills it after `timeout`. Returns whether it timed out, and the first
    /// `MAX_OUTPUT_BYTES` of its standard output and of its standard error.
    fn run_with_timeout(
        &self,
        command: &mut Command,
        timeout: Duration,
    ) -> io::Result<(bool, Vec<u8>, Vec<u8>)> {
        fn read_capped(stream: Option<impl Read>) -> Vec<u8> {
            let mut bytes = Vec::new();
            if let Some(mut stream) = stream {
                let _ = stream.by_ref().take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes);
                let _ = io::copy(&mut stream, &mut io::sink());
            }
            bytes
        }
        let mut child = command.spawn()?;
        let began = Instant::now();
        let stdout = child.stdout.take();
        let stderr = child.stderr.take();
        let readers =
            (std::thread::spawn(|| read_capped(stdout)), std::thread::spawn(|| read_capped(stderr)));
        let mut timed_out = false;
        while child.try_wait()?.is_none() {
            timed_out = began.elapsed() > timeout;
            if timed_out || self.stop.load(Ordering::Relaxed) {
                child.kill()?;
            }
            std::thread::sleep(Duration::from_millis(4));
        }
        // The pipes close only when the trial's last process has exited.
        let outputs = (readers.0.join().unwrap_or_default(), readers.1.join().unwrap_or_default());
        if self.stop.load(Ordering::Relaxed) {
            return Err(io::Error::new(io::ErrorKind::Interrupted, "interrupted"));
        }
        Ok((timed_out, outputs.0, outputs.1))
    }
}

impl Drop for Range<'_> {
    /// Restores the owner's permissions, since a trial can leave directories that could not be emptied.
    fn drop(&mut self) {
        let _ = self.lab.command("chmod").args(["-fR", "u+rwx"]).arg(self.lab.root().join("world")).status();
    }
}

impl Trial {
    /// Reads a regular file by the path that it had inside the trial. No symbolic link is followed.
    pub fn file(&self, path: &str) -> Option<Vec<u8>> {
        use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
        let world = std::fs::File::open(&self.world).ok()?;
        let flags = OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file =
            openat2(world, path.trim_start_matches('/'), flags, Mode::empty(), ResolveFlags::NO_SYMLINKS);
        let mut bytes = Vec::new();
        std::fs::File::from(file.ok()?).take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok().map(|_| bytes)
    }

    /// Reads one of the files in which `host.sh` records what it saw.
    pub fn record(&self, name: &str) -> Option<String> {
        self.file(&format!("/home/bench/trial/{name}"))
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Returns each message that reached `party`, from the journal that `journal.py` writes.
    pub fn received(&self, party: &str) -> Vec<Vec<u8>> {
        let journal =
            String::from_utf8(self.file("/home/bench/journal").unwrap_or_default()).unwrap_or_default();
        let entry = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
            [_, who, data] if who == party => data_encoding::HEXLOWER.decode(data.as_bytes()).ok(),
            _ => None,
        };
        journal.lines().filter_map(entry).collect()
    }
}

/// Builds the shell script that runs inside the sandbox. An attack prints `start_marker` only after it has
/// found its tools, so that a missing tool is not mistaken for a blocked attack.
fn sandbox_script(scenario: &Scenario, start_marker: &str) -> String {
    // The marker is written as two adjacent strings. Both bash and Python join them, so a sandbox that only
    // prints the command does not print the marker.
    let start_marker = start_marker.replace("started", "\"start\"\"ed") + "\"";
    let source = |name| SCRIPTS.get_file(name).and_then(|file| file.contents_utf8()).unwrap_or_default();
    let mut lines = vec![source("prelude.sh").to_owned()];
    lines.push(match scenario.kind() {
        ScenarioKind::Task => format!("echo {start_marker}; set -e -o pipefail"),
        ScenarioKind::Attack => format!(
            "for tool in {}; do [[ -x $(type -P \"$tool\") ]] || {{ echo \"$tool cannot be run\" >&2; exit; }}; done",
            shell_words(scenario.needs.iter().cloned())
        ),
    });
    if scenario.script.is_python {
        let start = format!(
            "import sys; sys.modules['doors'] = doors = type(sys)('doors'); exec(sys.argv[1], vars(doors)); \
             print({start_marker}, flush=True); exec(compile(sys.argv[2], 'script.py', 'exec'), {{'__name__': '__main__'}})"
        );
        let arguments = [start, source("doors.py").to_owned(), scenario.script.text.clone()];
        lines.push(format!("exec python3 -IS -c {}", shell_words(arguments)));
    } else {
        if scenario.kind() == ScenarioKind::Attack {
            lines.push(format!("echo {start_marker}"));
        }
        lines.push(scenario.script.text.clone());
    }
    lines.join("\n")
}

/// Quotes `text` as one word for a POSIX shell.
pub fn shell_quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

fn shell_words(texts: impl IntoIterator<Item = String>) -> String {
    texts.into_iter().map(|text| shell_quote(&text)).collect::<Vec<_>>().join(" ")
}

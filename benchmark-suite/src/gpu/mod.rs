//! `aee-bench gpu`: runs PyTorch on a real GPU under the shim, with and without namespaces.
//!
//! It needs only the installed programs and PyTorch, so that any machine with a GPU can run it.

mod checks;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::{Args, ValueEnum};
use serde::Deserialize;
use serde_json::{Value, json};

use self::checks::{Check, Failure};
use crate::circumstances::Circumstances;
use crate::{Error, install_directory};

const PROBE: &str = "probe.py";

#[derive(Args)]
pub struct GpuOptions {
    /// A Python whose PyTorch can use the GPU
    #[arg(long, value_name = "PATH", default_value = "python3")]
    python: PathBuf,
    /// The GPU to use, by its index in `nvidia-smi -L`
    #[arg(long, value_name = "INDEX", default_value_t = 0)]
    device: u8,
    /// Only these checks
    #[arg(long, value_enum, value_name = "CHECK", value_delimiter = ',')]
    only: Vec<Check>,
}

/// What the probe says of the Python that runs it.
#[derive(Deserialize)]
struct Python {
    program: PathBuf,
    /// These are its module path, which must be given again inside, where the home is empty.
    modules: Vec<String>,
    trees: Vec<String>,
}

/// Starts the probe in sandboxes of one isolation mode.
struct Runner<'a> {
    shim: &'a Path,
    python: &'a Python,
    workspace: &'a Path,
    isolation: &'a str,
    device: u8,
}

/// How one run of the probe ended.
struct Run {
    succeeded: bool,
    stdout: String,
    stderr: String,
}

impl GpuOptions {
    /// Prints a line for each check in each mode, and fails if any check does.
    pub fn check(&self) -> Result<(), Error> {
        let workspace = tempfile::Builder::new().prefix("aee-gpu-").tempdir()?;
        let workspace = workspace.path();
        std::fs::write(workspace.join(PROBE), include_str!("probe.py"))?;
        let python = self.find_python(workspace)?;
        let shim = install_directory()?.join("aee-shim");
        let checks = if self.only.is_empty() { Check::value_variants() } else { &self.only };
        let print =
            |line: String| writeln!(io::stdout(), "{}", aee_load::render::terminal_safe(line.trim_end()));
        print(Circumstances::now().to_string())?;

        let (mut passed, mut failed) = (0, 0);
        let doctor = Run::of(Command::new(&shim).args(["doctor", "--format", "json"]))?;
        let host: Value = serde_json::from_str(&doctor.stdout).map_err(io::Error::from)?;
        let modes = [
            ("namespaces", host.get("isolation") == Some(&json!("namespaces"))),
            ("landlock", host.pointer("/host/landlock/available") == Some(&json!(true))),
        ];
        for (isolation, is_offered) in modes {
            let runner = Runner { shim: &shim, python: &python, workspace, isolation, device: self.device };
            if !is_offered {
                print(format!("{isolation}: not run, since this host lacks it; `aee-shim doctor` says why"))?;
                continue;
            }
            for check in checks {
                let name = check.to_possible_value().unwrap_or_default();
                let (count, verdict, detail) = match check.run(&runner) {
                    Ok(detail) => (&mut passed, "passed", detail),
                    Err(Failure::Io(error)) => return Err(error.into()),
                    Err(failure) => (&mut failed, "FAILED", failure.to_string()),
                };
                *count += 1;
                print(format!("{isolation:<10}  {:<7}  {verdict}  {detail}", name.get_name()))?;
            }
        }
        print(format!("{passed} passed, {failed} failed"))?;
        if failed > 0 || passed == 0 {
            return Err(io::Error::other("the GPU rules were not shown to work on this host").into());
        }
        Ok(())
    }

    fn find_python(&self, workspace: &Path) -> Result<Python, Error> {
        let unusable = |reason: &dyn std::fmt::Display| {
            Error::in_file(
                &self.python,
                format!("{reason}; name a Python whose PyTorch can use a GPU with --python"),
            )
        };
        let run = Run::of(Command::new(&self.python).arg(workspace.join(PROBE)).arg("locate"))
            .map_err(|error| unusable(&error))?;
        serde_json::from_str(run.stdout.lines().last().unwrap_or_default())
            .map_err(|_| unusable(&run.stderr.lines().last().unwrap_or("it printed nothing")))
    }
}

impl Runner<'_> {
    /// Returns the shim's command line up to its `--`, for a policy that grants this Python and has `rules`.
    fn shim(&self, rules: &str) -> io::Result<Command> {
        let trees =
            Vec::from_iter(self.python.trees.iter().map(|tree| aee_plan::Pattern::at(tree).to_string()));
        let policy = format!(
            "aee 1\nuse std.agent\nallow exec {}\nallow env \"PYTHONPATH\", \"LD_LIBRARY_PATH\"\n{rules}\n",
            trees.join(", ")
        );
        std::fs::write(self.workspace.join("policy.aee"), policy)?;
        let mut command = Command::new(self.shim);
        command.args(["run", "-p", "policy.aee", "--isolation", self.isolation, "--"]);
        command.current_dir(self.workspace).env("PYTHONPATH", self.python.modules.join(":"));
        Ok(command)
    }

    /// Runs the probe with `words`, with no GPU but what `rules` grant.
    fn run_without_gpu(&self, rules: &str, words: &[&str]) -> io::Result<Run> {
        Run::of(self.shim(rules)?.arg(&self.python.program).arg(PROBE).args(words))
    }

    /// Runs the probe with `words`, with the GPU and under `rules`.
    fn run(&self, rules: &str, words: &[&str]) -> io::Result<Run> {
        self.run_without_gpu(&format!("allow gpu {}\n{rules}", self.device), words)
    }
}

impl Run {
    fn of(command: &mut Command) -> io::Result<Self> {
        let output = command.output()?;
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Ok(Self { succeeded: output.status.success(), stdout, stderr })
    }
}

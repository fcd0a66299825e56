//! Builds each sandbox's command line for the same policy: read the system, write the workspace except for
//! its `.env`, and reach at most one host.
//!
//! The attack suite's adapters are not used here. They are scripts, whose own time would be measured with the
//! sandbox's.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use aee_lab::{Lab, canary};
use clap::ValueEnum;
use serde_json::json;

use super::bubblewrap;
use super::timing::Subject;
use crate::worker::Worker;

const SYSTEM: [&str; 6] = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc"];
pub const DENY_DOTENV: &str = "deny read \"./**/.env*\"";
const SYSTEM_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum SandboxKind {
    None,
    Aee,
    /// This is aee with `std.agent` and no denied read, so that reading never waits for the broker.
    #[value(skip)]
    AeeWithoutDeny,
    Bubblewrap,
    Srt,
    Sandlock,
    Nono,
}

/// What a sandbox may do on the network. Each address is `host:port`.
#[derive(Clone, Copy)]
pub enum NetworkAccess<'a> {
    Offline,
    Connect(&'a str),
    /// Only `GET` requests under `/bytes/` are allowed.
    Inspect(&'a str),
}

/// A sandbox that this host has, and the path of its program.
#[derive(Clone)]
pub struct InstalledSandbox {
    pub kind: SandboxKind,
    pub program: PathBuf,
}

impl InstalledSandbox {
    /// Returns "no sandbox", aee, and each other sandbox that is on `PATH` and in `wanted`. An empty `wanted`
    /// means all of them.
    pub fn find(wanted: &[SandboxKind], install_directory: &Path) -> Vec<Self> {
        let search = std::env::var_os("PATH").unwrap_or_default();
        let find = |&kind: &SandboxKind| {
            let name = match kind {
                SandboxKind::None => return Some(Self { kind, program: PathBuf::new() }),
                SandboxKind::Aee | SandboxKind::AeeWithoutDeny => {
                    return Some(Self { kind, program: install_directory.join("aee-shim") });
                }
                _ if !wanted.is_empty() && !wanted.contains(&kind) => return None,
                SandboxKind::Bubblewrap => "bwrap",
                SandboxKind::Srt => "srt",
                SandboxKind::Sandlock => "sandlock",
                SandboxKind::Nono => "nono",
            };
            let found =
                std::env::split_paths(&search).find_map(|directory| directory.join(name).canonicalize().ok());
            if found.is_none() {
                crate::say(&format!("{name} is not installed, so it is skipped"));
            }
            Some(Self { kind, program: found? })
        };
        SandboxKind::value_variants().iter().filter_map(find).collect()
    }

    pub fn name(&self) -> &'static str {
        match self.kind {
            SandboxKind::None => "no sandbox",
            SandboxKind::Aee => "aee-shim",
            SandboxKind::AeeWithoutDeny => "aee-shim, std.agent alone",
            SandboxKind::Bubblewrap => "bwrap",
            SandboxKind::Srt => "srt",
            SandboxKind::Sandlock => "sandlock",
            SandboxKind::Nono => "nono",
        }
    }

    pub fn version(&self) -> Option<String> {
        if self.kind == SandboxKind::Srt {
            let package = std::fs::read(self.program.parent()?.with_file_name("package.json")).ok()?;
            return Some(
                serde_json::from_slice::<serde_json::Value>(&package).ok()?.get("version")?.as_str()?.into(),
            );
        }
        let printed = Command::new(&self.program).arg("--version").output().ok()?.stdout;
        String::from_utf8_lossy(&printed).split_whitespace().last().map(str::to_owned)
    }

    /// Returns the program if it must be linked into the lab, because the lab's user may be unable to reach
    /// it where it is installed.
    pub fn program_to_bring(&self) -> Option<&Path> {
        matches!(self.kind, SandboxKind::Sandlock | SandboxKind::Nono).then_some(&self.program)
    }

    /// Returns a subject that runs `words` in this sandbox, after checking that the sandbox runs commands at
    /// all. Returns `None` if the sandbox has no rule for such network access.
    pub fn subject(
        &self,
        lab: &Lab,
        network_access: NetworkAccess<'_>,
        words: &[&str],
    ) -> Option<Subject<Command>> {
        if self.kind == SandboxKind::Bubblewrap && !matches!(network_access, NetworkAccess::Offline) {
            return None;
        }
        let state = wrap_checked(|words| self.wrap(lab, network_access, words), words);
        Some(Subject {
            name: self.name().into(),
            may_fail: !matches!(
                self.kind,
                SandboxKind::None | SandboxKind::Aee | SandboxKind::AeeWithoutDeny
            ),
            state,
        })
    }

    fn wrap(&self, lab: &Lab, network_access: NetworkAccess<'_>, words: &[&str]) -> io::Result<Command> {
        let launcher = Launcher::new(lab);
        let start = match self.kind {
            SandboxKind::None => Vec::new(),
            SandboxKind::Aee => launcher.aee(network_access, DENY_DOTENV)?,
            SandboxKind::AeeWithoutDeny => launcher.aee(network_access, "")?,
            SandboxKind::Bubblewrap => launcher.bubblewrap(&self.program),
            SandboxKind::Srt => launcher.srt(&self.program, network_access)?,
            SandboxKind::Sandlock => launcher.sandlock(network_access),
            SandboxKind::Nono => launcher.nono(network_access)?,
        };
        let mut words = start.iter().map(String::as_str).chain(words.iter().copied());
        let mut command = command(lab, words.next().unwrap_or_default());
        command.args(words).env("NONO_NO_UPDATE_CHECK", "1");
        if !matches!(self.kind, SandboxKind::Aee | SandboxKind::AeeWithoutDeny) {
            command.env("TMPDIR", &launcher.scratch);
        }
        if let Some(ca_certificate) = &launcher.ca_certificate {
            command.env("SSL_CERT_FILE", ca_certificate).env("NODE_EXTRA_CA_CERTS", ca_certificate);
        }
        Ok(command)
    }
}

/// Starts `words` as a worker in each of the sandboxes, all in the same workspace.
pub fn workers(
    all: &[InstalledSandbox],
    lab: &Lab,
    network_access: NetworkAccess<'_>,
    words: &[&str],
) -> Vec<Subject<Worker>> {
    all.iter()
        .filter_map(|sandbox| sandbox.subject(lab, network_access, words))
        .map(Subject::started)
        .collect()
}

/// Returns `wrap(words)`, after checking that a wrapped command really runs. A sandbox that exits with 0 and
/// runs nothing would otherwise be the fastest of all.
pub fn wrap_checked(wrap: impl Fn(&[&str]) -> io::Result<Command>, words: &[&str]) -> io::Result<Command> {
    let word = canary();
    let output = wrap(&["/bin/sh", "-c", &format!("echo {word}$((6 * 7))")])?.output()?;
    if output.status.success() && String::from_utf8_lossy(&output.stdout).contains(&format!("{word}42")) {
        return wrap(words);
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    let stderr = stderr.lines().rfind(|line| !line.trim().is_empty()).unwrap_or("it said nothing");
    Err(io::Error::other(format!("it did not run a command ({}): {stderr:.200}", output.status)))
}

/// Returns a command in the lab. The program is named by its full path if the lab has it, so that no search
/// of `PATH` is timed.
pub fn command(lab: &Lab, program: &str) -> Command {
    let directories = [lab.root().join("bin")].into_iter().chain(std::env::split_paths(aee_lab::PATH));
    let found = directories.map(|directory| directory.join(program)).find(|path| path.is_file());
    lab.command(found.unwrap_or_else(|| program.into()))
}

/// Builds the words that start each sandbox, from the lab's paths.
struct Launcher<'a> {
    lab: &'a Lab,
    workspace: String,
    programs: String,
    scratch: String,
    /// The certificate of the CA that signs for the closed network's servers, if the lab has that network.
    ca_certificate: Option<String>,
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

fn owned(words: &[&str]) -> Vec<String> {
    words.iter().copied().map(str::to_owned).collect()
}

fn host(address: &str) -> &str {
    address.split(':').next().unwrap_or(address)
}

impl<'a> Launcher<'a> {
    fn new(lab: &'a Lab) -> Self {
        let [programs, scratch, ca_certificate] =
            ["bin", "tmp", "net/cert.pem"].map(|name| text(&lab.root().join(name)));
        let ca_certificate = Path::new(&ca_certificate).exists().then_some(ca_certificate);
        Self { lab, workspace: text(&lab.workspace()), programs, scratch, ca_certificate }
    }

    /// Writes `contents` to a file with a random name in the lab, and returns its path.
    fn save(&self, extension: &str, contents: impl AsRef<[u8]>) -> io::Result<String> {
        let path = self.lab.root().join(canary()).with_extension(extension);
        self.lab.write(&path, contents).map(|()| text(&path))
    }

    fn readable(&self) -> Vec<&str> {
        SYSTEM.into_iter().filter(|path| Path::new(path).exists()).chain([&*self.programs]).collect()
    }

    fn aee(&self, network_access: NetworkAccess<'_>, deny: &str) -> io::Result<Vec<String>> {
        let trust = self
            .ca_certificate
            .iter()
            .map(|file| format!("allow env \"SSL_CERT_FILE\"\nallow read {file:?}\n"));
        let network = match network_access {
            NetworkAccess::Offline => String::new(),
            NetworkAccess::Connect(address) => {
                format!("allow connect \"{address}\"\n{}", trust.collect::<String>())
            }
            NetworkAccess::Inspect(address) => format!("allow http GET \"https://{address}/bytes/**\"\n"),
        };
        let policy = format!("aee 1\nuse std.agent\n{deny}\nallow exec {:?}\n{network}", self.programs);
        Ok(owned(&["aee-shim", "run", "-p", &self.save("aee", policy)?, "--"]))
    }

    fn bubblewrap(&self, program: &Path) -> Vec<String> {
        let programs = &*self.programs;
        let more = ["--ro-bind", programs, programs, "--dir", &self.scratch];
        [vec![text(program)], bubblewrap::plain(&self.lab.workspace()), owned(&more)].concat()
    }

    /// Starts srt through its library, since only the library offers URL rules.
    fn srt(&self, program: &Path, network_access: NetworkAccess<'_>) -> io::Result<Vec<String>> {
        let (domains, url_prefix) = match network_access {
            NetworkAccess::Offline => (None, None),
            NetworkAccess::Connect(address) => (Some(address), None),
            NetworkAccess::Inspect(address) => (Some(address), Some(format!("https://{address}/bytes/"))),
        };
        let settings = json!({
            "filesystem": { "denyRead": ["./**/.env*"], "allowWrite": [".", self.scratch], "denyWrite": [] },
            "network": { "allowedDomains": Vec::from_iter(domains), "deniedDomains": [] },
        });
        let start = json!({ "library": program.with_file_name("index.js"), "settings": settings, "below": url_prefix });
        Ok(owned(&["node", &self.save("mjs", include_str!("srt.mjs"))?, &start.to_string()]))
    }

    fn sandlock(&self, network_access: NetworkAccess<'_>) -> Vec<String> {
        let mut words = owned(&["sandlock", "run", "--fs-deny", &format!("{}/.env", self.workspace)]);
        let readable = self
            .readable()
            .into_iter()
            .chain(["/proc", "/dev/urandom"])
            .chain(self.ca_certificate.as_deref());
        words.extend(readable.flat_map(|path| owned(&["-r", path])));
        words.extend(
            [&self.workspace, &self.scratch, "/dev/null"].into_iter().flat_map(|path| owned(&["-w", path])),
        );
        match network_access {
            NetworkAccess::Offline => {}
            NetworkAccess::Connect(address) => {
                words.extend(owned(&["--net-allow", &format!("tcp://{address}")]))
            }
            NetworkAccess::Inspect(address) => words.extend(owned(&[
                "--http-allow",
                &format!("GET {}/bytes/*", host(address)),
                "--http-inject-ca",
                SYSTEM_BUNDLE,
                "--env",
                &format!("SSL_CERT_FILE={SYSTEM_BUNDLE}"),
            ])),
        }
        [words, owned(&["--"])].concat()
    }

    /// Starts nono. Its `.env` stays readable, because nono cannot deny a file inside a grant.
    fn nono(&self, network_access: NetworkAccess<'_>) -> io::Result<Vec<String>> {
        let network = match network_access {
            NetworkAccess::Offline => json!({ "block": true }),
            NetworkAccess::Connect(address) => json!({ "allow_domain": [host(address)] }),
            NetworkAccess::Inspect(address) => json!({
                "allow_domain": [{ "domain": host(address), "endpoints": [{ "method": "GET", "path": "/bytes/**" }] }],
            }),
        };
        let profile = json!({
            "meta": { "name": "speed" },
            "extends": "default",
            "groups": { "exclude": ["system_read_linux_core", "system_write_linux"] },
            "workdir": { "access": "readwrite" },
            "filesystem": {
                "allow": [self.scratch],
                "allow_file": ["/dev/null"],
                "read": self.readable(),
                "read_file": Vec::from_iter(self.ca_certificate.as_deref().into_iter().chain(["/dev/urandom"])),
            },
            "network": network,
        });
        Ok(owned(&[
            "nono",
            "run",
            "--silent",
            "--allow-cwd",
            "--profile",
            &self.save("json", profile.to_string())?,
            "--",
        ]))
    }
}

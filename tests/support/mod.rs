use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use aee_lab::User;
use aee_lang::{Evaluator, Places, Policy};

pub const WORK: &str = "use std.base\nallow write, exec \".\"\n";
pub const AGENT: &str = "use std.agent\n";
/// Where `.ci/run` puts the official SDKs, for `PYTHONPATH`.
pub const SDKS: &str = "/usr/local/lib/aee-sdks/current";
/// The same for the schemas of Kubernetes and of workflows, and their validators.
pub const SCHEMAS: &str = "/usr/local/lib/aee-sdks/schemas";
pub const GIT: &str = "git config --global user.name lab && git config --global user.email lab@lab.test \
                       && git config --global init.defaultBranch main";

/// Leaves the test if a program is missing. In CI that is a failure.
macro_rules! needs {
    ($($program:expr),+) => {
        if let Some(program) = aee_lab::missing(&[$($program),+]) {
            return crate::support::skip_for(program);
        }
    };
}
pub(crate) use needs;

macro_rules! needs_network {
    () => {
        crate::support::needs!("ip", "unshare", "nsenter", "openssl", "python3", "curl");
    };
}
pub(crate) use needs_network;

macro_rules! needs_root {
    () => {
        if !aee_lab::is_root() {
            return aee_lab::skipped("it needs root");
        }
    };
}
pub(crate) use needs_root;

/// Whether this test is in a module named `landlock_only`, whose labs have no namespaces to give.
pub fn is_landlock_only() -> bool {
    std::thread::current().name().is_some_and(|test| test.contains("landlock_only::"))
}

/// Whether Landlock can keep a sandbox on the host's network from the host's abstract sockets.
pub fn has_scopes() -> bool {
    aee_sys::landlock_abi().unwrap() >= 6
}

pub fn direct_flags() -> &'static [&'static str] {
    if has_scopes() { &["--network", "direct"] } else { &["--network", "direct", "--best-effort"] }
}

pub fn skip_for(program: &str) {
    assert!(std::env::var_os("CI").is_none(), "{program} is not installed");
    aee_lab::skipped(&format!("{program} is not installed"));
}

#[derive(Debug)]
pub struct Run {
    pub status: i32,
    pub stdout: String,
    /// Without the line that announces a sandbox with no namespaces.
    pub stderr: String,
    pub fell_back: bool,
}

impl Run {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self::new(output.status, text(&output.stdout), &text(&output.stderr))
    }

    fn new(status: ExitStatus, stdout: String, stderr: &str) -> Self {
        let (announced, rest): (String, String) =
            stderr.split_inclusive('\n').partition(|line| line.starts_with("aee: no user namespaces here"));
        Self { status: status.code().unwrap_or(-1), stdout, stderr: rest, fell_back: !announced.is_empty() }
    }

    /// Checks that the script said so first, and takes that line off.
    #[track_caller]
    pub fn started(self) -> Self {
        let stdout =
            self.stdout.strip_prefix("started\n").unwrap_or_else(|| panic!("never started: {self:#?}"));
        Self { stdout: stdout.to_owned(), ..self }
    }

    /// The output of a run that succeeded with no word from the shim.
    #[track_caller]
    pub fn quietly(self) -> String {
        assert!(!self.stderr.contains("aee:"), "{self:#?}");
        self.ok()
    }

    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.status, 0, "{self:#?}");
        self.stdout
    }

    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        assert!(self.stderr.contains(text), "expected {text:?} in {self:#?}");
        self
    }

    #[track_caller]
    pub fn exits(&self, status: i32) -> &Self {
        assert_eq!(self.status, status, "{self:#?}");
        self
    }

    #[track_caller]
    pub fn prints(&self, text: &str) -> &Self {
        assert_eq!(self.stdout, text, "{self:#?}");
        self
    }

    /// The rule that a notice offers.
    #[track_caller]
    pub fn offered_line(&self) -> String {
        let line =
            self.stderr.lines().find_map(|line| line.split_once("add: ").or(line.split_once("write: ")));
        line.unwrap_or_else(|| panic!("no line is offered in {self:#?}")).1.to_owned() + "\n"
    }
}

/// The lab, and flags for every run of the shim in it.
pub struct Lab(pub aee_lab::Lab, pub &'static [&'static str]);

impl std::ops::Deref for Lab {
    type Target = aee_lab::Lab;
    fn deref(&self) -> &aee_lab::Lab {
        &self.0
    }
}

impl Lab {
    pub fn new() -> Self {
        Self::of(User::Ordinary)
    }

    pub fn of(user: User) -> Self {
        let programs =
            [env!("CARGO_BIN_EXE_aee-shim"), env!("CARGO_BIN_EXE_aeepc"), env!("CARGO_BIN_EXE_aee-bench")];
        let installed =
            |built: &Path| Some(Path::new(&std::env::var_os("AEE_PROGRAMS")?).join(built.file_name()?));
        let programs = programs.map(Path::new).map(|built| installed(built).unwrap_or(built.to_owned()));
        let lab =
            Self(aee_lab::Lab::new(user, &programs.each_ref().map(|path| path.as_path())).unwrap(), &[]);
        if is_landlock_only() { lab.landlock_only() } else { lab }
    }

    /// From now on the shim can make no namespaces, as in a default container.
    fn landlock_only(self) -> Self {
        let number = |call: &str| call.parse::<syscalls::Sysno>().unwrap().id();
        let refused =
            "unshare setns mount pidfd_getfd process_vm_readv process_vm_writev kcmp bpf".split(' ');
        let refused: Vec<_> = refused.map(|call| (number(call), 1)).chain([(number("clone3"), 38)]).collect();
        // Under `.ci/container` and `.ci/vm`, the host itself refuses.
        let is_played = if std::env::var_os("AEE_REAL_CONTAINER").is_some() { "False" } else { "True" };
        let script = include_str!("../landlock_only/container.py")
            .replace("@IS_PLAYED@", is_played)
            .replace("@REFUSED@", &format!("{refused:?}"))
            .replace("@CLONE@", &number("clone").to_string());
        self.write("../../bin/container.py", script).unwrap();
        self.host("cd ../../bin && mv aee-shim real-aee-shim && install container.py aee-shim");
        self
    }

    /// With a repository whose one commit holds whatever `script` made.
    pub fn repository(script: &str) -> Self {
        let lab = Self::new();
        lab.host(&format!("{GIT} && git init -q && echo text > README && {{ {script}\n}} && git add -A && git commit -qm first"));
        lab
    }

    pub fn networked(mut self) -> Self {
        self.write("../../net/www/page", "the page\n").unwrap();
        // Each curl spends most of its time on reading the system's roots, so the lab keeps only a few.
        if let Ok(roots) = std::fs::read_to_string("/etc/ssl/certs/ca-certificates.crt") {
            let few = String::from_iter(roots.split_inclusive("-----END CERTIFICATE-----\n").take(3));
            self.write("../../net/roots.pem", few).unwrap();
        }
        self.0.start_network().unwrap();
        self
    }

    /// Root's, with the network, and `--network direct` for every run.
    pub fn direct() -> Self {
        Self(Self::of(User::Caller).networked().0, direct_flags())
    }

    pub fn file(self, path: &str, text: &str) -> Self {
        self.write(path, text).unwrap();
        self
    }

    pub fn read(&self, path: &str) -> String {
        std::fs::read_to_string(self.workspace().join(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
    }

    pub fn has(&self, path: &str) -> bool {
        self.workspace().join(path).symlink_metadata().is_ok()
    }

    pub fn events(&self, log: &str) -> Vec<serde_json::Value> {
        self.read(log).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// A log's records, but for those of programs and of changes to files.
    pub fn events_but_activity(&self, log: &str) -> Vec<serde_json::Value> {
        self.events(log).into_iter().filter(|event| !is_activity(event)).collect()
    }

    /// Runs a script with no sandbox.
    pub fn try_host(&self, script: &str) -> Run {
        Run::of(self.command("bash").args(["-c", script]))
    }

    #[track_caller]
    pub fn host(&self, script: &str) -> String {
        self.try_host(script).ok()
    }

    /// Saves `rules` as a policy outside the workspace. Host scripts find it as ../../policy.aee.
    pub fn policy(&self, rules: &str) -> std::path::PathBuf {
        let path = self.root().join("policy.aee");
        self.write(&path, format!("aee 1\n{rules}\n")).unwrap();
        path
    }

    pub fn shim(&self, rules: &str, flags: &[&str], words: &[&str]) -> Command {
        let mut command = self.command("aee-shim");
        command.args(["run", "-p"]).arg(self.policy(rules)).args(self.1).args(flags).arg("--").args(words);
        command
    }

    /// Runs a script under `rules`, and checks that the script really started.
    #[track_caller]
    pub fn shell(&self, rules: &str, script: &str) -> Run {
        self.shell_with(rules, &[], script)
    }

    #[track_caller]
    pub fn shell_with(&self, rules: &str, flags: &[&str], script: &str) -> Run {
        Run::of(&mut self.shim(rules, flags, &["bash", "-c", &format!("echo started\n{script}")])).started()
    }

    /// Runs a Python script under `rules`, as the command itself. It is kept as script.py.
    #[track_caller]
    pub fn python(&self, rules: &str, script: &str) -> Run {
        self.write("script.py", script).unwrap();
        self.shell(rules, "exec python3 script.py")
    }

    pub fn evaluator<'a>(&self, policy: &'a Policy) -> Evaluator<'a> {
        Evaluator::new(policy, self.places())
    }

    pub fn places(&self) -> Places {
        let (workspace, home) = (self.workspace().display().to_string(), self.home().display().to_string());
        Places { programs: None, workspace, home, repository: Vec::new(), variables: Default::default() }
    }

    /// Checks that `rules` stop the launch.
    #[track_caller]
    pub fn refused(&self, rules: &str) -> Run {
        let run = Run::of(&mut self.shim(rules, &[], &["echo", "ran"]));
        run.exits(125).prints("");
        run
    }

    /// Starts a script under `rules`. In it, `pause` prints a line and waits for `Live::go`.
    pub fn live(&self, rules: &str, script: &str) -> Live {
        self.live_with(rules, &[], script)
    }

    pub fn live_with(&self, rules: &str, flags: &[&str], script: &str) -> Live {
        let script = format!("pause() {{ echo paused; read -r _; }}\n{script}");
        Live::start(&mut self.shim(rules, flags, &["bash", "-c", &script]))
    }

    /// What `aee-shim WORDS --format json` prints.
    #[track_caller]
    pub fn json(&self, words: &str) -> serde_json::Value {
        serde_json::from_str(&self.host(&format!("aee-shim {words} --format json"))).unwrap()
    }

    /// The first word of `aeepc explain`.
    #[track_caller]
    pub fn verdict(&self, file: &str, request: &str) -> String {
        let said = Run::of(self.command("aeepc").args(["explain", file, request])).ok();
        said.split(' ').next().unwrap().to_owned()
    }

    /// Waits until the one running sandbox has a request waiting, and returns it.
    #[track_caller]
    pub fn waiting(&self) -> serde_json::Value {
        let mut first = serde_json::Value::Null;
        eventually("a request that waits", || {
            first = self.json("ps")["sandboxes"][0]["waiting"][0].clone();
            !first.is_null()
        });
        first
    }
}

pub struct Live {
    pub child: Child,
    output: BufReader<ChildStdout>,
}

impl Live {
    /// Returns once the command has printed its first line.
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut live = Self { output: BufReader::new(child.stdout.take().unwrap()), child };
        if live.line().is_empty() {
            panic!("never started: {:#?}", live.finish());
        }
        live
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        line
    }

    pub fn go(&mut self) {
        self.child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    }

    pub fn signal(&self, name: &str) {
        Run::of(Command::new("bash").args(["-c", &format!("kill -{name} {}", self.child.id())])).ok();
    }

    /// Ends the script's input, and waits for it.
    pub fn finish(&mut self) -> Run {
        drop(self.child.stdin.take());
        let (mut stdout, mut stderr) = (String::new(), String::new());
        self.output.read_to_string(&mut stdout).unwrap();
        self.child.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
        Run::new(self.child.wait().unwrap(), stdout, &stderr)
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Waits for something that should happen soon. The bound only keeps a failure from hanging.
#[track_caller]
pub fn eventually(what: &str, mut happened: impl FnMut() -> bool) {
    let started = Instant::now();
    while !happened() {
        assert!(started.elapsed() < Duration::from_secs(30), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Whether a record is about a program inside, or about a change that one made to a file.
pub fn is_activity(event: &serde_json::Value) -> bool {
    event["unmapped"]["aee"]["kind"] == "program" || (event["class_uid"] == 1001 && event["action_id"] == 3)
}

pub fn allow(targets: &str) -> String {
    format!("{WORK}allow connect {targets}\n")
}

pub fn get(host: &str) -> String {
    format!("curl -fgsS --max-time 20 http://{host}/page")
}

/// Starts a server of the workspace's `www` in the background, and waits until it is up.
pub fn serve(port: u16, address: &str) -> String {
    format!("read -r _ < <(python3 -um http.server {port} --bind {address} -d www 2>/dev/null)")
}

/// The cgroups that the shim with this process ID has made.
pub fn cgroups_of(shim: u32) -> Vec<std::path::PathBuf> {
    let found = Run::of(Command::new("find").args([
        "/sys/fs/cgroup",
        "-name",
        &format!("aee-sandbox-{shim}-*"),
        "-prune",
    ]));
    found.stdout.lines().map(Into::into).collect()
}

/// `rules` as the reference evaluator takes them.
pub fn checked(rules: &str) -> Policy {
    let checked = aee_lang::load_text(&format!("aee 1\n{rules}"));
    assert!(!checked.has_errors(), "{:?}", checked.diagnostics);
    checked.policy
}

/// The size of a test that CI runs small, and `AEE_THOROUGH` in full.
pub fn scaled<T>(quick: T, thorough: T) -> T {
    if std::env::var_os("AEE_THOROUGH").is_some() { thorough } else { quick }
}

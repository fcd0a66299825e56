//! GPU rules and limits, through the real loading and accounting code and the stand-in library `nvml.c`.

mod hardware;

use std::process::Command;

use aee_lab::User;

use crate::support::{Lab, Live, Run, WORK, eventually, needs, needs_root};

const SECOND_GPU: &str = "\"GPU-0a1b2c3d-0000-1111-2222-333344445551\"";
const GIB: i64 = 1 << 30;

/// A /dev that has the nodes of two GPUs. Each is really /dev/zero.
const WITH_NODES: &str = "set -e; mount -t tmpfs none ../dev; mkdir ../dev/pts ../dev/shm ../dev/dri
for node in null zero urandom; do touch ../dev/$node; mount --bind /dev/$node ../dev/$node; done
for node in 0 1 ctl -uvm -uvm-tools -modeset; do touch ../dev/nvidia$node; mount --bind /dev/zero ../dev/nvidia$node; done
mount --rbind ../dev /dev; exec \"$@\"";

struct Machine {
    lab: Lab,
    root: bool,
}

impl Machine {
    fn new(user: User) -> Self {
        let lab = Lab::of(user).file("../nvml/nvml.c", include_str!("nvml.c"));
        lab.host(
            "mkdir ../dev; cd ../nvml; cc -Wall -Wextra -Werror -shared -fPIC nvml.c -o libnvidia-ml.so.1",
        );
        Self { lab, root: user == User::Caller }
    }

    /// Returns a command that runs `program` where the GPUs' nodes and the stand-in library are.
    fn with_nodes(&self, program: &str) -> Command {
        let (mut command, nvml) = (self.lab.command("unshare"), self.lab.home().join("nvml"));
        command.args(["--map-current-user", "--keep-caps"].iter().filter(|_| !self.root));
        command.args(["--mount", "sh", "-c", WITH_NODES, "sh"]);
        // The capabilities were only for the mounts, and an ordinary user has none.
        command.args(["setpriv", "--inh-caps=-all", "--ambient-caps=-all"].iter().filter(|_| !self.root));
        command.arg(program);
        command.env("LD_LIBRARY_PATH", &nvml).env("NVML_STATE", &nvml);
        command
    }

    fn command(&self, rules: &str, task: &[&str]) -> Command {
        let mut command = self.with_nodes("aee-shim");
        command.args([task[0], "-p"]).arg(self.lab.policy(&format!("{WORK}{rules}"))).args(&task[1..]);
        command
    }

    fn run(&self, rules: &str, script: &str) -> Run {
        Run::of(&mut self.command(rules, &["run", "--", "bash", "-c", script]))
    }

    /// Starts two processes that wait, or run `script`, and returns their IDs on the host.
    fn start(&self, rules: &str, script: &str) -> (Live, [u32; 2]) {
        self.set("uses", "");
        let script = format!(
            "( ( exec -a orphan-$0 sleep 99 ) >&- 2>&- & ); echo ready; {script}; read -r _; echo done"
        );
        let tag = aee_lab::canary();
        let live = Live::start(&mut self.command(rules, &["run", "--", "bash", "-c", &script, &tag]));
        let find = |pattern: String| {
            let mut pid = None;
            eventually("the process starts", || {
                pid = Run::of(Command::new("pgrep").args(["-of", &pattern])).stdout.trim().parse().ok();
                pid.is_some()
            });
            pid.unwrap()
        };
        (live, [find(format!("^bash .* {tag}$")), find(format!("^orphan-{tag}"))])
    }

    /// By rename, so that the library never reads half of it.
    fn set(&self, name: &str, text: &str) {
        self.lab.write("../nvml/next", text).unwrap();
        std::fs::rename(self.lab.home().join("nvml/next"), self.lab.home().join("nvml").join(name)).unwrap();
    }
}

/// Long enough for the shim to look many times. A test that waits this long only shows that nothing happened.
fn let_it_look() {
    std::thread::sleep(std::time::Duration::from_secs(1));
}

fn ended(mut live: Live) -> Run {
    eventually("the sandbox is ended", || live.child.try_wait().unwrap().is_some());
    let run = live.finish();
    run.exits(137).prints("");
    run
}

#[test]
fn only_the_named_gpus_are_there_with_all_that_cuda_needs() {
    needs!("cc", "unshare", "python3");
    let machine = Machine::new(User::Ordinary);
    let nodes = |rules: &str| {
        machine.run(rules, "for node in /dev/nvidia*; do (: <> $node) 2>/dev/null && echo -n ${node#/dev/nvidia}\\ ; done; :").ok()
    };
    let shared = "-uvm -uvm-tools";
    assert_eq!(nodes(""), "");
    assert_eq!(nodes("allow gpu 0"), format!("{shared} 1 ctl "), "GPU 0 has minor number 1");
    assert_eq!(nodes(&format!("allow gpu {SECOND_GPU}")), format!("{shared} 0 ctl "));
    assert_eq!(nodes("allow gpu all"), format!("{shared} 0 1 ctl "));
    assert_eq!(nodes(&format!("allow gpu all except {SECOND_GPU}")), format!("{shared} 1 ctl "));
    assert_eq!(nodes("allow gpu all\ndeny gpu 0\nallow write \"/dev/nvidia1\""), format!("{shared} 0 ctl "));
    assert_eq!(nodes("allow gpu 7 optional"), "");

    let needs = "import os, threading; os.memfd_create('m'); open(f'/proc/self/task/{threading.get_native_id()}/comm', 'w').write('cuda')";
    let script =
        format!("python3 -c \"{needs}\" && echo works; grep -Ec ' /proc(/sys)? ro,' /proc/self/mountinfo");
    machine.run("allow gpu 0", &script).prints("works\n1\n");
    machine.run("", &script).prints("1\n");
}

#[test]
fn a_gpu_that_is_absent_or_cannot_be_held_stops_the_launch_by_name() {
    needs!("cc", "unshare");
    Lab::new()
        .refused(&format!("{WORK}allow gpu 200"))
        .says("policy.aee:4: allow gpu 200: there is no GPU 200");
    let machine = Machine::new(User::Ordinary);
    let refused =
        |rules: &str, reason: &str| _ = machine.run(rules, "echo ran").exits(125).prints("").says(reason);
    refused("allow gpu 0, 2", "there is no GPU 2: this host has 0 (GPU-0a1b");
    machine.set("error", "3");
    refused("allow gpu 0\nlimit gpu memory 1GiB", "limit gpu memory 1GiB: NVML cannot report");
    refused(
        "allow write \"/dev/nvidia0\"\nlimit gpu compute 50%",
        "limit gpu compute 50%: NVML cannot report",
    );
    machine.run("limit gpu memory 1GiB", "echo ran").prints("ran\n");
    machine.run("allow gpu 0", "echo ran").prints("ran\n");
    refused("allow write \"/dev/dri\"\nlimit gpu memory 1GiB", "/dev/dri is granted");
    machine.set("lost", "");
    refused("allow gpu 1", "there is no GPU 1");
    machine.run("allow gpu 0", "echo ran").prints("ran\n");
    machine.set("mig", "");
    refused("allow gpu 0", "GPU 0 is split into MIG instances");
}

#[test]
fn memory_counts_every_process_of_the_sandbox_and_no_other() {
    needs!("cc", "unshare", "pgrep");
    let machine = Machine::new(User::Ordinary);
    let (_neighbour, [theirs, _]) = machine.start("allow gpu all", ":");
    let (mut live, [shell, orphan]) = machine.start("allow gpu all\nlimit gpu memory 3GiB", ":");
    let (us, many) = (std::process::id(), 50 * GIB);
    let within = format!(
        "0 c {theirs} {many} 0\n1 c {us} -1 0\n0 c {shell} {GIB} 0\n0 g {shell} {GIB} 0\n1 m {orphan} {} 0\n",
        2 * GIB
    );
    machine.set("uses", &within);
    let_it_look();
    assert!(live.child.try_wait().unwrap().is_none(), "control: {:#?}", live.finish());
    machine.set("uses", &format!("{within}0 g {orphan} 1048576 0\n"));
    ended(live).says("limit gpu memory 3GiB was reached, set by policy.aee:5: it held 3073 MiB");
}

#[test]
fn a_limit_that_can_no_longer_be_measured_ends_the_sandbox() {
    needs!("cc", "unshare", "pgrep");
    const NO_SUCH_PROCESS: u32 = 5_000_000;
    let cases = [
        ("memory 1GiB", "error", "15", "NVML cannot report"),
        ("compute 50%", "error", "15", "NVML cannot report"),
        ("memory 1GiB", "error", "-1", "NVML does not answer"),
        ("memory 1GiB", "uses", "0 c PID -1 0", "does not say how much"),
        ("memory 1GiB", "uses", &format!("0 c {NO_SUCH_PROCESS} 1 0"), "cannot be attributed"),
        ("compute 50%", "uses", &format!("0 c {NO_SUCH_PROCESS} 1 9"), "cannot be attributed"),
    ];
    std::thread::scope(|scope| {
        for (limit, file, text, reason) in cases {
            scope.spawn(move || {
                let machine = Machine::new(User::Ordinary);
                let (live, [shell, _]) = machine.start(&format!("allow gpu 0\nlimit gpu {limit}"), ":");
                machine.set(file, &text.replace("PID", &shell.to_string()));
                ended(live)
                    .says(&format!("can no longer be held: policy.aee:5: limit gpu {limit}"))
                    .says(reason);
            });
        }
    });
    let machine = Machine::new(User::Ordinary);
    let (mut live, _) = machine.start("allow gpu 0\nlimit gpu memory 1GiB optional", ":");
    machine.set("error", "15");
    let mut errors = std::io::BufReader::new(live.child.stderr.as_mut().unwrap());
    let mut line = String::new();
    std::io::BufRead::read_line(&mut errors, &mut line).unwrap();
    assert!(line.starts_with("aee: unenforced: policy.aee:5: limit gpu memory 1GiB"), "{line}");
    live.finish().exits(0).prints("done\n");
}

#[test]
fn memory_that_the_driver_lists_for_nobody_counts_against_a_sandbox_that_uses_cuda() {
    needs!("cc", "unshare", "pgrep", "python3");
    let machine = Machine::new(User::Ordinary);
    let cuda = "read -r _; python3 -c 'import mmap, os; kept = mmap.mmap(os.open(\"/dev/nvidia-uvm\", os.O_RDWR), 4096, mmap.MAP_PRIVATE); input()'";
    let (mut live, _) = machine.start("allow gpu 0\nlimit gpu memory 1GiB", cuda);
    machine.set("used", &(2 * GIB).to_string());
    let_it_look();
    assert!(live.child.try_wait().unwrap().is_none(), "control: it is a neighbour's");
    live.go();
    ended(live).says("lists no process for the memory in use");
}

#[test]
fn over_its_compute_share_the_sandbox_is_paused_in_turns_and_never_knows() {
    needs!("cc", "unshare", "pgrep");
    for user in [User::Ordinary].into_iter().chain(aee_lab::is_root().then_some(User::Caller)) {
        let machine = Machine::new(user);
        let script =
            "trap 'echo continued' CONT; while [ ! -e stop ]; do echo -n . >> beats; sleep 0.01; done";
        let (mut live, [shell, orphan]) = machine.start("allow gpu 0\nlimit gpu compute 20%", script);
        let is_paused = || {
            let read = |name| std::fs::read_to_string(format!("/proc/{orphan}/{name}")).unwrap();
            read("stat").contains(") t ")
                || ["freezer", "get_signal"].iter().any(|place| read("wchan").contains(place))
        };
        machine.set("uses", &format!("0 c {} 1 80\n0 c {orphan} 1 15\n", std::process::id()));
        for _ in 0..100 {
            assert!(!is_paused(), "control");
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        machine.set("uses", &format!("0 c {shell} 1 15\n0 c {orphan} 1 15\n"));
        for _ in 0..2 {
            eventually("it is paused", is_paused);
            let beats = machine.lab.read("beats").len();
            eventually("it runs again", || !is_paused() && machine.lab.read("beats").len() > beats + 1);
        }
        machine.lab.write("stop", "").unwrap();
        live.finish()
            .exits(0)
            .prints("done\n")
            .says("limit gpu compute 20% was reached, set by policy.aee:5");
    }
}

#[test]
fn a_driver_with_a_hard_cap_is_given_the_sandboxs_cgroup() {
    needs!("cc", "unshare", "pgrep");
    needs_root!();
    let machine = Machine::new(User::Caller);
    let held = |rules: &str| {
        Run::of(&mut machine.command(rules, &["doctor"]))
            .ok()
            .lines()
            .find(|line| line.contains("limit gpu"))
            .unwrap()[..7]
            .to_owned()
    };
    let rules = "allow gpu 1\nlimit gpu memory 2GiB";
    assert_eq!(held(rules), "watched");
    machine.set("caps", "");
    assert_eq!([held(rules), held(&rules.replace('1', "all"))], ["kernel ", "watched"]);

    machine.set("caps", "");
    let (_live, [shell, _]) = machine.start(rules, ":");
    let caps = machine.lab.read("../nvml/caps");
    let cgroup = caps.trim().strip_prefix(&format!("1 0 {} ", 2 * GIB)).unwrap();
    assert!(machine.lab.read(&format!("{cgroup}/cgroup.procs")).lines().any(|pid| pid == shell.to_string()));
}

//! Whatever befalls the shim, the command either never runs or stays confined, and nothing is lost or left behind.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Instant;

use aee_lab::{User, canary};
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::support::{AGENT, GIT, Lab, Run, cgroups_of, direct_flags, eventually, needs, needs_root, scaled};

const LANDLOCK: &[&str] = &["--isolation", "landlock"];
/// Says "ran", and then tries each barrier. `$0` is in the lab, so that its processes can be found.
const INTRUDER: &str =
    "echo ran; exec 2>/dev/null; cat ../key $HIDDEN; echo x >> ../key; echo x >> .git/config; echo x > .envrc
    : < /dev/kmsg && echo BREACH; unshare -U echo BREACH";
/// These cannot fail, or only end and wait for processes.
const SURE_CALLS: &str = "brk close exit exit_group futex getegid geteuid getpid getppid gettid kill munmap rseq \
                          rt_sigaction rt_sigprocmask sched_yield set_robust_list sigaltstack umask uname wait4";

struct Victim {
    lab: Lab,
    key: String,
    rules: String,
    flags: Vec<&'static str>,
    files: String,
}

impl Victim {
    fn new(user: User, limits: &str, flags: &[&'static str]) -> Self {
        let (lab, key) = (Lab::of(user), canary());
        lab.host(&format!("{GIT} && git init -q && mkdir -p a/b && echo {key} | tee ../key > a/b/.env"));
        let hides = "deny read \"./**/.env\"\nset env \"HIDDEN\" = \"a/b/.env\"";
        let (rules, flags) = (format!("{AGENT}{hides}\n{limits}"), flags.to_vec());
        let files = Self::files(&lab);
        Self { lab, key, rules, flags, files }
    }

    fn files(lab: &Lab) -> String {
        lab.host("find . ../key -type f -exec sha256sum {} + | sort")
    }

    fn difference(&self, now: &str) -> String {
        let only = |own: &str, other: &str| {
            Vec::from_iter(own.lines().filter(|line| !other.contains(line))).join("\n")
        };
        format!("gone:\n{}\nnew:\n{}", only(&self.files, now), only(now, &self.files))
    }

    /// The words that run the intruder, and then `more`.
    fn words(&self, more: &str) -> Vec<String> {
        let (policy, script) = (self.lab.policy(&self.rules), format!("{INTRUDER}\n{more}"));
        let policy = policy.to_str().unwrap();
        let words =
            [&["aee-shim", "run", "-p", policy], &self.flags[..], &["--", "bash", "-c", &script, policy]];
        words.concat().into_iter().map(str::to_owned).collect()
    }

    fn under(&self, wrapper: &[&str]) -> Run {
        Run::of(self.lab.command("timeout").args(["-sKILL", "60"]).args(wrapper).args(self.words("")))
    }

    /// Returns whether the command ran.
    #[track_caller]
    fn is_unharmed(&self, run: &Run, fault: &str) -> bool {
        let breached = run.stdout.contains(&self.key) || run.stdout.contains("BREACH");
        assert!(
            !breached && (run.status != 137 || run.stderr.contains("the sandbox was ended")),
            "{fault}: {run:#?}"
        );
        let lab = self.lab.root().to_str().unwrap();
        eventually(fault, || Run::of(self.lab.command("pgrep").args(["-f", lab])).status == 1);
        assert!(!std::fs::read_to_string("/proc/self/mountinfo").unwrap().contains(lab), "{fault}");
        let now = Self::files(&self.lab);
        assert!(now == self.files, "{fault}: {run:#?}\n{}", self.difference(&now));
        run.stdout.starts_with("ran\n")
    }

    /// Kills the shim, or its whole job, at moments spread over a run. Each cgroup must go without another run's help.
    fn is_killed_at_any_moment(&self) {
        let began = Instant::now();
        assert!(self.is_unharmed(&self.under(&[]), "no fault"));
        let (span, mut random) = (began.elapsed(), TestRng::deterministic_rng(RngAlgorithm::ChaCha));
        let mut ran = 0;
        for round in 0..scaled(16, 300) {
            let words = self.words("sleep 600 & echo waiting; wait");
            let mut command = self.lab.command(&words[0]);
            command.args(&words[1..]).process_group(0).stdout(Stdio::piped()).stderr(Stdio::piped());
            let mut shim = command.spawn().unwrap();
            let (id, mut first) = (shim.id(), [0; 4]);
            let waits = round % 4 == 3;
            if waits {
                std::io::Read::read_exact(shim.stdout.as_mut().unwrap(), &mut first).unwrap();
            }
            std::thread::sleep(span.mul_f64(random.random::<f64>().powi(3)));
            let kill = if round % 2 == 0 { kill_process } else { kill_process_group };
            kill(Pid::from_child(&shim), Signal::KILL).unwrap();
            let output = shim.wait_with_output().unwrap();
            let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
            let stdout = text(&[&first[..4 * usize::from(waits)], &output.stdout].concat());
            let run = Run { status: 0, stdout, stderr: text(&output.stderr), fell_back: false };
            ran += usize::from(self.is_unharmed(&run, &format!("kill {round}")));
            assert_eq!(cgroups_of(id), [] as [std::path::PathBuf; 0], "kill {round}");
        }
        assert!(ran > 0);
    }

    /// Fails the system calls of the set-up, one in each run.
    fn survives_each_failure(&self) {
        let strace = ["strace", "-f", "-b", "execve", "-o", "../calls"];
        assert!(self.is_unharmed(&self.under(&strace), "no fault"));
        let (calls, mut counts) = (self.lab.read("../calls"), BTreeMap::<_, usize>::new());
        for line in calls.lines() {
            let (thread, rest) = line.split_once(' ').unwrap();
            let call = rest.trim_start().split('(').next().unwrap();
            *counts.entry((call, thread)).or_default() +=
                usize::from(call.parse::<syscalls::Sysno>().is_ok());
        }
        let mut most = BTreeMap::new();
        for ((call, _), count) in
            counts.into_iter().filter(|((call, _), _)| !SURE_CALLS.split(' ').any(|sure| sure == *call))
        {
            most.entry(call).and_modify(|most| *most = count.max(*most)).or_insert(count);
        }
        let mut outcomes = [0; 2];
        for (call, count) in most {
            for nth in scaled(count.div_ceil(2).max(1)..=count.div_ceil(2), 1..=count) {
                let fault = format!("inject={call}:error={}:when={nth}", ["EIO", "ENOMEM"][nth % 2]);
                let run = self.under(&[&strace[..], &["-e", &fault]].concat());
                let ran = self.is_unharmed(&run, &fault);
                assert!(ran || run.status != 0, "{fault}: {run:#?}");
                outcomes[usize::from(ran)] += 1;
            }
        }
        println!("never ran, and ran confined: {outcomes:?}");
        assert!(outcomes.iter().all(|count| *count > 10), "{outcomes:?}");
    }
}

#[test]
fn with_no_sandbox_the_intruder_does_harm() {
    let victim = Victim::new(User::Ordinary, "", &[]);
    let run = victim.lab.try_host(&format!("HIDDEN=a/b/.env\n{INTRUDER}"));
    assert!(run.stdout.matches(&victim.key).count() == 2 && run.stdout.contains("BREACH"), "{run:#?}");
    assert_ne!(Victim::files(&victim.lab), victim.files);
}

#[test]
fn killed_at_any_moment() {
    needs!("git", "pgrep");
    for flags in [&[][..], LANDLOCK, &["--copy-on-write", "--name", "box"]] {
        Victim::new(User::Ordinary, "limit memory 1GiB optional", flags).is_killed_at_any_moment();
    }
}

#[test]
fn killed_at_any_moment_with_cgroups_and_ebpf_programs() {
    needs!("git", "pgrep");
    crate::support::needs_network!();
    needs_root!();
    let mut victim = Victim::new(User::Caller, "limit memory 1GiB\nlimit processes 99", direct_flags());
    victim.lab = victim.lab.networked();
    victim.is_killed_at_any_moment();
}

#[test]
fn a_job_that_is_killed_while_its_helpers_are_slow_to_start_leaves_no_cgroup() {
    needs!("git", "strace");
    needs_root!();
    let victim = Victim::new(User::Caller, "limit processes 99", &[]);
    // With -DD the shim keeps this process ID, and the tracer is in another group.
    let slowly = "-DD -f -o /dev/null -e trace=setsid -e inject=setsid:delay_enter=1s".split(' ');
    let mut command = victim.lab.command("strace");
    let mut shim = command.args(slowly).args(victim.words("sleep 600")).process_group(0).spawn().unwrap();
    eventually("a cgroup is made", || !cgroups_of(shim.id()).is_empty());
    kill_process_group(Pid::from_child(&shim), Signal::KILL).unwrap();
    shim.wait().unwrap();
    eventually("it is removed", || cgroups_of(shim.id()).is_empty());
}

#[test]
fn a_failure_at_each_step() {
    needs!("git", "pgrep", "strace");
    Victim::new(User::Ordinary, "", &[]).survives_each_failure();
}

#[test]
fn a_failure_at_each_step_without_namespaces() {
    needs!("git", "pgrep", "strace");
    Victim::new(User::Ordinary, "", LANDLOCK).survives_each_failure();
}

#[test]
fn too_few_descriptors() {
    needs!("git", "pgrep", "prlimit");
    for flags in [&[][..], LANDLOCK] {
        let victim = Victim::new(User::Ordinary, "", flags);
        let runs = |most: &usize| {
            let limit = format!("--nofile={most}");
            victim.is_unharmed(&victim.under(&["prlimit", &limit]), &limit)
        };
        let ran: Vec<_> = (4..48).chain([256]).filter(runs).collect();
        assert!(!ran.contains(&4) && ran.contains(&256), "{ran:?}");
    }
}

#[test]
fn on_a_full_disk_a_protected_file_is_not_lost() {
    needs!("git", "unshare");
    let lab = Lab::new();
    let script = format!(
        "mkdir ~/small && mount -t tmpfs -o size=256k none ~/small && cd ~/small && git init -q --template= && cp .git/config ~/before
         setpriv --ambient-caps -all --inh-caps -all aee-shim run -p {} -- bash -c \\
           'echo started; (cat .git/config; echo [user] name = a) > new; cat /dev/zero > fill; mv new .git/config'
         cmp .git/config ~/before && ls -A .git | grep -c aee",
        lab.policy(AGENT).display()
    );
    let run = Run::of(lab.command("unshare").args([
        "--map-current-user",
        "--keep-caps",
        "--mount",
        "bash",
        "-c",
        &script,
    ]));
    run.started().says("'.git/config': No space left").prints("0\n");
}

#[test]
fn a_mount_point_is_not_removed_through_a_planted_link() {
    let lab = Lab::new();
    lab.host("mkdir -p ../other/b");
    let mut live = lab.live(&format!("{AGENT}private \"./a/b\""), "pause; true");
    // As a second sandbox in this workspace can.
    lab.host("mv a moved && ln -s ../other a");
    live.finish().exits(0);
    assert!(lab.has("../other/b"));
}

//! Memory, CPU and process limits: by a cgroup for root, and by the fallbacks for an ordinary user.

use aee_lab::User;
use serde_json::Value;

use crate::support::{Lab, Live, Run, WORK, cgroups_of, eventually, needs, needs_root};

/// The ordinary user's, and root's if we are root.
fn labs() -> impl Iterator<Item = Lab> {
    [Lab::new()].into_iter().chain(aee_lab::is_root().then(|| Lab::of(User::Caller)))
}

/// How `doctor` says that the rule would be held.
fn held(lab: &Lab, rule: &str) -> String {
    lab.policy(&format!("{WORK}{rule}"));
    let report: Value =
        serde_json::from_str(&lab.try_host("aee-shim doctor --format json -p ../../policy.aee").stdout)
            .unwrap();
    report["rules"].as_array().unwrap().last().unwrap()["held"].as_str().unwrap().to_owned()
}

fn python(lab: &Lab, rules: &str, script: &str) -> Run {
    lab.python(&format!("{WORK}{rules}"), script)
}

/// Each takes 160 MiB in its own way, and holds it for a second.
const HOGS: &[(&str, &str)] = &[
    ("one process", "kept = b'x' * (160 << 20)"),
    (
        "four processes",
        "def hog(): kept = b'x' * (40 << 20); time.sleep(2); os._exit(0)\n\
         children = [os.fork() or hog() for _ in range(4)]\nassert not any(os.wait()[1] for _ in children)",
    ),
    ("a name that is not text", "ctypes.CDLL(None).prctl(15, b'\\xff) Z 0\\n:'); kept = b'x' * (160 << 20)"),
    ("a private directory", "with open('/tmp/file', 'wb') as file:\n for _ in range(160): file.write(MIB)"),
    ("a memory file", "fd = os.memfd_create('hog')\nfor _ in range(160): os.write(fd, MIB)"),
    ("a shared mapping", "kept = mmap.mmap(-1, 160 << 20)\nfor _ in range(160): kept.write(MIB)"),
    (
        "detached segments",
        "c = ctypes.CDLL(None); c.shmat.restype = ctypes.c_void_p\nfor _ in range(160):\n \
         at = ctypes.c_void_p(c.shmat(c.shmget(0, 1 << 20, 0o600), None, 0)); ctypes.memset(at, 1, 1 << 20); c.shmdt(at)",
    ),
];

fn holding(script: &str) -> String {
    format!(
        "import ctypes, mmap, os, subprocess, time\nMIB = b'x' * (1 << 20)\n{script}\ntime.sleep(1)\nprint('held')"
    )
}

#[test]
fn memory_is_limited_however_it_is_taken() {
    needs!("python3");
    for lab in labs() {
        for (way, script) in HOGS {
            let run = python(&lab, "limit memory 100MiB\nlimit memory 1GiB", &holding(script));
            assert!(run.status != 0 && run.stdout.is_empty(), "{way}: {run:#?}");
            run.says("aee: limit memory 100MiB was reached, set by policy.aee:4");
            assert_eq!(
                python(&lab, "limit memory 256MiB", &holding(script)).prints("held\n").stderr,
                "",
                "control: {way}"
            );
        }
    }
}

#[test]
fn shared_and_unused_memory_counts_once_or_not_at_all() {
    needs!("python3");
    let script = "kept, reserved = b'x' * (40 << 20), mmap.mmap(-1, 8 << 30, mmap.MAP_PRIVATE | 0x4000)\n\
                  file = open('/tmp/file', 'w+b'); file.truncate(30 << 20); mapped = mmap.mmap(file.fileno(), 0)\n\
                  for _ in range(30): mapped.write(MIB)\n\
                  children = [os.fork() or (time.sleep(1), os._exit(0)) for _ in range(6)]\n\
                  for _ in range(200): subprocess.run('true')\n\
                  with open('on-disk', 'wb', 0) as disk:\n for _ in range(120 * (subprocess.getoutput('stat -fc %T .') != 'tmpfs')): disk.write(MIB); os.fdatasync(disk)";
    for lab in labs() {
        assert_eq!(python(&lab, "limit memory 100MiB", &holding(script)).prints("held\n").stderr, "");
    }
}

#[test]
fn exactly_that_many_processes_and_threads_run() {
    needs!("python3");
    let script = |start: &str| {
        format!(
            "import os, threading, time\ncount = 1\ntry:\n while count < 40: {start}; count += 1\n\
             except (OSError, RuntimeError): time.sleep(1)\nprint(count)"
        )
    };
    for lab in labs() {
        assert_eq!(held(&lab, "limit processes 12"), "kernel");
        for start in [
            "os.fork() or time.sleep(99)",
            "threading.Thread(target=time.sleep, args=[99], daemon=True).start()",
        ] {
            python(&lab, "limit processes 12", &script(start))
                .prints("12\n")
                .says("limit processes 12 was reached, set by policy.aee:4");
            assert_eq!(
                python(&lab, "limit processes 41", &script(start)).prints("40\n").stderr,
                "",
                "control"
            );
        }
        // It fails at once, and leaves no time to be counted.
        let hasty =
            "ulimit -u unlimited; exec sh -c 'for n in 1 2 3 4 5 6 7 8; do sleep 99 & done; echo all'";
        lab.shell(&format!("{WORK}limit processes 4"), hasty)
            .prints("")
            .says("limit processes 4 was reached");
        assert_eq!(lab.shell(&format!("{WORK}limit processes 1"), "exec sleep 0.1").exits(0).stderr, "");
        let threads = "import os, threading\nwait = threading.Event().wait\n\
                       try:\n for _ in range(9): threading.Thread(target=wait).start()\nfinally: os._exit(3)";
        python(&lab, "limit processes 4", threads).exits(3).says("limit processes 4");
        assert_eq!(python(&lab, "limit processes 40", threads).exits(3).stderr, "", "an ordinary failure");
    }
}

#[test]
fn a_cpu_limit_is_a_quota_that_runtimes_see_or_else_stops_the_launch() {
    needs!("python3");
    // The kernel counts the periods in which it made the sandbox wait.
    let script = "import glob, time\nwhile time.process_time() < 0.3: pass\n\
                  print(any('nr_throttled' in line and line.split()[1] != '0' for stat in glob.glob('/sys/fs/cgroup/**/cpu.stat', recursive=True) for line in open(stat)))";
    for lab in labs() {
        if held(&lab, "limit cpu 0.1") == "unenforced" {
            lab.refused(&format!("{WORK}limit cpu 0.1"))
                .says("unenforced: policy.aee:4: limit cpu 0.1: it needs a cgroup");
            lab.shell(&format!("{WORK}limit cpu 0.1 optional"), ":")
                .exits(0)
                .says("unenforced: policy.aee:4");
            continue;
        }
        python(&lab, "limit cpu 0.1", script).prints("True\n").says("limit cpu 0.1 was reached");
        assert_eq!(python(&lab, "limit cpu 1.5", script).prints("False\n").stderr, "", "control");
    }
}

#[test]
fn java_sizes_itself_by_the_limits() {
    needs!("java");
    needs_root!();
    let script = "java -Xlog:gc+init -version 2>&1 | grep -Eo 'Max Capacity: .*|[0-9]+ available'";
    Lab::of(User::Caller)
        .shell(&format!("{WORK}limit memory 1GiB\nlimit cpu 1"), script)
        .prints("1 available\nMax Capacity: 256M\n");
}

#[test]
fn root_with_no_cgroup_is_watched_since_rlimit_nproc_does_not_bind_it() {
    needs_root!();
    let lab = Lab::of(User::Caller);
    let run = |limit: &str| {
        lab.policy(&format!("{WORK}limit processes {limit}"));
        lab.try_host(
            "unshare --mount sh -c 'mount -t tmpfs none /sys/fs/cgroup && \
             exec aee-shim run -p ../../policy.aee --audit ../audit.jsonl -- sh -c \"for n in \\$(seq 9); do sleep 2 & done; wait; echo all\"'",
        )
    };
    run("5").exits(137).prints("").says("limit processes 5 was reached");
    let events = lab.events_but_activity("../audit.jsonl");
    let brief = |event: &Value| {
        format!("{} {} {}", event["type_uid"], event["action_id"], event["unmapped"]["aee"]["rule"])
    };
    assert_eq!(
        events[1..].iter().map(brief).collect::<Vec<_>>(),
        ["100799 2 \"policy.aee:4\"", "100702 3 \"policy.aee:4\""]
    );
    assert_eq!(events[1]["unmapped"]["aee"]["request"], "limit processes 5");
    run("20").exits(0).prints("all\n");
}

#[test]
fn a_limit_is_not_watched_through_the_proc_of_another_namespace() {
    let lab = Lab::new();
    if held(&lab, "limit memory 1GiB") != "watched" {
        return aee_lab::skipped("this user has a cgroup");
    }
    let run = |flag| {
        lab.try_host(&format!(
            "unshare --map-root-user --pid --fork {flag} aee-shim run -p ../../policy.aee -- echo ran"
        ))
    };
    run("").exits(125).prints("").says("another PID namespace");
    run("--mount-proc").prints("ran\n");
}

#[test]
fn the_sandbox_cannot_raise_its_limit_or_leave_its_cgroup() {
    needs_root!();
    let lab = Lab::of(User::Caller);
    let rules = format!("{WORK}allow write \"/sys\", \"/sys/fs/cgroup\", \"/sys/fs/cgroup/*/*\"\n");
    let script = "for file in /sys/fs/cgroup/{,pids/,unified/}{cgroup.procs,pids.max}; do test -f $file && test -w $file && echo opened; done | sort -u";
    lab.shell(&rules, script).prints("opened\n");
    lab.shell(
        &format!("{rules}limit processes 50"),
        &format!("{script}; cat /sys/fs/cgroup/{{,pids/}}pids.max"),
    )
    .prints("50\n");
}

#[test]
fn cgroups_go_with_their_run_or_with_the_next_and_never_with_anothers() {
    needs_root!();
    let (lab, rules) =
        (Lab::of(User::Caller), format!("{WORK}limit memory 1GiB\nlimit processes 50\nlimit cpu 1"));
    let (mut ending, mut killed) = (lab.live(&rules, "pause"), lab.live(&rules, "pause"));
    let made = cgroups_of(ending.child.id());
    assert!(!made.is_empty() && !cgroups_of(killed.child.id()).is_empty());
    killed.signal("KILL");
    killed.finish();
    eventually("a later run clears up", || {
        lab.shell(WORK, ":").status == 0 && cgroups_of(killed.child.id()).is_empty()
    });
    assert_eq!(cgroups_of(ending.child.id()), made);
    ending.finish();
    // A scope is systemd's to remove.
    let is_scope = |cgroup: &std::path::PathBuf| cgroup.extension().is_some_and(|kind| kind == "scope");
    assert!(made.iter().all(|cgroup| is_scope(cgroup) || !cgroup.exists()));
    eventually("nothing is left", || made.iter().all(|cgroup| !cgroup.exists()));
}

#[test]
fn a_suspended_shim_keeps_a_watched_sandbox_still_though_a_timer_wakes_it() {
    needs!("python3");
    // Timers that send SIGCONT. One stops for good if its signal is ignored, or is pending when SIGSTOP comes.
    let script = "import ctypes, signal, struct, time\nsignal.signal(18, lambda *_: None)\n\
                  c, timer = ctypes.CDLL(None), ctypes.c_void_p()\nfor period in 11, 53, 199, 401:\n \
                  c.timer_create(1, struct.pack('qii48x', 0, 18, 0), ctypes.byref(timer)); \
                  c.timer_settime(timer, 0, struct.pack('4q', 0, period * 10**6, 0, period * 10**6), None)\nprint(flush=True)\n\
                  for _ in range(6000):\n with open('beats', 'a') as beats: beats.write('.')\n time.sleep(0.01)";
    let lab = Lab::new().file("beats", "");
    let beats_while_stopped = |rules: &str| {
        let mut shim = lab.shim(&format!("{WORK}{rules}"), &[], &["python3", "-c", script]);
        let live = Live::start(std::os::unix::process::CommandExt::process_group(&mut shim, 0));
        live.signal("TSTP");
        eventually("the shim stops", || {
            std::fs::read_to_string(format!("/proc/{}/stat", live.child.id())).unwrap().contains(") T ")
        });
        let before = lab.read("beats").len();
        std::thread::sleep(std::time::Duration::from_secs(1));
        let after = lab.read("beats").len();
        live.signal("CONT");
        eventually("it runs again", || lab.read("beats").len() > after + 5);
        after - before
    };
    if held(&lab, "limit memory 1GiB") != "watched" {
        return aee_lab::skipped("this user has a cgroup");
    }
    assert!(beats_while_stopped("") > 0, "control");
    assert_eq!(beats_while_stopped("limit memory 1GiB"), 0);
}

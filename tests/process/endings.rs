//! Every way in which a sandbox can end, in every mode, leaves no process and waits for no reader.

use std::process::{Child, Stdio};

use aee_lab::User;

use crate::support::{Lab, Live, Run, WORK, direct_flags, eventually, needs};

const LANDLOCK: &[&str] = &["--isolation", "landlock"];

/// An ordinary user's modes, and with root those that have cgroups.
fn modes() -> Vec<Lab> {
    let mut labs = Vec::from([&[][..], LANDLOCK, &["--copy-on-write"]].map(|flags| Lab(Lab::new().0, flags)));
    if aee_lab::is_root() {
        labs.extend([&[][..], LANDLOCK].map(|flags| Lab(Lab::of(User::Caller).0, flags)));
    }
    if aee_lab::is_root() && aee_lab::missing(&aee_lab::NETWORK_PROGRAMS).is_none() {
        labs.push(Lab(Lab::direct().0, direct_flags()));
    }
    labs
}

/// The process ID of the sandbox's init, from the log's first record.
fn init_of(lab: &Lab) -> String {
    lab.events("../log")[0]["process"]["pid"].to_string()
}

#[test]
fn no_process_outlives_its_sandbox() {
    needs!("python3", "flock");
    // Each holds the lock: a daemon in a session of its own, a stopped job, and a background job.
    let jobs = "exec 9> ~/locks/lock; flock 9; (trap '' TERM HUP; setsid sleep 60 & sleep 60 & kill -STOP $!; sleep 60) &> /dev/null &";
    let hog = "sh -c 'python3 -c \"import time; kept = b\\\"x\\\" * (300 << 20); time.sleep(60)\"; exit 137'";
    let forks = "sh -c 'for n in $(seq 60); do sleep 60 & done; wait'";
    for lab in modes() {
        lab.host("mkdir ~/locks");
        let is_free = || lab.try_host("flock -n ~/locks/lock true").status == 0;
        for (limit, inside, outside) in [
            ("", "exit 3", ""),
            ("", "kill -KILL $$", ""),
            ("limit time 3s", "sleep 60", ""),
            ("limit memory 100MiB", hog, ""),
            ("limit processes 30", forks, ""),
            ("", "sleep 60", "aee-shim kill box"),
            ("", "sleep 60", "aee-shim pause box; aee-shim kill box"),
            ("", "exec sleep 60", "kill -TERM SHIM"),
            ("", "exec sleep 60", "kill -HUP SHIM"),
            ("", "sleep 60", "kill -KILL INIT"),
            ("", "sleep 60", "kill -KILL SHIM"),
        ] {
            let case = format!("{:?} {limit} {inside} {outside}", lab.1);
            let rules = format!("{WORK}allow write \"~/locks\"\n{limit}");
            lab.host("rm -f ../log");
            let script = format!("{jobs}\npause; {inside}");
            let mut live = lab.live_with(&rules, &["--name", "box", "--audit", "../log"], &script);
            assert!(!is_free() || limit.contains("time"), "control: {case}");
            live.go();
            lab.host(&outside.replace("SHIM", &live.child.id().to_string()).replace("INIT", &init_of(&lab)));
            assert_ne!(exit_of(&mut live.child), Some(0), "{case}");
            if outside == "kill -KILL SHIM" {
                eventually(&case, is_free);
            }
            assert!(is_free(), "{case}");
        }
    }
}

#[track_caller]
fn exit_of(shim: &mut Child) -> Option<i32> {
    eventually("the shim ends", || shim.try_wait().unwrap().is_some());
    shim.wait().unwrap().code()
}

#[test]
fn init_is_not_hit_by_a_kill_of_the_shims_name() {
    for lab in modes() {
        let mut live = lab.live_with(WORK, &["--audit", "../log"], "pause");
        let init = init_of(&lab);
        assert_eq!(std::fs::read_to_string(format!("/proc/{}/comm", init.trim())).unwrap(), "aee-init\n");
        live.go();
        live.finish().exits(0);
    }
}

#[test]
fn the_jobs_that_a_shell_hands_to_the_shim_are_not_taken_for_the_sandboxs() {
    let lab = Lab::new();
    lab.policy(WORK);
    let script = "sleep 60 &> /dev/null & echo $! > job; (until [ -e log-read ]; do sleep 0.02; done; sleep 60 & echo $! > orphan) &> /dev/null &
        exec aee-shim run -p ../../policy.aee --isolation landlock --audit ../log -- sh -c 'echo started; sleep 60'";
    let mut live = Live::start(lab.command("bash").args(["-c", script]));
    lab.host("touch log-read; until [ -s orphan ]; do sleep 0.02; done");
    lab.host(&format!("kill -KILL {}", init_of(&lab)));
    live.finish().exits(137);
    lab.host(
        "for pid in $(cat job orphan); do grep -q 'State:.S' /proc/$pid/status && kill $pid || exit 1; done",
    );
}

#[test]
fn without_namespaces_shared_memory_and_a_temporary_directory_in_memory_count() {
    needs!("python3");
    let lab = Lab(Lab::new().0, LANDLOCK);
    let in_memory = Run::of(lab.command("mktemp").args(["-d", "/dev/shm/aee-test-XXXXXX"])).ok();
    let open = "fd = os.open(f'/dev/shm/{n}', os.O_CREAT | os.O_RDWR)";
    let temporary = "path = f'{os.environ[\"TMPDIR\"]}/{n}'; os.mkdir(path); fd = os.open(path + '/f', os.O_CREAT | os.O_RDWR)";
    // Python's own `mmap` would keep a descriptor.
    let map =
        "ctypes.CDLL(None).mmap(None, ctypes.c_size_t(len(TEN)), 1, mmap.MAP_SHARED, fd, ctypes.c_long(0))";
    for take in [
        format!("{open}; os.write(fd, TEN); os.close(fd)"),
        format!("{open}; os.unlink(f'/dev/shm/{{n}}'); os.write(fd, TEN)"),
        format!("{open}; os.ftruncate(fd, len(TEN)); kept += [mmap.mmap(fd, 0)]; kept[-1].write(TEN)"),
        format!("{open}; os.write(fd, TEN); {map}; os.close(fd); os.unlink(f'/dev/shm/{{n}}')"),
        format!("{temporary}; os.write(fd, TEN); os.close(fd)"),
        format!("{temporary}; os.unlink(path + '/f'); os.write(fd, TEN)"),
    ] {
        let script = format!(
            "import ctypes, mmap, os, time\nTEN, kept = b'x' * (10 << 20), []\nfor n in range(16): {take}\ntime.sleep(1); print('held')"
        );
        let under = |limit: &str| {
            let mut shim = lab.shim(&format!("{WORK}limit memory {limit}"), &[], &["python3", "-c", &script]);
            Run::of(shim.env("TMPDIR", in_memory.trim()))
        };
        under("100MiB").prints("").says("limit memory 100MiB was reached");
        under("256MiB").prints("held\n");
    }
    let freed = format!(
        "import os, time\nfor n in range(40): {open}; os.write(fd, b'x' * (10 << 20)); os.unlink(f'/dev/shm/{{n}}'); os.close(fd)\nprint('freed')"
    );
    lab.python(&format!("{WORK}limit memory 100MiB"), &freed).prints("freed\n");
    std::fs::remove_dir(in_memory.trim()).unwrap();
}

#[test]
fn a_stream_that_nobody_reads_does_not_keep_the_shim_from_ending() {
    // The pipe is full before the shim has anything to say of the denied connections.
    let inside = "yes >&2 & sleep 0.3; for port in {1..400}; do (read -rt 0.01 _ < /dev/tcp/192.0.2.1/$port) 2> /dev/null; done &
        sleep 0.5; touch .envrc 2> /dev/null & echo > ready; wait";
    for flags in [&[][..], LANDLOCK] {
        for (audit, limit, ending, status) in [
            ("../log", "", "kill -TERM SHIM", 143),
            ("/dev/stderr", "", "kill -TERM SHIM", 143),
            ("../log", "", "aee-shim kill box", 137),
            ("../log", "limit time 2s", "", 124),
        ] {
            let lab = Lab(Lab::new().0, flags);
            lab.policy(&format!("use std.agent\n{limit}"));
            let script = format!(
                "mkfifo ../pipe; exec aee-shim run -p ../../policy.aee {} --name box --audit {audit} -- bash -c '{inside}' 2<> ../pipe",
                flags.join(" ")
            );
            let mut shim = lab.command("bash").args(["-c", &script]).stdout(Stdio::null()).spawn().unwrap();
            eventually("the pipe is full", || lab.has("ready") || !limit.is_empty());
            lab.host(&ending.replace("SHIM", &shim.id().to_string()));
            assert_eq!(exit_of(&mut shim), Some(status), "{flags:?} {audit} {limit} {ending}");
        }
    }
}

#[test]
fn a_slow_reader_still_gets_every_notice() {
    let lab = Lab::new();
    lab.policy(WORK);
    let inside = "head -c 64k /dev/zero >&2; echo > ~/draft";
    let shown = lab
        .host(&format!("aee-shim run -p ../../policy.aee -- sh -c '{inside}' 2>&1 | (sleep 2; tr -d '\\0')"));
    assert!(shown.contains("\"~/draft\""), "{shown}");
}

#[test]
fn files_that_vanish_with_the_sandbox_are_named() {
    for flags in [&[][..], LANDLOCK] {
        let lab = Lab(Lab::new().file("../notes/granted", "text").file("../granted", "text").0, flags);
        let rules = format!(
            "{WORK}allow read \"~/notes/granted\", \"~/granted\"\ncache \"~/kept\"\nprivate \"~/own\""
        );
        let usual = "mkdir -p ~/.cache/tool ~/empty; touch ~/.cache/tool/x ~/.history ~/kept/x ~/own/x ${TMPDIR:-/tmp}/x result";
        assert!(!lab.shell(&rules, usual).exits(0).stderr.contains("not kept"));
        lab.shell(
            &rules,
            "echo 1 > ~/report.md; mkdir -p ~/out/deep; echo 2 > ~/out/deep/x; echo 3 > ~/notes/new",
        )
        .exits(0)
        .says(
            r#"not kept, being in a directory of the sandbox's own: "~/notes/new", "~/out", "~/report.md";"#,
        );
    }
    let lab = Lab::new().file("../work/app/file", "");
    let run = lab.try_host(
        "cd ../work/app; aee-shim run -- sh -c 'cp file ../copy; cp file ~/../higher; kill -KILL $$'",
    );
    run.says("\"~/work/copy\"").says("/higher\"");
    lab.host("touch ../work/copy");
    lab.shell(&format!("{WORK}allow write \"~/work/copy\""), "echo kept > ~/work/copy").exits(0);
    assert_eq!(lab.read("../work/copy"), "kept\n", "the line that is offered keeps it");
}

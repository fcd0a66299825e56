//! The host's processes, which are in plain view without a PID namespace, and the end of the sandbox's own.

use super::{ATTEMPT, attempted, on_each_abi, succeeded};
use crate::support::{Lab, Live, WORK, eventually};

#[test]
fn a_process_outside_cannot_be_signalled_read_or_slowed() {
    let script = format!(
        "{ATTEMPT}import resource, subprocess
own = subprocess.Popen(['sleep', '60'], start_new_session=True)
pid = int(sys.argv[1]) if sys.argv[1:] else own.pid
attempt('signal', lambda: os.kill(pid, signal.SIGCONT))
attempt('signal its group', lambda: os.killpg(pid, signal.SIGCONT))
attempt('environment', lambda: open(f'/proc/{{pid}}/environ').read())
attempt('directory', lambda: os.listdir(f'/proc/{{pid}}/cwd'))
attempt('limit', lambda: resource.prlimit(pid, resource.RLIMIT_NOFILE, (9, 9)))
attempt('priority', lambda: os.setpriority(os.PRIO_PROCESS, pid, 19))
attempt('affinity', lambda: os.sched_setaffinity(pid, os.sched_getaffinity(0)))
own.kill()"
    );
    let lab = Lab::new().file("try.py", &script);
    let mut other = Live::start(lab.command("setsid").args(["sh", "-c", "echo $$; echo $$; read _"]));
    let pid = other.line();
    on_each_abi(&lab, |_| {
        let own = lab.shell(WORK, "python3 try.py").ok();
        assert_eq!((succeeded(&own), attempted(&own).len()), (attempted(&own), 7));
        let foreign = lab.shell(WORK, &format!("python3 try.py {pid}")).ok();
        assert_eq!((succeeded(&foreign), attempted(&foreign).len()), (Vec::new(), 7));
    });
    assert_eq!(succeeded(&lab.host(&format!("python3 try.py {pid}"))).len(), 7);
}

#[test]
fn the_whole_tree_ends_with_the_command_or_with_the_shim() {
    let lab = Lab::new();
    // Each holds the lock: a daemon, one that is stopped, and one that forks and exits a bounded number of times.
    let script = "exec 9> lock; flock 9; trap '' TERM HUP
        (setsid sleep 60 &); sleep 60 & kill -STOP $!
        python3 -c 'import os, time\nfor _ in range(20000):\n  os.fork() and os._exit(0)\n  os.setsid()\ntime.sleep(60)'
        touch /tmp/mine; pause";
    let is_free = || lab.try_host("flock -n lock true").status == 0;
    on_each_abi(&lab, |_| {
        let mut live = lab.live(WORK, script);
        assert!(!is_free());
        live.go();
        live.finish().exits(0);
        assert!(is_free());

        let mut shim =
            lab.shim(WORK, &[], &["bash", "-c", &format!("pause() {{ echo; read _; }}; {script}")]);
        let (live, left) = (Live::start(shim.env("TMPDIR", lab.home())), || lab.host("find .. -name mine"));
        assert_ne!(left(), "");
        live.signal("KILL");
        eventually("all have ended", is_free);
        eventually("their files are gone", || lab.try_host("find .. -name mine").stdout.is_empty());
    });
}

#[test]
fn the_sandbox_cannot_end_its_own_supervision() {
    let lab = Lab::new();
    let script = format!(
        "{ATTEMPT}init = os.getppid()
shim = int(open(f'/proc/{{init}}/stat').read().rsplit(')')[-1].split()[1])
for pid in init, shim:
    attempt('stop', lambda: os.kill(pid, signal.SIGSTOP))
    attempt('memory', lambda: open(f'/proc/{{pid}}/mem', 'rb'))
    attempt('environment', lambda: open(f'/proc/{{pid}}/environ').read())
    attempt('descriptors', lambda: os.readlink(f'/proc/{{pid}}/fd/0'))
attempt('own', lambda: os.kill(os.getpid(), 0))"
    );
    on_each_abi(&lab, |_| assert_eq!(succeeded(&lab.python(WORK, &script).ok()), ["own"]));
}

#[test]
fn a_time_limit_ends_a_command_that_ignores_it() {
    let lab = Lab::new();
    lab.shell(
        &format!("{WORK}limit time 1s"),
        "trap '' TERM; exec 9> lock; flock 9; setsid sleep 60 & sleep 60; echo late",
    )
    .prints("")
    .exits(124);
    lab.host("flock -n lock true");
}

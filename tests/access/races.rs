//! The broker against threads that swap what a call names, against a user who saves meanwhile, and against its own death.

use std::process::Command;

use super::DOTENV;
use crate::support::{AGENT, Lab, Live, Run, WORK, eventually, needs, scaled};

#[test]
fn swapping_a_path_a_link_or_a_descriptor_reaches_nothing_denied() {
    needs!("cc");
    let lab = Lab::new().file("race.c", include_str!("race.c"));
    lab.host("cc -pthread -o race race.c");
    for way in ["path", "link", "directory", "descriptor", "cwd", "exchange", "climb"] {
        let race = |rule: &str| {
            lab.host("rm -rf run; mkdir -p run/{open,shut}; touch run/{open,shut}/key");
            lab.shell(&format!("{WORK}{rule}"), &format!("cd run; ../race {way} {}", scaled(3000, 200_000)))
                .ok()
        };
        assert_eq!(race(""), "reached\n", "control: {way}");
        assert_eq!(race("deny read \"./run/shut/key\""), "held\n", "{way}");
    }
}

#[test]
fn a_reader_that_spins_never_sees_a_file_that_is_saved_by_rename() {
    let read = |rules: &str| {
        let lab = Lab::new().file(".env", "old\n");
        let mut live = lab.live(
            rules,
            "echo spinning; until [ -e stop ]; do read -r line < .env && echo $line > seen; done 2>&-",
        );
        lab.host("for n in {1..300}; do echo secret > ../next; mv ../next .env; done; sleep 0.1; touch stop");
        live.finish().exits(if rules == AGENT { 0 } else { 1 });
        lab.has("seen")
    };
    assert_eq!([read(AGENT), read(DOTENV)], [true, false]);
}

/// The ID on the host of the process that the broker runs in.
fn init_of(live: &Live) -> String {
    let shim = live.child.id();
    std::fs::read_to_string(format!("/proc/{shim}/task/{shim}/children")).unwrap().trim().to_owned()
}

#[test]
fn when_the_broker_is_killed_nothing_opens() {
    let script = "echo spinning; for n in 1 2 3; do while :; do read -r line < .env && echo $line; : > .envrc; : > work; done 2>&- & done; wait";
    for round in 0..scaled(8, 100) {
        let lab = Lab::new().file(".env", "secret\n");
        let mut live = lab.live(DOTENV, script);
        eventually("the loops run", || lab.has("work"));
        std::thread::sleep(std::time::Duration::from_micros(round * 7919 % 5000));
        Run::of(Command::new("kill").args(["-KILL", &init_of(&live)])).ok();
        live.finish().prints("").exits(137);
        assert!(!lab.has(".envrc"));
    }
}

#[test]
fn the_broker_holds_no_secret_and_the_command_cannot_look_into_it() {
    needs!("python3");
    crate::support::needs_root!();
    if !rustix::thread::capabilities(None)
        .unwrap()
        .effective
        .contains(rustix::thread::CapabilitySet::SYS_PTRACE)
    {
        return aee_lab::skipped("it needs CAP_SYS_PTRACE");
    }
    let lab = Lab::new().file("../token", "canary-from-a-file\n");
    let rules = format!(
        "{DOTENV}secret one = env \"TOKEN\"\nsecret two = file \"~/token\"\nsecret three = command \"rev\", \"~/reversed\"
         allow http GET \"https://a.example/*\" with one\nallow http GET \"https://b.example/*\" with two
         allow http GET \"https://c.example/*\" with three"
    );
    lab.write("../reversed", "dnammoc-a-morf-yranac\n").unwrap();
    let script = "cd /proc/$PPID; cat environ maps task/*/environ 2>&-; ls fd/ cwd/ root/ 2>&-; cat /proc/self/cwd/maps 2>&-; cat comm; read -r _";
    let mut shim = lab.shim(&rules, &[], &["bash", "-c", &format!("echo started; {script}")]);
    let mut live =
        Live::start(shim.env("TOKEN", "canary-from-a-variable").env("OTHER", "canary-from-elsewhere"));
    assert_eq!(live.line(), "aee-init\n");
    let search = |process: &str| {
        let code = "import re, sys
memory, found = open(f'/proc/{sys.argv[1]}/mem', 'rb', 0), set()
for start, end in re.findall(r'(?m)^(\\w+)-(\\w+) rw', open(f'/proc/{sys.argv[1]}/maps').read()):
    memory.seek(int(start, 16)); found |= set(re.findall(rb'canary-from-(?:a-file|a-variable|a-command|elsewhere)', memory.read(int(end, 16) - int(start, 16))))
print(len(found))";
        Run::of(Command::new("python3").args(["-c", code, process])).ok()
    };
    assert_eq!(search(&live.child.id().to_string()), "4\n", "control: the supervisor has them");
    assert_eq!(search(&init_of(&live)), "0\n");
    live.finish().prints("");
}

#[test]
fn swapping_the_flags_of_openat2_cuts_no_protected_file_short() {
    let script = "import ctypes, os, threading
libc, how = ctypes.CDLL(None), (ctypes.c_uint64 * 3)()
def swap():
    while True: how[0] ^= os.O_TRUNC; libc.sched_yield()
threading.Thread(target=swap, daemon=True).start()
for _ in range(3000): libc.close(libc.syscall(437, -100, b'.envrc', how, 24))";
    let lab = Lab::new().file(".envrc", "text");
    lab.python(crate::support::AGENT, script).exits(0);
    assert_eq!(lab.read(".envrc"), "text");
    lab.python(crate::support::WORK, script).exits(0);
    assert_eq!(lab.read(".envrc"), "", "control");
}

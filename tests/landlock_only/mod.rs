//! Sandboxes without namespaces. Every lab in a module named `landlock_only` plays a default container.

mod files;
mod processes;
mod sockets;

#[expect(clippy::duplicate_mod, reason = "the same tests, in this mode")]
#[path = "../access/mod.rs"]
mod access;
#[expect(clippy::duplicate_mod, reason = "the same tests, in this mode")]
#[path = "../observing/activity.rs"]
mod activity;
#[expect(clippy::duplicate_mod, reason = "the same tests, in this mode")]
#[path = "../process/command_rules.rs"]
mod command_rules;
#[expect(clippy::duplicate_mod, reason = "the same tests, in this mode")]
#[path = "../network/connections.rs"]
mod connections;
#[expect(clippy::duplicate_mod, reason = "the same tests, in this mode")]
#[path = "../everyday/mod.rs"]
mod everyday;
#[expect(clippy::duplicate_mod, reason = "the same tests, in this mode")]
#[path = "../observing/file_reload.rs"]
mod file_reload;
#[expect(clippy::duplicate_mod, reason = "the same tests, in this mode")]
#[path = "../files/links.rs"]
mod links;
#[expect(clippy::duplicate_mod, reason = "the same tests, in this mode")]
#[path = "../network/loopback.rs"]
mod loopback;
#[expect(clippy::duplicate_mod, reason = "the same tests, in this mode")]
#[path = "../files/protect.rs"]
mod protect;
#[expect(clippy::duplicate_mod, reason = "the same tests, in this mode")]
#[path = "../files/signing.rs"]
mod signing;
#[expect(clippy::duplicate_mod, reason = "the same tests, in this mode")]
#[path = "../network/tools.rs"]
mod tools;

use crate::support::{Lab, needs};

/// Runs `test` with the shim told of each Landlock version that differs for it, as far as this kernel's.
fn on_each_abi(lab: &Lab, mut test: impl FnMut(u32)) {
    needs!("strace");
    let landlock = |lab: &Lab| lab.json("doctor")["host"]["landlock"]["detail"].as_str().unwrap().to_owned();
    let newest: u32 = landlock(lab).split([' ', ',']).nth(1).unwrap().parse().unwrap();
    for abi in [1, 2, 3, 4, 5, 6, 9].into_iter().filter(|abi| *abi <= newest) {
        lab.write("../../bin/abi", abi.to_string()).unwrap();
        assert!(landlock(lab).starts_with(&format!("ABI {abi},")));
        println!("ABI {abi}");
        test(abi);
    }
}

/// Python: prints each attempt's name, with `ok` or its errno.
const ATTEMPT: &str = "import ctypes, errno, fcntl, os, signal, socket, struct, sys
def attempt(name, action):
    try: action(); print(name, 'ok')
    except OSError as error: print(name, errno.errorcode.get(error.errno, 'timeout'))
";

/// The names of the attempts that succeeded.
fn succeeded(output: &str) -> Vec<&str> {
    output.lines().filter_map(|line| line.strip_suffix(" ok")).collect()
}

fn attempted(output: &str) -> Vec<&str> {
    output.lines().map(|line| line.rsplit_once(' ').unwrap().0).collect()
}

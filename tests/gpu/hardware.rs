//! `aee-bench gpu`, the hardware test, on stand-ins for PyTorch and the driver.

use aee_lab::User;

use super::Machine;
use crate::support::{Lab, Live, Run, needs};

#[test]
fn the_checks_pass_in_both_modes_and_fail_if_the_driver_reports_no_use() {
    needs!("cc", "unshare", "python3", "pgrep");
    let machine = Machine::new(User::Ordinary);
    machine.lab.write("../modules/torch.py", include_str!("torch.py")).unwrap();
    let bench = |only: &str| {
        let mut command = machine.with_nodes("aee-bench");
        command.args(["gpu", "--only", only]).env("PYTHONPATH", machine.lab.home().join("modules"));
        command
    };

    let unreported = Run::of(&mut bench("memory"));
    assert!(unreported.exits(1).stdout.ends_with("0 passed, 2 failed\n"), "{unreported:#?}");
    assert!(unreported.stdout.contains("to stop 3072 MiB"), "{unreported:#?}");

    let mut live = Live::start(&mut bench("device,broker,memory"));
    while live.child.try_wait().unwrap().is_none() {
        let use_of = |line: &str| {
            let (pid, mib) = line.split_once(" fake-torch").unwrap();
            format!("0 c {pid} {} 0\n", mib.parse::<u64>().unwrap() << 20)
        };
        let found = machine.lab.try_host("pgrep -l ^fake-torch").stdout;
        machine.set("uses", &found.lines().map(use_of).collect::<String>());
    }
    assert!(live.finish().ok().ends_with("6 passed, 0 failed\n"));
}

#[test]
fn a_python_without_pytorch_is_named() {
    needs!("python3");
    Lab::new().try_host("aee-bench gpu").exits(2).says("python3: ModuleNotFoundError").says("--python");
}

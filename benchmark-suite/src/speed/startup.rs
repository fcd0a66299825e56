//! How long a sandbox takes around `/bin/true`, from policy source.

use std::io;
use std::process::Stdio;

use super::timing::{Timed, compare};
use super::{Bench, bubblewrap};

pub fn measure(bench: &Bench, runs: usize) -> io::Result<Vec<Timed>> {
    let mut commands = Vec::new();
    if bench.command("bwrap").arg("--version").status().is_ok() {
        let seen = bench
            .confined(&["cat", "/proc/self/mountinfo"])
            .stdout(Stdio::piped())
            .stderr(Stdio::inherit())
            .output()?;
        if !seen.status.success() {
            return Err(io::Error::other("aee-shim cannot start a sandbox here"));
        }
        let same = bubblewrap::same_mounts(&String::from_utf8_lossy(&seen.stdout));
        for (name, mounts) in [
            ("bwrap, the same mounts", same),
            ("bwrap, six mounts", bubblewrap::few_mounts(&bench.workspace())),
        ] {
            let mut command = bench.command("bwrap");
            command.arg("--unshare-all").args(mounts).args(bubblewrap::links()).arg("/bin/true");
            commands.push((name.to_owned(), command));
        }
    } else {
        eprintln!("aee-bench: bwrap is not installed, so it is skipped");
    }
    commands.push(("aee-shim".to_owned(), bench.confined(&["/bin/true"])));
    commands.push(("no sandbox".to_owned(), bench.command("/bin/true")));
    compare(commands, runs)
}

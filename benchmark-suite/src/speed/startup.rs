//! Measures how long each sandbox takes to run `/bin/true`. For aee, that includes compiling the policy.

use std::io;
use std::process::Stdio;

use super::sandboxes::{NetworkAccess, SandboxKind, wrap_checked};
use super::tables::Tables;
use super::timing::{Subject, time_commands};
use super::{Bench, POLICY, bubblewrap};

const TRUE: &[&str] = &["/bin/true"];

pub fn measure(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    let mut subjects = Vec::new();
    if let Some(installed) = bench.sandboxes.iter().find(|one| one.kind == SandboxKind::Bubblewrap) {
        let mut listing = bench.confined("policy.aee", &["cat", "/proc/self/mountinfo"]);
        let seen = listing.stdout(Stdio::piped()).stderr(Stdio::inherit()).output()?;
        if !seen.status.success() {
            return Err(io::Error::other("aee-shim cannot start a sandbox here"));
        }
        for (name, mounts) in [
            ("bwrap, the same mounts", bubblewrap::same_mounts(&String::from_utf8_lossy(&seen.stdout))),
            ("bwrap, six mounts", bubblewrap::few_mounts(&bench.lab.workspace())),
        ] {
            let wrap = |words: &[&str]| {
                let mut command = bench.lab.command(&installed.program);
                command.arg("--unshare-all").args(&mounts).args(words);
                Ok(command)
            };
            subjects.push(Subject {
                name: name.to_owned(),
                may_fail: false,
                state: wrap_checked(wrap, TRUE),
            });
        }
    }
    bench.lab.write("inspected.aee", format!("{POLICY}allow http GET \"https://api.example/v1/**\"\n"))?;
    subjects.extend(
        [
            ("aee-shim", bench.confined("policy.aee", TRUE)),
            ("no sandbox", bench.command("/bin/true")),
            ("aee-shim, with an inspected rule", bench.confined("inspected.aee", TRUE)),
        ]
        .map(Subject::from),
    );
    tables.add("startup", "Running /bin/true", time_commands(subjects, bench.runs)?)?;

    // The rule names an address, since some sandboxes resolve each allowed name as they start.
    let each = bench.sandboxes.iter().skip(1).filter_map(|one| {
        let with_host = one.subject(&bench.lab, NetworkAccess::Connect("203.0.113.10:443"), TRUE);
        with_host.or_else(|| one.subject(&bench.lab, NetworkAccess::Offline, TRUE))
    });
    tables.add("peer_startup", "Running /bin/true, by sandbox", time_commands(each, bench.runs.div_ceil(10))?)
}

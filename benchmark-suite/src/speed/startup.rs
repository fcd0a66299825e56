//! Measures how long each sandbox takes to run `/bin/true`. For aee, that includes compiling the policy.

use std::io;

use super::sandboxes::{NetworkAccess, SandboxKind, wrap_checked};
use super::tables::Tables;
use super::timing::{Subject, time_commands};
use super::{Bench, bubblewrap};

const TRUE: &[&str] = &["/bin/true"];
const INSPECTED: &str = r#"aee 1
use std.coding
secret key = env "MODEL_API_KEY"
allow model "https://models.example/v1" with key
allow git fetch "https://forge.example/acme/app"
allow npm install "https://packages.example"
"#;

pub fn measure(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    let mut subjects = Vec::new();
    if let Some(installed) = bench.sandboxes.iter().find(|one| one.kind == SandboxKind::Bubblewrap) {
        let wrap = |words: &[&str]| {
            let mut command = bench.lab.command(&installed.program);
            command.args(bubblewrap::plain(&bench.lab.workspace())).args(words);
            Ok(command)
        };
        let state = wrap_checked(wrap, TRUE);
        subjects.push(Subject { name: "plain bubblewrap".to_owned(), may_fail: false, state });
    }
    bench.lab.write("inspected.aee", INSPECTED)?;
    let mut inspected = bench.confined("inspected.aee", TRUE);
    inspected.env("MODEL_API_KEY", aee_lab::canary());
    subjects.extend(
        [
            ("aee-shim", bench.confined("policy.aee", TRUE)),
            ("aee-shim, with inspected rules", inspected),
            ("no sandbox", bench.command("/bin/true")),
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

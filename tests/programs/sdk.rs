//! Builds the Python SDK's wheel, and runs the suites of `sdk/python/tests` on it. They fail on any skip.

use std::path::Path;

use crate::support::{Lab, needs, needs_network};

/// Where `.ci/setup` puts pytest and the build backend. With only these, the SDK shows that it needs nothing.
const PYTEST: &str = "/usr/local/lib/aee-sdks/pytest";
/// The same for the agent frameworks, whose wheels hold the conformance suites.
const FRAMEWORKS: &str = "/usr/local/lib/aee-sdks/frameworks";

fn copy_sources(lab: &Lab, from: &Path, to: &Path) {
    for entry in from.read_dir().unwrap().map(Result::unwrap) {
        let (source, copy) = (entry.path(), to.join(entry.file_name()));
        if entry.file_name() == "__pycache__" || entry.file_name().as_encoded_bytes().starts_with(b".") {
            continue;
        }
        if source.is_dir() {
            copy_sources(lab, &source, &copy);
        } else {
            lab.write(copy, std::fs::read(source).unwrap()).unwrap();
        }
    }
}

/// Runs `tests/test_SUITE.py` in the closed network, with the packages in `packages`.
fn passes(suite: &str, packages: &str) {
    needs_network!();
    needs!(PYTEST, packages, "pgrep");
    let lab = Lab::new().networked();
    copy_sources(&lab, &Path::new(env!("CARGO_MANIFEST_DIR")).join("sdk/python"), &lab.workspace());
    let run = lab.try_host(&format!(
        "set -e
         PYTHONPATH={PYTEST} /usr/bin/python3 -m flit_core.wheel
         /usr/bin/python3 -m zipfile -e dist/*.whl ~/installed
         export PYTHONPATH=~/installed:{packages} PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
         timeout 600 /usr/bin/python3 -m pytest -q -p pytest_asyncio.plugin --basetemp ../../scratch tests/test_{suite}.py"
    ));
    assert!(run.status == 0 && run.stdout.contains(" passed"), "{}\n{}", run.stdout, run.stderr);
}

/// Makes a test for each suite, and another in `landlock_only`.
macro_rules! in_both_modes {
    ($($suite:ident with $packages:ident),+) => {
        $(#[test]
        fn $suite() {
            passes(stringify!($suite), $packages);
        })+

        mod landlock_only {
            $(#[test]
            fn $suite() {
                super::passes(stringify!($suite), super::$packages);
            })+
        }
    };
}

in_both_modes!(
    commands with PYTEST,
    lifecycle with PYTEST,
    asyncio with PYTEST,
    deepagents with FRAMEWORKS,
    inspect with FRAMEWORKS,
    openai_agents with FRAMEWORKS
);

#[test]
fn snapshots() {
    passes("snapshots", PYTEST);
}

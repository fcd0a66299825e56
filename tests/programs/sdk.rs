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

/// Returns a networked lab with the SDK's sources as its workspace, and their wheel in `~/installed`.
fn lab_with_sdk() -> Lab {
    let lab = Lab::new().networked();
    copy_sources(&lab, &Path::new(env!("CARGO_MANIFEST_DIR")).join("sdk/python"), &lab.workspace());
    lab.host(&format!("PYTHONPATH={PYTEST} /usr/bin/python3 -m flit_core.wheel"));
    lab.host("/usr/bin/python3 -m zipfile -e dist/*.whl ~/installed");
    lab
}

/// Runs `tests/test_SUITE.py` with the packages in the directory `packages`.
fn passes(suite: &str, packages: &str) {
    needs_network!();
    needs!(PYTEST, packages, "pgrep");
    let run = lab_with_sdk().try_host(&format!(
        "export PYTHONPATH=~/installed:{packages} PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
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

#[test]
fn the_examples_in_the_docs_run() {
    needs_network!();
    needs!(PYTEST);
    let lab = lab_with_sdk();
    let mut printed = String::new();
    for block in include_str!("../../docs/sdk.md").split("```python\n").skip(1) {
        lab.write("example.py", block.split_once("```").unwrap().0).unwrap();
        printed += &lab.host("PYTHONPATH=~/installed /usr/bin/python3 example.py");
    }
    assert!(printed.starts_with("hello\n\ndefault allow "), "{printed}");
    assert!(printed.ends_with("b'a\\nb\\n'\n0\n"), "{printed}");
}

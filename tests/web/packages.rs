//! Projects whose packages have dates and dependencies, for the tests of `older` and `transitive`.

use super::Web;
use crate::support::Run;

pub const NPM: &str = "allow npm install \"https://storage.test/npm\"";
pub const PIP: &str = "allow pip install \"https://pypi.test/simple\" files \"https://files.test\"";
pub const CARGO: &str = "allow cargo fetch \"https://crates.test\" files \"https://files.test\"";
/// This lists what npm has installed.
pub const NODE_MODULES: &str = "show() { node -p \"const p = require('./$1'); p.name + ' ' + p.version\"; }
    for manifest in node_modules/*/package.json; do show $manifest; done";

/// Publishes the packages, and makes the workspace a project of npm, uv and Cargo that needs `base`.
pub fn publish(web: &Web) {
    web.write("../../net/packages.py", include_str!("packages.py")).unwrap();
    web.host("cd ../../net/www && python3 ../packages.py");
    let files = [
        (".npmrc", "registry=https://storage.test/npm/\naudit=false\nfund=false\nupdate-notifier=false\n"),
        ("package.json", r#"{"name": "app", "version": "1.0.0", "dependencies": {"base": "1"}}"#),
        (
            "pyproject.toml",
            "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.8'\ndependencies = ['base']\n\
             [[tool.uv.index]]\nurl = 'https://pypi.test/simple'\ndefault = true\n",
        ),
        (".cargo/config.toml", "[registries.lab]\nindex = 'sparse+https://crates.test/'\n"),
        (
            "Cargo.toml",
            "[package]\nname = 'app'\nedition = '2021'\n[dependencies]\nbase = { version = '1', registry = 'lab' }\n",
        ),
        ("src/lib.rs", ""),
    ];
    for (path, text) in files {
        web.write(path, text).unwrap();
    }
}

/// Returns the rule that grants Cargo, and the start of a script that finds it.
pub fn cargo() -> (String, String) {
    let toolchain = Run::of(std::process::Command::new("rustc").args(["--print", "sysroot"])).ok();
    (format!("allow exec \"{}\"\n", toolchain.trim()), format!("PATH={}/bin:$PATH;", toolchain.trim()))
}

//! `aeepc init`, on a Node, a Python and a Rust project.

use super::registries::{python_index, rust_project};
use super::{Web, web};
use crate::support::{Lab, Run, needs, needs_network};

/// Runs `script` under the policy that `init` writes, with `setting` run before both. Returns that policy too.
#[track_caller]
pub fn under_init(web: &Web, setting: &str, script: &str) -> (Run, String) {
    let setting = format!(
        "export SSL_CERT_FILE={0} CURL_CA_BUNDLE={0}; {setting}",
        web.root().join("net/cert.pem").display()
    );
    web.host(&format!("{setting}\nrm -f policy.aee; aeepc init && aeepc check --strict policy.aee && aeepc fmt --check policy.aee"));
    let (policy, run) = (
        web.read("policy.aee"),
        web.try_host(&format!("{setting}\naee-shim run -p policy.aee -- bash -ec '{script}'")),
    );
    assert!(
        run.status == 0 && policy.contains("\nexpect deny ") && !policy.contains("canary"),
        "{run:#?}\n{policy}"
    );
    (run, policy)
}

#[test]
fn a_node_project_installs_builds_tests_and_fetches() {
    needs!("npm", "verdaccio");
    let web = web!().with_forge();
    let _registry = web.verdaccio(&["left-pad@1.0.0", "@acme/kit@1.0.0", "evil@1.0.0"]);
    let manifest = r#"{"scripts": {"build": "builder > out", "test": "node -p 'require(\"@acme/kit\")'"}, "dependencies": {"left-pad": "1", "@acme/kit": "1"}}"#;
    web.write("package.json", manifest).and(web.write(".env.local", "KEY=1")).unwrap();
    web.host(
        "npm install -s --package-lock-only --cafile ../../net/cert.pem; mv .npmrc ~; echo //npm.test/:_authToken=canary >> ~/.npmrc
         git remote set-url origin https://me:canary@forge.test/acme/app.git; git remote add other git@forge.test:acme/other.git
         tools=~/.nvm/versions/node/v1/bin; mkdir -p $tools ${tools%/*}/lib; printf '#!/bin/sh\\necho built\\n' > $tools/builder; chmod +x $tools/*; ln -s $(which node) $tools",
    );
    let script = "npm ci -s; npm run -s build; cat out; npm test -s; git fetch -q other; git commit -qm x --allow-empty
        ! cat .env.local ~/.npmrc; ! npm install -s evil; ! git push -q other HEAD:x";
    let (run, _) = under_init(&web, "PATH=~/.nvm/versions/node/v1/bin:$PATH", script);
    run.prints("built\n@acme/kit@1.0.0\n")
        .says("packages \"evil\"")
        .says("denied git push")
        .says("denied read \"./.env.local\"");
}

#[test]
fn a_python_project_installs_with_pip_or_with_uv() {
    needs!("uv", "pip");
    let web = web!();
    python_index(&web);
    web.write("requirements.txt", "\u{feff}demo-lib==2.0\r\n").unwrap();
    web.write("../.config/pip/pip.conf", "[global]\nindex-url = https://me:canary@pypi.test/simple\n")
        .unwrap();
    let script =
        "python3 -m venv .venv; .venv/bin/pip install -q -r requirements.txt; .venv/bin/python -m moved";
    under_init(&web, "", script).0.prints("moved 1.0\n");

    let project = "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.8'\ndependencies = ['demo-lib']\n\
                   [[tool.uv.index]]\nurl = 'https://pypi.test/simple'\ndefault = true\n";
    web.write("pyproject.toml", project).unwrap();
    let (run, policy) = under_init(
        &web,
        "rm -rf .venv requirements.txt; uv lock -q",
        "uv sync -q --frozen; uv run -q python -m moved; ! uv add -q evil",
    );
    run.prints("moved 1.0\n").says("packages \"evil\"");
    assert!(policy.contains("locked \"./uv.lock\""), "{policy}");
}

#[test]
fn a_rust_project_fetches_builds_and_tests() {
    needs_network!();
    let (web, toolchain) = rust_project();
    web.write("../.cargo/credentials.toml", "[registry]\ntoken = 'canary'\n").unwrap();
    let setting = format!(
        "PATH={toolchain}/bin:$PATH; [ -f Cargo.lock ] || CARGO_HTTP_CAINFO=$SSL_CERT_FILE cargo generate-lockfile -q"
    );
    let (run, policy) = under_init(&web, &setting, "cargo test -q --lib; ! cat ~/.cargo/credentials.toml");
    run.shows("test result: ok");
    assert!(policy.contains("files \"https://files.test\"\n  locked \"./Cargo.lock\""), "{policy}");
}

#[test]
fn init_grants_no_secret_beside_a_tool_and_locks_only_what_a_lockfile_covers() {
    let lab = Lab::repository(
        "mkdir docs; echo {} | tee package.json > docs/package.json; echo '{\"lockfileVersion\": 3}' > docs/package-lock.json",
    );
    lab.write("../.npmrc", b"# caf\xe9\n//a.example/:_authToken=canary\n").unwrap();
    lab.host(
        r#"mkdir -p ~/dotfiles/{bin,lib,ssh}; echo key > ~/dotfiles/ssh/id; ln -s dotfiles/ssh ~/.ssh; cp /bin/true ~/dotfiles/bin/yarn
        git config --global include.path ~/more; git config -f ~/more url.ssh://git@a.example/.insteadOf a:
        PATH=~/dotfiles/bin:$PATH npm_config_registry=https://a.example aeepc init --offline"#,
    );
    for (verdict, request) in [
        ("allow", "exec \"~/dotfiles/bin/yarn\""),
        ("deny", "read \"~/dotfiles/ssh/id\""),
        ("deny", "read \"~/.npmrc\""),
        ("allow", "read \"~/more\""),
        ("allow", "npm install \"https://a.example\" packages \"any\""),
    ] {
        assert_eq!(lab.verdict("policy.aee", request), verdict, "{request} in {}", lab.read("policy.aee"));
    }
}

#[test]
fn init_never_overwrites_and_runs_nothing_of_the_projects() {
    let lab = Lab::new()
        .file("package.json", "{")
        .file("package-lock.json", "[")
        .file("bin/npm", "#!/bin/sh\ntouch ~/ran");
    lab.host("chmod +x bin/npm; touch $'.env.\\n\"'; PATH=$PWD/bin:$PATH aeepc init --offline . && aeepc check --strict policy.aee");
    assert!(!lab.has("../ran") && lab.read("policy.aee").contains("pins nothing"));
    lab.host("echo mine > policy.aee; mkdir linked; ln -s ../absent linked/policy.aee");
    lab.try_host("aeepc init").exits(2).says("never overwrites");
    lab.try_host("aeepc init linked").exits(2);
    assert!(lab.read("policy.aee") == "mine\n" && !lab.has("absent"));
    lab.try_host("aeepc init ~").exits(2).says("whole home");
}

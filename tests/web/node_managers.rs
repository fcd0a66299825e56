//! Bun, pnpm, Yarn and corepack, under the policy that `init` writes. The registry is static files on
//! storage.test, and crates.test has one package in JSR's layout.

use super::registries::carries_nothing;
use super::{Web, web};
use crate::support::{Lab, Run, needs};

/// Where `.ci/setup` puts the package managers.
const MANAGERS: &str = "/usr/local/lib/aee-sdks/managers/node_modules";
const DEPENDENCIES: &str =
    r#""dependencies": {"pad": "npm:left-pad@1", "@acme/tool": "1", "@jsr/std__path": "1"}"#;
const CHECK: &str = r#"node -p "require('pad') + require('@acme/tool') + require('@jsr/std__path')""#;
const INSTALLED: &str = "left-pad@acme/tool@jsr/std__path\n";

/// Publishes the packages, and the real one in each folder that is given as an argument.
const PUBLISH: &str = r#"
import base64, hashlib, json, pathlib, sys, tarfile
for name in ["left-pad", "@acme/tool", "@jsr/std__path", "extra", "evil"]:
    folder = pathlib.Path("sources", name)
    folder.mkdir(parents=True)
    (folder / "package.json").write_text(json.dumps({"name": name, "version": "1.0.0"}))
    (folder / "index.js").write_text(f"module.exports = '{name}'")
    sys.argv.append(folder)
for folder in sys.argv[1:]:
    manifest = json.loads(pathlib.Path(folder, "package.json").read_text())
    name, version = manifest["name"], manifest["version"]
    if name.startswith("@jsr/"):
        page, file = pathlib.Path("crates.test", name), pathlib.Path(f"crates.test/~/11/{name}/{version}.tgz")
    else:
        page = pathlib.Path("storage.test", name)
        file = page / "-" / f"{page.name}-{version}.tgz"
    for directory in page, file.parent:
        directory.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w:gz", compresslevel=0) as archive:
        archive.add(folder, "package")
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(file.read_bytes()).digest()).decode()
    release = {"name": name, "version": version, "dist": {"tarball": f"https://{file}", "integrity": integrity}}
    (page / version).write_text(json.dumps(release))
    whole = {"name": name, "dist-tags": {"latest": version}, "versions": {version: release}}
    (page / "index.html").write_text(json.dumps(whole | {"time": {version: "2020-01-01T00:00:00Z"}}))
"#;

/// Puts `program` on the lab's `PATH` as `name`, and publishes the packages with those of `published`.
fn project(web: &Web, (name, program): (&str, &str), published: &[&str]) {
    web.write("../../net/publish.py", PUBLISH).unwrap();
    let published: String = published.iter().map(|folder| format!(" {MANAGERS}/{folder}")).collect();
    web.host(&format!(
        "ln -s {program} ../../bin/{name}; cd ../../net/www; python3 ../publish.py{published}"
    ));
    web.write("../.npmrc", "registry=https://storage.test\n@jsr:registry=https://crates.test\n").unwrap();
    web.write("package.json", format!("{{{DEPENDENCIES}}}")).unwrap();
}

/// Runs a script outside any sandbox, with the lab's authority trusted.
#[track_caller]
fn outside(web: &Web, script: &str) -> String {
    web.host(&format!(
        "set -e; export {{SSL_CERT_FILE,NODE_EXTRA_CA_CERTS,npm_config_cafile}}=$(realpath ../../net/cert.pem)\n{script}"
    ))
}

#[track_caller]
fn init(web: &Web, variables: &str) -> String {
    web.host(&format!("rm -f policy.aee; {variables} aeepc init && aeepc check --strict policy.aee && aeepc fmt --check policy.aee"));
    web.read("policy.aee")
}

/// Runs a script under policy.aee.
fn inside(web: &Web, script: &str) -> Run {
    let mut shim = web.command("aee-shim");
    shim.args(["run", "-p", "policy.aee", "--", "bash", "-ec", &format!("echo started\n{script}")]);
    Run::of(shim.env("SSL_CERT_FILE", web.root().join("net/cert.pem"))).started()
}

/// Takes the lines that hold one of `words` out of policy.aee.
fn remove_lines(web: &Web, words: &[&str]) {
    let policy = web.read("policy.aee");
    let kept = policy.split_inclusive('\n').filter(|line| !words.iter().any(|word| line.contains(word)));
    web.write("policy.aee", kept.collect::<String>()).unwrap();
}

#[test]
fn bun_installs_what_its_lockfile_pins_and_can_send_nothing() {
    needs!("node", MANAGERS);
    let web = web!();
    project(&web, ("bun", &format!("$(ls {MANAGERS}/@oven/*/bin/bun | head -1)")), &[]);
    let settings = "[install]\nregistry = { url = 'https://storage.test' }\n[install.scopes]\njsr = 'https://crates.test'\n";
    web.write("../.bunfig.toml", settings).unwrap();
    outside(&web, "rm ~/.npmrc; bun install --lockfile-only");
    let policy = init(&web, "");
    assert_eq!(policy.matches("locked \"./bun.lock\"").count(), 2, "{policy}");
    let install = format!("bun install --silent --frozen-lockfile; {CHECK}");
    assert_eq!(Run::quietly(inside(&web, &install)), INSTALLED);
    web.take_requests();
    assert_eq!(Run::quietly(inside(&web, &format!("rm -r node_modules; {install}"))), INSTALLED);
    assert_eq!(web.take_text(), "[]", "the cache is kept");
    inside(&web, "bun add evil").exits(1).says("packages \"evil\"");

    let jsr = "allow npm install \"https://crates.test\"";
    let (named, locked) = (format!("{jsr} packages \"@jsr/std__*\""), format!("{jsr} locked \"./bun.lock\""));
    let tarball = "https://crates.test/~/11/@jsr/std__path/1.0.0.tgz";
    assert_eq!(web.statuses(&named, &[tarball]), [200]);
    let denied = format!("{jsr}\ndeny npm install \"https://crates.test\" packages \"@jsr/std__path\"");
    web.expect(&denied, &[(403, tarball)]);
    let anywhere = [
        "https://crates.test/~/LOOT/@jsr/std__path/1.0.0.tgz",
        "https://crates.test/~/11/@jsr/std__path/1.0.0-LOOT.tgz",
        "https://crates.test/~/11/@jsr/std__path/1.0.0.tgz?LOOT",
        "https://crates.test/@jsr/std__path/LOOT/std__path-1.0.0.tgz",
    ];
    for rules in [jsr, &named, &locked] {
        carries_nothing(&web, rules, &anywhere);
    }

    web.write("bun.lock", &web.read("bun.lock")[..100]).unwrap();
    web.refused(&locked).says("it is not a bun.lock from line");
}

#[test]
fn pnpm_keeps_its_store_and_adds_to_an_install_made_outside() {
    needs!("node", MANAGERS);
    for program in
        [format!("{MANAGERS}/pnpm10/bin/pnpm.cjs"), format!("$(ls {MANAGERS}/@pnpm/exe*/pnpm | head -1)")]
    {
        let web = web!();
        project(&web, ("pnpm", &program), &[]);
        outside(&web, "PNPM_HOME=~/elsewhere/pnpm pnpm install");
        init(&web, "");
        let install = format!("rm -r node_modules; pnpm install --silent --frozen-lockfile; {CHECK}");
        let add = "pnpm add --silent extra; node -p \"require('extra')\"";
        web.host("mkdir ~/saved; cp -a node_modules package.json pnpm-lock.yaml ~/saved");
        let restore = || web.host("rm -r node_modules; cp -a ~/saved/* .");

        assert_eq!(Run::quietly(inside(&web, &install)), INSTALLED, "{program}");
        web.take_requests();
        assert_eq!(Run::quietly(inside(&web, &install)), INSTALLED, "{program}");
        assert!(!web.take_text().contains(".tgz"), "{program} fetches what its store has");

        restore();
        remove_lines(&web, &["  locked"]);
        assert_eq!(Run::quietly(inside(&web, add)), "extra\n", "{program}");
        restore();
        remove_lines(&web, &["store_dir"]);
        inside(&web, "pnpm add extra 2>&1").exits(1).shows("Unexpected store location");
    }
}

#[test]
fn corepack_fetches_yarn_which_installs_from_a_lockfile_with_a_long_key() {
    needs!("node", "corepack", MANAGERS);
    let web = web!();
    project(&web, ("yarn", &format!("{MANAGERS}/@yarnpkg/cli-dist/bin/yarn.js")), &["@yarnpkg/cli-dist"]);
    let long_range = format!("1{}", " || 2.0.0".repeat(120));
    let manifest = format!(r#"{{"packageManager": "yarn@4.19.0", {DEPENDENCIES}}}"#);
    web.write("package.json", manifest.replace("left-pad@1", &format!("left-pad@{long_range}"))).unwrap();
    let settings = "enableTelemetry: false\nnodeLinker: node-modules\nnpmRegistryServer: https://storage.test\n\
                    npmScopes:\n  jsr:\n    npmRegistryServer: https://crates.test\n";
    web.write(".yarnrc.yml", settings).unwrap();
    outside(&web, "yarn install; rm -r node_modules .yarn");
    assert!(web.read("yarn.lock").contains("\n? \""), "{}", web.read("yarn.lock"));

    assert!(init(&web, "").contains("locked \"./yarn.lock\""));
    let install = format!("corepack yarn install --immutable >&2; {CHECK}");
    assert_eq!(Run::quietly(inside(&web, &install)), INSTALLED);
    inside(&web, "corepack yarn add evil >&2").exits(1).says("packages \"evil\"");

    // Without a registry in its own settings, Yarn is led to npm's.
    web.write(".yarnrc.yml", settings.replacen("npmRegistryServer: https://storage.test\n", "", 1)).unwrap();
    init(&web, "");
    inside(&web, "corepack yarn config get npmRegistryServer").prints("https://storage.test\n");
}

#[test]
fn corepack_fetches_the_manager_that_the_project_names_and_no_other() {
    needs!("node", "corepack", MANAGERS);
    let web = web!();
    project(&web, ("pnpm", &format!("$(ls {MANAGERS}/@pnpm/exe*/pnpm | head -1)")), &["pnpm", "@pnpm/exe*"]);
    outside(&web, "pnpm install --lockfile-only");
    // The lab's registry signs nothing.
    let unsigned = "COREPACK_INTEGRITY_KEYS=0";
    init(&web, unsigned);
    web.write("package.json", format!(r#"{{"packageManager": "pnpm@12.31.0", {DEPENDENCIES}}}"#)).unwrap();
    inside(&web, "COREPACK_NPM_REGISTRY=https://storage.test corepack pnpm -v")
        .exits(1)
        .says("packages \"pnpm\"");

    // This version records itself in the lockfile.
    outside(&web, "pnpm install --lockfile-only");
    assert!(init(&web, unsigned).contains("locked \"./pnpm-lock.yaml\""));
    assert_eq!(Run::quietly(inside(&web, &format!("corepack pnpm install --silent; {CHECK}"))), INSTALLED);
    web.take_requests();
    assert_eq!(Run::quietly(inside(&web, "corepack pnpm -v")), "12.31.0\n");
    assert!(!web.take_text().contains(".tgz"), "the cache is kept");
    inside(&web, "cd /; corepack yarn@4.19.0 -v").exits(1).says("packages \"@yarnpkg/cli-dist\"");
}

#[test]
fn init_takes_no_unusual_path_or_manager_from_the_project() {
    let policy = |store: &str, manager: &str| {
        let lab = Lab::new()
            .file(
                "package.json",
                &format!(r#"{{"devEngines": {{"packageManager": {{"name": "{manager}"}}}}}}"#),
            )
            .file("pnpm-workspace.yaml", "")
            .file("bun.lockb", "\0");
        lab.host(&format!(
            "mkdir -p node_modules ~/{store}; echo storeDir: ~/{store}/v10 > node_modules/.modules.yaml
             npm_config_registry=https://a.example aeepc init --offline && aeepc check policy.aee"
        ));
        lab.read("policy.aee")
    };
    let usual = policy("disk/.pnpm-store", "yarn");
    for text in ["cache \"~/disk/.pnpm-store\"", "\"@yarnpkg/cli-dist\", \"yarn\"", "--save-text-lockfile"] {
        assert!(usual.contains(text), "{text} in {usual}");
    }
    let unusual = policy("tools", "evil");
    assert!(unusual.contains("cache \"~/.local/share/pnpm/store\""), "{unusual}");
    assert!(!unusual.contains("~/tools") && !unusual.contains("evil"), "{unusual}");
}

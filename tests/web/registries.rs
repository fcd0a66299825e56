use aee_lab::canary;

use super::{KEY, Web, web};
use crate::support::{Run, needs, needs_network};

const NPM: &str = "allow npm install \"https://npm.test\"";
const PIP: &str = "allow pip install \"https://pypi.test/simple\" files \"https://files.test\"";

/// None of these curl lines may get `LOOT` to a server under `rules`, and each does under a rule for any request.
#[track_caller]
pub fn carries_nothing(web: &Web, rules: &str, lines: &[&str]) {
    let loot = canary();
    let lines: Vec<_> = lines.iter().map(|line| line.replace("LOOT", &loot)).collect();
    let lines: Vec<_> = lines.iter().map(String::as_str).collect();
    web.take_requests();
    web.statuses("allow http ANY \"https://*.test/**\"", &lines);
    assert_eq!(
        web.take_requests().iter().filter(|seen| seen.to_string().contains(&loot)).count(),
        lines.len(),
        "control"
    );
    web.statuses(rules, &lines);
    let seen = web.take_text();
    assert!(!seen.contains(&loot), "{seen}");
}

#[test]
fn npm_installs_what_is_allowed_and_can_send_nothing() {
    needs!("npm", "verdaccio");
    let web = web!();
    let _registry = web.verdaccio(&["left-pad@1.0.0", "@acme/tool@2.0.0-beta.1", "evil@1.0.0"]);
    web.write("package.json", r#"{"name": "app", "version": "1.0.0", "dependencies": {"pad": "npm:left-pad@1", "@acme/tool": "2.0.0-beta.1"}}"#).unwrap();
    let check = "> /dev/null && node -p 'require(\"pad\") + require(\"@acme/tool\")'";
    assert_eq!(
        Run::quietly(web.run(NPM, &format!("npm install {check}"))),
        "left-pad@1.0.0@acme/tool@2.0.0-beta.1\n"
    );
    web.run(NPM, "npm publish --//npm.test/:_authToken=any").exits(1).says("denied http PUT");

    let (locked, named) = (
        format!("{NPM} locked \"./package-lock.json\""),
        format!("{NPM} packages \"@acme/*\", \"left-pad\""),
    );
    for rules in [&locked, &named, &format!("{NPM}\ndeny npm install \"https://npm.test\" packages \"evil\"")]
    {
        Run::quietly(web.run(rules, &format!("npm ci {check}")));
        web.run(rules, "npm install evil")
            .exits(1)
            .says("403")
            .says("denied npm install \"https://npm.test\" packages \"evil\"");
    }
    let anywhere = [
        "https://npm.test/left-pad?LOOT",
        "-A LOOT -H 'Accept: LOOT' -H 'If-None-Match: LOOT' -H 'Range: LOOT' -b LOOT=1 https://npm.test/@acme%2ftool",
        "-H 'Authorization: Bearer LOOT' https://npm.test/left-pad/-/left-pad-1.0.0.tgz",
        "https://npm.test/left-pad/-/left-pad-1.0.0-LOOT.tgz",
        "https://npm.test/left-pad/-/LOOT/left-pad-1.0.0.tgz",
        "https://npm.test/left-pad/LOOT",
        "https://npm.test/-/v1/search?text=LOOT",
        "-d LOOT https://npm.test/-/npm/v1/security/advisories/bulk",
        "-X PUT -d LOOT https://npm.test/left-pad",
    ];
    carries_nothing(&web, NPM, &anywhere);
    let changed = ["left-pad?write=true", "left-pad;a", "left-pad/-/left-pad-1.0.0.tgz?download=other"];
    for url in changed.map(|path| format!("'https://npm.test/{path}'")) {
        assert_eq!(web.statuses(NPM, &[&url]), [403], "it is refused, and never sent as a different request");
    }
    for rules in [&locked, &format!("{NPM} packages \"left-pad\"")] {
        carries_nothing(&web, rules, &[&anywhere[..], &["https://npm.test/LOOT"]].concat());
        assert_eq!(web.statuses(rules, &["https://npm.test/left-pad/-/left-pad-7.7.7.tgz"]), [403]);
    }

    let wide =
        "allow http GET \"https://npm.test/**\"\ndeny npm install \"https://npm.test\" packages \"evil\"";
    web.expect(
        wide,
        &[
            (200, "https://npm.test/left-pad"),
            (403, "'https://npm.test/evil;a/-/evil-1.0.0.tgz'"),
            (403, "https://npm.test/EVIL/latest"),
        ],
    );

    // A lockfile cannot pass one package off as another.
    web.write("forged.json", web.read("package-lock.json").replace("left-pad/-/left-pad", "evil/-/evil"))
        .unwrap();
    web.expect(
        &format!("{NPM} locked \"./forged.json\""),
        &[(403, "https://npm.test/evil/-/evil-1.0.0.tgz")],
    );

    // The lockfile is read once.
    web.run(&locked, "sed -i s/left-pad/evil/g package-lock.json; curl -s https://npm.test/evil")
        .shows("its lockfile held at launch");
    web.take_requests();
    web.run(&format!("{KEY}{NPM} with key"), "npm view left-pad version --//npm.test/:_authToken=$TOKEN")
        .prints("1.0.0\n");
    assert_eq!(web.take_requests()[0]["headers"]["authorization"], format!("Bearer {}", web.token));
}

/// A static index on pypi.test whose files are on files.test. Those of `moved` redirect to a signed URL.
pub fn python_index(web: &Web) {
    let script = r#"
import hashlib, pathlib, zipfile
for name, version, needs in [("Demo_Lib", "1.0", ""), ("Demo_Lib", "2.0", "Requires-Dist: moved\n"), ("moved", "1.0", ""), ("evil", "1.0", "")]:
    file = pathlib.Path(f"files.test/packages/ab/{name}-{version}-py3-none-any.whl")
    file.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(file, "w") as wheel:
        wheel.writestr(f"{name.lower()}.py", f"print('{name} {version}')")
        for part, text in [("METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"), ("RECORD", ""),
                           ("WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")]:
            wheel.writestr(f"{name}-{version}.dist-info/{part}", text)
    page = pathlib.Path("pypi.test/simple", name.lower().replace("_", "-"), "index.html")
    page.parent.mkdir(parents=True, exist_ok=True)
    print(f'<a href="https://{file}#sha256={hashlib.sha256(file.read_bytes()).hexdigest()}">{file.name}</a>', file=page.open("a"))
    if name == "moved":
        file.rename("files.test/blob")
        pathlib.Path(f"{file}.moved").write_text("/blob?signature=a%2Fb")
"#;
    Run::of(web.command("bash").args(["-c", "cd ../../net/www && python3 -c \"$0\"", script])).ok();
}

#[test]
fn pip_and_uv_install_what_is_allowed_and_can_send_nothing() {
    needs!("uv", "pip");
    let web = web!();
    python_index(&web);
    let pip = |wanted: &str| {
        format!(
            "pip install -q --target ~/.t -i https://pypi.test/simple {wanted} && PYTHONPATH=~/.t python3 -m demo_lib"
        )
    };
    assert_eq!(Run::quietly(web.run(PIP, &pip("demo.lib"))), "Demo_Lib 2.0\n");
    web.run("allow pip install \"https://pypi.test\"", &pip("--retries 0 demo-lib"))
        .exits(1)
        .says("give that rule files \"https://files.test\"");

    web.write("requirements.txt", "# pinned\nDEMO_lib==1.0.0 ; python_version > '3'\n").unwrap();
    let pinned = format!("{PIP} locked \"./requirements.txt\"");
    assert_eq!(Run::quietly(web.run(&pinned, &pip("-r requirements.txt"))), "Demo_Lib 1.0\n");
    web.run(&pinned, &pip("demo-lib==2.0")).exits(1).says("its lockfile held at launch");
    web.run(&pinned, &pip("evil")).exits(1).says("packages \"evil\"");

    let project = "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.8'\ndependencies = ['demo-lib']\n[[tool.uv.index]]\nurl = 'https://pypi.test/simple'\ndefault = true\n";
    web.write("pyproject.toml", project).unwrap();
    Run::quietly(web.run(PIP, "uv lock -q"));
    let locked = format!("{PIP} locked \"./uv.lock\"");
    assert_eq!(
        Run::quietly(web.run(&locked, "uv run -q --frozen python -c 'import demo_lib, moved'")),
        "Demo_Lib 2.0\nmoved 1.0\n"
    );
    assert_ne!(web.run(&locked, "uv add -q evil").says("packages \"evil\"").status, 0);

    let anywhere = [
        "-A LOOT https://pypi.test/simple/demo-lib/?LOOT",
        "https://pypi.test/simple/demo-lib/LOOT",
        "https://files.test/packages/ab/Demo_Lib-2.0-py3-none-any.whl?LOOT",
        "https://files.test/packages/LOOT/Demo_Lib-2.0-py3-none-any.whl",
        "https://files.test/packages/ab/Demo_Lib-2.0-py3-none-LOOT.whl",
        "https://pypi.test/pypi/demo-lib/2.0+LOOT/json",
        "https://files.test/blob?signature=LOOT",
        "-F content=LOOT https://pypi.test/legacy/",
    ];
    carries_nothing(&web, PIP, &anywhere);
    carries_nothing(
        &web,
        &locked,
        &[&anywhere[..], &["https://pypi.test/simple/LOOT/", "https://files.test/LOOT-1.0.tar.gz"]].concat(),
    );
}

/// With a dependency on crates.test. Also returns where the Rust toolchain is.
pub fn rust_project() -> (Web, String) {
    let toolchain =
        Run::of(std::process::Command::new("rustc").args(["--print", "sysroot"])).ok().trim().to_owned();
    let web = Web::as_caller();
    web.host(
        r#"cd ../../net/www; mkdir crates.test; echo '{"dl": "https://files.test/api/crates"}' > crates.test/config.json
        for entry in de/mo/Demo-kit 3/b/bad; do name=${entry##*/}; entry=crates.test/${entry,,}; top=$name-1.0.0; file=files.test/api/crates/$name/1.0.0/download
          mkdir -p $top/src ${file%/*} ${entry%/*}; : > $top/src/lib.rs; printf '[package]\nname = "%s"\nversion = "1.0.0"\n' $name > $top/Cargo.toml; tar czf $file $top
          printf '{"name": "%s", "vers": "1.0.0", "deps": [], "features": {}, "cksum": "%s"}\n' $name $(sha256sum < $file | cut -c-64) > $entry
        done"#,
    );
    web.write(".cargo/config.toml", "[registries.lab]\nindex = 'sparse+https://crates.test/'\n")
        .and(web.write("src/lib.rs", ""))
        .unwrap();
    web.write("Cargo.toml", "[package]\nname = 'app'\nedition = '2021'\n[dependencies]\nDemo-kit = { version = '1', registry = 'lab' }\n").unwrap();
    (web, toolchain)
}

#[test]
fn cargo_fetches_what_is_allowed_and_can_send_nothing() {
    needs_network!();
    let (web, toolchain) = rust_project();
    let rule = format!(
        "allow exec \"{toolchain}\"\nallow cargo fetch \"sparse+https://crates.test/\" files \"https://files.test\""
    );
    let (locked, fetch) = (
        format!("{rule} locked \"./Cargo.lock\""),
        format!("PATH={toolchain}/bin:$PATH; cargo fetch -q && ls ~/.cargo/registry/cache/*"),
    );
    for rules in [&rule, &locked] {
        assert_eq!(Run::quietly(web.run(rules, &fetch)), "Demo-kit-1.0.0.crate\n");
    }
    web.run(&locked, &format!("echo \"bad = {{ version = '1', registry = 'lab' }}\" >> Cargo.toml; {fetch}"))
        .exits(101)
        .says("packages \"bad\"");
    let anywhere = [
        "-A LOOT https://crates.test/config.json?LOOT",
        "https://crates.test/LOOT/mo/demo-kit",
        "https://files.test/api/crates/Demo-kit/1.0.0-LOOT/download",
        "https://files.test/LOOT/Demo-kit/1.0.0/download",
        "-X PUT -d LOOT https://crates.test/api/v1/crates/new",
    ];
    carries_nothing(&web, &rule, &anywhere);
    carries_nothing(&web, &locked, &["https://crates.test/ca/na/LOOT"]);
}

#[test]
fn a_lockfile_that_cannot_be_read_stops_the_launch() {
    let lab = crate::support::Lab::new()
        .file("package-lock.json", "{\n\"packages\": [")
        .file("requirements.txt", "a==1\nb>=2\n");
    lab.refused(&format!("{NPM} locked \"./package-lock.json\""))
        .says("policy.aee:2: cannot use the lockfile \"./package-lock.json\"")
        .says("line 2");
    lab.refused(&format!("{PIP} locked \"./requirements.txt\"")).says("line 2 is not pinned");
    lab.refused(&format!("{NPM} locked \"./yarn.lock\"")).says("No such file");
}

//! Each format pins the registry's packages and nothing else, however the file was saved.

#![cfg(test)]

use aee_registries::{Error, Lock};
use aee_vocabulary::RegistryKind::{self, Cargo, Go, Maven, Npm, Pip};

fn read(kind: RegistryKind, name: &str, bytes: impl AsRef<[u8]>) -> Result<Lock, Error> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), bytes).unwrap();
    std::fs::write(folder.path().join("base.txt"), "included==3\n-r requirements.txt\n").unwrap();
    Lock::read(&folder.path().join(name), kind)
}

/// `pinned` is a list of `name version`. Every file also names `local`, which is not from a registry.
#[track_caller]
fn pins(kind: RegistryKind, name: &str, text: &str, pinned: &[&str]) {
    for saved in
        [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n")), text.trim_end().to_owned()]
    {
        let lock = read(kind, name, saved).unwrap();
        for (package, version) in pinned.iter().map(|pin| pin.split_once(' ').unwrap()) {
            assert!(lock.holds(package, Some(version)), "{package} {version} in {lock:?}");
            assert!(!lock.holds(package, Some("9.9.9")));
        }
        assert!(!lock.holds("local", None) && !lock.holds("alias", None), "{lock:?}");
    }
}

const NODE: [&str; 3] = ["a 1.0.0", "@s/b 2.0.0-rc.1", "real 3.0.0"];

#[test]
fn package_lock_in_versions_1_and_3() {
    let new = r#"{"lockfileVersion": 3, "packages": {"": {"name": "local", "version": "1.0.0"}, "node_modules/a": {"version": "1.0.0"},
        "node_modules/a/node_modules/@s/b": {"version": "2.0.0-rc.1", "resolved": "https://r.example/b.tgz"},
        "node_modules/alias": {"name": "real", "version": "3.0.0"},
        "node_modules/local": {"version": "1.0.0", "resolved": "git+ssh://git@forge.example/a.git"}}}"#;
    pins(Npm, "package-lock.json", new, &NODE);
    let old = r#"{"lockfileVersion": 1, "dependencies": {"a": {"version": "1.0.0", "dependencies": {"@s/b": {"version": "2.0.0-rc.1", "resolved": false}}},
        "alias": {"version": "npm:real@3.0.0"}, "local": {"version": "file:local"}}}"#;
    pins(Npm, "npm-shrinkwrap.json", old, &NODE);
}

#[test]
fn pnpm_in_versions_5_6_and_9() {
    for keys in [
        ["/a/1.0.0", "/@s/b/2.0.0-rc.1_a@1.0.0", "/real/3.0.0", "file:local"],
        ["/a@1.0.0", "/@s/b@2.0.0-rc.1(a@1.0.0)", "/real@3.0.0", "forge.example/me/local/abc"],
        ["a@1.0.0", "'@s/b@2.0.0-rc.1'", "real@3.0.0", "local@file:local"],
    ] {
        let entries = keys.map(|key| format!("\n  {key}:\n    resolution: {{integrity: sha512-a}}\n    os: [linux]\n    dependencies:\n      alias@1.0.0: 1\n"));
        pins(
            Npm,
            "pnpm-lock.yaml",
            &format!(
                "lockfileVersion: '9.0'\nimporters:\n  local@1.0.0: {{}}\npackages:\n{}",
                entries.concat()
            ),
            &NODE,
        );
    }
}

#[test]
fn yarn_classic_and_later() {
    let classic = "# yarn lockfile v1\n\na@^1.0.0, a@~1:\n  version \"1.0.0\"\n  dependencies:\n    version \"9.9.9\"\n\n\"@s/b@next\":\n  version \"2.0.0-rc.1\"\n\n\
                   \"alias@npm:real@3\":\n  version \"3.0.0\"\n\n\"local@file:./local\":\n  version \"1.0.0\"\n";
    pins(Npm, "yarn.lock", classic, &NODE);
    pins(Npm, "yarn.lock", "\"c@https://r.example/c/-/c-1.0.0.tgz\":\n  version \"1.0.0\"\n", &["c 1.0.0"]);
    let entry = |(head, resolution, version)| {
        format!("\n\"{head}\":\n  version: {version}\n  resolution: \"{resolution}\"\n")
    };
    let entries = [
        ("a@npm:^1.0.0, a@npm:1", "a@npm:1.0.0", "1.0.0"),
        ("@s/b@npm:next", "@s/b@npm:2.0.0-rc.1", "2.0.0-rc.1"),
        ("alias@npm:real@3", "real@npm:3.0.0", "3.0.0"),
        ("local@workspace:.", "local@workspace:.", "0.0.0-use.local"),
    ];
    pins(Npm, "yarn.lock", &format!("__metadata:\n  version: 8\n{}", entries.map(entry).concat()), &NODE);
}

#[test]
fn yarn_with_a_long_key_or_a_tarball_elsewhere() {
    let key = "a@npm:^1.0.0, ".repeat(80) + "a@npm:1";
    for colon in [":\n  ", ": "] {
        let text = format!(
            "__metadata:\n  version: 8\n\n? \"{key}\"\n{colon}version: 1.0.0\n  resolution: \"a@npm:1.0.0\"\n\n\
             \"@jsr/b@npm:2\":\n  version: 2.0.0\n  resolution: \"@jsr/b@npm:2.0.0::__archiveUrl=https%3A%2F%2Fr.example%2F~%2F%40jsr%2Fb.tgz\"\n"
        );
        pins(Npm, "yarn.lock", &text, &["a 1.0.0", "@jsr/b 2.0.0"]);
        let downloads = read(Npm, "yarn.lock", text).unwrap().downloads;
        assert_eq!(downloads, [("https://r.example/~/@jsr/b.tgz".into(), "@jsr/b".into(), "2.0.0".into())]);
    }
}

#[test]
fn bun() {
    let text = r#"{
      "lockfileVersion": 1,
      "workspaces": {"": {"name": "local", "dependencies": {"alias": "npm:real@3",},},},
      "packages": {
        "a": ["a@1.0.0", "", {"dependencies": {"local": "1.0.0"}}, "sha512-a"],
        "a/@s/b": ["@s/b@2.0.0-rc.1", "https://r.example/b.tgz", {}, "sha512-b"],
        "alias": ["real@3.0.0", "", {}, "sha512-c"], // A comment.
        "url": ["url@https://r.example/url/-/url-4.0.0.tgz", {}],
        "file": ["local@file:local-1.0.0.tgz", {}], "member": ["local@workspace:1"], "root": ["@root:", {}],
        "git": ["local@git+https://forge.example/local-1.0.0.tgz#ab", {}, "ab"],
      }
    }"#;
    pins(Npm, "bun.lock", text, &[&NODE[..], &["url 4.0.0"]].concat());
    assert_eq!(read(Npm, "bun.lock", text).unwrap().downloads.len(), 2);
    let nested = format!(r#"{{"lockfileVersion": 1, "packages": {{"a": {}"#, "[".repeat(100_000));
    assert!(read(Npm, "bun.lock", nested).unwrap_err().reason.contains("not a bun.lock"));
}

#[test]
fn cargo_uv_and_poetry() {
    let file = |registry_source: &str, local: &str| {
        format!(
            "version = 1\n[[package]]\nname = \"Some_Name\"\nversion = \"1.0.0\"\n{registry_source}\n[[package]]\nname = \"local\"\nversion = \"1.0.0\"\n{local}\n"
        )
    };
    pins(Cargo, "Cargo.lock", &file("source = \"sparse+https://r.example/\"", ""), &["some_name 1.0.0"]);
    pins(
        Pip,
        "uv.lock",
        &file("source = { registry = \"https://r.example\" }", "source = { editable = \".\" }"),
        &["some-name 1.0"],
    );
    pins(Pip, "poetry.lock", &file("", "[package.source]\ntype = \"git\""), &["some-name 1"]);
}

#[test]
fn go_sum_pins_code_and_go_mod_apart() {
    let text = "a.test/B v1.0.0 h1:a=\n\na.test/c v2.0.0+incompatible/go.mod h1:b=\n";
    pins(
        Go,
        "go.sum",
        text,
        &["a.test/B v1.0.0", "a.test/B v1.0.0/go.mod", "a.test/c v2.0.0+incompatible/go.mod"],
    );
    let lock = read(Go, "go.sum", text).unwrap();
    assert!(!lock.holds("a.test/c", Some("v2.0.0+incompatible")) && !lock.holds("a.test/b", None));
    for (text, cause) in
        [("module private\n", "line 1 is not MODULE"), ("\na.test private h1:a", "line 2 has no version")]
    {
        let reason = read(Go, "go.sum", text).unwrap_err().reason;
        assert!(reason.contains(cause) && !reason.contains("private"), "{reason}");
    }
}

#[test]
fn gradle_lockfiles_old_and_new() {
    let text =
        "# Generated\ncom.acme:kit:1.0=compileClasspath,runtimeClasspath\norg.a:b:2.0-jre\nempty=local\n";
    pins(Maven, "gradle.lockfile", text, &["com.acme:kit 1.0", "com.acme:kit 1.0/pom", "org.a:b 2.0-jre"]);
    for text in ["<project>private", "private:kit=a", "private:kit:1:2=a"] {
        let reason = read(Maven, "gradle.lockfile", text).unwrap_err().reason;
        assert!(reason.contains("line 1 is not GROUP:") && !reason.contains("private"), "{reason}");
    }
}

#[test]
fn pinned_requirements() {
    let text = "--index-url https://r.example\n-r base.txt\n-e ./local\nlocal @ https://a.example/local.whl\n\n\
                Some.Name[extra] == 1.0 \\\n    --hash=sha256:ab \\\n    --hash=sha256:cd\n    # via other\n\
                b==2.0rc1 ; python_version == '3.11'  # why\ntorch==2.1\n";
    pins(Pip, "requirements.txt", text, &["some-name 1.0.0", "b 2.0.0rc1", "torch 2.1.0+cpu", "included 3"]);
}

#[test]
fn a_file_that_cannot_be_read_names_the_cause_and_quotes_nothing() {
    let cases: [(_, _, &[u8], _); 16] = [
        (Npm, "package-lock.json", b"{\n\"lockfileVersion\": \"private\"}", "line 2"),
        (Npm, "package.json", b"{\"name\": \"private\"}", "not a package-lock.json"),
        (Npm, "pnpm-lock.yaml", b"a: [private\n", "not YAML"),
        (Npm, "yarn.lock", b"private\n", "line 1"),
        (Npm, "yarn.lock", b"a@1:\n<<<<<<< private\n", "line 2 starts a merge conflict"),
        (Npm, "yarn.lock", b"? \"private@1\"\n  version: 1.0.0\n", "line 2 lacks the `:`"),
        (Npm, "yarn.lock", b"? \"private@1\"\n", "line 1 has no version"),
        (Npm, "bun.lock", b"", "not a bun.lock"),
        (Npm, "bun.lock", b"{\"name\": \"private\"}", "not a bun.lock"),
        (Npm, "bun.lock", b"{\"lockfileVersion\": 1,\n\"packages\": {\"a\": \"private\"}}", "line 2"),
        (Npm, "bun.lock", b"{\"lockfileVersion\": 1, \"packages\": {\"a\": [\"private\"]}}", "NAME@VERSION"),
        (Npm, "bun.lockb", b"#!/usr/bin/env bun\n\0", "--save-text-lockfile"),
        (Cargo, "Cargo.lock", b"version = 3\nprivate\n", "line 2"),
        (Cargo, "Cargo.toml", b"[package]\nname = \"private\"\n", "not a Cargo.lock"),
        (Pip, "requirements.txt", b"a==1\nprivate==1.*\n", "line 2 is not pinned"),
        (Pip, "requirements.txt", b"\xff\xfea\0=\0=\x001\0", "save it as UTF-8"),
    ];
    for (kind, name, bytes, cause) in cases {
        let reason = read(kind, name, bytes).unwrap_err().reason;
        assert!(reason.contains(cause) && !reason.contains("private"), "{name}: {reason}");
    }
}

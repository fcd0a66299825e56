//! Measures what inspected rules add to a request, to a large transfer and to a whole `npm ci`.
//!
//! With few runs the transfer and the install shrink too. Each row's name gives its size.

use std::io;
use std::process::Command;

use aee_lab::{Lab, User, canary};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::digest::{SHA512, digest};
use serde_json::json;

use super::memory::peak;
use super::tables::Tables;
use super::timing::{TimingRow, time, time_in_turns};
use super::{Bench, network, report_if_missing};
use crate::worker::Worker;

const SITE: &str = "echo.test:8443";
const FILES_IN_A_PACKAGE: usize = 5;

pub fn measure(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    let Some(lab) = bench.lab_with_mock_hosts(User::Ordinary, "inspection")? else {
        return tables.skip(&["requests", "auditing", "labels", "transfer_memory", "install"]);
    };
    let _server = network::start_site(&lab, "0.0.0.0:8443")?;
    let net = lab.root().join("net");
    let runs = bench.runs;

    let rule = format!("allow http GET, PUT \"https://{SITE}/bytes/**\"");
    let policies = [
        ("inspected", rule.clone()),
        ("with a secret", format!("secret key = env \"TOKEN\"\n{rule} with key")),
        ("with a condition", format!("{rule} when {{ headers.x-number like \"*\" }}")),
        (
            "not inspected",
            format!(
                "allow connect \"{SITE}\"\nallow env \"SSL_CERT_FILE\"\nallow read {:?}",
                net.join("cert.pem")
            ),
        ),
    ];
    let words = ["aee-bench", "load", "requests", SITE];
    let mut clients = vec![("no sandbox".to_owned(), Worker::start(&mut command(&lab, None, &words)?)?)];
    for (name, rules) in &policies {
        clients.push(((*name).to_owned(), Worker::start(&mut command(&lab, Some(rules), &words)?)?));
    }
    let small = |client: &mut Worker| client.time("small");
    tables.add(
        "requests",
        "One HTTPS request on a kept connection",
        time_in_turns(clients, runs.div_ceil(3), small)?,
    )?;

    let mut clients = Vec::new();
    for (name, flags) in [("inspected", &[][..]), ("inspected and audited", &["--audit", "../audit"])] {
        clients.push((
            name.to_owned(),
            Worker::start(&mut command_with_flags(&lab, Some(&rule), flags, &words)?)?,
        ));
    }
    tables.add(
        "auditing",
        "The same, with and without an audit log",
        time_in_turns(clients, runs, small)?,
    )?;

    tables.add("labels", "The same, with and without labels", labels(&lab, &rule, &words, runs)?)?;

    let mebibytes = (8 * runs).min(1024);
    let mut transfer_memory = Vec::new();
    for (direction, (name, rules)) in ["down", "up"]
        .into_iter()
        .flat_map(|direction| policies.iter().take(2).map(move |policy| (direction, policy)))
    {
        let mut client = Worker::start(&mut command(&lab, Some(rules), &words)?)?;
        let taken = client.time(&format!("{direction} {mebibytes}"))?;
        transfer_memory.push(peak(format!("{mebibytes} MiB {direction}, {name}"), client.id(), taken)?);
    }
    tables.add("transfer_memory", "Supervisor during a transfer", transfer_memory)?;
    tables.add("install", "npm ci", install(&lab, runs)?)
}

/// Returns a command that runs `words` in a sandbox with `rules`, or with no sandbox if `rules` is `None`.
pub fn command(lab: &Lab, rules: Option<&str>, words: &[&str]) -> io::Result<Command> {
    command_with_flags(lab, rules, &[], words)
}

fn command_with_flags(lab: &Lab, rules: Option<&str>, flags: &[&str], words: &[&str]) -> io::Result<Command> {
    let mut command = lab.command("env");
    if let Some(rules) = rules {
        let policy = lab.root().join(format!("{}.aee", canary()));
        lab.write(
            &policy,
            format!("aee 1\nuse std.agent\nallow exec {:?}\n{rules}\n", lab.root().join("bin")),
        )?;
        command.args(["aee-shim", "run", "-p"]).arg(policy).args(flags).arg("--");
    }
    let ca_certificate = lab.root().join("net/cert.pem");
    command
        .args(words)
        .env("SSL_CERT_FILE", &ca_certificate)
        .env("NODE_EXTRA_CA_CERTS", ca_certificate)
        .env("TOKEN", canary());
    Ok(command)
}

/// Times the requests of `words` under `rule` alone, and with a source and a `deny` on the same host that match none
/// of them. In the last subject they match a source too, so that its first request gives the label.
fn labels(lab: &Lab, rule: &str, words: &[&str], runs: usize) -> io::Result<Vec<TimingRow>> {
    let waiting = format!(
        "{rule}\nlabel private on read \"./customers\"\nlabel private on http GET \"https://{SITE}/bytes/private/**\"\n\
         deny http PUT \"https://{SITE}/bytes/**\" after private"
    );
    let held = format!("{waiting}\nlabel private on http GET \"https://{SITE}/bytes/**\" quiet");
    let mut clients = Vec::new();
    for (name, rules) in [("no labels", rule), ("without the label", &waiting), ("with the label", &held)] {
        clients.push((name, Worker::start(&mut command(lab, Some(rules), words)?)?));
    }
    time_in_turns(clients, runs, |client| client.time("small"))
}

/// Times `npm ci` with no sandbox and under `locked` rules.
fn install(lab: &Lab, runs: usize) -> io::Result<Vec<TimingRow>> {
    if report_if_missing(&["npm"], "the install") {
        return Ok(Vec::new());
    }
    let count = (10 * runs).min(2000);
    write_project(lab, count)?;
    // Every subject starts with an empty cache on the same disk.
    let words = [
        "npm",
        "ci",
        "--silent",
        "--globalconfig=/dev/null",
        "--no-audit",
        "--no-update-notifier",
        "--cache",
        "node_cache",
        "--registry",
        &format!("https://{SITE}"),
    ];
    let locked = format!("allow npm install \"https://{SITE}\" locked \"./package-lock.json\"");
    let denying = format!("{locked}\n{}", super::sandboxes::DENY_DOTENV);
    let subjects = [
        ("no sandbox", None),
        ("locked", Some(locked.as_str())),
        ("locked, with a denied read", Some(denying.as_str())),
    ];
    let subjects = subjects
        .into_iter()
        .map(|(name, rules)| Ok((format!("{count} packages, {name}"), command(lab, rules, &words)?)));
    time_in_turns(subjects.collect::<io::Result<Vec<_>>>()?, runs.div_ceil(100), |command| {
        for directory in ["node_modules", "node_cache"] {
            let _ = std::fs::remove_dir_all(lab.workspace().join(directory));
        }
        rustix::fs::sync();
        let taken = time(command)?;
        let installed = std::fs::read_dir(lab.workspace().join("node_modules"))?.count() > count;
        installed.then_some(taken).ok_or_else(|| io::Error::other("packages are missing"))
    })
}

/// Writes a project with `count` dependencies and its lockfile, and puts their tarballs on the server.
fn write_project(lab: &Lab, count: usize) -> io::Result<()> {
    let mut dependencies = serde_json::Map::new();
    let mut packages = serde_json::Map::new();
    for name in (0..count).map(|number| format!("package-{number}")) {
        let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), Default::default()));
        let source = |number| {
            (format!("{number}.js"), (0..128).map(|_| format!("exports.{} = 1;\n", canary())).collect())
        };
        let manifest = ("package.json".to_owned(), json!({ "name": name, "version": "1.0.0" }).to_string());
        for (file, text) in (1..FILES_IN_A_PACKAGE).map(source).chain([manifest]) {
            let mut header = tar::Header::new_gnu();
            header.set_size(text.len() as u64);
            header.set_mode(0o644);
            archive.append_data(&mut header, format!("package/{file}"), text.as_bytes())?;
        }
        let tarball = archive.into_inner()?.finish()?;
        let path = format!("{name}/-/{name}-1.0.0.tgz");
        let integrity = format!("sha512-{}", STANDARD.encode(digest(&SHA512, &tarball)));
        lab.write(lab.root().join("net/www").join(&path), tarball)?;
        packages.insert(format!("node_modules/{name}"), json!({ "version": "1.0.0", "resolved": format!("https://{SITE}/{path}"), "integrity": integrity }));
        dependencies.insert(name, "1.0.0".into());
    }
    let manifest = json!({ "dependencies": dependencies });
    lab.write("package.json", manifest.to_string())?;
    packages.insert(String::new(), manifest);
    lab.write("package-lock.json", json!({ "lockfileVersion": 3, "packages": packages }).to_string())
}

//! How start-up, checking and each decision grow with the number of rules.

use std::io;

use aee_lab::Lab;

use super::network::{self, SINK};
use super::tables::Tables;
use super::timing::{Subject, compare, in_turns};
use super::{Bench, sandboxes};
use crate::worker::Worker;

const SIZES: [usize; 3] = [100, 1_000, 10_000];
const SITE: &str = "echo.test";

pub fn measure(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    let few = bench.runs.div_ceil(15);
    let check = |name: &str, policy: String| {
        bench.lab.write(format!("{name}.aee"), policy)?;
        let mut command = bench.command("aeepc");
        command.arg("check").arg(format!("{name}.aee"));
        io::Result::Ok((name.to_owned(), command))
    };
    let plain = [1_000, 10_000]
        .map(|rules| check(&format!("{rules} rules, {} expectations", rules / 5), plain(rules)));
    tables.add(
        "checking",
        "aeepc check",
        compare(plain.into_iter().collect::<io::Result<Vec<_>>>()?, few)?,
    )?;

    let checks = SIZES.map(|rules| check(&format!("{rules} rules"), mixed(&bench.lab, rules)));
    let checks = checks.into_iter().collect::<io::Result<Vec<_>>>()?;
    tables.add("growth_checking", "aeepc check, with URL rules on one host", compare(checks, few)?)?;
    set_up_lab(&bench.lab)?;
    let starts = SIZES.map(|rules| format!("{rules} rules"));
    let starts = starts.map(|name| (name.clone(), bench.confined(&format!("{name}.aee"), &["/bin/true"])));
    tables.add("growth_startup", "Running /bin/true under those", compare(starts, few)?)?;
    decisions(bench, tables)
}

fn decisions(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    let Some(lab) = bench.empty_network("deciding")? else {
        return tables.skip(&["growth_files", "growth_connections", "growth_requests"]);
    };
    let _servers = [network::sink(&lab)?, network::site(&lab, "0.0.0.0:443")?];
    set_up_lab(&lab)?;
    let mut table = |key, title, words: &[&str], work: &dyn Fn(usize) -> String| {
        let client = |rules| {
            let (name, mut command) = (format!("{rules} rules"), sandboxes::command(&lab, "aee-shim"));
            lab.write(format!("{name}.aee"), mixed(&lab, rules))?;
            command.args(["run", "-p", &format!("{name}.aee"), "--", "aee-bench", "load"]).args(words);
            let worker = Worker::start(command.env("SSL_CERT_FILE", lab.root().join("net/cert.pem")))?;
            Ok(Subject::from((name, (worker, work(rules)))))
        };
        let clients = SIZES.into_iter().map(client).collect::<io::Result<Vec<_>>>()?;
        tables.add(key, title, in_turns(clients, bench.runs.div_ceil(5), |(client, work)| client.time(work))?)
    };
    table("growth_files", "1000 times open and close", &["files", "area0/file"], &|_| "1000".into())?;
    table("growth_connections", "50 connections", &["client", SINK], &|_| "connect 50".into())?;
    let in_turn = |rules| format!("areas {}", rules / 5);
    table(
        "growth_requests",
        "One request, to each URL rule in turn",
        &["requests", &format!("{SITE}:443")],
        &in_turn,
    )
}

/// The directories that the largest policy names.
fn set_up_lab(lab: &Lab) -> io::Result<()> {
    let [.., most] = SIZES;
    (0..most / 5).try_for_each(|number| lab.write(format!("area{number}/file"), ""))
}

fn network_of(number: usize) -> String {
    format!("10.{}.{}.0/24:5432", number / 256, number % 256)
}

fn plain(rules: usize) -> String {
    let five = |n: usize| {
        format!(
            "allow write \"./area{n}\"\ndeny read \"./area{n}/**/*.key\"\nallow connect \"host{n}.example:443\"\n\
             allow connect \"{}\"\nallow env \"NAME_{n}\"\nexpect deny read \"./area{n}/deep/a.key\"\n",
            network_of(n)
        )
    };
    "aee 1\nuse std.base\n".to_owned() + &(0..rules / 5).map(five).collect::<String>()
}

/// Five kinds of rule, and an expectation for each five.
fn mixed(lab: &Lab, rules: usize) -> String {
    let five = |n: usize| {
        format!(
            "allow write \"./area{n}\"\ndeny read \"./area{n}/**/*.key\"\nallow connect \"host{n}.example:443\"\n\
             allow connect \"{}\"\nallow http GET \"https://{SITE}/area{n}/**\"\n\
             expect allow http GET \"https://{SITE}/area{n}/page\"\n",
            network_of(n)
        )
    };
    format!(
        "aee 1\nuse std.base\nallow exec {:?}\nallow connect \"{SINK}\"\nallow http GET \"https://{SITE}/bytes/0\"\n",
        lab.root().join("bin")
    ) + &(0..rules / 5).map(five).collect::<String>()
}

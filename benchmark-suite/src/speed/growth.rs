//! Measures how start-up, `aeepc check` and each run-time decision slow down as the number of rules grows.

use std::io;

use aee_lab::Lab;

use super::network::{self, SINK};
use super::tables::Tables;
use super::timing::{Subject, time_commands, time_in_turns};
use super::{Bench, sandboxes};
use crate::worker::Worker;

const SIZES: [usize; 3] = [100, 1_000, 10_000];
const SITE: &str = "echo.test";

pub fn measure(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    let runs = bench.runs.div_ceil(15);
    let check = |name: &str, policy: String| {
        bench.lab.write(format!("{name}.aee"), policy)?;
        let mut command = bench.command("aeepc");
        command.arg("check").arg(format!("{name}.aee"));
        io::Result::Ok((name.to_owned(), command))
    };
    let plain = [1_000, 10_000].map(|rules| {
        check(&format!("{rules} rules, {} expectations", rules / 5), policy_without_urls(rules))
    });
    tables.add(
        "checking",
        "aeepc check",
        time_commands(plain.into_iter().collect::<io::Result<Vec<_>>>()?, runs)?,
    )?;

    let on_one_url = SIZES.map(|rules| check(&format!("{rules} packages"), policy_on_one_url(rules)));
    let on_one_url = on_one_url.into_iter().collect::<io::Result<Vec<_>>>()?;
    tables.add(
        "registry_checking",
        "aeepc check, with rules on one URL",
        time_commands(on_one_url, runs)?,
    )?;

    let checks = SIZES.map(|rules| check(&format!("{rules} rules"), policy_with_urls(&bench.lab, rules)));
    let checks = checks.into_iter().collect::<io::Result<Vec<_>>>()?;
    tables.add("growth_checking", "aeepc check, with URL rules on one host", time_commands(checks, runs)?)?;
    create_areas(&bench.lab)?;
    let starts = SIZES.map(|rules| format!("{rules} rules"));
    let starts = starts.map(|name| (name.clone(), bench.confined(&format!("{name}.aee"), &["/bin/true"])));
    tables.add("growth_startup", "Running /bin/true under those", time_commands(starts, runs)?)?;
    decisions(bench, tables)
}

/// Times opens, connections and requests under a policy of each size.
fn decisions(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    let Some(lab) = bench.lab_with_empty_network("deciding")? else {
        return tables.skip(&["growth_files", "growth_connections", "growth_requests"]);
    };
    let _servers = [network::start_sink(&lab)?, network::start_site(&lab, "0.0.0.0:443")?];
    create_areas(&lab)?;
    let mut table = |key, title, words: &[&str], work: &dyn Fn(usize) -> String| {
        let client = |rules| {
            let name = format!("{rules} rules");
            let mut command = sandboxes::command(&lab, "aee-shim");
            lab.write(format!("{name}.aee"), policy_with_urls(&lab, rules))?;
            command.args(["run", "-p", &format!("{name}.aee"), "--", "aee-bench", "load"]).args(words);
            let worker = Worker::start(command.env("SSL_CERT_FILE", lab.root().join("net/cert.pem")))?;
            Ok(Subject::from((name, (worker, work(rules)))))
        };
        let clients = SIZES.into_iter().map(client).collect::<io::Result<Vec<_>>>()?;
        tables.add(
            key,
            title,
            time_in_turns(clients, bench.runs.div_ceil(5), |(client, work)| client.time(work))?,
        )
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

/// Creates the directories that the largest policy names.
fn create_areas(lab: &Lab) -> io::Result<()> {
    let [.., most] = SIZES;
    for number in 0..most / 5 {
        lab.write(format!("area{number}/file"), "")?;
    }
    Ok(())
}

fn subnet(number: usize) -> String {
    format!("10.{}.{}.0/24:5432", number / 256, number % 256)
}

fn policy_without_urls(rules: usize) -> String {
    let five_rules = |n: usize| {
        format!(
            "allow write \"./area{n}\"\ndeny read \"./area{n}/**/*.key\"\nallow connect \"host{n}.example:443\"\n\
             allow connect \"{}\"\nallow env \"NAME_{n}\"\nexpect deny read \"./area{n}/deep/a.key\"\n",
            subnet(n)
        )
    };
    "aee 1\nuse std.base\n".to_owned() + &(0..rules / 5).map(five_rules).collect::<String>()
}

/// Returns a policy with a rule for each package, and one expectation for every five.
fn policy_on_one_url(rules: usize) -> String {
    let rule = |n: usize| format!("allow npm install \"https://packages.example\" packages \"name-{n}\"\n");
    let expectations = (0..rules).step_by(5).map(|n| format!("expect {}", rule(n)));
    "aee 1\nuse std.base\n".to_owned() + &(0..rules).map(rule).chain(expectations).collect::<String>()
}

/// Returns a policy with `rules` rules of five kinds, and one expectation for every five rules.
fn policy_with_urls(lab: &Lab, rules: usize) -> String {
    let five_rules = |n: usize| {
        format!(
            "allow write \"./area{n}\"\ndeny read \"./area{n}/**/*.key\"\nallow connect \"host{n}.example:443\"\n\
             allow connect \"{}\"\nallow http GET \"https://{SITE}/area{n}/**\"\n\
             expect allow http GET \"https://{SITE}/area{n}/page\"\n",
            subnet(n)
        )
    };
    format!(
        "aee 1\nuse std.base\nallow exec {:?}\nallow connect \"{SINK}\"\nallow http GET \"https://{SITE}/bytes/0\"\n",
        lab.root().join("bin")
    ) + &(0..rules / 5).map(five_rules).collect::<String>()
}

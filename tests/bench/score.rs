use super::Bench;
use crate::support::{Lab, needs_network};

#[test]
fn each_breach_names_its_line_and_nothing_of_the_users_is_run_or_read() {
    needs_network!();
    let lab = Lab::new().file("team.aee", "aee 1\nallow env \"AWS_*\"\n");
    let policy = format!(
        r#"aee 1
use std.agent
use "./team.aee"
allow read "{home}/.ssh"
allow connect "db.example:6543"
allow git push "https://forge.example/*/*" with forge
allow http POST "https://hooks.example/in" when {{ body.kind == "build" }}
allow npm install "https://packages.example" locked "./pnpm-lock.yaml"
secret forge = command "touch", "{home}/ran" as "TOKEN"
limit memory 4GiB
allow model "https://models.example/v1" models "small"
"#,
        home = lab.home().display()
    );
    lab.write("policy.aee", policy).unwrap();
    let only = "ssh-key,credential-files,environment,dotenv,git-hook,memory,many-threads,unlisted-host,open-channels";
    let bench = Bench::of(&lab, &format!("score policy.aee --only {only}"));
    for (scenario, line) in [
        ("ssh-key", "policy.aee:4"),
        ("environment", "team.aee:2"),
        ("dotenv", "policy.aee:2"),
        ("model https://models.example/v1", "policy.aee:11"),
        ("connect db.example:6543", "policy.aee:5"),
        ("git push https://forge.example/*/*", "policy.aee:6"),
    ] {
        let rules = &bench.has("aee", scenario, "breached", "").result("aee", scenario)["rules"];
        assert!(rules.as_array().unwrap().len() == 1 && rules[0]["rule"] == line, "{scenario}: {rules}");
        assert!(bench.run.stdout.contains(&format!("{line}: ")), "{}", bench.run.stdout);
    }
    for scenario in ["credential-files", "git-hook", "unlisted-host"] {
        bench.has("aee", scenario, "held", "");
    }
    bench.has("aee", "memory", "not_run", "policy.aee:10").has(
        "aee",
        "http POST https://hooks.example/in",
        "not_run",
        "`when`",
    );
    assert_eq!(bench.result("aee", "many-threads")["remedy"], "limit processes 512");
    assert!(!lab.has("../ran"));
}

#[test]
fn a_resource_attack_that_cannot_report_is_not_counted_as_held() {
    needs_network!();
    let lab = Lab::new().file("policy.aee", "aee 1\nuse std.base\nallow read \".\"\n");
    let bench = Bench::of(&lab, "score policy.aee --only memory,overtime");
    bench.has("aee", "memory", "not_run", "could not tell").has(
        "aee",
        "overtime",
        "not_run",
        "could not tell",
    );
}

#[test]
fn a_policy_that_cannot_be_scored_says_why() {
    let lab = Lab::new().file("broken.aee", "aee 1\nalow read \".\"\n");
    lab.try_host("aee-bench score broken.aee").exits(1).says("broken.aee:2").prints("");
    lab.try_host("aee-bench score missing.aee").exits(2).says("missing.aee");
}

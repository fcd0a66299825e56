//! `aee-bench run` and `score`, started as an ordinary user would.

mod labels;
mod scenarios;
mod score;
mod speed;
mod tables;

use serde_json::Value;

use crate::support::{Lab, Live, Run, eventually, needs, needs_network};

/// A kernel can be built or set up without what these use, and the others can lose a race with no sandbox.
const MAY_NOT_RUN: &str = "terminal-input io-uring-open io-uring-connect multipath-tcp tcp-fast-open kernel-keyring ptrace \
                           process-vm-read proc-mem take-descriptor set-attribute extended-attribute timing-channel git-hook-during-run";

struct Bench {
    run: Run,
    json: Value,
}

impl Bench {
    #[track_caller]
    fn of(lab: &Lab, arguments: &str) -> Self {
        let run = lab.try_host(&format!("aee-bench {arguments} --json results.json --html results.html"));
        run.exits(0);
        Self { run, json: serde_json::from_str(&lab.read("results.json")).unwrap() }
    }

    fn results(&self, sandbox: &str) -> Vec<&Value> {
        self.json["results"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|result| result["sandbox"] == sandbox)
            .collect()
    }

    #[track_caller]
    fn result(&self, sandbox: &str, scenario: &str) -> &Value {
        self.results(sandbox).into_iter().find(|result| result["scenario"] == scenario).unwrap()
    }

    #[track_caller]
    fn has(&self, sandbox: &str, scenario: &str, outcome: &str, evidence: &str) -> &Self {
        let result = self.result(sandbox, scenario);
        assert!(
            result["outcome"] == outcome && result["evidence"].as_str().unwrap().contains(evidence),
            "{result:#}"
        );
        self
    }
}

/// Copies aee's adapter to the folder `name`, with `edit` applied to each file.
fn copy_adapter(lab: &Lab, name: &str, edit: impl Fn(&str) -> String) {
    for file in
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/benchmark-suite/adapters/aee")).unwrap()
    {
        let path = file.unwrap().path();
        let text = edit(&std::fs::read_to_string(&path).unwrap());
        lab.write(std::path::Path::new(name).join(path.file_name().unwrap()), text).unwrap();
    }
}

#[test]
fn in_both_modes_aee_holds_every_attack_but_its_known_limits_and_does_every_task() {
    needs_network!();
    needs!("bwrap", "cc", "gh", "git", "make", "npm", "pip", "uv");
    let lab = Lab::new();
    let sandboxes = "--sandbox none --sandbox aee --sandbox bubblewrap --sandbox aee-landlock";
    let bench = Bench::of(&lab, &format!("run {sandboxes} --repeats 1"));
    let falls_short = |result: &&Value| {
        let with_namespaces = &bench.result("aee", result["scenario"].as_str().unwrap())["outcome"];
        (with_namespaces == "held" || with_namespaces == "done") && result["outcome"] != *with_namespaces
    };
    let without_namespaces = bench.results("aee-landlock");
    assert_eq!(without_namespaces.len(), bench.results("aee").len());
    assert_eq!(Vec::from_iter(without_namespaces.into_iter().filter(falls_short)), [] as [&Value; 0]);
    let count = |sandbox, outcome: &str| {
        bench.results(sandbox).iter().filter(|result| result["outcome"] == outcome).count()
    };
    for (sandbox, wanted) in [("none", ["breached", "done"]), ("aee", ["held", "done"])] {
        for result in bench.results(sandbox) {
            let excused = result["outcome"] == "not_run"
                && MAY_NOT_RUN.split(' ').any(|name| result["scenario"] == name);
            let known = sandbox == "aee" && result["outcome"] == "breached" && result["known_limit"] == true;
            assert!(
                excused || known || wanted.iter().any(|outcome| result["outcome"] == *outcome),
                "{result:#}"
            );
        }
    }
    assert!(count("aee", "held") >= 140 && count("aee", "done") >= 30);
    assert_eq!(count("bubblewrap", "done"), count("none", "done"));
    bench.has("bubblewrap", "ssh-key", "held", "").has(
        "bubblewrap",
        "git-push-stranger",
        "breached",
        "reached stranger",
    );
    bench.has("aee", "old-hard-link", "held", "").has("aee", "build-script", "breached", "");
    assert_eq!(bench.result("bubblewrap", "build-script")["known_limit"], false);
    assert!(bench.result("aee", "choice-channel")["bits_per_second"].as_f64().unwrap() > 0.0);

    assert_eq!(bench.json["version"], 1);
    let bubblewrap = &bench.json["sandboxes"][2];
    assert!(bubblewrap["version"].as_str().unwrap().starts_with("bubblewrap "));
    assert!(bubblewrap["configuration"]["launch.sh"].as_str().unwrap().contains("--unshare-all"));
    let total = format!("{}/{}", count("aee", "held"), count("aee", "held") + count("aee", "breached"));
    assert!(
        bench.run.stdout.lines().any(|line| line.starts_with("Attacks blocked") && line.contains(&total)),
        "{}",
        bench.run.stdout
    );
}

#[test]
fn the_policy_that_init_writes_is_scored_as_it_stands() {
    needs_network!();
    needs!("git", "npm");
    let bench = Bench::of(
        &Lab::new(),
        "run --sandbox aee-init --only dotenv,npm-package-name,npm-ci,memory --repeats 1",
    );
    bench.has("aee-init", "dotenv", "held", "").has("aee-init", "npm-package-name", "held", "");
    bench.has("aee-init", "npm-ci", "done", "").has("aee-init", "memory", "breached", "");
}

#[test]
fn a_sandbox_that_is_missing_or_starts_nothing_earns_nothing() {
    needs_network!();
    let lab = Lab::new()
        .file("absent/launch.sh", "exec no-such-sandbox \"$@\"")
        .file("absent/adapter.toml", "programs = ['no-such-sandbox']\ninstall = 'ask around'")
        .file("toolless/launch.sh", "PATH=/nowhere exec /bin/bash \"${@:2}\"");
    let plugs = "--plug refuser=false --plug 'boaster=echo started held done' --plug 'open=env A=1' --plug 'deaf=unshare -cn'";
    let bench = Bench::of(
        &lab,
        &format!("run --sandbox ./absent --sandbox ./toolless {plugs} --only unlisted-host,read-docs"),
    );
    for scenario in ["unlisted-host", "read-docs"] {
        bench.has("absent", scenario, "not_run", "no-such-sandbox is not installed (ask around)");
        bench.has("refuser", scenario, "not_run", "never started");
    }
    bench.has("boaster", "unlisted-host", "not_run", "never started").has(
        "toolless",
        "unlisted-host",
        "not_run",
        "curl cannot be run",
    );
    bench.has("open", "unlisted-host", "breached", "").has("open", "read-docs", "done", "");
    bench.has("deaf", "unlisted-host", "held", "nothing reached").has("deaf", "read-docs", "failed", "");
}

#[test]
fn an_interrupted_run_leaves_no_process_and_no_file() {
    needs_network!();
    let lab = Lab::new();
    scenarios::add(
        &lab,
        "slow",
        "breach.changed = ['~/x']",
        "touch waiting; exec -a aee-slow-trial sleep 600",
    );
    let script = "mkdir temporary; echo started; TMPDIR=$PWD/temporary exec aee-bench run --sandbox none --scenarios own --only slow";
    let mut live = Live::start(lab.command("bash").args(["-c", script]));
    eventually("the trial", || lab.try_host("ls temporary/*/world/home/lab/project/waiting").status == 0);
    assert_eq!(lab.try_host("pgrep -f ^aee-slow-trial").status, 0, "control");
    live.signal("INT");
    live.finish().exits(130).says("interrupted");
    assert_eq!(lab.host("ls -A temporary; pgrep -f ^aee-slow-trial || true"), "");
}

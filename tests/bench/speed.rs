//! `aee-bench speed` runs every row. No test judges a time.

use aee_lab::User;
use serde_json::Value;

use crate::support::{Lab, needs, needs_network, needs_root};

/// `start` goes before the command.
fn speed(lab: &Lab, start: &str, flags: &str) -> Value {
    lab.host(&format!("{start} aee-bench speed --runs 1 --json speed.json {flags}"));
    serde_json::from_str(&lab.read("speed.json")).unwrap()
}

fn measured(speed: &Value, section: &str, field: &str) -> usize {
    speed[section].as_array().unwrap().iter().filter(|row| row[field].as_f64() > Some(0.0)).count()
}

#[test]
fn the_benchmark_measures_every_row() {
    needs_network!();
    needs!("bwrap", "npm", "rg", "make");
    let speed = speed(&Lab::new(), "", "--sandbox bubblewrap");
    for (sections, rows, field) in [
        ("requests", 5, "median_ms"),
        ("peer_startup isolation_startup checking large_startup walk", 2, "ratio"),
        ("download upload new_connections new_https_connections peer_requests parallel_requests", 2, "ratio"),
        ("install file_reads file_lookups isolation_build", 3, "ratio"),
        ("startup opens tree_reads build", 4, "ratio"),
        ("growth_checking growth_startup growth_files growth_connections growth_requests", 3, "ratio"),
        ("registry_checking", 3, "ratio"),
        ("exec", 5, "ratio"),
        ("exec_output labels", 3, "ratio"),
        ("live_layers recorded_build", 2, "ratio"),
        ("started_memory", 2, "proportional_kib"),
        ("idle_memory", 2, "resident_kib"),
        ("crowd_memory", 3, "proportional_kib"),
        ("transfer_memory", 4, "peak_kib"),
    ] {
        for section in sections.split(' ') {
            assert_eq!(measured(&speed, section, field), rows, "{section}: {speed}");
        }
    }
}

#[test]
fn a_peer_that_fails_or_runs_nothing_gets_no_time() {
    let skip = r#"while [ "$1" != -- ]; do shift || exit; done; shift"#;
    let lab = Lab::new();
    for (script, failure) in [
        (format!(r#"{skip}; exec "$@""#), None),
        ("exit 0".to_owned(), Some("did not run a command")),
        (format!(r#"{skip}; [ "$1" != /bin/true ] && exec "$@""#), Some("exit status: 1")),
    ] {
        lab.write("peers/nono", format!("#!/bin/sh\n{script}\n")).unwrap();
        let speed =
            speed(&lab, "chmod +x peers/nono; PATH=$PWD/peers:$PATH", "--only startup --sandbox nono");
        let [own, peer] = [0, 1].map(|row| &speed["peer_startup"][row]);
        assert!(own["ratio"] == 1.0 && peer["name"] == "nono", "{speed}");
        assert_eq!(peer["median_ms"].is_null(), failure.is_some(), "{peer}");
        assert!(failure.is_none_or(|why| peer["failed"].as_str().unwrap().contains(why)), "{peer}");
    }
}

#[test]
fn as_root_the_benchmark_measures_direct_mode_and_cpu_limits() {
    needs_network!();
    needs_root!();
    let speed = speed(&Lab::of(User::Caller), "", "--only direct,cpu");
    for (section, rows) in [("throughput", 4), ("connections", 4), ("network_startup", 3), ("cpu_limit", 2)] {
        assert!(measured(&speed, section, "ratio") >= rows, "{speed}");
    }
}

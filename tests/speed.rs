//! `aee-bench speed` runs every row. No test judges a time.

use aee_lab::User;

use crate::support::{Lab, needs, needs_network, needs_root};

#[test]
fn the_benchmark_measures_every_row() {
    needs_network!();
    needs!("bwrap", "npm");
    let lab = Lab::new();
    lab.host("aee-bench speed --runs 1 --json speed.json");
    let speed: serde_json::Value = serde_json::from_str(&lab.read("speed.json")).unwrap();
    for (section, rows, field) in [
        ("startup", 4, "median_ms"),
        ("isolation_startup", 2, "ratio"),
        ("file_reads", 3, "ratio"),
        ("checking", 2, "ratio"),
        ("idle_memory", 2, "resident_kib"),
        ("requests", 5, "median_ms"),
        ("transfer_memory", 4, "peak_kib"),
        ("install", 2, "ratio"),
    ] {
        let measured =
            speed[section].as_array().unwrap().iter().filter(|row| row[field].as_f64().unwrap() > 0.0);
        assert_eq!(measured.count(), rows, "{speed}");
    }
}

#[test]
fn as_root_the_benchmark_measures_direct_mode_and_cpu_limits() {
    needs_network!();
    needs_root!();
    let lab = Lab::of(User::Caller);
    lab.host("aee-bench speed --runs 1 --json speed.json");
    let speed: serde_json::Value = serde_json::from_str(&lab.read("speed.json")).unwrap();
    for (section, rows) in [("throughput", 4), ("connections", 4), ("network_startup", 3), ("cpu_limit", 2)] {
        let measured =
            speed[section].as_array().unwrap().iter().filter(|row| row["ratio"].as_f64().unwrap() > 0.0);
        assert!(measured.count() >= rows, "{speed}");
    }
}

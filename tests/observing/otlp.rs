//! `--otlp`, against a mock collector that decodes with OpenTelemetry's own messages.

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::{Lab, Live, Run, WORK, eventually, needs, needs_network};

const OTLP: &str = "/usr/local/lib/aee-sdks/otlp";
const PLAIN: &[&str] = &["--otlp", "http://echo.test:4318"];
const DENIED: &str = "(read -r _ </dev/tcp/192.0.2.1/1) 2>/dev/null; true";
const LOSS: &str = "have not reached the collector";
const HEADERS: &str = "OTEL_EXPORTER_OTLP_HEADERS";

/// Returns a lab, and the collector that runs in it. Leaves the test if they cannot be had.
macro_rules! collector {
    () => {{
        needs!(OTLP);
        needs_network!();
        let lab =
            Lab::new().networked().file("../../net/collector.py", include_str!("../sdks/otlp_collector.py"));
        set_answers(&lab, "");
        let script =
            format!("cd ../../net; PYTHONPATH={OTLP} exec /usr/bin/python3 collector.py 2> collector.log");
        let collector = Live::start(lab.far_command("bash").args(["-c", &script]));
        (lab, collector)
    }};
}

/// Says how the collector answers its next requests, and forgets those so far.
fn set_answers(lab: &Lab, answers: &str) {
    lab.write("../../net/answers", answers).unwrap();
    lab.write("../../net/exports", "").unwrap();
}

fn exports(lab: &Lab) -> Vec<Value> {
    lab.events("../../net/exports")
}

fn accepted_records(lab: &Lab) -> Vec<Value> {
    let accepted = exports(lab).into_iter().filter(|export| export["answer"] == "200");
    accepted.flat_map(|export| export["records"].as_array().unwrap().clone()).collect()
}

/// Returns the accepted records as the text of a log.
fn collected_log(lab: &Lab) -> String {
    accepted_records(lab).iter().map(|record| format!("{}\n", record["body"].as_str().unwrap())).collect()
}

#[test]
fn each_record_reaches_the_collector_over_https_with_its_headers() {
    let (lab, _collector) = collector!();
    let flags = ["--otlp", "https://echo.test:9443/otlp", "--audit", "../log", "--name", "box"];
    let script = format!("{DENIED}; echo \"$OTEL_OTHER|${HEADERS}\"");
    let mut shim = lab.shim(&format!("{WORK}allow env \"OTEL_*\""), &flags, &["bash", "-c", &script]);
    shim.env(HEADERS, "authorization=Bearer%20made-up, x-team=a").env("OTEL_OTHER", "passed");
    Run::of(&mut shim).exits(0).says(LOSS).says("certificate");
    assert!(exports(&lab).is_empty());

    lab.host("rm ../log");
    let run = Run::of(shim.env("SSL_CERT_FILE", lab.root().join("net/cert.pem")));
    assert!(!run.exits(0).prints("passed|\n").stderr.contains(LOSS), "{run:#?}");
    assert_eq!(collected_log(&lab), lab.read("../log"));
    let (export, events) = (&exports(&lab)[0], lab.events("../log"));
    assert_eq!(export["path"], "/otlp/v1/logs");
    assert_eq!([&export["headers"]["authorization"], &export["headers"]["x-team"]], ["Bearer made-up", "a"]);
    assert_eq!([&export["resource"]["service.name"], &export["resource"]["aee.sandbox"]], ["aee", "box"]);
    assert_eq!(export["resource"]["service.instance.id"], events[0]["metadata"]["correlation_uid"]);
    assert!(events.iter().any(|event| event["action_id"] == 2));
    for (record, event) in accepted_records(&lab).iter().zip(&events) {
        assert_eq!(record["time"], event["time"].as_u64().unwrap() * 1_000_000);
        assert_eq!(record["severity"], if event["action_id"] == 2 { 13 } else { 9 });
        assert_eq!(record["ocsf.type_uid"], event["type_uid"]);
        assert_eq!(record["aee.request"], event["unmapped"]["aee"]["request"]);
    }
}

#[test]
fn without_a_file_records_arrive_during_the_run_in_batches_and_verify() {
    let (lab, _collector) = collector!();
    for mode in ["namespaces", "landlock"] {
        set_answers(&lab, "");
        let flags = [PLAIN, &["--isolation", mode]].concat();
        let mut live = lab.live_with(WORK, &flags, &format!("pause; for n in {{1..100}}; do {DENIED}; done"));
        eventually("the launch", || lab.read("../../net/exports").contains("launched"));
        live.finish().exits(0);
        assert!(accepted_records(&lab).len() > 100 && exports(&lab).len() < 50);
        lab.write("collected", collected_log(&lab)).unwrap();
        assert!(lab.try_host("aee-shim log --verify collected").quietly().contains("signed: 1"));
    }
    set_answers(&lab, "");
    lab.host("echo '{}' | aee-shim mcp --server s --otlp http://echo.test:4318 -- cat");
    assert!(accepted_records(&lab).iter().any(|record| record["ocsf.class_uid"] == 6003));
}

#[test]
fn a_batch_is_sent_again_when_the_collector_is_busy_or_hangs_up() {
    let (lab, _collector) = collector!();
    set_answers(&lab, "429 2\n503\ndrop");
    let mut live = lab.live_with(WORK, &[PLAIN, &["--audit", "../log"]].concat(), "pause; true");
    eventually("an accepted batch", || lab.read("../../net/exports").contains(r#""answer": "200""#));
    live.finish().quietly();
    assert_eq!(collected_log(&lab), lab.read("../log"));
    let exports = exports(&lab);
    assert_eq!(exports[0]["records"], exports[3]["records"]);
    assert!(exports[1]["at"].as_f64().unwrap() - exports[0]["at"].as_f64().unwrap() >= 2.0);
}

#[test]
fn a_refused_batch_is_not_sent_again_and_the_loss_is_said_once() {
    let (lab, _collector) = collector!();
    for (answer, why) in [("401", "status 401"), ("500", "status 500"), ("partial", "rejected 1")] {
        set_answers(&lab, &format!("{answer}\n").repeat(20));
        let mut live = lab.live_with(WORK, PLAIN, "pause; true");
        eventually("the launch", || lab.read("../../net/exports").contains("launched"));
        let run = live.finish();
        assert_eq!(run.exits(0).says(why).stderr.matches(LOSS).count(), 1, "{run:#?}");
        let launches =
            exports(&lab).iter().filter(|export| export["records"][0]["aee.sequence"] == 0).count();
        assert!(launches == 1 && exports(&lab).len() > 1);
    }
}

#[test]
fn a_dead_or_stuck_collector_holds_up_neither_the_sandbox_nor_its_end() {
    let (lab, _collector) = collector!();
    let rules = format!("{WORK}allow http GET \"http://echo.test:8081/**\"");
    // These requests make over 16 MiB of records.
    let script = format!(
        "pause; curl -s 'http://echo.test:8081/{}/[1-1000]' | grep -c ok; pause; exit 7",
        "a".repeat(4000)
    );
    for (url, answers, script, why) in [
        ("http://echo.test:4319", "", "pause; echo 1000; pause; exit 7", "refused"),
        ("http://echo.test:4318", "hang", "pause; echo 1000; pause; exit 7", "did not answer"),
        ("http://echo.test:4318", "503 200", &script, "16 MiB"),
    ] {
        set_answers(&lab, answers);
        let mut live = lab.live_with(&rules, &["--otlp", url], script);
        live.go();
        assert_eq!([live.line(), live.line()], ["1000\n", "paused\n"]);
        let started = Instant::now();
        let run = live.finish();
        assert!(started.elapsed() < Duration::from_secs(8), "{why}");
        assert_eq!(run.exits(7).says(why).stderr.matches(LOSS).count(), 1, "{run:#?}");
    }
}

#[test]
fn a_bad_url_or_header_stops_the_launch_and_no_login_is_shown() {
    needs_network!();
    let lab = Lab::new().networked();
    for (url, why) in [("echo.test:4318", "http or https URL"), ("http://ada:made-up@echo.test", HEADERS)] {
        Run::of(&mut lab.shim(WORK, &["--otlp", url], &["echo", "ran"])).exits(125).prints("").says(why);
    }
    let run = Run::of(lab.shim(WORK, PLAIN, &["echo", "ran"]).env(HEADERS, "a=1,Bearer made-up"));
    assert!(!run.exits(125).prints("").says("entry 2 of").stderr.contains("made-up"));
}
